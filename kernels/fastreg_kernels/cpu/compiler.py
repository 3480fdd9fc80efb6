"""From a kernel's body to machine code."""

import gc
import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numba
from numba import types
from numba.core.compiler_lock import global_compiler_lock

from fastreg_kernels.cpu.record import Layout
from fastreg_kernels.cpu.staging import RecordType

_PATIENCE = 1.0  # seconds
_NOTICE = "fastreg: compiling CPU kernels, which are kept on disk for later runs"
_announced = threading.Event()


def _announce() -> None:
    _announced.set()
    print(_NOTICE, file=sys.stderr, flush=True)


@contextmanager
def _announced_if_slow() -> Iterator[None]:
    """Someone at a terminal would take a long compile for a hang, and is told once."""
    timer = threading.Timer(_PATIENCE, _announce)
    if not _announced.is_set() and getattr(sys.stderr, "isatty", bool)():
        timer.start()
    try:
        yield
    finally:
        timer.cancel()


@contextmanager
def _collection_paused() -> Iterator[None]:
    """Numba makes so many objects that Python would search all of torch's for cycles, again and again."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


def compile_body(body: Callable[..., None], layout: Layout) -> bytes:
    """The entry point's name, a zero byte, and the machine code as an object file."""
    signature = types.void(types.int64, types.int64, RecordType(layout))
    with global_compiler_lock, _announced_if_slow(), _collection_paused():
        entry = numba.cfunc(signature, error_model="numpy", _nrt=False, forceinline=True)(body)
    # The code is loaded without Numba's runtime, where a missing symbol would abort the process.
    if needed := re.findall(r"^declare .*@((?:numba|Py|NRT)\w+)", entry.inspect_llvm(), re.MULTILINE):
        raise TypeError(f"{body.__qualname__} can raise or allocate: it needs {', '.join(needed)}")
    return entry.native_name.encode() + b"\0" + entry._library.serialize_using_object_code()[2][0]
