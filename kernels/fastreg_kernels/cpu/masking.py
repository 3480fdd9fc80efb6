"""Draws and applies the shared masks of `fastreg_kernels.masking`."""

from typing import Any, NamedTuple

from torch import Tensor

from fastreg_kernels.cpu import philox
from fastreg_kernels.cpu.buffer import STREAMED_BYTES, finish_streaming
from fastreg_kernels.cpu.dropout import perturbed
from fastreg_kernels.cpu.pages import prefer_huge_pages
from fastreg_kernels.cpu.philox import MASK_SPAN
from fastreg_kernels.cpu.runtime import Body, kernel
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


def draw(kept: Tensor, threshold: int, seed: Tensor) -> None:
    size = kept.numel()
    _draw().bind(kept=kept, seed=seed, threshold=threshold, size=size).run(-(-size // MASK_SPAN), _GRAIN // MASK_SPAN)


@kernel
def _clear_blocks() -> Body:
    @staged
    def corners(seed: Value, start: Value, threshold: Value) -> Value:
        """A bit for each dropped place of a span."""
        masks = philox.kept(seed, start, threshold)
        return ~sum(mask.view(I16).to(I64, signed=False) << k * LANES for k, mask in enumerate(masks))  # type: ignore[return-value]

    lowest_bit = staged(lambda bits: Value(call_llvm("cttz.i64", I64, [bits.ir, BOOL(1)])))

    # Corners are rare, so finding each one's square costs little beside drawing them.
    def body(begin: int, end: int, a: Any) -> None:
        seed, cleared = a.seed[0], 0
        columns = a.shape.column - a.block + 1
        places = (a.shape.row - a.block + 1) * columns
        first, stop = begin * places, end * places
        for start in range(first - first % MASK_SPAN, stop, MASK_SPAN):
            bits = corners(seed, start, a.threshold)
            while bits:
                place = start + lowest_bit(bits)
                bits &= bits - 1
                if first <= place < stop:
                    plane, within = place // places, place % places
                    corner = plane // a.shape.channel * a.strides.sample + plane % a.shape.channel * a.strides.channel
                    corner += within // columns * a.strides.row + within % columns * a.strides.column
                    for row in range(a.block):
                        for column in range(a.block):
                            at = corner + row * a.strides.row + column * a.strides.column
                            cleared += a.kept[at]
                            a.kept[at] = 0
        a.cleared[begin] = cleared

    return body


def draw_blocks(kept: Tensor, block: int, threshold: int, seed: Tensor) -> Tensor:
    """Fill the dense 4-D mask, and return how many of its elements are kept."""
    prefer_huge_pages(kept)
    kept.fill_(1)
    shape, strides = _Axes(*kept.shape), _Axes(*kept.stride())
    cleared = seed.new_zeros(shape.sample * shape.channel)
    _clear_blocks().bind(
        kept=kept, cleared=cleared, seed=seed, threshold=threshold, block=block, shape=shape, strides=strides
    ).run(len(cleared), 1 + _GRAIN // (shape.row * shape.column))
    return kept.numel() - cleared.sum()


@kernel
def _apply(kind: str, by_runs: bool, streaming: bool) -> Body:
    @staged
    def final_scale(a: Any) -> Value:
        return a.terms.scale if a.survivors is None else a.size.to(F64) / maximum(a.survivors[0], 1)

    # A place is where a segment stops; a run's byte, or how far a row's bytes lie from its elements; and where the rows
    # that share those bytes stop.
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
        (a.y.stream if streaming else a.y.store)(i, masked(a, scale, kept, i))

    @staged
    def last(a: Any, scale: Value, kept: Value, i: Value) -> None:
        lanes = first_lanes(a.size - i)
        a.y.store(i, masked(a, scale, kept, i, lanes), lanes)

    finish = staged(finish_streaming)

    # Vectors stay aligned whatever the segments' length, so one may take its decisions from several.
    def body(begin: int, end: int, a: Any) -> None:
        scale, place = final_scale(a), locate(a, begin * _TASK)
        for i in range(begin * _TASK, min(end * _TASK, a.size), LANES):
            if place[0] == i:
                place = following(a, place)
            if i + LANES <= place[0]:
                whole(a, scale, inside(a, i, place), i)
                continue
            kept = opening(a, i, place)
            while place[0] < min(i + LANES, a.size):
                place = following(a, place)
                kept = continued(kept, a, i, place)
            if i + LANES <= a.size:
                whole(a, scale, kept, i)
            else:
                last(a, scale, kept, i)
        finish()

    return body


def apply(
    kind: str, terms: Terms, x: Tensor, y: Tensor, kept: Tensor, survivors: Tensor | None, sharing: Sharing
) -> None:
    """Write the masked x into y, which has its dense strides or is x. With `survivors`, scale by size / survivors."""
    if y is not x:
        prefer_huge_pages(y)
    size = x.numel()
    streaming = y is not x and y.nbytes >= STREAMED_BYTES and y.data_ptr() % (LANES * y.itemsize) == 0
    _apply(kind, sharing.by_runs, streaming).bind(
        x=x, y=y, kept=kept, survivors=survivors, terms=terms, size=size, segment=sharing.segment, repeat=sharing.repeat
    ).run(-(-size // _TASK), _GRAIN // _TASK)
