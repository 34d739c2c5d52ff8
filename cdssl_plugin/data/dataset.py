"""Labeled and hashed images, cached in memory up to a limit."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import cycle, islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cdssl_plugin.augmentations.geometry import resize_image
from cdssl_plugin.data.decoding import ImageDecodeError
from cdssl_plugin.data.fingerprints import FINGERPRINT_SIZE, compute_fingerprints
from cdssl_plugin.data.hashing import hash_image, hash_raw_pixels
from cdssl_plugin.data.preprocessing import Preprocessing
from cdssl_plugin.data.sources import ImageSource
from cdssl_plugin.errors import UserError, format_list
from cdssl_plugin.utils.logging import create_progress_bar, logger
from cdssl_plugin.utils.workers import CAN_FORK, create_data_loader, resolve_num_workers

NO_LABEL = -1

_CACHE_ENTRY_OVERHEAD_BYTES = 300
_CACHE_SIZE_SAMPLE_COUNT = 4
_VALUES_PER_BATCH = 2**20
_MIN_BATCH_SIZE = 4
_MAX_BATCH_SIZE = 512
_MAX_LISTED_ERRORS = 100
# Larger images are fingerprinted one by one, so that a batch of them is never held in memory.
_MAX_BATCHED_FINGERPRINT_VALUES = 2**15


@dataclass(frozen=True)
class _ErrorCapturingDataset[T]:
    """A dataset that returns decoding errors, so that all of them can be reported at once."""

    load: Callable[[int], T]
    rows: Sequence[int]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> T | ImageDecodeError:
        try:
            return self.load(self.rows[index])
        except ImageDecodeError as error:
            return error


def report_decode_errors(errors: Sequence[ImageDecodeError], skip: bool, option: str) -> None:
    """Raise a `UserError` that lists `errors`, or log them if `skip` is true.

    Args:
        errors: One error for each unreadable image.
        skip: Whether to continue without these images.
        option: The name of the option that sets `skip`, for the message.
    """
    messages = [str(error) for error in errors]
    if not messages:
        return
    if not skip:
        raise UserError(
            f"{len(messages)} image(s) cannot be read:{format_list(messages, _MAX_LISTED_ERRORS)}\n"
            f"Repair or remove them, or pass {option}=true."
        )
    logger.warning(
        "skipping %d unreadable image(s):%s", len(messages), format_list(messages, len(messages))
    )


class CachedImage(NamedTuple):
    """The forms of one image that are held in memory.

    Attributes:
        train_image: The HWC image that training crops are taken from.
        eval_image: The evaluation crop, or None if it can be computed from `train_image`.
    """

    train_image: np.ndarray
    eval_image: np.ndarray | None

    @property
    def nbytes(self) -> int:
        byte_count = _CACHE_ENTRY_OVERHEAD_BYTES + self.train_image.nbytes
        if self.eval_image is not None and self.eval_image is not self.train_image:
            byte_count += self.eval_image.nbytes
        return byte_count


@dataclass(slots=True)
class _LoadedImage:
    """The result of the first read of an image. It holds either `pixels` or `fingerprint`."""

    image_hash: int
    raw_hash: int
    label: Hashable
    cached_image: CachedImage | None
    pixels: np.ndarray | None
    fingerprint: bytes = b""


def _add_fingerprints[T](results: list[T]) -> list[T]:
    """Replace the pixels of each loaded image in `results` with its fingerprint."""
    pending = [
        (result, result.pixels)
        for result in results
        if isinstance(result, _LoadedImage) and result.pixels is not None
    ]
    fingerprints = compute_fingerprints([pixels for _, pixels in pending]).numpy()
    for (result, _), fingerprint in zip(pending, fingerprints, strict=True):
        result.fingerprint = fingerprint.tobytes()  # Workers send bytes faster than arrays.
        result.pixels = None
    return results


@dataclass(frozen=True)
class ImageLoader:
    """Decode the images of a source and preprocess them for training or evaluation.

    Attributes:
        source: The images.
        preprocessing: The channels, value range and size that the encoder expects.
        crop_scale: Maps an image's height and width to the factor by which it is resized before
            training crops are taken. None if the images are only evaluated.
        requested_num_workers: The number of worker processes, or None to follow the CPU count.
        skip_corrupt: Whether to continue without unreadable images.
    """

    source: ImageSource
    preprocessing: Preprocessing
    crop_scale: Callable[[int, int], float] | None = None
    requested_num_workers: int | None = 0
    skip_corrupt: bool = False

    @property
    def num_workers(self) -> int:
        # Without fork, a worker cannot unpickle a Dataset class that a notebook defined.
        can_use_workers = CAN_FORK or isinstance(self.source.items, list)
        if self.source.is_decoded or not can_use_workers:
            return 0
        return resolve_num_workers(self.requested_num_workers)

    def _convert(self, pixels: np.ndarray, row: int) -> np.ndarray:
        """Convert `pixels` to the encoder's channels and value range."""
        try:
            return self.preprocessing.convert_channels_and_range(pixels)
        except ValueError as error:
            raise ImageDecodeError(f"{self.source.get_name(row)}: {error}") from None

    def _resize_for_crops(self, image: np.ndarray) -> np.ndarray:
        height, width, _ = image.shape
        scale = self.crop_scale(height, width) if self.crop_scale else 1
        return resize_image(image, math.ceil(scale * height), math.ceil(scale * width))

    def _create_cached_image(self, image: np.ndarray) -> CachedImage:
        if self.crop_scale is None and min(image.shape[:2]) > self.preprocessing.size:
            eval_image = self.preprocessing.resize_and_crop(image)
            return CachedImage(eval_image, eval_image)
        resized = self._resize_for_crops(image)
        return CachedImage(
            resized, None if resized is image else self.preprocessing.resize_and_crop(image)
        )

    def load_train_image(self, row: int) -> np.ndarray:
        """Load the HWC image that training crops of `row` are taken from."""
        pixels, _ = self.source.read(row)
        return self._resize_for_crops(self._convert(pixels, row))

    def load_eval_image(self, row: int) -> np.ndarray:
        """Load the HWC evaluation crop of `row`."""
        pixels, _ = self.source.read(row)
        return self.preprocessing.resize_and_crop(self._convert(pixels, row))

    def load_and_hash(self, row: int, cache_end_row: int) -> _LoadedImage:
        """Load and hash `row`, and prepare it for the cache if it is below `cache_end_row`."""
        pixels, label = self.source.read(row)
        image = self._convert(pixels, row)
        cached_image = self._create_cached_image(image) if row < cache_end_row else None
        raw_hash = hash_raw_pixels(pixels)
        image_hash = raw_hash if pixels.dtype == np.uint8 else hash_image(pixels)
        result = _LoadedImage(image_hash, raw_hash, label, cached_image, pixels)
        if pixels.size > _MAX_BATCHED_FINGERPRINT_VALUES:
            _add_fingerprints([result])
        return result

    def map_rows[T](
        self,
        load: Callable[[int], T],
        rows: Sequence[int],
        process_batch: Callable[[list], list] = list,
    ) -> Iterator[T | ImageDecodeError]:
        """Yield `load(row)`, or the error that it raised, for each of `rows` in order.

        Each batch of results passes through `process_batch` in the worker that loaded it.
        """
        values_per_image = self.preprocessing.size**2 * self.preprocessing.channels
        batch_size = _VALUES_PER_BATCH // values_per_image
        batch_size = max(_MIN_BATCH_SIZE, min(_MAX_BATCH_SIZE, batch_size))
        data_loader = create_data_loader(
            _ErrorCapturingDataset(load, rows),
            min(self.num_workers, len(rows) // batch_size),
            batch_size=batch_size,
            collate_fn=process_batch,
        )
        with create_progress_bar(total=len(rows), desc="Reading", unit="img", delay=1) as progress:
            for batch in data_loader:
                yield from batch
                progress.update(len(batch))


@dataclass(frozen=True)
class ImageDataset:
    """A selection of n images from a source.

    Attributes:
        loader: Decodes the images that are not cached, whenever they are needed.
        cache: The cached images, by row of the source.
        rows: The (n,) index of each image in the source.
        image_hashes: The (n,) hash of each image's pixels.
        alternate_hashes: The (n,) hashes of the other kind, `hash_raw_pixels` or `hash_image`,
            under which a checkpoint may know an image. They differ only if it is not 8-bit.
        labels: The (n,) class indices, with -1 for an unlabeled image.
        group_ids: The (n,) group of each image. A group is never divided between splits or
            folds. An image without near duplicates or a named group has its own hash as its ID.
        fingerprints: The (n, 16, 16) uint8 thumbnails by which near duplicates are recognized.
    """

    loader: ImageLoader
    cache: dict[int, CachedImage]
    rows: Tensor
    image_hashes: Tensor
    alternate_hashes: Tensor
    labels: Tensor
    group_ids: Tensor
    fingerprints: Tensor

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def is_streamed(self) -> bool:
        return any(row not in self.cache for row in self.rows.tolist())

    def select(self, indices: Tensor) -> "ImageDataset":
        """Return the images at `indices`, which is a boolean mask or a tensor of indices."""
        return replace(
            self,
            rows=self.rows[indices],
            image_hashes=self.image_hashes[indices],
            alternate_hashes=self.alternate_hashes[indices],
            labels=self.labels[indices],
            group_ids=self.group_ids[indices],
            fingerprints=self.fingerprints[indices],
        )

    def match_hashes(self, hashes: Tensor) -> Tensor:
        """Return the (n,) mask of the images that have one of `hashes`, of either kind."""
        return torch.isin(self.image_hashes, hashes) | torch.isin(self.alternate_hashes, hashes)

    def sample(self, max_count: int | None = None, *, labeled: bool = False) -> "ImageDataset":
        """Return a fixed random subset of up to `max_count` images, all labeled if `labeled`."""
        images = self.select(self.labels != NO_LABEL) if labeled else self
        if max_count is None or len(images) <= max_count:
            return images
        order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))
        return images.select(order[:max_count].sort().values)

    def _raise_unless_skipped(self, error: ImageDecodeError) -> None:
        if not self.loader.skip_corrupt:
            raise UserError(
                f"an image changed while it was in use: {error}\n"
                "Restore it, or continue without it with data.skip_corrupt=true."
            )

    def _load_for_crops(self, row: int) -> np.ndarray | None:
        if row in self.cache:
            return self.cache[row].train_image
        try:
            return self.loader.load_train_image(row)
        except ImageDecodeError as error:
            self._raise_unless_skipped(error)
            return None

    def load_training_batch(self, indices: Tensor) -> tuple[Sequence[np.ndarray], Sequence[int]]:
        """Return the HWC images and the labels of the training batch at `indices`.

        With `skip_corrupt`, other images of the batch replace those that became unreadable.
        """
        samples = []
        rows = self.rows[indices].tolist()
        for row, label in zip(rows, self.labels[indices].tolist(), strict=True):
            image = self._load_for_crops(row)
            if image is not None:
                samples.append((image, label))
        if not samples:
            raise UserError(f"a whole batch of {len(rows)} images can no longer be read")
        images, labels = zip(*islice(cycle(samples), len(rows)), strict=True)
        return images, labels

    def iterate_eval_images(self) -> Iterator[np.ndarray | None]:
        """Yield the HWC evaluation crops in order, with None for a skipped unreadable image."""
        rows = self.rows.tolist()
        streamed = self.loader.map_rows(
            self.loader.load_eval_image, [row for row in rows if row not in self.cache]
        )
        for row in rows:
            if row in self.cache:
                image, eval_image = self.cache[row]
                yield (
                    self.loader.preprocessing.resize_and_crop(image)
                    if eval_image is None
                    else eval_image
                )
            elif isinstance(result := next(streamed), ImageDecodeError):
                self._raise_unless_skipped(result)
                yield None
            else:
                yield result


def _estimate_cache_end_row(loader: ImageLoader, rows: Sequence[int], cache_bytes: float) -> int:
    """Estimate generously the first row that will not fit, so that few are resized in vain."""
    if not cache_bytes:
        return 0
    row_count = len(loader.source)
    samples = _ErrorCapturingDataset(partial(loader.load_and_hash, cache_end_row=row_count), rows)
    max_image_bytes = 1
    for index in range(0, len(rows), 1 + len(rows) // _CACHE_SIZE_SAMPLE_COUNT):
        sample = samples[index]
        if not isinstance(sample, ImageDecodeError) and sample.cached_image:
            max_image_bytes = max(max_image_bytes, sample.cached_image.nbytes)
    capacity = int(2 * cache_bytes / max_image_bytes)
    return rows[capacity] if capacity < len(rows) else row_count


def read_images(
    loader: ImageLoader, rows: Sequence[int], cache_bytes: float
) -> tuple[ImageDataset, list[Hashable]]:
    """Decode each image once, to hash and fingerprint it, and to cache it if it fits.

    Args:
        loader: The loader of the source.
        rows: Indices into the source, in ascending order.
        cache_bytes: The memory limit of the cache.

    Returns:
        The readable images, as yet unlabeled and ungrouped, and the source's label for each.
    """
    cache_end_row = _estimate_cache_end_row(loader, rows, cache_bytes)
    load = partial(loader.load_and_hash, cache_end_row=cache_end_row)
    readable_rows = []
    hashes = []
    raw_hashes = []
    labels = []
    fingerprints = bytearray()
    errors = []
    cache = {}
    for row, result in zip(rows, loader.map_rows(load, rows, _add_fingerprints), strict=True):
        if isinstance(result, ImageDecodeError):
            errors.append(result)
            continue
        readable_rows.append(row)
        hashes.append(result.image_hash)
        raw_hashes.append(result.raw_hash)
        labels.append(result.label)
        fingerprints += result.fingerprint
        if result.cached_image:
            cache_bytes -= result.cached_image.nbytes
            if cache_bytes >= 0:
                cache[row] = result.cached_image
    report_decode_errors(errors, loader.skip_corrupt and bool(readable_rows), "data.skip_corrupt")
    image_hashes = torch.tensor(hashes)
    fingerprint_values = torch.frombuffer(fingerprints, dtype=torch.uint8)
    images = ImageDataset(
        loader,
        cache,
        rows=torch.tensor(readable_rows),
        image_hashes=image_hashes,
        alternate_hashes=torch.tensor(raw_hashes),
        labels=torch.full_like(image_hashes, NO_LABEL),
        group_ids=image_hashes,
        fingerprints=fingerprint_values.view(-1, FINGERPRINT_SIZE, FINGERPRINT_SIZE),
    )
    return images, labels
