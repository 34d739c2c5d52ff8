"""The augmentation pipeline, with the distribution of solo-learn's for the same keys.

Parameters are sampled on the CPU and applied on the training device, so every device sees the
same views.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Generator, Tensor
from torchvision.transforms.v2.functional import equalize

from cdssl_plugin.augmentations.color import (
    JITTER_PARAM_COUNT,
    apply_color_jitter_,
    apply_masked_,
    rgb_to_grayscale,
)
from cdssl_plugin.augmentations.geometry import (
    apply_affine,
    crop_and_resize,
    resize_image,
    sample_crop_boxes,
    scale_uniform,
)
from cdssl_plugin.config.augmentations import ViewConfig

_MIN_BLUR_SIGMA = 0.1
_MAX_BLUR_SIGMA = 2.0
_CPU_CHUNK_VALUE_COUNT = 2**20  # A chunk of this many values stays in the processor's cache.
_MAX_BATCHED_CROP_EDGE = 96  # A CPU crops larger images faster one at a time.
# The columns of `Batch.params`: label, crop box, affine, color jitter, blur sigma, and one sample
# for each of `_OPTIONAL_TRANSFORMS`.
_PARAM_SIZES = (1, 4, 3, JITTER_PARAM_COUNT, 1, 6)
_LABEL_COLUMN = 0
_BOX_COLUMNS = slice(1, 5)


class Batch(NamedTuple):
    """A batch before augmentation, as two tensors, so that it reaches a device in two copies.

    Attributes:
        pixels: Either whole images of shape (batch, height, width, channels), or a flat tensor
            with the resized crops of all views.
        params: The labels and the augmentation parameters, of shape (views, batch, columns).
    """

    pixels: Tensor
    params: Tensor

    @property
    def labels(self) -> Tensor:
        return self.params[0, :, _LABEL_COLUMN].long()


def _apply_gaussian_blur(images: Tensor, sigmas: Tensor) -> Tensor:
    """Blur along both axes, as products with each image's own kernel matrix."""
    axis = torch.arange(images.shape[-1], device=images.device)
    weights = (-0.5 * ((axis[:, None] - axis) / sigmas.view(-1, 1, 1, 1)) ** 2).softmax(dim=-1)
    return weights @ images @ weights.mT


# These follow the color jitter, in this order. Each takes the images and their blur sigmas.
_OPTIONAL_TRANSFORMS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "grayscale": lambda images, _: rgb_to_grayscale(images).expand_as(images),
    "gaussian_blur": _apply_gaussian_blur,
    "solarization": lambda images, _: torch.minimum(images, 255 - images),
    "equalization": lambda images, _: equalize(images.round().clamp(0, 255).byte()).float(),
    "horizontal_flip": lambda images, _: images.flip(3),
    "vertical_flip": lambda images, _: images.flip(2),
}


def _augment_view(
    images: Tensor, config: ViewConfig, size: int, params: Tensor, needs_crop: bool
) -> Tensor:
    """Return one view of `images`, which have the shape (batch, height, width, channels)."""
    _, boxes, affine_params, jitter_params, sigma_samples, samples = params.split(_PARAM_SIZES, 1)
    images = images.permute(0, 3, 1, 2).to(
        torch.float32, memory_format=torch.contiguous_format, copy=True
    )
    if needs_crop:
        images = crop_and_resize(images, boxes, size)
    if config.affine.degrees or config.affine.translate:
        images = apply_affine(images, config.affine, affine_params)
    if config.color_jitter.prob:
        apply_color_jitter_(images, config.color_jitter, jitter_params)
    sigmas = scale_uniform(_MIN_BLUR_SIGMA, _MAX_BLUR_SIGMA, sigma_samples)
    for column, (name, transform) in enumerate(_OPTIONAL_TRANSFORMS.items()):
        if probability := getattr(config, name).prob:
            apply_masked_(images, samples[:, column] < probability, transform, sigmas)
    return images


@dataclass(frozen=True)
class MultiViewAugmentation:
    """Makes several augmented views of each image in a batch.

    Attributes:
        views: The config and the size in pixels of each view.
    """

    views: Sequence[tuple[ViewConfig, int]]

    def sample_params(self, image_shapes: Tensor, labels: Tensor, generator: Generator) -> Tensor:
        """Sample `Batch.params` for `image_shapes` of shape (batch, 2) and `labels` of (batch,)."""
        params = torch.rand(len(self.views), len(labels), sum(_PARAM_SIZES), generator=generator)
        params[..., _LABEL_COLUMN] = labels
        for view_params, (config, _) in zip(params, self.views, strict=True):
            view_params[:, _BOX_COLUMNS] = sample_crop_boxes(image_shapes, config.rrc, generator)
        return params

    def create_batch(
        self, images: Sequence[np.ndarray], labels: Sequence[int], generator: Generator
    ) -> Batch:
        """Sample the parameters, and crop the images unless they are small and of one shape.

        Args:
            images: Arrays of shape (height, width, channels), with values from 0 to 255.
            labels: The class of each image, or -1.
            generator: The source of randomness.
        """
        shapes = np.array([image.shape[:2] for image in images])
        params = self.sample_params(torch.from_numpy(shapes), torch.tensor(labels), generator)
        if (shapes == shapes[0]).all() and shapes.max() <= _MAX_BATCHED_CROP_EDGE:
            return Batch(torch.from_numpy(np.stack(images)), params)
        crops = []
        for view_params, (_, size) in zip(params, self.views, strict=True):
            boxes = view_params[:, _BOX_COLUMNS].long().tolist()
            for image, (top, left, height, width) in zip(images, boxes, strict=True):
                crop = image[top : top + height, left : left + width]
                crops.append(resize_image(crop, size, size).ravel())
        return Batch(torch.from_numpy(np.concatenate(crops)), params)

    def _split_crops(self, batch: Batch) -> list[Tensor]:
        """Return each view's part of flat crops, of shape (batch, size, size, channels)."""
        sizes = [size for _, size in self.views]
        values_per_pixel = len(batch.pixels) // sum(size**2 for size in sizes)
        parts = batch.pixels.split([values_per_pixel * size**2 for size in sizes])
        image_count = batch.params.shape[1]
        return [
            part.view(image_count, size, size, -1) for part, size in zip(parts, sizes, strict=True)
        ]

    def apply_params(self, batch: Batch) -> list[Tensor]:
        """Return each view as floats from 0 to 255, of shape (batch, channels, size, size)."""
        is_cropped = batch.pixels.ndim == 1
        sources = self._split_crops(batch) if is_cropped else [batch.pixels] * len(self.views)
        views = []
        for images, params, (config, size) in zip(sources, batch.params, self.views, strict=True):
            has_view_size = images.shape[1:3] == (size, size)
            needs_crop = not is_cropped and (config.rrc.enabled or not has_view_size)
            chunk_size = len(images)
            if images.is_cpu:
                chunk_size = max(1, _CPU_CHUNK_VALUE_COUNT // images[0].numel())
            chunks = [
                _augment_view(image_chunk, config, size, param_chunk, needs_crop)
                for image_chunk, param_chunk in zip(
                    images.split(chunk_size), params.split(chunk_size), strict=True
                )
            ]
            views.append(torch.cat(chunks) if len(chunks) > 1 else chunks[0])
        return views
