"""The elementwise steps of a chain, on one vector. Backward recomputes them, to the same bits."""

from collections.abc import Callable
from typing import Any, NamedTuple

from fastreg_kernels.chain import Chain
from fastreg_kernels.cpu.buffer import Buffer, branch
from fastreg_kernels.cpu.chain.mask import kept_lanes
from fastreg_kernels.cpu.chain.walks import Coefficients
from fastreg_kernels.cpu.dropout import kept_at
from fastreg_kernels.cpu.formulas import activate, normalised
from fastreg_kernels.cpu.philox import normals_at
from fastreg_kernels.cpu.simd import F64, I32, I64, LANES, Value, iota, minimum, splat, where
from fastreg_kernels.noise import MASKED


class Trace(NamedTuple):
    """The values along the chain. The compiler drops whichever a pass does not use."""

    x: Value
    kept: Value | None  # the lanes that the norm's mask keeps
    centred: Value
    factors: Value | None
    slope: Value  # the second activation's
    before_post: Value
    before_noise: Value


def read(a: Any, stream: Buffer, position: Value, mask: Value | None) -> Value:
    """Load from a tensor of x's shape. Walks jump about, so they prefetch for themselves."""
    stream.prefetch(position + a.plan.ahead)
    return stream.load(position, mask)


def write(a: Any, output: Buffer, in_runs: bool, position: Value, mask: Value | None, value: Value) -> None:
    """Store into an output of x's shape. `in_runs` is False in a walk by strips or by pool windows."""
    output.write(position, value, a.plan.streams_runs if in_runs else a.plan.streams_strips, mask)


def path_factors(a: Any, position: Value) -> Value:
    """The factor of each lane's sample. Element i is in sample floor((i + 1/2) / size), which needs no division."""
    size, last = a.plan.size // a.plan.batch, a.plan.batch - 1
    middle, inverse = position.to(F64) + 0.5, 1 / size.to(F64)
    first = minimum((middle * inverse).to(I64), last)

    def straddling() -> Any:
        later = minimum((iota(element=F64) + middle) * inverse, last) - first
        return (a.factors + first).gather(later.to(I32)).ir

    within = position + LANES <= (first + 1) * size
    return Value(branch(within, lambda: splat(a.factors[first], a.factors.element).ir, straddling))


def kept_only(kept: Value | None, value: Value) -> Value:
    """Zero in the other lanes, whatever they hold."""
    return value if kept is None else where(kept, value, 0)


def trace(
    chain: Chain, a: Any, k: Coefficients, position: Value, mask: Value | None, with_residual: bool = True
) -> Trace:
    x = read(a, a.x, position, mask)
    centred = y = activate(chain.pre, a.numbers.pre_slope, x)
    kept = kept_lanes(a.mask, position) if chain.masked else None
    if chain.norm:
        centred -= k.centre
        centred, y = kept_only(kept, centred), kept_only(kept, normalised(centred, k.scale, k.shift))
    factors = path_factors(a, position) if chain.drop_path else None
    if factors is not None:
        y *= factors
    if with_residual and a.residual is not None:
        y += read(a, a.residual, position, mask)
    slope = k.slope if chain.prelu else a.numbers.post_slope
    return Trace(x, kept, centred, factors, slope, y, activate(chain.post, slope, y))


def with_slopes(chain: Chain, coefficients: Callable[..., Coefficients]) -> Callable[..., Coefficients]:
    """Add PReLU's slopes, if the chain has them, to what a norm's function gives for a vector of channels."""
    if not chain.prelu:
        return coefficients
    return lambda a, channel, mask: coefficients(a, channel, mask)._replace(slope=a.slopes.load(channel, mask))


def random_at(chain: Chain, a: Any, position: Value) -> Value:
    """`a.random` is the mask's bitmap, or the seed of the normals."""
    return kept_at(a.random, position) if chain.noise in MASKED else normals_at(a.random[0], position)
