"""Whole commands, each in a new process and including its startup."""

import pickle
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image
from torchvision.datasets import cifar

from benchmarks.common import (
    BenchmarkPaths,
    Row,
    add_solo_learn_to_path,
    get_peak_megabytes,
    run_python,
)
from cdssl_plugin.cli import main
from cdssl_plugin.data.image_folder import ImageFolder

cifar.check_integrity = lambda *_: True  # `_write_cifar10` cannot reproduce the checksums.

_PRETRAIN_ARGS = (
    "pretrain",
    "recipe=custom",
    "backbone.name=small_cnn",
    "expander_dim=256",
    "probe.enabled=false",
)
_SCALING_IMAGE_COUNTS = (2_000, 20_000)


def _time_cli(*arguments: str, exit_code: int = 0) -> str:
    runs = [run_python("-m", "cdssl_plugin", *arguments, exit_code=exit_code) for _ in range(3)]
    return f"{min(seconds for seconds, _ in runs):.2f} s"


def benchmark_startup(_: BenchmarkPaths) -> Iterator[Row]:
    yield Row("cdssl --help", _time_cli("--help"), target="0.5 s")
    mistyped_time = _time_cli("pretrain", "max_epoch=3", exit_code=1)
    yield Row("a mistyped key", mistyped_time, target="before any data loads")


def _write_cifar10(paths: BenchmarkPaths, root: Path) -> None:
    """Convert the images to CIFAR's format, since solo-learn would probe a directory at 224 px."""
    directory = root / cifar.CIFAR10.base_folder
    directory.mkdir(parents=True)
    for split, files in (("train", cifar.CIFAR10.train_list), ("test", cifar.CIFAR10.test_list)):
        image_folder = ImageFolder.scan(paths.get_split_directory(split))
        images = np.array([Image.open(path).convert("RGB") for path in image_folder.paths])
        rows = images.transpose(0, 3, 1, 2).reshape(len(images), -1)
        classes, labels = np.unique(np.array(image_folder.get_class_names()), return_inverse=True)
        for index, (file_name, _) in enumerate(files):
            part = slice(index, None, len(files))
            content = {"data": rows[part], "labels": labels[part].tolist()}
            (directory / file_name).write_bytes(pickle.dumps(content))
    (directory / "batches.meta").write_bytes(pickle.dumps({"label_names": classes.tolist()}))


def benchmark_probe(paths: BenchmarkPaths) -> Iterator[Row]:
    # Imported here, since the timed processes run this file and must not load lightly for it.
    from benchmarks.baselines import find_best_allocation, run_solo_script

    add_solo_learn_to_path()
    _write_cifar10(paths, Path("datasets"))
    images = f"data.train_path={paths.get_split_directory('test')}"
    run_python("-m", "cdssl_plugin", *_PRETRAIN_ARGS, images, "max_steps=5", "output_dir=probed")
    probe_arguments = ("pretrained_feature_extractor=probed/last.ckpt", "recipe=cifar10")
    seconds, _ = run_python("-m", __name__, "linear", *probe_arguments)

    solo_command = ("main_linear.py", "--config-name=cdssl.yaml", *probe_arguments)

    def run_short_probe(worker_count: int) -> None:
        limits = ("max_steps=40", "+limit_val_batches=0")
        run_solo_script(*solo_command, *limits, f"data.num_workers={worker_count}")

    allocation = find_best_allocation(run_short_probe, warmup_steps=5)
    baseline_seconds, _ = run_python(
        "-m",
        __name__,
        *solo_command,
        f"data.num_workers={allocation.worker_count}",
        OMP_NUM_THREADS=str(allocation.thread_count),
    )
    yield Row(
        "linear probe and kNN, small_cnn",
        f"{seconds:.0f} s",
        "solo-learn's probe",
        f"{baseline_seconds:.0f} s",
        f"{baseline_seconds / seconds:.1f}x",
        "10x",
    )


def benchmark_scaling(paths: BenchmarkPaths) -> Iterator[Row]:
    image_paths = ImageFolder.scan(paths.get_split_directory("train")).paths
    for count in _SCALING_IMAGE_COUNTS:
        Path(str(count)).mkdir()
        for index, path in enumerate(image_paths[:count]):
            shutil.copy(path, f"{count}/{index}{Path(path).suffix}")
    pretrain_command = (*_PRETRAIN_ARGS, "max_epochs=1", "data.train_path={0}")
    command_templates = {
        "pretrain in memory": (*pretrain_command, "output_dir=cached{0}"),
        "pretrain streamed": (*pretrain_command, "output_dir=streamed{0}", "data.memory_gb=0"),
        "embed": ("embed", "checkpoint=cached{0}/last.ckpt", "images={0}", "output={0}.npz"),
    }
    for workload, template in command_templates.items():
        times = []
        cells = []
        for count in _SCALING_IMAGE_COUNTS:
            seconds, output = run_python("-m", __name__, *(part.format(count) for part in template))
            times.append(seconds)
            cells.append(f"{seconds:.1f} s, {float(output.split()[-1]):,.0f} MB")
        small_count, large_count = _SCALING_IMAGE_COUNTS
        yield Row(
            f"{workload}, {large_count:,} images",
            cells[1],
            f"{small_count:,} images",
            cells[0],
            f"{times[1] / times[0]:.1f}x the time",
            "at most 10x",
        )


if __name__ == "__main__":
    if sys.argv[1].endswith(".py"):
        from benchmarks.baselines import run_solo_script

        run_solo_script(*sys.argv[1:])
    else:
        main(sys.argv[1:])
    print(get_peak_megabytes())
