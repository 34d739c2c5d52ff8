"""Data-dependent initialization of `fast_cnn`: its whitening stem and its mean embedding."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import unfold

from cdssl_plugin.data.dataset import ImageDataset
from cdssl_plugin.loss.distributed import all_gather_with_grad
from cdssl_plugin.models.encoder import Encoder
from cdssl_plugin.models.networks import FastCNN

_MAX_SAMPLE_COUNT = 1000
_MAX_PATCH_VALUES = 2**24
_EIGENVALUE_EPSILON = 0.01


@torch.no_grad()
def initialize_whitening_stem(stem: nn.Conv2d, inputs: Tensor) -> None:
    """Set `stem` to the leading whitened principal components of patches, and their negatives.

    Args:
        stem: Convolution with a bias.
        inputs: Normalized images of shape (n, channels, height, width).
    """
    patch_size = stem.kernel_size[0]
    patches = unfold(inputs.float().cpu(), patch_size, stride=patch_size)
    patches = patches.transpose(1, 2).flatten(0, 1).double()
    mean = patches.mean(dim=0)
    covariance = (patches - mean).T @ (patches - mean) / len(patches)
    eigenvalues, eigenvectors = torch.linalg.eigh(covariance)
    component_count = min(stem.out_channels // 2, patches.shape[1])
    scales = (eigenvalues[-component_count:] + _EIGENVALUE_EPSILON).sqrt()
    filters = (eigenvectors[:, -component_count:] / scales).T
    filters = torch.cat([filters, -filters])
    assert stem.bias is not None
    stem.weight.copy_(filters.view(stem.weight.shape))
    stem.bias.copy_(-filters @ mean)


class _WhiteningHook:
    """Forward pre-hook that initializes a stem once. A deep copy of the stem gets its own state."""

    def __init__(self) -> None:
        self.is_done = False

    def __call__(self, stem: nn.Conv2d, inputs: tuple[Tensor]) -> None:
        if self.is_done or not stem.training:
            return
        if not stem.weight.any():  # nonzero weights come from a checkpoint
            initialize_whitening_stem(stem, all_gather_with_grad(inputs[0]))
        self.is_done = True


def whiten_on_first_batch(network: FastCNN) -> None:
    """Initialize the stem from the first training batch, gathered from all ranks.

    solo-learn builds the backbone before any images are available.
    """
    nn.init.zeros_(network.stem.weight)
    network.stem.register_forward_pre_hook(_WhiteningHook())


def _sample_eval_images(images: ImageDataset, max_count: int) -> list[np.ndarray]:
    return [image for image in images.sample(max_count).iterate_eval_images() if image is not None]


def fit_feature_mean(encoder: Encoder, images: ImageDataset, device: torch.device) -> None:
    """Center the embeddings of a `fast_cnn` on `images`. Other backbones are left unchanged."""
    network = encoder.backbone
    if not isinstance(network, FastCNN):
        return
    sample = _sample_eval_images(images, _MAX_SAMPLE_COUNT)
    mean = encoder.embed_preprocessed(sample, len(sample), device).mean(dim=0)
    network.centre += mean.to(network.centre.device)


def initialize_from_data(encoder: Encoder, images: ImageDataset, device: torch.device) -> None:
    """Initialize a `fast_cnn` from a fixed sample of `images`, identically on every rank."""
    network = encoder.backbone
    if not isinstance(network, FastCNN):
        return
    values_per_image = encoder.preprocessing.size**2 * encoder.preprocessing.channels
    sample_count = max(2, min(_MAX_SAMPLE_COUNT, _MAX_PATCH_VALUES // values_per_image))
    pixels = torch.from_numpy(np.stack(_sample_eval_images(images, sample_count)))
    initialize_whitening_stem(network.stem, encoder.normalize(pixels.permute(0, 3, 1, 2)))
    fit_feature_mean(encoder, images, device)
