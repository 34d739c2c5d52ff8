"""Resolution of an evaluation: the encoder, its test images and its initial encoder."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch

from cdssl_plugin.adaptation.setup import apply_adaptation_defaults
from cdssl_plugin.checkpoint import format1, format2
from cdssl_plugin.checkpoint.fingerprints import read_fingerprints
from cdssl_plugin.checkpoint.io import Checkpoint
from cdssl_plugin.commands.initial_state import load_initial_encoder
from cdssl_plugin.config.layers import ConfigLayers
from cdssl_plugin.config.schema import Config
from cdssl_plugin.data.datamodule import DataModule
from cdssl_plugin.data.evaluation_config import build_evaluation_config
from cdssl_plugin.data.splits import NO_IMAGE_HASHES, Splits
from cdssl_plugin.errors import UserError
from cdssl_plugin.evaluation.metrics import Metrics, compute_linear_top1, compute_metrics
from cdssl_plugin.models.data_init import initialize_from_data
from cdssl_plugin.models.encoder import Encoder
from cdssl_plugin.models.factory import build_encoder
from cdssl_plugin.models.pretrained import load_encoder, resize_encoder
from cdssl_plugin.report.tables import START_ROW, UNTRAINED_ROW
from cdssl_plugin.utils.device import resolve_device
from cdssl_plugin.utils.logging import logger
from cdssl_plugin.utils.seeding import fork_rng_with_seed

# The pairs of the paper's Table 5 whose target needs no download.
_DEFAULT_TRANSFER_RECIPES = {"mnist": "digits"}
_SEEN_IMAGES_REMEDY = (
    "Name other images with data.val_path=DIR, or evaluate on training images with score_seen=true"
)


@dataclass(frozen=True)
class TransferEvaluation:
    """The paper's Table 5: a linear probe on another dataset, with the encoder's preprocessing."""

    config: Config
    data_module: DataModule

    @classmethod
    def from_config(cls, source_config: Config, recipe: str | None) -> Self | None:
        """Open the dataset of `recipe`, or the default target for `source_config` if it has one."""
        source_data = source_config.data
        recipe = recipe or _DEFAULT_TRANSFER_RECIPES.get(source_data.dataset)
        if recipe is None:
            return None
        overrides = {"recipe": recipe, "probe.epochs": source_config.probe.epochs}
        if recipe != "digits" and source_data.is_builtin and source_data.train_path:
            overrides["data.train_path"] = source_data.train_path  # torchvision's dataset root
        config = ConfigLayers.from_overrides(overrides).to_config()
        data_module = DataModule(include_unlabeled=False)
        data_module.get_source(config.data)  # Fail before training if the dataset is missing.
        return cls(config, data_module)

    def compute_top1(self, encoder: Encoder, device: torch.device) -> float:
        """Return the linear probe's accuracy in percent."""
        splits = self.data_module.get_splits(self.config, encoder.preprocessing)
        return compute_linear_top1(encoder, splits, self.config, device)


def _restore_format1_split(
    checkpoint: Checkpoint, config: Config, data_module: DataModule, *, allow_seen: bool
) -> tuple[Config, bool]:
    """Restore the holdout of a format-1 run, which stored no image hashes.

    Returns:
        The config, and whether the run is known not to have trained on its test images.
    """
    restored_config = format1.restore_holdout(checkpoint, config, data_module)
    has_same_images = restored_config is not None
    config = restored_config or config
    data = config.data
    stored_data = checkpoint.config.data
    trained_on_all = stored_data.no_labels or (
        stored_data.val_path and stored_data.evaluate_on == "test"
    )
    has_holdout = has_same_images and not trained_on_all
    if data.is_builtin or data.val_path or data.no_labels or has_holdout:
        return config, True
    has_same_path = data.train_path and os.path.abspath(data.train_path) == stored_data.train_path
    if (has_same_images or has_same_path) and not allow_seen:
        reason = "read other files, so its holdout is unknown"
        if has_same_images:
            reason = "trained on all of it"
        raise UserError(f"{data.train_path}: this run of 0.2.0 {reason}. {_SEEN_IMAGES_REMEDY}")
    return config, False


def _prepare_hub_encoder(
    encoder: Encoder, request: ConfigLayers, data_module: DataModule
) -> tuple[Encoder, Config]:
    """Give a hub model the image size and channels with which `pretrain` would adapt it."""
    config = apply_adaptation_defaults(request, encoder).to_config()
    encoder = build_encoder(
        config,
        data_module.get_statistics(config.data),
        encoder,
        pretrained=True,
        is_size_configured=bool(request.overrides.get("data.image_size")),
    )
    return encoder, config


def _prepare_local_encoder(
    encoder: Encoder, request: ConfigLayers, data_module: DataModule
) -> tuple[Encoder, Config]:
    """Apply a given image size, and check the images' value range against the encoder's."""
    config = format2.inherit_split_mode(request, encoder.checkpoint).to_config()
    image_size = request.overrides.get("data.image_size") or encoder.preprocessing.size
    encoder = resize_encoder(encoder, image_size)
    preprocessing = data_module.get_statistics(config.data).resolve_value_range(
        encoder.preprocessing, config.data.value_range, "data.value_range"
    )
    return encoder.with_preprocessing(preprocessing), config


@dataclass(frozen=True)
class EvaluationSpec:
    """An encoder, and the images and the device on which it is evaluated.

    Attributes:
        name: The encoder's row in the results table.
        may_score_seen: Whether pretraining images may be in the test split, either on request or
            because the weights do not record their training images.
    """

    name: str
    encoder: Encoder
    config: Config
    splits: Splits
    device: torch.device
    may_score_seen: bool

    @classmethod
    def from_overrides(
        cls,
        weights: str | Encoder,
        overrides: Mapping[str, Any],
        data_module: DataModule,
        score_seen: bool = False,
    ) -> Self:
        """Load an encoder and read its images.

        Args:
            weights: An encoder, or a path or name that `load_encoder` accepts.
            overrides: Dotted config keys. By default, the pretraining images are used.
            data_module: The images that were given as Python objects.
            score_seen: Whether pretraining images may be in the test split.
        """
        if isinstance(weights, Encoder):
            encoder = weights
        else:
            encoder = load_encoder(weights, module=data_module.module)
        checkpoint = encoder.checkpoint
        request = build_evaluation_config(encoder.config, overrides)
        if checkpoint or isinstance(weights, Encoder) or Path(weights).exists():
            encoder, config = _prepare_local_encoder(encoder, request, data_module)
        else:
            encoder, config = _prepare_hub_encoder(encoder, request, data_module)
            logger.info(f"Evaluating {weights} at {encoder.preprocessing.size} px")

        exclude_seen = False
        seen_hashes = NO_IMAGE_HASHES
        seen_fingerprints = None
        if checkpoint and checkpoint.is_native and not score_seen:
            exclude_seen = True
            seen_hashes = checkpoint.metadata.trained_image_hashes
            seen_fingerprints = read_fingerprints(checkpoint).trained
        if checkpoint and checkpoint.version == 1:
            config, has_holdout = _restore_format1_split(
                checkpoint, config, data_module, allow_seen=score_seen
            )
            exclude_seen = exclude_seen and has_holdout
        splits = data_module.get_splits(
            config,
            encoder.preprocessing,
            seen_hashes=seen_hashes,
            seen_fingerprints=seen_fingerprints,
        )
        if splits.test is None and splits.num_classes and len(seen_hashes):
            raise UserError(
                f"the encoder was pretrained on every labeled image. {_SEEN_IMAGES_REMEDY}"
            )
        return cls(
            name=str(encoder.config.get("method", encoder.spec.name)),
            encoder=encoder,
            config=config,
            splits=splits,
            device=resolve_device(config.accelerator, config.devices),
            may_score_seen=not exclude_seen,
        )

    def build_initial_encoder(self) -> tuple[str, Encoder]:
        """Return the row name and the encoder that the run began with, or else an untrained one."""
        spec = self.encoder.spec
        checkpoint = self.encoder.checkpoint
        module = self.encoder.backbone if spec.is_custom else None
        if checkpoint and checkpoint.is_native and checkpoint.metadata.initial_state_dict:
            encoder = load_initial_encoder(checkpoint, module)
            encoder = resize_encoder(encoder, spec.preprocessing.size)
            row = START_ROW if checkpoint.metadata.pretrained else UNTRAINED_ROW
            return row, encoder.with_preprocessing(spec.preprocessing)
        with fork_rng_with_seed(self.config.seed):
            encoder = Encoder(spec.build(module), spec)
        initialize_from_data(encoder, self.splits.trainval, self.device)
        return UNTRAINED_ROW, encoder

    def compute_metrics(self, encoder: Encoder, transfer: TransferEvaluation | None) -> Metrics:
        """Evaluate `encoder` on the splits, and on the transfer dataset if there is one."""
        metrics = compute_metrics(encoder, self.splits, self.config, self.device)
        if transfer:
            metrics["transfer_top1"] = transfer.compute_top1(encoder, self.device)
        return metrics
