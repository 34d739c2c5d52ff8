"""Encoders from the checkpoints of this package and of solo-learn."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from cdssl_plugin.checkpoint.io import Checkpoint
from cdssl_plugin.data.builtin import DATASET_STATISTICS, IMAGENET_STATISTICS
from cdssl_plugin.data.preprocessing import Preprocessing
from cdssl_plugin.errors import UserError
from cdssl_plugin.models.backbones import EncoderSpec, load_state_dict_strict, resolve_backbone_name
from cdssl_plugin.models.encoder import Encoder
from cdssl_plugin.models.projection import PROJECTION_NAME, attach_projection_

_WRAPPER_PREFIXES = r"(?:module\.|_orig_mod\.)*"  # added by DDP and torch.compile
_KEY_PATTERN = re.compile(
    rf"{_WRAPPER_PREFIXES}(?P<backbone>backbone\.)?{_WRAPPER_PREFIXES}(?P<name>.*)"
)
_HEAD_PREFIXES = ("projector.", "classifier.", "method.")
_SOLO_LEARN_IMAGE_SIZES = {"cifar10": 32, "cifar100": 32, "stl10": 96}


def _get_solo_learn_spec(args: Mapping[str, Any]) -> EncoderSpec:
    """Return the backbone and preprocessing that solo-learn uses for the contents of args.json."""
    name = args["backbone"]["name"]
    dataset = args["data"]["dataset"]
    augmentation = (args.get("augmentations") or [{}])[0]
    kwargs = dict(args["backbone"].get("kwargs") or {})
    small_stem = kwargs.pop("small_stem", name.startswith("resnet") and "cifar" in dataset)
    mean, std = DATASET_STATISTICS.get(dataset, IMAGENET_STATISTICS)
    if dataset == "custom":  # solo-learn ignores these two keys for other datasets
        mean = tuple(augmentation.get("mean") or mean)
        std = tuple(augmentation.get("std") or std)
    size = (
        args["data"].get("image_size")
        or augmentation.get("crop_size")
        or _SOLO_LEARN_IMAGE_SIZES.get(dataset, 224)
    )
    preprocessing = Preprocessing(size, mean, std)
    return EncoderSpec(resolve_backbone_name(name), kwargs, small_stem, preprocessing)


def _extract_backbone_state_dict(content: Mapping[str, Any]) -> dict[str, Tensor]:
    """Return the tensors under `backbone.`, or all but the heads if no key has that prefix."""
    backbone_tensors = {}
    other_tensors = {}
    for key, value in content.get("state_dict", content).items():
        match = _KEY_PATTERN.match(str(key))
        if match is None or not isinstance(value, Tensor):
            continue
        if match["backbone"]:
            backbone_tensors[match["name"]] = value
        elif not match["name"].startswith(_HEAD_PREFIXES):
            other_tensors[match["name"]] = value
    return backbone_tensors or other_tensors


def remove_file_kwargs(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the arguments that make timm read files, which would bypass our strict loading."""
    return {
        key: value
        for key, value in kwargs.items()
        if "pretrained" not in key and "checkpoint_path" not in key
    }


def get_encoder_spec(checkpoint: Checkpoint) -> EncoderSpec:
    """Return the specification stored in `checkpoint` or in the args.json beside it."""
    try:
        if checkpoint.is_native:
            spec = EncoderSpec.from_dict(checkpoint.metadata.encoder)
        elif stored_spec := checkpoint.arguments.get("encoder"):
            spec = EncoderSpec.from_dict(stored_spec)
        else:
            spec = _get_solo_learn_spec(checkpoint.arguments)
    except (KeyError, TypeError) as error:
        raise UserError(
            f"the encoder specification in {checkpoint.path} is invalid: {error!r}"
        ) from None
    return replace(spec, kwargs=remove_file_kwargs(spec.kwargs))


def load_checkpoint_encoder(checkpoint: Checkpoint, module: nn.Module | None = None) -> Encoder:
    """Build the encoder of `checkpoint` and load its weights strictly.

    Args:
        checkpoint: A checkpoint of this package or of solo-learn.
        module: An instance of the architecture, if the backbone is a custom module.
    """
    spec = get_encoder_spec(checkpoint)
    with torch.random.fork_rng(devices=[]):
        backbone = spec.build(module)
    load_state_dict_strict(
        backbone,
        _extract_backbone_state_dict(checkpoint.content),
        f"the weights in {checkpoint.path} do not fit {spec.name}",
    )
    content = {key: value for key, value in checkpoint.content.items() if key != "optimizer_states"}
    return Encoder(backbone, spec, replace(checkpoint, content=content))


def load_final_encoder(checkpoint: Checkpoint, module: nn.Module | None = None) -> Encoder:
    """Load the encoder of `checkpoint` for its user, with the teacher's projection if kept."""
    encoder = load_checkpoint_encoder(checkpoint, module)
    projection = checkpoint.metadata.projection if checkpoint.is_native else None
    if projection is None:
        return encoder
    out_features, in_features = projection["weight"].shape
    with torch.random.fork_rng(devices=[]):
        attach_projection_(encoder.backbone, in_features, out_features)
    encoder.backbone.get_submodule(PROJECTION_NAME).load_state_dict(projection)
    spec = replace(encoder.spec, projection_shape=[in_features, out_features])
    return Encoder(encoder.backbone, spec, encoder.checkpoint)
