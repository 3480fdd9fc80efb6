"""The forward kernel. A row is read from memory once, and is in cache for the walks that follow.

The first walk finds a centre near the mean. The second sums deviations from it, so that a large mean causes no
cancellation.
"""

from typing import Any

import torch

from fastreg_kernels.cpu import simd
from fastreg_kernels.cpu.buffer import Buffer, finish_streaming, stack_buffer
from fastreg_kernels.cpu.formulas import normalised, perturbed
from fastreg_kernels.cpu.rows.walk import Row, Terms, Vector, row_walk
from fastreg_kernels.cpu.runtime import Body, kernel
from fastreg_kernels.cpu.simd import Value, call, fma, maximum
from fastreg_kernels.cpu.staging import staged
from fastreg_kernels.rows import Rows

STACK_WIDTH = 8192  # the norm's input is kept on the stack for rows up to this width, and in y for longer ones


@kernel
def forward_kernel(norm: str, noise: str) -> Body:
    settings = Rows(norm, noise)
    centres = settings.centres()

    def combines(a: Any) -> bool:
        return bool(noise) or a.residual is not None

    @staged
    def locate(a: Any, stack: Buffer, index: Value) -> Row:
        """The Row at `index`. Its `scratch` holds the norm's input."""
        start = index * a.plan.width
        if not combines(a):
            return Row(index, start, a.x + start)
        address = simd.builder.select((a.plan.width <= STACK_WIDTH).ir, stack.ir, (a.y + start).ir)
        return Row(index, start, Buffer(address, a.y.dtype))

    def gather(a: Any, row: Row, at: Vector) -> Terms:
        if combines(a):
            a.x.prefetch(at.position + a.plan.ahead)
            summed = perturbed(settings.perturbation(), a.terms, a.x.load(at.position, at.mask), at.kept)
            if a.residual is not None:
                summed += a.residual.load(at.position, at.mask)
            row.scratch.store(at.column, summed, at.mask)
            if centres:  # any centre near the mean will do, so the unrounded sum is used
                return summed, summed, summed
        values = row.scratch.load(at.column, at.mask)
        return values, values, values

    def deviate(a: Any, row: Row, at: Vector) -> Terms:
        deviations = at.inside(row.scratch.load(at.column, at.mask) - row.centre)
        return deviations, deviations, deviations

    def apply(a: Any, row: Row, at: Vector) -> None:
        (a.x if a.residual is None else a.residual).prefetch(at.position + a.plan.ahead)
        y = row.scratch.load(at.column, at.mask)
        if a.summed is not None:
            bits = torch.int16 if a.y.dtype.itemsize == 2 else a.y.dtype  # halves are rounded already
            a.summed.view(bits).write(
                at.position, row.scratch.view(bits).load(at.column, at.mask), a.plan.streams, at.mask
            )
        y = normalised(y - row.centre, row.scale, row.shift) if centres else y * row.scale
        weight, bias = (None if t is None else t.load(at.column, at.mask) for t in (a.weight, a.bias))
        if weight is not None:
            y = y * weight if bias is None else fma(y, weight, bias)
        elif bias is not None:
            y += bias
        a.y.write(at.position, y, a.plan.streams, at.mask)

    @staged
    def finish(a: Any, row: Row, means: tuple[Value, Value]) -> Row:
        rest, square = means
        scale = 1 / call("sqrt", (maximum(square - rest * rest, 0) if centres else square) + a.plan.eps)
        row = row._replace(scale=scale.to(a.y.element), shift=(-rest * scale).to(a.y.element))
        stats = (row.scale, row.centre, row.shift) if centres else (row.scale,)
        for k, value in enumerate(stats) if a.stats is not None else ():
            a.stats[row.index * len(stats) + k] = value
        return row

    first, second, last = row_walk(gather, noise), row_walk(deviate), row_walk(apply)
    with_centre = staged(lambda a, row, means: row._replace(centre=means[0].to(a.y.element)))
    new_stack, fence = staged(lambda a: stack_buffer(a.y.dtype, STACK_WIDTH)), staged(finish_streaming)

    def body(begin: int, end: int, a: Any) -> None:
        stack = new_stack(a)
        for index in range(begin, end):
            located = locate(a, stack, index)
            means = first(a, located)
            row = with_centre(a, located, means)
            if centres:
                means = second(a, row)
            last(a, finish(a, row, means))
        fence()

    return body
