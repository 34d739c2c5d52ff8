"""Atomic file writes, so that a crash or a full disk never leaves a partial file."""

import csv
import io
import json
import os
import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from cdssl_plugin.errors import UserError

FORMAT_VERSION = 3
"""The format version of checkpoints and JSON files."""

TEMPORARY_FILE_PATTERN = ".cdssl-*.partial"
"""Matches the files that `atomic_write` leaves behind if its process is killed."""

_LOCK_TIMEOUT_SECONDS = 5
_MAX_NAME_LENGTH = 120
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Open a uniquely named temporary file, which replaces `path` once it is written and synced."""
    temporary_path = path.parent / TEMPORARY_FILE_PATTERN.replace("*", secrets.token_hex(8))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary_path.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)
    except OSError as error:
        note = " The existing file is unchanged." if os.path.isfile(path) else ""
        raise UserError(f"cannot write {path}: {error.strerror}.{note}") from error


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create `directory` and hold an exclusive lock on it."""
    from filelock import FileLock, Timeout

    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(directory / ".lock").acquire(timeout=_LOCK_TIMEOUT_SECONDS)
    except Timeout:
        raise UserError(f"another run is using {directory}") from None
    with lock:
        yield


def sanitize_name(text: str) -> str:
    """Convert `text` to a valid name for one directory."""
    return re.sub(r"[^\w.-]+", "_", text).lstrip(".-")[-_MAX_NAME_LENGTH:]


def write_text(path: Path, text: str) -> None:
    """Write `text` atomically, in UTF-8."""
    with atomic_write(path) as file:
        file.write(text.encode(errors="replace"))


def write_json(path: Path, values: Mapping[str, Any]) -> None:
    """Write `values` atomically, with the key `format_version` added."""
    write_text(path, json.dumps({"format_version": FORMAT_VERSION, **values}, indent=1) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    """Read a JSON object, and check its `format_version`."""
    try:
        values = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}") from None
    check_format_version(values, path)
    return values


def check_format_version(values: Mapping[str, Any], path: Path) -> None:
    """Raise a `UserError` if `values`, read from `path`, were written by a newer release."""
    if values.get("format_version", 1) > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {values['format_version']}, and this release reads up to "
            f"{FORMAT_VERSION}: upgrade cdssl_plugin"
        )


def _escape_formula(value: object) -> object:
    is_formula = isinstance(value, str) and value.startswith(_FORMULA_PREFIXES)
    return f"'{value}" if is_formula else value


def write_csv(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    """Write one column for each key. Text that a spreadsheet would run as a formula is escaped."""
    columns = list(dict.fromkeys(key for row in rows for key in row))
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, columns)
    writer.writeheader()
    writer.writerows({key: _escape_formula(value) for key, value in row.items()} for row in rows)
    write_text(path, buffer.getvalue())


def raise_if_exists(paths: Sequence[Path], remedy: str) -> None:
    """Raise a `UserError` that ends in `remedy` if one of `paths` exists."""
    for path in paths:
        if path.exists():
            raise UserError(f"{path} exists; {remedy}")


def is_cdssl_json(path: Path, key: str) -> bool:
    """Return whether `write_json` wrote `path`, and the file contains `key`."""
    try:
        return {"format_version", key} <= set(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return False
