"""Construction of a run's initial encoder from its config and its training images."""

import inspect
from dataclasses import replace

import timm
from torch import nn

from cdssl_plugin.augmentations.multi_view import MultiViewAugmentation
from cdssl_plugin.config.schema import Config
from cdssl_plugin.data.builtin import DATASET_STATISTICS, IMAGENET_STATISTICS
from cdssl_plugin.data.preprocessing import Preprocessing
from cdssl_plugin.data.statistics import DatasetStats
from cdssl_plugin.errors import UserError
from cdssl_plugin.models.backbones import (
    CUSTOM_MODULE_PREFIX,
    EncoderSpec,
    build_backbone,
    get_patch_size,
    has_fixed_size,
    resolve_backbone_name,
)
from cdssl_plugin.models.encoder import Encoder
from cdssl_plugin.models.from_checkpoint import remove_file_kwargs
from cdssl_plugin.models.pretrained import adapt_weights
from cdssl_plugin.utils.logging import logger
from cdssl_plugin.utils.seeding import fork_rng_with_seed

_MAX_SMALL_STEM_SIZE = 64
_MIN_PATCH_GRID = 6
_TARGET_PATCH_GRID = 7
_MIN_PATCH_SIZE = 2


def _get_absolute_crop_sizes(config: Config) -> list[int]:
    return [view.crop_size for view in config.augmentations if isinstance(view.crop_size, int)]


def resolve_image_size(
    config: Config, stats: DatasetStats, patch_size: int, *, is_configured: bool
) -> int:
    """Return the encoder's input size, as a multiple of `patch_size`.

    Args:
        config: Config of the run.
        stats: Statistics of the training images.
        patch_size: Patch size of the backbone, or 1.
        is_configured: Whether the user set the size. Otherwise it is rounded up.
    """
    size = config.data.image_size
    if not size and isinstance(config.augmentations[0].crop_size, int):
        size = config.augmentations[0].crop_size
    if not size:
        min_size, max_size = config.data.image_size_range
        size = max(min_size, min(max_size, stats.shorter_edge))
    if not is_configured:
        size += -size % patch_size
    for edge in (size, *_get_absolute_crop_sizes(config)):
        if edge % patch_size:
            raise UserError(
                f"{config.backbone.name} has patches of {patch_size} px: expected data.image_size "
                f"and every crop_size to be a multiple of {patch_size}, got {edge}"
            )
    return size


def _select_patch_size(config: Config, backbone: nn.Module, size: int) -> int | None:
    """Return a smaller patch size for a new transformer whose own would give too few patches."""
    classes = [cls for cls in type(backbone).__mro__ if issubclass(cls, nn.Module)]
    is_adjustable = (
        isinstance(getattr(backbone, "patch_embed", None), timm.layers.PatchEmbed)
        and any("patch_size" in inspect.signature(cls).parameters for cls in classes)
        and "patch_size" not in config.backbone.kwargs
        and not hasattr(backbone, "layers")  # a hierarchical model, whose stages fix the stride
    )
    if not is_adjustable or size >= _MIN_PATCH_GRID * get_patch_size(backbone):
        return None
    largest = max(_MIN_PATCH_SIZE, size // _TARGET_PATCH_GRID)
    edges = (size, *_get_absolute_crop_sizes(config))
    for patch_size in range(largest, max(largest // 2, _MIN_PATCH_SIZE - 1), -1):
        if all(edge % patch_size == 0 for edge in edges):
            return patch_size
    return largest


def _resolve_channel_count(
    config: Config, stats: DatasetStats, initial_encoder: Encoder | None
) -> int:
    """Return the input channels. Between gray and RGB, an existing backbone decides."""
    if in_chans := config.backbone.kwargs.get("in_chans"):
        return in_chans
    if mean := config.augmentations[0].mean:
        return len(mean)
    if initial_encoder and stats.channels in (1, 3):
        layers = initial_encoder.backbone.modules()
        stem = next((layer for layer in layers if isinstance(layer, nn.Conv2d)), None)
        if stem is not None and stem.in_channels in (1, 3):
            return stem.in_channels
    return stats.channels


def _resolve_preprocessing(
    config: Config,
    stats: DatasetStats,
    size: int,
    channel_count: int,
    pretrained: Preprocessing | None,
) -> Preprocessing:
    """Return the preprocessing of a new run. Pretrained weights keep theirs."""
    configured_range = config.data.value_range
    value_range = tuple(configured_range) if configured_range else stats.infer_value_range()
    preprocessing = replace(
        pretrained.with_size(size) if pretrained else Preprocessing(size, (), ()),
        mean=(0.0,) * channel_count,
        std=(1.0,) * channel_count,
        value_range=value_range,
        pixel_statistics=stats.compute_pixel_statistics(
            value_range, is_configured=bool(configured_range)
        ),
        round_to_8_bit=False,
    )

    default_statistics = ((), ()) if value_range else IMAGENET_STATISTICS
    mean, std = DATASET_STATISTICS.get(config.data.dataset, default_statistics)
    if pretrained:
        mean = pretrained.mean
        std = pretrained.std
    if len(mean) == channel_count:
        preprocessing = replace(preprocessing, mean=mean, std=std)
    else:
        preprocessing = stats.fit_normalization(preprocessing)

    mean = tuple(config.augmentations[0].mean or preprocessing.mean)
    std = tuple(config.augmentations[0].std or preprocessing.std)
    if not len(mean) == len(std) == channel_count:
        raise UserError(
            f"augmentations: expected {channel_count} value(s) in mean and std, one for each "
            f"channel, got {len(mean)} and {len(std)}"
        )
    return replace(preprocessing, mean=mean, std=std)


def _resolve_small_stem(
    config: Config, name: str, size: int, initial_encoder: Encoder | None
) -> bool:
    small_stem = config.backbone.small_stem
    if initial_encoder:
        if small_stem not in (None, initial_encoder.spec.small_stem):
            raise UserError(
                f"backbone.small_stem={str(small_stem).lower()} would replace the stem of the "
                "initial weights: leave it unset"
            )
        return initial_encoder.spec.small_stem
    if small_stem is None:
        return size <= _MAX_SMALL_STEM_SIZE and name in timm.list_models(module="resnet")
    return small_stem


def build_encoder(
    config: Config,
    stats: DatasetStats,
    initial_encoder: Encoder | None,
    *,
    pretrained: bool,
    is_size_configured: bool,
) -> Encoder:
    """Build the encoder that a new run starts from.

    Args:
        config: Config of the run.
        stats: Statistics of the training images.
        initial_encoder: Loaded weights or a custom module. If None, `config.seed` initializes
            the backbone.
        pretrained: Whether `initial_encoder` has been trained.
        is_size_configured: Whether the user set the image size.
    """
    kwargs = remove_file_kwargs(config.backbone.kwargs)
    backbone = None
    if initial_encoder:
        name = initial_encoder.spec.name
        kwargs = {**initial_encoder.spec.kwargs, **kwargs}
        backbone = initial_encoder.backbone
    else:
        name = resolve_backbone_name(config.backbone.name)
    is_custom = name.startswith(CUSTOM_MODULE_PREFIX)
    is_fixed_size = not is_custom and has_fixed_size(name)
    if backbone is None and is_fixed_size:
        with fork_rng_with_seed(config.seed):
            backbone = build_backbone(name, **kwargs)
    patch_size = get_patch_size(backbone)
    if backbone is not None and initial_encoder is None:
        unrounded_size = resolve_image_size(config, stats, 1, is_configured=is_size_configured)
        if smaller_patch_size := _select_patch_size(config, backbone, unrounded_size):
            logger.info(
                f"{name} gets patches of {smaller_patch_size} px instead of {patch_size} px for "
                f"images of {unrounded_size} px; backbone.kwargs.patch_size overrides this"
            )
            patch_size = kwargs["patch_size"] = smaller_patch_size

    size = resolve_image_size(config, stats, patch_size, is_configured=is_size_configured)
    channel_count = _resolve_channel_count(config, stats, initial_encoder)
    published = initial_encoder.preprocessing if initial_encoder and pretrained else None
    preprocessing = _resolve_preprocessing(config, stats, size, channel_count, published)
    if not is_custom:
        kwargs["in_chans"] = channel_count
    if is_fixed_size:
        kwargs["img_size"] = config.backbone.kwargs.get("img_size", size)
        if any(view.get_crop_size(size, patch_size) != size for view in config.augmentations):
            kwargs.setdefault("dynamic_img_size", True)

    small_stem = _resolve_small_stem(config, name, size, initial_encoder)
    projection_shape = initial_encoder.spec.projection_shape if initial_encoder else None
    spec = EncoderSpec(name, kwargs, small_stem, preprocessing, projection_shape)
    with fork_rng_with_seed(config.seed):
        if initial_encoder:
            return adapt_weights(initial_encoder, spec)
        return Encoder(spec.build(), spec)


def build_augmentation(config: Config, encoder: Encoder) -> MultiViewAugmentation:
    """Build the augmentation of `config`, with view sizes resolved for `encoder`."""
    size = encoder.preprocessing.size
    patch_size = get_patch_size(encoder.backbone)
    return MultiViewAugmentation(
        [(view, view.get_crop_size(size, patch_size)) for view in config.views]
    )
