"""Hashes that identify an image by its pixels."""

import numpy as np
import xxhash

# For each integer type, the (offset, factor) pairs that undo its usual conversions:
# original = (value + offset) * factor.
_INVERSE_CONVERSIONS: dict[type[np.unsignedinteger], tuple[tuple[float, float], ...]] = {
    np.uint8: ((0, 255), (0, 1), (0, 1 / 257), (0, 1 / 256), (0, 256), (1, 127.5)),
    np.uint16: ((0, 1), (0, 65535)),
}
_MIN_RELATIVE_TOLERANCE = 1e-6  # float64 values may have passed through float32.
_MIN_RELATIVE_SPAN = 1e-4
_SAMPLE_SIZE = 32


def hash_raw_pixels(pixels: np.ndarray) -> int:
    """Return the 63-bit hash of the height, width and bytes of HWC `pixels`."""
    seed = pixels.shape[0] << 32 | pixels.shape[1]
    return xxhash.xxh3_64_intdigest(np.ascontiguousarray(pixels).data, seed) >> 1


def _find_original_integers(
    pixels: np.ndarray, minimum: float, maximum: float
) -> np.ndarray | None:
    """Return the 8-bit or 16-bit image that `pixels` is a lossless conversion of, if any."""
    epsilon = float(np.finfo(pixels.dtype).eps) if pixels.dtype.kind == "f" else 0
    sample = pixels.flat[:: 1 + pixels.size // _SAMPLE_SIZE]
    for dtype, conversions in _INVERSE_CONVERSIONS.items():
        for offset, factor in conversions:
            scaled_maximum = (maximum + offset) * factor
            if minimum + offset < 0 or scaled_maximum >= np.iinfo(dtype).max + 0.5:
                continue
            tolerance = max(epsilon, _MIN_RELATIVE_TOLERANCE) * max(scaled_maximum, offset * factor)
            for values in (sample, pixels):  # The sample rejects most conversions quickly.
                scaled = (values.astype(np.float64) + offset) * factor
                rounded = np.rint(scaled)
                if np.abs(scaled - rounded).max() > tolerance:
                    break
            else:
                return rounded.astype(dtype)
    return None


def _convert_to_canonical_dtype(pixels: np.ndarray) -> np.ndarray:
    """Return `pixels` in the first of uint8, uint16 and float32 that preserves the image."""
    if pixels.dtype == np.uint8:
        return pixels
    minimum = float(pixels.min())
    maximum = float(pixels.max())
    if np.isfinite(maximum - minimum):
        if (integers := _find_original_integers(pixels, minimum, maximum)) is not None:
            return integers
        if maximum - minimum < _MIN_RELATIVE_SPAN * abs(maximum):
            return pixels  # float32 would round distinct images to one.
    return pixels.astype(np.float32, copy=False)


def hash_image(pixels: np.ndarray) -> int:
    """Return a 63-bit hash of HWC `pixels` that is independent of their dtype and value scale.

    The hash of an 8-bit image is its `hash_raw_pixels`. It orders and splits seeded runs, and
    checkpoints store it, so it must never change.
    """
    return hash_raw_pixels(_convert_to_canonical_dtype(pixels))
