"""The package's logger and progress bars."""

import logging
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tqdm import tqdm

logger = logging.getLogger("cdssl_plugin")


class _TqdmHandler(logging.Handler):
    """Writes log records to stdout without corrupting an active progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + record.getMessage())
        sys.stdout.flush()


def enable_console_logging() -> None:
    """Print records of level INFO and above to stdout. Repeated calls have no effect."""
    if not is_console_logging_enabled():
        logger.addHandler(_TqdmHandler())
        logger.setLevel(logging.INFO)
        logger.propagate = False


def is_console_logging_enabled() -> bool:
    """Return whether `enable_console_logging` has been called in this process."""
    return any(isinstance(handler, _TqdmHandler) for handler in logger.handlers)


def create_progress_bar(enabled: bool = True, **tqdm_kwargs: Any) -> "tqdm":
    """Create a progress bar that is displayed only on a terminal or in a notebook."""
    from tqdm.auto import tqdm

    in_notebook = "ipykernel" in type(sys.stderr).__module__
    is_interactive = in_notebook or sys.stderr.isatty()
    return tqdm(leave=False, disable=not (enabled and is_interactive), **tqdm_kwargs)
