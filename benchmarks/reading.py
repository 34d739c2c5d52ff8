"""Near-duplicate grouping: its cost, the leak that it removes, and its effect on clean data."""

import io
import math
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from lightly.utils.benchmarking import knn_predict
from PIL import Image
from torch import Tensor

from benchmarks.common import BenchmarkPaths, Row
from cdssl_plugin.config.layers import ConfigLayers
from cdssl_plugin.data.builtin import read_builtin_dataset
from cdssl_plugin.data.datamodule import DataModule
from cdssl_plugin.data.dataset import ImageDataset
from cdssl_plugin.data.groups import expand_to_groups
from cdssl_plugin.data.labels import LabelInput
from cdssl_plugin.data.preprocessing import Preprocessing
from cdssl_plugin.data.sources import ImageInput
from cdssl_plugin.data.splits import Splits

_IMAGE_SIZE = 32
_FEATURE_SIZE = 16
_NEIGHBOR_COUNT = 20
_PHOTO_COUNT = 1000
_RANDOM_CLASS_COUNT = 5
_BASELINE = "data.holdout_by=content"


def split_images(images: ImageInput, labels: LabelInput, holdout_by: str) -> Splits:
    """Read and split `images` in the main process."""
    overrides = {"recipe": "custom", "data.num_workers": 0, "data.holdout_by": holdout_by}
    config = ConfigLayers.from_overrides(overrides).to_config()
    preprocessing = Preprocessing(_IMAGE_SIZE, mean=(0.5,) * 3, std=(0.25,) * 3)
    return DataModule(images, labels).get_splits(config, preprocessing)


def _extract_pixel_features(images: ImageDataset) -> Tensor:
    """Return the centered and normalized pixels of `images` at 16 px."""
    pixels = torch.from_numpy(np.array(list(images.iterate_eval_images()))).permute(0, 3, 1, 2)
    features = F.interpolate(pixels, _FEATURE_SIZE, mode="bilinear", antialias=True)
    features = features.flatten(1).float()
    return F.normalize(features - features.mean(dim=1, keepdim=True))


def score_pixels(splits: Splits) -> Tensor:
    """Return 100 for each test image that lightly's kNN on the pixels gets right, and else 0."""
    assert splits.test is not None
    bank = _extract_pixel_features(splits.trainval).T
    predictions = [
        knn_predict(queries, bank, splits.trainval.labels, splits.num_classes, _NEIGHBOR_COUNT)
        for queries in _extract_pixel_features(splits.test).split(256)
    ]
    return 100 * (torch.cat(predictions)[:, 0] == splits.test.labels).double()


def create_frames(photo: Image.Image) -> list[Image.Image]:
    """Return five crops, each shifted by 1/32 of `photo` against the previous one."""
    size = np.array(photo.size)
    corners = [size * index // 32 for index in range(5)]
    return [photo.crop(np.append(corner, corner + size * 7 // 8).tolist()) for corner in corners]


def create_copies(photo: Image.Image) -> list[Image.Image]:
    """Return `photo`, a JPEG copy of quality 50, and a copy at 3/4 of its size."""
    file = io.BytesIO()
    photo.save(file, "JPEG", quality=50)
    return [photo, Image.open(file), photo.resize((photo.width * 3 // 4, photo.height * 3 // 4))]


def measure_leakage(paths: BenchmarkPaths) -> Iterator[Row]:
    """Score copies of photos with random labels, where only a leak can beat chance."""
    files = sorted(paths.get_split_directory("train").glob("*/*"))
    step = math.ceil(len(files) / _PHOTO_COUNT)
    photos = [Image.open(path).convert("RGB") for path in files[::step]]
    photo_labels = np.random.default_rng(0).integers(_RANDOM_CLASS_COUNT, size=len(photos))
    for name, create in (("shifted frames", create_frames), ("altered copies", create_copies)):
        images = [image for photo in photos for image in create(photo)]
        labels = photo_labels.repeat(len(images) // len(photos)).tolist()
        grouped = score_pixels(split_images(images, labels, "group")).mean()
        ungrouped = score_pixels(split_images(images, labels, "content")).mean()
        work = f"kNN on {name} of {len(photos):,} photos, random labels"
        yield Row(work, f"{grouped:.1f}%", _BASELINE, f"{ungrouped:.1f}%", target="20% (chance)")


def _find_grouped_rows(images: ImageDataset) -> Tensor:
    return images.rows[expand_to_groups(images, images.group_ids != images.image_hashes)]


def _compare_accuracies(work: str, scores: Tensor, baseline_scores: Tensor) -> Row:
    return Row(
        work,
        f"{scores.mean():.2f}% of {len(scores):,}",
        _BASELINE,
        f"{baseline_scores.mean():.2f}% of {len(baseline_scores):,}",
        f"{scores.mean() - baseline_scores.mean():+.2f}",
    )


def measure_accuracy_change(paths: BenchmarkPaths) -> Iterator[Row]:
    """Score public training sets with and without grouping."""
    digits, digit_labels = read_builtin_dataset("mnist", str(paths.get_mnist_root()), train=True)
    datasets = {
        "MNIST": (digits, digit_labels),
        "CIFAR-10": (paths.get_split_directory("train"), None),
    }
    for name, (images, labels) in datasets.items():
        grouped = split_images(images, labels, "group")
        ungrouped = split_images(images, labels, "content")
        assert grouped.test is not None
        assert ungrouped.test is not None
        moved_rows = np.setxor1d(grouped.trainval.rows, ungrouped.trainval.rows)
        scores = score_pixels(grouped)
        baseline_scores = score_pixels(ungrouped)
        work = f"kNN on the pixels of {name}; {len(moved_rows)} images change split"
        yield _compare_accuracies(work, scores, baseline_scores)

        duplicate_rows = torch.cat(
            [_find_grouped_rows(grouped.trainval), _find_grouped_rows(grouped.test)]
        )
        is_duplicate = torch.isin(grouped.test.rows, duplicate_rows)
        was_duplicate = torch.isin(ungrouped.test.rows, duplicate_rows)
        work = "the same, on test images without a near duplicate"
        yield _compare_accuracies(work, scores[~is_duplicate], baseline_scores[~was_duplicate])
        if is_duplicate.any() and was_duplicate.any():
            work = "the same, on test images with a near duplicate"
            yield _compare_accuracies(work, scores[is_duplicate], baseline_scores[was_duplicate])


def _write_rotated_copies(source_directory: Path, output_directory: Path) -> int:
    """Save each image in four rotations, and return the number of files."""
    paths = list(source_directory.glob("*/*"))
    angles = (0, 90, 180, 270)
    for path in paths:
        class_directory = output_directory / path.parent.name
        class_directory.mkdir(exist_ok=True)
        with Image.open(path) as image:
            for angle in angles:
                image.rotate(angle).save(class_directory / f"{path.stem}_{angle}.jpg", quality=90)
    return len(paths) * len(angles)


def measure_reading(paths: BenchmarkPaths) -> Iterator[Row]:
    """Time the reading of small JPEG files with and without the search for near duplicates."""
    seconds = {}
    with tempfile.TemporaryDirectory() as directory:
        file_count = _write_rotated_copies(paths.get_split_directory("train"), Path(directory))
        for holdout_by in ("group", "content"):
            start = time.process_time()
            split_images(directory, None, holdout_by)
            seconds[holdout_by] = time.process_time() - start
    yield Row(
        f"reading and splitting {file_count:,} JPEG files, CPU time",
        f"{seconds['group']:.1f} s",
        _BASELINE,
        f"{seconds['content']:.1f} s",
        f"{seconds['group'] / seconds['content']:.2f}",
        "at most 1.25",
    )
