"""A comparison between the distributions of two augmentations of one image."""

import numpy as np
import torch
from lightly.transforms import GaussianBlur, RandomSolarization
from PIL import Image
from scipy.stats import ks_2samp
from torchvision import transforms
from torchvision.transforms import InterpolationMode

from cdssl_plugin.augmentations.multi_view import MultiViewAugmentation
from tests.helpers import create_image

MAX_KS_DISTANCE = 0.07


def create_textured_image(size=32):
    noise = np.random.default_rng(0).integers(-25, 25, (size, size, 3))
    pixels = np.asarray(create_image(size=(size, size))) + noise
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def augment_copies(image, view_config, count):
    """Augment `count` copies as one batch, in which shared parameters would show as no spread."""
    augmentation = MultiViewAugmentation([(view_config, 32)])
    images = [np.atleast_3d(np.asarray(image))] * count
    batch = augmentation.create_batch(images, [0] * count, torch.Generator().manual_seed(0))
    return augmentation.apply_params(batch)[0]


def build_torchvision_transform(view_config, size):
    """Return `view_config` as transforms of torchvision and lightly, for one Pillow image."""
    crop = view_config.rrc
    affine = view_config.affine
    jitter = view_config.color_jitter
    if crop.enabled:
        scale = (crop.crop_min_scale, crop.crop_max_scale)
        steps = [transforms.RandomResizedCrop(size, scale, interpolation=InterpolationMode.BICUBIC)]
    else:
        steps = [transforms.Resize(size, InterpolationMode.BICUBIC), transforms.CenterCrop(size)]
    if affine.degrees or affine.translate:
        translate = (affine.translate, affine.translate)
        steps.append(
            transforms.RandomAffine(
                affine.degrees, translate, interpolation=InterpolationMode.BILINEAR
            )
        )
    strengths = (jitter.brightness, jitter.contrast, jitter.saturation, jitter.hue)
    optional_steps = [
        (jitter, lambda p: transforms.RandomApply([transforms.ColorJitter(*strengths)], p)),
        (view_config.grayscale, transforms.RandomGrayscale),
        (view_config.gaussian_blur, lambda p: GaussianBlur(prob=p, sigmas=(0.1, 2))),
        (view_config.solarization, RandomSolarization),
        (view_config.equalization, transforms.RandomEqualize),
        (view_config.horizontal_flip, transforms.RandomHorizontalFlip),
        (view_config.vertical_flip, transforms.RandomVerticalFlip),
    ]
    steps += [create_step(config.prob) for config, create_step in optional_steps if config.prob]
    return transforms.Compose([*steps, transforms.PILToTensor()])


def compute_view_statistics(views):
    """Return the brightness, contrast, saturation, sharpness and layout of each view."""
    views = views.float()
    gray = views.mean(dim=1)
    return torch.stack(
        [
            *views.mean(dim=(2, 3)).T,
            gray.std(dim=(1, 2)),
            (views.amax(dim=1) - views.amin(dim=1)).mean(dim=(1, 2)),
            gray.diff(dim=2).abs().mean(dim=(1, 2)),
            (gray[:, :, :16] - gray[:, :, 16:]).mean(dim=(1, 2)),
            (gray[:, :16] - gray[:, 16:]).mean(dim=(1, 2)),
        ],
        dim=1,
    )


def assert_same_distribution(samples, expected_samples):
    for index, columns in enumerate(zip(samples.T, expected_samples.T, strict=True)):
        distance = ks_2samp(*(column.numpy() for column in columns)).statistic
        assert distance < MAX_KS_DISTANCE, (index, distance)


def assert_same_views(image, view_config, transform, count=2500):
    """Compare `view_config` with a `transform` that returns one view with values from 0 to 255."""
    torch.manual_seed(0)
    np.random.seed(0)
    expected_views = torch.stack([transform(image) for _ in range(count)])
    views = augment_copies(image, view_config, count)
    assert_same_distribution(
        compute_view_statistics(views), compute_view_statistics(expected_views)
    )
