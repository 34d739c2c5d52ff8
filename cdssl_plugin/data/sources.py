"""The boundary for input: directories, files, tables, arrays and Datasets behind one interface."""

import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from cdssl_plugin.config.schema import DataConfig
from cdssl_plugin.data.annotations import FileAnnotations
from cdssl_plugin.data.builtin import read_builtin_dataset
from cdssl_plugin.data.containers import (
    Container,
    ReadOptions,
    is_data_frame,
    is_image,
    load_numpy_file,
    open_container,
    read_table,
)
from cdssl_plugin.data.decoding import ImageDecodeError, decode_image
from cdssl_plugin.data.image_folder import ImageFolder, raise_if_split_names
from cdssl_plugin.data.labels import (
    UNLABELED,
    GroupInput,
    Label,
    LabelInput,
    parse_label,
    parse_labels,
    raise_if_labels_are_unique,
    validate_labels,
)
from cdssl_plugin.data.layout import Layout, is_array
from cdssl_plugin.data.torch_datasets import (
    collect_class_lists,
    fork_global_rngs,
    get_class_name,
    get_item_path,
    raise_if_random,
    split_item,
)
from cdssl_plugin.errors import UserError
from cdssl_plugin.utils.logging import logger

ImageInput = Any
"""A directory or a list of them; a .csv, .npy or .npz file; one image or a list of images or files;
an array or tensor of shape (n, h, w), (n, h, w, c) or (n, c, h, w); an (images, labels) pair; or a
Dataset of images, (image, label) pairs or dicts."""

_OPTION_KEYS = ("layout", "file_column", "label_column", "group_column", "group_level")
_SOURCE_KEYS = ("dataset", "train_path", "labels_path", "no_labels", *_OPTION_KEYS)


def get_source_key(data: DataConfig) -> Hashable:
    """Return a cache key of the values in `data` that determine the training source."""
    return tuple(getattr(data, key) for key in _SOURCE_KEYS)


def _is_indexed_by_file(values: Any) -> bool:
    """Return whether `values` is a dict, or a pandas Series with file names as its index."""
    if isinstance(values, Mapping):
        return True
    is_series = hasattr(values, "items") and not is_data_frame(values)
    return is_series and all(isinstance(key, str | os.PathLike) for key, _ in values.items())


@dataclass(frozen=True)
class ImageSource:
    """Indexable images with their labels and groups. Create one with `from_images`.

    Attributes:
        items: Images, files, (image, target) pairs or dicts, with a length and an index.
        labels: One for each item. None if the items carry their own labels, or there are none.
        image_folder: The scanned directory, if the items are its files.
        groups: One for each item. None if the user named no groups.
        options: How to read the items.
        class_map: Translates the class name of an item to its label, and keeps names that it
            lacks. None keeps the targets of the items as they are.
        label_lookup: The labels by file name, if they were given so. They may cover a test set.
        group_lookup: The same for the groups.
    """

    items: Any
    labels: Sequence[Label] | None = None
    image_folder: ImageFolder | None = None
    groups: Sequence[Label] | None = None
    options: ReadOptions = field(default_factory=ReadOptions)
    class_map: Mapping[Label, Label] | None = None
    label_lookup: FileAnnotations | None = None
    group_lookup: FileAnnotations | None = None

    @classmethod
    def from_images(
        cls,
        images: ImageInput,
        labels: LabelInput = None,
        groups: GroupInput = None,
        *,
        layout: Layout | None = None,
        channel_count: int | None = None,
        ignore_labels: bool = False,
    ) -> "ImageSource":
        """Open `images`. See `ReadOptions` for the keyword arguments.

        Args:
            images: Any `ImageInput`.
            labels: Labels that replace those that come with `images`.
            groups: The group of each image, such as a patient ID.
        """
        options = ReadOptions(layout, channel_count, ignore_labels)
        return cls._open(images, labels, groups, options)

    @classmethod
    def from_config(
        cls,
        data: DataConfig,
        *,
        train: bool,
        unlabeled: bool = True,
        images: ImageInput = None,
        labels: LabelInput = None,
        groups: GroupInput = None,
    ) -> "ImageSource | None":
        """Open the training set or the test set. Return None if there is no such set.

        Args:
            data: The config's `data` section.
            train: Whether to open the training set. A test set must then go through
                `align_test_source`.
            unlabeled: Whether to include the unlabeled images of a built-in dataset.
            images: Images from Python, which replace the path in `data`.
            labels: Labels of the training set from Python, which replace `data.labels_path`.
            groups: Groups of the training set from Python.
        """
        if train:
            labels = data.labels_path if labels is None else labels
        else:
            labels = groups = None
        path = data.train_path if train else data.val_path
        if images is None and data.is_builtin:
            if labels is not None or groups is not None:
                raise UserError(
                    f"labels and groups apply to your own images, got data.dataset={data.dataset}"
                )
            pixels, targets = read_builtin_dataset(
                data.dataset, str(path or data.train_path), train=train, unlabeled=unlabeled
            )
            builtin_labels = [None if target < 0 else target for target in targets.tolist()]
            return cls(pixels, builtin_labels, options=ReadOptions(layout="channels_last"))
        if images is None and data.format != "image_folder":
            raise UserError(f"data.format={data.format} needs solo-learn; here, use image_folder")
        if images is None and path is None:
            return None
        options = ReadOptions(
            **{key: getattr(data, key) for key in _OPTION_KEYS},
            ignore_labels=data.no_labels,
            is_test_set=not train,
        )
        return cls._open(path if images is None else images, labels, groups, options)

    @classmethod
    def _open(
        cls, images: ImageInput, labels: Any, groups: Any, options: ReadOptions
    ) -> "ImageSource":
        container = open_container(images, options)
        if not len(container.items):
            raise UserError("there are no images")
        source = cls(container.items, image_folder=container.image_folder, options=options)
        if len(collect_class_lists(source.items)) > 1:  # Each part numbers its own classes.
            source = replace(source, class_map={})
        with fork_global_rngs():  # A Dataset may draw random numbers.
            source._check_items()
        if isinstance(labels, str | os.PathLike) and os.fspath(labels).lower().endswith(".npy"):
            labels = load_numpy_file(os.path.expanduser(labels))
        elif isinstance(labels, str | os.PathLike) or (
            is_data_frame(labels) and len(labels.columns) > 1
        ):
            table = read_table(labels, options)
            if table.labels is None and table.groups is None and not options.ignore_labels:
                raise UserError("labels: expected a label column, got only a column of files")
            labels = table.labels
            groups = table.groups if groups is None else groups
        return source._with_labels(labels, container)._with_groups(groups, container)

    def _check_items(self) -> None:
        """Report an unsupported item type once, and reject random transforms."""
        if is_array(self.items):
            return
        if not isinstance(self.items, list):
            raise_if_random(self.items, self._read_pixel_bytes)
        try:
            image, _ = self._read_item(0)
        except ImageDecodeError:
            return
        if not is_image(image) and not isinstance(image, str | bytes):
            raise UserError(
                "expected each item to be an image, a file, an (image, label) pair or a dict with "
                f"the key 'image', got a {type(image).__name__} as the image of item 0"
            )

    def _read_pixel_bytes(self, index: int) -> bytes | None:
        try:
            image, _ = self._read_item(index)
            if isinstance(image, tuple | list) and image and is_image(image[0]):
                image = image[0]  # A multi-view transform returns several images.
            return self._decode(image, index).tobytes()
        except ImageDecodeError:
            return None

    def _resolve_values(
        self, values: Any, argument: str
    ) -> tuple[list[Label], FileAnnotations | None]:
        """Return the label or group of each item, and the lookup if `values` are by file name."""
        is_lookup = isinstance(values, FileAnnotations)
        if (is_lookup or _is_indexed_by_file(values)) and (paths := self.get_paths()):
            lookup = values if is_lookup else FileAnnotations.from_mapping(values, argument)
            return lookup.look_up(paths), lookup
        if isinstance(values, Mapping) and set(values) == set(range(len(self))):
            values = [values[index] for index in range(len(self))]
        elif is_lookup or isinstance(values, Mapping):
            raise UserError(
                f"{argument} are looked up by file name, but the images are not files. Pass "
                f"{argument} as a sequence with one value for each image"
            )
        parsed_values = parse_labels(values, len(self), argument)
        if self.image_folder and self.image_folder.paths != sorted(self.image_folder.paths):
            raise UserError(
                f"{argument}: the files in {self.image_folder.root} sort differently as strings "
                f"and as paths, so a sequence is ambiguous. Pass a dict from file name to value"
            )
        return parsed_values, None

    def _with_labels(self, labels: Any, container: Container) -> "ImageSource":
        if self.options.ignore_labels:
            return self
        labels = container.labels if labels is None else labels
        if labels is None:
            raise_if_split_names(set().union(*collect_class_lists(self.items)))
            return replace(self, labels=container.class_names)
        values, lookup = self._resolve_values(labels, "labels")
        raise_if_split_names(set(values))
        if all(value is None for value in values):
            logger.warning("all %d labels are missing, so no accuracy is computed", len(values))
        return replace(
            self,
            labels=validate_labels(values),
            label_lookup=lookup,
            image_folder=self.image_folder and replace(self.image_folder, has_classes=False),
        )

    def _with_groups(self, groups: Any, container: Container) -> "ImageSource":
        if groups is None and container.groups is not None:
            return replace(self, groups=parse_labels(container.groups, len(self), "groups"))
        if isinstance(groups, str | os.PathLike | int):
            raise UserError(
                f"groups: expected a sequence or a dict, got {groups!r}. Name a CSV column with "
                "group_column, or a directory level with group_level"
            )
        if groups is not None:
            values, lookup = self._resolve_values(groups, "groups")
            return replace(self, groups=values, group_lookup=lookup)
        if self.options.is_test_set:
            return self
        if self.options.group_column is not None:
            raise UserError(
                f"data.group_column={self.options.group_column} needs a table with that column. "
                "Pass a CSV file as data.labels_path, or pass groups= from Python"
            )
        if self.options.group_level is not None:
            raise UserError(
                f"data.group_level={self.options.group_level} needs a directory with images at "
                "least that many subdirectories deep. For other images, pass groups= from Python"
            )
        return self

    def __len__(self) -> int:
        return len(self.items)

    @property
    def is_decoded(self) -> bool:
        """Whether the items are one array or tensor, which needs no worker processes."""
        return is_array(self.items)

    @property
    def has_class_directories(self) -> bool:
        """Whether the labels are the subdirectories of one directory."""
        return self.image_folder is not None and self.image_folder.has_classes

    def get_name(self, index: int) -> str:
        """Return the path of an image, or "image <index>" if it has none."""
        return get_item_path(self.items, index) or f"image {index}"

    def get_paths(self) -> list[str] | None:
        """Return the path of each image, or None unless all images are files."""
        paths = []
        for index in range(len(self)):
            if (path := get_item_path(self.items, index)) is None:
                return None
            paths.append(path)
        return paths

    def filter_paths(self, predicate: Callable[[str], bool]) -> "ImageSource":
        """Return the files of a directory source for which `predicate(path)` is true."""
        assert self.image_folder is not None
        indices = [index for index, path in enumerate(self.items) if predicate(path)]
        paths = [self.items[index] for index in indices]
        return replace(
            self,
            items=paths,
            image_folder=replace(self.image_folder, paths=paths),
            labels=self.labels and [self.labels[index] for index in indices],
            groups=self.groups and [self.groups[index] for index in indices],
        )

    def _read_item(self, index: int) -> tuple[Any, Any]:
        try:
            item = self.items[index]
        except OSError as error:  # The Dataset decodes a file itself.
            raise ImageDecodeError(f"{self.get_name(index)}: {error}") from None
        reads_target = self.labels is None and not self.options.ignore_labels
        image, target = split_item(item, self.options.label_column if reads_target else None)
        return image, target if reads_target else None

    def _decode(self, image: Any, index: int) -> np.ndarray:
        return decode_image(
            image,
            self.get_name(index),
            layout=self.options.layout,
            channel_count=self.options.channel_count,
        )

    def read(self, index: int) -> tuple[np.ndarray, Label]:
        """Return the (height, width, channels) pixels and the label of an image.

        Raises:
            ImageDecodeError: If the image cannot be decoded.
        """
        image, target = self._read_item(index)
        pixels = self._decode(image, index)
        if self.labels is not None:
            return pixels, self.labels[index]
        label = None if target is None else parse_label(target)
        if self.class_map is not None:
            name = get_class_name(self.items, index, label)
            label = self.class_map.get(name, name)
        return pixels, label

    def validate_labels(self, labels: Sequence[Label], *, holds_out: bool = False) -> list[Label]:
        """Validate the labels that `read` returned, and return the labels to use.

        Args:
            labels: The labels of all images that were read.
            holds_out: Whether the test split will be taken from these images.
        """
        # `self.labels` were validated when the source was opened, and class names need no check.
        has_class_names = self.class_map is not None and UNLABELED not in labels
        if self.labels is None and not has_class_names:
            labels = validate_labels(labels)
        if holds_out and not self.has_class_directories:
            raise_if_labels_are_unique(labels if self.labels is None else self.labels)
        return list(labels)
