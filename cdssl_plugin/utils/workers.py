"""DataLoader worker processes."""

import os
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

CAN_FORK = sys.platform == "linux"
_MAX_DEFAULT_WORKERS = 32


def resolve_num_workers(num_workers: int | None) -> int:
    """Return `num_workers`, or for None one worker for each core that this process may use."""
    if num_workers is not None:
        return num_workers
    core_count = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    return min(core_count or 1, _MAX_DEFAULT_WORKERS)


class _QuietDataLoader(DataLoader):
    def check_worker_number_rationality(self) -> None:
        """Accept more workers than cores, which only an explicit `num_workers` can request."""

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        with warnings.catch_warnings():
            # The workers only decode images, and take no lock that a parent thread could hold.
            warnings.filterwarnings("ignore", r".*use of fork\(\) may lead to deadlocks")
            return super().__iter__()


def create_data_loader(dataset: Any, num_workers: int, **kwargs: Any) -> DataLoader:
    """Return a DataLoader that leaves the global generator unchanged, and forks where it can.

    Forked workers start without importing torch again.
    """
    return _QuietDataLoader(
        dataset,
        num_workers=num_workers,
        multiprocessing_context="fork" if num_workers and CAN_FORK else None,
        generator=torch.Generator(),
        **kwargs,
    )
