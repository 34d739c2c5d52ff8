"""The layout of arrays and tensors."""

import numpy as np
import pytest
import torch

from cdssl_plugin.data.sources import ImageSource
from cdssl_plugin.errors import UserError

CONTAINERS = {
    "array": lambda images: images,
    "tensor": torch.from_numpy,
    "array_list": list,
    "tensor_dataset": lambda images: torch.utils.data.TensorDataset(torch.from_numpy(images)),
    "nested_lists": np.ndarray.tolist,
}


def create_pixels(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, dtype=np.uint8)


def read_all(images, **options):
    source = ImageSource.from_images(images, **options)
    return np.stack([source.read(index)[0] for index in range(len(source))])


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 3, 1, 2)], ids=["last", "first"])
def test_evident_layout_is_read_in_any_container(container, axes):
    shapes = [(32, 32, 3), (20, 30, 1), (8, 12, 4), (30, 24, 13), (9, 9, 103), (4, 4, 3)]
    for shape in shapes:
        images = create_pixels(2, *shape)
        np.testing.assert_array_equal(
            read_all(CONTAINERS[container](images.transpose(axes))), images
        )


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("shape", [(16, 16, 16), (20, 30, 40), (3, 3, 50)])
def test_ambiguous_layout_requires_the_layout_argument(container, shape):
    images = create_pixels(2, *shape)
    with pytest.raises(UserError, match="layout=channels_first or layout=channels_last"):
        read_all(CONTAINERS[container](images))
    np.testing.assert_array_equal(
        read_all(CONTAINERS[container](images), layout="channels_first"),
        images.transpose(0, 2, 3, 1),
    )


def test_encoder_channel_count_settles_an_ambiguous_layout():
    images = create_pixels(2, 20, 30, 40)
    assert read_all(images, channel_count=40).shape == (2, 20, 30, 40)
    assert read_all(images, channel_count=20).shape == (2, 30, 40, 20)


@pytest.mark.parametrize(
    ("shape", "channel_count", "expected_shape"),
    [
        ((3, 20, 30), 3, (1, 20, 30, 3)),
        ((20, 30, 3), 3, (1, 20, 30, 3)),
        ((20, 30, 3), 1, (1, 20, 30, 3)),
        ((1, 20, 30), 3, (1, 20, 30, 1)),
        ((20, 30), 3, (1, 20, 30, 1)),
        ((13, 20, 30), 13, (1, 20, 30, 13)),
        ((20, 30, 13), 13, (1, 20, 30, 13)),
        ((13, 20, 30), 1, (13, 20, 30, 1)),
        ((28, 28, 28), None, (28, 28, 28, 1)),
    ],
)
def test_single_image_is_told_from_a_grayscale_batch(shape, channel_count, expected_shape):
    assert read_all(create_pixels(*shape), channel_count=channel_count).shape == expected_shape


@pytest.mark.parametrize(
    ("shape", "channel_count", "message"),
    [
        ((3, 20, 30), 1, "one image or 3 grayscale images"),
        ((4, 20, 30), 3, "one image or 4 grayscale images"),
        ((32, 32, 13), None, "one image or 32 grayscale images"),
        ((50, 784), 1, "one image or 50 flattened images"),
        ((50, 3072), None, "one image or 50 flattened images"),
        ((2, 5, 3, 8, 8), None, r"got \(2, 5, 3, 8, 8\)"),
        ((0, 8, 8, 3), None, "no images"),
    ],
)
def test_ambiguous_or_unsupported_array_shape_is_rejected(shape, channel_count, message):
    with pytest.raises(UserError, match=message):
        read_all(create_pixels(*shape), channel_count=channel_count)


def test_masked_values_become_nan():
    images = np.ma.masked_equal(create_pixels(2, 8, 8, 3).astype(np.int16), 7)
    assert images.mask.any()
    np.testing.assert_array_equal(np.isnan(read_all(images)), images.mask)
