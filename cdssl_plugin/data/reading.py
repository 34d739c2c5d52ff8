"""Reading of the training and test sources into datasets with shared class indices."""

import os
from collections.abc import Hashable, Iterable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from cdssl_plugin.config.schema import DataConfig
from cdssl_plugin.data.dataset import NO_LABEL, ImageDataset, ImageLoader, read_images
from cdssl_plugin.data.sources import ImageSource
from cdssl_plugin.data.statistics import DatasetStats
from cdssl_plugin.errors import UserError, format_list

_BYTES_PER_GIB = 2**30


class SourceDatasets(NamedTuple):
    """The images as the user supplied them, before any is held out.

    Attributes:
        images: The images of `data.train_path`.
        test: The labeled images of a separate test set, if one was read.
        num_classes: The number of classes, or 0 without labels.
    """

    images: ImageDataset
    test: ImageDataset | None
    num_classes: int


def sample_stratified(labels: Tensor, fraction: float, seed: int, min_remaining: int = 0) -> Tensor:
    """Return a seeded (n,) mask that selects `fraction` of each class in the (n,) `labels`.

    It selects at least one image of a class, provided that `min_remaining` others are left.
    """
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(seed))
    _, class_sizes = labels.unique(return_counts=True)
    mask = torch.zeros(len(labels), dtype=torch.bool)
    for indices in order[labels[order].argsort(stable=True)].split(class_sizes.tolist()):
        count = min(max(1, round(fraction * len(indices))), len(indices) - min_remaining)
        mask[indices[:count]] = True
    return mask


def _find_classes(labels: Iterable[Hashable]) -> list[Hashable]:
    """Return the sorted distinct `labels`, or no classes if there are fewer than two."""
    classes = sorted(set(labels) - {None}, key=lambda label: (isinstance(label, str), label))
    return classes if len(classes) > 1 else []


def _encode_labels(labels: Iterable[Hashable], classes: list[Hashable]) -> Tensor:
    class_indices = {label: index for index, label in enumerate(classes)}
    return torch.tensor([class_indices.get(label, NO_LABEL) for label in labels])


def _select_rows(source: ImageSource, data: DataConfig, seed: int) -> list[int]:
    """Return the ascending rows of `source` that `data.fraction` selects."""
    if data.fraction in (None, -1, 1):
        return list(range(len(source)))
    labels = [None] * len(source) if data.no_labels or source.labels is None else source.labels
    mask = sample_stratified(_encode_labels(labels, _find_classes(labels)), data.fraction, seed)
    return mask.nonzero()[:, 0].tolist()


def _check_directories(train: ImageSource, test: ImageSource | None, data: DataConfig) -> None:
    """Raise if the directory layout would put test images among the training images."""
    if train.image_folder is None or data.no_labels or data.holdout_by == "position":
        return
    train.image_folder.raise_if_not_class_directories()
    if test is None or test.image_folder is None:
        return
    train_root = os.path.realpath(train.image_folder.root) + os.sep
    test_root = os.path.realpath(test.image_folder.root) + os.sep
    if test_root.startswith(train_root):
        raise UserError(
            f"data.val_path={test.image_folder.root} lies within "
            f"data.train_path={train.image_folder.root}, so its images would be trained on. "
            "Move it out, or omit data.val_path to hold out a fraction of the images"
        )


def _read_test_set(
    loader: ImageLoader, classes: list[Hashable], cache_bytes: float
) -> ImageDataset:
    if not classes:
        raise UserError("data.val_path is for the probes, which need classes in data.train_path")
    test, labels = read_images(loader, range(len(loader.source)), cache_bytes)
    labels = loader.source.validate_labels(labels)
    if unknown_classes := sorted(map(str, set(labels) - {None, *classes})):
        raise UserError(
            "the test images have classes that the training images lack:"
            f"{format_list(unknown_classes)}"
        )
    if set(labels) == {None}:
        raise UserError("the test images have no classes, so the probes have no labels")
    return replace(test, labels=_encode_labels(labels, classes)).sample(labeled=True)


def read_datasets(
    loader: ImageLoader,
    test_source: ImageSource | None,
    data: DataConfig,
    seed: int,
    *,
    has_test_set: bool,
) -> SourceDatasets:
    """Read the training source and the test source within `data.memory_gb`.

    Args:
        loader: The loader of the training source.
        test_source: A separate test set, or None.
        data: The `data` section of the config.
        seed: The seed with which `data.fraction` selects images.
        has_test_set: Whether a separate test set exists, even if it is not to be read.
    """
    _check_directories(loader.source, test_source, data)
    cache_bytes = data.memory_gb * _BYTES_PER_GIB
    train_fraction = len(loader.source) / (len(loader.source) + len(test_source or ()))
    rows = _select_rows(loader.source, data, seed)
    images, labels = read_images(loader, rows, train_fraction * cache_bytes)
    classes = []
    if not data.no_labels:
        labels = loader.source.validate_labels(labels, holds_out=not has_test_set)
        classes = _find_classes(labels)
    images = replace(images, labels=_encode_labels(labels, classes))
    test = None
    if test_source is not None:
        preprocessing = DatasetStats(test_source).resolve_test_preprocessing(
            loader.preprocessing, data.value_range
        )
        test_loader = replace(
            loader, source=test_source, preprocessing=preprocessing, crop_scale=None
        )
        test = _read_test_set(test_loader, classes, (1 - train_fraction) * cache_bytes)
    return SourceDatasets(images, test, len(classes))
