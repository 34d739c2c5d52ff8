"""Containers, Datasets and test sets, from the API's arguments to the splits."""

import random
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import ConcatDataset, Dataset, Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import cdssl_plugin
from cdssl_plugin.data.alignment import align_test_source
from cdssl_plugin.data.sources import ImageSource
from cdssl_plugin.errors import UserError
from tests.helpers import TINY_API_KWARGS, create_image, resolve_test_run, write_image_folder

IMAGES = np.stack([create_image(index % 2, index) for index in range(6)])
LABELS = [index % 2 for index in range(6)]


class FunctionDataset(Dataset):
    def __init__(self, get_item):
        self.get_item = get_item

    def __len__(self):
        return len(IMAGES)

    def __getitem__(self, index):
        return self.get_item(index)


def read_labels(source):
    return source.validate_labels([source.read(index)[1] for index in range(len(source))])


def assert_reads_images(source, expected_labels=LABELS):
    np.testing.assert_array_equal([source.read(index)[0] for index in range(len(source))], IMAGES)
    assert read_labels(source) == expected_labels


def write_files():
    Path("data/images").mkdir(parents=True)
    paths = [f"data/images/{index}.png" for index in range(len(IMAGES))]
    for index, path in enumerate(paths):
        create_image(index % 2, index).save(path)
    return paths


@pytest.mark.parametrize(
    "images",
    [
        (IMAGES, LABELS),
        [torch.from_numpy(IMAGES), np.array(LABELS)[:, None]],
        (list(IMAGES), pd.Series(LABELS)),
        {"images": IMAGES, "labels": LABELS},
        list(zip(IMAGES, LABELS, strict=True)),
        [{"img": image, "label": label} for image, label in zip(IMAGES, LABELS, strict=True)],
        FunctionDataset(lambda i: {"id": i, "pixel_values": IMAGES[i][None], "labels": LABELS[i]}),
        FunctionDataset(lambda i: (IMAGES[i].transpose(2, 0, 1), np.array([LABELS[i]]), "extra")),
    ],
)
def test_pairs_and_dict_items_are_read(images):
    assert_reads_images(ImageSource.from_images(images))


def test_two_items_are_not_taken_for_images_and_labels():
    paths = write_files()
    for images in (tuple(IMAGES[:2]), tuple(IMAGES[:2, ..., 0]), tuple(paths[:2])):
        assert read_labels(ImageSource.from_images(images)) == [None, None]
    for images in (IMAGES, paths):
        assert read_labels(ImageSource.from_images([(images[0], "a"), (images[1], "b")])) == [
            "a",
            "b",
        ]


def test_h5py_dataset_with_channels_first_is_read():
    with h5py.File("images.h5", "w") as file:
        file["images"] = IMAGES.transpose(0, 3, 1, 2)
        file["labels"] = LABELS
        assert_reads_images(ImageSource.from_images(file["images"], file["labels"]))


def test_numpy_files_are_read():
    np.save("images.npy", IMAGES.transpose(0, 3, 1, 2))
    np.save("labels.npy", LABELS)
    np.savez("unnamed.npz", IMAGES, LABELS)
    np.savez("named.npz", masks=IMAGES[..., 0], images=IMAGES, ids=range(6), labels=LABELS)
    for index, image in enumerate(IMAGES):
        np.save(f"{index}.npy", image)
    assert_reads_images(ImageSource.from_images("images.npy", "labels.npy"))
    assert_reads_images(ImageSource.from_images("unnamed.npz"))
    assert_reads_images(ImageSource.from_images("named.npz"))
    assert_reads_images(ImageSource.from_images([f"{index}.npy" for index in range(6)], LABELS))


def test_npz_file_with_splits_gives_the_training_and_the_test_set():
    test_images = np.stack([create_image(index % 2, index + 100) for index in range(4)])
    np.savez(
        "set.npz",
        train_images=IMAGES,
        train_labels=np.array(LABELS)[:, None],
        val_images=IMAGES[:1],
        val_labels=[[0]],
        test_images=test_images,
        test_labels=[[0], [1], [1], [1]],
    )
    splits = resolve_test_run("set.npz", "data.val_path=set.npz").splits
    assert sorted(splits.train.labels.tolist()) == sorted(LABELS)
    assert sorted(splits.test.labels.tolist()) == [0, 1, 1, 1]
    with pytest.raises(UserError, match="cannot tell which of the arrays"):
        ImageSource.from_images("set.npz", channel_count=3, ignore_labels=True)


def test_table_of_files_is_read():
    paths = write_files()
    frame = pd.DataFrame({"file": paths, "label": LABELS}, index=range(6, 0, -1))
    frame.to_csv("data/from_working_directory.csv", index=False)
    relative_frame = frame.assign(file=[path.removeprefix("data/") for path in paths])
    relative_frame.to_csv("data/from_table.csv", index=False)
    for images in (frame, "data/from_working_directory.csv", "data/from_table.csv"):
        assert_reads_images(ImageSource.from_images(images))
    assert_reads_images(ImageSource.from_images(frame["file"], frame[["label"]]))
    with pytest.raises(UserError, match=r"data\.labels_path"):
        ImageSource.from_images(relative_frame)


def test_list_of_directories_keeps_their_classes():
    write_image_folder("first", ["a", "b"], 1)
    write_image_folder("second", ["b", ""], 1)
    source = ImageSource.from_images(["first", Path("second")])
    assert source.labels == ["a", "b", None, "b"]
    assert source.get_name(3) == "second/b/000.png"


@pytest.mark.parametrize(
    ("name", "route"),
    [("a.dcm", "pydicom"), ("a.h5", "h5py"), ("a.tar.gz", "unpack_archive"), ("a.nii", "nibabel")],
)
def test_unsupported_format_gets_one_line_with_the_python_route(name, route):
    Path("in").mkdir()
    Path("in", name).touch()
    for images in (f"in/{name}", [f"in/{name}"] * 3, "in"):
        with pytest.raises(UserError, match=route) as error:
            cdssl_plugin.pretrain(images)
        assert "\n" not in str(error.value)


@pytest.mark.parametrize("images", [[1, 2, 3], [{"text": "a"}] * 3, 7])
def test_items_that_are_not_images_are_reported_once(images):
    with pytest.raises(UserError, match="expected") as error:
        ImageSource.from_images(images)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    "target", [np.zeros((16, 16)), [[0, 0, 4, 4]], {"boxes": torch.ones(2, 4)}]
)
def test_structured_target_is_ignored_only_without_labels(target):
    dataset = FunctionDataset(lambda index: (IMAGES[index], target))
    assert_reads_images(ImageSource.from_images(dataset, ignore_labels=True), [None] * 6)
    assert_reads_images(ImageSource.from_images(dataset, LABELS))
    with pytest.raises(UserError, match="no_labels=true"):
        read_labels(ImageSource.from_images(dataset))


def test_pretrain_ignores_masks_with_no_labels():
    dataset = TensorDataset(torch.from_numpy(IMAGES), torch.zeros(6, 16, 16))
    run = cdssl_plugin.pretrain(
        dataset, "small_cnn", no_labels=True, **{**TINY_API_KWARGS, "probe": {"enabled": False}}
    )
    np.testing.assert_array_equal(run.encoder.embed(dataset), run.encoder.embed(IMAGES))


@pytest.mark.parametrize(
    ("transform", "expected_names"),
    [
        (
            transforms.Compose([transforms.RandomCrop(12), transforms.ToTensor()]),
            "Remove RandomCrop:",
        ),
        (
            v2.Compose([v2.Resize(12), v2.RandomHorizontalFlip(), v2.ColorJitter(0.4)]),
            "Remove RandomHorizontalFlip, ColorJitter:",
        ),
        (transforms.RandomGrayscale(p=0.05), "Remove RandomGrayscale:"),
        (lambda image: [v2.RandomCrop(12)(image) for _ in range(2)], "among <lambda>"),
    ],
)
def test_dataset_with_random_transforms_is_rejected(image_directory, transform, expected_names):
    dataset = Subset(ImageFolder(image_directory, transform), range(20))
    with pytest.raises(UserError, match=expected_names):
        cdssl_plugin.pretrain(dataset)


def test_dataset_with_its_own_generator_is_rejected():
    generator = np.random.default_rng(0)
    dataset = FunctionDataset(lambda index: np.roll(IMAGES[index], generator.integers(4), axis=0))
    with pytest.raises(UserError, match=r"FunctionDataset\.__getitem__"):
        ImageSource.from_images(dataset)


def test_randomness_check_accepts_fixed_pixels_and_restores_the_generators():
    def get_item(index):
        random.random(), np.random.random(), torch.rand(1)
        return IMAGES[index]

    def get_states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    states = get_states()
    assert len(ImageSource.from_images(FunctionDataset(get_item))) == 6
    assert get_states() == states


def test_test_classes_are_matched_by_name():
    write_image_folder("train", "abc", 1)
    write_image_folder("test", "bc", 1)
    for train_images, expected in ((ImageFolder("train"), [1, 2]), ("train", ["b", "c"])):
        train = ImageSource.from_images(train_images)
        for test_images in (ImageFolder("test"), Subset(ImageFolder("test"), [0, 1]), "test"):
            test = align_test_source(ImageSource.from_images(test_images), train)
            assert read_labels(test) == expected


def test_image_folder_whose_classes_are_splits_is_rejected():
    dataset = ImageFolder(write_image_folder("in", ["train/a", "test/a"], 1))
    with pytest.raises(UserError, match="are splits, not classes"):
        ImageSource.from_images(dataset)


def test_concatenated_image_folders_are_matched_by_name():
    parts = [ImageFolder(write_image_folder(name, name, 1)) for name in ("ab", "bc")]
    assert read_labels(ImageSource.from_images(ConcatDataset(parts))) == ["a", "b", "b", "c"]


def test_numeric_class_directories_match_integer_labels():
    write_image_folder("test", ["1", "10"], 1)
    train = ImageSource.from_images(IMAGES[:3], [0, 1, 10])
    for test_images in ("test", ImageFolder("test")):
        assert read_labels(align_test_source(ImageSource.from_images(test_images), train)) == [
            1,
            10,
        ]


def test_evaluate_accepts_image_folders_with_a_missing_class_and_pairs(trained, image_directory):
    for label, name in ((1, "b"), (2, "c")):
        Path("test", name).mkdir(parents=True)
        for seed in range(100, 104):
            create_image(label, seed).save(f"test/{name}/{seed}.png")
    test_set = ImageFolder("test")
    test_pair = ([image for image, _ in test_set], [1] * 4 + [2] * 4)
    for val_data in (test_set, test_pair):
        results = cdssl_plugin.evaluate(
            trained, ImageFolder(image_directory), val_data=val_data, brief=True
        )
        assert results["trained"]["knn_top1"] == 100  # Each class has its own tint.


def test_labels_csv_covers_the_test_directory():
    write_image_folder("train", [""], 2)
    write_image_folder("test", [""], 1)
    labels = {"train/000.png": "a", "train/001.png": "b", "test/000.png": "b"}
    train = ImageSource.from_images("train", labels, groups=labels)
    test = align_test_source(ImageSource.from_images("test"), train)
    assert test.labels == test.groups == ["b"]


def test_test_file_does_not_take_the_label_of_a_training_file_with_its_name():
    write_image_folder("train", [""], 2)
    train = ImageSource.from_images("train", {"000.png": "a", "001.png": "b"})
    with pytest.raises(UserError, match="matches both"):
        align_test_source(ImageSource.from_images(write_image_folder("flat", [""], 1)), train)
    test = ImageSource.from_images(write_image_folder("test", "b", 1))
    assert align_test_source(test, train).labels == ["b"]


def test_labels_and_groups_come_from_a_csv_on_the_command_line():
    write_image_folder("in", ["images", "masks"], 10)
    rows = [f"images/{index:03}.png,{'abc'[index % 3]},p{index // 2}" for index in range(10)]
    Path("labels.csv").write_text("\n".join(["file,dx,patient", *reversed(rows)]))
    arguments = ("data.labels_path=labels.csv", "data.group_column=patient")
    splits = resolve_test_run("in/images", *arguments).splits
    source = splits.train.loader.source
    assert splits.num_classes == 3
    assert source.labels == list("abcabcabca")
    assert source.groups == [f"p{index // 2}" for index in range(10)]


@pytest.mark.parametrize(
    ("directories", "level"), [(["a/p", "a/q", "b/p"], 2), (["p/a", "p/b", "q/a"], 1)]
)
def test_groups_come_from_a_directory_level(directories, level):
    write_image_folder("in", directories, 2)
    source = resolve_test_run("in", f"data.group_level={level}").splits.train.loader.source
    pairs = set(zip(source.labels, source.groups, strict=True))
    assert pairs == {("a", "p"), ("a", "q"), ("b", "p")}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"group_level": 2}, "data.group_level=2 needs a directory"),
        ({"group_column": "patient"}, "data.group_column=patient needs a table"),
        ({"groups": "patient"}, "Name a CSV column with group_column"),
        ({"groups": [1, 2]}, "48 images and 2 groups"),
        ({"labels": "absent.csv"}, "cannot read .*absent.csv"),
    ],
)
def test_unusable_labels_and_groups_are_never_ignored(image_directory, keys, message):
    with pytest.raises(UserError, match=message):
        cdssl_plugin.pretrain(image_directory, **keys)
