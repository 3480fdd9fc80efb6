"""Allocates outputs. Large ones get huge pages, as their page faults otherwise cost more than the kernel."""

import ctypes
import functools
import mmap
from collections.abc import Callable

import torch
from torch import Tensor

from fastreg_kernels.torch_internals import empty_strided_cpu

_THRESHOLD = 4 << 20  # the same as NumPy's
_ADVICE = getattr(mmap, "MADV_HUGEPAGE", None)  # Linux only

if _ADVICE is not None:
    _madvise = ctypes.CDLL(None).madvise
    _madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def prefer_huge_pages(output: Tensor) -> Tensor:
    """Asks Linux for huge pages for a large dense tensor. Call it before the tensor is first written."""
    if output.nbytes >= _THRESHOLD and _ADVICE is not None:
        skipped = -output.data_ptr() % mmap.PAGESIZE
        _madvise(output.data_ptr() + skipped, output.nbytes - skipped, _ADVICE)
    return output


@functools.lru_cache(maxsize=256)
def placeholder(dtype: torch.dtype, *shape: int) -> Tensor:
    """Stands for a tensor while a launch is prepared."""
    return torch.empty(shape, dtype=dtype, device="meta")


def allocator(like: Tensor, device: torch.device | None = None) -> Callable[[], Tensor]:
    """Makes uninitialised tensors with the shape, dense strides and dtype of `like`."""
    allocate = functools.partial(empty_strided_cpu, tuple(like.shape), like.stride(), like.dtype)
    return allocate if like.nbytes < _THRESHOLD else lambda: prefer_huge_pages(allocate())
