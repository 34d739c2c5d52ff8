"""The training time of a run, and the fitting of its schedule into `max_minutes`."""

import time
from collections.abc import Iterator
from contextlib import contextmanager


class TrainingClock:
    """Measures the wall time of training.

    Args:
        initial_seconds: The time that a resumed run has already trained for.
    """

    def __init__(self, initial_seconds: float = 0.0) -> None:
        self._origin = time.perf_counter() - initial_seconds

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._origin

    @contextmanager
    def pause(self) -> Iterator[None]:
        """Exclude the time spent in the context, such as an evaluation."""
        start_time = time.perf_counter()
        yield
        self._origin += time.perf_counter() - start_time


class TimeBudget:
    """Estimates the total step count of a timed run, so that its schedule ends with the budget.

    The schedule advances in proportion to the elapsed time, whatever the speed of the steps.

    Args:
        budget_seconds: The total training time.
        step_limit: The step count from `max_epochs` and `max_steps`.
        startup_end_step: The last step that includes one-time work, such as compilation. The time
            up to it counts against the budget, but does not advance the schedule.
        progress: The fraction of the schedule that a resumed run has completed.
    """

    def __init__(
        self, budget_seconds: float, step_limit: int, startup_end_step: int, progress: float = 0.0
    ) -> None:
        self.budget_seconds = budget_seconds
        self.step_limit = step_limit
        self.startup_end_step = startup_end_step
        self.progress = progress
        self._previous_seconds = 0.0

    def update(self, step: int, seconds: float, step_seconds: float) -> int:
        """Record a completed step, and return the estimated total. `step` itself ends the run.

        Args:
            step: The number of completed steps.
            seconds: The training time so far.
            step_seconds: The duration of the latest step.
        """
        is_startup = step <= self.startup_end_step
        next_step_seconds = 0.0 if is_startup else step_seconds
        if seconds + next_step_seconds / 2 >= self.budget_seconds:
            self.progress = 1.0
            return step
        if not is_startup:
            remaining_seconds = self.budget_seconds - self._previous_seconds
            elapsed_fraction = (seconds - self._previous_seconds) / remaining_seconds
            self.progress += (1 - self.progress) * elapsed_fraction
        self._previous_seconds = seconds
        return self.estimate_total_steps(step)

    def estimate_total_steps(self, step: int) -> int:
        """Return the total at which `step` is the fraction `progress` of the run."""
        if self.progress * self.step_limit <= step:
            return self.step_limit
        return max(step + 1, round(step / self.progress))
