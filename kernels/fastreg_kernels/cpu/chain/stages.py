"""The skeleton of a pass: reduce each split, finish each group from its splits' sums, then apply to each split.

When there are groups enough, one task takes a group through all the stages while it is still in cache. For a group
norm it does that for one sample, and merges the channels that share their statistics before it applies them.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from fastreg_kernels.cpu.buffer import Buffer, finish_streaming
from fastreg_kernels.cpu.chain.plan import PLANES, SPREAD, Plan
from fastreg_kernels.cpu.chain.samples import Sample
from fastreg_kernels.cpu.chain.walks import ROW, Tables, Walk, make_tables
from fastreg_kernels.cpu.flow import Variable, span, when
from fastreg_kernels.cpu.runtime import Body, Step
from fastreg_kernels.cpu.simd import F64, LANES, Value, first_lanes, maximum, minimum, splat, total, where
from fastreg_kernels.cpu.staging import staged

REDUCE, FINISH, MERGE, APPLY = 1, 2, 4, 8

OnChannels = Callable[[Any, Value, Value], Any]  # staged code for a vector of channels: (a, first channel, mask)


class Sweep(NamedTuple):
    coefficients: OnChannels | None
    walk: Walk
    sums_slopes: bool = False  # whether the walk has a third sum, which each split leaves in `a.grad_slopes`


def schedule(plan: Plan, stages: int, threads: int) -> list[Step]:
    units, splits = plan.samples * plan.groups, plan.splits // plan.samples
    if plan.shared == 1:
        stages &= ~MERGE
    if not stages & FINISH:
        return [Step(units * splits, stage=stages)]
    balanced = splits == 1 or units % threads == 0 or units >= 8 * threads
    if balanced and plan.group % plan.shared == 0:
        return [Step(units, stage=stages)]
    apart = (stage for stage in (REDUCE, FINISH, MERGE, APPLY) if stages & stage)
    return [Step(units * (1 if stage in (FINISH, MERGE) else splits), stage=stage) for stage in apart]


def _add_rows(out: Buffer, source: Buffer, stride: Value, rows: Value, width: Value) -> None:
    for column in span(0, width, LANES):
        sums, mask = Variable(splat(0, F64)), first_lanes(width - column)
        for row in span(0, rows):
            sums.value += source.load(row * stride + column, mask)
        out.store(column, sums.value, mask)


def _gather_spread(sums: Buffer, columns: Value, inner: Value) -> None:
    """Add up each `inner` sums of a row, in place."""
    for column in span(0, columns):
        lanes = Variable(splat(0, F64))
        for lane in span(0, inner, LANES):
            lanes.value += sums.load(column * inner + lane, first_lanes(inner - lane))
        sums[column] = total(lanes.value)


def _each_channel(action: OnChannels | None, a: Any, low: Value, high: Value) -> None:
    if action:
        for channel in span(low, high, LANES):
            action(a, channel, first_lanes(high - channel))


def _tabulate(way: str, coefficients: OnChannels | None, a: Any, table: Buffer, low: Value, high: Value) -> None:
    if coefficients is None:
        return
    p, width = a.plan, high - low
    for copy in span(0, p.fold):
        for channel in span(low, high, LANES):
            values = coefficients(a, channel, first_lanes(high - channel))
            rows = {row * ROW: value for row, value in enumerate(values) if value is not None}
            for row, value in rows.items():
                table.store(row + copy * width + channel - low, value)
    if way == SPREAD:
        for turn in span(0, width * p.fold):
            source = width * p.fold - 1 - turn  # backwards, so that none is overwritten before its turn
            for lane in span(0, p.inner, LANES):
                for row in rows:
                    value = splat(table[row + source], table.element)
                    table.store(row + source * p.inner + lane, value, first_lanes(p.inner - lane))
    if way != PLANES:
        for column in span(0, LANES):
            for row in rows:
                table[row + width * p.fold * p.inner + column] = table[row + column]


def _reduce(way: str, sweep: Sweep, a: Any, tables: Tables, low: Value, high: Value, split: Value) -> None:
    p, width = a.plan, high - low
    for column in span(0, width * p.fold * (p.inner if way == SPREAD else 1), LANES):
        for start in range(0, (2 + sweep.sums_slopes) * ROW, ROW):
            tables.sums.store(start + column, splat(0, F64))
    sweep.walk(a, tables, low, high, split)

    def hand_over(sums: Buffer, out: Buffer) -> None:
        if way == SPREAD:
            _gather_spread(sums, width * p.fold, p.inner)
        _add_rows(out + low, sums, width, p.fold, width)

    for row in span(0, 2):
        hand_over(tables.sums + row * ROW, a.partials + (2 * split + row) * p.channels)
    if sweep.sums_slopes:
        hand_over(tables.sums + 2 * ROW, a.grad_slopes + split * p.channels)


def assemble(
    way: str,
    reduce: Sweep | None,
    finish: OnChannels | None,
    apply: Sweep | None,
    once: OnChannels | None = None,
    merge: Callable[[Any, Value], None] | None = None,
) -> Body:
    """A kernel body. `a.out` gives the dtype to compute in.

    Each split leaves its two rows of sums in `a.partials`, and `finish` finds their totals in the first two rows.
    `once` runs for each channel in the apply stage. With `merge(a, first channel)`, which runs for each group of a
    group norm, all but the walks see one sample at a time.
    """

    def run_unit(a: Any, tables: Tables, unit: Value, first: Value, last: Value) -> None:
        """One sample's group of channels, from the first of its splits to the last."""
        p, splits = a.plan, a.plan.splits // a.plan.samples
        sample, low = unit // p.groups, unit % p.groups * p.group
        own, high = Sample(a, sample) if merge else a, minimum(low + p.group, p.channels)
        if reduce:
            with when(a.stage & REDUCE != 0):
                _tabulate(way, reduce.coefficients, own, tables.coefficients, low, high)
                for split in span(first, last):
                    _reduce(way, reduce, a, tables, low, high, sample * splits + split)
            with when(a.stage & FINISH != 0):
                with when(splits > 1):
                    for row in span(0, 2):
                        sums = own.partials + (row * p.channels + low)
                        _add_rows(sums, sums, 2 * p.channels, splits, high - low)
                _each_channel(finish, own, low, high)
        if merge:
            with when(a.stage & MERGE != 0):  # the groups that start here, however far they reach
                for channel in span((low + p.shared - 1) // p.shared * p.shared, high, p.shared):
                    merge(own, channel)
        if apply:
            with when(a.stage & APPLY != 0):
                with when(first == 0):
                    _each_channel(once, own, low, high)
                _tabulate(way, apply.coefficients, own, tables.coefficients, low, high)
                for split in span(first, last):
                    apply.walk(a, tables, low, high, sample * splits + split)

    @staged
    def run_tasks(begin: Value, end: Value, a: Any) -> None:
        tables, splits = make_tables(a.out), a.plan.splits // a.plan.samples
        each = where(a.stage & (FINISH | MERGE) != 0, splits, 1)  # splits per task
        start, stop = begin * each, end * each
        for unit in span(start // splits, (stop - 1) // splits + 1):
            run_unit(a, tables, unit, maximum(start - unit * splits, 0), minimum(stop - unit * splits, splits))
        finish_streaming()  # with running statistics, backward writes in the reduce stage too

    return lambda begin, end, a: run_tasks(begin, end, a)
