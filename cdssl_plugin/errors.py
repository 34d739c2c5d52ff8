"""Exceptions for errors that the user can correct, and helpers that format their messages."""

import difflib
from collections.abc import Iterable, Sequence


class UserError(ValueError):
    """Raised for invalid input or a run that cannot continue. The CLI omits the traceback."""


class DivergenceError(UserError):
    """Raised when the loss or the weights are no longer finite."""


def find_closest_match(name: object, valid_names: Iterable[str]) -> str:
    """Return the entry of the non-empty `valid_names` closest to `name`, ignoring case."""
    names_by_lowercase = {valid_name.lower(): valid_name for valid_name in valid_names}
    (match,) = difflib.get_close_matches(str(name).lower(), names_by_lowercase, n=1, cutoff=0)
    return names_by_lowercase[match]


def format_unknown_name(category: str, name: object, valid_names: Iterable[str]) -> str:
    """Return a message that `name` is an unknown `category`, with the closest valid name."""
    suggestion = find_closest_match(name, valid_names)
    return f"unknown {category} '{name}'; did you mean '{suggestion}'?"


def format_list(items: Sequence[str], max_count: int = 20) -> str:
    """Format up to `max_count` items as indented lines, followed by the number omitted."""
    lines = list(items[:max_count])
    if len(items) > max_count:
        lines.append(f"... and {len(items) - max_count} more")
    return "".join(f"\n  {line}" for line in lines)
