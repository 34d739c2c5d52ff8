"""The train, validation and test splits.

Each group of images has an ID, which maps to a number in [0, 1). The lowest numbers form the test
split and the highest the validation split. The ID of a single image is its hash, so its split does
not depend on file names, the seed or other images.

`data.holdout_by` is `group` in new runs. Stored runs keep the splits that they trained on: with
`content` (format 2) only identical bytes form a group, and with `position` (format 1) the test
split is a seeded sample of each class.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import overload

import torch
import xxhash
from torch import Tensor

from cdssl_plugin.config.schema import DataConfig
from cdssl_plugin.data.dataset import NO_LABEL, ImageDataset
from cdssl_plugin.data.fingerprints import NO_FINGERPRINTS
from cdssl_plugin.data.groups import (
    assign_groups,
    expand_to_groups,
    find_copies,
    find_shared_named_groups,
)
from cdssl_plugin.data.reading import SourceDatasets, sample_stratified
from cdssl_plugin.errors import UserError
from cdssl_plugin.utils.logging import logger

NO_IMAGE_HASHES = torch.zeros(0, dtype=torch.long)

_MIN_LABELS_FOR_HOLDOUT = 300
_MAX_OVERLAP_FRACTION = 0.2
_MAX_VALIDATION_FRACTION = 0.5


@overload
def hash_to_unit_interval(hashes: int) -> float: ...
@overload
def hash_to_unit_interval(hashes: Tensor) -> Tensor: ...
def hash_to_unit_interval(hashes: int | Tensor) -> float | Tensor:
    """Map 63-bit `hashes` to [0, 1) by their 23 highest bits, which float32 holds exactly."""
    return (hashes >> 40) / 2**23


def compute_dataset_digest(images: ImageDataset) -> str:
    """Return a description of `images` that depends only on their pixels and labels."""
    pairs = sorted(zip(images.image_hashes.tolist(), images.labels.tolist(), strict=True))
    return f"{len(images)} images ({xxhash.xxh3_64_hexdigest(repr([pairs]).encode())})"


@dataclass(frozen=True)
class Splits:
    """The images of a run, by their use.

    Attributes:
        train: The images that the encoder trains on.
        trainval: The images that the probes learn from: `train` and `validation`.
        test: The images that the metrics are computed on, or None without labels.
        num_classes: The number of classes, or 0 without labels.
        validation: The images held out of `train` to select adapted weights, or None.
    """

    train: ImageDataset
    trainval: ImageDataset
    test: ImageDataset | None
    num_classes: int
    validation: ImageDataset | None = None

    @property
    def cross_validated(self) -> bool:
        """Whether `test` holds all labeled images, so that the probes run on its folds."""
        return self.test is not None and bool((self.trainval.labels == NO_LABEL).all())


@dataclass(frozen=True)
class SeenImages:
    """The images that an encoder was already trained on, which never score.

    Attributes:
        hashes: Their (m,) hashes.
        fingerprints: The (k, 16, 16) fingerprints that the checkpoint stores, in any order.
    """

    hashes: Tensor = NO_IMAGE_HASHES
    fingerprints: Tensor = NO_FINGERPRINTS

    def drop_redundant_fingerprints(self, images: ImageDataset) -> "SeenImages":
        """Return only the hashes if all seen images are among `images`."""
        known_hashes = torch.cat([images.image_hashes, images.alternate_hashes])
        return SeenImages(self.hashes) if torch.isin(self.hashes, known_hashes).all() else self


def _select_hash_kind(
    images: ImageDataset, data: DataConfig, seen: SeenImages, *, is_training: bool
) -> ImageDataset:
    """Return `images` with the kind of hash that decides their splits in `image_hashes`.

    That is the kind under which the encoder knows them, so that its test split is found again.
    """
    canonical = images.image_hashes
    raw = images.alternate_hashes
    use_raw = data.holdout_by != "group"
    if use_raw and is_training:  # A stored run must resume on the same images.
        return replace(images, image_hashes=raw, group_ids=raw)
    raw_count = torch.isin(raw, seen.hashes).sum()
    canonical_count = torch.isin(canonical, seen.hashes).sum()
    if raw_count > canonical_count or (use_raw and raw_count == canonical_count):
        return replace(images, image_hashes=raw, alternate_hashes=canonical, group_ids=raw)
    return images


def _balance_holdout(images: ImageDataset, is_held_out: Tensor, priorities: Tensor) -> Tensor:
    """Move whole groups so that a class of few groups is both trained on and held out.

    Args:
        images: The n images.
        is_held_out: The (n,) mask of the groups that their IDs select.
        priorities: (n,) values. The group with the lowest is the first to be held out.
    """
    is_grouped = expand_to_groups(images, images.group_ids != images.image_hashes)
    is_labeled = images.labels != NO_LABEL
    labels = images.labels
    class_sizes = labels[is_labeled].bincount()

    def count_classes(mask: Tensor) -> Tensor:
        return labels[mask & is_labeled].bincount(minlength=len(class_sizes))

    def iterate_groups(label: Tensor, *, descending: bool) -> Iterator[Tensor]:
        indices = (is_grouped & (labels == label)).nonzero()[:, 0]
        indices = indices[priorities[indices].argsort(descending=descending, stable=True)]
        for group_id in images.group_ids[indices].unique_consecutive():
            yield images.group_ids == group_id

    is_mostly_grouped = count_classes(is_grouped) > class_sizes / 2
    for label in (is_mostly_grouped & (count_classes(~is_held_out) == 0)).nonzero():
        is_held_out = is_held_out & ~next(iterate_groups(label, descending=True))
    for label in (is_mostly_grouped & (count_classes(is_held_out) == 0)).nonzero():
        if (is_held_out & (labels == label)).any():
            continue  # A group that was moved for another class has this one too.
        for is_member in iterate_groups(label, descending=False):
            if (count_classes(~(is_held_out | is_member))[count_classes(is_member) > 0] > 0).all():
                is_held_out = is_held_out | is_member
                break
    return is_held_out


def _select_test_groups(images: ImageDataset, data: DataConfig) -> Tensor:
    """Return the (n,) mask of the test split, with the unlabeled images in its groups."""
    is_labeled = images.labels != NO_LABEL
    if data.holdout_by == "position":
        sample = sample_stratified(images.labels[is_labeled], data.holdout, seed=0, min_remaining=1)
        return is_labeled.masked_scatter(is_labeled, sample)
    if is_labeled.sum() < min(_MIN_LABELS_FOR_HOLDOUT, int((~is_labeled).sum())):
        return expand_to_groups(images, is_labeled)  # These few labels are cross-validated.
    positions = hash_to_unit_interval(images.group_ids)
    is_held_out = expand_to_groups(images, is_labeled & (positions < data.holdout))
    return _balance_holdout(images, is_held_out, images.group_ids)


def _split_test(
    images: ImageDataset, data: DataConfig, seen: SeenImages
) -> tuple[ImageDataset, ImageDataset]:
    """Return the remaining images and the test split of `images` that have no separate test set."""
    is_labeled = images.labels != NO_LABEL
    is_held_out = _select_test_groups(images, data)
    is_seen = images.match_hashes(seen.hashes)
    if data.holdout_by == "group":
        is_copy = (
            find_copies(images, seen.drop_redundant_fingerprints(images).fingerprints) & ~is_seen
        )
        if is_copy.any():
            logger.info(f"{is_copy.sum():,} images are near duplicates of trained images")
        if (is_copy & is_labeled).sum() > is_labeled.sum() / 2:
            # The hashes of altered copies do not lead to the encoder's test split. What is left
            # after the trained images is that split.
            is_held_out = expand_to_groups(images, is_labeled)
        is_seen |= is_copy
    is_held_out &= ~expand_to_groups(images, is_seen)
    return images.select(~is_held_out), images.select(is_held_out & is_labeled)


def _split_validation(
    images: ImageDataset, data: DataConfig
) -> tuple[ImageDataset, ImageDataset | None]:
    """Return the remaining images and the validation split, or None if that is empty."""
    fraction = min(data.holdout, _MAX_VALIDATION_FRACTION)
    is_labeled = images.labels != NO_LABEL
    positions = hash_to_unit_interval(images.group_ids)
    is_held_out = expand_to_groups(images, is_labeled & (positions >= 1 - fraction))
    is_held_out = _balance_holdout(images, is_held_out, -images.group_ids)
    return images.select(~is_held_out), images.select(is_held_out & is_labeled) or None


def _remove_train_overlap(
    test: ImageDataset, trainval: ImageDataset, data: DataConfig, seen: SeenImages
) -> ImageDataset:
    """Remove the images that were trained on from a separate `test` set, or raise if many were."""
    is_trained = test.match_hashes(torch.cat([trainval.image_hashes, seen.hashes]))
    if data.holdout_by == "group":
        is_trained |= find_shared_named_groups(test, trainval)
        is_trained |= find_copies(test, trainval.fingerprints, trainval.labels)
        is_trained |= find_copies(test, seen.drop_redundant_fingerprints(trainval).fingerprints)
    overlap_count = int(is_trained.sum())
    if overlap_count > _MAX_OVERLAP_FRACTION * len(test):
        example = test.loader.source.get_name(int(test.rows[is_trained][0]))
        raise UserError(
            f"{overlap_count:,} of the {len(test):,} test images were also trained on, themselves "
            f"or through a near duplicate or a named group, such as {example}. Name others with "
            "data.val_path, or omit it to hold out whole groups"
        )
    if overlap_count:
        logger.warning(
            f"{overlap_count:,} test image(s) were also trained on, themselves or through a near "
            "duplicate or a named group, and do not score"
        )
    return test.select(~is_trained)


def _remove_exact_duplicates(images: ImageDataset) -> ImageDataset:
    """Return the first image with each hash, in hash order."""
    sorted_hashes, order = images.image_hashes.sort(stable=True)
    return images.select(order[sorted_hashes.diff(prepend=torch.tensor([-1])) > 0])


def create_splits(
    datasets: SourceDatasets,
    data: DataConfig,
    *,
    has_test_set: bool,
    validate: bool,
    seen: SeenImages,
) -> Splits:
    """Assign each image to a split.

    Args:
        datasets: The images that were read.
        data: The `data` section of the config. With `evaluate_on=holdout`, the validation split
            is returned as `Splits.test`, and the test split is not returned.
        has_test_set: Whether a separate test set exists, even if it was not read.
        validate: Whether to hold the validation split out of training.
        seen: The images that the encoder was already trained on.
    """
    by_hash = data.holdout_by != "position"
    num_classes = datasets.num_classes
    is_training = datasets.images.loader.crop_scale is not None
    trainval = _select_hash_kind(datasets.images, data, seen, is_training=is_training)
    if by_hash and not data.is_builtin:
        # In hash order, the batches do not depend on file names.
        trainval = trainval.select(trainval.image_hashes.argsort(stable=True))
    if data.holdout_by == "group" and num_classes and not data.is_builtin:
        trainval = assign_groups(trainval)

    test = None
    if datasets.test is not None:
        test = _select_hash_kind(datasets.test, data, seen, is_training=is_training)
        if not data.is_builtin:
            test = _remove_exact_duplicates(_remove_train_overlap(test, trainval, data, seen))
    elif num_classes and not (has_test_set and by_hash):
        trainval, test = _split_test(trainval, data, seen)
        if by_hash:
            test = _remove_exact_duplicates(test)
    if by_hash and data.evaluate_on == "holdout":
        train, validation = _split_validation(trainval, data)
        return Splits(train, train, validation, num_classes)

    train = trainval
    validation = None
    if by_hash and validate:
        train, validation = _split_validation(trainval, data)
    if num_classes and not test:
        logger.warning(
            "no labeled image is left to score: add images or groups, or name data.val_path"
        )
    return Splits(train, trainval, test or None, num_classes, validation)
