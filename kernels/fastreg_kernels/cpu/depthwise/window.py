"""The convolution's arithmetic on one row. It branches on the number of taps, so one kernel serves every size."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from fastreg_kernels.cpu.buffer import Buffer
from fastreg_kernels.cpu.depthwise.plan import TILE
from fastreg_kernels.cpu.depthwise.walk import Block, get, put
from fastreg_kernels.cpu.flow import Variable, span, when
from fastreg_kernels.cpu.simd import LANES, Value, fma
from fastreg_kernels.depthwise import SIZES


class Window(NamedTuple):
    """Result j meets column `column + j * spacing + i * direction` of each of the ring's rows `top` to `bottom`, for i
    below `taps`. The filter's tap there is `tap + (row - top) * down + i * across`."""

    top: Value
    bottom: Value
    column: Any
    spacing: Any
    direction: int
    taps: Value
    tap: Value
    down: Value
    across: Any


def _rows(block: Block, w: Window, first: Value) -> Iterator[list[tuple[Value, list[Value]]]]:
    """Loop over the window's rows. Each gives its taps, with the vectors that the tile of results from `first` meets.

    A row is unrolled, so that neighbouring taps share their loads.
    """
    # In backward, where `direction` is negative, a stride of 2 uses every other tap, so half sizes occur too.
    for taps in SIZES if w.direction > 0 else sorted({*SIZES, *(size // 2 + i for size in SIZES for i in (0, 1))}):
        with when(w.taps == taps):
            for row in span(w.top, w.bottom):
                start = block.ring_row(row) + (first * w.spacing + w.column) * LANES
                tap = w.tap + (row - w.top) * w.down
                met = [[get(start, i * w.direction + j * w.spacing) for j in range(TILE)] for i in range(taps)]
                yield [(tap + i * w.across, vectors) for i, vectors in enumerate(met)]


def _dot(left: Sequence[Value], right: Sequence[Value]) -> Value:
    total = left[0] * right[0]
    for a, b in zip(left[1:], right[1:], strict=True):
        total = fma(a, b, total)
    return total


def correlate(
    block: Block, w: Window, results: Value, initial: Value, line: Buffer, step: Any, ahead: Callable[[], None]
) -> None:
    """Computes `results` sums over the window, and puts them `step` apart in `line`. `ahead` runs before each tile."""
    for first in span(0, results, TILE):
        ahead()
        sums = [Variable(initial) for _ in range(TILE)]
        for taps in _rows(block, w, first):
            weights = [get(block.filters, tap) for tap, _ in taps]
            for j, total in enumerate(sums):  # each row is summed apart, so that none waits for the one before
                total.value += _dot([vectors[j] for _, vectors in taps], weights)
        for j, total in enumerate(sums):
            put(line, (first + j) * step, total.value)


def add_filter_sums(
    block: Block, w: Window, results: Value, line: Buffer, step: Any, ahead: Callable[[], None]
) -> None:
    """Accumulates the filters' gradient: adds to each tap the products of the ring's vectors that it meets with the
    line's vectors. Those are zero past the last result.
    """
    for first in span(0, results, TILE):
        ahead()
        factors = [get(line, (first + j) * step) for j in range(TILE)]
        for taps in _rows(block, w, first):
            for tap, vectors in taps:
                put(block.filter_sums, tap, get(block.filter_sums, tap) + _dot(vectors, factors))
