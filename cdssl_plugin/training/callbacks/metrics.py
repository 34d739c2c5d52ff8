"""The row of metrics that each epoch adds to the history."""

import torch

from cdssl_plugin.loss.rank import compute_rankme, is_collapsed
from cdssl_plugin.training.callbacks.base import Callback
from cdssl_plugin.training.state import TrainingState
from cdssl_plugin.utils.logging import logger


class MetricsRecorder(Callback):
    """Appends a row to `state.history` after each epoch, and warns of skipped steps and collapse.

    It runs on every rank, since the means are reduced over all of them.
    """

    def __init__(self, state: TrainingState) -> None:
        self._epoch_start_step = state.step
        self._epoch_lr = 0.0
        self._was_collapsed = False

    def on_step_end(self, state: TrainingState) -> None:
        if state.step == self._epoch_start_step + 1:
            self._epoch_lr = state.spec.config.optimizer.lr * state.lr_factor

    def on_epoch_end(self, state: TrainingState) -> None:
        schedule = state.spec.schedule
        means, finite_batch_count = state.training_step.metric_sums.pop_means()
        previous_row = state.history[-1] if state.history else {"seconds": 0.0, "rankme": 0.0}
        if state.training_step.guard.consecutive_failures:  # The last outputs are not finite.
            last_batch_metrics = {"rankme": previous_row["rankme"]}
        else:
            last_batch_metrics = self._compute_last_batch_metrics(state)
        means |= {name: value for name, value in last_batch_metrics.items() if name not in means}
        if state.fabric.world_size > 1:
            values = state.fabric.strategy.all_reduce(
                torch.tensor(list(means.values()), device=state.fabric.device)
            )
            means = dict(zip(means, values.tolist(), strict=True))

        step_count = state.step - self._epoch_start_step
        skipped_step_count = step_count - finite_batch_count // schedule.accumulation
        if skipped_step_count and state.fabric.is_global_zero:
            logger.warning(
                f"epoch {state.epoch} skipped {skipped_step_count} of {step_count} step(s), whose "
                "loss or gradients were not finite"
            )
        seconds = state.clock.seconds
        epoch_seconds = seconds - previous_row["seconds"]
        state.history.append(
            {
                "epoch": state.epoch,
                "step": state.step,
                "seconds": seconds,
                "lr": self._epoch_lr,
                **means,
                "images_per_second": step_count * schedule.images_per_step / epoch_seconds,
                "data_wait_seconds": state.data_wait_seconds,
            }
        )
        self._epoch_start_step = state.step
        state.data_wait_seconds = 0.0

    def _compute_last_batch_metrics(self, state: TrainingState) -> dict[str, float]:
        """Return the metrics that are too costly for each step, and warn of a collapse."""
        views = state.views
        with torch.no_grad():
            metrics = state.training_step.module.method.metrics(views, every=True)
        outputs = [views.features[0], *views.projections[:1]]
        ranks = [compute_rankme(output) for output in outputs]
        has_collapsed = any(
            is_collapsed(rank, min(output.shape))
            for rank, output in zip(ranks, outputs, strict=True)
        )
        if has_collapsed and not self._was_collapsed and state.fabric.is_global_zero:
            logger.warning(
                "the run is collapsing: its outputs span about one dimension. Lower optimizer.lr, "
                "or give the loss's decorrelating terms more weight."
            )
        self._was_collapsed = has_collapsed
        return {**{name: float(value) for name, value in metrics.items()}, "rankme": ranks[0]}
