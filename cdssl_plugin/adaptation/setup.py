"""Config defaults and frozen layers for the adaptation of pretrained weights."""

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from cdssl_plugin.config.layers import ConfigLayers
from cdssl_plugin.config.loading import PRETRAIN_CONFIG_DIRECTORY, read_yaml
from cdssl_plugin.models.encoder import Encoder

_ADAPT_CONFIG_DIRECTORY = PRETRAIN_CONFIG_DIRECTORY / "adapt"
# Weights that were pretrained at up to this image size keep their size by default.
_MAX_RETAINED_IMAGE_SIZE = 96


def apply_adaptation_defaults(
    request: ConfigLayers, initial_encoder: Encoder, *, has_teacher: bool = False
) -> ConfigLayers:
    """Return `request` with the defaults of scripts/pretrain/adapt for `initial_encoder`."""
    file_name = "distillation.yaml" if has_teacher else "defaults.yaml"
    request = request.with_defaults(read_yaml(_ADAPT_CONFIG_DIRECTORY / file_name))
    if not any(isinstance(module, _BatchNorm) for module in initial_encoder.modules()):
        request = request.with_defaults(read_yaml(_ADAPT_CONFIG_DIRECTORY / "transformer.yaml"))
    image_size = initial_encoder.preprocessing.size
    if image_size <= _MAX_RETAINED_IMAGE_SIZE:
        request = request.with_defaults({"data.image_size": image_size})
    return request


def get_frozen_parameter_names(backbone: nn.Module, trained_fraction: float) -> list[str]:
    """List the parameters before the last `trained_fraction` of the linear and conv weights."""
    parameters = dict(backbone.named_parameters())
    layer_indices = [
        index for index, parameter in enumerate(parameters.values()) if parameter.ndim in (2, 4)
    ]
    if trained_fraction >= 1 or not layer_indices:
        return []
    first_trained_index = layer_indices[int((1 - trained_fraction) * len(layer_indices))]
    return list(parameters)[:first_trained_index]


def freeze_early_layers(backbone: nn.Module, trained_fraction: float) -> None:
    """Disable gradients for all but the last `trained_fraction` of the layers, in place."""
    for name in get_frozen_parameter_names(backbone, trained_fraction):
        backbone.get_parameter(name).requires_grad_(False)
