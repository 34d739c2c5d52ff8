"""JPEG files for speed benchmarks, which need realistic file sizes but no real content."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

_CLASS_COUNT = 10
_JPEG_QUALITY = 90
_NOISE_SCALES = {64: 40, 16: 20, 4: 10}  # The cell size in pixels, and the standard deviation.


def _write_image(path: Path, seed: int, width: int, height: int) -> None:
    generator = np.random.default_rng(seed)
    pixels = np.full((height, width, 3), 128, np.float32)
    for cell_size, deviation in _NOISE_SCALES.items():
        shape = (2 + height // cell_size, 2 + width // cell_size, 3)
        noise = Image.fromarray(generator.integers(256, size=shape, dtype=np.uint8))
        enlarged = np.asarray(noise.resize((width, height), Image.Resampling.BICUBIC), np.float32)
        pixels += (enlarged - 128) * (deviation / 74)
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path, quality=_JPEG_QUALITY)


def write_noise_images(root: Path, image_count: int, width: int, height: int) -> Path:
    """Write `image_count` JPEG files of multi-scale noise into class directories of `root`."""
    for class_index in range(_CLASS_COUNT):
        (root / str(class_index)).mkdir(parents=True, exist_ok=True)

    def write(index: int) -> None:
        _write_image(root / str(index % _CLASS_COUNT) / f"{index}.jpg", index, width, height)

    with ThreadPoolExecutor() as executor:
        list(executor.map(write, range(image_count)))
    return root
