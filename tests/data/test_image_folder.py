"""Subdirectories that are not classes."""

import pytest

from cdssl_plugin.data.image_folder import ImageFolder
from cdssl_plugin.errors import UserError
from tests.helpers import resolve_test_run, write_image_folder


@pytest.mark.parametrize(
    ("directories", "message"),
    [
        (["TrainImages", "TestImages"], "train_path=in/TrainImages data.val_path=in/TestImages"),
        (["traindata/a", "valdata/a"], "train_path=in/traindata data.val_path=in/valdata"),
        (["set/train2017", "set/val2017"], "train_path=in/set/train2017 data.val_path"),
        (["test", "val"], "are splits"),
        (["images", "masks"], "data.train_path=in/images,"),
        (["JPEGImages", "SegmentationClass"], "data.train_path=in/JPEGImages,"),
        (["a/img", "a/gt", "b/img", "b/gt"], "only the files in the img directories"),
        (["flowers/a", "flowers/b"], "data.train_path=in/flowers to read"),
        (["", "one/two/a", "one/two/b"], "data.train_path=in/one/two to read"),
    ],
)
def test_splits_masks_and_wrappers_are_rejected(directories, message):
    write_image_folder("in", directories, 2)
    with pytest.raises(UserError, match=message):
        _ = resolve_test_run("in").splits
    assert len(resolve_test_run("in", "data.no_labels=true").splits.train) == 2 * len(directories)


@pytest.mark.parametrize(
    "classes",
    [
        ["with_mask", "without_mask"],
        ["car", "train", "valley", "contest"],
        ["FreightTrain", "TestTube", "a", "b", "c", "d"],
        ["cat/day1", "cat/day2", "dog"],
        ["only"],
    ],
)
def test_classes_with_similar_names_are_accepted(classes):
    image_folder = ImageFolder.scan(write_image_folder("in", classes, 1))
    image_folder.raise_if_not_class_directories()
    assert set(image_folder.get_class_names()) == {name.split("/")[0] for name in classes}
