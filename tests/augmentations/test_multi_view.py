"""The batched augmentations, against those of torchvision and Pillow."""

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms
from torchvision.transforms.functional import adjust_hue, pil_to_tensor

from cdssl_plugin.augmentations.color import shift_hue
from cdssl_plugin.augmentations.geometry import crop_and_resize, sample_crop_boxes
from cdssl_plugin.augmentations.multi_view import MultiViewAugmentation
from cdssl_plugin.config.augmentations import CropConfig, ViewConfig
from tests.helpers import load_config
from tests.reference.views import (
    assert_same_distribution,
    assert_same_views,
    augment_copies,
    build_torchvision_transform,
    create_textured_image,
)

CROP_CONFIG = CropConfig(enabled=True, crop_min_scale=0.2)


def load_view_config(recipe, *arguments):
    return load_config("cdssl", [f"recipe={recipe}", *arguments]).augmentations[0]


@pytest.mark.parametrize("size", [12, 32, 45])
@pytest.mark.parametrize("box", [(0, 0, 32, 32), (3, 7, 20, 25), (20, 1, 9, 11)])
def test_crop_and_resize_equals_pillow_bicubic(box, size):
    top, left, height, width = box
    image = create_textured_image()
    crop = image.crop((left, top, left + width, top + height))
    expected = pil_to_tensor(crop.resize((size, size), Image.Resampling.BICUBIC))
    images = pil_to_tensor(image)[None].float().contiguous()
    resized = crop_and_resize(images, torch.tensor([box]).float(), size)[0]
    assert (resized - expected).abs().max() < 1.5  # Pillow rounds after each axis.


@pytest.mark.parametrize("shape", [(32, 32), (30, 45), (60, 40)])
def test_crop_boxes_have_the_distribution_of_torchvision(shape):
    torch.manual_seed(0)
    get_params = transforms.RandomResizedCrop.get_params
    image = torch.empty(1, *shape)
    expected = torch.tensor([get_params(image, (0.2, 1.0), (3 / 4, 4 / 3)) for _ in range(1500)])
    boxes = sample_crop_boxes(torch.tensor([shape] * 1500), CROP_CONFIG, torch.default_generator)
    assert_same_distribution(boxes, expected)


def test_hue_shift_equals_torchvision():
    images = torch.rand(7, 3, 9, 9, generator=torch.Generator().manual_seed(0))
    images[:, :, 0] = 0.5  # Gray pixels have no hue.
    images[:, 1, 1] = images[:, 2, 1]  # Green and blue are tied.
    turns = torch.linspace(-0.5, 0.5, 7)
    expected = [adjust_hue(image, turn.item()) for image, turn in zip(images, turns, strict=True)]
    shifted = shift_hue(images * 255, turns) / 255
    torch.testing.assert_close(shifted, torch.stack(expected), atol=1e-5, rtol=0)


@pytest.mark.parametrize("recipe", ["cifar10", "mnist", "digits", "imagenet100"])
def test_views_have_the_distribution_of_torchvision(recipe):
    view_config = load_view_config(recipe)
    image = create_textured_image().convert("L" if recipe in ("mnist", "digits") else "RGB")
    assert_same_views(image, view_config, build_torchvision_transform(view_config, 32))


def test_distribution_check_detects_another_brightness():
    transform = build_torchvision_transform(load_view_config("cifar10"), 32)
    other_config = load_view_config("cifar10", "augmentations.0.color_jitter.brightness=0.2")
    with pytest.raises(AssertionError):
        assert_same_views(create_textured_image(), other_config, transform)


def test_equalization_equals_pillow():
    view_config = ViewConfig(equalization={"prob": 1})
    image = create_textured_image()
    expected = build_torchvision_transform(view_config, 32)(image)
    assert (augment_copies(image, view_config, 1)[0] - expected).abs().max() < 0.01


def test_large_images_that_are_cropped_one_at_a_time_have_the_same_distribution():
    view_config = load_view_config("cifar10", "augmentations.0.vertical_flip.prob=0.5")
    transform = build_torchvision_transform(view_config, 32)
    assert_same_views(create_textured_image(100), view_config, transform, count=1500)


@pytest.mark.parametrize("shape", [(32, 224), (224, 32)])
def test_crops_cover_all_of_an_elongated_image(shape):
    generator = torch.Generator().manual_seed(0)
    boxes = sample_crop_boxes(torch.tensor([shape] * 2000), CROP_CONFIG, generator)
    assert boxes[:, :2].amin(dim=0).tolist() == [0, 0]
    assert (boxes[:, :2] + boxes[:, 2:]).amax(dim=0).tolist() == list(shape)
    assert len(boxes[:, 2:].unique(dim=0)) > 100


@pytest.mark.parametrize("size", [20, 120])
def test_channels_keep_their_order_in_views_of_several_sizes(size):
    view_config = load_view_config("cifar10", "augmentations.0.solarization.prob=0")
    augmentation = MultiViewAugmentation([(view_config, 16), (view_config, 16), (view_config, 8)])
    levels = np.arange(10, 110, 20)
    images = [np.broadcast_to(levels.astype(np.float16), (size, size, 5))] * 30
    batch = augmentation.create_batch(images, [0] * 30, torch.Generator().manual_seed(0))
    views = augmentation.apply_params(batch)
    assert [tuple(view.shape) for view in views] == [(30, 5, 16, 16)] * 2 + [(30, 5, 8, 8)]
    gains = views[2] / torch.tensor(levels).view(5, 1, 1)
    assert gains.std(dim=(1, 2, 3)).max() < 0.01  # Only brightness acts, equally on each channel.
    assert gains.mean(dim=(1, 2, 3)).std() > 0.1
