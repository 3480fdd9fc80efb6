import csv
import io
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastreg.pipeline import data
from fastreg.pipeline.errors import PipelineError
from tests.pipeline.toy import write_photos

LABELS = {"a.jpg": "café", "b c.jpg": "café", "d,e;f.PNG": 'big, "old" dog', "ü.png": "7"}


@pytest.fixture(autouse=True)
def _files():
    Path("images").mkdir()
    for name in LABELS:
        Path("images", name).touch()


def read(content):
    Path("labels.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    listing = data.list_files("labels.csv")
    return {split: {Path(path).name: label for label, path in pairs} for split, pairs in listing.splits.items()}


@settings(max_examples=200, deadline=None)
@given(
    separator=st.sampled_from(",;\t|"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    headings=st.sampled_from([None, ["file", "label"], ["Bild", "Tier"], [" File Name", "Class "]]),
    prefix=st.sampled_from(["", "images/", "./images/", "images\\"]),
    names=st.permutations(list(LABELS)),
    changes=st.sets(st.sampled_from(["title", "swap", "spaces", "empty rows", "empty column", "index", "twice"])),
)
def test_a_table_reads_the_same_however_it_was_saved(
    separator, encoding, ending, quoting, headings, prefix, names, changes
):
    rows = [[prefix + name, LABELS[name]] for name in names + names[:1] * ("twice" in changes)]
    rows = [headings, *rows] if headings else rows
    if "swap" in changes:
        rows = [row[::-1] for row in rows]
    if "spaces" in changes:
        rows = [[f"{cell} " for cell in row] for row in rows]
    if "index" in changes and headings:
        rows = [[number or "", *row] for number, row in enumerate(rows)]
    if "empty column" in changes:
        rows = [["", *row, ""] for row in rows]
    if "empty rows" in changes:
        rows = [[], *rows[:2], ["", ""], *rows[2:], [], [" "]]
    if "title" in changes:
        rows = [["Our photos"], *rows]
    csv.writer(text := io.StringIO(), delimiter=separator, lineterminator=ending, quoting=quoting).writerows(rows)
    assert read(text.getvalue().encode(encoding)) == {"train": LABELS}


def test_splits_other_columns_and_rows_without_a_label():
    content = "id,file,notes,label,split\n1,a.jpg,dark,1.0,Training\n2,ü.png,,2,val\n3,b c.jpg,,#REF!,test\n"
    assert read(content) == {"train": {"a.jpg": "1"}, "validation": {"ü.png": "2"}}
    assert data.list_files("labels.csv").notes == ["Skipped rows with no label: 1, on line 4"]
    assert read("id,file,label\n1,a.jpg,\n2,ü.png,\n") == {}


def test_a_table_gives_the_data_set_that_its_folders_give():
    paths = sorted(write_photos("photos").glob("*/*"), reverse=True)
    Path("labels.csv").write_text("".join(f"{path};{path.parent.name}\n" for path in paths), encoding="utf-8")
    assert data.load("labels.csv").fingerprint() == data.load("photos").fingerprint()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "needs a column of image files"),
        ("id,label\n1,cat\n", "needs a column of image files"),
        ("a.jpg\nü.png\n", "and a column of labels"),
        ("a.jpg,cat\ngone.jpg,dog\n", "line 2, names 'gone.jpg', which is no file"),
        ("gone.heic,dog\na.jpg,cat\n", "line 1, names 'gone.heic'"),
        ("a.jpg,cat\nimages/a.jpg,dog\n", "line 2, lists images/a.jpg again"),
        ("a.jpg,cat\nü.png,Cat\n", "the labels 'Cat' and 'cat'"),
        ("file,kind,colour\na.jpg,cat,red\n", "2 columns could hold the labels"),
        ("file,label\na.jpg,cat,big\n", "line 2, has more cells than there are headings"),
        ("file,label,split\na.jpg,cat,dev\n", "line 2, has the split 'dev'"),
        ('file,label\na.jpg,"cat\nü.png,dog\n', "line 3, has a label of several lines"),
        ("0.jpg,cat\n", "could be"),
    ],
)
def test_a_table_that_cannot_be_used_names_the_cause(content, cause):
    write_photos("photos", 1)
    with pytest.raises(PipelineError, match=cause):
        read(content)
