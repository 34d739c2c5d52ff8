"""Grids of images as PNG files."""

import io
import math
from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image

from cdssl_plugin.augmentations.multi_view import MultiViewAugmentation
from cdssl_plugin.data.dataset import ImageDataset

_ROW_COUNT = 6
_VIEW_COUNT = 8
_CELL_SIZE = 96
_CELL_PITCH = 100
_FIRST_COLUMN_GAP = 16


def convert_to_pillow(pixels: np.ndarray) -> Image.Image:
    """Convert HWC `pixels` in [0, 255]. Any number of channels but three is shown as their mean."""
    if pixels.shape[2] != 3:
        pixels = pixels.mean(axis=2, dtype=np.float32)
    return Image.fromarray(pixels.astype(np.uint8))


def render_image_grid(rows: Sequence[Sequence[np.ndarray]]) -> bytes:
    """Return a PNG of `rows` of HWC images in [0, 255], with a gap after the first column."""
    size = (_CELL_PITCH * len(rows[0]) + _FIRST_COLUMN_GAP, _CELL_PITCH * len(rows))
    grid = Image.new("RGB", size, "white")
    for row_index, row in enumerate(rows):
        for column_index, pixels in enumerate(row):
            cell = convert_to_pillow(pixels).resize((_CELL_SIZE, _CELL_SIZE))
            left = column_index * _CELL_PITCH + (_FIRST_COLUMN_GAP if column_index else 0)
            grid.paste(cell, (left, row_index * _CELL_PITCH))
    buffer = io.BytesIO()
    grid.save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


def render_view_grid(images: ImageDataset, augmentation: MultiViewAugmentation) -> bytes:
    """Return a PNG of up to 6 of `images`, each followed by 8 augmented views of it."""
    sample = images.sample(_ROW_COUNT)
    originals, labels = sample.load_training_batch(torch.arange(len(sample)))
    generator = torch.Generator().manual_seed(0)
    columns: list[np.ndarray] = []
    for _ in range(math.ceil(_VIEW_COUNT / len(augmentation.views))):
        batch = augmentation.create_batch(originals, labels, generator)
        columns += [views.permute(0, 2, 3, 1).numpy() for views in augmentation.apply_params(batch)]
    return render_image_grid(list(zip(originals, *columns[:_VIEW_COUNT], strict=True)))
