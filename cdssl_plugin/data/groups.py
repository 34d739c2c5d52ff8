"""Groups of images that must share a split: exact copies, near duplicates and named groups."""

from dataclasses import replace

import numpy as np
import torch
import xxhash
from torch import Tensor

from cdssl_plugin.data.dataset import NO_LABEL, ImageDataset
from cdssl_plugin.data.duplicates import find_components, find_near_duplicates, link_equal_values
from cdssl_plugin.utils.logging import logger

_NO_GROUP_NAME = -1
# The high bits of a group's ID decide its split. Choosing the ID by the other bits makes a group
# as likely to be held out as a single image.
_LOW_BITS_MASK = 2**40 - 1


def _hash_group_names(images: ImageDataset) -> np.ndarray:
    """Return the (n,) 63-bit hash of each image's named group, or -1 if it has none."""
    names = images.loader.source.groups
    if names is None:
        return np.full(len(images), _NO_GROUP_NAME)
    name_hashes = {
        name: xxhash.xxh3_64_intdigest(str(name).encode(errors="backslashreplace")) >> 1
        for name in set(names) - {None}
    }
    hashes = [name_hashes.get(names[row], _NO_GROUP_NAME) for row in images.rows.tolist()]
    return np.array(hashes, dtype=np.int64)


def _log_groups(duplicate_indices: np.ndarray, name_hashes: np.ndarray) -> None:
    sizes = np.bincount(duplicate_indices)
    if (sizes > 1).any():
        logger.info(
            f"Grouped {sizes[sizes > 1].sum():,} near-duplicate images into "
            f"{(sizes > 1).sum():,} group(s), each of which stays in one split"
        )
    named = name_hashes[name_hashes != _NO_GROUP_NAME]
    if len(named):
        logger.info(
            f"{len(named):,} images are in {len(np.unique(named)):,} named group(s), "
            "each of which stays in one split"
        )


def assign_groups(images: ImageDataset) -> ImageDataset:
    """Return `images` with one group ID for all that are linked by similarity or by name.

    The ID is the hash of one of the group's names, or else of one of its images.
    """
    duplicates = find_near_duplicates(images.fingerprints, images.labels)
    image_hashes = images.image_hashes.numpy()
    name_hashes = _hash_group_names(images)
    is_named = name_hashes != _NO_GROUP_NAME
    _log_groups(duplicates.indices, name_hashes)
    if oversized_count := int((duplicates.is_oversized & ~is_named).sum()):
        logger.warning(
            f"{oversized_count:,} images look alike, but were not grouped because they make up a "
            "whole class or much of the dataset. If they are frames of one recording, the "
            "accuracies are too high: add other recordings, or name groups with data.group_level, "
            "data.group_column or groups="
        )

    all_indices = np.arange(len(images))
    edges = [
        link_equal_values(image_hashes, all_indices),
        link_equal_values(duplicates.indices, all_indices),
        link_equal_values(name_hashes, all_indices[is_named]),
    ]
    components = find_components(len(images), np.concatenate(edges))
    candidate_ids = np.where(is_named, name_hashes, image_hashes)
    order = np.lexsort((candidate_ids & _LOW_BITS_MASK, ~is_named))
    _, first_indices = np.unique(components[order], return_index=True)
    group_ids = candidate_ids[order[first_indices]][components]
    return replace(images, group_ids=torch.from_numpy(group_ids))


def expand_to_groups(images: ImageDataset, mask: Tensor) -> Tensor:
    """Extend the (n,) `mask` to all images that share a group with a selected one."""
    return torch.isin(images.group_ids, images.group_ids[mask])


def find_shared_named_groups(images: ImageDataset, others: ImageDataset) -> Tensor:
    """Return the mask of `images` whose named group also occurs in `others`."""
    name_hashes = _hash_group_names(images)
    is_shared = np.isin(name_hashes, _hash_group_names(others)) & (name_hashes != _NO_GROUP_NAME)
    return torch.from_numpy(is_shared)


def find_copies(images: ImageDataset, fingerprints: Tensor, labels: Tensor | None = None) -> Tensor:
    """Return the mask of `images` that are near duplicates of other images.

    Args:
        images: The n images to check.
        fingerprints: The (m, 16, 16) fingerprints of the other images.
        labels: Their (m,) class indices, if known.
    """
    if not len(fingerprints):
        return torch.zeros(len(images), dtype=torch.bool)
    if labels is None:
        labels = torch.full((len(fingerprints),), NO_LABEL)
    duplicates = find_near_duplicates(
        torch.cat([images.fingerprints, fingerprints]),
        torch.cat([images.labels, labels]),
        query_count=len(images),
    )
    image_groups, other_groups = np.split(duplicates.indices, [len(images)])
    return torch.from_numpy(np.isin(image_groups, other_groups))
