"""Checkpoints and metrics.csv."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from cdssl_plugin.checkpoint.io import CHECKPOINT_FILENAME, write_checkpoint
from cdssl_plugin.errors import DivergenceError, UserError
from cdssl_plugin.models.data_init import fit_feature_mean
from cdssl_plugin.models.encoder import Encoder
from cdssl_plugin.training.callbacks.base import Callback
from cdssl_plugin.training.state import TrainingState
from cdssl_plugin.utils.io import write_csv
from cdssl_plugin.utils.logging import logger

# A GPU can finish an epoch faster than a disk writes the checkpoint.
_DEFAULT_GPU_MIN_SECONDS = 20.0


def write_metrics(output_directory: Path, history: Sequence[Mapping[str, float]]) -> None:
    """Write metrics.csv, or warn if it is locked. The checkpoint holds the same rows."""
    try:
        write_csv(output_directory / "metrics.csv", history)
    except UserError as error:
        logger.warning("%s Training continues.", error)


class CheckpointSaver(Callback):
    """Saves the checkpoint and metrics.csv at the epochs that `config.checkpoint` selects."""

    def __init__(self, state: TrainingState) -> None:
        self._options = state.spec.config.checkpoint
        default_min_seconds = 0.0 if state.fabric.device.type == "cpu" else _DEFAULT_GPU_MIN_SECONDS
        min_seconds: float | None = self._options.min_seconds
        self._min_seconds = default_min_seconds if min_seconds is None else min_seconds
        self._last_save_seconds = state.history[-1]["seconds"] if state.history else 0.0

    def _is_due(self, state: TrainingState) -> bool:
        if state.is_finished:
            return True
        if not self._options.enabled or state.epoch % self._options.frequency:
            return False
        if state.training_step.guard.consecutive_failures:  # A resumed run repeats those steps.
            return False
        seconds_since_save = state.clock.seconds - self._last_save_seconds
        return self._options.keep_prev or seconds_since_save >= self._min_seconds

    def on_epoch_end(self, state: TrainingState) -> None:
        is_due = self._is_due(state)
        if is_due:
            self._save(state)
        if is_due or not self._min_seconds:
            write_metrics(state.spec.output_directory, state.history)

    def _save(self, state: TrainingState) -> None:
        spec = state.spec
        if state.is_finished:
            encoder = Encoder(state.training_step.module.backbone, spec.initial_encoder.spec)
            fit_feature_mean(encoder, spec.splits.train, state.fabric.device)
        content = state.to_checkpoint()
        if not all(tensor.isfinite().all() for tensor in content["state_dict"].values()):
            raise DivergenceError(
                f"the weights are not finite after step {state.step}, so they were not saved. "
                "The last checkpoint is intact. Try a lower optimizer.lr."
            )
        if self._options.keep_prev:
            write_checkpoint(spec.output_directory / f"epoch-{state.epoch}.ckpt", content)
        write_checkpoint(spec.output_directory / CHECKPOINT_FILENAME, content)
        self._last_save_seconds = state.clock.seconds
