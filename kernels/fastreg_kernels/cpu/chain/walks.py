"""The loops that take a visitor over one split of one group of channels.

A visitor is staged code that gets the coefficients of the lanes' channels. It may return `Terms`, which the walk adds
up by channel.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from fastreg_kernels.cpu.buffer import Buffer, stack_buffer
from fastreg_kernels.cpu.chain.plan import MAX_GROUP
from fastreg_kernels.cpu.simd import F64, LANES, Value, below_unsigned, first_lanes, fma, iota, splat, total, where
from fastreg_kernels.cpu.staging import inlined, staged

ROW = MAX_GROUP + 2 * LANES  # the length of each row of the tables

_POOL_TILE = 8  # columns


class Coefficients(NamedTuple):
    """Those of `fastreg_kernels.steps.norm`."""

    centre: Any
    scale: Any = None
    shift: Any = None
    tilt: Any = None
    offset: Any = None


class Tables(NamedTuple):
    """A thread's rows of coefficients and its two rows of sums, with a column for each channel of a group."""

    coefficients: Buffer
    sums: Buffer


def make_tables(like: Buffer) -> Tables:
    dtype = torch.float64 if like.element == F64 else torch.float32
    return Tables(stack_buffer(dtype, len(Coefficients._fields) * ROW), stack_buffer(torch.float64, 2 * ROW))


class Site(NamedTuple):
    """A row and a column of pool windows, in one sample. Planar lanes run on along the row."""

    planar: bool
    plan: Any
    sample: Value
    channel: Value
    row: Value
    column: Value

    def locate(self, row: Value, column: Value, pooled: bool = False, clamped: bool = False) -> tuple[Value, Value]:
        """The position of the vector at this row and column of the maps, and which of its lanes are inside them.

        `clamped` promises that the row is inside, and an interleaved column too.
        """
        p = self.plan
        height, width = (p.out_height, p.out_width) if pooled else (p.height, p.width)
        inside = below_unsigned(row, height) | clamped
        if self.planar:
            position = ((self.sample * p.channels + self.channel) * height + row) * width + column
            mask = below_unsigned(iota() + column, where(inside, width, 0))
        else:
            inside &= below_unsigned(column, width) | clamped
            position = ((self.sample * height + row) * width + column) * p.channels + self.channel
            mask = first_lanes(p.channels - self.channel) & inside
        return where(inside, position, 0), mask


Terms = tuple[Value, Value, Value | None] | None  # in float64: one term, and one or two factors of the other


@staged
def share(total: Value, part: Value, parts: Value) -> tuple[Value, Value]:
    return total * part // parts, total * (part + 1) // parts


def _add(sums: Any, terms: Terms) -> Any:
    if terms is None:
        return sums
    first, second, factor = terms
    return sums[0] + first, sums[1] + second if factor is None else fma(second, factor, sums[1])


def _strip(planar: bool, summing: bool) -> tuple[Any, Any]:
    """Staged functions that begin and end the visits that share one vector of coefficients."""

    def begin(tables: Tables, column: Value) -> Any:
        table, columns = tables.coefficients, [row * ROW + column for row in range(len(Coefficients._fields))]
        values = [splat(table[at], table.element) if planar else table.load(at) for at in columns]
        return Coefficients(*values), (splat(0, F64), splat(0, F64))

    def end(tables: Tables, column: Value, sums: Any) -> None:
        for at, vector in zip((column, ROW + column), sums, strict=True) if summing else ():
            if planar:
                tables.sums[at] += total(vector)
            else:
                tables.sums.store(at, tables.sums.load(at) + vector)

    return staged(begin), staged(end)


def flat_walk(planar: bool, summing: bool, visit: Callable[[Any, Coefficients, Value, Value | None], Terms]) -> Any:
    """Visit every vector of elements as visit(a, coefficients, position, mask)."""
    begin, end = _strip(planar, summing)
    whole = staged(lambda a, k, sums, i: _add(sums, visit(a, k, i, None)))
    partial = staged(lambda a, k, sums, i, count: _add(sums, visit(a, k, i, first_lanes(count))))

    # Vectors keep to the tensor's own alignment: one that straddles two cache lines is slow, and cannot be streamed.
    def planes(a: Any, tables: Tables, low: int, high: int, split: int) -> None:
        p = a.plan
        top, bottom = share(p.rows, split // p.pieces, p.splits // p.pieces)
        start, stop = share((p.inner + LANES - 1) // LANES, split % p.pieces, p.pieces)
        start, stop = start * LANES, min(stop * LANES, p.inner)
        while top < bottom:
            for channel in range(low, high):
                k, sums = begin(tables, channel - low)
                for row in range(top, min(top + p.tile, bottom)):
                    plane = (row * p.channels + channel) * p.inner
                    i, last = plane + start, plane + stop
                    if i % LANES:
                        sums = partial(a, k, sums, i, min(last - i, -i % LANES))
                        i += -i % LANES
                    while i + LANES <= last:
                        sums = whole(a, k, sums, i)
                        i += LANES
                    if i < last:
                        sums = partial(a, k, sums, i, last - i)
                end(tables, channel - low, sums)
            top += p.tile

    def runs(a: Any, tables: Tables, low: int, high: int, split: int) -> None:
        """In the order of memory. The rows of a sole group are one run, over which the table repeats."""
        p = a.plan
        top, bottom = share(p.rows, split, p.splits)
        width, stride = (high - low) * p.inner * p.fold, p.channels * p.inner * p.fold
        rows = bottom - top if p.groups == 1 else 1
        step = LANES % width
        while top < bottom:
            i, column = top * stride + low * p.inner, 0
            last = min(i + rows * width, p.size)
            while i < last:
                if i % LANES or i + LANES > last:
                    count = min(last - i, LANES - i % LANES)
                    k, sums = begin(tables, column)
                    partial(a, k, sums, i, count)
                    i, column = i + count, (column + count) % width
                while i + LANES <= last:
                    k, sums = begin(tables, column)
                    whole(a, k, sums, i)
                    i, column = i + LANES, column + step
                    column -= width if column >= width else 0
            top += rows

    def strips(a: Any, tables: Tables, low: int, high: int, split: int) -> None:
        """Down a tile of rows, so that the sums stay in registers."""
        p = a.plan
        top, bottom = share(p.rows, split, p.splits)
        width, stride = (high - low) * p.inner * p.fold, p.channels * p.inner * p.fold
        while top < bottom:
            stop = min(min(top + p.tile, bottom) * stride, p.size)
            for column in range(0, width, LANES):
                k, sums = begin(tables, column)
                i = top * stride + low * p.inner + column
                while i + LANES <= stop and column + LANES <= width:
                    sums = whole(a, k, sums, i)
                    i += stride
                while i < stop:
                    sums = partial(a, k, sums, i, min(width - column, stop - i))
                    i += stride
                end(tables, column, sums)
            top += p.tile

    return inlined(planes if planar else strips if summing else runs)


def pool_walk(
    planar: bool,
    summing: bool,
    visit: Callable[[Any, Coefficients, Site], Terms],
    extent: Callable[[Any], tuple[Value, Value]],
    planar_step: int,
) -> Any:
    """Visit `extent(plan)` rows and columns of each map as visit(a, coefficients, site)."""
    begin, end = _strip(planar, summing)
    grid = staged(lambda plan: extent(plan))
    site = staged(lambda a, k, sums, at: _add(sums, visit(a, k, Site(planar, a.plan, *at))))

    def planes(a: Any, tables: Tables, low: int, high: int, split: int) -> None:
        p = a.plan
        rows, columns = grid(p)
        first, last = share(p.batch, split // p.pieces, p.splits // p.pieces)
        top, bottom = share(rows, split % p.pieces, p.pieces)
        for sample in range(first, last):
            for channel in range(low, high):
                k, sums = begin(tables, channel - low)
                for row in range(top, bottom):
                    column = 0
                    while column < columns:
                        sums = site(a, k, sums, (sample, channel, row, column))
                        column += planar_step
                end(tables, channel - low, sums)

    def strips(a: Any, tables: Tables, low: int, high: int, split: int) -> None:
        rows, columns = grid(a.plan)
        first, last = share(a.plan.batch * rows, split, a.plan.splits)
        for line in range(first, last):
            sample, row = line // rows, line % rows
            for left in range(0, columns, _POOL_TILE):
                for channel in range(low, high, LANES):
                    k, sums = begin(tables, channel - low)
                    for column in range(left, min(left + _POOL_TILE, columns)):
                        sums = site(a, k, sums, (sample, channel, row, column))
                    end(tables, channel - low, sums)

    return inlined(planes if planar else strips)
