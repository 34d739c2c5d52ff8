"""Batches from images on the device equal the batches that workers deliver."""

import pytest
import torch

from cdssl_plugin.data.batches import BatchDataset
from cdssl_plugin.data.device_batches import DeviceBatches
from cdssl_plugin.models.factory import build_augmentation
from tests.helpers import resolve_test_run, write_image_folder


@pytest.mark.parametrize(
    ("sizes", "tolerance"), [([(20, 20)], 1e-3), ([(30, 20), (20, 36), (16, 16)], 4)]
)
@pytest.mark.parametrize("crop", [True, False])
def test_device_batches_give_the_views_of_cpu_batches(sizes, tolerance, crop, monkeypatch):
    for index, size in enumerate(sizes):
        write_image_folder(f"images/{index}", "ab", 8, size)
    spec = resolve_test_run(
        "images",
        "data.no_labels=true",
        "data.image_size=16",
        f"augmentations.0.rrc.enabled={crop}",
        "augmentations.0.gaussian_blur.prob=0.5",
    )
    images = spec.splits.train
    augmentation = build_augmentation(spec.config, spec.initial_encoder)
    dataset = BatchDataset(images, augmentation, 16, 1, seed=3)
    expected_batch = dataset.get_batch(5)
    expected_views = augmentation.apply_params(expected_batch)

    all_images, _ = images.load_training_batch(torch.arange(len(images)))
    batch = DeviceBatches(dataset, list(all_images), torch.device("cpu"))[5]
    assert torch.equal(batch.params, expected_batch.params)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)  # Selects the dense operations of a GPU.
    # Images of mixed sizes are cropped in 8 bits on a CPU, so they differ by rounding.
    views = augmentation.apply_params(batch)
    torch.testing.assert_close(views, expected_views, atol=tolerance, rtol=0)
