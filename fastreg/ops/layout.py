"""Memory layouts: kernels work on dense tensors, laid out as torch would lay out the result."""

import math
import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from fastreg.torch_internals import transforms_are_active
from fastreg_kernels.masking import Sharing

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def extent(tensor: Tensor) -> int:
    """How many storage elements the tensor spans, from its first to its last. For an empty tensor it is minus the
    storage offset, so that offset + extent is 0.
    """
    shape, strides = tensor.shape, tensor.stride()
    return 1 + sum(map(operator.mul, shape, strides)) - sum(strides) if all(shape) else -int(tensor.storage_offset())


def memory_format(x: Tensor) -> torch.memory_format:
    """Channels last if x's strides rise in the order C, W, H, (D,) N, which also holds for a slice of such a tensor."""
    rank = x.dim()
    if rank not in _CHANNELS_LAST:
        return torch.contiguous_format
    sizes, strides, order = x.shape, x.stride(), (1, *range(rank - 1, 1, -1), 0)
    if same_order(sizes, strides, strides_for(sizes, True)) and not same_order(sizes, strides, strides_for(sizes)):
        return _CHANNELS_LAST[rank]
    extent = strides[1]
    for dim in order:
        if extent == 0 or strides[dim] < extent or (dim == 0 and extent == strides[1]):
            return torch.contiguous_format
        extent = strides[dim] * sizes[dim]
    return _CHANNELS_LAST[rank]


def strides_for(shape: Sequence[int], channels_last: bool = False) -> tuple[int, ...]:
    strides, extent = [0] * len(shape), 1
    for dim in (1, *range(len(shape) - 1, 1, -1), 0) if channels_last else reversed(range(len(shape))):
        strides[dim], extent = extent, extent * shape[dim]
    return tuple(strides)


def standard_strides(x: Tensor) -> tuple[int, ...]:
    """Dense strides in x's memory format."""
    return strides_for(x.shape, memory_format(x) != torch.contiguous_format)


def is_channels_last(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether these are exactly the dense channels-last strides for this shape."""
    return len(shape) in _CHANNELS_LAST and strides[1] == 1 and tuple(strides) == strides_for(shape, True)


def dense_strides(x: Tensor) -> tuple[int, ...]:
    """The strides of an elementwise result of x: x's own if it is dense."""
    if transforms_are_active():  # a batched tensor's strides step over its hidden axis
        x = torch.empty_strided(x.shape, x.stride(), device="meta")
    return x.stride() if x.is_contiguous() else torch.empty_like(x, device="meta").stride()


def same_order(shape: Sequence[int], strides: Sequence[int], others: Sequence[int]) -> bool:
    """Whether two sets of strides put every element in the same place. Axes of size 1 are ignored."""
    return all(a == b or size == 1 for size, a, b in zip(shape, strides, others, strict=True))


def is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    extent = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and stride != extent:
            return 0 in shape
        extent *= size
    return True


def sharing(shape: Sequence[int], strides: Sequence[int], axes: int) -> Sharing | None:
    """How a mask with one decision for each index into the first `axes` axes lies over a dense tensor. None unless the
    remaining axes, which share each decision, are adjacent in memory.
    """
    shared = [(stride, size) for stride, size in zip(strides[axes:], shape[axes:], strict=True) if size > 1]
    if not shared:
        return Sharing(1, math.prod(shape))
    repeat, inner = math.prod(shape[axes:]), min(shared)[0]
    return Sharing(repeat, inner) if math.prod(max(shared)) == repeat * inner else None
