"""Test that near duplicates and named groups stay in one split."""

import logging

import numpy as np
import pytest
import torch
import xxhash
from sklearn.neighbors import KNeighborsClassifier

from cdssl_plugin.config.layers import ConfigLayers
from cdssl_plugin.data.datamodule import DataModule
from cdssl_plugin.data.preprocessing import Preprocessing
from cdssl_plugin.errors import UserError
from cdssl_plugin.utils.logging import logger
from tests.data.scenes import create_copies, create_frames, create_photo, recompress
from tests.helpers import read_results, resolve_test_run, run_cli, run_pretrain

PREPROCESSING = Preprocessing(16, mean=(0.5,) * 3, std=(0.25,) * 3)
PHOTOS = [create_photo(seed) for seed in range(200)]
PIXELS = np.stack(PHOTOS)
LABELS = np.arange(len(PHOTOS)) % 2


def split_images(images, labels, overrides=None, trained=None, **inputs):
    """Split Python inputs for an encoder that was trained on the `ImageDataset` `trained`."""
    overrides = {"recipe": "custom", "data.num_workers": 0, **(overrides or {})}
    config = ConfigLayers.from_overrides(overrides).to_config()
    seen = () if trained is None else (trained.image_hashes, trained.fingerprints)
    return DataModule(images, labels, **inputs).get_splits(config, PREPROCESSING, None, *seen)


def get_rows(images):
    return set(images.rows.tolist())


def get_origins(images, copy_count):
    """Return the indices of the originals, each of which has `copy_count` consecutive rows."""
    return {row // copy_count for row in get_rows(images)}


def score_nearest_neighbor(splits):
    train_pixels = [image.ravel() for image in splits.trainval.iterate_eval_images()]
    test_pixels = [image.ravel() for image in splits.test.iterate_eval_images()]
    classifier = KNeighborsClassifier(1).fit(train_pixels, splits.trainval.labels)
    return classifier.score(test_pixels, splits.test.labels)


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    monkeypatch.setattr(logger, "propagate", False)
    caplog.set_level(logging.INFO, logger.name)
    return caplog


@pytest.mark.parametrize("kind", ["frames", "copies"])
def test_copies_with_random_labels_score_at_chance(kind, log):
    clusters = map(create_frames, range(200)) if kind == "frames" else map(create_copies, PHOTOS)
    images = [image for cluster in clusters for image in cluster]
    labels = np.random.default_rng(0).integers(5, size=200).repeat(5)

    splits = split_images(images, labels, {"data.holdout": 0.3})
    ungrouped = split_images(images, labels, {"data.holdout": 0.3, "data.holdout_by": "content"})

    assert "Grouped 1,000 near-duplicate images into 200 group(s)" in log.text
    assert get_origins(splits.test, 5).isdisjoint(get_origins(splits.trainval, 5))
    assert 0.2 < len(splits.test) / len(images) < 0.4
    assert score_nearest_neighbor(splits) < 0.35
    assert score_nearest_neighbor(ungrouped) > 0.8


def test_validation_split_keeps_groups_whole():
    images = [frame for seed in range(60) for frame in create_frames(seed)]
    splits = split_images(images, LABELS[:60].repeat(5), {"data.evaluate_on": "holdout"})
    assert get_origins(splits.test, 5).isdisjoint(get_origins(splits.train, 5))


def test_images_without_duplicates_keep_their_split_of_format_2():
    hashes = [xxhash.xxh3_64_intdigest(pixels.tobytes(), 32 << 32 | 32) >> 1 for pixels in PIXELS]
    expected_rows = {row for row, value in enumerate(hashes) if value < 0.1 * 2**63}

    splits = split_images(PHOTOS + create_frames(999), [*LABELS, 0, 0, 0, 0, 0])

    assert get_rows(splits.test) & set(range(200)) == expected_rows
    assert splits.train.image_hashes.diff().min() > 0


def test_unlabeled_near_duplicates_of_test_images_are_not_trained_on():
    labels = [*LABELS.tolist(), *[None] * 150]
    splits = split_images(PHOTOS + [recompress(photo) for photo in PHOTOS[:150]], labels)
    assert get_rows(splits.test).isdisjoint(row % 200 for row in get_rows(splits.train))


def test_cross_validated_copies_share_a_group_id():
    images = [frame for seed in range(10) for frame in create_frames(500 + seed)] + PHOTOS
    splits = split_images(images, [*LABELS[:10].repeat(5).tolist(), *[None] * 200])
    assert splits.cross_validated
    group_ids = splits.test.group_ids[splits.test.rows.argsort()].view(10, 5)
    assert (group_ids == group_ids[:, :1]).all()
    assert len(group_ids.unique()) == 10


@pytest.mark.parametrize("group_size", [2, 10, 25])
@pytest.mark.parametrize("evaluate_on", ["test", "holdout"])
def test_named_groups_stay_whole_and_every_class_is_in_both_splits(group_size, evaluate_on):
    patients = np.arange(200) // group_size
    splits = split_images(PIXELS, patients % 2, {"data.evaluate_on": evaluate_on}, groups=patients)
    assert get_origins(splits.test, group_size).isdisjoint(get_origins(splits.train, group_size))
    assert set(splits.test.labels.tolist()) == set(splits.train.labels.tolist()) == {0, 1}


def test_near_duplicate_joins_two_named_groups():
    groups = [f"patient {row // 4}" for row in range(200)]
    splits = split_images(
        [*PHOTOS, recompress(PHOTOS[0])], [*LABELS, 0], groups=[*groups, "patient 1"]
    )
    group_count = len(splits.test.group_ids.unique()) + len(splits.train.group_ids.unique())
    assert group_count == 49


def test_directory_level_names_groups_also_in_val_path(tmp_path, log):
    for row, photo in enumerate(PHOTOS[:60]):
        split = "train" if row < 41 else "test"
        directory = tmp_path / split / "ab"[row // 3 % 2] / f"patient {row // 3}"
        directory.mkdir(parents=True, exist_ok=True)
        photo.save(directory / f"{row}.png")
    overrides = {"data.train_path": "train", "data.val_path": "test", "data.group_level": 2}

    assert len(split_images(None, None, overrides).test) == 18
    assert "1 test image(s) were also trained on" in log.text


def test_near_duplicates_of_training_images_in_val_data_do_not_score():
    test_images = [*PHOTOS[150:], *create_copies(PHOTOS[0]), np.roll(PIXELS[1], 2, axis=1)]
    test_items = [(image, index % 2) for index, image in enumerate(test_images)]
    splits = split_images(PHOTOS[:150], LABELS[:150], test_images=test_items)
    assert get_rows(splits.test) == set(range(50))


def test_float_copy_of_training_set_is_rejected_as_val_data():
    with pytest.raises(UserError, match="200 of the 200 test images were also trained on"):
        split_images(PIXELS, LABELS, test_images=(PIXELS / np.float32(255), LABELS))


@pytest.mark.parametrize("holdout_by", ["group", "content"])
@pytest.mark.parametrize("trained_scale", [None, 255])
def test_float_copies_are_scored_on_the_trained_runs_test_split(holdout_by, trained_scale):
    floats = PIXELS / np.float32(255)
    format_2 = split_images(
        floats if trained_scale else PIXELS, LABELS, {"data.holdout_by": "content"}
    )
    splits = split_images(floats, LABELS, {"data.holdout_by": holdout_by}, format_2.trainval)
    assert get_rows(splits.test) == get_rows(format_2.test)


def test_format_2_run_on_float_images_keeps_its_raw_hashes():
    floats = PIXELS / np.float32(255)
    expected = {xxhash.xxh3_64_intdigest(pixels.tobytes(), 32 << 32 | 32) >> 1 for pixels in floats}
    splits = split_images(floats, LABELS, {"data.holdout_by": "content"})
    assert {*splits.train.image_hashes.tolist(), *splits.test.image_hashes.tolist()} == expected


def test_altered_copies_are_scored_on_the_trained_runs_test_split():
    trained = split_images(PHOTOS, LABELS)
    copies = [recompress(photo.resize((48, 48))) for photo in PHOTOS]
    assert get_rows(split_images(copies, LABELS, trained=trained.trainval).test) == get_rows(
        trained.test
    )


def test_workers_compute_the_same_fingerprints(tmp_path):
    for row, photo in enumerate(PHOTOS[:16]):
        photo.resize((30 + 10 * row, 100)).save(tmp_path / f"{row:02}.png")
    overrides = {"recipe": "custom", "data.train_path": str(tmp_path)}
    large = Preprocessing(224, PREPROCESSING.mean, PREPROCESSING.std)  # Its batches are small.
    fingerprints = []
    for worker_count in (0, 2):
        layers = ConfigLayers.from_overrides({**overrides, "data.num_workers": worker_count})
        fingerprints.append(DataModule().get_splits(layers.to_config(), large).train.fingerprints)
    assert fingerprints[0].flatten(1).any(dim=1).all()
    torch.testing.assert_close(*fingerprints, atol=1, rtol=0)


def test_eval_of_checkpoint_on_resized_copies_scores_no_trained_image(tmp_path):
    for row, photo in enumerate(PHOTOS[:80]):
        for name, image in (("originals", photo.resize((16, 16))), ("copies", recompress(photo))):
            (tmp_path / name / "ab"[row % 2]).mkdir(parents=True, exist_ok=True)
            image.save(tmp_path / name / "ab"[row % 2] / f"{row}.png")
    run_pretrain("originals", "data.holdout=0.2")
    expected_count = len(resolve_test_run("originals", "data.holdout=0.2").splits.test)

    run_cli("eval", "checkpoint=run/last.ckpt", "data.train_path=copies", "output_dir=scores")

    assert read_results("scores")["test_images"] == expected_count
