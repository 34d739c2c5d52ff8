"""User-supplied modules as backbones: copying them, and detecting whether they were trained."""

import copy
import math
from typing import Any

import torch
from torch import Tensor, nn

from cdssl_plugin.errors import UserError

_TORCHVISION_HEAD_NAMES = ("fc", "classifier", "heads", "head")
_TORCHVISION_AUXILIARY_NAMES = ("aux1", "aux2", "AuxLogits")

_NORMALIZATION_LAYERS = (nn.modules.batchnorm._BatchNorm, nn.LayerNorm, nn.GroupNorm)
_MIN_WEIGHT_COUNT = 128
_MAX_MATRIX_SHAPE = (256, 2048)
_MAX_SPECTRAL_RATIO = 1.35
_MIN_KURTOSIS_WEIGHT_COUNT = 4096
_MAX_KURTOSIS = 4
_MAX_DEFAULT_STD_RATIO = 1.2
_ROUNDING_TOLERANCE = 1.01  # covers weights that were stored in bfloat16


def is_torchvision_model(module: nn.Module) -> bool:
    """Return whether `module` is an instance of a class in `torchvision.models`."""
    return any(cls.__module__.startswith("torchvision.models.") for cls in type(module).__mro__)


def _remove_torchvision_classifier(model: Any) -> None:
    """Replace the layer that computes the logits, unless it has already been replaced."""
    for head_name in _TORCHVISION_HEAD_NAMES:
        head = getattr(model, head_name, None)
        if not isinstance(head, nn.Module):
            continue
        candidates = [
            (name, layer)
            for name, layer in head.named_modules(prefix=head_name)
            if isinstance(layer, nn.Linear | nn.Conv2d | nn.Identity)
        ]
        if candidates:
            model.set_submodule(candidates[-1][0], nn.Identity())
    if getattr(model, "aux_logits", False):
        model.aux_logits = False
        for name in _TORCHVISION_AUXILIARY_NAMES:
            setattr(model, name, None)


def _flatten_pooled_output(module: nn.Module, inputs: object, output: object) -> object:
    """Forward hook that reshapes an output of (n, features, 1, 1) to (n, features)."""
    if isinstance(output, Tensor) and output.shape[2:] == (1, 1):
        return output.flatten(1)
    return output


def copy_custom_backbone(module: nn.Module, remove_classifier: bool = False) -> nn.Module:
    """Return a copy of `module` on the CPU that outputs features of shape (n, features).

    Args:
        module: The user's module, which is left unchanged. A timm model loses its classifier.
        remove_classifier: Whether `module` is a torchvision model that also loses it.
    """
    try:
        backbone: Any = copy.deepcopy(module).cpu()
    except (RuntimeError, TypeError) as error:
        raise UserError(f"model must support copy.deepcopy, which raised: {error}") from None
    if hasattr(backbone, "reset_classifier"):
        backbone.reset_classifier(0)
    if remove_classifier:
        _remove_torchvision_classifier(backbone)
    has_hook = _flatten_pooled_output in backbone._forward_hooks.values()
    if not has_hook and not isinstance(backbone, torch.jit.ScriptModule):
        backbone.register_forward_hook(_flatten_pooled_output)
    return backbone


def _has_drifted_from_default(weight: Tensor) -> bool:
    """Return whether weights resemble torch's uniform initialization, but exceed its bound."""
    fan_in = weight[0].numel()
    fan_out = len(weight) * weight[0, 0].numel()
    default_bound = 1 / math.sqrt(fan_in)
    std = weight.std().item()
    std_ratio = std / (default_bound / math.sqrt(3))
    maximum = weight.abs().max().item()
    xavier_bound = math.sqrt(6 / (fan_in + fan_out))
    is_xavier = 0.9 * xavier_bound < maximum <= _ROUNDING_TOLERANCE * xavier_bound
    # The kurtosis of a uniform distribution is 1.8, and of a truncated normal one about 2.4.
    is_near_uniform = _compute_kurtosis(weight) < 2.1 - 3 / math.sqrt(weight.numel())
    return (
        1 / _MAX_DEFAULT_STD_RATIO < std_ratio < _MAX_DEFAULT_STD_RATIO
        and maximum > _ROUNDING_TOLERANCE * default_bound
        and is_near_uniform
        and not is_xavier
    )


def _compute_kurtosis(weight: Tensor) -> float:
    return ((weight - weight.mean()) / weight.std()).pow(4).mean().item()


def _is_trained_weight(weight: Tensor) -> bool:
    """Return whether `weight` is unlike a draw from the usual initialization schemes."""
    max_rows, max_columns = _MAX_MATRIX_SHAPE
    matrix = weight.flatten(1)[:max_rows, :max_columns]
    if matrix.numel() < _MIN_WEIGHT_COUNT or not matrix.all() or not matrix.std() > 0:
        return False  # too small to test, or a constant or identity initialization
    # Independent entries bound the largest singular value (Marchenko-Pastur), and training
    # correlates them.
    random_norm = matrix.std() * sum(math.sqrt(length) for length in matrix.shape)
    spectral_norm = torch.linalg.matrix_norm(matrix - matrix.mean(), ord=2)
    has_heavy_tails = (
        matrix.numel() > _MIN_KURTOSIS_WEIGHT_COUNT and _compute_kurtosis(matrix) > _MAX_KURTOSIS
    )
    return (
        bool(spectral_norm > _MAX_SPECTRAL_RATIO * random_norm)
        or has_heavy_tails
        or _has_drifted_from_default(weight)
    )


def has_trained_weights(module: nn.Module) -> bool:
    """Return whether `module` has been trained since its initialization.

    Normalization layers decide if there are any, since their biases start at zero. Otherwise the
    weights of the convolutions and linear layers are compared with random initializations.
    """
    biases = [
        layer.bias
        for layer in module.modules()
        if isinstance(layer, _NORMALIZATION_LAYERS) and layer.bias is not None
    ]
    if biases:
        return any(bias.any() for bias in biases)
    return any(
        _is_trained_weight(layer.weight.detach().float().cpu())
        for layer in module.modules()
        if isinstance(layer, nn.Conv2d | nn.Linear) and not nn.parameter.is_lazy(layer.weight)
    )
