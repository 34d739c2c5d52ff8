"""Rules that decide whether images are in the value scale that an encoder was trained on."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

Interval = tuple[float, float]

STANDARD_RANGES = ((0, 1), (0, 255), (0, 65535))
"""The ranges of floats, of 8-bit images and of 16-bit images."""

# Fewer images than this may all be dark or of low contrast by chance.
_MIN_REPRESENTATIVE_COUNT = 8
_MIN_SPAN_FRACTION = 1 / 200
_MIN_OVERLAP_FRACTION = 1 / 20
_CLIPPING_MARGIN = 0.1
_MAX_CLIPPED_FRACTION = 0.05
_MAX_EXCESS_MARGIN = 4
_CORE_MARGIN = 0.25
_NORMALIZED_RANGES = ((0, 1), (-1, 1), (-0.5, 0.5))
_MIN_NORMALIZED_COUNT = 4
_OVERSHOOT_MARGIN = 0.05
_FILL_MARGIN = 0.2


@dataclass(frozen=True)
class PixelStatistics:
    """The raw values of training images that are not 8-bit. Checkpoints store the field names.

    Attributes:
        bounds: The lowest and highest value, without outliers.
        typical: The medians of the images' minima and maxima.
        core: The values that 99% of the images reach down to and up to. The first can exceed the
            second.
        accepts_8_bit: Whether black and white are the same in all channels, so that 8-bit images
            have an equivalent in this scale.
    """

    bounds: Interval
    typical: Interval
    core: Interval
    accepts_8_bit: bool


@dataclass(frozen=True)
class ValueSummary:
    """The raw values of the images that an encoder is about to receive.

    Attributes:
        bounds: The lowest and highest value, without outliers.
        values: A sample of the finite values, as a flat array.
        dtypes: The dtypes of the images.
        image_count: The number of images.
    """

    bounds: Interval
    values: np.ndarray
    dtypes: frozenset[np.dtype]
    image_count: int

    @property
    def is_float(self) -> bool:
        return any(dtype.kind == "f" for dtype in self.dtypes)


def _widen(interval: Interval, margin: float) -> Interval:
    """Move both ends outward by `margin` times the interval's length."""
    low, high = interval
    return low - margin * (high - low), high + margin * (high - low)


def _contains(outer: Interval, inner: Interval) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]


def infer_standard_range(summary: ValueSummary) -> Interval | None:
    """Return the standard range whose upper half contains the images' highest value."""
    minimum, maximum = summary.bounds
    for black, white in STANDARD_RANGES if summary.is_float else STANDARD_RANGES[1:]:
        if minimum >= black and white / 2 < maximum <= white:
            return black, white
    return None


def infer_8_bit_equivalent_range(summary: ValueSummary) -> Interval | None:
    """Return the evident standard range. A few dark images need not reach its upper half."""
    if standard_range := infer_standard_range(summary):
        return standard_range
    minimum, maximum = summary.bounds
    if minimum == maximum == 0:
        return 0, 255
    if minimum < 0 or summary.image_count >= _MIN_REPRESENTATIVE_COUNT:
        return None
    if summary.is_float and _MIN_SPAN_FRACTION < maximum <= 1:
        return 0, 1
    is_integral = np.array_equal(summary.values, summary.values.round())
    if is_integral and 1 < maximum <= 255 and np.dtype(np.uint16) not in summary.dtypes:
        return 0, 255
    return None


def _is_flattened(summary: ValueSummary, value_range: Interval) -> bool:
    """Return whether `value_range` would map the images to almost a single level."""
    minimum, maximum = summary.bounds
    low, high = value_range
    overlap = min(maximum, high) - max(minimum, low)
    min_overlap = max(
        _MIN_SPAN_FRACTION * (high - low), _MIN_OVERLAP_FRACTION * (maximum - minimum)
    )
    return maximum > minimum and overlap < min_overlap


def _is_clipped(summary: ValueSummary, bounds: Interval) -> bool:
    """Return whether many values are outside the training `bounds`, or some are far outside."""
    low, high = _widen(bounds, _CLIPPING_MARGIN)
    outside_count = int(np.count_nonzero((summary.values < low) | (summary.values > high)))
    has_new_negatives = bounds[0] >= 0 and summary.bounds[0] < -bounds[1] / 3
    return (
        outside_count > _MAX_CLIPPED_FRACTION * summary.values.size
        or has_new_negatives
        or not _contains(_widen(bounds, _MAX_EXCESS_MARGIN), summary.bounds)
    )


def _fills_narrower_normalized_range(summary: ValueSummary, typical: Interval) -> bool:
    """Return whether the images span a range such as [0, 1] that a training image exceeds."""
    return summary.image_count >= _MIN_NORMALIZED_COUNT and any(
        _contains(normalized_range, summary.bounds)
        and _contains(summary.bounds, _widen(normalized_range, -_FILL_MARGIN))
        and not _contains(_widen(normalized_range, _OVERSHOOT_MARGIN), typical)
        for normalized_range in _NORMALIZED_RANGES
    )


def matches_value_scale(
    summary: ValueSummary, value_range: Sequence[float], training: PixelStatistics | None
) -> bool:
    """Return whether images can be in the value scale of an encoder's training images.

    Args:
        summary: Values of the images.
        value_range: The encoder's values of black and white.
        training: Statistics of the training images, or None if the encoder does not store them.
    """
    low, high = value_range
    if training is None:
        # Another range may be a window that deliberately clipped the training images too.
        is_standard = (low, high) in STANDARD_RANGES
        return not (
            _is_flattened(summary, (low, high))
            or (is_standard and _is_clipped(summary, (low, high)))
            or _fills_narrower_normalized_range(summary, (low, high))
        )
    bounds = (min(low, training.bounds[0]), max(high, training.bounds[1]))
    if _is_clipped(summary, bounds) or _fills_narrower_normalized_range(summary, training.typical):
        return False
    if _contains(_widen(summary.bounds, _CORE_MARGIN), training.core):
        return True  # some training images have as narrow a range
    lacks_negatives = training.core[0] < -_OVERSHOOT_MARGIN and _contains((0, 1), summary.bounds)
    is_constant = summary.bounds[0] == summary.bounds[1]
    return is_constant or not (
        summary.image_count >= _MIN_REPRESENTATIVE_COUNT
        or lacks_negatives
        or _is_flattened(summary, (low, high))
    )


def infer_input_range(
    summary: ValueSummary, value_range: Sequence[float] | None, training: PixelStatistics | None
) -> Interval | None:
    """Return the values of black and white in the images, or None if they are not evident.

    Args:
        summary: Values of the images.
        value_range: The encoder's values of black and white, or None for an 8-bit encoder.
        training: Statistics of the training images, or None if the encoder does not store them.
    """
    if value_range is None:
        return infer_8_bit_equivalent_range(summary)
    low, high = value_range
    if matches_value_scale(summary, value_range, training):
        return low, high
    standard_range = infer_standard_range(summary)
    if (low, high) not in STANDARD_RANGES or standard_range == (low, high):
        return None
    if standard_range == (0, 255) and high > 255 and np.dtype(np.uint16) in summary.dtypes:
        return None  # may be dark 16-bit images
    return standard_range
