"""The mutable state of a run, and its form in a checkpoint."""

import copy
from dataclasses import asdict, dataclass, field, replace
from importlib.metadata import version
from typing import Any

from lightning_fabric import Fabric
from lightning_fabric.utilities import move_data_to_device

from cdssl_plugin.checkpoint.io import METADATA_KEY
from cdssl_plugin.methods.base import Views
from cdssl_plugin.models.encoder import Encoder
from cdssl_plugin.training.clock import TimeBudget, TrainingClock
from cdssl_plugin.training.spec import TrainingSpec
from cdssl_plugin.training.step import TrainingStep

_SCALER_KEY = "MixedPrecision"  # Lightning's name for the state of the gradient scaler.
_BUDGET_PROGRESS_KEY = "time_budget_progress"


@dataclass
class TrainingState:
    """What the loop updates and the callbacks read.

    Attributes:
        spec: The run's fixed inputs.
        fabric: This process's device and collectives.
        training_step: Holds the networks and the optimizer.
        total_steps: The run's length. With a time budget, it is the current estimate.
        time_budget: The budget from `max_minutes`, or None.
        step: The number of completed steps.
        step_seconds: The duration of the latest step.
        data_wait_seconds: The time spent waiting for batches since the epoch began.
        lr_factor: The schedule's factor in the latest step.
        views: The outputs of the latest step.
        clock: The training time.
        history: One row of metrics for each epoch.
    """

    spec: TrainingSpec
    fabric: Fabric
    training_step: TrainingStep
    total_steps: int
    time_budget: TimeBudget | None = None
    step: int = 0
    step_seconds: float = 0.0
    data_wait_seconds: float = 0.0
    lr_factor: float = 0.0
    views: Views = Views((), (), ())  # noqa: RUF009
    clock: TrainingClock = field(default_factory=TrainingClock)
    history: list[dict[str, float]] = field(default_factory=list)

    @property
    def epoch(self) -> int:
        """The one-based epoch of the latest step."""
        return self.spec.schedule.count_epochs(self.step)

    @property
    def is_finished(self) -> bool:
        return self.step >= self.total_steps

    def copy_encoder(self) -> Encoder:
        """Return the current encoder as a copy, so that using it changes nothing in training."""
        backbone = copy.deepcopy(self.training_step.module.backbone)
        return Encoder(backbone, self.spec.initial_encoder.spec)

    def to_checkpoint(self) -> dict[str, Any]:
        """Return the checkpoint's content on the CPU, with the keys that solo-learn reads."""
        schedule = self.spec.schedule
        if self.is_finished:
            schedule = replace(schedule, steps=self.step)
        tensors = {
            "state_dict": self.training_step.module.state_dict(),
            "optimizer_states": [self.training_step.optimizer.state_dict()],
        }
        return {
            **move_data_to_device(tensors, "cpu"),
            "epoch": self.epoch,
            "global_step": self.step,
            "pytorch-lightning_version": version("pytorch-lightning"),
            _SCALER_KEY: self.training_step.scaler.state_dict(),
            _BUDGET_PROGRESS_KEY: self.time_budget and self.time_budget.progress,
            METADATA_KEY: {
                **self.spec.metadata,
                "length": asdict(schedule),
                "history": self.history,
                "finished": self.is_finished,
            },
        }

    def load_checkpoint(self, content: dict[str, Any]) -> None:
        """Restore the state from the `content` of a checkpoint of any format version."""
        self.training_step.module.load_state_dict(content["state_dict"])
        self.training_step.optimizer.load_state_dict(content["optimizer_states"][0])
        if content.get(_SCALER_KEY):
            self.training_step.scaler.load_state_dict(content[_SCALER_KEY])
        self.step = content["global_step"]
        self.history = list(content[METADATA_KEY]["history"])
        if self.time_budget is None or content.get(_BUDGET_PROGRESS_KEY) is None:
            self.time_budget = None  # Format 2 fixed the step count of a timed run in advance.
            return
        self.time_budget.progress = content[_BUDGET_PROGRESS_KEY]
        self.time_budget.startup_end_step += self.step
        self.total_steps = self.time_budget.estimate_total_steps(self.step)
