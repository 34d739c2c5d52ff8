"""Encoders and images for the tests of this package, built without training."""

import numpy as np
import torch

from cdssl_plugin.config.layers import ConfigLayers
from cdssl_plugin.data.sources import ImageSource
from cdssl_plugin.data.statistics import DatasetStats
from cdssl_plugin.models.factory import build_encoder
from tests.helpers import create_image


def create_images(count, width=16, height=16):
    """Return uint8 images of shape (count, height, width, 3) that span the whole range."""
    images = np.stack([create_image(index, index, (width, height)) for index in range(count)])
    images[0, 0, 0] = 0
    images[0, 0, 1] = 255
    return images


def build_test_encoder(images, name="small_cnn", overrides=None, initial_encoder=None):
    """Return the encoder that a run on `images` would start from."""
    overrides = {"recipe": "custom", "backbone.name": name, **(overrides or {})}
    return build_encoder(
        ConfigLayers.from_overrides(overrides).to_config(),
        DatasetStats(ImageSource.from_images(images)),
        initial_encoder,
        pretrained=initial_encoder is not None,
        is_size_configured="data.image_size" in overrides,
    )


def perturb_weights(model):
    """Change every tensor from its initial value, as training would."""
    generator = torch.Generator().manual_seed(1)
    for value in model.state_dict().values():
        if value.is_floating_point():
            value.add_(0.02 * torch.rand(value.shape, generator=generator))
    return model.eval()
