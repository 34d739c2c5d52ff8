"""Location of a backbone's weights in a file that another training framework wrote."""

import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import timm
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from cdssl_plugin.checkpoint.io import read_checkpoint
from cdssl_plugin.errors import UserError
from cdssl_plugin.models.backbones import find_state_dict_mismatches
from cdssl_plugin.utils.logging import logger

StateDict = dict[str, Tensor]

_MAX_PREFIX_DEPTH = 5
_IGNORED_SECTIONS = ("optimizer", "optimizer_states", "optimizer_state_dict")
_COMPILE_WRAPPER = "_orig_mod."
_HEAD_PATTERN = re.compile(
    r"(fc|\w*heads?|classifier|projector|projection|predictor|prototypes|decoder\w*|method)([._]|$)"
)
# Of two copies of a backbone, the one that its method's authors evaluate. Others keep file order.
_PREFERRED_PREFIX_PATTERN = re.compile(
    r"(^|[._])(teacher|ema|target_encoder|encoder_q|base_encoder|online)[._]"
)
# Architectures that keys and shapes identify, by a key that their files contain. Other transformers
# do not qualify, because the shapes do not give the number of attention heads.
_IDENTIFIABLE_ARCHITECTURES = {
    "layer4.0.downsample.0.weight": (
        "resnet18",
        "resnet34",
        "resnet50",
        "resnet101",
        "resnet152",
        "resnext50_32x4d",
        "wide_resnet50_2",
    ),
    "mask_token": tuple(
        f"vit_{size}_patch14_{registers}dinov2"
        for size in ("small", "base", "large", "giant")
        for registers in ("", "reg4_")
    ),
}


def _flatten_tensors(content: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    is_too_deep = prefix.count(".") >= _MAX_PREFIX_DEPTH
    for key, value in content.items():
        if isinstance(value, Tensor):
            yield f"{prefix}{key}".replace(_COMPILE_WRAPPER, ""), value
        elif isinstance(value, Mapping) and key not in _IGNORED_SECTIONS and not is_too_deep:
            yield from _flatten_tensors(value, f"{prefix}{key}.")


def read_tensors(path: Path) -> StateDict:
    """Read every tensor in a safetensors or torch file. Nested dicts become dotted keys."""
    if path.suffix != ".safetensors":
        return dict(_flatten_tensors(read_checkpoint(path)))
    try:
        return dict(_flatten_tensors(load_file(path)))
    except (SafetensorError, OSError) as error:
        raise UserError(f"cannot read {path}: {error}") from None


def _group_by_prefix(tensors: StateDict) -> dict[str, StateDict]:
    """Map each dotted prefix, including the empty one, to the tensors below it."""
    groups: dict[str, StateDict] = defaultdict(dict, {"": {}})
    for key, value in tensors.items():
        parts = key.split(".")
        for depth in range(min(len(parts), _MAX_PREFIX_DEPTH + 1)):
            prefix = "".join(f"{part}." for part in parts[:depth])
            groups[prefix][key.removeprefix(prefix)] = value
    return groups


def _remove_heads(state_dict: StateDict, backbone: nn.Module) -> StateDict:
    """Drop the classifiers and projection heads that `backbone` does not have."""
    classifiers = getattr(backbone, "pretrained_cfg", {}).get("classifier") or ()
    if isinstance(classifiers, str):
        classifiers = (classifiers,)
    classifier_prefixes = tuple(f"{name}." for name in classifiers)
    expected_keys = backbone.state_dict().keys()
    return {
        key: value
        for key, value in state_dict.items()
        if key in expected_keys
        or not (key.startswith(classifier_prefixes) or _HEAD_PATTERN.match(key))
    }


def _apply_timm_filter(state_dict: StateDict, backbone: nn.Module) -> StateDict:
    """Convert weights from their authors' key layout, where timm has a filter for `backbone`."""
    module_name = type(backbone).__module__
    filter_fn = getattr(sys.modules.get(module_name), "checkpoint_filter_fn", None)
    if filter_fn is None or not module_name.startswith("timm."):
        return state_dict
    with suppress(Exception):  # the filters raise arbitrary errors on other models' weights
        converted = filter_fn(dict(state_dict), backbone)
        key = "patch_embed.proj.weight"  # resampled patches would make it another model
        if key not in state_dict or converted[key].numel() == state_dict[key].numel():
            return converted
    return state_dict


def select_backbone_weights(tensors: StateDict, backbone: nn.Module) -> tuple[str, StateDict]:
    """Find the weights of `backbone` among the `tensors` of a file.

    Returns:
        The key prefix of the weights, and the weights without it and without heads. If no prefix
        fits, the closest one, for which strict loading then lists the mismatches.
    """
    expected_keys = backbone.state_dict().keys()
    groups = _group_by_prefix(tensors)
    prefixes = sorted(
        (prefix for prefix, group in groups.items() if 2 * len(group) >= len(expected_keys)),
        key=lambda prefix: (
            -len(groups[prefix].keys() & expected_keys),
            not _PREFERRED_PREFIX_PATTERN.search(prefix),
        ),
    ) or [""]
    for prefix in prefixes:
        state_dict = _remove_heads(groups[prefix], backbone)
        if find_state_dict_mismatches(backbone, state_dict):
            state_dict = _remove_heads(_apply_timm_filter(groups[prefix], backbone), backbone)
        if not find_state_dict_mismatches(backbone, state_dict):
            return prefix, state_dict
    return prefixes[0], _remove_heads(groups[prefixes[0]], backbone)


def infer_architecture(tensors: StateDict) -> str | None:
    """Return the name of the standard ResNet or DINOv2 model that `tensors` fit, if any."""
    for marker, names in _IDENTIFIABLE_ARCHITECTURES.items():
        if not any(key.endswith(marker) for key in tensors):
            continue
        for name in names:
            with torch.device("meta"):
                backbone = timm.create_model(name, num_classes=0)
            _, state_dict = select_backbone_weights(tensors, backbone)
            if not find_state_dict_mismatches(backbone, state_dict):
                logger.info(f"The weights have the keys and shapes of {name}")
                return name
    return None
