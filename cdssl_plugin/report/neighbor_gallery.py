"""Nearest neighbors as captioned thumbnails, for several encoders side by side."""

import base64
import io
from collections.abc import Mapping
from pathlib import PurePath
from typing import NamedTuple

import torch
from torch import Tensor

from cdssl_plugin.data.dataset import ImageDataset
from cdssl_plugin.report.image_grids import convert_to_pillow

QUERY_COUNT = 6
_NEIGHBOR_COUNT = 6
_MAX_THUMBNAIL_SIZE = 256
_JPEG_QUALITY = 88


class Thumbnail(NamedTuple):
    """An image's directory and file name, and its pixels as a base64-encoded JPEG."""

    name: str
    jpeg: str


class GalleryEntry(NamedTuple):
    """A query, and for each encoder's name its nearest neighbors."""

    query: Thumbnail
    neighbors: dict[str, list[Thumbnail]]


def _load_thumbnails(images: ImageDataset) -> list[Thumbnail]:
    thumbnails = []
    for row, pixels in zip(images.rows.tolist(), images.iterate_eval_images(), strict=True):
        if pixels is None:
            continue
        image = convert_to_pillow(pixels)
        image.thumbnail((_MAX_THUMBNAIL_SIZE, _MAX_THUMBNAIL_SIZE))
        buffer = io.BytesIO()
        image.save(buffer, "JPEG", quality=_JPEG_QUALITY)
        name = "/".join(PurePath(images.loader.source.get_name(row)).parts[-2:])
        thumbnails.append(Thumbnail(name, base64.b64encode(buffer.getvalue()).decode()))
    return thumbnails


def build_gallery(
    queries: ImageDataset, bank: ImageDataset, neighbor_indices: Mapping[str, Tensor]
) -> list[GalleryEntry]:
    """Load the thumbnails of a gallery.

    Args:
        queries: The n images whose neighbors are shown.
        bank: The images among which they were searched.
        neighbor_indices: For each encoder's name, the (n, k) indices into `bank`, nearest first.
    """
    entries = []
    for index in range(len(queries)):
        neighbors = {
            name: _load_thumbnails(bank.select(indices[index, :_NEIGHBOR_COUNT]))
            for name, indices in neighbor_indices.items()
        }
        for query in _load_thumbnails(queries.select(torch.tensor([index]))):
            entries.append(GalleryEntry(query, neighbors))
    return entries
