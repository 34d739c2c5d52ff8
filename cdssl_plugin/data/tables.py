"""CSV files and data frames that list image files with their labels and groups."""

import csv
import io
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cdssl_plugin.data.file_types import has_image_extension
from cdssl_plugin.data.labels import Label, parse_label, parse_number
from cdssl_plugin.errors import UserError

# Column names are compared by `normalize_name`.
FILE_NAMES = (
    *("file", "files", "filename", "filenames", "fname", "filepath", "path", "paths"),
    *("image", "images", "imagefile", "imagefilename", "imagename", "imagepath", "imageid"),
    *("img", "imgname", "imgpath", "imgid"),
)
LABEL_NAMES = (
    *("label", "labels", "class", "classes", "classname", "category", "target", "targets", "y"),
    *("labelid", "classid", "cls", "finelabel"),
)
_IDENTIFIER_NAMES = ("id", "name")
_INDEX_NAMES = ("", "index", "unnamed0")
_DELIMITERS = ",;\t|"
_DELIMITER_SAMPLE_LINES = 100
# Spreadsheets and pandas write the integer 1 as 1.0 or 1,0. A leading zero marks a code.
_INTEGER_PATTERN = re.compile(r"([+-]?(?:0|[1-9][0-9]*))(?:[.,]0{1,2}|\.0{4,})?")
_EXPONENT_PATTERN = re.compile(r"[+-]?[0-9](?:[.,][0-9]+)?[eE][+-][0-9]+")
_SPREADSHEET_ERRORS = ("#DIV/0!", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!")
_MIN_NUMERIC_CELLS = 4

type _Row = tuple[int, list[str]]
"""A line number and the cells of the row that ends on that line."""


def normalize_name(name: object) -> str:
    """Reduce a column name to lowercase letters and digits, so that "File Name" is "filename"."""
    return re.sub(r"[\W_]", "", str(name).lower())


def _parse_cell(cell: Any) -> Label:
    if isinstance(cell, str):
        text = unicodedata.normalize("NFKC", cell).replace("\N{MINUS SIGN}", "-")
        if match := _INTEGER_PATTERN.fullmatch(text):
            return int(match[1])
        if _EXPONENT_PATTERN.fullmatch(text):
            return parse_label(float(text.replace(",", ".")))
    return parse_label(cell)


def _raise_if_misspelled(labels: Sequence[Label], column: str) -> None:
    """Reject typing errors, each of which would become a class of its own."""
    counts = Counter(label for label in labels if label is not None)
    texts = [label for label in counts if isinstance(label, str)]
    spellings: dict[str, str] = {}
    for text in texts:
        key = unicodedata.normalize("NFKC", text).casefold().rstrip(".\0")
        # Single letters such as "a" and "A" are different classes.
        if len(key) > 1 and spellings.setdefault(key, text) != text:
            raise UserError(
                f"{column} has the labels {spellings[key]!r} and {text!r}. Use one spelling, or "
                "give different classes clearly different names"
            )
    words = [text for text in texts if parse_number(text) is None]
    if len(words) == 1 and counts[words[0]] == 1 and counts.total() > _MIN_NUMERIC_CELLS:
        raise UserError(f"{column}: expected numbers as in all other rows, got {words[0]!r}")


def _find_delimiter(text: str) -> str:
    """Return the delimiter that splits the most lines. `csv.Sniffer` fails on title rows."""
    lines = text.splitlines()[:_DELIMITER_SAMPLE_LINES]

    def count_split_lines(delimiter: str) -> int:
        return sum(len(cells) > 1 for cells in csv.reader(lines, delimiter=delimiter))

    # A comma also occurs in decimals and names, so it loses a tie.
    return max(reversed(_DELIMITERS), key=count_split_lines)


def _read_rows(path: str) -> list[_Row]:
    """Read the rows that are not empty."""
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UserError(f'{path} is not a UTF-8 text file. Save it as "CSV UTF-8"') from None
    rows: list[_Row] = []
    line_number = 0
    try:
        reader = csv.reader(
            io.StringIO(text), delimiter=_find_delimiter(text), skipinitialspace=True
        )
        for cells in reader:
            if any("\n" in cell and has_image_extension(cell, anywhere=True) for cell in cells):
                raise csv.Error("a quote is not closed")
            line_number = reader.line_num
            if any(cell.strip() for cell in cells):
                rows.append((line_number, [cell.strip() for cell in cells]))
    except csv.Error as error:
        raise UserError(f"{path}, line {line_number + 1}: {error}") from None
    if not rows:
        raise UserError(f"{path} is empty")
    return rows


def _find_header_index(rows: Sequence[_Row], file_column: str | None) -> int:
    """Return the index of the header below any title rows, or -1 if there is no header."""
    names = [normalize_name(file_column)] if file_column else [*FILE_NAMES, *_IDENTIFIER_NAMES]
    cell_counts = [sum(map(bool, cells)) for _, cells in rows]
    min_cell_count = min(2, max(cell_counts))
    for index, (_, cells) in enumerate(rows):
        if any(map(has_image_extension, cells)):
            return index - 1 if index and cell_counts[index - 1] >= min_cell_count else -1
        if cell_counts[index] >= min_cell_count and set(map(normalize_name, cells)) & set(names):
            return index
    return next(index for index, count in enumerate(cell_counts) if count >= min_cell_count)


@dataclass(frozen=True)
class Table:
    """Rows of cells under named columns.

    Attributes:
        name: The file's path, or another name for error messages.
        header: The column names. A file without a header has the columns "1", "2" and so on.
        rows: One cell for each column in every row.
    """

    name: str
    header: list[str]
    rows: list[list[Any]]

    @classmethod
    def from_csv(cls, path: str | os.PathLike, file_column: str | None = None) -> "Table":
        """Read a UTF-8 file that is delimited by commas, semicolons, tabs or vertical bars."""
        path = os.path.expanduser(path)
        numbered_rows = _read_rows(path)
        header_index = _find_header_index(numbered_rows, file_column)
        if header_index < 0:
            column_count = max(len(cells) for _, cells in numbered_rows)
            header = [str(number + 1) for number in range(column_count)]
        else:
            header = numbered_rows[header_index][1]
        rows = []
        for line_number, cells in numbered_rows[header_index + 1 :]:
            if any(cells[len(header) :]):
                raise UserError(
                    f"{path}, line {line_number}: expected {len(header)} cells as in the header, "
                    f"got {cells}. Quote a value that contains the delimiter"
                )
            if cells != header:  # Concatenated files repeat the header.
                rows.append(cells[: len(header)] + [""] * (len(header) - len(cells)))
        if not rows:
            raise UserError(f"{path} has no rows below its header {header}")
        return cls(path, header, rows)

    @classmethod
    def from_data_frame(cls, frame: Any) -> "Table":
        """Copy a pandas or Polars data frame."""
        columns = [list(frame[name]) for name in frame.columns]
        rows = [list(cells) for cells in zip(*columns, strict=True)]
        return cls("the data frame", [str(name) for name in frame.columns], rows)

    def _select_column(self, candidates: Sequence[int], key: str, value: str | None = None) -> int:
        if len(candidates) != 1:
            problem = (
                "cannot tell the column" if value is None else f"expected one column {value!r}"
            )
            raise UserError(
                f"{self.name}: {problem} for data.{key}. Set data.{key} to one of {self.header}"
            )
        return candidates[0]

    def find_columns(self, names: Iterable[str]) -> list[int]:
        """Return the indices of the columns that have one of `names`."""
        normalized_names = set(map(normalize_name, names))
        return [
            index
            for index, name in enumerate(self.header)
            if normalize_name(name) in normalized_names
        ]

    def find_column(self, name: str, key: str) -> int:
        """Return the index of the column `name`, which the config key `data.<key>` gave."""
        if self.header.count(name) == 1:
            return self.header.index(name)
        return self._select_column(self.find_columns([name]), key, name)

    def find_file_column(self, name: str | None = None) -> int:
        """Return the index of the column `name`, or of the column that evidently lists files."""
        if name is not None:
            return self.find_column(name, "file_column")
        with_extensions = [
            index
            for index in range(len(self.header))
            if any(has_image_extension(str(row[index])) for row in self.rows)
        ]
        with_names = self.find_columns(FILE_NAMES)
        candidates = (
            [index for index in with_extensions if index in with_names]
            or with_extensions
            or with_names
            or self.find_columns(_IDENTIFIER_NAMES)
        )
        return self._select_column(candidates, "file_column")

    def find_label_column(self, name: str | None, used_columns: Iterable[int | None]) -> int | None:
        """Return the index of the column `name`, or of the column that evidently holds labels.

        Args:
            name: The value of `data.label_column`.
            used_columns: The file column and the group column.

        Returns:
            None if the table has no other columns than `used_columns` and a row index.
        """
        if name is not None:
            return self.find_column(name, "label_column")
        remaining = set(range(len(self.header))) - {*used_columns, *self.find_columns(_INDEX_NAMES)}
        candidates = remaining.intersection(self.find_columns(LABEL_NAMES))
        candidates = candidates or set(filter(self._has_values, remaining))
        return self._select_column(sorted(candidates), "label_column") if candidates else None

    def parse_files(self, index: int) -> list[str]:
        """Return the column's file names, with a numeric ID such as 17.0 as "17"."""
        names = (str(row[index]) for row in self.rows)
        return [match[1] if (match := _INTEGER_PATTERN.fullmatch(name)) else name for name in names]

    def parse_groups(self, index: int) -> list[Label]:
        """Return the column's values, with text such as "3" or "3.0" as an integer."""
        values = [_parse_cell(row[index]) for row in self.rows]
        for value in values:
            if value in _SPREADSHEET_ERRORS:
                raise UserError(f"{self._describe_column(index)} has the spreadsheet error {value}")
        return values

    def parse_labels(self, index: int) -> list[Label]:
        """Return the column's values as `parse_groups` does, and check their spelling."""
        labels = self.parse_groups(index)
        _raise_if_misspelled(labels, self._describe_column(index))
        return labels

    def _describe_column(self, index: int) -> str:
        return f"{self.name}: the column {self.header[index]!r}"

    def _has_values(self, index: int) -> bool:
        return any(str(row[index]) for row in self.rows)
