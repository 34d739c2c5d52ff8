"""Color jitter of a whole batch, with separate strengths and order of operations for each image.

kornia's jitter shares one order across a batch. All images are float tensors of shape
(batch, channels, height, width), with values from 0 to 255.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from cdssl_plugin.augmentations.geometry import scale_uniform
from cdssl_plugin.config.augmentations import ColorJitterConfig

LUMA_WEIGHTS = (0.299, 0.587, 0.114)
# The uniform samples of each image: apply or not, hue, three factors, their order, the hue's index.
_PARAM_SIZES = (1, 1, 3, 3, 1)
JITTER_PARAM_COUNT = sum(_PARAM_SIZES)
_BRIGHTNESS, _CONTRAST, _SATURATION = range(3)
_BLEND_COUNT = 3


def apply_masked_(
    images: Tensor, mask: Tensor, transform: Callable[..., Tensor], *params: Tensor
) -> None:
    """Apply `transform` in place to the images that the boolean `mask` of shape (batch,) selects.

    `transform` receives those images, followed by their rows of each of `params`.
    """
    if not images.is_cpu:  # Selecting the rows would make the host wait for the device.
        images.copy_(torch.where(mask.view(-1, 1, 1, 1), transform(images, *params), images))
        return
    indices = mask.nonzero()[:, 0]
    if len(indices):
        selected_params = [param[indices] for param in params]
        images.index_copy_(0, indices, transform(images.index_select(0, indices), *selected_params))


def rgb_to_grayscale(images: Tensor) -> Tensor:
    """Return the luma of RGB `images` as one channel, or a copy of images with other channels."""
    if images.shape[1] != 3:
        return images.clone()
    red, green, blue = images.split(1, dim=1)
    red_weight, green_weight, blue_weight = LUMA_WEIGHTS
    return (red * red_weight).add_(green, alpha=green_weight).add_(blue, alpha=blue_weight)


def shift_hue(images: Tensor, turns: Tensor) -> Tensor:
    """Rotate each image's HSV hue by its entry of `turns`, a fraction of the full circle."""
    red, green, blue = images.split(1, dim=1)
    minimum = torch.minimum(torch.minimum(red, green), blue)
    chroma = torch.maximum(torch.maximum(red, green), blue).sub_(minimum)
    # The hue in sixths of a turn, from -3 to 3, with red at 0.
    hue = (green + blue).sub_(red).sub_(minimum).div_(chroma + 1e-9).add_(1)
    hue.copysign_(green - blue)
    # A channel is at its maximum within 1 of its own hue, and at its minimum from a distance of 2.
    channel_hues = torch.arange(0, 6, 2, device=images.device)
    offsets = (6 * turns[:, None] - channel_hues + 3).remainder(6) - 3
    levels = (hue + offsets[:, :, None, None]).abs_().sub_(3).abs_().sub_(1).clamp_(0, 1)
    return levels.mul_(chroma).add_(minimum)


def _blend_(images: Tensor, weights: Tensor) -> None:
    """Mix each image with its mean and its grayscale version, by `weights` of (3, batch)."""
    image_weight, mean_weight, grayscale_weight = weights[..., None, None, None]
    grayscale = rgb_to_grayscale(images)
    mean = grayscale.mean(dim=(2, 3), keepdim=True)
    target = grayscale.mul_(grayscale_weight).add_(mean * mean_weight)
    images.mul_(image_weight).add_(target).clamp_(0, 255)


def apply_color_jitter_(images: Tensor, config: ColorJitterConfig, params: Tensor) -> None:
    """Apply torchvision's `RandomApply([ColorJitter(...)])` in place.

    Args:
        images: The batch.
        config: The probability and the strengths.
        params: Uniform samples of shape (batch, `JITTER_PARAM_COUNT`).
    """
    apply_sample, hue_sample, factor_samples, order_samples, hue_index_sample = params.T.split(
        _PARAM_SIZES
    )
    is_applied = apply_sample[0] < config.prob
    turns = scale_uniform(-config.hue, config.hue, hue_sample[0])
    strengths = (config.brightness, config.contrast, config.saturation)
    factors = torch.stack(
        [
            scale_uniform(max(0, 1 - strength), 1 + strength, samples)
            for strength, samples in zip(strengths, factor_samples, strict=True)
        ]
    )
    # A random order of all four operations is an order of the three blends, and an index among
    # them for the hue.
    order = order_samples.argsort(dim=0)
    hue_index = ((_BLEND_COUNT + 1) * hue_index_sample[0]).floor()
    factors = factors.masked_fill_(~is_applied, 1).gather(0, order)
    mean_weights = (1 - factors) * (order == _CONTRAST)
    grayscale_weights = (1 - factors) * (order == _SATURATION)
    blend_weights = torch.stack([factors, mean_weights, grayscale_weights], dim=1)
    for index in range(_BLEND_COUNT + 1):
        if images.shape[1] == 3 and config.hue:
            apply_masked_(images, is_applied & (hue_index == index), shift_hue, turns)
        if index < _BLEND_COUNT:
            _blend_(images, blend_weights[index])
