"""Generated stand-ins for photos and handwritten digits, and altered copies of them."""

import io

import numpy as np
from PIL import Image, ImageDraw, ImageEnhance


def create_photo(seed, width=32, height=32):
    """Create an RGB image with the 1/f amplitude spectrum of natural photos."""
    generator = np.random.default_rng(seed)
    noise = generator.normal(size=(height, width, 1)) + generator.normal(size=(height, width, 3))
    frequencies = np.hypot(np.fft.fftfreq(height)[:, None], np.fft.rfftfreq(width))
    frequencies[0, 0] = np.inf
    spectrum = np.fft.rfft2(noise, axes=(0, 1)) / frequencies[..., None]
    pixels = np.fft.irfft2(spectrum, s=(height, width), axes=(0, 1))
    return Image.fromarray((120 + 45 * pixels / pixels.std()).clip(0, 255).astype(np.uint8))


def create_digit(seed):
    """Draw a 7 with random corners and stroke width on a black background, like one of MNIST's."""
    generator = np.random.default_rng(seed)
    corners = np.array([[30, 28], [56, 28], [82, 28], [64, 58], [50, 88]])
    corners = corners + generator.normal(scale=4, size=corners.shape)
    image = Image.new("L", (112, 112))
    width = int(generator.integers(7, 14))
    ImageDraw.Draw(image).line(corners.ravel().tolist(), fill=255, width=width, joint="curve")
    return image.reduce(4)


def create_frames(seed, count=5, size=32, step=1):
    """Create the frames of a camera that pans diagonally by `step` pixels from one to the next."""
    scene = create_photo(seed, size + count * step, size + count * step)
    offsets = range(0, count * step, step)
    return [scene.crop((offset, offset, offset + size, offset + size)) for offset in offsets]


def recompress(image, quality=50):
    file = io.BytesIO()
    image.save(file, "JPEG", quality=quality)
    return Image.open(file).convert(image.mode)


def create_copies(image):
    """Return `image` and its recompressed, resized and brightened copies."""
    return [
        image,
        recompress(image),
        image.resize((image.width * 3 // 4, image.height * 3 // 4)),
        recompress(image.resize((2 * image.width, 2 * image.height))),
        ImageEnhance.Brightness(image).enhance(1.15),
    ]
