"""Training batches are a function of the seed, the batch index and the rank."""

import numpy as np
import torch

from cdssl_plugin.augmentations.geometry import sample_crop_boxes
from cdssl_plugin.data.batches import BatchDataset
from cdssl_plugin.models.factory import build_augmentation
from tests.helpers import resolve_test_run, write_image_folder


def create_batches(image_directory, *arguments, rank=0):
    spec = resolve_test_run(image_directory, "data.no_labels=true", *arguments)
    augmentation = build_augmentation(spec.config, spec.initial_encoder)
    return BatchDataset(spec.splits.train, augmentation, 7, 3, seed=0, rank=rank, world_size=2)


def test_cached_and_streamed_images_give_equal_and_sharp_views():
    write_image_folder("images", ["a"], 21, size=(300, 90))
    write_image_folder("images", ["b"], 21, size=(40, 23))
    cached = create_batches("images", "data.image_size=16")
    streamed = create_batches("images", "data.image_size=16", "data.memory_gb=0")
    assert (cached.images.is_streamed, streamed.images.is_streamed) == (False, True)
    torch.testing.assert_close(cached[1], streamed[1], rtol=0, atol=0)
    np.testing.assert_array_equal(
        list(cached.images.iterate_eval_images()), list(streamed.images.iterate_eval_images())
    )
    shapes = torch.tensor([cached.images.cache[0].train_image.shape[:2]] * 1000)
    assert shapes[0, 0] < 45
    view_config, _ = cached.augmentation.views[0]
    boxes = sample_crop_boxes(shapes, view_config.rrc, torch.Generator())
    assert (boxes[:, 2:].prod(dim=1) < 15.5**2).float().mean() < 0.01  # Few crops are enlarged.


def test_batches_are_repeatable_and_differ_between_views_epochs_and_ranks(image_directory):
    ranks = [create_batches(image_directory, rank=rank) for rank in (0, 1)]
    apply_params = ranks[0].augmentation.apply_params
    first_view, second_view = apply_params(ranks[0][1])
    assert torch.equal(first_view, apply_params(create_batches(image_directory)[1])[0])
    assert not torch.equal(first_view, second_view)
    assert not torch.equal(ranks[0].get_sample_indices(0), ranks[0].get_sample_indices(3))
    indices = [batches.get_sample_indices(index) for batches in ranks for index in range(3)]
    assert len(torch.cat(indices).unique()) == 42
    assert not torch.equal(ranks[0][1].params[..., 1:], ranks[1][1].params[..., 1:])
