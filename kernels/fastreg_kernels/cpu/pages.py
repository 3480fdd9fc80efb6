"""Huge pages for fresh outputs, whose page faults otherwise cost more than the kernel that fills them."""

import ctypes
import mmap

from torch import Tensor

_THRESHOLD = 4 << 20  # as NumPy
_ADVICE = getattr(mmap, "MADV_HUGEPAGE", None)  # Linux only

if _ADVICE is not None:
    _madvise = ctypes.CDLL(None).madvise
    _madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def prefer_huge_pages(*outputs: Tensor | None) -> None:
    """Advise on dense tensors that are about to be written for the first time."""
    for output in outputs:
        if output is not None and output.nbytes >= _THRESHOLD and _ADVICE is not None:
            skipped = -output.data_ptr() % mmap.PAGESIZE
            _madvise(output.data_ptr() + skipped, output.nbytes - skipped, _ADVICE)
