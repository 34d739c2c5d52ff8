"""Inspection of a user's Dataset: its items, files, class names and transforms."""

import bisect
import os
import random
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset

from cdssl_plugin.data.labels import Label, parse_label
from cdssl_plugin.data.tables import FILE_NAMES, LABEL_NAMES, normalize_name
from cdssl_plugin.errors import UserError

_PIXEL_KEYS = ("image", "images", "img", "pixelvalues", "pixels", "x", "data", "input", "inputs")
_TRANSFORM_ATTRIBUTES = ("dataset", "datasets", "transform", "transforms")
_RANDOM_TRANSFORM_PATTERN = re.compile("Rand|Jitter|Aug|Blur|Noise|Elastic|Dropout")
_MAX_TRANSFORM_DEPTH = 8
_CHECKED_ITEM_COUNT = 8
_READ_COUNT = 24
# A transform with a probability of 5% escapes this many reads about once in 30,000 datasets.
_READ_COUNT_IF_RNG_IS_USED = 200


def split_mapping(item: Mapping[Any, Any], label_key: str | None = None) -> tuple[Any, Any]:
    """Return the image and the target of a dict such as {"image": ..., "label": ...}."""
    keys = {normalize_name(key): key for key in item}
    image_key = next((keys[name] for name in (*_PIXEL_KEYS, *FILE_NAMES) if name in keys), None)
    if image_key is None:
        raise UserError(f"expected a dict with the key 'image', got the keys {list(item)[:10]}")
    if label_key is None:
        label_key = next((keys[name] for name in LABEL_NAMES if name in keys), None)
    elif label_key not in item:
        raise UserError(f"data.label_column: expected one of {list(item)}, got {label_key!r}")
    image = item[image_key]
    if isinstance(image, Mapping):  # Hugging Face stores an undecoded image as bytes or a path.
        image = image.get("bytes") or image.get("path")
    return image, item.get(label_key)


def is_nested_list(value: Any) -> bool:
    """Return whether `value` is an array in the form that `tolist` gives, with two axes or more."""
    if not isinstance(value, list) or not value or not all(isinstance(row, list) for row in value):
        return False
    first_row = value[0]
    return bool(first_row) and (isinstance(first_row[0], int | float) or is_nested_list(first_row))


def split_item(item: Any, label_key: str | None = None) -> tuple[Any, Any]:
    """Return the image and the target of an item: an image, a tuple or a dict.

    Args:
        item: One item of a Dataset or list.
        label_key: The key of the target in a dict. By default a usual name is looked for.
    """
    if isinstance(item, Mapping):
        return split_mapping(item, label_key)
    if isinstance(item, tuple | list) and item and not is_nested_list(item):
        return item[0], item[1] if len(item) > 1 else None
    return item, None


def _unwrap_dataset(dataset: Any, index: int) -> tuple[Any, int]:
    """Return the dataset inside any Subset and ConcatDataset that has the item, and its index."""
    if isinstance(dataset, Subset):
        return _unwrap_dataset(dataset.dataset, int(dataset.indices[index]))
    if isinstance(dataset, ConcatDataset):
        part = bisect.bisect_right(dataset.cumulative_sizes, index)
        start = dataset.cumulative_sizes[part - 1] if part else 0
        return _unwrap_dataset(dataset.datasets[part], index - start)
    return dataset, index


def get_item_path(items: Any, index: int) -> str | None:
    """Return the file of an item in a list or a torchvision ImageFolder, without decoding it."""
    items, index = _unwrap_dataset(items, index)
    samples = getattr(items, "samples", items)
    if not isinstance(samples, list) or len(samples) != len(items):
        return None
    sample = samples[index]
    if isinstance(sample, Mapping):
        sample = next((sample[key] for key in sample if normalize_name(key) in FILE_NAMES), None)
    elif isinstance(sample, tuple | list) and sample:
        sample = sample[0]
    return os.fspath(sample) if isinstance(sample, str | os.PathLike) else None


def collect_class_lists(dataset: Any) -> set[tuple[Label, ...]]:
    """Return the class names of `dataset`, or each different list of names among its parts."""
    if isinstance(dataset, Subset):
        return collect_class_lists(dataset.dataset)
    if isinstance(dataset, ConcatDataset):
        return set().union(*map(collect_class_lists, dataset.datasets))
    classes = _get_classes(dataset)
    return {tuple(map(_parse_class_name, classes))} if classes else set()


def _get_classes(dataset: Any) -> Sequence[Any]:
    """Return the names that the integer targets of `dataset` index, if it has any."""
    classes = getattr(dataset, "classes", None)
    if not isinstance(classes, list | tuple) or getattr(dataset, "target_transform", None):
        return ()
    return classes


def _parse_class_name(name: Any) -> Label:
    label = parse_label(name)
    return name if label is None else label  # A class directory may be named "NA".


def get_class_name(dataset: Any, index: int, label: Label) -> Label:
    """Return the name in `.classes` of the integer `label` of an item, or else `label`."""
    classes = _get_classes(_unwrap_dataset(dataset, index)[0])
    if isinstance(label, int) and 0 <= label < len(classes):
        return _parse_class_name(classes[label])
    return label


def _find_transforms(value: Any, depth: int = 0) -> Iterator[Any]:
    """Yield the transforms of a dataset, and those inside its wrappers and compositions."""
    if depth > _MAX_TRANSFORM_DEPTH:
        return
    if isinstance(value, list | tuple | torch.nn.Sequential | torch.nn.ModuleList):
        children = list(value)
    else:
        if callable(value):
            yield value
        children = [getattr(value, name, None) for name in _TRANSFORM_ATTRIBUTES]
    for child in children:
        if child is not None:
            yield from _find_transforms(child, depth + 1)


def _describe_random_transforms(dataset: Any) -> str:
    names = [
        getattr(transform, "__name__", type(transform).__name__)
        for transform in _find_transforms(dataset)
    ]
    random_names = dict.fromkeys(filter(_RANDOM_TRANSFORM_PATTERN.search, names))
    if random_names:
        return ", ".join(random_names)
    if names:
        return f"the random transforms among {', '.join(dict.fromkeys(names))}"
    return f"the random operations in {type(dataset).__name__}.__getitem__"


def _get_rng_states() -> tuple[Any, ...]:
    _, numpy_key, numpy_position, *_ = np.random.get_state()
    torch_state = torch.get_rng_state().numpy().tobytes()
    return random.getstate(), np.asarray(numpy_key).tobytes(), numpy_position, torch_state


@contextmanager
def fork_global_rngs() -> Iterator[None]:
    """Seed the generators of Python, NumPy and torch, and restore their states afterwards."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        random.seed(0)
        np.random.seed(0)
        torch.default_generator.manual_seed(0)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


def raise_if_random(dataset: Any, read_pixels: Callable[[int], bytes | None]) -> None:
    """Reject a dataset whose images change between reads, since they could not be recognized.

    Args:
        dataset: The dataset, for its length and the names of its transforms.
        read_pixels: Returns the pixels at an index, or None if they cannot be decoded.
    """
    item_count = min(len(dataset), _CHECKED_ITEM_COUNT)
    indices = np.linspace(0, len(dataset) - 1, item_count, dtype=int).tolist()
    initial_states = _get_rng_states()
    first_reads = {index: read_pixels(index) for index in indices}
    uses_rng = _get_rng_states() != initial_states
    for read_number in range(_READ_COUNT_IF_RNG_IS_USED if uses_rng else _READ_COUNT):
        index = indices[read_number % item_count]
        if read_pixels(index) != first_reads[index]:
            raise UserError(
                f"the Dataset returns different pixels each time that item {index} is read. "
                f"Remove {_describe_random_transforms(dataset)}: training applies its own "
                "augmentations"
            )
