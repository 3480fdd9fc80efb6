"""The forward kernel: the head, the convolution and the tail's sums in one sweep, and then the tail's statistics."""

from functools import partial
from typing import Any

from fastreg_kernels.cpu.chain import norm
from fastreg_kernels.cpu.depthwise.walk import (
    Band,
    Block,
    Rows,
    Workspace,
    as_chain,
    first_row,
    get,
    in_stages,
    put,
    rounded,
    units_of,
    zero,
)
from fastreg_kernels.cpu.depthwise.window import Window, correlate
from fastreg_kernels.cpu.flow import Variable, span, when
from fastreg_kernels.cpu.formulas import activate, normalised
from fastreg_kernels.cpu.runtime import Body, kernel
from fastreg_kernels.cpu.simd import F64, LANES, Value, first_lanes, fma, maximum, minimum, splat, where

Side = tuple[str, str]  # its norm and its activation
MOMENTS = 3  # rows that a split leaves in `a.partials`: its pivot, and the sums of z - pivot and of the squares


def _arguments(a: Any, side: str) -> Any:
    mean, var, batches = (getattr(a, f"{side}_{name}") for name in ("mean", "var", "batches"))
    return as_chain(a, side, running_mean=mean, running_var=var, batches=batches)


def _prepare(head: Side, tail: Side, a: Any, block: Block) -> None:
    for side, (kind, _) in (("head", head), ("tail", tail)):
        if kind == "running" or (kind and side == "head"):
            k = norm.coefficients(_arguments(a, side), block.channel, block.mask, from_running=kind == "running")
            block.keep(side, k)
    if a.bias is not None:
        put(block.filter_sums, 0, rounded(a.bias.load(block.channel, block.mask), a.x.dtype))


def _visit(head: Side, tail: Side, stages: list, a: Any, s: Workspace, block: Block, band: Band, fresh: Value) -> None:
    p, line, place = a.plan, s.lines[0], (block, band)

    def reach(row: Value) -> Value:
        """This row of z needs only the rows of x before the returned one."""
        return minimum(row * p.stride - p.padding + p.size, p.height)

    filled = Variable(where(band.starts_unit, maximum(band.top * p.stride - p.padding, 0), reach(band.top - 1)))
    x = Rows(p, a.x, False, place, filled.value, reach(band.bottom - 1), stages[0]).fetch()
    z = None if a.z is None else Rows(p, a.z, True, place, band.top, band.bottom, stages[1])
    y = Rows(p, a.y, True, place, band.top, band.bottom, stages[2]) if tail[0] == "running" else None
    written = [rows for rows in (z, y) if rows]

    def ahead() -> None:
        for _ in span(0, p.stride * p.stride):
            x.prefetch()
        for rows in written:
            rows.prefetch()

    for row in span(band.top, band.bottom):
        k = block.coefficients("head")
        for source_row in span(filled.value, reach(row)):
            source, ring = x.row(source_row), block.ring_row(source_row) + p.padding * LANES
            for column in span(0, p.width):
                value = source(column).load(0)
                if head[0]:
                    value = activate(head[1], a.head.post_slope, normalised(value - k.centre, k.scale, k.shift))
                put(ring, column, value)
        filled.value = reach(row)

        origin = row * p.stride - p.padding
        top = maximum(origin, 0)
        window = Window(top, reach(row), 0, p.stride, 1, p.size, (top - origin) * p.size, p.size, 1)
        initial = splat(0, line.element) if a.bias is None else get(block.filter_sums, 0)
        correlate(block, window, p.out_width, initial, line, 1, ahead)

        if tail[0] == "batch":
            with when(fresh & (row == band.top)):
                zero(block.sums, MOMENTS)
                put(block.sums, 0, rounded(get(line, 0), a.x.dtype).to(F64))
            pivot, first, second = get(block.sums, 0), Variable(get(block.sums, 1)), Variable(get(block.sums, 2))
        k, z_row, y_row = block.coefficients("tail"), z and z.row(row), y and y.row(row)
        for column in span(0, p.out_width):
            value = get(line, column)
            if z_row:
                z_row(column).store(0, value if stages[1] is None else rounded(value, a.x.dtype))
            value = rounded(value, a.x.dtype)
            if y_row:
                y_row(column).store(
                    0, activate(tail[1], a.tail.post_slope, normalised(value - k.centre, k.scale, k.shift))
                )
            if tail[0] == "batch":
                deviation = value.to(F64) - pivot
                first.value += deviation
                second.value = fma(deviation, deviation, second.value)
        if tail[0] == "batch":
            put(block.sums, 1, first.value)
            put(block.sums, 2, second.value)
    for rows in written:
        rows.flush()


def _report(a: Any, block: Block, split: Value) -> None:
    if a.partials is not None:
        for row in span(0, MOMENTS):
            a.partials.store(
                (split * MOMENTS + row) * a.plan.channels + block.channel, get(block.sums, row), block.mask
            )


def _merge_moments(a: Any, channel: Value, mask: Value) -> None:
    """Chan's pairwise update, split by split. Each split's own sums are about one of its values, so nothing cancels."""
    p, mean, squares = a.plan, Variable(splat(0, F64)), Variable(splat(0, F64))
    for split in span(0, p.splits):
        before, after = ((first_row(p, unit) * p.out_width).to(F64) for unit in units_of(p, split))
        pivot, first, second = (a.partials.load((split * MOMENTS + i) * p.channels + channel, mask) for i in range(3))
        count = after - before
        step, share = pivot - mean.value + first * (1 / count), count / after
        squares.value += maximum(second - first * first * (1 / count), 0) + step * (before * share) * step
        mean.value += step * share
    stats = as_chain(a, "tail").stats
    stats.store(channel, mean.value, mask)
    stats.store(p.channels + channel, squares.value / a.tail.population, mask)


def _finish(head: Side, tail: Side, a: Any, channel: Value) -> None:
    """Updates or records the norms' statistics. The running statistics of a "batch" tail are left to the chain's
    kernel, which applies that tail.
    """
    mask = first_lanes(a.plan.channels - channel)
    if head[0]:
        (norm.update_running if head[0] == "batch" else norm.record_running)(_arguments(a, "head"), channel, mask)
    if tail[0] == "running":
        norm.record_running(_arguments(a, "tail"), channel, mask)
    elif tail[0]:
        _merge_moments(a, channel, mask)


@kernel
def forward_kernel(head: Side, tail: Side, in_place: bool) -> Body:
    """Without a tail, `a.z` is the result."""

    def sweep(a: Any, space: Workspace) -> None:
        visit = partial(_visit, head, tail, [None] * 3 if in_place else space.stages, a, space)
        space.work(partial(_prepare, head, tail, a), visit, partial(_report, a))

    return in_stages(sweep, partial(_finish, head, tail))
