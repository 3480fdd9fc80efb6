"""Draws and applies the shared masks of `fastreg_kernels.masking`."""

from typing import Any, NamedTuple

from torch import Tensor

from fastreg_kernels.cpu import philox
from fastreg_kernels.cpu.dropout import perturbed
from fastreg_kernels.cpu.pages import prefer_huge_pages
from fastreg_kernels.cpu.philox import MASK_SPAN
from fastreg_kernels.cpu.runtime import Body, kernel
from fastreg_kernels.cpu.simd import BOOL, F64, I16, I64, LANES, Value, call_llvm, first_lanes, maximum
from fastreg_kernels.cpu.staging import staged
from fastreg_kernels.masking import Sharing
from fastreg_kernels.noise import Terms

_TASK = 4096  # elements
_GRAIN = 32768  # elements per thread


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
def _apply(kind: str, by_runs: bool) -> Body:
    @staged
    def final_scale(a: Any) -> Value:
        return a.terms.scale if a.survivors is None else a.size.to(F64) / maximum(a.survivors[0], 1)

    def vector(a: Any, scale: Value, i: Value, byte: Value, mask: Value | None) -> None:
        kept = a.kept[byte] if by_runs else a.kept.load(byte + i, mask)
        terms = Terms(scale, 0, a.terms.kept_shift, a.terms.dropped_shift)  # type: ignore[arg-type]
        a.y.store(i, perturbed(kind, terms, a.x.load(i, mask), kept != 0), mask)

    whole = staged(lambda a, scale, i, byte: vector(a, scale, i, byte, None))
    last = staged(lambda a, scale, i, byte, stop: vector(a, scale, i, byte, first_lanes(stop - i)))

    def body(begin: int, end: int, a: Any) -> None:
        scale = final_scale(a)
        i, stop = begin * _TASK, min(end * _TASK, a.size)
        segment = i // a.segment
        while i < stop:
            byte = segment if by_runs else (segment // a.repeat - segment) * a.segment
            segment += 1
            segment_stop = min(segment * a.segment, stop)
            while i + LANES <= segment_stop:
                whole(a, scale, i, byte)
                i += LANES
            if i < segment_stop:
                last(a, scale, i, byte, segment_stop)
            i = segment_stop

    return body


def apply(
    kind: str, terms: Terms, x: Tensor, y: Tensor, kept: Tensor, survivors: Tensor | None, sharing: Sharing
) -> None:
    """Write the masked x into y, which has its dense strides or is x. With `survivors`, scale by size / survivors."""
    if y is not x:
        prefer_huge_pages(y)
    size = x.numel()
    _apply(kind, sharing.by_runs).bind(
        x=x, y=y, kept=kept, survivors=survivors, terms=terms, size=size, segment=sharing.segment, repeat=sharing.repeat
    ).run(-(-size // _TASK), _GRAIN // _TASK)
