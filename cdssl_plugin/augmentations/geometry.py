"""Crops, rotations and shifts of a whole batch, with separate parameters for each image."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Generator, Tensor
from torch.nn.functional import grid_sample, interpolate

from cdssl_plugin.config.augmentations import AffineConfig, CropConfig, ViewConfig

_MAX_CROP_ASPECT_RATIO = 4 / 3
_CROP_ATTEMPT_COUNT = 10
# In an image beyond this aspect ratio, a crop's area is a fraction of a region with this ratio.
_MAX_REGION_ASPECT_RATIO = 2
# Smaller images are enlarged, since whole pixels would allow too few distinct crops.
_MIN_SHORTER_EDGE = 16
# Above this scale, a resized copy saves too little memory to be worth a second resampling.
_MAX_CACHE_SCALE = 0.8


def scale_uniform(low: float, high: float, samples: Tensor) -> Tensor:
    """Map uniform `samples` from [0, 1) to [low, high)."""
    return low + (high - low) * samples


def sample_crop_boxes(image_shapes: Tensor, config: CropConfig, generator: Generator) -> Tensor:
    """Sample boxes as torchvision's `RandomResizedCrop` does, but place its fallback at random.

    Args:
        image_shapes: The height and width of each image, of shape (batch, 2).
        config: The range of areas. If it is disabled, each box is the central square.
        generator: The source of randomness.

    Returns:
        The top, left, height and width of each box, of shape (batch, 4).
    """
    image_count = len(image_shapes)
    image_shapes = image_shapes.float()
    shorter_edges = image_shapes.amin(dim=1, keepdim=True)
    if not config.enabled:
        return torch.cat([(image_shapes - shorter_edges) // 2, shorter_edges, shorter_edges], dim=1)

    area_samples, ratio_samples = torch.rand(
        2, image_count, _CROP_ATTEMPT_COUNT, generator=generator
    )
    region_areas = image_shapes.prod(dim=1, keepdim=True).minimum(
        _MAX_REGION_ASPECT_RATIO * shorter_edges**2
    )
    areas = scale_uniform(config.crop_min_scale, config.crop_max_scale, area_samples) * region_areas
    log_ratio = math.log(_MAX_CROP_ASPECT_RATIO)
    ratios = scale_uniform(-log_ratio, log_ratio, ratio_samples).exp()
    attempts = torch.stack([areas / ratios, areas * ratios], dim=2).sqrt().round()

    is_valid = ((attempts > 0) & (attempts <= image_shapes[:, None])).all(dim=2)
    first_valid = attempts[torch.arange(image_count), is_valid.byte().argmax(dim=1)]
    fallback = torch.minimum(image_shapes, (image_shapes.flip(1) * _MAX_CROP_ASPECT_RATIO).round())
    box_shapes = torch.where(is_valid.any(dim=1, keepdim=True), first_valid, fallback)
    max_corners = image_shapes - box_shapes
    corners = (torch.rand(image_count, 2, generator=generator) * (max_corners + 1)).floor()
    return torch.cat([corners.minimum(max_corners), box_shapes], dim=1)


def compute_cache_scale(views: Sequence[tuple[ViewConfig, int]], height: int, width: int) -> float:
    """Return the scale of an image at which its smallest crop still has a view's resolution.

    Args:
        views: The config and the size in pixels of each view.
        height: The height of the image.
        width: The width of the image.
    """
    shorter_edge = min(height, width)
    if shorter_edge < _MIN_SHORTER_EDGE:
        return _MIN_SHORTER_EDGE / shorter_edge
    region_area = min(height * width, _MAX_REGION_ASPECT_RATIO * shorter_edge**2)
    scale = 0.0
    for view_config, size in views:
        min_crop_edge: float = shorter_edge
        if view_config.rrc.enabled:
            min_crop_edge = min(shorter_edge, (view_config.rrc.crop_min_scale * region_area) ** 0.5)
        scale = max(scale, size / min_crop_edge)
    return scale if scale < _MAX_CACHE_SCALE else 1


def _compute_bicubic_weights(starts: Tensor, lengths: Tensor, input_size: int, size: int) -> Tensor:
    """Return Pillow's antialiased bicubic resize of one axis, as (batch, size, input_size)."""
    starts = starts[:, None, None]
    lengths = lengths[:, None, None]
    strides = lengths / size
    taps = torch.arange(input_size, device=starts.device) + 0.5 - starts
    centers = (torch.arange(size, device=starts.device)[:, None] + 0.5) * strides
    support = strides.clamp(min=1)
    distances = (taps / support - centers / support).abs_()
    # Twice Keys' kernel with a = -1/2 is far^2 (far - 1) - near^2 (4 near - 2).
    far = (2 - distances).clamp_(min=0)
    near = distances.neg_().add_(1).clamp_(min=0)
    weights = (far - 1).mul_(far).mul_(far).sub_((near * 4).sub_(2).mul_(near).mul_(near))
    weights.mul_((taps > -0.5) & (taps < lengths + 0.5))
    return weights.div_(weights.sum(dim=2, keepdim=True))


def crop_and_resize(images: Tensor, boxes: Tensor, size: int) -> Tensor:
    """Crop a box from each image and resize it, with two matrix products.

    Args:
        images: Floats from 0 to 255, of shape (batch, channels, height, width).
        boxes: The top, left, height and width of each box, of shape (batch, 4).
        size: The height and width of the result.
    """
    image_count, channels, height, width = images.shape
    row_weights = _compute_bicubic_weights(boxes[:, 0], boxes[:, 2], height, size)
    column_weights = _compute_bicubic_weights(boxes[:, 1], boxes[:, 3], width, size)
    images = torch.bmm(images.view(image_count, -1, width), column_weights.mT).clamp_(0, 255)
    # One product over all channels side by side is much faster than one for each channel.
    images = images.view(image_count, channels, height, size).transpose(1, 2).flatten(2)
    images = torch.bmm(row_weights, images).clamp_(0, 255)
    return images.view(image_count, size, channels, size).transpose(1, 2).contiguous()


def apply_affine(images: Tensor, config: AffineConfig, params: Tensor) -> Tensor:
    """Apply torchvision's `RandomAffine` with bilinear sampling and black borders.

    Args:
        images: Square images of shape (batch, channels, size, size).
        config: The largest rotation and shift.
        params: Uniform samples for the angle and the two shifts, of shape (batch, 3).
    """
    image_count, _, size, _ = images.shape
    angles = scale_uniform(-config.degrees, config.degrees, params[:, 0]).deg2rad()
    max_shift = config.translate * size
    shifts = scale_uniform(-max_shift, max_shift, params[:, 1:, None]).round() * (2 / size)
    cosines = angles.cos()
    sines = angles.sin()
    rotations = torch.stack([cosines, sines, -sines, cosines], dim=1).view(-1, 2, 2)
    # On a CPU, one product for the whole batch is faster than `affine_grid`.
    axis = (2 * torch.arange(size, device=images.device) + 1) / size - 1
    y, x = torch.meshgrid(axis, axis, indexing="ij")
    points = torch.stack([x, y, torch.ones_like(x)]).flatten(1)
    grid = torch.cat([rotations, -rotations @ shifts], dim=2).view(-1, 3) @ points
    grid = grid.view(image_count, 2, size, size).permute(0, 2, 3, 1).contiguous()
    return grid_sample(images, grid, align_corners=False)


def resize_image(image: np.ndarray, height: int, width: int) -> np.ndarray:
    """Resize an `image` of shape (height, width, channels) with antialiased bicubic sampling."""
    if image.shape[:2] == (height, width):
        return image
    is_8_bit = image.dtype == np.uint8
    batch = torch.from_numpy(np.array(image, None if is_8_bit else np.float32, order="C"))[None]
    batch = interpolate(batch.permute(0, 3, 1, 2), (height, width), mode="bicubic", antialias=True)
    resized = batch[0].permute(1, 2, 0).numpy()
    return resized if is_8_bit else resized.clip(0, 255).astype(image.dtype)
