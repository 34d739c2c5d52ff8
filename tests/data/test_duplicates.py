"""Test the detection of near duplicates against the known origin of generated images."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from sklearn.datasets import load_digits
from sklearn.metrics import adjusted_rand_score

from cdssl_plugin.data import neighbors
from cdssl_plugin.data.duplicates import find_near_duplicates
from cdssl_plugin.data.fingerprints import compute_fingerprints
from tests.data.scenes import create_copies, create_digit, create_frames, create_photo, recompress


def fingerprint_images(images):
    return compute_fingerprints([np.atleast_3d(np.asarray(image)) for image in images])


def find_groups(images, labels=None):
    labels = torch.tensor([-1] * len(images) if labels is None else labels)
    return find_near_duplicates(fingerprint_images(images), labels)


def compare_with_origins(clusters):
    """Return the adjusted Rand index of the found groups and `clusters`, a list of image lists."""
    images = [image for cluster in clusters for image in cluster]
    origins = [index for index, cluster in enumerate(clusters) for _ in cluster]
    return adjusted_rand_score(origins, find_groups(images).indices)


@pytest.mark.parametrize("size", [(32, 32), (200, 150)])
def test_recompressed_resized_and_brightened_copies_are_grouped(size):
    assert compare_with_origins([create_copies(create_photo(s, *size)) for s in range(25)]) == 1


def test_subsampled_large_photo_matches_its_thumbnail():
    photos = [create_photo(seed, 100, 80).resize((1000, 800)) for seed in range(3)]
    assert compare_with_origins([[photo, photo.resize((40, 32))] for photo in photos]) == 1


@pytest.mark.parametrize(("size", "step"), [(32, 1), (32, 2), (96, 5)])
def test_shifted_frames_are_grouped(size, step):
    assert compare_with_origins([create_frames(seed, 5, size, step) for seed in range(30)]) == 1


def test_long_sequence_with_many_copies_of_each_frame_is_one_group():
    sequences = [
        [
            recompress(frame, quality)
            for frame in create_frames(seed, 12)
            for quality in range(80, 92)
        ]
        for seed in range(3)
    ]
    assert compare_with_origins(sequences) == 1


def test_rotated_copies_are_distinct_and_do_not_hide_duplicates():
    photos = [create_photo(seed).rotate(angle) for seed in range(10) for angle in (0, 90, 180)]
    assert compare_with_origins([[photo, recompress(photo)] for photo in photos]) == 1


def test_similar_digits_are_not_merged_but_their_copies_are():
    digits = [create_digit(seed) for seed in range(1000)]
    groups = find_groups([*digits, *map(recompress, digits[:50])]).indices
    assert len(set(groups[:1000])) >= 990
    assert (groups[:50] == groups[1000:]).mean() > 0.9


def test_scikit_learn_digits_are_not_merged():
    images = load_digits().images
    assert len(set(find_groups(images).indices)) == len(images)


def test_constant_images_are_not_grouped():
    images = [Image.new("RGB", (20 + index, 20), (index, 90, 200)) for index in range(8)]
    assert len(set(find_groups(images).indices)) == len(images)


def test_chain_does_not_absorb_the_dataset():
    groups = find_groups(create_frames(0, count=100))
    assert np.bincount(groups.indices).max() <= 20
    assert groups.is_oversized.mean() > 0.8


def test_class_of_one_template_with_noise_is_not_one_group():
    labels = np.arange(200) % 20
    templates = np.stack([create_photo(seed) for seed in range(20)])
    images = templates[labels] + np.random.default_rng(0).normal(scale=10, size=(200, 32, 32, 3))
    groups = find_groups(images, labels)
    assert len(set(groups.indices)) > 150
    assert len(set(find_groups(images).indices)) == 20


def test_groups_do_not_depend_on_image_order():
    images = [create_digit(seed) for seed in range(200)] + create_frames(0) + create_frames(1)
    reversed_groups = find_groups(images[::-1]).indices[::-1]
    assert adjusted_rand_score(find_groups(images).indices, reversed_groups) == 1


def test_fingerprint_ignores_scale_and_non_finite_values():
    pixels = np.asarray(create_photo(0))
    normalized = (pixels / 255 - 0.45) / 0.22
    normalized[5, 5] = np.nan
    expected, actual, all_nan = fingerprint_images([pixels, normalized, normalized * np.nan]).int()
    assert (expected - actual).abs().float().mean() < 1
    assert not all_nan.any()


def test_inverted_index_finds_planted_neighbors_in_a_fraction_of_all_pairs():
    generator = torch.Generator().manual_seed(0)
    originals = torch.randn(5000, 64, generator=generator)
    copies = originals + 0.3 * torch.randn(5000, 64, generator=generator)
    vectors = F.normalize(torch.cat([originals, copies]))

    index = neighbors.NeighborIndex(vectors)
    pairs = index.find_pairs(np.arange(10_000) < 5000, np.arange(10_000), 1, min_similarity=0.5)

    assert (pairs[:, 1] == pairs[:, 0] + 5000).sum() > 0.98 * 5000
    compared_count = sum(len(cell) ** 2 for cell in neighbors._build_cells(vectors))
    assert compared_count < 0.1 * len(vectors) ** 2
