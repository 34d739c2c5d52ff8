"""Conversion of decoded images to an encoder's input."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from cdssl_plugin.augmentations.color import LUMA_WEIGHTS
from cdssl_plugin.augmentations.geometry import resize_image
from cdssl_plugin.data.decoding import composite_on_white
from cdssl_plugin.data.value_scale import (
    PixelStatistics,
    ValueSummary,
    infer_8_bit_equivalent_range,
)
from cdssl_plugin.errors import UserError

CROP_MODES = ("center", "squash", "border")

_INTERPOLATIONS = tuple(resampling.name.lower() for resampling in Image.Resampling)
_ALWAYS_STORED_FIELDS = ("value_range", "published_crop")
_MAX_UNCROPPED_SIZE = 128
_IMAGENET_CROP_FRACTION = 0.875


def has_transparency(pixels: np.ndarray) -> bool:
    """Return whether the fourth channel of an HWC image is alpha.

    TIFF writers flag infrared bands as alpha, so the values decide and not the file's tags.
    """
    if pixels.shape[2] != 4 or pixels.dtype != np.uint8:
        return False
    opaque_fraction = (pixels[..., 3] == 255).mean()
    transparent_fraction = (pixels[..., 3] == 0).mean()
    return bool(opaque_fraction and opaque_fraction + transparent_fraction > 0.5)


def _get_default_crop_fraction(size: int) -> float:
    return _IMAGENET_CROP_FRACTION if size > _MAX_UNCROPPED_SIZE else 1.0


def _infer_image_range(pixels: np.ndarray) -> tuple[float, float]:
    """Return the values of black and white for one deep image in a dataset of 8-bit images."""
    values = pixels[np.isfinite(pixels)]
    bounds = (float(values.min()), float(values.max())) if values.size else (0, 0)
    summary = ValueSummary(bounds, values, frozenset([pixels.dtype]), image_count=1)
    if value_range := infer_8_bit_equivalent_range(summary):
        return value_range
    raise ValueError(
        f"its {pixels.dtype} values from {bounds[0]:g} to {bounds[1]:g} have no standard range. "
        "Set data.value_range=[LOW,HIGH], or value_range for embed"
    )


def _resize(pixels: np.ndarray, height: int, width: int, interpolation: str) -> np.ndarray:
    """Resize with Pillow where timm does, because torch rounds 8-bit values differently."""
    resampling = Image.Resampling[interpolation.upper()]
    if pixels.dtype == np.uint8 and pixels.shape[2] in (1, 3):
        image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
        return np.atleast_3d(np.asarray(image.resize((width, height), resampling)))
    if interpolation == "bicubic":
        return resize_image(pixels, height, width)
    channels = np.moveaxis(pixels if pixels.dtype == np.uint8 else pixels.astype(np.float32), 2, 0)
    resized = [Image.fromarray(channel).resize((width, height), resampling) for channel in channels]
    return (
        np.stack([np.asarray(image) for image in resized], axis=2).clip(0, 255).astype(pixels.dtype)
    )


def _get_center_slices(length: int, size: int) -> tuple[slice, slice]:
    """Return the source and target slices that center `length` pixels in `size` pixels."""
    if length < size:
        start = (size - length) // 2
        return slice(None), slice(start, start + length)
    start = round((length - size) / 2)
    return slice(start, start + size), slice(None)


def _convert_lists_to_tuples(values: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: tuple(value) if isinstance(value, list) else value for key, value in values.items()
    }


@dataclass(frozen=True)
class Preprocessing:
    """The input that an encoder expects. Checkpoints store the field names.

    Attributes:
        size: Height and width of the input, in pixels.
        mean: Mean of each channel, for values in [0, 1].
        std: Standard deviation of each channel, for values in [0, 1].
        value_range: Values of black and white in images that are not 8-bit.
        published_crop: timm's `crop_pct`, or None for the default at this `size`.
        interpolation: Name of the Pillow filter that resizes images.
        crop_mode: "center" resizes the shorter edge, "squash" both edges, and "border" the longer
            edge, with padding in the mean color.
        pixel_statistics: The raw values of the training images, if they were not 8-bit.
        round_to_8_bit: Whether images are rounded after scaling by `value_range`, so that an
            encoder trained on 8-bit images treats copies in any dtype identically.
    """

    size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    value_range: tuple[float, ...] | None = None
    published_crop: float | None = None
    interpolation: str = "bicubic"
    crop_mode: str = "center"
    pixel_statistics: PixelStatistics | None = None
    round_to_8_bit: bool = False

    def __post_init__(self) -> None:
        for name, value, choices in (
            ("interpolation", self.interpolation, _INTERPOLATIONS),
            ("crop_mode", self.crop_mode, CROP_MODES),
        ):
            if value not in choices:
                raise UserError(f"{name}: expected one of {', '.join(choices)}, got {value!r}")

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Invert `to_dict`, also after a round trip through JSON."""
        arguments = _convert_lists_to_tuples(values)
        if statistics := arguments.get("pixel_statistics"):
            arguments["pixel_statistics"] = PixelStatistics(**_convert_lists_to_tuples(statistics))
        return cls(**arguments)

    def to_dict(self) -> dict[str, Any]:
        """Return plain values for storage, without the optional fields that have their default."""
        values = asdict(self)
        for field in fields(self):
            if field.name not in _ALWAYS_STORED_FIELDS and values[field.name] == field.default:
                del values[field.name]
        return values

    @property
    def channels(self) -> int:
        return len(self.mean)

    @property
    def crop_pct(self) -> float:
        """The ratio of `size` to the edge length that images are resized to before the crop."""
        return self.published_crop or _get_default_crop_fraction(self.size)

    @property
    def is_8_bit(self) -> bool:
        """Whether `convert_channels_and_range` returns uint8."""
        return self.value_range is None or self.round_to_8_bit

    @property
    def padding_values(self) -> list[int]:
        """The value of each channel, in [0, 255], where the resized image does not cover `size`."""
        return [round(255 * mean) if self.crop_mode == "border" else 0 for mean in self.mean]

    def with_size(self, size: int) -> Self:
        """Return this preprocessing for another input size. Small inputs are not cropped."""
        if size == self.size:
            return self
        default_fraction = _get_default_crop_fraction(self.size)
        is_default = self.crop_mode == "center" and self.crop_pct == default_fraction
        keeps_crop = size > _MAX_UNCROPPED_SIZE and not is_default
        return replace(self, size=size, published_crop=self.published_crop if keeps_crop else None)

    def with_crop_mode(self, crop_mode: str | None) -> Self:
        """Return this preprocessing with `crop_mode`. Squashing and padding then crop nothing."""
        if crop_mode is None:
            return self
        published_crop = self.published_crop if crop_mode == "center" else 1.0
        return replace(self, crop_mode=crop_mode, published_crop=published_crop)

    def _scale_values(self, pixels: np.ndarray) -> np.ndarray:
        """Map the values of an image that is not 8-bit to [0, 255]. NaN becomes black."""
        value_range = self.value_range or _infer_image_range(pixels)
        if value_range == (0, 65535) and pixels.dtype.kind == "f" and not (pixels > 1).any():
            value_range = (0, 1)  # a float image in a 16-bit dataset
        low, high = value_range
        scaled = (pixels.astype(np.promote_types(pixels.dtype, "f4")) - low) / (high - low)
        scaled = 255 * np.nan_to_num(scaled).clip(0, 1)
        return scaled.round().astype(np.uint8) if self.is_8_bit else scaled

    def convert_channels_and_range(self, pixels: np.ndarray) -> np.ndarray:
        """Convert an image to the encoder's channels and to values in [0, 255].

        Args:
            pixels: Decoded image of shape (height, width, channels).

        Returns:
            An array of shape (height, width, self.channels): uint8 if `is_8_bit`, else float16.

        Raises:
            ValueError: If the channels or the values cannot be converted.
        """
        if self.channels in (1, 3) and has_transparency(pixels):
            pixels = composite_on_white(pixels)
        channel_count = pixels.shape[2]
        if channel_count != self.channels and {channel_count, self.channels} != {1, 3}:
            raise ValueError(
                f"it has {channel_count} channel(s), and the encoder expects {self.channels}"
            )
        if pixels.dtype != np.uint8:
            pixels = self._scale_values(pixels)
        if channel_count > self.channels:
            gray = pixels @ np.array(LUMA_WEIGHTS)[:, None]
            pixels = (gray + 0.5).astype(np.uint8) if pixels.dtype == np.uint8 else gray
        elif channel_count < self.channels:
            pixels = pixels.repeat(3, axis=2)
        return pixels if self.is_8_bit else pixels.astype(np.float16)

    def _get_resized_shape(self, height: int, width: int) -> tuple[int, int]:
        edge = int(self.size / self.crop_pct)
        if self.crop_mode == "squash":
            return edge, edge
        if self.crop_mode == "border":
            ratio = max(height, width) / edge
            return max(1, round(height / ratio)), max(1, round(width / ratio))
        shorter_edge = min(height, width)
        return int(edge * height / shorter_edge), int(edge * width / shorter_edge)

    def resize_and_crop(self, pixels: np.ndarray) -> np.ndarray:
        """Resize and crop an image for evaluation, as timm's `create_transform` does.

        Args:
            pixels: Output of `convert_channels_and_range`, of shape (height, width, channels).

        Returns:
            An array of shape (size, size, channels) with the same dtype.
        """
        height, width = self._get_resized_shape(*pixels.shape[:2])
        if (height, width) != pixels.shape[:2]:
            pixels = _resize(pixels, height, width, self.interpolation)
        if height == width == self.size:
            return pixels
        output = np.empty((self.size, self.size, pixels.shape[2]), pixels.dtype)
        if min(height, width) < self.size:
            output[:] = self.padding_values
        source_rows, target_rows = _get_center_slices(height, self.size)
        source_columns, target_columns = _get_center_slices(width, self.size)
        output[target_rows, target_columns] = pixels[source_rows, source_columns]
        return output


class Normalize(nn.Module):
    """Standardize a batch of shape (n, channels, height, width) with values in [0, 255]."""

    mean: Tensor
    std: Tensor

    def __init__(self, preprocessing: Preprocessing) -> None:
        super().__init__()
        for name, values in (("mean", preprocessing.mean), ("std", preprocessing.std)):
            buffer = 255 * torch.tensor(values, dtype=torch.float32)
            self.register_buffer(name, buffer.view(-1, 1, 1), persistent=False)

    def forward(self, pixels: Tensor) -> Tensor:
        return (pixels - self.mean) / self.std
