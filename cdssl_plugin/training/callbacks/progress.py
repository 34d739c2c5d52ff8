"""Progress and expected duration, for the user who watches a run."""

from tqdm import tqdm

from cdssl_plugin.training.callbacks.base import Callback, DecileTrigger
from cdssl_plugin.training.clock import TimeBudget
from cdssl_plugin.training.state import TrainingState
from cdssl_plugin.utils.logging import create_progress_bar, logger

_FIRST_LINE_SECONDS = 5
_LINE_INTERVAL_SECONDS = 30
_LONG_CPU_RUN_HOURS = 2
_MIN_USEFUL_STEP_COUNT = 20
_HIDDEN_COLUMNS = ("epoch", "step", "seconds", "lr", "images_per_second", "data_wait_seconds")


class ProgressReporter(Callback):
    """Shows a bar on a terminal or in a notebook, and otherwise logs a line at intervals."""

    def __init__(self, state: TrainingState) -> None:
        self._images_per_step = state.spec.schedule.images_per_step
        self._bar = create_progress_bar(
            total=state.total_steps * self._images_per_step,
            initial=state.step * self._images_per_step,
            unit="img",
            unit_scale=True,
            smoothing=0.05,
        )
        self._epoch_trigger = DecileTrigger()
        self._first_step = state.step + 1
        self._first_step_end_seconds = 0.0
        self._next_line_seconds: float = _FIRST_LINE_SECONDS

    def on_step_end(self, state: TrainingState) -> None:
        self._bar.total = state.total_steps * self._images_per_step
        self._bar.update(self._images_per_step)
        if state.step == self._first_step:  # It includes one-time work, so it is not measured.
            self._first_step_end_seconds = state.clock.seconds
            return
        seconds = state.clock.seconds - self._first_step_end_seconds
        if seconds < self._next_line_seconds:
            return
        is_first_line = self._next_line_seconds == _FIRST_LINE_SECONDS
        self._next_line_seconds = seconds + _LINE_INTERVAL_SECONDS
        steps_per_second = (state.step - self._first_step) / seconds
        remaining_seconds = (state.spec.schedule.steps - state.step) / steps_per_second
        if state.time_budget is not None:
            budget_seconds = max(0, state.time_budget.budget_seconds - state.clock.seconds)
            remaining_seconds = min(remaining_seconds, budget_seconds)
        if self._bar.disable or is_first_line:
            logger.info(
                f"step {state.step:,}/{state.total_steps:,}: "
                f"{steps_per_second * self._images_per_step:,.0f} images a second, "
                f"about {tqdm.format_interval(remaining_seconds)} left"
            )
        hours = remaining_seconds / 3600
        is_untimed_cpu_run = state.fabric.device.type == "cpu" and state.time_budget is None
        if is_first_line and is_untimed_cpu_run and hours > _LONG_CPU_RUN_HOURS:
            logger.warning(
                f"this run needs about {hours:,.0f} hours on this CPU. recipe=fast takes minutes, "
                "and max_minutes=N fits any recipe into a budget."
            )

    def on_epoch_end(self, state: TrainingState) -> None:
        row = state.history[-1]
        previous_seconds = state.history[-2]["seconds"] if len(state.history) > 1 else 0
        is_long_epoch = row["seconds"] - previous_seconds > _LINE_INTERVAL_SECONDS
        if self._epoch_trigger.update(state) or is_long_epoch:
            values = "  ".join(
                f"{name} {value:.4g}"
                for name, value in row.items()
                if name not in _HIDDEN_COLUMNS and not name.endswith("_share")
            )
            epoch_count = state.spec.schedule.count_epochs(state.total_steps)
            logger.info(f"epoch {state.epoch}/{epoch_count}  {values}")
        if state.is_finished:
            logger.info(f"Trained for {state.step:,} steps in {row['seconds']:,.1f} s")

    def close(self) -> None:
        self._bar.close()


class TimeBudgetWarning(Callback):
    """Warns, as soon as a step has been timed, if `max_minutes` holds too few steps to learn."""

    def __init__(self, time_budget: TimeBudget) -> None:
        self._time_budget = time_budget
        self._is_checked = False

    def on_step_end(self, state: TrainingState) -> None:
        budget = self._time_budget
        # Only compilation and a GPU's kernel selection make the first steps far slower.
        has_slow_startup = (
            state.spec.config.performance.compile or state.fabric.device.type != "cpu"
        )
        is_startup = has_slow_startup and state.step <= budget.startup_end_step
        if self._is_checked or (is_startup and not state.is_finished):
            return
        self._is_checked = True
        remaining_seconds = max(0, budget.budget_seconds - state.clock.seconds)
        step_count = state.step + round(remaining_seconds / state.step_seconds)
        if step_count < min(_MIN_USEFUL_STEP_COUNT, budget.step_limit):
            logger.warning(
                f"max_minutes={budget.budget_seconds / 60:g} holds only about {step_count} "
                f"step(s) of {state.step_seconds:.1f} s, which is too few to learn much. Raise "
                "max_minutes, or lower data.image_size or optimizer.batch_size."
            )
