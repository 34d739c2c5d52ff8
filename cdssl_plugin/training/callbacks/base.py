"""The hooks of the training loop."""

from cdssl_plugin.training.state import TrainingState


class Callback:
    """The base class of callbacks. Every hook does nothing by default."""

    def on_step_end(self, state: TrainingState) -> None:
        """Run after each optimizer step. Reading a device tensor here stalls a GPU."""

    def on_epoch_end(self, state: TrainingState) -> None:
        """Run after the last step of each epoch, and after the last step of the run."""

    def close(self) -> None:
        """Release resources when training ends, fails or is interrupted."""


class DecileTrigger:
    """Fires once for each tenth of a run that is completed."""

    def __init__(self) -> None:
        self._last_decile = 0

    def update(self, state: TrainingState) -> bool:
        """Return whether another tenth has been completed since the previous call."""
        decile = 10 * state.step // state.total_steps
        is_due = decile > self._last_decile
        self._last_decile = max(decile, self._last_decile)
        return is_due
