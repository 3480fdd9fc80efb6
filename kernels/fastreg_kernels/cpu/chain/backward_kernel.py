"""The backward kernel: the sums that a norm's gradient needs, then the input's gradient."""

from collections.abc import Callable
from functools import partial
from typing import Any

from fastreg_kernels.chain import Chain
from fastreg_kernels.cpu.chain import norm, pooling, samples
from fastreg_kernels.cpu.chain.plan import PLANES
from fastreg_kernels.cpu.chain.stages import Sweep, assemble
from fastreg_kernels.cpu.chain.steps import Trace, kept_only, random_at, read, trace, with_slopes, write
from fastreg_kernels.cpu.chain.walks import NO_SUMS, SHORT_SUMS, Coefficients, Site, Terms, flat_walk, pool_walk
from fastreg_kernels.cpu.formulas import differentiate, norm_gradient, perturbed
from fastreg_kernels.cpu.runtime import Body, kernel
from fastreg_kernels.cpu.simd import F64, LANES, Value, where
from fastreg_kernels.steps.activations import activation
from fastreg_kernels.steps.perturbations import perturbation

Vector = tuple[Value, Value | None, Value]  # position, mask, gradient


def _through_drop_path(values: Trace, grad: Value) -> Value:
    """And through the mask."""
    return kept_only(values.kept, grad if values.factors is None else grad * values.factors)


def _through_noise(chain: Chain, a: Any, position: Value, grad: Value) -> Value:
    kind = perturbation(chain.noise).linear_part
    return perturbed(kind, a.terms, grad, random_at(chain, a, position)) if kind else grad


def _to_norm_output(chain: Chain, a: Any, values: Trace, vector: Vector, in_runs: bool) -> Value:
    """Back through the second activation, which gives the residual's gradient, and through drop path."""
    position, mask, grad = vector
    grad = differentiate(chain.post, values.slope, values.before_post, grad)
    if a.grad_residual is not None:
        write(a, a.grad_residual, in_runs, position, mask, grad)
    return _through_drop_path(values, grad)


def _to_input(chain: Chain, a: Any, k: Coefficients, values: Trace, grad: Value) -> Value:
    if chain.measures():
        grad = norm_gradient(values.centred, k.scale, k.tilt, k.offset, grad)
    elif chain.norm:
        grad *= k.scale
    return differentiate(chain.pre, a.numbers.pre_slope, values.x, kept_only(values.kept, grad))


def _walk(
    chain: Chain, planar: bool, narrow: bool, summing: bool, visit: Callable[[Any, Coefficients, list[Vector]], Terms]
) -> Any:
    """Hand `visit` the gradients that arrive at the noise's output."""

    def flat(a: Any, k: Coefficients, position: Value, mask: Value | None) -> Terms:
        return visit(a, k, [(position, mask, read(a, a.grad_y, position, mask))])

    def pooled(a: Any, k: Coefficients, site: Site) -> Terms:
        return visit(a, k, list(pooling.unpool(chain, narrow, a, site)))

    if chain.window:
        return pool_walk(planar, pooled, partial(pooling.cells, chain), LANES)
    return flat_walk(planar, SHORT_SUMS if summing else NO_SUMS, flat, "grad_y")


@kernel
def backward_kernel(structure: tuple, way: str, narrow: bool, summing: bool, sums_slopes: bool, resumes: str) -> Body:
    """`resumes` names the tensor from which the second sweep takes what the first has found, if there is one: the
    residual's gradient, or that of the norm's output, parked in "out"."""
    chain, planar = Chain(*structure), way == PLANES
    reduces_in_runs, applies_in_runs = planar and not chain.window, not chain.window

    def reduce(a: Any, k: Coefficients, vectors: list[Vector]) -> Terms:
        terms = []
        for position, mask, incoming in vectors:
            values, incoming = trace(chain, a, k, position, mask), _through_noise(chain, a, position, incoming)
            grad = _to_norm_output(chain, a, values, (position, mask, incoming), reduces_in_runs)
            if mask is not None and activation(chain.post).overflows:  # otherwise a masked lane's zero stays zero
                grad = where(mask, grad, 0)
            if resumes == "out":
                a.out.store(position, grad, mask)
            terms.append([grad, grad * values.centred])
            if sums_slopes:  # PReLU's derivative by its slope is its input, wherever that is not positive
                terms[-1].append(kept_only(mask, where(values.before_post > 0, 0, incoming * values.before_post)))
            if chain.norm == "running":  # its input gradient does not wait for the sums
                write(a, a.out, reduces_in_runs, position, mask, _to_input(chain, a, k, values, grad))
        totals = [sum(column[1:], column[0]) for column in zip(*terms, strict=True)]
        plain, weighted, *slopes = [total.to(F64) for total in totals] if chain.window else totals
        return (plain, weighted, None, slopes[0]) if slopes else (plain, weighted, None)

    def apply(a: Any, k: Coefficients, vectors: list[Vector]) -> None:
        for position, mask, grad in vectors:
            if not chain.winners_suffice():
                values, grad = trace(chain, a, k, position, mask), _through_noise(chain, a, position, grad)
                grad = _to_norm_output(chain, a, values, (position, mask, grad), applies_in_runs)
                grad = _to_input(chain, a, k, values, grad)
            write(a, a.out, applies_in_runs, position, mask, grad)

    def resume(a: Any, k: Coefficients, position: Value, mask: Value | None) -> None:
        values = trace(chain, a, k, position, mask, with_residual=False)
        if resumes == "out":
            a.out.store(position, _to_input(chain, a, k, values, read(a, a.out, position, mask)), mask)
        else:
            grad = _through_drop_path(values, read(a, a.grad_residual, position, mask))
            write(a, a.out, True, position, mask, _to_input(chain, a, k, values, grad))

    coefficients = with_slopes(chain, norm.coefficients) if chain.norm else None
    if not summing:
        return assemble(way, None, None, Sweep(coefficients, _walk(chain, planar, narrow, False, apply)))
    first = Sweep(coefficients, _walk(chain, planar, narrow, True, reduce), sums_slopes)
    if chain.norm == "running":
        return assemble(way, first, norm.finish_gradients, None)
    walk = flat_walk(planar, NO_SUMS, resume, resumes) if resumes else _walk(chain, planar, narrow, False, apply)
    grouped = chain.norm == "group"
    finish = partial(norm.finish_gradients, grouped=grouped)
    second = with_slopes(chain, partial(norm.gradient_coefficients, grouped=grouped))
    merge = samples.merge_sums if grouped else None
    return assemble(way, first, finish, Sweep(second, walk), merge=merge)
