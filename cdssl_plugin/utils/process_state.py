"""Context managers that change process-wide state and restore it afterward."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress


@contextmanager
def replace_argv(arguments: list[str]) -> Iterator[None]:
    """Set `sys.argv` to `arguments`, for libraries and scripts that read it."""
    original_arguments = sys.argv
    sys.argv = arguments
    try:
        yield
    finally:
        sys.argv = original_arguments


@contextmanager
def ignore_missing_matplotlib_backend() -> Iterator[None]:
    """Import matplotlib even if MPLBACKEND names a backend that is not installed.

    A notebook exports its backend to the scripts that it starts, which may run in another
    environment. Our figures need no backend. An installed backend stays selected for the caller.
    """
    backend = os.environ.pop("MPLBACKEND", None)
    try:
        if backend and "matplotlib" not in sys.modules:
            import matplotlib

            with suppress(ValueError):
                matplotlib.rcParams["backend"] = backend
        yield
    finally:
        if backend is not None:
            os.environ["MPLBACKEND"] = backend
