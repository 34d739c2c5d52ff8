"""What happens between steps, with one class for each job."""

from cdssl_plugin.training.callbacks.base import Callback
from cdssl_plugin.training.callbacks.checkpoint import CheckpointSaver
from cdssl_plugin.training.callbacks.knn import KnnMonitor
from cdssl_plugin.training.callbacks.loggers import TensorBoardLogger, WandbLogger
from cdssl_plugin.training.callbacks.metrics import MetricsRecorder
from cdssl_plugin.training.callbacks.progress import ProgressReporter, TimeBudgetWarning
from cdssl_plugin.training.state import TrainingState


def create_callbacks(state: TrainingState) -> list[Callback]:
    """Return this process's callbacks. Those that extend an epoch's row precede its readers."""
    spec = state.spec
    callbacks: list[Callback] = [MetricsRecorder(state)]
    if not state.fabric.is_global_zero:
        return callbacks
    if spec.config.knn_eval.enabled and spec.splits.test is not None:
        callbacks.append(KnnMonitor())
    if spec.config.enable_progress_bar:
        callbacks.append(ProgressReporter(state))
    if state.time_budget is not None:
        callbacks.append(TimeBudgetWarning(state.time_budget))
    if spec.config.tensorboard.enabled:
        callbacks.append(TensorBoardLogger(spec))
    if spec.config.wandb.enabled:
        callbacks.append(WandbLogger(spec))
    return [*callbacks, CheckpointSaver(state)]
