"""Decoding of files and Python objects to (height, width, channels) arrays."""

import io
import os
import struct
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np
from PIL import Image, ImageFile

from cdssl_plugin.data.layout import Layout, convert_array
from cdssl_plugin.errors import UserError

if TYPE_CHECKING:
    from tifffile import TiffFile, TiffPage

MAX_PIXELS = 150_000_000
MAX_ASPECT_RATIO = 1000
MAX_CHANNELS = 512

_PILLOW_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "PPM", "AVIF", "TIFF")
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_ORIENTATION_TAG = 0x0112
_GDAL_NO_DATA_TAG = 42113
_MAX_ICC_PROFILE_BYTES = 2**26
_MAX_UINT16 = 65535
# The tag is decimal text, and may hold only six digits of a float.
_NO_DATA_RELATIVE_TOLERANCE = 1e-5
# The exception types with which the decoders report a malformed file.
_DECODER_ERRORS = (
    OSError,
    ValueError,
    SyntaxError,
    RuntimeError,
    EOFError,
    LookupError,
    struct.error,
    Image.DecompressionBombError,
)


class ImageDecodeError(ValueError):
    """An item that cannot be decoded. The message gives its name and the reason."""


def _check_size(height: int, width: int, channel_count: int) -> None:
    if min(height, width, channel_count) < 1:
        raise ValueError("the image is empty")
    if (
        height * width * max(3, channel_count) > 3 * MAX_PIXELS
        or max(height, width) > MAX_ASPECT_RATIO * min(height, width)
        or channel_count > MAX_CHANNELS
    ):
        raise ValueError(
            f"{width} x {height} x {channel_count} exceeds the limit of {3 * MAX_PIXELS:,} values, "
            f"{MAX_CHANNELS} channels and an aspect ratio of {MAX_ASPECT_RATIO}"
        )


def _apply_exif_orientation(pixels: np.ndarray, orientation: int | None) -> np.ndarray:
    """Rotate and flip `pixels` upright. The orientations 5 to 8 transpose the image first."""
    if orientation is None or orientation not in range(2, 9):
        return pixels
    if orientation > 4:
        pixels = pixels.swapaxes(0, 1)
    flipped_axes = [(), (1,), (0, 1), (0,)][(orientation - 1) % 4]
    return np.flip(pixels, flipped_axes)


def composite_on_white(pixels: np.ndarray) -> np.ndarray:
    """Composite an 8-bit (height, width, 4) RGBA image on white, and return RGB."""
    image = Image.fromarray(pixels)
    background = Image.new("RGBA", image.size, "white")
    return np.asarray(Image.alpha_composite(background, image))[..., :3]


def _composite_16_bit_on_white(pixels: np.ndarray) -> np.ndarray:
    """Composite a uint16 image whose last channel is alpha on white."""
    alpha = pixels[..., -1:] / np.float32(_MAX_UINT16)
    return (pixels[..., :-1] * alpha + _MAX_UINT16 * (1 - alpha)).round().astype(np.uint16)


def _is_16_bit_alpha(channel: np.ndarray) -> bool:
    """Return whether most of `channel` is opaque or clear. Writers also flag infrared as alpha."""
    opaque_fraction = (channel == _MAX_UINT16).mean()
    return bool(opaque_fraction and opaque_fraction + (channel == 0).mean() > 0.5)


def _replace_no_data(pixels: np.ndarray, tag_value: str) -> np.ndarray:
    """Replace GDAL's no-data value with NaN. An image without such pixels keeps its dtype."""
    try:
        no_data_value = np.float64(tag_value.strip("\0 ").replace(",", "."))
    except ValueError:
        return pixels
    if pixels.dtype.kind == "f" and abs(no_data_value) > _MAX_UINT16:
        is_no_data = np.isclose(pixels, no_data_value, rtol=_NO_DATA_RELATIVE_TOLERANCE, atol=0)
    else:
        is_no_data = pixels == float(no_data_value)  # A Python float takes the pixels' precision.
    if not is_no_data.any():
        return pixels
    pixels = pixels.astype(np.promote_types(pixels.dtype, np.float32))
    pixels[is_no_data] = np.nan
    return pixels


def _convert_pillow_image(image: Image.Image) -> np.ndarray:
    if image.mode.startswith(("I", "F")):  # Integer or float grayscale keeps its bit depth.
        return np.asarray(image)
    if image.has_transparency_data:
        return composite_on_white(np.asarray(image.convert("RGBA")))
    return np.asarray(image if image.mode in ("RGB", "L") else image.convert("RGB"))


def _read_16_bit_png(file: BinaryIO) -> np.ndarray:
    from imagecodecs import png_decode

    file.seek(0)
    pixels = png_decode(file.read())
    has_alpha = pixels.ndim == 3 and pixels.shape[2] in (2, 4)
    return _composite_16_bit_on_white(pixels) if has_alpha else pixels


def _read_16_bit_ppm(file: BinaryIO, image: ImageFile.ImageFile, max_value: int) -> np.ndarray:
    """Read the samples of a color PPM file, and scale `max_value` to 65535 as Pillow's PGM does."""
    tile = image.tile[0]
    file.seek(tile.offset)
    value_count = image.height * image.width * 3
    if tile.codec_name == "ppm_plain":
        values = np.array(file.read().split()[:value_count], dtype=np.float64)
    else:
        values = np.frombuffer(file.read(2 * value_count), dtype=">u2")
    if len(values) < value_count:
        raise ValueError("the file is truncated")
    scaled_values = (values * (_MAX_UINT16 / max_value)).round().clip(0, _MAX_UINT16)
    return scaled_values.astype(np.uint16).reshape(image.height, image.width, 3)


def _read_with_pillow(file: BinaryIO) -> np.ndarray:
    with Image.open(file, formats=_PILLOW_FORMATS) as image:
        _check_size(image.height, image.width, 3)
        # Pillow reduces 16-bit color to 8 bits, and ignores the transparency of 16-bit grayscale.
        if image.format == "PPM" and image.mode == "RGB":
            tile = image.tile[0]
            if isinstance(tile.args, tuple) and tile.codec_name != "raw" and tile.args[1] > 255:
                return _read_16_bit_ppm(file, image, max_value=tile.args[1])
        is_16_bit_png = image.format == "PNG" and ";16" in str(image.tile[0].args)
        if is_16_bit_png and (not image.mode.startswith("I") or image.has_transparency_data):
            orientation = image.getexif().get(_ORIENTATION_TAG)
            return _apply_exif_orientation(_read_16_bit_png(file), orientation)
        pixels = _convert_pillow_image(image)
        if image.format == "JPEG" and "exif" not in image.info and "xmp" not in image.info:
            return pixels
        return _apply_exif_orientation(pixels, image.getexif().get(_ORIENTATION_TAG))


def _find_spatial_axes(axes: str, shape: tuple[int, ...]) -> tuple[int, int]:
    """Return the indices of the height and width axes of a tifffile series."""
    # tifffile writes an (h, w, bands) array without metadata as h pages.
    if axes == "QYX" and shape[1] != shape[2] and (shape[0] == shape[1] or shape[2] < shape[0]):
        return 0, 1
    return axes.index("Y"), axes.index("X")


def _raise_if_truncated(tiff: "TiffFile") -> None:
    """Detect missing data, for which tifffile would fill in pixels and omit pages."""
    segment_ends = [
        offset + byte_count
        for page in tiff.pages
        for offset, byte_count in zip(page.dataoffsets, page.databytecounts, strict=False)
    ]
    tiff.filehandle.seek(tiff.pages.next_page_offset or 0)
    has_missing_page = any(tiff.filehandle.read(tiff.tiff.offsetsize))
    if has_missing_page or max(segment_ends, default=0) > tiff.filehandle.size:
        raise ValueError("the file is truncated")


def _is_mask_page(page: "TiffPage", image_page: "TiffPage") -> bool:
    return page.is_mask or (page.bitspersample == 1 and image_page.bitspersample != 1)


def _read_tiff_bands(tiff: "TiffFile") -> np.ndarray:
    """Stack every sample, plane and full-size page as a channel. Mask pages are not channels."""
    page = tiff.series[0].keyframe
    full_size_series = [
        series
        for series in tiff.series
        if (series.sizes.get("Y"), series.sizes.get("X")) == (page.imagelength, page.imagewidth)
        and (series is tiff.series[0] or not _is_mask_page(series.keyframe, page))
    ]
    first_series = full_size_series[0]
    spatial_axes = _find_spatial_axes(first_series.axes, first_series.shape)
    height, width = (first_series.shape[axis] for axis in spatial_axes)
    value_count = sum(series.size for series in full_size_series)
    _check_size(height, width, value_count // (height * width))
    bands = []
    for series in full_size_series:
        spatial_axes = _find_spatial_axes(series.axes, series.shape)
        pixels = np.moveaxis(series.asarray(), spatial_axes, (0, 1))
        bands.append(pixels.reshape(height, width, -1))
    return np.concatenate(bands, axis=2)


def _read_tiff(file: BinaryIO) -> np.ndarray:
    from tifffile import PHOTOMETRIC, TiffFile

    with TiffFile(file) as tiff:
        _raise_if_truncated(tiff)
        page = tiff.series[0].keyframe
        band_photometrics = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.RGB)
        is_gray_with_alpha = (
            page.dtype == np.uint8 and page.samplesperpixel == 2 and any(page.extrasamples)
        )
        if page.photometric not in band_photometrics or is_gray_with_alpha:
            return _read_with_pillow(file)  # Pillow converts palette, CMYK and YCbCr to RGB.
        pixels = _read_tiff_bands(tiff)
        no_data_tag = page.tags.valueof(_GDAL_NO_DATA_TAG)
        if no_data_tag is not None and pixels.itemsize > 1:  # 8-bit images have a fixed range.
            pixels = _replace_no_data(pixels, str(no_data_tag))
        if page.photometric == PHOTOMETRIC.MINISWHITE:
            is_float = page.dtype is not None and page.dtype.kind == "f"
            maximum = 1 if is_float else 2**page.bitspersample - 1
            pixels = ~pixels if pixels.dtype.kind in "bi" else maximum - pixels
        if pixels.dtype == np.uint8 and page.bitspersample in range(2, 8):
            pixels = (pixels * (255 / (2**page.bitspersample - 1))).round().astype(np.uint8)
        has_alpha_sample = any(page.extrasamples) and pixels.shape[2] in (2, 4)
        if pixels.dtype == np.uint16 and has_alpha_sample and _is_16_bit_alpha(pixels[..., -1]):
            pixels = _composite_16_bit_on_white(pixels)
        return _apply_exif_orientation(pixels, page.tags.valueof(_ORIENTATION_TAG))


def _read_heif(file: BinaryIO) -> np.ndarray:
    from pillow_heif import open_heif

    heif_file = open_heif(file)
    width, height = heif_file.size
    _check_size(height, width, 3)
    return _convert_pillow_image(heif_file.to_pillow())


def _read_file(file: BinaryIO) -> np.ndarray:
    """Decode `file` by its signature, whatever its extension."""
    signature = file.read(12)
    file.seek(0)
    if signature.startswith(_TIFF_SIGNATURES):
        return _read_tiff(file)
    if signature[4:8] == b"ftyp" and not signature[8:].startswith(b"avi"):
        return _read_heif(file)
    if signature.startswith(b"\x89PNG"):
        from PIL import PngImagePlugin

        PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, _MAX_ICC_PROFILE_BYTES)
    return _read_with_pillow(file)


def _read_pixels(item: Any, layout: Layout | None, channel_count: int | None) -> np.ndarray:
    if isinstance(item, str | os.PathLike):
        if os.fspath(item).endswith(".npy"):
            return convert_array(np.load(item), layout, channel_count)
        with open(item, "rb") as file:
            return _read_file(file)
    if isinstance(item, bytes):
        return _read_file(io.BytesIO(item))
    if isinstance(item, Image.Image):
        pixels = _convert_pillow_image(item)
        return _apply_exif_orientation(pixels, item.getexif().get(_ORIENTATION_TAG))
    if isinstance(item, list) or hasattr(item, "__array__"):
        return convert_array(item, layout, channel_count)
    raise ValueError(f"a {type(item).__name__} is not an image")


def decode_image(
    item: Any, name: str, *, layout: Layout | None = None, channel_count: int | None = None
) -> np.ndarray:
    """Decode one image. Every image from every source passes through this function.

    Args:
        item: A path, a file's bytes, a Pillow image, or a tensor, array or nested list of shape
            (h, w), (h, w, c) or (c, h, w).
        name: The name of the image in error messages.
        layout: The layout of a tensor or array. By default it is inferred from the shape.
        channel_count: The channels that the encoder takes, which help to infer the layout.

    Returns:
        The upright image of shape (h, w, c), at its own bit depth and in native byte order.
        Booleans become 0 and 255, and masked or no-data pixels become NaN.

    Raises:
        ImageDecodeError: If `item` is not an image, or is corrupt.
        UserError: If the layout is ambiguous. Skipping the image would be no fix.
    """
    try:
        pixels = np.atleast_3d(_read_pixels(item, layout, channel_count))
        _check_size(*pixels.shape)
    except UserError:
        raise
    except Image.UnidentifiedImageError:
        raise ImageDecodeError(f"{name}: not an image") from None
    except _DECODER_ERRORS as error:
        raise ImageDecodeError(f"{name}: {getattr(error, 'strerror', None) or error}") from None
    if pixels.dtype == bool:
        return pixels * np.uint8(255)
    return pixels if pixels.dtype.isnative else pixels.astype(pixels.dtype.newbyteorder("="))
