"""Memory layouts: kernels work on dense tensors, laid out as torch would lay out the result."""

import torch
from torch import Tensor

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def memory_format(x: Tensor) -> torch.memory_format:
    """Channels last if x's strides rise in the order C, W, H, (D,) N, as a slice's still do; else contiguous."""
    rank = x.dim()
    if rank not in _CHANNELS_LAST:
        return torch.contiguous_format
    strides = x.stride()
    extent = strides[1]
    if extent > strides[-1] or extent == 0:
        return torch.contiguous_format
    sizes = x.shape
    for dim in (1, *range(rank - 1, 1, -1), 0):
        if strides[dim] < extent or (dim == 0 and extent == strides[1]):
            return torch.contiguous_format
        extent = strides[dim] * sizes[dim]
    return _CHANNELS_LAST[rank]


def is_standard(x: Tensor) -> bool:
    """Whether x is dense and either contiguous or channels last."""
    return x.is_contiguous() or x.is_contiguous(memory_format=memory_format(x))


def dense_strides(x: Tensor) -> tuple[int, ...]:
    """The strides of an elementwise result of x: x's own if it is dense."""
    return x.stride() if x.is_contiguous() else torch.empty_like(x, device="meta").stride()
