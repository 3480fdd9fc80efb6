"""The skeleton of a pass: reduce each split, finish each group from its splits' sums, then apply to each split.

When there are groups enough, one task takes a group through all the stages while it is still in cache.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from numba import njit

from fastreg_kernels.cpu.buffer import Buffer, finish_streaming
from fastreg_kernels.cpu.chain.plan import PLANES, SPREAD, Plan
from fastreg_kernels.cpu.chain.walks import ROW, Coefficients, Tables, make_tables
from fastreg_kernels.cpu.runtime import Body, Step
from fastreg_kernels.cpu.simd import F64, LANES, Value, first_lanes, splat, total
from fastreg_kernels.cpu.staging import inlined, staged

REDUCE, FINISH, APPLY = 1, 2, 4

OnChannels = Callable[[Any, Value, Value], Any]  # staged code for a vector of channels: (a, first channel, mask)


class Sweep(NamedTuple):
    coefficients: OnChannels | None
    walk: Any


def schedule(plan: Plan, stages: int, threads: int) -> list[Step]:
    if stages & FINISH and (plan.splits == 1 or plan.groups % threads == 0 or plan.groups >= 8 * threads):
        return [Step(plan.groups, stage=stages)]
    apart = (stage for stage in (REDUCE, FINISH, APPLY) if stages & stage)
    return [Step(plan.groups * (1 if stage == FINISH else plan.splits), stage=stage) for stage in apart]


_fence = staged(finish_streaming)
_zero = staged(lambda: splat(0, F64))
_added = staged(lambda sums, buffer, at, count: sums + buffer.load(at, first_lanes(count)))
_store = staged(lambda buffer, at, vector, count: buffer.store(at, vector, first_lanes(count)))


@staged
def _clear(sums: Buffer, column: Value) -> None:
    for row in range(2):
        sums.store(row * ROW + column, splat(0, F64))


@njit(error_model="numpy", _nrt=False, forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True)
def _add_rows(out: Buffer, at: int, source: Buffer, start: int, stride: int, rows: int, width: int) -> None:
    for column in range(0, width, LANES):
        sums = _zero()
        for row in range(rows):
            sums = _added(sums, source, start + row * stride + column, width - column)
        _store(out, at + column, sums, width - column)


def _each_channel(action: OnChannels | None) -> Any:
    step = staged(lambda a, channel, count: action(a, channel, first_lanes(count)) if action else None)

    @inlined
    def each(a: Any, low: int, high: int) -> None:
        for channel in range(low, high, LANES):
            step(a, channel, high - channel)

    return each


def _tabulator(way: str, coefficients: OnChannels | None) -> Any:
    used: list[int] = []  # the rows of the table, known once `step` has been traced
    spreads, repeats = way == SPREAD, way != PLANES

    @staged
    def step(a: Any, tables: Tables, column: Value, channel: Value, count: Value) -> None:
        values = coefficients(a, channel, first_lanes(count)) if coefficients else Coefficients(None)
        used[:] = [row for row, value in enumerate(values) if value is not None]
        for row in used:
            tables.coefficients.store(row * ROW + column, values[row])

    @staged
    def spread(tables: Tables, column: Value, source: Value, count: Value) -> None:
        table = tables.coefficients
        for row in used:
            table.store(row * ROW + column, splat(table[row * ROW + source], table.element), first_lanes(count))

    @staged
    def repeat(tables: Tables, column: Value, period: Value) -> None:
        for row in used:
            tables.coefficients[row * ROW + period + column] = tables.coefficients[row * ROW + column]

    @inlined
    def tabulate(a: Any, tables: Tables, low: int, high: int) -> None:
        p, width = a.plan, high - low
        for copy in range(p.fold):
            for channel in range(low, high, LANES):
                step(a, tables, copy * width + channel - low, channel, high - channel)
        if spreads:
            for source in range(width * p.fold - 1, -1, -1):  # backwards, so that none is overwritten before its turn
                for lane in range(0, p.inner, LANES):
                    spread(tables, source * p.inner + lane, source, p.inner - lane)
        if repeats:
            for column in range(LANES):
                repeat(tables, column, width * p.fold * p.inner)

    return tabulate


_total = staged(total)


@inlined
def _gather_spread(sums: Buffer, start: int, columns: int, inner: int) -> None:
    """Add up each `inner` sums of a row, in place."""
    for column in range(columns):
        lanes = _zero()
        for lane in range(0, inner, LANES):
            lanes = _added(lanes, sums, start + column * inner + lane, inner - lane)
        sums[start + column] = _total(lanes)


@inlined
def _no_walk(a: Any, tables: Tables, low: int, high: int, split: int) -> None:
    pass


def assemble(
    way: str, reduce: Sweep | None, finish: OnChannels | None, apply: Sweep | None, once: OnChannels | None = None
) -> Body:
    """A kernel body. `a.out` gives the dtype to compute in.

    Each split leaves its two rows of sums in `a.partials`, and `finish` finds their totals in the first two rows.
    `once` runs for each channel in the apply stage.
    """
    reduces, applies = reduce is not None, apply is not None  # Numba drops the branches that these rule out
    reduce, apply = reduce or Sweep(None, _no_walk), apply or Sweep(None, _no_walk)
    reduce_table, reduce_walk, finish_each = _tabulator(way, reduce.coefficients), reduce.walk, _each_channel(finish)
    apply_table, apply_walk, once_each = _tabulator(way, apply.coefficients), apply.walk, _each_channel(once)
    spreads = way == SPREAD
    new_tables = staged(lambda a: make_tables(a.out))

    def body(begin: int, end: int, a: Any) -> None:
        p, tables = a.plan, new_tables(a)
        span = p.splits if a.stage & FINISH else 1  # splits per task
        start, stop = begin * span, end * span
        for group in range(start // p.splits, (stop - 1) // p.splits + 1):
            low, high = group * p.group, min((group + 1) * p.group, p.channels)
            first, last = max(start - group * p.splits, 0), min(stop - group * p.splits, p.splits)
            width = high - low
            if reduces and a.stage & REDUCE:
                reduce_table(a, tables, low, high)
                for split in range(first, last):
                    for column in range(0, width * p.fold * (p.inner if spreads else 1), LANES):
                        _clear(tables.sums, column)
                    reduce_walk(a, tables, low, high, split)
                    for row in range(2):
                        if spreads:
                            _gather_spread(tables.sums, row * ROW, width * p.fold, p.inner)
                        at = (2 * split + row) * p.channels + low
                        _add_rows(a.partials, at, tables.sums, row * ROW, width, p.fold, width)
            if reduces and a.stage & FINISH:
                for row in range(2):
                    at = row * p.channels + low
                    _add_rows(a.partials, at, a.partials, at, 2 * p.channels, p.splits, width)
                finish_each(a, low, high)
            if applies and a.stage & APPLY:
                if first == 0:
                    once_each(a, low, high)
                apply_table(a, tables, low, high)
                for split in range(first, last):
                    apply_walk(a, tables, low, high, split)
        _fence()  # with running statistics, backward writes in the reduce stage too

    return body
