"""The datasets, result rows and timers that the benchmarks share."""

import io
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

ROOT = Path(__file__).resolve().parents[1]


class Row(NamedTuple):
    """One line of the printed table."""

    workload: str
    result: str
    baseline: str = ""
    baseline_result: str = ""
    ratio: str = ""
    target: str = ""


def create_throughput_row(
    workload: str, throughput: float, baseline: str, baseline_throughput: float, target: str = ""
) -> Row:
    """Return a row that compares two rates."""
    return Row(
        workload,
        f"{throughput:,.0f}/s",
        baseline,
        f"{baseline_throughput:,.0f}/s",
        f"{throughput / baseline_throughput:.1f}x",
        target,
    )


class MissingRequirementError(Exception):
    """A benchmark needs a dataset, a baseline or a device that this machine lacks."""


@dataclass(frozen=True)
class BenchmarkPaths:
    """Where the benchmarks read and write.

    Attributes:
        datasets: Contains MNIST/raw.
        images: Contains train/ and test/, with class directories of 32 px images.
        plot: The file for the plot of accuracy against time.
    """

    datasets: Path
    images: Path
    plot: Path

    def get_split_directory(self, split: str) -> Path:
        directory = self.images / split
        if not directory.is_dir():
            raise MissingRequirementError(f"no class directories of 32 px images in {directory}")
        return directory

    def get_mnist_root(self) -> Path:
        if not (self.datasets / "MNIST").is_dir():
            raise MissingRequirementError(f"no MNIST in {self.datasets}")
        return self.datasets


def add_solo_learn_to_path() -> Path:
    """Make the checkout in SOLO_LEARN_DIR importable, and return its path."""
    if not os.environ.get("SOLO_LEARN_DIR"):
        raise MissingRequirementError("SOLO_LEARN_DIR names no solo-learn checkout")
    checkout = (ROOT / os.environ["SOLO_LEARN_DIR"]).resolve()
    sys.path.append(str(checkout))
    return checkout


def get_synchronized_time() -> float:
    """Return the time in seconds, after a GPU has finished its queued work."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


@contextmanager
def suppress_output() -> Iterator[None]:
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        yield


def measure_best_times(
    functions: Sequence[Callable[[], object]], seconds: float, min_rounds: int = 1
) -> list[float]:
    """Call `functions` in turn for `seconds`, and return the shortest time of each."""
    all_times: list[list[float]] = [[] for _ in functions]
    deadline = get_synchronized_time() + seconds
    while len(all_times[0]) < min_rounds or get_synchronized_time() < deadline:
        for function, times in zip(functions, all_times, strict=True):
            start_time = get_synchronized_time()
            function()
            times.append(get_synchronized_time() - start_time)
    return [min(times) for times in all_times]


def measure_steps_per_second(train: Callable[[], object], warmup_steps: int) -> float:
    """Return the step rate of any eager training loop, from the calls of its optimizer."""
    times: list[float] = []
    events: list[torch.cuda.Event] = []

    def record_step(*_: object) -> None:
        times.append(time.perf_counter())
        if torch.cuda.is_available():  # An event is timed on the device, and stalls nothing.
            events.append(torch.cuda.Event(enable_timing=True))
            events[-1].record()

    with register_optimizer_step_post_hook(record_step), suppress_output():
        train()
    seconds = times[-1] - times[warmup_steps - 1]
    if events:
        events[-1].synchronize()
        seconds = events[warmup_steps - 1].elapsed_time(events[-1]) / 1000
    return (len(times) - warmup_steps) / seconds


def run_python(*arguments: object, exit_code: int = 0, **variables: str) -> tuple[float, str]:
    """Run Python in a new process with further environment `variables`.

    Returns:
        The wall time in seconds, and the standard output.
    """
    command = [sys.executable, *map(str, arguments)]
    environment = {**os.environ, "PYTHONPATH": str(ROOT), **variables}
    start_time = time.perf_counter()
    process = subprocess.run(command, capture_output=True, text=True, env=environment)
    if process.returncode != exit_code:
        raise RuntimeError(process.stderr)
    return time.perf_counter() - start_time, process.stdout


def get_peak_megabytes() -> float:
    """Return this process's peak memory on Linux. `getrusage` would start from the parent's."""
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024
