"""python -m benchmarks [GROUP ...]: print the tables of docs/speed.md. Use an idle machine."""

import argparse
import contextlib
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from benchmarks import commands, gpu, loss, reading, time_to_accuracy, training
from benchmarks.common import BenchmarkPaths, MissingRequirementError, Row

GROUPS: dict[str, Callable[[BenchmarkPaths], Iterator[Row]]] = {
    "loss": loss.benchmark_speed,
    "memory": loss.benchmark_memory,
    "views": training.benchmark_views,
    "mnist": training.benchmark_mnist,
    "cifar": training.benchmark_cifar,
    "share": training.benchmark_loss_fraction,
    "processes": training.benchmark_processes,
    "resnet": training.benchmark_resnet_step,
    "probe": commands.benchmark_probe,
    "startup": commands.benchmark_startup,
    "scaling": commands.benchmark_scaling,
    "leakage": reading.measure_leakage,
    "grouping": reading.measure_accuracy_change,
    "reading": reading.measure_reading,
    "race": time_to_accuracy.benchmark_time_to_accuracy,
    "gpu": gpu.benchmark_gpu,
}


def _print_row(row: Row) -> None:
    print(f"| {' | '.join(row)} |", flush=True)


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"any of {', '.join(GROUPS)}; by default all")
    parser.add_argument("--datasets", type=Path, default="datasets", help="contains MNIST/raw")
    parser.add_argument(
        "--images", type=Path, default="datasets/cifar10-jpeg", help="contains train/ and test/"
    )
    parser.add_argument("--plot", type=Path, default="race.png", help="the plot of the race")
    arguments = parser.parse_args()
    if unknown_groups := set(arguments.groups).difference(GROUPS):
        parser.error(f"unknown groups {sorted(unknown_groups)}")
    return arguments


def main() -> None:
    arguments = _parse_arguments()
    paths = BenchmarkPaths(
        arguments.datasets.resolve(), arguments.images.resolve(), arguments.plot.resolve()
    )
    warnings.simplefilter("ignore")
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads\n")
    _print_row(Row("workload", "result", "baseline", "its result", "ratio", "target"))
    _print_row(Row(*["---"] * len(Row._fields)))
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        for group in arguments.groups or GROUPS:
            try:
                for row in GROUPS[group](paths):
                    _print_row(row)
            except MissingRequirementError as error:
                _print_row(Row(group, f"unmeasured: {error}"))


if __name__ == "__main__":
    main()
