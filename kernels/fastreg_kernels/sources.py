"""Tells whether this package's files have changed since it was first imported, as in an upgrade."""

import contextlib
from pathlib import Path

_FOLDER = Path(__file__).parent


def _stamps() -> dict[Path, tuple[int, int]]:
    with contextlib.suppress(OSError):  # files may vanish during the walk
        return {file: ((status := file.stat()).st_mtime_ns, status.st_size) for file in _FOLDER.rglob("*.py")}
    return {}


_AT_IMPORT = _stamps()


def are_as_imported() -> bool:
    """Whether the files are unchanged since the import. It is False for an installation without sources."""
    return bool(_AT_IMPORT) and _stamps() == _AT_IMPORT
