"""The specification of a run: everything that is decided before training."""

import os
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from cdssl_plugin.adaptation.setup import get_frozen_parameter_names
from cdssl_plugin.checkpoint.fingerprints import RunFingerprints, read_fingerprints
from cdssl_plugin.checkpoint.io import Checkpoint
from cdssl_plugin.checkpoint.metadata import CheckpointMetadata
from cdssl_plugin.commands.distill import DistillationSpec
from cdssl_plugin.commands.run_directory import RunDirectory
from cdssl_plugin.config.identity import DATA_PATH_KEYS, flatten_config
from cdssl_plugin.config.resume import update_config
from cdssl_plugin.config.schema import Config
from cdssl_plugin.data.datamodule import DataModule
from cdssl_plugin.data.splits import Splits
from cdssl_plugin.models.encoder import Encoder
from cdssl_plugin.training.distributed import DistributedContext
from cdssl_plugin.training.schedule import StepSchedule

SELECTION_KEYS = ("adapt.blend",)
"""Settings that take effect after training, so that they can change without a new run."""


@dataclass(frozen=True, eq=False)
class RunSpec:
    """A resolved run. `commands.resolve.resolve_run` creates it, and `execute_run` executes it.

    Attributes:
        config: Complete, with the image size and `adapt.enabled` resolved.
        initial_encoder: The encoder before training.
        pretrained: Whether `initial_encoder` had been trained before.
        data_module: Holds the user's Python objects, and caches the images between runs.
        splits: The images.
        schedule: The batch size and the number of steps.
        context: The device, the precision and the processes.
        identity: The training settings, the world size ("devices"), and digests of the images
            ("images"), of pretrained weights ("start") and of a custom module ("module",
            "module_weights"). Runs with equal identities end on equal weights.
        directory: Where the run is written.
        inherited_image_hashes: (n,) hashes of the images that `initial_encoder` was trained on.
        inherited_fingerprints: (m, 16, 16) thumbnails of those images, if they are known.
        distillation: The teacher, if the run has one.
        parent_checkpoint: The earlier run that `initial_encoder` comes from.
        resume_checkpoint: This run's latest state, unless it is new.
        checkpoint_signature: That of the checkpoint in `directory` when it was read, if it was.
    """

    config: Config
    initial_encoder: Encoder
    pretrained: bool
    data_module: DataModule
    splits: Splits
    schedule: StepSchedule
    context: DistributedContext
    identity: dict[str, Any]
    directory: RunDirectory
    inherited_image_hashes: Tensor
    inherited_fingerprints: Tensor
    distillation: DistillationSpec | None = None
    parent_checkpoint: Checkpoint | None = None
    resume_checkpoint: Checkpoint | None = None
    checkpoint_signature: tuple[int, ...] | None = None

    @property
    def frozen_parameter_names(self) -> set[str]:
        """The backbone's parameters that training leaves unchanged."""
        backbone = self.initial_encoder.backbone
        names = {name for name, value in backbone.named_parameters() if not value.requires_grad}
        if self.config.adapt.enabled:
            names.update(get_frozen_parameter_names(backbone, self.config.adapt.trained_share))
        return names

    def _get_initial_state_dict(self) -> dict[str, Tensor] | None:
        # Pretrained and user-supplied weights cannot be rebuilt from config.seed, so store them.
        if not self.pretrained and self.data_module.module is None:
            return None
        frozen_names = self.frozen_parameter_names
        state_dict = self.initial_encoder.backbone.state_dict()
        return {key: value for key, value in state_dict.items() if key not in frozen_names}

    @property
    def trained_image_hashes(self) -> Tensor:
        """The images that the final weights are trained on or selected with."""
        image_hashes = [self.inherited_image_hashes, self.splits.trainval.image_hashes]
        if self.resume_checkpoint is not None:
            image_hashes.append(self.resume_checkpoint.trained_image_hashes)
        return torch.cat(image_hashes).unique()

    def build_fingerprints(self) -> RunFingerprints:
        """Return the fingerprints of the inherited images and of `trained_image_hashes`."""
        if self.resume_checkpoint is not None:
            stored = read_fingerprints(self.resume_checkpoint)
            if len(stored.trained):
                return stored
        images = self.splits.trainval
        inherited = self.inherited_fingerprints
        if len(inherited):
            images = images.select(~torch.isin(images.image_hashes, self.inherited_image_hashes))
        return RunFingerprints(inherited, torch.cat([inherited, images.fingerprints]))

    def build_metadata(self) -> CheckpointMetadata:
        """Return the metadata with which training starts or resumes."""
        history = self.resume_checkpoint.metadata.history if self.resume_checkpoint else []
        # With absolute paths, the run can be evaluated from any working directory.
        values = flatten_config(self.config.model_dump())
        paths = {key: os.path.abspath(values[key]) for key in DATA_PATH_KEYS if values[key]}
        return CheckpointMetadata(
            encoder=self.initial_encoder.spec.to_dict(),
            config=update_config(self.config, paths).model_dump(),
            identity=self.identity,
            schedule=asdict(self.schedule),
            pretrained=self.pretrained,
            inherited_image_hashes=self.inherited_image_hashes,
            trained_image_hashes=self.trained_image_hashes,
            history=history,
            initial_state_dict=self._get_initial_state_dict(),
        )
