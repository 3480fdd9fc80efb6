"""Lists the image files and labels in a CSV file, as spreadsheets save it."""

import csv
import io
import os
import re
import unicodedata
from collections import Counter
from functools import cached_property
from pathlib import Path

import charset_normalizer

from fastreg.pipeline.data.folders import composed, is_image, walk
from fastreg.pipeline.data.listing import SPLITS, Listing, some
from fastreg.pipeline.errors import PipelineError

SUFFIXES = (".csv", ".tsv", ".txt")
MAX_BYTES = 2**30

_SEPARATORS = ",;\t| "
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # what spreadsheets write. Short texts cannot tell further code pages apart
_LABEL_HEADINGS = ("label", "labels", "class", "classes", "category", "target")
_SPLIT_HEADINGS = ("split", "set", "subset")
# Cells that mean no label. The last two patterns are spreadsheet errors, such as #N/A and #DIV/0.
_NO_LABEL = re.compile(r"|N/A|n/a|NA|NaN|nan|NULL|null|-|\?|#N/A|#[A-Z/0]+[!?]")
_UNREAD_SUFFIXES = (".heic", ".heif", ".dcm", ".dng", ".svg", ".pdf")
_SAMPLED_CHARACTERS = 2**16

Row = tuple[int, list[str]]  # its line in the file, and its cells


def _text(path: Path, notes: list[str]) -> str:
    if path.stat().st_size > MAX_BYTES:
        raise PipelineError(f"{path} is over the limit of {MAX_BYTES >> 30} GiB for a table")
    found = charset_normalizer.from_bytes(path.read_bytes(), cp_isolation=_ENCODINGS, threshold=1).best()
    if found is None:
        raise PipelineError(f"{path} is not text in a known encoding: save it as CSV in UTF-8")
    if found.encoding == "cp1252" and not str(found).isascii():
        notes.append(f"{path} was read as Western European text. If the classes look wrong, save it in UTF-8.")
    return str(found).lstrip("\ufeff")


def _rows(text: str, separator: str) -> list[Row]:
    """The parsed rows, without empty ones and without the spaces around cells."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    rows = ((reader.line_num, [composed(cell.strip()) for cell in cells]) for cells in reader)
    return [(line, cells) for line, cells in rows if any(cells)]


def _names_a_file(cells: list[str]) -> bool:
    return any(map(is_image, cells)) and sum(map(bool, cells)) > 1


def _parse(path: Path, text: str) -> tuple[list[str], list[Row]]:
    """The headings, which are blank if there are none, and the rows below them. Titles above them are dropped."""
    sample = text[:_SAMPLED_CHARACTERS]
    try:
        # Choose the separator that splits a file name from another cell in the most rows.
        separator = max(_SEPARATORS, key=lambda each: sum(_names_a_file(cells) for _, cells in _rows(sample, each)))
        rows = _rows(text, separator)
    except csv.Error as error:
        raise PipelineError(f"{path} is not a readable table: {error}") from error
    first = next((index for index, (_, cells) in enumerate(rows) if any(map(is_image, cells))), None)
    if first is None or not any(_names_a_file(cells) for _, cells in rows):
        raise PipelineError(f"{path} needs a column of image files, such as cats/1.jpg, and a column of labels")
    header = next((cells for _, cells in reversed(rows[:first]) if sum(map(bool, cells)) > 1), [])
    body = [(line, cells) for line, cells in rows[first:] if cells != header]
    if any(os.path.splitext(cell)[1].lower() in _UNREAD_SUFFIXES for cell in header):
        # The supposed header is a row that names an unsupported file.
        header, body = [], [row for row in rows if sum(map(bool, row[1])) > 1]
    width = max(len(cells) for _, cells in [(0, header), *body])
    return [cell.lower() for cell in _padded(header, width)], [(line, _padded(cells, width)) for line, cells in body]


def _padded(cells: list[str], width: int) -> list[str]:
    return cells + [""] * (width - len(cells))


def _file_column(rows: list[Row]) -> int:
    counts = Counter(column for _, cells in rows for column, cell in enumerate(cells) if is_image(cell))
    return counts.most_common(1)[0][0]


def _columns(path: Path, headings: list[str], rows: list[Row]) -> tuple[int, int, int | None]:
    """The columns of the file, the label and the split."""
    file = _file_column(rows)
    named = [column for column, heading in enumerate(headings) if heading in _LABEL_HEADINGS and column != file]
    others = [column for column in range(len(headings)) if column != file and any(row[column] for _, row in rows)]
    splits = [
        column
        for column in others
        if headings[column] in _SPLIT_HEADINGS or all(cells[column].lower() in SPLITS for _, cells in rows)
    ]
    split = splits[0] if splits and len(others) > 1 else None
    others = [column for column in others if column != split]
    if any(headings):  # a column without a heading holds row numbers, or the spill from an unquoted separator
        for line, cells in rows:
            if any(cells[max(column for column, heading in enumerate(headings) if heading) + 1 :]):
                raise PipelineError(f"{path}, line {line}, has more cells than there are headings")
        others = [column for column in others if headings[column]]
    if len(labels := named or others) != 1:
        raise PipelineError(f"in {path}, {len(labels)} columns could hold the labels: give just one the heading label")
    return file, labels[0], split


class _Files:
    """Finds a file by its path from the table's folder, or else by the end of its path in any folder below."""

    def __init__(self, root: Path) -> None:
        self.root = os.path.abspath(root)

    @cached_property
    def _by_name(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for _, path in walk(self.root):
            if is_image(path):
                found.setdefault(composed(os.path.basename(path)).lower(), []).append(path)
        return found

    def matches(self, cell: str) -> list[str]:
        for name in (cell, cell := cell.replace("\\", "/")):
            if os.path.isfile(path := os.path.normpath(os.path.join(self.root, name))):
                return [path]
        ending = "/" + cell.lower().removeprefix("./")
        candidates = self._by_name.get(ending.rpartition("/")[2], [])
        return [path for path in candidates if composed(Path(path).as_posix()).lower().endswith(ending)]


def _check_spelling(path: Path, labels: set[str]) -> None:
    """Refuses labels that differ only in case or spacing, such as Cat and cat. A and a may be classes of letters."""
    seen: dict[str, str] = {}
    for label in sorted(labels):
        plain = " ".join(unicodedata.normalize("NFKC", label).rstrip(".").split())
        if (other := seen.setdefault(plain.casefold() if len(plain) > 1 else plain, label)) != label:
            raise PipelineError(f"{path} has the labels {other!r} and {label!r}: spell them alike, or tell them apart")


def find(path: Path) -> Listing:
    notes: list[str] = []
    headings, rows = _parse(path, _text(path, notes))
    file_column, label_column, split_column = _columns(path, headings, rows)
    files, unlabelled = _Files(path.parent), []
    entries: dict[str, tuple[str, str]] = {}
    for line, cells in rows:
        where, name = f"{path}, line {line},", cells[file_column]
        label = re.sub(r"^(\d+)[.,]0+$", r"\1", cells[label_column])  # pandas writes 1.0 if a cell is empty
        if _NO_LABEL.fullmatch(label):
            unlabelled.append(str(line))
            continue
        if len(label.splitlines()) > 1:
            raise PipelineError(f"{where} has a label of several lines: is a quotation mark missing?")
        if not name or len(matches := files.matches(name)) != 1:
            problem = f"could be {some(matches, 2)}" if name and matches else f"is no file in or below {path.parent}"
            raise PipelineError(f"{where} names {name!r}, which {problem}")
        split = "train" if split_column is None else cells[split_column].lower()
        if split not in SPLITS:
            raise PipelineError(f"{where} has the split {split!r}: it takes train, val or test")
        if entries.setdefault(matches[0], (SPLITS[split], label)) != (SPLITS[split], label):
            raise PipelineError(f"{where} lists {name} again, with another label or split")
    _check_spelling(path, {label for _, label in entries.values()})

    found: dict[str, list[tuple[str, str]]] = {}
    for file, (split, label) in sorted(entries.items(), key=lambda entry: entry[::-1]):  # the rows' order is ignored
        found.setdefault(split, []).append((label, file))
    if unlabelled:
        notes.append(f"Skipped rows with no label: {len(unlabelled):,}, on line {some(unlabelled, 5)}")
    return Listing(str(path), found, notes)
