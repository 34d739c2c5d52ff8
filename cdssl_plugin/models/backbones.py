"""Backbone construction by name, and the specification from which an encoder is rebuilt."""

import inspect
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import timm
from torch import Tensor, nn

from cdssl_plugin.data.preprocessing import Preprocessing
from cdssl_plugin.errors import UserError, format_list, format_unknown_name
from cdssl_plugin.models.custom_module import copy_custom_backbone
from cdssl_plugin.models.networks import NETWORKS
from cdssl_plugin.models.projection import attach_projection_

CUSTOM_MODULE_PREFIX = "module:"
"""Prefix of the backbone name of a user-supplied `nn.Module`, which cannot be built by name."""

_MAX_NETWORK_ARGUMENT = 2048
_MAX_LISTED_MISMATCHES = 6
_TRANSFORMER_SIZES = ("tiny", "small", "base", "large")
_SOLO_LEARN_ALIASES = {
    **{f"vit_{size}": f"vit_{size}_patch16_224" for size in _TRANSFORMER_SIZES},
    **{f"swin_{size}": f"swin_{size}_patch4_window7_224" for size in _TRANSFORMER_SIZES},
}


def is_architecture(name: str) -> bool:
    """Return whether `name` is an architecture, as opposed to a path or a pretrained tag."""
    if name.startswith(CUSTOM_MODULE_PREFIX) or name in NETWORKS or name in _SOLO_LEARN_ALIASES:
        return True
    return "." not in name and timm.is_model(name.removeprefix("timm/"))


def resolve_backbone_name(name: str) -> str:
    """Return the name under which `NETWORKS` or timm registers a backbone."""
    name = _SOLO_LEARN_ALIASES.get(name, name).removeprefix("timm/")
    if name not in NETWORKS and not timm.is_model(name):
        valid_names = [*NETWORKS, *timm.list_models()]
        raise UserError(format_unknown_name("backbone.name", name, valid_names))
    return name


def has_fixed_size(name: str) -> bool:
    """Return whether the backbone `name` is built for a single `img_size`."""
    if name in NETWORKS:
        return "img_size" in inspect.signature(NETWORKS[name]).parameters
    pretrained_cfg = timm.models.get_pretrained_cfg(name.partition(".")[0])
    return bool(pretrained_cfg and pretrained_cfg.fixed_input_size)


def get_patch_size(backbone: nn.Module | None) -> int:
    """Return the patch size of a transformer, or 1 for a backbone without patches."""
    patch_size = getattr(getattr(backbone, "patch_embed", None), "patch_size", 1)
    return patch_size[0] if isinstance(patch_size, tuple) else patch_size


def _create_network(name: str, kwargs: Mapping[str, Any]) -> nn.Module:
    for key, value in kwargs.items():
        if not (isinstance(value, int) and 0 < value <= _MAX_NETWORK_ARGUMENT):
            raise ValueError(
                f"{key}: expected an integer from 1 to {_MAX_NETWORK_ARGUMENT}, got {value!r}"
            )
    return NETWORKS[name](**kwargs)


def _create_timm_model(name: str, kwargs: Mapping[str, Any]) -> nn.Module:
    if name.startswith("resnet") and not name.startswith("resnetv2"):
        kwargs = {"zero_init_last": False, **kwargs}  # torchvision's initialization
    model = timm.create_model(name, **{**kwargs, "num_classes": 0})
    model.num_features = getattr(model, "head_hidden_size", None) or model.num_features
    return model


def build_backbone(name: str, small_stem: bool = False, **kwargs: Any) -> nn.Module:
    """Build a module that maps (n, channels, height, width) to (n, module.num_features).

    Args:
        name: A key of `NETWORKS`, a timm model name, or solo-learn's alias for one.
        small_stem: Whether to give a ResNet solo-learn's CIFAR stem.
        **kwargs: Arguments of the network's constructor.
    """
    name = resolve_backbone_name(name)
    create_model = _create_network if name in NETWORKS else _create_timm_model
    try:
        model = create_model(name, kwargs)
    except Exception as error:  # timm raises AssertionError, and downloads raise many types
        kwargs.pop("pretrained_cfg_overlay", None)  # may hold a whole state dict
        raise UserError(f"cannot build {name} with backbone.kwargs {kwargs}: {error}") from None
    if small_stem:
        if not isinstance(model, timm.models.ResNet):
            raise UserError(f"backbone.small_stem requires a ResNet, got backbone.name={name}")
        # solo-learn pads by 2, and its checkpoints depend on that.
        out_channels = len(model.state_dict()["bn1.weight"])
        stem = nn.Conv2d(kwargs.get("in_chans", 3), out_channels, 3, padding=2, bias=False)
        model.add_module("conv1", stem)
        model.add_module("maxpool", nn.Identity())
    return model


def find_state_dict_mismatches(module: nn.Module, state_dict: Mapping[str, Tensor]) -> list[str]:
    """Describe each missing key, unexpected key and wrong shape in `state_dict`."""
    expected = module.state_dict()
    mismatches = [
        f"missing {key}"
        for key in expected
        if key not in state_dict and not key.endswith("num_batches_tracked")
    ]
    for key, value in state_dict.items():
        if key not in expected:
            mismatches.append(f"unexpected {key}")
        elif value.shape != expected[key].shape:
            mismatches.append(
                f"{key} has shape {tuple(value.shape)}, expected {tuple(expected[key].shape)}"
            )
    return mismatches


def load_state_dict_strict(
    module: nn.Module, state_dict: Mapping[str, Tensor], mismatch_message: str
) -> nn.Module:
    """Load `state_dict` into `module`, or raise `mismatch_message` followed by the mismatches."""
    if mismatches := find_state_dict_mismatches(module, state_dict):
        raise UserError(f"{mismatch_message}:{format_list(mismatches, _MAX_LISTED_MISMATCHES)}")
    module.load_state_dict({**module.state_dict(), **state_dict})
    return module


@dataclass(frozen=True)
class EncoderSpec:
    """Everything but the weights that defines an encoder. Checkpoints store the field names.

    Attributes:
        name: Name for `build_backbone`, or `CUSTOM_MODULE_PREFIX` and a class name.
        kwargs: Arguments of the backbone's constructor, or of `copy_custom_backbone`.
        small_stem: Whether a ResNet has solo-learn's CIFAR stem.
        preprocessing: The input that the backbone expects.
        projection_shape: The input and output widths of a final linear layer, if there is one.
    """

    name: str
    kwargs: dict[str, Any]
    small_stem: bool
    preprocessing: Preprocessing
    projection_shape: list[int] | None = None

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "EncoderSpec":
        return cls(**{**values, "preprocessing": Preprocessing.from_dict(values["preprocessing"])})

    def to_dict(self) -> dict[str, Any]:
        values = {key: value for key, value in asdict(self).items() if value is not None}
        return {**values, "preprocessing": self.preprocessing.to_dict()}

    @property
    def is_custom(self) -> bool:
        """Whether the backbone is a user-supplied module."""
        return self.name.startswith(CUSTOM_MODULE_PREFIX)

    def build(self, module: nn.Module | None = None) -> nn.Module:
        """Build the backbone with new weights, or copy `module` if the backbone is custom."""
        if not self.is_custom:
            backbone = build_backbone(self.name, self.small_stem, **self.kwargs)
        elif module is None:
            class_name = self.name.removeprefix(CUSTOM_MODULE_PREFIX)
            raise UserError(
                f"the backbone is a custom {class_name}: pass model={class_name}(...) in Python"
            )
        else:
            backbone = copy_custom_backbone(module, self.kwargs.get("remove_classifier", False))
        if self.projection_shape:
            attach_projection_(backbone, *self.projection_shape)
        return backbone
