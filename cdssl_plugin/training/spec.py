"""The input of the training loop."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from cdssl_plugin.config.schema import Config
from cdssl_plugin.data.splits import Splits
from cdssl_plugin.distillation.targets import TeacherTargets
from cdssl_plugin.models.encoder import Encoder
from cdssl_plugin.training.distributed import DistributedContext
from cdssl_plugin.training.schedule import StepSchedule


@dataclass(frozen=True)
class TrainingSpec:
    """Everything that a training process needs. It is pickled for spawned processes.

    Attributes:
        config: The run's config.
        initial_encoder: The encoder before training. Training works on a copy.
        splits: The images. Training reads `splits.train`.
        schedule: The batch size and the step limit.
        context: The devices and processes.
        output_directory: Where the checkpoint and the metrics are written.
        metadata: Stored in each checkpoint, with `history`, `finished` and `length` updated.
        order_seed: Seeds the order of the images and their augmentations.
        head_state_dict: A state dict from which the head and the method's state are loaded.
        teacher_targets: The targets of a distillation.
        resume_path: The checkpoint from which this run resumes.
    """

    config: Config
    initial_encoder: Encoder
    splits: Splits
    schedule: StepSchedule
    context: DistributedContext
    output_directory: Path
    metadata: Mapping[str, Any]
    order_seed: int
    head_state_dict: Mapping[str, Tensor] | None = None
    teacher_targets: TeacherTargets | None = None
    resume_path: Path | None = None
