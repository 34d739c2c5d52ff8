"""Delivery of training batches to the device: from images stored there, or through workers."""

import math
from collections.abc import Generator

import numpy as np
import torch
from torch import Tensor

from cdssl_plugin.augmentations.multi_view import Batch
from cdssl_plugin.data.batches import BatchDataset, raise_if_error
from cdssl_plugin.utils.workers import CAN_FORK, create_data_loader

_MAX_DEVICE_MEMORY_FRACTION = 0.25
_MAX_PADDING_RATIO = 16
# A worker crops a large image as fast as the device, whose cost grows with the padded area.
_MAX_PIXELS_IF_WORKERS_SUFFICE = 256**2
_SUFFICIENT_WORKER_COUNT = 8
_MAX_DEVICE_CROP_PIXELS = 768**2


def _copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy `tensor` without making the host wait for a CUDA device."""
    if device.type != "cuda":
        return tensor.to(device)
    return tensor.pin_memory().to(device, non_blocking=True)


def _get_padded_shape(images: list[np.ndarray]) -> tuple[int, ...]:
    """Return the (height, width, channels) that holds each of `images`."""
    shapes = {image.shape for image in images}
    height, width, channels = np.max(list(shapes), axis=0).tolist()
    # A batch of exactly the view's size would be taken as needing no crop, so mixed sizes get
    # one more row.
    return height + (len(shapes) > 1), width, channels


class DeviceBatches:
    """Batches from images that are stored on the device, padded to one shape.

    The parameters are sampled on the CPU, so the views are those of `dataset` up to rounding.

    Args:
        dataset: Selects the images and seeds the parameters of each batch.
        images: All images of `dataset`, each of shape (height, width, channels).
        device: Where the images are stored.
    """

    def __init__(
        self, dataset: BatchDataset, images: list[np.ndarray], device: torch.device
    ) -> None:
        self._dataset = dataset
        self._device = device
        self._image_shapes = torch.tensor([image.shape[:2] for image in images])
        pixels = np.zeros((len(images), *_get_padded_shape(images)), images[0].dtype)
        for padded_image, image in zip(pixels, images, strict=True):
            padded_image[: image.shape[0], : image.shape[1]] = image
        self._pixels = torch.from_numpy(pixels).to(device)

    def __getitem__(self, batch_index: int) -> Batch:
        indices = self._dataset.get_sample_indices(batch_index)
        params = self._dataset.augmentation.sample_params(
            self._image_shapes[indices],
            self._dataset.images.labels[indices],
            self._dataset.create_generator(batch_index),
        )
        pixels = self._pixels.index_select(0, _copy_to_device(indices, self._device))
        return Batch(pixels, _copy_to_device(params, self._device))


def _is_device_storage_faster(images: list[np.ndarray], worker_count: int, free_bytes: int) -> bool:
    shape = _get_padded_shape(images)
    padded_bytes = len(images) * math.prod(shape) * images[0].itemsize
    has_enough_workers = worker_count >= _SUFFICIENT_WORKER_COUNT
    max_pixels = _MAX_PIXELS_IF_WORKERS_SUFFICE if has_enough_workers else _MAX_DEVICE_CROP_PIXELS
    return (
        shape[0] * shape[1] <= max_pixels
        and padded_bytes <= _MAX_DEVICE_MEMORY_FRACTION * free_bytes
        and padded_bytes <= _MAX_PADDING_RATIO * sum(image.nbytes for image in images)
    )


def _get_worker_count(dataset: BatchDataset, device: torch.device) -> int:
    """Return the workers of one rank. They decode streamed images, and crop while a GPU trains."""
    if not (dataset.images.is_streamed or (device.type != "cpu" and CAN_FORK)):
        return 0
    return math.ceil(dataset.images.loader.num_workers / dataset.world_size)


def _iterate_worker_batches(
    dataset: BatchDataset, batch_indices: range, worker_count: int, device: torch.device
) -> Generator[Batch]:
    is_cuda = device.type == "cuda"
    loader = create_data_loader(
        dataset, worker_count, batch_size=None, sampler=batch_indices, pin_memory=is_cuda
    )
    for batch in map(raise_if_error, loader):
        yield Batch(*(tensor.to(device, non_blocking=is_cuda) for tensor in batch))


def iterate_device_batches(
    dataset: BatchDataset, batch_indices: range, device: torch.device
) -> Generator[Batch]:
    """Return a generator of the batches `batch_indices` on `device`."""
    worker_count = _get_worker_count(dataset, device)
    if device.type == "cuda" and not dataset.images.is_streamed:
        images = list(dataset.images.load_training_batch(torch.arange(len(dataset.images)))[0])
        if _is_device_storage_faster(images, worker_count, torch.cuda.mem_get_info(device)[0]):
            device_batches = DeviceBatches(dataset, images, device)
            return (device_batches[batch_index] for batch_index in batch_indices)
    return _iterate_worker_batches(dataset, batch_indices, worker_count, device)
