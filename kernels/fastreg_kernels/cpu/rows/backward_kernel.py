"""The backward kernel: two walks along each row, then the parameters' gradients from the splits' sums.

Each split of the rows has two lines in `a.partials`, for the weight and the bias, padded to whole vectors.
"""

from typing import Any

from fastreg_kernels.cpu.buffer import Buffer, finish_streaming
from fastreg_kernels.cpu.formulas import norm_gradient, normalised, perturbed
from fastreg_kernels.cpu.rows.walk import Row, Terms, Vector, row_walk
from fastreg_kernels.cpu.runtime import Body, kernel
from fastreg_kernels.cpu.simd import F64, LANES, Value, first_lanes, fma, splat
from fastreg_kernels.cpu.staging import staged
from fastreg_kernels.rows import Rows

ROWS, COLUMNS = 0, 1  # the stages, named after what their tasks divide


def _pitch(a: Any) -> Value:
    return (a.plan.width + (LANES - 1)) & -LANES


def _lines(a: Any, split: Value) -> list[tuple[Buffer, Buffer]]:
    """Each parameter's gradient that is wanted, with its line of this split's sums."""
    wanted = [(k, grad) for k, grad in enumerate((a.grad_weight, a.grad_bias)) if grad is not None]
    return [(grad, a.partials + (2 * split + k) * _pitch(a)) for k, grad in wanted]


@staged
def _clear(a: Any, split: Value, column: Value) -> None:
    for _, line in _lines(a, split):
        line.store(column, splat(0, line.element))


@staged
def _added(a: Any, totals: tuple[Value, ...], split: Value, column: Value) -> tuple[Value, ...]:
    return tuple(t + line.load(column).to(F64) for t, (_, line) in zip(totals, _lines(a, split), strict=True))


@staged
def _store(a: Any, totals: tuple[Value, ...], column: Value) -> None:
    for values, (grad, _) in zip(totals, _lines(a, column), strict=True):
        grad.store(column, values, first_lanes(a.plan.width - column))


_zeros = staged(lambda a: tuple(splat(0, F64) for grad in (a.grad_weight, a.grad_bias) if grad is not None))
_fence = staged(finish_streaming)


@kernel
def backward_kernel(norm: str, noise: str, summing: bool) -> Body:
    settings = Rows(norm, noise)
    centres = settings.centres()

    @staged
    def locate(a: Any, split: Value, index: Value) -> Row:
        """The Row at `index`. Its `scratch` is the split's lines of sums."""
        count = 3 if centres else 1
        scratch = a.partials + 2 * split * _pitch(a) if summing else a.stats
        return Row(index, index * a.plan.width, scratch, *(a.stats[index * count + k] for k in range(count)))

    def load(a: Any, row: Row, at: Vector) -> tuple[Value, Value, Value]:
        """The norm's input less the centre, and the gradients of y and of the normalised values."""
        x, grad = a.summed.load(at.position, at.mask), a.grad_y.load(at.position, at.mask)
        weighted = grad if a.weight is None else grad * a.weight.load(at.column, at.mask)
        return at.inside(x - row.centre) if centres else x, grad, weighted

    def reduce(a: Any, row: Row, at: Vector) -> Terms:
        a.grad_y.prefetch(at.position + a.plan.ahead)
        centred, grad, weighted = load(a, row, at)
        unit = normalised(centred, row.scale, row.shift) if centres else centred * row.scale
        if a.grad_weight is not None:
            row.scratch.store(at.column, fma(grad, unit, row.scratch.load(at.column)))
        if a.grad_bias is not None:
            row.scratch.store(_pitch(a) + at.column, grad + row.scratch.load(_pitch(a) + at.column))
        return weighted, weighted, unit

    @staged
    def finish(a: Any, row: Row, means: tuple[Value, Value]) -> Row:
        plain, along = means
        offset = -row.scale * (plain + along * row.shift).to(a.stats.element) if centres else splat(0, F64, None)
        return row._replace(tilt=-row.scale * (along * row.scale).to(a.stats.element), offset=offset)

    def apply(a: Any, row: Row, at: Vector) -> None:
        a.summed.prefetch(at.position + a.plan.ahead)
        centred, _, weighted = load(a, row, at)
        grad = norm_gradient(centred, row.scale, row.tilt, row.offset, weighted)
        if a.grad_summed is not None:
            a.grad_summed.prefetch(at.position + a.plan.ahead)
            grad += a.grad_summed.load(at.position, at.mask)
        if a.grad_residual is not None:
            a.grad_residual.write(at.position, grad, a.plan.streams, at.mask)
        if a.grad_x is not None:
            grad = perturbed(settings.perturbation(), a.terms, grad, at.kept)
            a.grad_x.write(at.position, grad, a.plan.streams, at.mask)

    first, second = row_walk(reduce), row_walk(apply, noise)

    def body(begin: int, end: int, a: Any) -> None:
        p = a.plan
        if summing and a.stage == COLUMNS:
            for column in range(begin * LANES, end * LANES, LANES):
                totals = _zeros(a)
                for split in range((p.rows + p.split - 1) // p.split):
                    totals = _added(a, totals, split, column)
                _store(a, totals, column)
            return
        for split in range(begin, end):
            for column in range(0, p.width, LANES):
                _clear(a, split, column)
            for index in range(split * p.split, min((split + 1) * p.split, p.rows)):
                row = locate(a, split, index)
                second(a, finish(a, row, first(a, row)))
        _fence()

    return body
