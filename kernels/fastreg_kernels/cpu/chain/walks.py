"""The loops that take a visitor over one split of one group of channels.

All are staged code. A visitor gets the coefficients of the lanes' channels. It may return `Terms`, which the walk adds
up by channel.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from fastreg_kernels.cpu import target
from fastreg_kernels.cpu.buffer import Buffer, stack_buffer
from fastreg_kernels.cpu.chain.plan import MAX_GROUP
from fastreg_kernels.cpu.flow import Variable, as_long_as, integer, span, when
from fastreg_kernels.cpu.simd import (
    F64,
    LANES,
    Value,
    below_unsigned,
    first_lanes,
    fma,
    iota,
    minimum,
    splat,
    total,
    where,
)

ROW = MAX_GROUP + 2 * LANES  # the length of each row of the tables

# How a walk sums: not at all, in float64, or in the working precision over short runs and then in float64.
NO_SUMS, WIDE_SUMS, SHORT_SUMS = range(3)

_POOL_TILE = 8  # columns
_SHORT_RUN = 32 * LANES  # elements of a plane. A tile of rows has about as many vectors


class Coefficients(NamedTuple):
    """Those of `fastreg_kernels.steps.norm`, and PReLU's slope."""

    centre: Any
    scale: Any = None
    shift: Any = None
    tilt: Any = None
    offset: Any = None
    slope: Any = None


class Tables(NamedTuple):
    """A thread's rows of coefficients and its three rows of sums, with a column for each channel of a group."""

    coefficients: Buffer
    sums: Buffer


def make_tables(like: Buffer) -> Tables:
    dtype = torch.float64 if like.element == F64 else torch.float32
    return Tables(stack_buffer(dtype, len(Coefficients._fields) * ROW), stack_buffer(torch.float64, 3 * ROW))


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


# The first sum's term, the second's as one or two factors, and for PReLU's gradient the term of a third.
Terms = tuple[Value, Value, Value | None] | tuple[Value, Value, None, Value] | None
Walk = Callable[[Any, Tables, Value, Value, Value], None]  # (a, tables, first channel, last channel + 1, split)


def _share(total: Value, part: Value, parts: Value) -> tuple[Value, Value]:
    return total * part // parts, total * (part + 1) // parts


class _Strip:
    """The visits that share one vector of coefficients, and their sums."""

    def __init__(self, planar: bool, tables: Tables, column: Value, short: bool = False) -> None:
        table, columns = tables.coefficients, [row * ROW + column for row in range(len(Coefficients._fields))]
        self.k = Coefficients(*(splat(table[at], table.element) if planar else table.load(at) for at in columns))
        self._planar, self._totals = planar, tables.sums + column
        self._sums, self._used = [Variable(splat(0, table.element if short else F64)) for _ in range(3)], 0

    def add(self, terms: Terms) -> None:
        if terms is not None:
            (first, second, factor, *third), sums, self._used = terms, self._sums, len(terms) - 1
            sums[0].value += first
            sums[1].value = sums[1].value + second if factor is None else fma(second, factor, sums[1].value)
            for term in third:
                sums[2].value += term

    def end(self) -> None:
        for at, sums in zip(range(0, self._used * ROW, ROW), self._sums, strict=False):
            if self._planar:
                self._totals[at] += total(sums.value).to(F64)
            else:
                self._totals.store(at, self._totals.load(at) + sums.value.to(F64))


def flat_walk(
    planar: bool, sums: int, visit: Callable[[Any, Coefficients, Value, Value | None], Terms], source: str = "x"
) -> Walk:
    """Visit every vector of elements as visit(a, coefficients, position, mask).

    A visitor that does not sum may see an element twice, unless its output is the argument that `source` names.
    """
    short = sums == SHORT_SUMS
    # Masked stores are slow without AVX-512, so a plane then starts and ends in whole vectors that overlap the others.
    overlaps = sums == NO_SUMS and not target.HAS_MASKS

    # Vectors keep to the tensor's own alignment: one that straddles two cache lines is slow, and cannot be streamed.
    def along(last: Value, i: Variable, step: Callable[[Value | None], None]) -> None:
        """Up to `last`. `step` gets the length of a partial vector, or None for a whole one."""
        with as_long_as(lambda: i.value < last):
            with when(((i.value & (LANES - 1)) != 0) | (i.value + LANES > last)):
                count = minimum(last - i.value, LANES - (i.value & (LANES - 1)))
                step(count)
                i.value += count
            with as_long_as(lambda: i.value + LANES <= last):
                step(None)
                i.value += LANES

    def planes(a: Any, tables: Tables, low: Value, high: Value, split: Value) -> None:
        p = a.plan
        top, bottom = _share(p.rows, split // p.pieces, p.splits // p.pieces)
        start, stop = _share((p.inner + LANES - 1) // LANES, split % p.pieces, p.pieces)
        start, stop, i = start * LANES, minimum(stop * LANES, p.inner), Variable(integer(0))

        def step(count: Value | None) -> None:
            position = i.value
            if count is not None and overlaps:
                whole = (stop - start >= LANES) & (p.streams_runs == 0) & (a.out.address != getattr(a, source).address)
                position = where(whole, minimum(position, plane + stop - LANES), position)
                count = where(whole, LANES, count)
            strip.add(visit(a, strip.k, position, None if count is None else first_lanes(count)))

        for first in span(top, bottom, p.tile):
            for channel in span(low, high):
                for begin in span(start, stop, _SHORT_RUN) if short else [start]:
                    strip = _Strip(planar, tables, channel - low, short)
                    for row in span(first, minimum(first + p.tile, bottom)):
                        plane = (row * p.channels + channel) * p.inner
                        i.value = plane + begin
                        along(plane + (minimum(begin + _SHORT_RUN, stop) if short else stop), i, step)
                    strip.end()

    def runs(a: Any, tables: Tables, low: Value, high: Value, split: Value) -> None:
        """In the order of memory. The rows of a sole group are one run, over which the table repeats."""
        p = a.plan
        top, bottom = _share(p.rows, split, p.splits)
        width, stride = (high - low) * p.inner * p.fold, p.channels * p.inner * p.fold
        rows, whole_step = where(p.groups == 1, bottom - top, 1), integer(LANES) % width
        i, column = Variable(integer(0)), Variable(integer(0))

        def step(count: Value | None) -> None:
            visit(a, _Strip(planar, tables, column.value).k, i.value, None if count is None else first_lanes(count))
            later = column.value + (whole_step if count is None else count % width)
            column.value = where(later >= width, later - width, later)

        for row in span(top, bottom, rows):
            i.value, column.value = row * stride + low * p.inner, integer(0)
            along(minimum(i.value + rows * width, p.size), i, step)

    def strips(a: Any, tables: Tables, low: Value, high: Value, split: Value) -> None:
        """Down a tile of rows, so that the sums stay in registers."""
        p = a.plan
        top, bottom = _share(p.rows, split, p.splits)
        width, stride = (high - low) * p.inner * p.fold, p.channels * p.inner * p.fold
        for row in span(top, bottom, p.tile):
            stop = minimum(minimum(row + p.tile, bottom) * stride, p.size)
            for column in span(0, width, LANES):
                strip, i = _Strip(planar, tables, column, short), Variable(row * stride + low * p.inner + column)
                for position in span(i.value, where(column + LANES <= width, stop - LANES + 1, 0), stride):
                    strip.add(visit(a, strip.k, position, None))
                    i.value = position + stride
                for position in span(i.value, stop, stride):
                    strip.add(visit(a, strip.k, position, first_lanes(minimum(width - column, stop - position))))
                strip.end()

    return planes if planar else runs if sums == NO_SUMS else strips


def pool_walk(
    planar: bool,
    visit: Callable[[Any, Coefficients, Site], Terms],
    extent: Callable[[Any], tuple[Value, Value]],
    planar_step: int,
) -> Walk:
    """Visit `extent(plan)` rows and columns of each map as visit(a, coefficients, site)."""

    def planes(a: Any, tables: Tables, low: Value, high: Value, split: Value) -> None:
        p = a.plan
        rows, columns = extent(p)
        top, bottom = _share(rows, split % p.pieces, p.pieces)
        for sample in span(*_share(p.batch, split // p.pieces, p.splits // p.pieces)):
            for channel in span(low, high):
                strip = _Strip(planar, tables, channel - low)
                for row in span(top, bottom):
                    for column in span(0, columns, planar_step):
                        strip.add(visit(a, strip.k, Site(planar, p, sample, channel, row, column)))
                strip.end()

    def strips(a: Any, tables: Tables, low: Value, high: Value, split: Value) -> None:
        p = a.plan
        rows, columns = extent(p)
        for line in span(*_share(p.batch * rows, split, p.splits)):
            sample, row = line // rows, line % rows
            for left in span(0, columns, _POOL_TILE):
                for channel in span(low, high, LANES):
                    strip = _Strip(planar, tables, channel - low)
                    for column in span(left, minimum(left + _POOL_TILE, columns)):
                        strip.add(visit(a, strip.k, Site(planar, p, sample, channel, row, column)))
                    strip.end()

    return planes if planar else strips
