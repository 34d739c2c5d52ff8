"""Image size, channel count and value statistics, estimated from a sample of a dataset."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import numpy as np

from cdssl_plugin.data.decoding import ImageDecodeError
from cdssl_plugin.data.hashing import hash_image
from cdssl_plugin.data.preprocessing import Preprocessing, has_transparency
from cdssl_plugin.data.sources import ImageSource
from cdssl_plugin.data.value_scale import (
    STANDARD_RANGES,
    PixelStatistics,
    ValueSummary,
    infer_input_range,
    infer_standard_range,
    matches_value_scale,
)
from cdssl_plugin.errors import UserError

_FORMAT_SAMPLE_COUNT = 16
_MAX_VALUE_SAMPLE_COUNT = 1000
_MAX_DECODED_PIXELS = 2**27
_MAX_VALUES_PER_IMAGE = 2**14
_OUTLIER_PIXEL_FRACTION = 0.005
_OUTLIER_IMAGE_FRACTION = 0.01
_MAX_OUTLIER_STRETCH = 4
_MIN_TYPICAL_SPAN_FRACTION = 1e-3
_MAX_CHANNEL_BOUND_DIFFERENCE = 0.02


class _ImageFormat(NamedTuple):
    shorter_edge: int
    channel_count: int
    is_high_bit_depth: bool


class _Quantiles(NamedTuple):
    """Quantiles of one image's finite values. `low` and `high` exclude hot and dead pixels."""

    minimum: float
    low: float
    first_quartile: float
    high: float
    maximum: float


class _ValueSample(NamedTuple):
    pixels: np.ndarray
    """A regular grid of the image's pixels."""
    quantiles: _Quantiles | None
    """None for an 8-bit image, or one without finite values."""


def _sample_values(pixels: np.ndarray) -> _ValueSample:
    step = 1 + int((pixels.size / _MAX_VALUES_PER_IMAGE) ** 0.5)
    grid = pixels[::step, ::step].copy()
    if pixels.dtype == np.uint8 or not np.isfinite(grid).any():
        return _ValueSample(grid, None)
    low, first_quartile, high = np.quantile(
        grid[np.isfinite(grid)].astype(np.float64),
        (_OUTLIER_PIXEL_FRACTION, 0.25, 1 - _OUTLIER_PIXEL_FRACTION),
        method="nearest",
    )
    finite = pixels[np.isfinite(pixels)]
    quantiles = _Quantiles(float(finite.min()), low, first_quartile, high, float(finite.max()))
    return _ValueSample(grid, quantiles)


def _compute_bounds(minima: Sequence[float], maxima: Sequence[float]) -> tuple[float, float]:
    """Return the lowest and highest value, ignoring outlier images at each end."""
    low = np.quantile(minima, _OUTLIER_IMAGE_FRACTION, method="lower")
    high = np.quantile(maxima, 1 - _OUTLIER_IMAGE_FRACTION, method="higher")
    return float(low), float(high)


@dataclass(frozen=True)
class DatasetStats:
    """Lazy statistics of a fixed random sample of `source`.

    Attributes:
        source: The images.
        hash_filter: Selects images by their hash, so that held-out images are not measured.
    """

    source: ImageSource
    hash_filter: Callable[[int], bool] | None = None

    def _sample_images(self, max_count: int) -> Iterator[np.ndarray]:
        image_count = len(self.source)
        generator = np.random.default_rng(0)
        for index in generator.choice(image_count, min(image_count, max_count), replace=False):
            try:
                pixels = self.source.read(int(index))[0]
            except ImageDecodeError:
                continue  # reported later, when the whole source is read
            if (
                self.hash_filter is None
                or image_count < _FORMAT_SAMPLE_COUNT
                or self.hash_filter(hash_image(pixels))
            ):
                yield pixels

    @cached_property
    def _formats(self) -> list[_ImageFormat]:
        images = islice(self._sample_images(10 * _FORMAT_SAMPLE_COUNT), _FORMAT_SAMPLE_COUNT)
        formats = [
            _ImageFormat(
                shorter_edge=min(pixels.shape[:2]),
                channel_count=3 if has_transparency(pixels) else pixels.shape[2],
                is_high_bit_depth=pixels.dtype != np.uint8,
            )
            for pixels in images
        ]
        return formats or [_ImageFormat(224, 3, False)]

    @property
    def shorter_edge(self) -> int:
        """The median of the images' shorter edges."""
        return statistics.median_low(image.shorter_edge for image in self._formats)

    @property
    def is_high_bit_depth(self) -> bool:
        """Whether any sampled image has another dtype than uint8."""
        return any(image.is_high_bit_depth for image in self._formats)

    @property
    def channels(self) -> int:
        """The channel count. Gray 8-bit files count as RGB, since other files may be in color."""
        counts = [image.channel_count for image in self._formats]
        may_contain_color = not self.is_high_bit_depth and isinstance(self.source.items, list)
        if set(counts) == {1} and not may_contain_color:
            return 1
        return statistics.mode(3 if count == 1 else count for count in counts)

    @cached_property
    def _samples(self) -> list[_ValueSample]:
        count = min(_MAX_VALUE_SAMPLE_COUNT, _MAX_DECODED_PIXELS // self.shorter_edge**2)
        images = self._sample_images(max(_FORMAT_SAMPLE_COUNT, count))
        return [_sample_values(pixels) for pixels in images]

    @cached_property
    def _quantiles(self) -> list[_Quantiles]:
        quantiles = [sample.quantiles for sample in self._samples if sample.quantiles]
        return quantiles or [_Quantiles(0, 0, 0, 0, 0)]

    @cached_property
    def _extrema(self) -> tuple[Sequence[float], Sequence[float]]:
        """Each image's minimum and maximum, without hot pixels if those stretch the range."""
        minima, lows, _, highs, maxima = zip(*self._quantiles, strict=True)
        minimum, maximum = _compute_bounds(minima, maxima)
        low, high = _compute_bounds(lows, highs)
        has_hot_pixels = maximum - minimum > _MAX_OUTLIER_STRETCH * (high - low) > 0
        return (lows, highs) if has_hot_pixels else (minima, maxima)

    @property
    def _bounds(self) -> tuple[float, float]:
        return _compute_bounds(*self._extrema)

    @cached_property
    def _summary(self) -> ValueSummary:
        grids = [sample.pixels for sample in self._samples if sample.quantiles]
        values = np.concatenate([grid[np.isfinite(grid)] for grid in grids] or [np.zeros(1)])
        dtypes = frozenset(grid.dtype for grid in grids)
        return ValueSummary(self._bounds, values, dtypes, len(grids))

    def infer_value_range(self) -> tuple[float, float] | None:
        """Return the values of black and white for training, or None if all images are 8-bit."""
        if not self.is_high_bit_depth:
            return None
        low, high = self._bounds
        typical_span = np.median([row.maximum - row.first_quartile for row in self._quantiles])
        if not typical_span > _MIN_TYPICAL_SPAN_FRACTION * (high - low):
            raise UserError(
                f"the images have values from {low:g} to {high:g}, but a typical image spans only "
                f"{typical_span:g}. Set the values of black and white with "
                "data.value_range=[LOW,HIGH]"
            )
        return infer_standard_range(self._summary) or (low, high)

    def _have_channels_equal_bounds(self) -> bool:
        """Return whether every channel reaches both bounds, unlike after a per-channel scaling."""
        low, high = self._bounds
        tolerance = _MAX_CHANNEL_BOUND_DIFFERENCE * (high - low)
        grids = [sample.pixels for sample in self._samples if sample.quantiles]
        if len({grid.shape[2] for grid in grids}) != 1:
            return True
        minima = np.fmin.reduce([np.fmin.reduce(grid, axis=(0, 1)) for grid in grids]).clip(low)
        maxima = np.fmax.reduce([np.fmax.reduce(grid, axis=(0, 1)) for grid in grids])
        return bool(np.ptp(minima) <= tolerance and np.ptp(np.minimum(maxima, high)) <= tolerance)

    def compute_pixel_statistics(
        self, value_range: Sequence[float] | None, *, is_configured: bool
    ) -> PixelStatistics | None:
        """Return the statistics that an encoder stores, or None if all images are 8-bit.

        Args:
            value_range: Values of black and white.
            is_configured: Whether the user set `value_range`, which was otherwise inferred.
        """
        if value_range is None or not self.is_high_bit_depth:
            return None
        minima, maxima = self._extrema
        core_low = np.quantile(minima, 1 - _OUTLIER_IMAGE_FRACTION, method="higher")
        core_high = np.quantile(maxima, _OUTLIER_IMAGE_FRACTION, method="lower")
        accepts_8_bit = (
            is_configured
            or tuple(value_range) in STANDARD_RANGES
            or any(sample.pixels.dtype == np.uint8 for sample in self._samples)
            or self._have_channels_equal_bounds()
        )
        return PixelStatistics(
            bounds=self._bounds,
            typical=(float(np.median(minima)), float(np.median(maxima))),
            core=(float(core_low), float(core_high)),
            accepts_8_bit=accepts_8_bit,
        )

    def fit_normalization(self, preprocessing: Preprocessing) -> Preprocessing:
        """Return `preprocessing` with the mean and standard deviation of each channel's data."""
        rows = [np.zeros((0, preprocessing.channels))]
        masks = [np.zeros((0, preprocessing.channels), bool)]
        for sample in self._samples:
            try:
                pixels = preprocessing.convert_channels_and_range(sample.pixels)
            except ValueError:
                continue  # reported later, when the whole source is read
            is_finite = np.isfinite(sample.pixels)
            if is_finite.shape != pixels.shape:
                is_finite = np.broadcast_to(is_finite.all(axis=2, keepdims=True), pixels.shape)
            rows.append(pixels.reshape(-1, preprocessing.channels))
            masks.append(is_finite.reshape(-1, preprocessing.channels))
        values = np.concatenate(rows) / 255
        mask = np.concatenate(masks)
        counts = np.maximum(mask.sum(axis=0), 1)
        mean = (values * mask).sum(axis=0) / counts
        std = np.sqrt((np.square(values - mean) * mask).sum(axis=0) / counts)
        std[std < 1e-6] = 1  # a constant channel
        return replace(preprocessing, mean=tuple(mean.tolist()), std=tuple(std.tolist()))

    def _infer_input_range(
        self, preprocessing: Preprocessing, subject: str, remedy: str
    ) -> Preprocessing:
        """Return `preprocessing` for these images, or raise an error that ends in `remedy`."""
        training = preprocessing.pixel_statistics
        is_inferred = preprocessing.is_8_bit and training is None
        encoder_range = None if is_inferred else preprocessing.value_range
        if not self.is_high_bit_depth:
            if training is None or training.accepts_8_bit:
                return preprocessing
            actual = "8-bit values from 0 to 255"
        else:
            value_range = infer_input_range(self._summary, encoder_range, training)
            if value_range is not None:
                return replace(
                    preprocessing,
                    value_range=value_range,
                    pixel_statistics=training if value_range == encoder_range else None,
                    round_to_8_bit=preprocessing.is_8_bit,
                )
            actual = "values from {:g} to {:g}".format(*self._bounds)
        expected = "8-bit values from 0 to 255, or floats from 0 to 1"
        if encoder_range:
            expected = "values from {:g} to {:g}".format(*encoder_range)
        raise UserError(f"{subject} have {actual}, but the encoder expects {expected}. {remedy}")

    def resolve_value_range(
        self, preprocessing: Preprocessing, value_range: Sequence[float] | None, key: str
    ) -> Preprocessing:
        """Return an encoder's `preprocessing` with the value range of these images.

        Args:
            preprocessing: Preprocessing of the encoder.
            value_range: Values of black and white, if the user set them.
            key: Name of the argument that sets `value_range`, for the error message.

        Raises:
            UserError: If the images are in another value scale than the encoder's.
        """
        if value_range is None:
            remedy = (
                "Pass them in the encoder's scale, without a Normalize of your own, or set their "
                f"values of black and white with {key}=[LOW,HIGH]"
            )
            return self._infer_input_range(preprocessing, "the images", remedy)
        if not (len(value_range) == 2 and -np.inf < value_range[0] < value_range[1] < np.inf):
            raise UserError(f"{key}: expected finite [LOW,HIGH] with LOW < HIGH, got {value_range}")
        return replace(
            preprocessing,
            value_range=tuple(value_range),
            pixel_statistics=self.compute_pixel_statistics(value_range, is_configured=True),
            round_to_8_bit=preprocessing.is_8_bit,
        )

    def resolve_test_preprocessing(
        self, preprocessing: Preprocessing, value_range: Sequence[float] | None
    ) -> Preprocessing:
        """Return the preprocessing of these test images, given that of the training images.

        Args:
            preprocessing: Preprocessing of the training images.
            value_range: The config's `data.value_range`.

        Raises:
            UserError: If the test images are in another value scale than the training images.
        """
        if value_range is not None:
            # The user has declared the scale, so only images that contradict it are checked.
            has_statistics = preprocessing.pixel_statistics is not None and self.is_high_bit_depth
            if not has_statistics or matches_value_scale(self._summary, value_range, None):
                return preprocessing
        remedy = (
            "Pass both in one scale. If they already are, set its values of black and white with "
            "data.value_range=[LOW,HIGH]"
        )
        return self._infer_input_range(preprocessing, "the test images (val_data)", remedy)
