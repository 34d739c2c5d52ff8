"""The inputs of a command, each opened and read once."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import xxhash
from torch import Tensor, nn

from cdssl_plugin.augmentations.geometry import compute_cache_scale
from cdssl_plugin.augmentations.multi_view import MultiViewAugmentation
from cdssl_plugin.config.schema import Config, DataConfig
from cdssl_plugin.data.alignment import align_test_source
from cdssl_plugin.data.dataset import ImageLoader
from cdssl_plugin.data.fingerprints import NO_FINGERPRINTS
from cdssl_plugin.data.labels import GroupInput, LabelInput
from cdssl_plugin.data.preprocessing import Preprocessing
from cdssl_plugin.data.reading import read_datasets
from cdssl_plugin.data.sources import ImageInput, ImageSource, get_source_key
from cdssl_plugin.data.splits import (
    NO_IMAGE_HASHES,
    SeenImages,
    Splits,
    create_splits,
    hash_to_unit_interval,
)
from cdssl_plugin.data.statistics import DatasetStats
from cdssl_plugin.errors import UserError


def _hash_tensor(values: Tensor) -> int:
    return xxhash.xxh3_64_intdigest(values.numpy().tobytes())


@dataclass
class DataModule:
    """Open, measure and split the images of a command, and cache the latest result of each step.

    The attributes are the inputs that came as Python objects. The config names the others.

    Attributes:
        images: The training images, in place of `data.train_path`.
        labels: The labels of `images`.
        test_images: The test images, in place of `data.val_path`.
        module: A user-supplied backbone.
        include_unlabeled: Whether to read the extra unlabeled images of a built-in dataset.
        groups: The group of each of `images`, such as a patient ID.
        teacher: A user-supplied teacher.
    """

    images: ImageInput = None
    labels: LabelInput = None
    test_images: ImageInput = None
    module: nn.Module | None = None
    include_unlabeled: bool = True
    groups: GroupInput = None
    teacher: nn.Module | None = None
    _cache: dict[str, tuple[object, Any]] = field(default_factory=dict, repr=False)

    def _get_or_create[T](self, name: str, key: object, create: Callable[[], T]) -> T:
        """Return the value cached as `name` if it was created for `key`, or else replace it."""
        if name not in self._cache or self._cache[name][0] != key:
            self._cache.pop(name, None)  # Free the old value before the new one is created.
            self._cache[name] = (key, create())
        return self._cache[name][1]

    def _open_source(self, data: DataConfig, *, train: bool) -> ImageSource | None:
        return ImageSource.from_config(
            data,
            train=train,
            unlabeled=self.include_unlabeled,
            images=self.images if train else self.test_images,
            labels=self.labels,
            groups=self.groups,
        )

    def _open_test_source(self, data: DataConfig) -> ImageSource | None:
        """Open the separate test set, if there is one and it is to be scored."""
        if data.evaluate_on != "test" or data.no_labels:
            return None
        source = self._open_source(data, train=False)
        return source and align_test_source(source, self.get_source(data))

    def _has_test_set(self, data: DataConfig) -> bool:
        return data.is_builtin or data.val_path is not None or self.test_images is not None

    def get_source(self, data: DataConfig) -> ImageSource:
        """Return the source of the training images."""
        key = get_source_key(data)
        source = self._get_or_create("source", key, lambda: self._open_source(data, train=True))
        if source is None:
            raise UserError("data.train_path is not set: pass the images with data.train_path=DIR")
        return source

    def replace_source(self, data: DataConfig, source: ImageSource) -> None:
        """Make `get_source(data)` return `source` from now on."""
        self._cache["source"] = (get_source_key(data), source)

    def get_statistics(self, data: DataConfig) -> DatasetStats:
        """Return the statistics of the training images, without those in the test split."""
        test_fraction = 0 if self._has_test_set(data) or data.no_labels else data.holdout

        def is_outside_test_split(image_hash: int) -> bool:
            return hash_to_unit_interval(image_hash) >= test_fraction

        return self._get_or_create(
            "statistics",
            (get_source_key(data), test_fraction),
            lambda: DatasetStats(self.get_source(data), is_outside_test_split),
        )

    def get_splits(
        self,
        config: Config,
        preprocessing: Preprocessing,
        augmentation: MultiViewAugmentation | None = None,
        seen_hashes: Tensor = NO_IMAGE_HASHES,
        seen_fingerprints: Tensor | None = None,
    ) -> Splits:
        """Read the images and split them.

        Args:
            config: The config of the run.
            preprocessing: The channels, value range and size that the encoder expects.
            augmentation: The training augmentation, or None if the images are only evaluated.
            seen_hashes: The (m,) hashes of images that the encoder was already trained on.
            seen_fingerprints: The (k, 16, 16) fingerprints of such images, in any order.
        """
        data = config.data
        validate = bool(augmentation and config.adapt.enabled)
        fingerprints = NO_FINGERPRINTS if seen_fingerprints is None else seen_fingerprints

        def load_splits() -> Splits:
            crop_scale = partial(compute_cache_scale, augmentation.views) if augmentation else None
            loader = ImageLoader(
                self.get_source(data),
                preprocessing,
                crop_scale,
                data.num_workers,
                data.skip_corrupt,
            )
            test_source = self._open_test_source(data)
            has_test_set = self._has_test_set(data)
            return create_splits(
                read_datasets(loader, test_source, data, config.seed, has_test_set=has_test_set),
                data,
                has_test_set=has_test_set,
                validate=validate,
                seen=SeenImages(seen_hashes, fingerprints),
            )

        fraction_seed = config.seed if data.fraction else None
        seen_key = (_hash_tensor(seen_hashes), _hash_tensor(fingerprints))
        key = (data, preprocessing, augmentation, validate, fraction_seed, seen_key)
        return self._get_or_create("splits", key, load_splits)
