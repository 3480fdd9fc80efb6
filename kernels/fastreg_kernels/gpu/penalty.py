"""L1 and L2 penalties over many tensors: their sum, their gradient, and the proximal L1 step. A program per chunk."""

from collections.abc import Sequence

import torch
import triton.language as tl
from torch import Tensor

from fastreg_kernels.gpu.launch import INTERPRETED, VECTOR_BYTES, Kernel, device_function, scalar, widened
from fastreg_kernels.penalty import ALIGNMENT, CHUNK, chunks

_CHUNK, _ALIGNMENT = tl.constexpr(CHUNK), tl.constexpr(ALIGNMENT)
_BLOCK = tl.constexpr(CHUNK // 2 if INTERPRETED else 2048)

_captured_tables: dict[int, Tensor] = {}  # a CUDA graph reads its table at every replay


@device_function
def _visit(
    weights: tl.tensor,
    flat: tl.tensor,
    at: tl.tensor,
    length: tl.tensor,
    l1: tl.tensor,
    l2: tl.tensor,
    upstream: tl.tensor,
    JOB: tl.constexpr,
    RAGGED: tl.constexpr,
) -> tl.tensor:
    """Do the job on one block, and return its terms of the penalty."""
    if RAGGED:
        inside, room = at < length, at < (length + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT
        w = widened(tl.load(weights + at, inside, 0.0))
    else:
        inside, room = None, None
        w = widened(tl.load(weights + at))
    if JOB == "gradient":
        slope = tl.where(w > 0, l1, tl.where(w < 0, -l1, 0.0))
        tl.store(flat + at, tl.where(l2 == 0, slope, slope + 2 * l2 * w) * upstream, room)
    elif JOB == "shrink":
        tl.store(weights + at, w - tl.where(w > l1, l1, tl.where(w < -l1, -l1, w)), inside)
    size = tl.abs(w)
    return size * tl.where(l2 == 0, l1, l1 + l2 * size)  # 0 * infinity would be NaN


@Kernel
def fastreg_penalty(
    first: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    upstream: tl.tensor,
    size: tl.int64,
    l1: tl.float64,
    l2: tl.float64,
    JOB: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    chunk = tl.program_id(0).to(tl.int64)
    if table is None:
        position = chunk * _CHUNK
        weights, length = first + position, tl.minimum(size - position, _CHUNK).to(tl.int32)
    else:
        weights = (first.to(tl.int64) + tl.load(table + 3 * chunk)).to(first.dtype)
        length = tl.load(table + 3 * chunk + 1).to(tl.int32)
        position = tl.multiple_of(tl.load(table + 3 * chunk + 2), _ALIGNMENT)
        if ALIGNED:
            weights = tl.multiple_of(weights, 16)
    flat = out + position if JOB == "gradient" else weights
    factor = tl.load(upstream) if JOB == "gradient" else 1.0
    absolute, square = scalar(l1, first), scalar(l2, first)
    sums, start = tl.zeros([_BLOCK], absolute.dtype), 0
    while start + _BLOCK <= length:  # a mask on a ragged length would make every access scalar
        sums += _visit(weights, flat, start + tl.arange(0, _BLOCK), length, absolute, square, factor, JOB, False)
        start += _BLOCK
    if start < length:
        sums += _visit(weights, flat, start + tl.arange(0, _BLOCK), length, absolute, square, factor, JOB, True)
    if JOB == "total":
        tl.store(out + chunk, tl.sum(sums))


def _launch(
    job: str, tensors: Sequence[Tensor], l1: float, l2: float, out: Tensor | None = None, upstream: Tensor | None = None
) -> Tensor | None:
    first = tensors[0]
    if len(tensors) == 1:  # such as an activation, whose size may change: a new table would have to wait for the GPU
        table, programs, aligned = None, -(-first.numel() // CHUNK), False
    else:
        table, evenly_spaced = chunks(tensors)
        programs, aligned = len(table), evenly_spaced and first.data_ptr() % VECTOR_BYTES == 0
        if first.is_cuda and torch.cuda.is_current_stream_capturing():
            _captured_tables[id(table)] = table
    if job == "total":
        out = first.new_empty(programs, dtype=torch.float64)
    fastreg_penalty(programs, (first, table, out, upstream), (first.numel(), l1, l2), JOB=job, ALIGNED=aligned)
    return out


def total(tensors: Sequence[Tensor], l1: float, l2: float) -> Tensor:
    """l1 * sum(|w|) + l2 * sum(w^2), in float64."""
    partials = _launch("total", tensors, l1, l2)
    assert partials is not None
    return partials.sum()


def gradient(tensors: Sequence[Tensor], l1: float, l2: float, upstream: Tensor, flat: Tensor) -> None:
    """Write upstream * (l1 * sign(w) + 2 * l2 * w) into `flat`, padding included."""
    _launch("gradient", tensors, l1, l2, flat, upstream)


def shrink(tensors: Sequence[Tensor], threshold: float) -> None:
    """Move each weight towards zero by `threshold`, in place."""
    _launch("shrink", tensors, threshold, 0.0)
