"""Writes CSV that a spreadsheet shows as it was written."""

import csv
import io
import os
import unicodedata
from collections.abc import Iterable, Sequence


def _starts_a_formula(cell: str) -> bool:
    return unicodedata.normalize("NFKC", cell).lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(
        ("\t", "\r")
    )


def path_cell(path: str) -> str:
    """A relative path that could pass for a formula gets ./ in front, and so still names the file."""
    return os.path.join(os.curdir, path) if _starts_a_formula(path) else path


def as_csv(rows: Iterable[Sequence[str | float]]) -> bytes:
    """UTF-8 with the byte-order mark that Excel needs. All text is quoted, and an apostrophe disarms a formula."""
    writer = csv.writer(text := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC)
    for row in rows:
        writer.writerow(f"'{cell}" if isinstance(cell, str) and _starts_a_formula(cell) else cell for cell in row)
    return text.getvalue().encode("utf-8-sig", "backslashreplace")
