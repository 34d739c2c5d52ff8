"""Test that no image scores if it was used for training or for model selection."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cdssl_plugin.data.datamodule import DataModule
from cdssl_plugin.data.preprocessing import Preprocessing
from cdssl_plugin.errors import UserError
from tests.helpers import (
    create_image,
    load_config,
    read_results,
    run_cli,
    run_pretrain,
    write_image_folder,
)


def get_pixel_bytes(images):
    """Identify `images` by their pixels, independently of the hashes under test."""
    return [image.tobytes() for image in images.iterate_eval_images()] if images else []


def load_splits(directory, *arguments):
    arguments = ["recipe=custom", f"data.train_path={directory}", "data.num_workers=0", *arguments]
    preprocessing = Preprocessing(16, mean=(0.5,) * 3, std=(0.25,) * 3)
    return DataModule().get_splits(load_config("cdssl", arguments), preprocessing)


@settings(max_examples=10, derandomize=True, deadline=None, database=None)
@given(
    files=st.lists(
        st.tuples(st.integers(0, 60), st.sampled_from(["png", "bmp", "tif"])),
        min_size=60,
        max_size=120,
    ),
    added_count=st.integers(0, 30),
    fractions=st.tuples(*[st.sampled_from([0.3, 0.7, 1.0])] * 3),
    seeds=st.tuples(*[st.integers(0, 3)] * 3),
)
def test_splits_stay_disjoint_with_duplicates_added_files_and_fractions(
    tmp_path_factory, files, added_count, fractions, seeds
):
    directory = write_image_folder(tmp_path_factory.mktemp("in"), "ab", 15)

    def write_files(first_index, seeds_and_extensions):
        for index, (seed, extension) in enumerate(seeds_and_extensions, first_index):
            path = directory / "ab"[seed % 2] / f"file {index}.{extension}"
            create_image(seed % 2, seed).save(path)

    def load_run_splits(run_index, *arguments):
        fraction = f"data.fraction={fractions[run_index]}"
        return load_splits(directory, fraction, f"seed={seeds[run_index]}", *arguments)

    write_files(0, files[added_count:])
    search_splits = load_run_splits(0, "data.evaluate_on=holdout")
    training_splits = load_run_splits(1)
    write_files(1000, files[:added_count])
    test_images = get_pixel_bytes(load_run_splits(2).test)

    assert len(test_images) == len(set(test_images))
    for used_images in (training_splits.trainval, search_splits.trainval, search_splits.test):
        assert set(test_images).isdisjoint(get_pixel_bytes(used_images))
    validation_images = get_pixel_bytes(search_splits.test)
    assert set(validation_images).isdisjoint(get_pixel_bytes(search_splits.train))


def test_eval_excludes_trained_images_after_files_and_holdout_change():
    directory = write_image_folder("in", "ab", 40)
    test_count = read_results(run_pretrain(directory))["protocol"]["scored_images"]
    create_image(0, 999).save("in/a/new.png")
    arguments = ("eval", "checkpoint=run/last.ckpt", "probe.epochs=1", "data.holdout=0.5")

    run_cli(*arguments, "output_dir=unseen")
    assert 0 <= read_results("unseen")["test_images"] - test_count <= 1

    run_cli(*arguments, "score_seen=true", "output_dir=all")
    assert read_results("all")["test_images"] > 30
    assert read_results("all")["protocol"]["pretrained_images_may_score"]


def test_val_path_excludes_copies_of_training_images(capsys):
    write_image_folder("train", "ab", 10)
    for label, name in enumerate("ab"):
        Path("test", name).mkdir(parents=True)
        for seed in range(100, 110):
            create_image(label, seed).save(f"test/{name}/{seed}.png")
    shutil.copy("train/a/001.png", "test/a/copy.png")

    results = read_results(run_pretrain("train", "data.val_path=test"))

    assert results["protocol"]["scored_images"] == 20
    assert "1 test image(s) were also trained on" in capsys.readouterr().out


def test_val_path_that_copies_train_path_is_rejected():
    shutil.copytree(write_image_folder("train", "ab", 10), "copy")
    with pytest.raises(UserError, match="20 of the 20 test images were also trained on"):
        load_splits("train", "data.val_path=copy")


@pytest.mark.parametrize("val_path", ["train", "train/later"])
def test_val_path_inside_train_path_is_rejected(val_path):
    write_image_folder("train", "ab", 10)
    write_image_folder(val_path, "ab", 10)
    with pytest.raises(UserError, match="lies within"):
        load_splits("train", f"data.val_path={val_path}")


@pytest.mark.parametrize(
    ("train_name", "test_name"),
    [("train", "test"), ("seg_train", "seg_val"), ("Training", "Validation")],
)
def test_split_directories_are_rejected_as_classes(train_name, test_name):
    subdirectories = [f"{split}/{name}" for split in (train_name, test_name) for name in "ab"]
    write_image_folder("in", subdirectories, 2)
    with pytest.raises(UserError, match=f"train_path=in/{train_name} data.val_path=in/{test_name}"):
        load_splits("in")


def test_class_named_train_is_accepted():
    directory = write_image_folder("in", ["car", "train", "valley"], 4)
    assert load_splits(directory).num_classes == 3


def test_few_labels_are_all_scored_by_cross_validation(capsys):
    directory = write_image_folder("in", ["a", "b", "c", ""], 5)
    for index in range(40):
        create_image(index, 50).save(f"in/unlabeled {index}.png")
    shutil.copy("in/a/000.png", "in/copy.png")

    splits = load_splits(directory)
    assert (len(splits.train), len(splits.test)) == (45, 15)
    assert not torch.isin(splits.test.image_hashes, splits.train.image_hashes).any()

    results = read_results(run_pretrain(directory))
    assert "15 cross-validated test images" in capsys.readouterr().out
    lower_bound, upper_bound = results["intervals"]["knn_top1"]
    assert 40 < lower_bound < results["trained"]["knn_top1"] <= upper_bound
    assert Path("run/report.html").is_file()
    assert np.isfinite(results["trained"]["linear_top1"])
