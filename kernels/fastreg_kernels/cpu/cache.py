"""Compiled kernels on disk, one file each.

Numba's own cache misses edits to helpers in other files, raises where nothing is writable, and lets processes race on a
shared index. Here a file's name is a hash of everything that its code depends on, and a checksum covers its contents.
The cache is not used if the sources on disk may differ from those that this process imported.
"""

import contextlib
import functools
import hashlib
import os
import re
import uuid
from collections.abc import Callable
from pathlib import Path

import llvmlite
import numba
import numpy
import platformdirs

from fastreg_kernels import sources
from fastreg_kernels.cpu import target

_ROOT = Path(__file__).parents[2]
_IMPORT = re.compile(r"^from (fastreg_kernels[\w.]*) import (\([^)]*|.*)", re.MULTILINE)
_CHECKSUM_BYTES = 32


@functools.cache
def _source(module: str) -> str:
    path = _ROOT.joinpath(*module.split("."))
    files = [file for file in (path.with_suffix(".py"), path / "__init__.py") if file.is_file()]
    return files[0].read_text(encoding="utf-8") if files else ""


@functools.cache
def _sources(module: str) -> list[str]:
    """The text of a kernel's module and of all that it imports from this package, directly or not."""
    modules = [module]
    for importer in modules:
        for package, names in _IMPORT.findall(_source(importer)):
            found = (package, *(f"{package}.{name}" for name in re.findall(r"\w+", names)))
            modules += [name for name in found if name not in modules]
    return [_source(name) for name in modules]


def fetch(module: str, variant: str, build: Callable[[], bytes]) -> bytes:
    """What `build` returns, from disk if an earlier process left it there."""
    versions = (numba.__version__, llvmlite.__version__, numpy.__version__)
    identity = (_sources(module), variant, versions, target.TRIPLE, target.NAME, target.FEATURES)
    if not sources.are_as_imported():
        return build()
    folder = Path(os.environ.get("FASTREG_CACHE_DIR") or platformdirs.user_cache_dir("fastreg")) / "kernels"
    path = folder / hashlib.sha256(repr(identity).encode()).hexdigest()
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[_CHECKSUM_BYTES:]).digest() == stored[:_CHECKSUM_BYTES]:
            return stored[_CHECKSUM_BYTES:]
    built, partial = build(), folder / f"{uuid.uuid4().hex}.partial"
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_bytes(hashlib.sha256(built).digest() + built)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    return built
