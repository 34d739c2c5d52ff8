"""The networks that a run trains, and their forward pass."""

import copy
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import torch
from lightly.utils.benchmarking import OnlineLinearClassifier
from timm.layers import convert_sync_batchnorm
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from cdssl_plugin.adaptation.setup import freeze_early_layers
from cdssl_plugin.config.schema import Config
from cdssl_plugin.methods import build_method
from cdssl_plugin.methods.base import Views, forward_pooled_features
from cdssl_plugin.models.backbones import load_state_dict_strict
from cdssl_plugin.models.encoder import Encoder
from cdssl_plugin.training.batchnorm import SyncBatchNormMode
from cdssl_plugin.utils.seeding import derive_seed, fork_rng_with_seed


class ForwardOutput(NamedTuple):
    """The result of one batch.

    Attributes:
        loss: The scalar to differentiate: the method's loss plus that of the online probe.
        metrics: Detached scalars to log. "loss" is the method's loss alone.
        views: The outputs that the method saw.
    """

    loss: Tensor
    metrics: dict[str, Tensor]
    views: Views


def _get_trainable_parameters(*modules: nn.Module | None) -> list[nn.Parameter]:
    parameters = (p for module in modules if module is not None for p in module.parameters())
    return [parameter for parameter in parameters if parameter.requires_grad]


class PretrainingModule(nn.Module):
    """A backbone with a method's head and loss, and an online linear probe.

    The attribute names are solo-learn's, so that its scripts can read the checkpoint.

    Args:
        config: The run's config.
        initial_encoder: The encoder whose backbone is copied and trained.
        global_batch_size: The images in a batch over all ranks.
        num_classes: The classes of the online probe, or 0 for no probe.
        sync_batchnorm_device: The device on which BatchNorm sees the batch of all ranks, or None.
    """

    def __init__(
        self,
        config: Config,
        initial_encoder: Encoder,
        global_batch_size: int,
        num_classes: int = 0,
        sync_batchnorm_device: torch.device | None = None,
    ) -> None:
        super().__init__()
        self.has_head = config.head
        self.backbone = copy.deepcopy(initial_encoder.backbone)
        preprocessing = initial_encoder.preprocessing
        blank_image = torch.zeros(1, preprocessing.channels, preprocessing.size, preprocessing.size)
        with torch.no_grad():
            feature_dim = forward_pooled_features(self.backbone.eval(), blank_image).shape[1]
        with fork_rng_with_seed(derive_seed(config.seed)):
            self.method = build_method(config)
            self.projector = self.method.head(feature_dim) if config.head else nn.Identity()
            with torch.no_grad():
                projection_dim = self.projector.eval()(torch.zeros(1, feature_dim)).shape[1]
            # A teacher that `setup` copies inherits these BatchNorm layers and their modes.
            self._configure_batchnorm(config, sync_batchnorm_device)
            if config.adapt.enabled:
                freeze_early_layers(self.backbone, config.adapt.trained_share)
            self.method.setup(self.backbone, self.projector, (global_batch_size, projection_dim))
            self.classifier = None
            if num_classes:
                self.classifier = OnlineLinearClassifier(feature_dim, num_classes)

    def _configure_batchnorm(self, config: Config, sync_device: torch.device | None) -> None:
        self._uses_sync_mode = sync_device is not None and sync_device.type != "cuda"
        if sync_device is not None and sync_device.type == "cuda":
            self.backbone = convert_sync_batchnorm(self.backbone)
            self.projector = convert_sync_batchnorm(self.projector)
        self.train()
        if config.adapt.enabled and config.adapt.freeze_batchnorm:
            for layer in self.backbone.modules():
                if isinstance(layer, nn.modules.batchnorm._BatchNorm):
                    layer.eval()

    def get_parameter_lists(
        self,
    ) -> tuple[list[nn.Parameter], list[nn.Parameter], list[nn.Parameter]]:
        """Return the trained parameters of the backbone, the head and method, and the probe."""
        return (
            _get_trainable_parameters(self.backbone),
            _get_trainable_parameters(self.projector, self.method),
            _get_trainable_parameters(self.classifier),
        )

    def load_head(self, state_dict: Mapping[str, Tensor]) -> None:
        """Load the head and the method's state from the `state_dict` of a finished run."""
        for name, module in (("projector", self.projector), ("method", self.method)):
            module_state = {
                key.removeprefix(f"{name}."): value
                for key, value in state_dict.items()
                if key.startswith(f"{name}.")
            }
            load_state_dict_strict(module, module_state, f"the {name} in continue_from differs")

    def enable_compilation(self) -> None:
        """Fuse the kernels of the backbone and the head with `torch.compile`."""
        self.encode = torch.compile(self.encode, dynamic=False)  # type: ignore[method-assign]

    def encode(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the features and the projections of one view."""
        features = forward_pooled_features(self.backbone, inputs)
        return features, self.projector(features)

    def forward(
        self, inputs: Sequence[Tensor], labels: Tensor, targets: Sequence[Tensor] = ()
    ) -> ForwardOutput:
        """Compute the loss of one batch.

        Args:
            inputs: The normalized views, each of shape (batch, channels, size, size).
            labels: The classes for the online probe, of shape (batch,), with -1 for no label.
            targets: In a distillation, the teacher's embedding of each view.
        """
        with SyncBatchNormMode() if self._uses_sync_mode else nullcontext():
            features, projections = zip(*map(self.encode, inputs), strict=True)
            teacher_outputs = (targets, ()) if targets else self.method.forward_teacher(inputs)
        views = Views.gather(
            inputs, features, projections if self.has_head else (), teacher_outputs
        )
        loss, metrics = self.method(views)
        metrics = {"loss": loss.detach(), **metrics}
        if self.classifier is not None:
            logits = self.classifier(torch.cat(features[:2]))
            labels = labels.repeat(2)
            label_count = (labels >= 0).sum().clamp(min=1)
            probe_loss = cross_entropy(logits, labels, ignore_index=-1, reduction="sum")
            loss = loss + probe_loss / label_count
            metrics["online_top1"] = 100 * (logits.argmax(dim=1) == labels).sum() / label_count
        return ForwardOutput(loss, metrics, views)
