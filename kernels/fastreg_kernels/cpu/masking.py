"""Draws and applies the shared masks of `fastreg_kernels.masking`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastreg_kernels.cpu import philox
from fastreg_kernels.cpu.buffer import finish_streaming
from fastreg_kernels.cpu.dropout import elementwise_launch
from fastreg_kernels.cpu.formulas import perturbed
from fastreg_kernels.cpu.memory import allocator, placeholder
from fastreg_kernels.cpu.philox import MASK_SPAN
from fastreg_kernels.cpu.runtime import Body, Step, kernel
from fastreg_kernels.cpu.simd import (
    BOOL,
    F64,
    I16,
    I32,
    I64,
    LANES,
    Value,
    call_llvm,
    first_lanes,
    maximum,
    splat,
    where,
)
from fastreg_kernels.cpu.staging import staged
from fastreg_kernels.masking import Sharing
from fastreg_kernels.noise import Terms

_TASK = 4096  # elements
_GRAIN = 32768  # elements per thread
_BANDS = 2  # of DropBlock, per thread
_AHEAD = 1024  # elements to prefetch by

Place = tuple[Value, Value, Value]


class _Axes(NamedTuple):
    sample: int
    channel: int
    row: int
    column: int


@kernel
def _draw() -> Body:
    @staged
    def span(a: Any, start: Value) -> None:
        for k, kept in enumerate(philox.kept(a.seed[0], start, a.threshold)):
            a.kept.store(start + k * LANES, kept, first_lanes(a.size - start - k * LANES))

    def body(begin: int, end: int, a: Any) -> None:
        for task in range(begin, end):
            span(a, task * MASK_SPAN)

    return body


def prepare_draw(threshold: int, like: Tensor) -> Callable[[Tensor, Tensor], None]:
    """A function (kept, seed) that fills a mask like `like`."""
    size = like.numel()
    launch = _draw().bind(kept=like, seed=placeholder(torch.int64), threshold=threshold, size=size)
    return launch.reusable(Step(-(-size // MASK_SPAN), _GRAIN // MASK_SPAN))


@kernel
def _clear_blocks() -> Body:
    @staged
    def corners(seed: Value, start: Value, threshold: Value) -> Value:
        """A bit for each dropped place of a span."""
        masks = philox.kept(seed, start, threshold)
        return ~sum(mask.view(I16).to(I64, signed=False) << k * LANES for k, mask in enumerate(masks))  # type: ignore[return-value]

    lowest_bit = staged(lambda bits: Value(call_llvm("cttz.i64", I64, [bits.ir, BOOL(1)])))

    # A task owns a band of the maps' rows, counted through all the maps, and draws each corner whose square may reach
    # it. Corners are rare, so finding each one's square costs little beside drawing them.
    def body(begin: int, end: int, a: Any) -> None:
        seed, height = a.seed[0], a.shape.row
        rows, columns = height - a.block + 1, a.shape.column - a.block + 1
        places = rows * columns
        for task in range(begin, end):
            top, bottom = task * a.band, min((task + 1) * a.band, a.shape.sample * a.shape.channel * height)
            first = top // height * places + max(top % height - a.block + 1, 0) * columns
            stop = bottom // height * places + min(bottom % height, rows) * columns
            survivors = (bottom - top) * a.shape.column
            for start in range(first - first % MASK_SPAN, stop, MASK_SPAN):
                bits = corners(seed, start, a.threshold)
                while bits:
                    place = start + lowest_bit(bits)
                    bits &= bits - 1
                    if not first <= place < stop:
                        continue
                    plane, within = place // places, place % places
                    corner = plane // a.shape.channel * a.strides.sample + plane % a.shape.channel * a.strides.channel
                    corner += within % columns * a.strides.column
                    upper, above = within // columns, plane * height
                    for row in range(max(upper, top - above), min(upper + a.block, bottom - above)):
                        for column in range(a.block):
                            at = corner + row * a.strides.row + column * a.strides.column
                            survivors -= a.kept[at]
                            a.kept[at] = 0
            a.survivors[task] = survivors

    return body


def prepare_blocks(block: int, threshold: int, like: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
    """A function (kept, seed) that fills a flat mask in the order of the dense 4-D `like`, and returns how many of its
    elements are kept."""
    shape, strides = _Axes(*like.shape), _Axes(*like.stride())
    band = max(_GRAIN // _BANDS // shape.column, block)
    counts = placeholder(torch.int64, -(-like.numel() // (band * shape.column)))
    numbers = {"threshold": threshold, "block": block, "band": band, "shape": shape, "strides": strides}
    bound = _clear_blocks().bind(kept=like, survivors=counts, seed=placeholder(torch.int64), **numbers)
    clear, new_counts = bound.reusable(Step(len(counts), _BANDS)), allocator(counts)

    def draw(kept: Tensor, seed: Tensor) -> Tensor:
        clear(kept.fill_(1), survivors := new_counts(), seed)
        return survivors.sum()

    return draw


@kernel
def _apply(kind: str, by_runs: bool) -> Body:
    @staged
    def final_scale(a: Any) -> Value:
        return a.terms.scale if a.survivors is None else a.size.to(F64) / maximum(a.survivors[0], 1)

    # A Place is (stop, byte, shared_stop). `stop` is the end of the current segment. `byte` is the index of a run's
    # mask byte or, for rows, the offset from an element's index to its byte's. `shared_stop` is the end of the rows
    # that share those bytes.
    @staged
    def locate(a: Any, i: Value) -> Place:
        segment = i // a.segment
        outer = segment // a.repeat
        byte = segment if by_runs else (outer - segment) * a.segment
        return (segment + 1) * a.segment, byte, (outer + 1) * a.repeat * a.segment

    @staged
    def following(a: Any, place: Place) -> Place:
        stop, byte, shared_stop = place
        if by_runs:
            return stop + a.segment, byte + 1, shared_stop
        new_bytes = stop == shared_stop
        shared_stop += where(new_bytes, a.repeat * a.segment, 0)
        return stop + a.segment, where(new_bytes, byte, byte - a.segment), shared_stop

    def decisions(a: Any, i: Value, place: Place, lanes: Value | None) -> Value:
        return splat(a.kept[place[1]], I32) != 0 if by_runs else a.kept.load(place[1] + i, lanes) != 0

    inside = staged(lambda a, i, place: decisions(a, i, place, None))
    opening = staged(lambda a, i, place: decisions(a, i, place, first_lanes(place[0] - i)))

    @staged
    def continued(kept: Value, a: Any, i: Value, place: Place) -> Value:
        lanes = first_lanes(place[0] - i) & ~first_lanes(place[0] - a.segment - i)
        return where(lanes, decisions(a, i, place, lanes), kept)

    def masked(a: Any, scale: Value, kept: Value, i: Value, lanes: Value | None = None) -> Value:
        terms = Terms(scale, 0, a.terms.kept_shift, a.terms.dropped_shift)  # type: ignore[arg-type]
        return perturbed(kind, terms, a.x.load(i, lanes), kept)

    @staged
    def whole(a: Any, scale: Value, kept: Value, i: Value) -> None:
        a.x.prefetch(i + _AHEAD)
        a.y.write(i, masked(a, scale, kept, i), a.streams)

    @staged
    def last(a: Any, scale: Value, kept: Value, i: Value) -> None:
        lanes = first_lanes(a.size - i)
        a.y.store(i, masked(a, scale, kept, i, lanes), lanes)

    finish = staged(finish_streaming)

    # Vectors stay aligned whatever the segments' length, so one vector may take its decisions from several segments.
    def body(begin: int, end: int, a: Any) -> None:
        i, stop = begin * _TASK, min(end * _TASK, a.size)
        scale, place = final_scale(a), locate(a, i)
        while i < stop:
            if place[0] == i:
                place = following(a, place)
            if i + LANES <= place[0]:
                kept, reach = inside(a, i, place), min(place[0] - LANES + 1, stop)
                while i < reach:
                    whole(a, scale, kept if by_runs else inside(a, i, place), i)
                    i += LANES
                continue
            kept = opening(a, i, place)
            while place[0] < min(i + LANES, a.size):
                place = following(a, place)
                kept = continued(kept, a, i, place)
            if i + LANES <= a.size:
                whole(a, scale, kept, i)
            else:
                last(a, scale, kept, i)
            i += LANES
        finish()

    return body


def prepare(kind: str, terms: Terms, sharing: Sharing, like: Tensor, counted: bool) -> Callable[..., None]:
    """A function (x, y, kept, survivors) that writes the masked x into y. Both are dense like `like`, and may be one
    tensor. If `counted`, it scales by size / survivors."""
    size = like.numel()
    return elementwise_launch(
        _apply(kind, sharing.by_runs),
        Step(-(-size // _TASK), _GRAIN // _TASK),
        like,
        kept=placeholder(torch.uint8),
        survivors=placeholder(torch.int64) if counted else None,
        terms=terms,
        size=size,
        segment=sharing.segment,
        repeat=sharing.repeat,
    )
