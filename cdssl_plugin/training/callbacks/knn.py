"""kNN accuracy during training."""

from cdssl_plugin.evaluation.metrics import compute_subset_knn_top1
from cdssl_plugin.training.callbacks.base import Callback, DecileTrigger
from cdssl_plugin.training.state import TrainingState


class KnnMonitor(Callback):
    """Adds `knn_top1` to up to ten rows of the history. Its time does not count as training."""

    def __init__(self) -> None:
        self._trigger = DecileTrigger()

    def on_epoch_end(self, state: TrainingState) -> None:
        if self._trigger.update(state):
            with state.clock.pause():
                state.history[-1]["knn_top1"] = compute_subset_knn_top1(
                    state.copy_encoder(), state.spec.splits, state.spec.config, state.fabric.device
                )
