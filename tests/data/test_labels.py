"""Labels and groups from sequences, dicts, data frames and directory levels."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from cdssl_plugin.data.annotations import FileAnnotations
from cdssl_plugin.data.sources import ImageSource
from cdssl_plugin.errors import UserError
from tests.helpers import write_image_folder


def parse(labels):
    return ImageSource.from_images(np.zeros((len(labels), 8, 8, 3), np.uint8), labels).labels


@pytest.mark.parametrize(
    "labels",
    [
        [0, 1, None, 1],
        [0, 1, -1, 1],
        [0.0, 1.0, float("nan"), 1.0],
        [0, 1, pd.NA, 1],
        [0, 1, "nan", 1],
        [0, 1, " N/A ", 1],
        [[0], [1], [-1], [1]],
        np.array([[0], [1], [-1], [1]]),
        np.ma.masked_equal([0, 1, 9, 1], 9),
        torch.tensor([[0], [1], [-1], [1]]),
        list(torch.tensor([0, 1, -1, 1])),
        pd.Series([0, 1, pd.NA, 1], dtype="Int64", index=[3, 2, 1, 0]),
        pd.Series([0, 1, None, 1], dtype="category"),
        pd.DataFrame({"label": pd.array([0, 1, pd.NA, 1], dtype="Int64")}),
    ],
)
def test_label_containers_and_missing_values_are_read(labels):
    assert parse(labels) == [0, 1, None, 1]


@pytest.mark.parametrize(
    "labels", [[-1, 1, 1, -1], [-2, -1, 0, 1], [0.5, 1.5, 0.5, 1.5], ["none", "mild", "a", "A"]]
)
def test_negative_fractional_and_text_classes_are_kept(labels):
    assert parse(labels) == labels


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (np.linspace(0, 1, 80), "80 continuous values from 0 to 1"),
        (np.linspace(0, 1, 80).repeat(5).astype(str), "80 continuous values"),
        (np.eye(3), "argmax"),
        ([-1, 0, 0, -1], "only -1 and 0"),
        (["None", "Mild"], "'None' can be a class or a missing label"),
        ({"a.png": 0, "b.png": 1}, "the images are not files"),
        (["train", "val", "test"], "are splits, not classes"),
        ({0, 1}, "one value for each image"),
    ],
)
def test_labels_that_are_not_classes_are_rejected(labels, message):
    with pytest.raises(UserError, match=message):
        parse(labels)


def test_group_may_be_a_tuple():
    groups = pd.DataFrame({"site": ["a", "b"], "patient": [1, 1]})
    source = ImageSource.from_images(np.zeros((2, 8, 8), np.uint8), groups=groups)
    assert source.groups == [("a", 1), ("b", 1)]


def test_unique_labels_are_rejected_only_without_a_test_set():
    source = ImageSource.from_images(np.zeros((30, 8, 8), np.uint8), range(30))
    assert source.validate_labels(source.labels) == list(range(30))
    with pytest.raises(UserError, match="30 different values for 30 images"):
        source.validate_labels(source.labels, holds_out=True)


@pytest.mark.parametrize(
    "files",
    [
        ["a/x.png", "b/y.JPG"],
        ["x.png", "y.JPG"],
        ["x", "y"],
        ["x.png", "y.jpg"],
        ["./data/a/x.png", "../data/b/y.JPG"],
        ["D:\\export\\a\\x.png", "D:\\export\\b\\y.JPG"],
        [Path("/other/machine/x.png"), Path("/other/machine/y.JPG")],
    ],
)
def test_files_are_matched_by_the_end_of_their_path(files):
    annotations = FileAnnotations("labels", files, ["first", "second"])
    paths = ["data/b/y.JPG", "data/b/z.png", "data/a/x.png"]
    assert annotations.look_up(paths) == ["second", None, "first"]


def test_file_in_another_directory_does_not_take_the_label():
    annotations = FileAnnotations("labels", ["train/1.png", "test/2.png"], ["a", "b"])
    assert annotations.look_up(["train/1.png", "train/2.png"]) == ["a", None]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["1.png", "2.png"], "'1.png' matches both in/a/1.png and in/b/1.png"),
        (["a/1.png", "a/1.png"], "one value for in/a/1.png, got 0 and 1"),
        (["8.png", "9.png"], "such as '8.png', and matches none of the images"),
    ],
)
def test_ambiguous_or_unmatched_file_names_are_rejected(files, message):
    with pytest.raises(UserError, match=message):
        FileAnnotations("labels", files, [0, 1]).look_up(["in/a/1.png", "in/b/1.png"])


@pytest.mark.parametrize("images", ["in", [Path("in/000.png"), "in/001.png", "in/002.png"]])
def test_labels_and_groups_are_looked_up_by_file(images):
    write_image_folder("in", [""], 3)
    mapping = {"002.png": "b", "000.png": "a"}
    frame = pd.DataFrame({"file": list(mapping), "label": list(mapping.values())})
    frame.to_csv("labels.csv")
    for labels in (mapping, frame, frame.set_index("file")["label"], "labels.csv"):
        source = ImageSource.from_images(images, labels, groups={"001": 7, "002": 8})
        assert source.labels == ["a", None, "b"]
        assert source.groups == [None, 7, 8]


def test_label_sequence_is_rejected_for_a_directory_with_an_ambiguous_order():
    write_image_folder("plain", ["a", "b"], 1)
    assert ImageSource.from_images("plain", [1, 0]).labels == [1, 0]
    write_image_folder("in", ["Grape", "Grape White"], 1)
    with pytest.raises(UserError, match="dict from file name"):
        ImageSource.from_images("in", [1, 0])
