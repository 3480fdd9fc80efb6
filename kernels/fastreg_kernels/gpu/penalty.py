"""L1 and L2 penalties over many tensors: their sum, their gradient, and the proximal L1 step. A program per chunk.

The tensors' addresses are arguments of the launch, as in torch's foreach ops. So nothing is copied from the host, and a
captured graph needs no memory but the tensors'.

Think of a launch's tensors as laid along one line, each from the start of a chunk. A tensor has a slot of three
numbers: where it ends on that line, and what to add to a place on the line for an address, and for a place in the flat
gradient.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from fastreg_kernels.gpu.launch import INTERPRETED, VECTOR_BYTES, Kernel, device_function, scalar, widened
from fastreg_kernels.penalty import ALIGNMENT, CHUNK, padded

_CHUNK, _ALIGNMENT = tl.constexpr(CHUNK), tl.constexpr(ALIGNMENT)
_BLOCK = tl.constexpr(CHUNK // 2 if INTERPRETED else 2048)
_SLOTS = (1, 8, 64)  # each compiles a kernel. The arguments of a launch may take 4 KB

# Triton compiles again when an integer in a tuple changes its width, or becomes 1 or a multiple of 16. So pass n as
# _TAG + 2 n, which is odd and 64 bits wide for any |n| < 2^60.
_TAG = 2**62 + 1
_HALF_TAG = tl.constexpr(_TAG // 2)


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
    out: tl.tensor,
    upstream: tl.tensor,
    ends: tl.tuple,
    origins: tl.tuple,
    shifts: tl.tuple,
    earlier_chunks: tl.int64,
    l1: tl.float64,
    l2: tl.float64,
    JOB: tl.constexpr,
    SLOTS: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    chunk = tl.program_id(0).to(tl.int64)
    place = chunk * _CHUNK
    tagged, end, origin, shift = (place + _HALF_TAG) * 2 + 1, ends[0], origins[0], shifts[0]
    for slot in tl.static_range(1, SLOTS):
        if ends[slot - 1] <= tagged:
            end, origin, shift = ends[slot], origins[slot], shifts[slot]
    weights = (first.to(tl.int64) + ((origin >> 1) - _HALF_TAG)).to(first.dtype)
    if ALIGNED:
        weights = tl.multiple_of(weights, 16)
    weights += place
    length = tl.minimum((end - tagged) >> 1, _CHUNK).to(tl.int32)
    position = place + ((shift >> 1) - _HALF_TAG) * _ALIGNMENT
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
        tl.store(out + earlier_chunks + chunk, tl.sum(sums))


class _Share(NamedTuple):
    """The tensors that one launch handles, one in each slot. Unused slots repeat the last tensor's numbers."""

    indices: tuple[int, ...]  # the tensor in each slot
    origins: tuple[int, ...]  # `_launch` still has to add twice the tensor's distance in bytes from the first
    ends: tuple[int, ...]
    shifts: tuple[int, ...]  # in units of ALIGNMENT
    chunks: int


@functools.lru_cache(maxsize=64)
def _shares(sizes: tuple[int, ...], itemsize: int) -> list[_Share]:
    shares, position = [], 0
    for begin in range(0, len(sizes), _SLOTS[-1]):
        slots, place = [], 0
        for index, size in enumerate(sizes[begin : begin + _SLOTS[-1]], begin):
            numbers = -place * itemsize, place + size, (position - place) // ALIGNMENT
            slots.append((index, *(_TAG + 2 * number for number in numbers)))
            place, position = place + -(-size // CHUNK) * CHUNK, position + padded(size)
        count = next(count for count in _SLOTS if count >= min(len(sizes), _SLOTS[-1]))
        indices, origins, ends, shifts = zip(*slots, *slots[-1:] * (count - len(slots)), strict=True)
        shares.append(_Share(indices, origins, ends, shifts, place // CHUNK))
    return shares


def _launch(
    job: str, tensors: Sequence[Tensor], l1: float, l2: float, out: Tensor | None = None, upstream: Tensor | None = None
) -> Tensor | None:
    first, addresses = tensors[0], [tensor.data_ptr() for tensor in tensors]
    shares = _shares(tuple([tensor.numel() for tensor in tensors]), first.element_size())
    aligned, done = not any(address % VECTOR_BYTES for address in addresses), 0
    if job == "total":
        out = first.new_empty(sum(share.chunks for share in shares), dtype=torch.float64)
    for indices, origins, ends, shifts, chunks in shares:
        origins = tuple([2 * (addresses[i] - addresses[0]) + o for i, o in zip(indices, origins, strict=True)])
        scalars: tuple = ends, origins, shifts, done, l1, l2
        fastreg_penalty(chunks, (first, out, upstream), scalars, JOB=job, SLOTS=len(ends), ALIGNED=aligned)
        done += chunks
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
