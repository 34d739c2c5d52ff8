"""torchvision's datasets, on small files in their formats."""

import time
import urllib.error
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torchvision

from cdssl_plugin import load as load_encoder
from cdssl_plugin.data import builtin
from cdssl_plugin.data.builtin import read_builtin_dataset
from cdssl_plugin.evaluation import metrics as evaluation_metrics
from tests.helpers import (
    CPU_ARGS,
    SHORT_RUN_ARGS,
    read_metrics,
    read_results,
    run_cli,
    run_cli_expecting_error,
    write_dataset,
)


@pytest.fixture(autouse=True)
def _block_downloads(monkeypatch):
    def raise_url_error(*_, **__):
        raise urllib.error.URLError("no network")

    monkeypatch.setattr(torchvision.datasets.utils, "check_md5", lambda *_, **__: True)
    monkeypatch.setattr(torchvision.datasets.utils, "download_url", raise_url_error)


@pytest.mark.parametrize("name", ["mnist", "cifar10", "cifar100", "stl10"])
def test_builtin_dataset_returns_pixels_and_labels(name):
    expected = write_dataset("datasets", name, 12)
    pixels, labels = read_builtin_dataset(name, "datasets", train=False)
    np.testing.assert_array_equal(pixels, expected[..., :1] if name == "mnist" else expected)
    assert list(labels) == [index % 10 for index in range(12)]


@pytest.mark.parametrize(
    ("name", "subdirectory"), [("mnist", "MNIST/raw"), ("cifar100", "cifar-100-python")]
)
def test_failed_download_names_the_expected_directory(name, subdirectory):
    assert str(Path("datasets", subdirectory).absolute()) in run_cli_expecting_error(
        "pretrain", f"recipe={name}"
    )


def test_cifar_trains_resnet_18_with_the_small_stem():
    write_dataset("datasets", "cifar10", 10)
    run_cli(
        "pretrain",
        "recipe=cifar10",
        *SHORT_RUN_ARGS,
        "max_steps=2",
        "probe.enabled=false",
        "output_dir=r",
    )
    backbone = load_encoder("r/last.ckpt").backbone
    assert (backbone.conv1.kernel_size, backbone.conv1.padding) == ((3, 3), (2, 2))
    assert read_metrics("r")[-1]["step"] == "2"


def test_unlabeled_images_are_trained_on_but_excluded_from_probes(monkeypatch):
    train_labels = []
    evaluate_knn = evaluation_metrics.evaluate_knn

    def record_train_labels(train, *args):
        train_labels.append(train.labels)
        return evaluate_knn(train, *args)

    monkeypatch.setattr(evaluation_metrics, "evaluate_knn", record_train_labels)
    write_dataset("datasets", "stl10", 16)
    run_cli(
        "pretrain",
        "recipe=stl10",
        "backbone.name=small_cnn",
        *SHORT_RUN_ARGS,
        *CPU_ARGS,
        "output_dir=r",
    )
    assert read_metrics("r")[0]["step"] == "2"  # 16 with labels and 16 without
    assert [(len(labels), labels.min()) for labels in train_labels] == [(16, 0), (16, 0)]


def test_transfer_evaluation_converts_image_size_and_channels():
    write_dataset("datasets", "mnist")
    write_dataset("datasets", "cifar10", 10)
    run_cli("pretrain", "recipe=mnist", *SHORT_RUN_ARGS, "probe.enabled=false", "output_dir=r")
    linear_arguments = ("linear", "pretrained_feature_extractor=r/last.ckpt")
    run_cli(
        *linear_arguments,
        "--config-name",
        "mnist_to_digits.yaml",
        "max_epochs=3",
        "output_dir=digits",
    )
    assert read_results("digits")["trained"]["linear_top1"] > 80
    run_cli(*linear_arguments, "recipe=cifar10", "max_epochs=1", "output_dir=color")
    assert read_results("color")["trained"]["few_shot_top1"] == 100  # Each class has one image.
    assert "from cifar10, not mnist" in run_cli_expecting_error(
        *linear_arguments, "--config-name", "cifar10_to_stl10.yaml"
    )


def test_ranks_download_one_at_a_time(monkeypatch):
    events = []

    def download(*_, **__):
        events.append("begin")
        time.sleep(0.2)
        events.append("end")
        return SimpleNamespace(data=np.zeros((1, 2, 2, 3)), targets=[0])

    monkeypatch.setitem(builtin._TORCHVISION_DATASETS, "cifar10", (download, ""))
    with ThreadPoolExecutor(2) as executor:
        list(
            executor.map(
                lambda _: read_builtin_dataset("cifar10", "datasets", train=True), range(2)
            )
        )
    assert events == ["begin", "end"] * 2
