"""Labels and groups that are looked up by file name."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cdssl_plugin.data.labels import Label, parse_label
from cdssl_plugin.data.tables import Table
from cdssl_plugin.errors import UserError
from cdssl_plugin.utils.logging import logger

type _Parts = tuple[str, ...]


class AmbiguousFileError(UserError):
    """A file name that matches several images, or that has several values."""


def _split_path(path: Any) -> _Parts:
    """Split a POSIX or Windows path into its components."""
    text = unicodedata.normalize("NFC", str(path))
    return tuple(part for part in re.split(r"[\\/]", text) if part not in ("", ".", ".."))


class _PathIndex:
    """Finds paths by their last components, with or without the extension."""

    def __init__(self, paths: Sequence[str]) -> None:
        absolute_paths = [os.path.abspath(path) for path in paths]
        self._parts = [_split_path(path) for path in absolute_paths]
        root = os.path.commonpath(list(set(map(os.path.dirname, absolute_paths))))
        self._root_length = len(_split_path(root))
        self._indices_by_length: dict[int, dict[_Parts, list[int]]] = {}

    def _build_index(self, length: int) -> dict[_Parts, list[int]]:
        indices = defaultdict(list)
        for index, parts in enumerate(self._parts):
            *directories, name = parts[-length:]
            stem, extension = os.path.splitext(name)
            for variant in {name, stem, stem + extension.lower()}:
                indices[*directories, variant].append(index)
        return indices

    def find(self, suffix: _Parts) -> list[int]:
        """Return the indices of the paths that end in `suffix`."""
        if not suffix:
            return []
        if len(suffix) not in self._indices_by_length:
            self._indices_by_length[len(suffix)] = self._build_index(len(suffix))
        indices = self._indices_by_length[len(suffix)].get(suffix, [])
        # A path relative to the common root is exact: "1.png" is then not "cats/1.png".
        exact_length = self._root_length + len(suffix)
        return [index for index in indices if len(self._parts[index]) == exact_length] or indices

    def count_distinct(self, indices: Sequence[int]) -> int:
        """Count the different files among `indices`, since a list can repeat a file."""
        return len({self._parts[index] for index in indices})


@dataclass(frozen=True)
class FileAnnotations:
    """A label or a group for each of a list of files.

    Attributes:
        name: The CSV file or the argument that the values came from, for messages.
        files: File names, or relative or absolute paths, with or without the extension.
        values: One for each of `files`.
    """

    name: str
    files: Sequence[Any]
    values: Sequence[Label]

    @classmethod
    def from_mapping(cls, mapping: Any, argument: str) -> "FileAnnotations":
        """Read a dict, or a pandas Series that is indexed by file name."""
        pairs = list(mapping.items())
        values = [parse_label(value, argument) for _, value in pairs]
        return cls(argument, [file for file, _ in pairs], values)

    def match(self, paths: Sequence[str]) -> dict[int, Label]:
        """Return the value of each of `paths` that is listed, by its index in `paths`."""
        path_index = _PathIndex(paths)
        file_parts = [_split_path(file) for file in self.files]
        # Paths that were written elsewhere lose as few leading directories as possible.
        for start in range(max(map(len, file_parts), default=0)):
            values: dict[int, Label] = {}
            for file, parts, value in zip(self.files, file_parts, self.values, strict=True):
                indices = path_index.find(parts[start:])
                if path_index.count_distinct(indices) > 1:
                    raise AmbiguousFileError(
                        f"{self.name}: '{file}' matches both {paths[indices[0]]} and "
                        f"{paths[indices[-1]]}. List each file with its directory and extension"
                    )
                for index in indices:
                    if values.setdefault(index, value) != value:
                        raise AmbiguousFileError(
                            f"{self.name}: expected one value for {paths[index]}, got "
                            f"{values[index]!r} and {value!r}"
                        )
            if values:
                return values
        return {}

    def look_up(self, paths: Sequence[str]) -> list[Label]:
        """Return the value of each of `paths`, with None and a warning for unlisted files."""
        values = self.match(paths)
        if not values:
            example = f"lists files such as '{self.files[0]}'" if self.files else "lists no files"
            raise UserError(
                f"{self.name} {example}, and matches none of the images, such as {paths[0]}"
            )
        if unlisted_paths := [path for index, path in enumerate(paths) if index not in values]:
            logger.warning(
                "%s does not list %d of the %d images, such as %s",
                self.name,
                len(unlisted_paths),
                len(paths),
                unlisted_paths[0],
            )
        return [values.get(index) for index in range(len(paths))]


@dataclass(frozen=True)
class TableAnnotations:
    """The files that a table lists, with its label and group columns where it has them."""

    files: list[str]
    labels: FileAnnotations | None
    groups: FileAnnotations | None

    @classmethod
    def from_table(
        cls,
        table: Table,
        *,
        file_column: str | None = None,
        label_column: str | None = None,
        group_column: str | None = None,
        ignore_labels: bool = False,
    ) -> "TableAnnotations":
        """Select the columns by the given names, and detect the file and label columns."""
        file_index = table.find_file_column(file_column)
        files = table.parse_files(file_index)
        labels = None
        groups = None
        group_index = None
        if group_column is not None:
            group_index = table.find_column(group_column, "group_column")
            groups = FileAnnotations(table.name, files, table.parse_groups(group_index))
        if not ignore_labels:
            label_index = table.find_label_column(label_column, (file_index, group_index))
            if label_index is not None:
                labels = FileAnnotations(table.name, files, table.parse_labels(label_index))
        return cls(files, labels, groups)
