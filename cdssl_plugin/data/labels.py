"""Conversion and validation of labels and groups. Every label passes through `parse_label`."""

import os
import unicodedata
from collections.abc import Hashable, Iterable, Mapping, Sequence
from enum import Enum
from typing import Any

import numpy as np

from cdssl_plugin.errors import UserError
from cdssl_plugin.utils.logging import logger

type Label = Hashable | None
"""A class or a group. None means that the image has none."""

type GroupInput = Iterable[Any] | Mapping[Any, Any] | None
"""One value for each image, or a mapping from file name to value."""

type LabelInput = GroupInput | str | os.PathLike
"""A `GroupInput`, a data frame with a file column and a label column, or a CSV file's path."""

UNLABELED = -1

# How Python, pandas, R, SQL and spreadsheets write a missing value, in lowercase.
_MISSING_VALUE_TEXTS = frozenset({"", "nan", "<na>", "na", "n/a", "#n/a", "null", "\\n"})
_MAX_FRACTIONAL_CLASSES = 20
_MIN_LABELS_TO_CHECK_UNIQUENESS = 20
_MAX_SINGLETON_FRACTION = 0.75
_IGNORE_LABELS_HINT = "or pass data.no_labels=true to ignore the labels"


def parse_label(value: Any, argument: str = "labels") -> Label:
    """Convert one label or group to a Python scalar, or to None if it is missing.

    Args:
        value: A number or text, or an array, tensor or list that holds exactly one. A group may
            also be a tuple.
        argument: The argument that `value` came from, for the error message.
    """
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, list | tuple) and len(value) == 1:
        return parse_label(value[0], argument)
    if isinstance(value, list | tuple) and argument == "groups":  # Such as (site, patient).
        return tuple(parse_label(part, argument) for part in value)
    if value is np.ma.masked:
        return None
    if hasattr(value, "item") and all(length == 1 for length in np.shape(value)):
        value = value.item()
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    if isinstance(value, str):
        text = unicodedata.normalize("NFC", value.strip())
        return None if text.lower() in _MISSING_VALUE_TEXTS else text
    if hasattr(value, "__len__") or hasattr(value, "getpixel") or not isinstance(value, Hashable):
        shape = f" of shape {tuple(value.shape)}" if hasattr(value, "shape") else ""
        raise UserError(
            f"{argument}: expected one number or name for each image, got a "
            f"{type(value).__name__}{shape}. Convert one-hot labels with argmax, "
            f"{_IGNORE_LABELS_HINT}"
        )
    # NaN and NaT differ from themselves, and a comparison with pandas.NA gives pandas.NA.
    if (value == value) is not True:
        return None
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value


def parse_labels(values: Any, image_count: int, argument: str = "labels") -> list[Label]:
    """Convert a sequence, array, tensor or column with one value for each image to a list."""
    if isinstance(values, str | set | frozenset) or not isinstance(values, Iterable):
        raise UserError(
            f"{argument}: expected one value for each image or a dict from file name to value, "
            f"got {values!r:.80}"
        )
    if hasattr(values, "columns"):  # Iterating over a data frame gives its column names.
        values = np.asarray(values, dtype=object)
    values = values.tolist() if hasattr(values, "tolist") else list(values)
    if len(values) != image_count:
        raise UserError(
            f"{argument}: expected one value for each image, got {image_count} images and "
            f"{len(values)} {argument}"
        )
    return [parse_label(value, argument) for value in values]


def parse_number(label: Label) -> float | None:
    """Return `label` as a number, or None if it is text of another kind."""
    try:
        return float(str(label).replace(",", "."))
    except ValueError:
        return None


def _raise_if_continuous(classes: set[Label], label_count: int) -> None:
    numbers = [number for number in map(parse_number, classes) if number is not None]
    if len(numbers) < len(classes) or all(number.is_integer() for number in numbers):
        return
    if len(classes) > min(_MAX_FRACTIONAL_CLASSES, max(2, label_count / 2)):
        raise UserError(
            f"labels: expected classes, got {len(classes):,} continuous values from "
            f"{min(numbers):g} to {max(numbers):g}. Bin them into classes, for example with "
            f"numpy.digitize, {_IGNORE_LABELS_HINT}"
        )


def raise_if_labels_are_unique(labels: Sequence[Label]) -> None:
    """Reject identifiers and measurements, where held-out images have no class to be found in."""
    present = [label for label in labels if label is not None]
    class_count = len(set(present))
    if len(present) >= _MIN_LABELS_TO_CHECK_UNIQUENESS and (
        class_count > _MAX_SINGLETON_FRACTION * len(present)
    ):
        raise UserError(
            f"labels: expected classes of several images, got {class_count:,} different values "
            f"for {len(present):,} images. Bin them into classes, {_IGNORE_LABELS_HINT}"
        )


def validate_labels(labels: Sequence[Label]) -> list[Label]:
    """Check that all parsed labels of a dataset are classes, and replace -1 with None.

    -1 is a class where it cannot mean "unlabeled": in the binary labels -1 and 1, and beside
    other negative numbers.
    """
    classes = set(labels) - {None}
    if "None" in classes:
        raise UserError(
            "labels: the text 'None' can be a class or a missing label. Rename the class, for "
            "example to 'none', or leave missing labels empty"
        )
    _raise_if_continuous(classes, sum(label is not None for label in labels))
    has_other_negatives = any(
        isinstance(label, int | float) and label < 0 for label in classes - {UNLABELED}
    )
    if UNLABELED not in classes or classes == {UNLABELED, 1} or has_other_negatives:
        return list(labels)
    if len(classes) == 2:
        (other_class,) = classes - {UNLABELED}
        raise UserError(
            f"labels: got only -1 and {other_class!r}, and -1 marks an unlabeled image. Give "
            f"that class another label, {_IGNORE_LABELS_HINT}"
        )
    logger.info("%d image(s) have the label -1, and count as unlabeled", labels.count(UNLABELED))
    return [None if label == UNLABELED else label for label in labels]
