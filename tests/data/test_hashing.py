"""Test that an image's hash depends on its content, and not on its dtype or scale."""

import numpy as np
import pytest
import xxhash

from cdssl_plugin.data.hashing import hash_image

PIXELS = np.random.default_rng(0).integers(256, size=(12, 10, 3), dtype=np.uint8)
CONVERSIONS = {
    "to_tensor": lambda pixels: pixels.astype(np.float32) / 255,
    "reciprocal": lambda pixels: pixels.astype(np.float32) * np.float32(1 / 255),
    "float64": lambda pixels: pixels / 255,
    "float64_via_float32": lambda pixels: (pixels.astype(np.float32) / 255).astype(np.float64),
    "float16": lambda pixels: (pixels / 255).astype(np.float16),
    "float_0_to_255": lambda pixels: pixels.astype(np.float32),
    "int64": lambda pixels: pixels.astype(np.int64),
    "uint16_full_range": lambda pixels: pixels.astype(np.uint16) * 257,
    "uint16_shifted": lambda pixels: pixels.astype(np.uint16) << 8,
    "fortran_order": np.asfortranarray,
}


def test_hash_of_8_bit_image_is_that_of_format_2():
    assert hash_image(PIXELS) == xxhash.xxh3_64_intdigest(PIXELS.tobytes(), 12 << 32 | 10) >> 1


@pytest.mark.parametrize("conversion", CONVERSIONS)
@pytest.mark.parametrize(
    "pixels", [PIXELS, PIXELS // 32, PIXELS | 192], ids=["all", "dark", "bright"]
)
def test_converted_8_bit_image_keeps_its_hash(conversion, pixels):
    assert hash_image(CONVERSIONS[conversion](pixels)) == hash_image(pixels)


def test_copy_from_minus_1_to_1_keeps_its_hash():
    assert hash_image((PIXELS.astype(np.float32) / 255 - 0.5) / 0.5) == hash_image(PIXELS)


def test_converted_16_bit_image_keeps_its_hash():
    pixels = np.random.default_rng(0).integers(4096, size=(12, 10, 5), dtype=np.uint16)
    copies = [pixels.astype(dtype) for dtype in ("i4", "f4", ">u2")]
    copies.append(pixels.astype(np.float32) / 65535)
    assert {hash_image(copy) for copy in copies} == {hash_image(pixels)}


def test_float_image_with_nan_has_one_hash_in_both_precisions():
    pixels = np.random.default_rng(0).normal(size=(12, 10, 1))
    pixels[0] = np.nan
    assert hash_image(pixels) == hash_image(pixels.astype(np.float32))


@pytest.mark.parametrize(("offset", "scale"), [(0, 1), (0, 1e-6), (0.5, 1e-3), (1e9, 1), (-5, 1)])
def test_distinct_float_images_have_distinct_hashes(offset, scale):
    images = offset + scale * np.random.default_rng(0).random((20, 8, 8, 1))
    assert len({hash_image(pixels) for pixels in images}) == len(images)
