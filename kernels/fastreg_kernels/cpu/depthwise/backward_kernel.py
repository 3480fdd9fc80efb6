"""The backward kernel: from the tail's output to the head's activation in one sweep, and then the parameters' sums.

It loops over the rows of x. The ring holds z's gradient, which gives both the gradient of the head's output and, with
that output recomputed, that of the filters. With a stride of 2, even and odd columns meet different taps, so they are
handled one after the other.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

from fastreg_kernels.cpu.chain import norm
from fastreg_kernels.cpu.depthwise.forward_kernel import Side
from fastreg_kernels.cpu.depthwise.walk import Band, Block, Rows, Workspace, as_chain, get, in_stages, put, zero
from fastreg_kernels.cpu.depthwise.window import Window, add_filter_sums, correlate
from fastreg_kernels.cpu.flow import Variable, span, when
from fastreg_kernels.cpu.formulas import activate, differentiate, norm_gradient, normalised
from fastreg_kernels.cpu.runtime import Body, kernel
from fastreg_kernels.cpu.simd import F64, LANES, Value, first_lanes, fma, maximum, minimum, splat, where

SUMS = 3  # a split's rows in `a.partials` before those of the taps: the head norm's two sums, and the bias's gradient


def _prepare(head: Side, tail: Side, a: Any, block: Block) -> None:
    if head[0]:
        block.keep("head", norm.coefficients(as_chain(a, "head"), block.channel, block.mask))
    if tail[0]:
        coefficients = norm.gradient_coefficients if tail[0] == "batch" else norm.coefficients
        block.keep("tail", coefficients(as_chain(a, "tail", partials=a.tail_sums), block.channel, block.mask))


def _add(block: Block, row: int, vector: Value) -> None:
    put(block.sums, row, get(block.sums, row) + vector.to(F64))


def _fill(tail: Side, a: Any, block: Block, row: Value, grad_y: Rows, z: Any) -> Value:
    """Put a row of z's gradient in the ring. Returns its sum."""
    p, k = a.plan, block.coefficients("tail")
    ring, grad_row, z_row = block.ring_row(row) + p.size * LANES, grad_y.row(row), z and z.row(row)
    total = Variable(splat(0, ring.element))
    for column in span(0, p.out_width):
        grad = grad_row(column).load(0)
        if tail[0]:
            centred = z_row(column).load(0) - k.centre
            grad = differentiate(tail[1], a.tail.post_slope, normalised(centred, k.scale, k.shift), grad)
            grad = norm_gradient(centred, k.scale, k.tilt, k.offset, grad) if tail[0] == "batch" else grad * k.scale
        put(ring, column, grad)
        total.value += grad
    return total.value


def _through_head(head: Side, a: Any, s: Workspace, block: Block, row: Value, x: Rows, grad_x: Rows) -> None:
    """Takes the gradients in `s.lines[0]` back through the head, and recomputes the head's output into `s.lines[1]`.

    The gradient of a "batch" norm needs the complete sums, so the chain's kernel finishes it afterwards.
    """
    k, x_row, grad_row = block.coefficients("head"), x.row(row), grad_x.row(row)
    plain, weighted = (Variable(splat(0, s.rings.element)) for _ in range(2))
    for column in span(0, a.plan.width):
        value, grad = x_row(column).load(0), get(s.lines[0], column)
        if head[0]:
            centred = value - k.centre
            normed = normalised(centred, k.scale, k.shift)
            value = activate(head[1], a.head.post_slope, normed)
            grad = differentiate(head[1], a.head.post_slope, normed, grad)
            plain.value += grad
            weighted.value = fma(grad, centred, weighted.value)
        put(s.lines[1], column, value)
        grad_row(column).store(0, grad * k.scale if head[0] == "running" else grad)
    if head[0]:
        _add(block, 0, plain.value)
        _add(block, 1, weighted.value)


def _visit(head: Side, tail: Side, stages: list, a: Any, s: Workspace, block: Block, band: Band, fresh: Value) -> None:
    p, place, shift = a.plan, (block, band), a.plan.stride - 1  # x >> shift is x // stride

    def lowest(row: Value) -> Value:
        """The first row of z that this row of x reaches."""
        return (maximum(row + p.padding - p.size + 1, 0) + shift) >> shift

    def reach(row: Value) -> Value:
        return minimum(((row + p.padding) >> shift) + 1, p.out_height)

    def windows(row: Value) -> Iterator[tuple[Value, Window, Value]]:
        """For each column offset within the stride, yields the offset, its Window and how many columns have it."""
        for phase in span(0, p.stride):
            column, left = (phase + p.padding) >> shift, (phase + p.padding) & shift
            taps, tap = (p.size - left + shift) >> shift, (row + p.padding - lowest(row) * p.stride) * p.size + left
            window = Window(lowest(row), reach(row), p.size + column, 1, -1, taps, tap, -p.size * p.stride, p.stride)
            yield phase, window, (p.width - phase + shift) >> shift

    with when(fresh):
        zero(block.sums, SUMS)
        zero(block.filter_sums, p.taps)
    top, bottom = band.top * p.stride, where(band.bottom == p.out_height, p.height, band.bottom * p.stride)
    filled = Variable(where(band.starts_unit, lowest(top), reach(top - 1)))
    grad_y = Rows(p, a.grad_y, True, place, filled.value, reach(bottom - 1), stages[0]).fetch()
    z = Rows(p, a.z, True, place, filled.value, reach(bottom - 1), stages[1]).fetch() if tail[0] else None
    x = Rows(p, a.x, False, place, top, bottom, stages[2]).fetch()
    grad_x = Rows(p, a.grad_x, False, place, top, bottom, stages[3])

    def ahead(reads_z: Value) -> None:
        x.prefetch()
        with when(reads_z):
            for rows in filter(None, (grad_y, z)):
                rows.prefetch()

    for row in span(top, bottom):
        for source_row in span(filled.value, reach(row)):
            total = _fill(tail, a, block, source_row, grad_y, z)
            if a.grad_bias is not None:
                with when((source_row >= band.first) & (source_row < band.last)):  # the rest are other units'
                    _add(block, 2, total)
        filled.value = reach(row)
        for phase, window, columns in windows(row):
            line, reads_z = s.lines[0] + phase * LANES, (row | phase) & shift == 0
            correlate(block, window, columns, splat(0, line.element), line, p.stride, partial(ahead, reads_z))
        _through_head(head, a, s, block, row, x, grad_x)
        if a.grad_filters is not None:
            for phase, window, columns in windows(row):
                add_filter_sums(block, window, columns, s.lines[1] + phase * LANES, p.stride, grad_x.prefetch)
    grad_x.flush()


def _report(a: Any, block: Block, split: Value) -> None:
    p = a.plan
    rows = a.partials + (split * (SUMS + p.taps) * p.channels + block.channel)
    for row in span(0, SUMS):
        rows.store(row * p.channels, get(block.sums, row), block.mask)
    for tap in span(0, p.taps):
        rows.store((SUMS + tap) * p.channels, get(block.filter_sums, tap), block.mask)


def _finish(head: Side, a: Any, channel: Value) -> None:
    """Add up the splits, into the first one's rows."""
    p, mask = a.plan, first_lanes(a.plan.channels - channel)
    rows = a.partials + channel
    for row in span(0, SUMS + p.taps):
        total = Variable(splat(0, F64))
        for split in span(0, p.splits):
            total.value += rows.load((split * (SUMS + p.taps) + row) * p.channels, mask)
        rows.store(row * p.channels, total.value, mask)
    if head[0]:
        gradients = {"grad_weight": a.grad_head_weight, "grad_bias": a.grad_head_bias}
        norm.finish_gradients(as_chain(a, "head", partials=a.partials, **gradients), channel, mask)
    if a.grad_bias is not None:
        a.grad_bias.store(channel, rows.load(2 * p.channels, mask), mask)
    if a.grad_filters is not None:
        for lane in span(0, minimum(p.channels - channel, LANES)):
            for tap in span(0, p.taps):
                a.grad_filters[(channel + lane) * p.taps + tap] = rows[(SUMS + tap) * p.channels + lane]


@kernel
def backward_kernel(head: Side, tail: Side, in_place: bool) -> Body:
    def sweep(a: Any, space: Workspace) -> None:
        visit = partial(_visit, head, tail, [None] * 4 if in_place else space.stages, a, space)
        space.work(partial(_prepare, head, tail, a), visit, partial(_report, a))

    return in_stages(sweep, partial(_finish, head))
