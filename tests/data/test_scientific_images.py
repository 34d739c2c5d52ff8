"""Images with more than 8 bits, or with other channels than RGB."""

import runpy
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
from tifffile import TiffWriter, imwrite

from cdssl_plugin import load
from cdssl_plugin.data.decoding import ImageDecodeError, decode_image
from tests.helpers import (
    TINY_CLI_ARGS,
    create_image,
    resolve_test_run,
    run_cli,
    run_cli_expecting_error,
    run_embed,
    run_pretrain,
)

RGB = np.stack([create_image(index, index) for index in range(24)])
RGB[:, 0, 0] = 0
RGB[:, 0, 1] = 255
RGB[12:] //= 4  # A value range for each image would brighten these dark images.


def write_directory(arrays, name="in", write=imwrite, extension="tif"):
    Path(name).mkdir()
    for index, array in enumerate(arrays):
        write(f"{name}/{index:02}.{extension}", array)
    return name


def read_eval_images(directory, *arguments):
    dataset = resolve_test_run(directory, *arguments).splits.train
    return np.stack(list(dataset.iterate_eval_images()))[dataset.rows.argsort()]


@pytest.mark.parametrize("channels", [np.s_[..., :], np.s_[..., 0]], ids=["rgb", "gray"])
@pytest.mark.parametrize(
    "convert",
    [
        lambda images: images.astype("u2") * 4,
        lambda images: images.astype("u2") * 16,
        lambda images: images.astype("u2") * 257,
        lambda images: images.astype("i2") * 8 - 1024,
        lambda images: images.astype("f4") / 255,
        lambda images: images.astype("f8") * 1e-9 + 3e-7,
        lambda images: images.astype("f4") * 40 - 77,
    ],
)
def test_any_bit_depth_gives_the_pixels_of_the_8_bit_copy(convert, channels):
    actual = read_eval_images(write_directory(convert(RGB[channels])))
    np.testing.assert_allclose(actual.squeeze(), RGB[channels], atol=0.2)


def test_12_bit_color_png_keeps_its_depth():
    write = lambda path, array: Path(path).write_bytes(imagecodecs.png_encode(array))  # noqa: E731
    actual = read_eval_images(write_directory(RGB.astype("u2") * 16, write=write, extension="png"))
    np.testing.assert_allclose(actual, RGB, atol=0.2)


def test_value_range_is_logged_stored_configurable_and_exported(capsys):
    uint16_images = RGB.astype("u2") * 16
    run = run_pretrain(write_directory(uint16_images), "probe.enabled=false")
    assert "values from 0 to 4080" in capsys.readouterr().out
    np.testing.assert_allclose(
        read_eval_images("in", "data.value_range=[0,2040]"), (2.0 * RGB).clip(0, 255)
    )
    expected = run_embed(run / "last.ckpt", "in")[0]
    np.testing.assert_allclose(load(run).embed(uint16_images[12:]), expected[12:], atol=1e-5)
    np.testing.assert_allclose(load(run).embed(RGB), expected, atol=1e-5)
    run_cli("export", f"checkpoint={run / 'last.ckpt'}", "output=out")
    np.testing.assert_allclose(load("out").embed(uint16_images), expected, atol=1e-5)
    with pytest.raises(ValueError, match="value_range="):
        load(run).embed(RGB / 255)


def test_8_bit_encoder_requires_value_range_for_12_bit_images(trained):
    checkpoint = trained / "last.ckpt"
    directory = write_directory(RGB.astype("u2") * 16)
    assert "value_range=[LOW,HIGH]" in run_cli_expecting_error(
        "embed", f"checkpoint={checkpoint}", "images=in", "output=e.npz"
    )
    expected = load(trained).embed(RGB)
    np.testing.assert_allclose(
        run_embed(checkpoint, directory, "value_range=[0,4080]")[0], expected, atol=1e-5
    )
    np.testing.assert_allclose(load(trained).embed(RGB / 255), expected, atol=1e-5)


@pytest.mark.parametrize("fraction", [0.3, 0.6, 0.9])
@pytest.mark.parametrize(
    ("page_count", "options"),
    [
        (1, {"compression": "lzw", "rowsperstrip": 4}),
        (1, {"tile": (16, 16)}),
        (6, {"compression": "zlib"}),
        (6, {"imagej": True}),
        (6, {"ome": True, "bigtiff": True}),
    ],
)
def test_truncated_tiff_is_rejected(page_count, options, fraction):
    pixels = np.random.default_rng(0).integers(1, 4000, (page_count, 48, 48), "u2")
    imwrite(file := Path("a.tif"), pixels, **options)
    assert np.array_equal(decode_image(file, "a"), pixels.transpose(1, 2, 0))
    file.write_bytes(file.read_bytes()[: int(fraction * file.stat().st_size)])
    with pytest.raises(ImageDecodeError, match="a: the file is truncated"):
        decode_image(file, "a")


def test_hot_pixel_does_not_widen_the_value_range():
    uint16_images = RGB.astype("u2") * 16
    uint16_images[:, 5, 5, 0] = 65535
    assert (
        resolve_test_run(write_directory(uint16_images)).initial_encoder.preprocessing.value_range[
            1
        ]
        <= 4080
    )


def test_untagged_fill_value_is_rejected():
    filled = RGB[..., 0] / np.float32(255)
    filled[:, :2] = -9999
    assert "data.value_range" in run_cli_expecting_error(
        "pretrain", *TINY_CLI_ARGS, f"data.train_path={write_directory(filled)}"
    )


def write_as_pages(path, array):
    with TiffWriter(path) as tiff:
        for band in np.moveaxis(array, 2, 0):
            tiff.write(band)


LAYOUTS = {
    "default": imwrite,
    "samples": lambda path, array: imwrite(
        path, array, photometric="minisblack", planarconfig="contig"
    ),
    "planes": lambda path, array: imwrite(
        path, np.moveaxis(array, 2, 0), photometric="minisblack", planarconfig="separate"
    ),
    "stack": lambda path, array: imwrite(path, np.moveaxis(array, 2, 0)),
    "pages": write_as_pages,
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("band_count", [2, 4, 6, 13])
def test_every_band_is_a_channel(layout, band_count):
    arrays = np.random.default_rng(0).integers(0, 256, (4, 20, 20, band_count), dtype="u1")
    np.testing.assert_array_equal(
        read_eval_images(write_directory(arrays, write=LAYOUTS[layout])), arrays
    )


def test_13_bands_work_in_pretrain_embed_and_export(capsys):
    arrays = np.random.default_rng(0).random((20, 30, 24, 13), "f4") * np.geomspace(
        10, 1e4, 13, dtype="f4"
    )
    run = run_pretrain(write_directory(arrays, write=LAYOUTS["samples"]), "data.image_size=16")
    assert "13 channel(s)" in capsys.readouterr().out
    encoder = load(run)
    weakest = encoder.normalize(255 * encoder.transform(arrays[0]))[0]
    assert weakest.std() > 0.3
    run_cli("export", f"checkpoint={run / 'last.ckpt'}", "output=out")
    exported = runpy.run_path("out/load.py")
    actual = exported["model"](exported["transform"](arrays[0])[None]).detach()
    np.testing.assert_allclose(actual, run_embed(run / "last.ckpt", "in")[0][:1], atol=2e-3)
    LAYOUTS["samples"]("in/odd.tif", arrays[0, ..., :6])
    assert "odd.tif: it has 6 channel(s)" in run_cli_expecting_error(
        "pretrain", *TINY_CLI_ARGS, "data.train_path=in"
    )


def test_channel_count_is_limited_to_512():
    assert decode_image(np.zeros((8, 8, 512)), "a").shape[2] == 512
    with pytest.raises(ValueError, match="512 channels"):
        decode_image(np.zeros((8, 8, 513)), "a")


def test_miniswhite_tiff_is_inverted_at_8_and_16_bits():
    write = lambda path, array: imwrite(path, array, photometric="miniswhite")  # noqa: E731
    gray = RGB[..., 0]
    directories = (
        write_directory(images, name, write)
        for images, name in ((gray, "8"), (gray.astype("u2") * 257, "16"))
    )
    for actual in map(read_eval_images, directories):
        np.testing.assert_allclose(actual[..., 0], 255 - gray, atol=0.2)
