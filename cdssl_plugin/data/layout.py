"""The layout of arrays and tensors: which axis holds the channels, and which the images."""

import math
from typing import Any

import numpy as np
import torch

from cdssl_plugin.config.types import ArrayLayout
from cdssl_plugin.errors import UserError

Layout = ArrayLayout

_MAX_COLOR_CHANNELS = 4
_MAX_MULTISPECTRAL_CHANNELS = 16
_MIN_FLATTENED_IMAGE_SIZE = 8


def is_array(value: Any) -> bool:
    """Return whether `value` is a numeric tensor or array, including h5py's and zarr's."""
    dtype = getattr(value, "dtype", None)
    return isinstance(value, torch.Tensor) or (isinstance(dtype, np.dtype) and dtype.kind in "buif")


def infer_layout(shape: tuple[int, ...], channel_count: int | None = None) -> Layout:
    """Infer the layout of one image from its three axes, whatever its container.

    Args:
        shape: (c, h, w) or (h, w, c).
        channel_count: The channels that the encoder takes, if there is an encoder yet.

    Raises:
        UserError: If `shape` fits both layouts.
    """
    first, middle, last = shape
    # Each pair is the evidence for channels_first and for channels_last.
    is_color = (first <= _MAX_COLOR_CHANNELS, last <= _MAX_COLOR_CHANNELS)
    is_square = (middle == last, middle == first)
    fits_encoder = (first == channel_count, last == channel_count)
    is_multispectral = (
        first < middle and first <= _MAX_MULTISPECTRAL_CHANNELS < last,
        last < middle and last <= _MAX_MULTISPECTRAL_CHANNELS < first,
    )
    # Color and squareness are equally strong, so a contradiction between them decides nothing.
    strong_scores = (is_color[0] + is_square[0], is_color[1] + is_square[1])
    for first_score, last_score in (strong_scores, fits_encoder, is_multispectral):
        if first_score != last_score:
            return "channels_first" if first_score > last_score else "channels_last"
    raise UserError(
        f"an image of shape {tuple(shape)} can be (c, h, w) or (h, w, c). Pass "
        "layout=channels_first or layout=channels_last (data.layout in a config)"
    )


def convert_array(
    image: Any, layout: Layout | None = None, channel_count: int | None = None
) -> np.ndarray:
    """Convert one image in a tensor, array or nested list to an (h, w) or (h, w, c) array."""
    if isinstance(image, torch.Tensor):
        # NumPy has no bfloat16 or float8.
        needs_float32 = image.is_floating_point() and image.element_size() < 4
        if needs_float32 and image.dtype != torch.float16:
            image = image.float()
        image = image.numpy(force=True)
    elif np.ma.is_masked(image):
        image = image.astype(np.promote_types(image.dtype, np.float32)).filled(np.nan)
    pixels = np.asarray(image)
    if pixels.ndim == 4 and len(pixels) == 1:  # Image processors add a batch axis.
        pixels = pixels[0]
    if pixels.ndim not in (2, 3) or pixels.dtype.kind not in "buif":
        raise ValueError(
            f"expected numbers of shape (h, w), (h, w, c) or (c, h, w), got {pixels.dtype} of "
            f"shape {pixels.shape}"
        )
    if pixels.ndim == 3 and pixels.size:
        layout = layout or infer_layout(pixels.shape, channel_count)
        if layout == "channels_first":
            return np.moveaxis(pixels, 0, -1)
    return pixels


def _is_flattened_size(value_count: int) -> bool:
    """Return whether a square grayscale or RGB image has `value_count` values."""
    sizes = (math.sqrt(value_count), math.sqrt(value_count / 3))
    return any(size.is_integer() and size >= _MIN_FLATTENED_IMAGE_SIZE for size in sizes)


def is_single_image(shape: tuple[int, ...], channel_count: int | None = None) -> bool:
    """Return whether an array of `shape` is one image, and not a batch of images.

    Args:
        shape: The shape of the whole array.
        channel_count: The channels that the encoder takes, if there is an encoder yet.

    Raises:
        UserError: If `shape` fits both readings, or neither.
    """
    if len(shape) not in (2, 3, 4):
        raise UserError(
            "expected images of shape (n, h, w), (n, h, w, c) or (n, c, h, w), got "
            f"{shape}. Reshape the array to one of these"
        )
    if len(shape) == 4:
        return False
    if len(shape) == 2:
        if shape[0] != shape[1] and _is_flattened_size(shape[1]):
            raise UserError(
                f"an array of shape {shape} can be one image or {shape[0]} flattened images. "
                "Pass one image as [image], or reshape the rows to (n, h, w) or (n, h, w, c)"
            )
        return True
    first, middle, last = shape
    accepts_grayscale = channel_count in (None, 1, 3)
    if last <= _MAX_COLOR_CHANNELS < middle or first == channel_count:
        return True
    if not accepts_grayscale:
        return True
    may_be_color = first == 3 or (first == 4 and channel_count == 3)
    may_be_multispectral = last <= _MAX_MULTISPECTRAL_CHANNELS and last < middle == first
    if may_be_color or may_be_multispectral:
        raise UserError(
            f"an array of shape {shape} can be one image or {first} grayscale images. Pass one "
            "image as [image], or grayscale images as images[..., None]"
        )
    return False
