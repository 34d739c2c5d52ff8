"""Decoding of files whose pixels need more than a plain read."""

from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from cdssl_plugin.data.decoding import ImageDecodeError, decode_image
from tests.helpers import create_image, resolve_test_run

RGB = np.asarray(create_image(size=(24, 16)))
ALPHA = np.full((16, 24), 255, np.uint8)
ALPHA[:4] = 0
ALPHA[4] = 100


def decode(path):
    return decode_image(path, path)


def write_geotiff(path, pixels, no_data_text):
    tifffile.imwrite(path, pixels, extratags=[(42113, "s", 0, no_data_text, True)])


@pytest.mark.parametrize(
    ("dtype", "no_data_value", "no_data_text"),
    [
        ("int16", -32768, "-32768"),
        ("uint16", 65535, "65535"),
        ("int32", -9999, "-9999.0"),
        ("float32", -9999.9, "-9999.9"),
        ("float32", np.finfo("float32").min, "-3.40282e+38"),
        ("float32", np.nan, "nan"),
    ],
)
def test_no_data_pixels_become_nan(dtype, no_data_value, no_data_text):
    pixels = RGB.astype(dtype) * 8
    write_geotiff("clean.tif", pixels, no_data_text)
    np.testing.assert_array_equal(decode("clean.tif"), pixels, strict=True)
    expected = pixels.astype(float)
    expected[:3] = np.nan
    pixels[:3] = no_data_value
    write_geotiff("striped.tif", pixels, no_data_text)
    np.testing.assert_array_equal(decode("striped.tif"), expected)


def test_no_data_tag_leaves_8_bit_pixels_unchanged():
    write_geotiff("a.tif", RGB, str(RGB[0, 0, 0]))
    np.testing.assert_array_equal(decode("a.tif"), RGB, strict=True)


@pytest.mark.parametrize(("dtype", "no_data_value"), [("i2", -32768), ("u2", 65535), ("i2", -9999)])
def test_no_data_stays_out_of_the_value_range(dtype, no_data_value):
    tiles = np.stack([create_image(index, index) for index in range(40)]).astype(dtype) * 8
    largest_value = tiles.max()
    tiles[::20, :4] = no_data_value
    Path("in").mkdir()
    for index, tile in enumerate(tiles):
        write_geotiff(f"in/{index}.tif", tile, str(no_data_value))
    preprocessing = resolve_test_run("in").splits.train.loader.preprocessing
    low, high = preprocessing.value_range
    assert 0 <= low < high <= largest_value
    assert all(0.1 < value < 0.9 for value in (*preprocessing.mean, *preprocessing.std))


@pytest.mark.parametrize("photometric", ["minisblack", "miniswhite"])
@pytest.mark.parametrize("bit_count", [2, 4])
def test_low_bit_depth_tiff_matches_pillow(bit_count, photometric):
    levels = RGB[..., 0] >> (8 - bit_count)
    tifffile.imwrite("a.tif", levels, bitspersample=bit_count, photometric=photometric)
    np.testing.assert_array_equal(decode("a.tif")[..., 0], Image.open("a.tif"))


@pytest.mark.parametrize("extension", ["png", "tif"])
@pytest.mark.parametrize("color", [RGB, RGB[..., :1]], ids=["rgb", "gray"])
def test_16_bit_alpha_is_composited_like_8_bit_alpha(color, extension):
    pixels = np.dstack([color, ALPHA])
    Image.fromarray(pixels).save("8.png")
    pixels = pixels.astype(np.uint16) * 257
    Path("16.png").write_bytes(imagecodecs.png_encode(pixels))
    photometric = "rgb" if color is RGB else "minisblack"
    tifffile.imwrite("16.tif", pixels, photometric=photometric, extrasamples=["unassalpha"])
    expected = decode("8.png")[..., : color.shape[2]]
    np.testing.assert_allclose(decode(f"16.{extension}") / 257, expected, atol=0.51)


def test_16_bit_infrared_band_is_not_taken_for_alpha():
    pixels = np.dstack([RGB, RGB[..., 0]]).astype(np.uint16) * 16
    tifffile.imwrite("a.tif", pixels, photometric="rgb", extrasamples=["unassalpha"])
    np.testing.assert_array_equal(decode("a.tif"), pixels)


@pytest.mark.parametrize("options", [{"photometric": "mask", "subfiletype": 4}, {}])
def test_tiff_mask_page_is_not_a_channel(options):
    with tifffile.TiffWriter("a.tif") as tiff:
        tiff.write(RGB, metadata=None)
        tiff.write(ALPHA > 0, metadata=None, **options)
    np.testing.assert_array_equal(decode("a.tif"), RGB, strict=True)


@pytest.mark.parametrize("max_value", [65535, 1020])
def test_16_bit_color_ppm_keeps_its_depth(max_value):
    values = RGB.astype(int) * (max_value // 255) + 1
    expected = (values / max_value * 65535).round()
    binary = f"P6\n# comment\n24 16\n{max_value}\n".encode() + values.astype(">u2").tobytes()
    Path("binary.ppm").write_bytes(binary)
    Path("plain.ppm").write_text(f"P3 24 16 {max_value} " + " ".join(map(str, values.flat)))
    np.testing.assert_allclose(decode("binary.ppm"), expected, atol=1)
    np.testing.assert_allclose(decode("plain.ppm"), expected, atol=1)
    Path("truncated.ppm").write_bytes(binary[:-10])
    with pytest.raises(ImageDecodeError, match="truncated"):
        decode("truncated.ppm")


def test_file_bytes_are_decoded():
    np.testing.assert_array_equal(decode_image(bytes(imagecodecs.png_encode(RGB)), "a"), RGB)
