"""Progress reporting and thread limits for the evaluation loops."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch

from cdssl_plugin.utils.logging import create_progress_bar, logger

_LOG_INTERVAL_SECONDS = 10
_MIN_PARALLEL_ELEMENTS = 2**24


def track_progress[T](items: Iterable[T], total: int, description: str) -> Iterator[T]:
    """Yield `items`, with a progress bar on a terminal and periodic log lines elsewhere."""
    last_log_time = time.monotonic()
    with create_progress_bar(total=total, desc=description, delay=1) as bar:
        for index, item in enumerate(items):
            if bar.disable and time.monotonic() - last_log_time >= _LOG_INTERVAL_SECONDS:
                logger.info(f"{description}: {index:,} of {total:,}")
                last_log_time = time.monotonic()
            yield item
            bar.update()


@contextmanager
def limit_threads(element_count: int = 0) -> Iterator[None]:
    """Run on one CPU thread unless the operands have many elements (`element_count`).

    Every multithreaded operation ends in a barrier. When other processes occupy the cores, each
    barrier costs a scheduler time slice, which is far longer than a small operation takes.
    """
    thread_count = torch.get_num_threads()
    if thread_count == 1 or element_count >= _MIN_PARALLEL_ELEMENTS:
        yield
        return
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)
