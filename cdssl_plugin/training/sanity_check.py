"""A forward pass on two images of noise, which finds an invalid config before data is read."""

import numpy as np
import torch
from torch import Tensor

from cdssl_plugin.config.schema import Config
from cdssl_plugin.models.encoder import Encoder
from cdssl_plugin.models.factory import build_augmentation
from cdssl_plugin.training.module import PretrainingModule
from cdssl_plugin.training.optimizers import build_optimizer
from cdssl_plugin.utils.seeding import fork_rng_with_seed

_IMAGE_COUNT = 2


@torch.no_grad()
def run_sanity_check(config: Config, encoder: Encoder) -> dict[str, Tensor]:
    """Embed, compute the loss and build the optimizer on the CPU, and return the state dict.

    Any exception of the model, the method or the optimizer propagates.
    """
    size = encoder.preprocessing.size
    shape = (_IMAGE_COUNT, size, size, encoder.preprocessing.channels)
    images = list(np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8))
    with fork_rng_with_seed(0):
        encoder.embed_preprocessed(images, _IMAGE_COUNT, torch.device("cpu"))
        module = PretrainingModule(config, encoder, _IMAGE_COUNT)
        augmentation = build_augmentation(config, encoder)
        batch = augmentation.create_batch(images, [-1] * _IMAGE_COUNT, torch.Generator())
        inputs = [encoder.normalize(view) for view in augmentation.apply_params(batch)]
        target_shape = (_IMAGE_COUNT, config.method_kwargs["proj_output_dim"])
        targets = [torch.randn(target_shape) for _ in inputs if config.teacher]
        module(inputs, batch.labels, targets)
        build_optimizer(config, *module.get_parameter_lists())
    return module.state_dict()
