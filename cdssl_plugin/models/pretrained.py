"""Encoders from pretrained weights: a checkpoint, an export, a state dict file or a hub name."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import timm
import torch
from torch import nn

from cdssl_plugin.checkpoint.io import CHECKPOINT_FILENAME, Checkpoint
from cdssl_plugin.config.schema import BackboneConfig
from cdssl_plugin.data.builtin import IMAGENET_STATISTICS
from cdssl_plugin.data.preprocessing import Preprocessing
from cdssl_plugin.errors import UserError, format_unknown_name
from cdssl_plugin.models.backbones import (
    CUSTOM_MODULE_PREFIX,
    EncoderSpec,
    build_backbone,
    find_state_dict_mismatches,
    get_patch_size,
    has_fixed_size,
    is_architecture,
    load_state_dict_strict,
    resolve_backbone_name,
)
from cdssl_plugin.models.custom_module import is_torchvision_model
from cdssl_plugin.models.encoder import Encoder
from cdssl_plugin.models.export import VALUE_SCALE_KEYS
from cdssl_plugin.models.from_checkpoint import (
    load_final_encoder,
    remove_file_kwargs,
)
from cdssl_plugin.models.networks import NETWORKS
from cdssl_plugin.models.state_dict import (
    StateDict,
    infer_architecture,
    read_tensors,
    select_backbone_weights,
)
from cdssl_plugin.utils.io import read_json
from cdssl_plugin.utils.logging import logger

_WEIGHTS_EXTENSIONS = (".ckpt", ".safetensors", ".pt", ".pth", ".bin")


def get_weights_source(backbone: BackboneConfig) -> str | None:
    """Return the path or name of the initial weights, or None for random initialization."""
    name = backbone.name
    kwargs = backbone.kwargs
    path = kwargs.get("checkpoint_path") or kwargs.get("pretrained_cfg_overlay", {}).get("file")
    is_misspelled_architecture = name.isidentifier() and not os.path.exists(name)
    is_pretrained = kwargs.get(
        "pretrained", not (is_architecture(name) or is_misspelled_architecture)
    )
    return backbone.weights or path or (name if is_pretrained else None)


def is_hub_model(name: str) -> bool:
    """Return whether `name` is a hub model or a timm tag, such as resnet18.a1_in1k."""
    return name.startswith("hf-hub:") or name.removeprefix("timm/") in timm.list_pretrained()


def _parse_pretrained_cfg(pretrained_cfg: Mapping[str, Any]) -> Preprocessing:
    """Convert timm's `pretrained_cfg`. Missing keys take ImageNet's values."""
    default_mean, default_std = IMAGENET_STATISTICS
    return Preprocessing(
        size=pretrained_cfg.get("input_size", [224])[-1],
        mean=tuple(pretrained_cfg.get("mean", default_mean)),
        std=tuple(pretrained_cfg.get("std", default_std)),
        published_crop=pretrained_cfg.get("crop_pct"),
        interpolation=pretrained_cfg.get("interpolation") or "bicubic",
        crop_mode=pretrained_cfg.get("crop_mode") or "center",
    )


def _load_weights(
    spec: EncoderSpec, tensors: StateDict, path: Path, module: nn.Module | None = None
) -> Encoder:
    """Build `spec` with its weights among the `tensors` that were read from `path`."""
    backbone = spec.build(module)
    prefix, state_dict = select_backbone_weights(tensors, backbone)
    load_state_dict_strict(backbone, state_dict, f"the weights in {path} do not fit {spec.name}")
    if prefix:
        logger.info(f"Loaded the weights under '{prefix}' in {path}")
    return Encoder(backbone, spec)


def _load_from_directory(directory: Path, module: nn.Module | None) -> Encoder:
    """Load an export of this package, or a model that timm saved."""
    config_path = directory / "config.json"
    config = read_json(config_path)
    if "architecture" not in config:
        raise UserError(f"{config_path}: expected a timm config with the key 'architecture'")
    preprocessing = _parse_pretrained_cfg(config.get("pretrained_cfg", {})).to_dict()
    preprocessing.update({key: config[key] for key in VALUE_SCALE_KEYS if key in config})
    spec = EncoderSpec(
        name=config["architecture"],
        kwargs=remove_file_kwargs(config.get("model_args", {})),
        small_stem=config.get("small_stem", False),
        preprocessing=Preprocessing.from_dict(preprocessing),
        projection_shape=config.get("projection_shape"),
    )
    weights_path = directory / "model.safetensors"
    return _load_weights(spec, read_tensors(weights_path), weights_path, module)


def _load_from_hub(name: str, kwargs: dict[str, Any]) -> Encoder:
    name = name.removeprefix("hf-hub:").removeprefix("hf_hub:").removeprefix("timm/")
    pretrained_cfg = None
    if "/" in name:
        try:
            pretrained_cfg, architecture, model_args = timm.models.load_model_config_from_hf(name)
        except Exception as error:  # the exception types depend on the hub client
            raise UserError(f"{name} is not a file, and timm cannot load it: {error!r}") from None
        kwargs = {**remove_file_kwargs(model_args), **kwargs}
    else:
        if not is_architecture(name.partition(".")[0]):
            raise UserError(f"there is no file, directory or pretrained model named '{name}'")
        architecture = resolve_backbone_name(name)
        tags = timm.list_pretrained(f"{architecture.partition('.')[0]}.*")
        if not tags or ("." in name and name not in tags):
            valid_names = tags or timm.list_pretrained()
            raise UserError(format_unknown_name("pretrained weights", name, valid_names))
    backbone = build_backbone(
        architecture, pretrained=True, pretrained_cfg=pretrained_cfg, **kwargs
    )
    preprocessing = _parse_pretrained_cfg(getattr(backbone, "pretrained_cfg", {}))
    return Encoder(backbone, EncoderSpec(architecture, kwargs, False, preprocessing))


def _load_from_state_dict_file(
    path: Path, backbone: BackboneConfig | None, module: nn.Module | None
) -> Encoder:
    """Load a file without metadata into `module`, into `backbone`, or into the model it fits."""
    tensors = read_tensors(path)
    if module is not None:
        return _load_weights(_get_custom_spec(module), tensors, path, module)
    name = backbone.name if backbone else infer_architecture(tensors)
    if name is None:
        raise UserError(
            f"{path} does not describe its encoder, and its directory has no args.json. Name the "
            "architecture: load(FILE, model=NAME) in Python, checkpoint=FILE model=NAME for embed "
            "and export, or backbone.weights=FILE model=NAME for pretrain"
        )
    name = resolve_backbone_name(name)
    if backbone and name in NETWORKS:
        kwargs = remove_file_kwargs(backbone.kwargs)
        preprocessing = _parse_pretrained_cfg({})
    else:
        kwargs = _get_loading_kwargs(backbone)
        preprocessing = _parse_pretrained_cfg(_get_pretrained_cfg(name))
    spec = EncoderSpec(name, kwargs, bool(backbone and backbone.small_stem), preprocessing)
    encoder = _load_weights(spec, tensors, path)
    logger.info(
        f"{path} stores no preprocessing, so it gets that of {name}: mean {preprocessing.mean}, "
        f"std {preprocessing.std}"
    )
    return encoder


def _get_pretrained_cfg(name: str) -> dict[str, Any]:
    """Return the `pretrained_cfg` of a timm model, or of its default tag if `name` has none."""
    try:
        pretrained_cfg = timm.models.get_pretrained_cfg(name)
    except RuntimeError:  # an unknown tag
        raise UserError(format_unknown_name("model", name, timm.list_pretrained())) from None
    return pretrained_cfg.to_dict() if pretrained_cfg else {}


def _get_loading_kwargs(backbone: BackboneConfig | None) -> dict[str, Any]:
    """Return `backbone.kwargs` without those that `adapt_weights` applies after loading."""
    kwargs = remove_file_kwargs(backbone.kwargs) if backbone else {}
    return {key: value for key, value in kwargs.items() if key not in ("in_chans", "img_size")}


def _load_from_source(
    source: str, backbone: BackboneConfig | None, module: nn.Module | None
) -> Encoder:
    path = Path(source)
    is_backbone_name = backbone is not None and backbone.name == source
    # A model's name takes precedence over a directory with the same name.
    is_model_name = is_hub_model(source) or (is_backbone_name and is_architecture(source))
    if is_model_name or not (path.exists() or path.suffix in _WEIGHTS_EXTENSIONS):
        return _load_from_hub(source, _get_loading_kwargs(backbone))
    directory = path.parent if path.name == "model.safetensors" else path
    if (directory / "config.json").is_file():
        return _load_from_directory(directory, module)
    if path.suffix != ".safetensors":
        checkpoint = Checkpoint.open(path / CHECKPOINT_FILENAME if path.is_dir() else path)
        path = checkpoint.path
        if checkpoint.is_native or path.with_name("args.json").exists():
            checkpoint.check_complete()
            return load_final_encoder(checkpoint, module)
    return _load_from_state_dict_file(path, None if is_backbone_name else backbone, module)


def load_encoder(
    source: str,
    backbone: BackboneConfig | None = None,
    module: nn.Module | None = None,
    architecture: str | None = None,
) -> Encoder:
    """Load an encoder with its weights, without changing the global random state.

    Args:
        source: A path, a timm model name or a hub name.
        backbone: Architecture and arguments for a file that contains only tensors.
        module: An instance of the architecture, if the backbone is a custom module.
        architecture: Name of the architecture, in place of `backbone`.
    """
    if architecture is not None:
        backbone = BackboneConfig(name=architecture, weights=None, kwargs={}, small_stem=None)
    with torch.random.fork_rng(devices=[]):
        return _load_from_source(source, backbone, module)


def _get_custom_spec(module: nn.Module) -> EncoderSpec:
    return EncoderSpec(
        name=CUSTOM_MODULE_PREFIX + type(module).__name__,
        kwargs={"remove_classifier": True} if is_torchvision_model(module) else {},
        small_stem=False,
        preprocessing=_parse_pretrained_cfg(getattr(module, "pretrained_cfg", {})),
    )


def wrap_custom_module(module: nn.Module) -> Encoder:
    """Return an encoder for a copy of `module`, with its timm preprocessing or ImageNet's."""
    spec = _get_custom_spec(module)
    return Encoder(spec.build(module), spec)


def adapt_weights(encoder: Encoder, spec: EncoderSpec) -> Encoder:
    """Return `encoder` rebuilt as `spec`. timm resamples weights for another size or channels."""
    if spec.is_custom or spec.kwargs == encoder.spec.kwargs:
        return Encoder(encoder.backbone, spec, encoder.checkpoint)
    state_dict = encoder.backbone.state_dict()
    backbone = spec.build()
    is_timm_model = spec.name not in NETWORKS and not spec.small_stem
    if is_timm_model and find_state_dict_mismatches(backbone, state_dict):
        overlay = {"state_dict": dict(state_dict), "custom_load": False}
        if encoder.preprocessing.channels != 3:  # timm adapts only RGB stems
            overlay["first_conv"] = None
        state_dict = build_backbone(
            spec.name, pretrained=True, pretrained_cfg_overlay=overlay, **spec.kwargs
        ).state_dict()
    message = f"the weights of {spec.name} cannot be adapted to backbone.kwargs {spec.kwargs}"
    load_state_dict_strict(backbone, state_dict, message)
    return Encoder(backbone, spec, encoder.checkpoint)


def resize_encoder(encoder: Encoder, size: int) -> Encoder:
    """Return `encoder` for inputs of `size` x `size` pixels."""
    spec = encoder.spec
    if size == spec.preprocessing.size:
        return encoder
    patch_size = get_patch_size(encoder.backbone)
    if size % patch_size:
        raise UserError(
            f"{spec.name} has patches of {patch_size} px: expected image_size to be a multiple "
            f"of {patch_size}, got {size}"
        )
    is_fixed_size = not spec.is_custom and has_fixed_size(spec.name)
    kwargs = {**spec.kwargs, "img_size": size} if is_fixed_size else spec.kwargs
    preprocessing = spec.preprocessing.with_size(size)
    return adapt_weights(encoder, replace(spec, kwargs=kwargs, preprocessing=preprocessing))
