"""Conversion of everything that users pass as images to one indexable collection."""

import os
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset

from cdssl_plugin.data.annotations import TableAnnotations
from cdssl_plugin.data.file_types import (
    TABLE_EXTENSIONS,
    get_unsupported_format_hint,
    has_image_extension,
)
from cdssl_plugin.data.image_folder import TEST_WORDS, TRAIN_WORDS, ImageFolder, split_words
from cdssl_plugin.data.layout import Layout, is_array, is_single_image
from cdssl_plugin.data.tables import LABEL_NAMES, Table
from cdssl_plugin.data.torch_datasets import is_nested_list, split_mapping
from cdssl_plugin.errors import UserError
from cdssl_plugin.utils.logging import logger

_IMAGE_ARRAY_WORDS = frozenset({"x", "image", "images", "img", "imgs", "data"})
_LABEL_ARRAY_WORDS = frozenset(LABEL_NAMES)


@dataclass(frozen=True)
class ReadOptions:
    """The arguments that settle ambiguous input. The config's `data` section has most of them.

    Attributes:
        layout: The layout of arrays and tensors. By default it is inferred from their shape.
        channel_count: The channels that the encoder takes, if there is an encoder yet.
        ignore_labels: Whether to skip all labels and targets.
        file_column: The table column of file names.
        label_column: The table column, dict key or .npz array of labels.
        group_column: The table column or .npz array of groups.
        group_level: The directory level that names the groups, from 1.
        is_test_set: Whether the images are `val_data`, and not the training images.
    """

    layout: Layout | None = None
    channel_count: int | None = None
    ignore_labels: bool = False
    file_column: str | None = None
    label_column: str | None = None
    group_column: str | None = None
    group_level: int | None = None
    is_test_set: bool = False


@dataclass(frozen=True)
class Container:
    """Indexable items, with the unparsed labels and groups that came with them."""

    items: Any
    labels: Any = None
    groups: Any = None
    image_folder: ImageFolder | None = None
    class_names: list[str | None] | None = None
    """The class directory of each item."""


def is_data_frame(value: Any) -> bool:
    """Return whether `value` is a pandas or Polars data frame, without importing either."""
    return hasattr(value, "columns") and hasattr(value, "to_numpy")


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def is_image(value: Any) -> bool:
    """Return whether `value` has the type of one image or of an image file."""
    if isinstance(value, str):
        return has_image_extension(value) or os.path.isfile(value)
    if is_array(value):
        return len(value.shape) >= 2
    return isinstance(value, os.PathLike | Image.Image) or is_nested_list(value)


def read_table(table: Any, options: ReadOptions) -> TableAnnotations:
    """Read the files, labels and groups in a CSV file or data frame."""
    if is_data_frame(table):
        table = Table.from_data_frame(table)
    elif hint := get_unsupported_format_hint(os.fspath(table)):
        raise UserError(f"{table}: {hint}")
    else:
        table = Table.from_csv(table, options.file_column)
    group_column = options.group_column
    if options.is_test_set and group_column and not table.find_columns([group_column]):
        group_column = None
    return TableAnnotations.from_table(
        table,
        file_column=options.file_column,
        label_column=options.label_column,
        group_column=group_column,
        ignore_labels=options.ignore_labels,
    )


def load_numpy_file(path: str) -> Any:
    """Memory-map a .npy file, or open a .npz file. Pickled objects are never loaded."""
    try:
        return np.load(path, mmap_mode="r")
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise UserError(f"cannot read {path}: {error}") from None


def _open_table(table: Any, options: ReadOptions) -> Container:
    """Open the files that a table lists, relative to its directory or the working directory."""
    annotations = read_table(table, options)
    files = [file.replace("\\", os.sep) for file in annotations.files]
    for directory in ["" if is_data_frame(table) else os.path.dirname(table), ""]:
        paths = [os.path.join(directory, os.path.expanduser(file)) for file in files]
        if not paths or any(map(os.path.isfile, paths)):
            return Container(
                paths,
                labels=annotations.labels and annotations.labels.values,
                groups=annotations.groups and annotations.groups.values,
            )
    raise UserError(
        f"none of the files in the table exists, such as '{files[0]}'. Pass the image directory "
        "as data.train_path, and the table as data.labels_path (labels= from Python)"
    )


def _select_split(names: Iterable[str], options: ReadOptions) -> list[str]:
    """Return the names such as "x_train" or "test_images" that belong to the requested split."""
    # A test split is preferred to a validation split.
    for split_names in ({"test"}, TEST_WORDS) if options.is_test_set else (TRAIN_WORDS,):
        if selected_names := [name for name in names if split_names & set(split_words(name))]:
            return selected_names
    return list(names)


def _open_npz(path: str, options: ReadOptions) -> Container:
    with load_numpy_file(path) as archive:
        all_names = list(archive)
        # Embedding has no split to prefer.
        is_embedding = options.channel_count is not None
        names = all_names if is_embedding else _select_split(all_names, options)
        try:
            arrays = {name: archive[name] for name in names}
        except (ValueError, zipfile.BadZipFile) as error:
            raise UserError(f"cannot read {path}: {error}") from None

    def select_array(candidates: list[str], words: frozenset[str], role: str) -> str | None:
        if len(candidates) > 1:
            candidates = [name for name in candidates if words & set(split_words(name))]
            if len(candidates) != 1:
                raise UserError(
                    f"{path}: cannot tell which of the arrays {all_names} holds the {role}. From "
                    "Python, pass numpy.load(path)[name]"
                )
        return candidates[0] if candidates else None

    def get_named_array(name: str, key: str) -> np.ndarray:
        if name not in arrays:
            raise UserError(f"data.{key}: expected one of {names} in {path}, got {name!r}")
        return arrays[name]

    image_names = [name for name in names if arrays[name].ndim >= 3]
    image_name = select_array(image_names, _IMAGE_ARRAY_WORDS, "images")
    if image_name is None:
        shapes = {name: array.shape for name, array in arrays.items()}
        raise UserError(f"{path}: expected an array of images with 3 or 4 axes, got {shapes}")
    images = arrays[image_name]
    if len(all_names) > len(names):
        logger.info("reading %s from %s, which has the arrays %s", image_name, path, all_names)
    label_name = options.label_column
    if label_name is None and not options.ignore_labels:
        label_names = [
            name
            for name, array in arrays.items()
            if array.ndim in (1, 2) and len(array) == len(images) and name != options.group_column
        ]
        label_name = select_array(label_names, _LABEL_ARRAY_WORDS, "labels")
    return Container(
        _open_array(images, options),
        labels=get_named_array(label_name, "label_column") if label_name else None,
        groups=arrays.get(options.group_column or ""),
    )


def _open_path(path: str, options: ReadOptions) -> Container:
    if not os.path.isfile(path):
        image_folder = ImageFolder.scan(path, group_level=options.group_level)
        return Container(
            image_folder.paths,
            groups=image_folder.get_group_names(),
            image_folder=image_folder,
            class_names=image_folder.get_class_names(),
        )
    if hint := get_unsupported_format_hint(path):
        raise UserError(f"{path}: {hint}")
    if path.lower().endswith(TABLE_EXTENSIONS):
        return _open_table(path, options)
    if path.lower().endswith(".npz"):
        return _open_npz(path, options)
    if path.lower().endswith(".npy"):
        return open_container(load_numpy_file(path), options)
    return Container([path])


def _open_path_list(paths: Sequence[str | os.PathLike], options: ReadOptions) -> Container:
    """Open files and directories. Each directory is read as it would be alone."""
    files: list[str] = []
    class_names: list[str | None] = []
    group_names: list[str | None] = []
    for path in map(os.path.expanduser, paths):
        if has_image_extension(path) or not os.path.isdir(path):
            files.append(path)
            class_names.append(None)
            group_names.append(None)
            continue
        image_folder = ImageFolder.scan(path, group_level=options.group_level)
        if not options.ignore_labels:
            image_folder.raise_if_not_class_directories()
        files += image_folder.paths
        class_names += image_folder.get_class_names()
        group_names += image_folder.get_group_names() or [None] * len(image_folder.paths)
    if hint := get_unsupported_format_hint(files[0]):
        raise UserError(f"{files[0]}: {hint}")
    return Container(
        files,
        groups=group_names if any(group_names) else None,
        class_names=class_names if any(class_names) else None,
    )


def _open_array(array: Any, options: ReadOptions) -> Any:
    shape = tuple(array.shape)
    if shape and shape[0] == 0:
        return []
    return [array] if is_single_image(shape, options.channel_count) else array


def _is_images_and_labels(value: Any) -> bool:
    """Tell (images, labels) from two images and from two (image, label) items."""
    if not isinstance(value, tuple | list) or len(value) != 2:
        return False
    images, labels = value
    for part in value:
        if isinstance(part, str | bytes | Mapping) or not isinstance(part, Iterable):
            return False
    if is_array(images):
        image_axis_count = len(images.shape)
        label_shape = np.shape(labels) if hasattr(labels, "shape") else (None,)
        is_column = len(label_shape) == 1 or label_shape[1:] == (1,)
        return (image_axis_count == 3 and is_column) or (
            image_axis_count == 4 and len(label_shape) <= 2
        )
    if not hasattr(images, "__len__") or not hasattr(labels, "__len__") or not len(labels):
        return False
    return not is_image(next(iter(labels))) and all(map(is_image, images))


def open_container(images: Any, options: ReadOptions) -> Container:
    """Open any `ImageInput`. Nothing is decoded, and large arrays and Datasets are not copied."""
    if _is_path(images):
        return _open_path(os.path.expanduser(images), options)
    if isinstance(images, Image.Image | bytes):
        return Container([images])
    if isinstance(images, DataLoader | IterableDataset):
        raise UserError(
            "expected a Dataset with __len__ and __getitem__, such as loader.dataset, got a "
            f"{type(images).__name__}"
        )
    if is_data_frame(images):
        return _open_table(images, options)
    if isinstance(images, Mapping) or _is_images_and_labels(images):
        if isinstance(images, Mapping):
            images = split_mapping(images, options.label_column)
        container = open_container(images[0], options)
        return container if images[1] is None else Container(container.items, labels=images[1])
    if is_nested_list(images):
        try:
            images = np.asarray(images)
        except ValueError:  # The images differ in size.
            return Container(images)
    if is_array(images):
        return Container(_open_array(images, options))
    # A pandas Series is indexed by label, and not by position.
    is_indexable = hasattr(images, "__len__") and hasattr(images, "__getitem__")
    if isinstance(images, tuple) or hasattr(images, "tolist") or not is_indexable:
        if not isinstance(images, Iterable):
            raise UserError(
                "expected images as a path, a list, an array or a Dataset, got a "
                f"{type(images).__name__}"
            )
        images = list(images)
    if isinstance(images, list) and images and all(map(_is_path, images)):
        return _open_path_list(images, options)
    return Container(images)
