"""CSV files as people, pandas and spreadsheets write them."""

from pathlib import Path

import pytest

from cdssl_plugin.data.annotations import TableAnnotations
from cdssl_plugin.data.tables import Table
from cdssl_plugin.errors import UserError


def read_annotations(content, **columns):
    Path("labels.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    table = Table.from_csv("labels.csv", columns.get("file_column"))
    return TableAnnotations.from_table(table, **columns)


@pytest.mark.parametrize(
    "content",
    [
        "file,label\na.png,1\nb.png,-1\n",
        "\ufeffFile Name;Class\r\na.png;1,0\r\nb.png;-1,0\r\n",
        "label\tpath\n1.0\ta.png\n-1.0\tb.png",
        "sep=;\nExport, January\n\nfile;label\n\na.png;1\n;\nb.png;\N{MINUS SIGN}1\n",
        'file, label\n"a.png", 1E+00 \nfile, label\n"b.png", "-1"\n',
        ",scan,grade,\n0,a.png,1,\n1,b.png,-1,\n",
        "image,mask,width,label\na.png,a_mask.png,9,1\nb.png,b_mask.png,9,-1\n",
        "a.png,1\nb.png,-1\n",
    ],
)
def test_csv_dialects_give_the_same_labels(content):
    annotations = read_annotations(content)
    assert annotations.files == ["a.png", "b.png"]
    assert annotations.labels.values == [1, -1]


def test_columns_are_selected_by_name():
    annotations = read_annotations(
        "key,Patient ID,dx,age\n17.0,007,nevus,50\n18.0,7,,60\n",
        file_column="key",
        label_column="dx",
        group_column="patient_id",
    )
    assert annotations.files == ["17", "18"]
    assert annotations.labels.values == ["nevus", None]
    assert annotations.groups.values == ["007", 7]


def test_table_with_only_groups_has_no_labels():
    annotations = read_annotations("file,patient\na.png,1\n", group_column="patient")
    assert annotations.labels is None
    assert annotations.groups.values == [1]


@pytest.mark.parametrize(
    ("content", "columns", "message"),
    [
        ("file,dx,age\na.png,x,1\n", {}, r"data.label_column to one of \['file', 'dx', 'age'\]"),
        ("a,b\n1,2\n", {}, "data.file_column"),
        ("file,label\na.png,x\n", {"group_column": "patient"}, "one column 'patient'"),
        ("file,label\na.png,dog, large\nb.png,cat\n", {}, "line 2: expected 2 cells"),
        ('file,label\na.png,"dog\nb.png,cat\n', {}, "line 2: a quote is not closed"),
        ("file,label\na.png,cat\nb.png,Cat.\n", {}, "the labels 'cat' and 'Cat.'"),
        ("file,label\na.png,1\nb.png,#REF!\n", {}, "spreadsheet error #REF!"),
        ("id,label\n1,0\n2,1\n3,0\n4,1\n5,about 1\n", {}, "expected numbers.*'about 1'"),
        ("file,label\na.png,é\n".encode("cp1252"), {}, "CSV UTF-8"),
        ("file,label\n", {}, "no rows"),
        ("", {}, "is empty"),
    ],
)
def test_ambiguous_or_malformed_csv_is_rejected(content, columns, message):
    with pytest.raises(UserError, match=message):
        read_annotations(content, **columns)
