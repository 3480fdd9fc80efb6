"""The forward kernel: the statistics, then every step in one sweep."""

from functools import partial
from typing import Any

from fastreg_kernels.chain import WINNER_BLOCKED, WINNER_DROPPED, Chain
from fastreg_kernels.cpu.chain import norm, pooling, samples
from fastreg_kernels.cpu.chain.mask import kept_lanes
from fastreg_kernels.cpu.chain.plan import PLANES, ROWS
from fastreg_kernels.cpu.chain.stages import Sweep, assemble
from fastreg_kernels.cpu.chain.steps import random_at, read, trace, with_slopes, write
from fastreg_kernels.cpu.chain.walks import NO_SUMS, WIDE_SUMS, Coefficients, Site, Terms, flat_walk, pool_walk
from fastreg_kernels.cpu.formulas import activate, is_flat, perturbed
from fastreg_kernels.cpu.runtime import Body, kernel
from fastreg_kernels.cpu.simd import F64, I32, Value, splat, where
from fastreg_kernels.noise import MASKED


def _deviations(chain: Chain, a: Any, k: Coefficients, position: Value, mask: Value | None) -> Terms:
    x = activate(chain.pre, a.numbers.pre_slope, read(a, a.x, position, mask))
    if chain.masked:
        mask = kept_lanes(a.mask, position) if mask is None else kept_lanes(a.mask, position) & mask
    deviation = (x if mask is None else where(mask, x, k.centre)).to(F64) - k.centre.to(F64)
    return deviation, deviation, deviation


def _evaluate(chain: Chain, a: Any, k: Coefficients, position: Value, mask: Value | None) -> pooling.Tap:
    values, flags = trace(chain, a, k, position, mask), splat(0, I32)
    y = values.before_noise
    if chain.noise:
        random = random_at(chain, a, position)
        y = perturbed(chain.noise, a.terms, y, random)
        if chain.winners_suffice() and chain.noise in MASKED:
            flags = where(random, flags, WINNER_DROPPED)
    for kind, operand in ((chain.pre, values.x), (chain.post, values.before_post)):
        if kind and chain.winners_suffice():
            flags = where(is_flat(kind, operand), WINNER_BLOCKED, flags)
    return y, flags


@kernel
def forward_kernel(structure: tuple, way: str, narrow: bool) -> Body:
    chain, planar = Chain(*structure), way == PLANES

    def write_flat(a: Any, k: Coefficients, position: Value, mask: Value | None) -> None:
        write(a, a.out, True, position, mask, _evaluate(chain, a, k, position, mask)[0])

    def write_pooled(a: Any, k: Coefficients, site: Site) -> None:
        pooling.pool(chain, narrow, a, site, partial(_evaluate, chain, a, k))

    if chain.window:
        step = pooling.planar_windows(chain)
        walk = pool_walk(planar, write_pooled, lambda plan: (plan.out_height, plan.out_width), step)
    else:
        walk = flat_walk(planar, NO_SUMS, write_flat)
    if not chain.norm:
        return assemble(way, None, None, Sweep(None, walk))
    if chain.norm == "running":
        from_running = with_slopes(chain, partial(norm.coefficients, from_running=True))
        return assemble(way, None, None, Sweep(from_running, walk), norm.record_running)
    measure = Sweep(
        lambda *channels: Coefficients(norm.pivot(chain.pre, way != ROWS, *channels)),
        flat_walk(planar, WIDE_SUMS, partial(_deviations, chain)),
    )
    finish = partial(norm.finish_statistics, chain.pre, way != ROWS)
    apply = Sweep(with_slopes(chain, norm.coefficients), walk)
    if chain.norm == "group":
        return assemble(way, measure, finish, apply, merge=samples.merge_moments)
    return assemble(way, measure, finish, apply, norm.update_running)
