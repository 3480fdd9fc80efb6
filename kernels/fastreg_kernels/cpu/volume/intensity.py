"""Noise, contrast and gamma. Each takes one to three sweeps over a patch, in blocks that fit the L1 cache."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastreg_kernels.cpu import maths, philox
from fastreg_kernels.cpu.augment import colour
from fastreg_kernels.cpu.augment.geometry import clamp
from fastreg_kernels.cpu.buffer import stack_buffer
from fastreg_kernels.cpu.flow import integer, span
from fastreg_kernels.cpu.runtime import Body, kernel
from fastreg_kernels.cpu.simd import F64, LANES, Value, first_lanes, fma, maximum, minimum, shuffle, where
from fastreg_kernels.cpu.staging import staged

_BLOCK, _BLOCKS_PER_THREAD = 4096, 8
_TINY = torch.finfo(torch.float32).tiny
_INFINITY = float("inf")
MEASURE, NOISE, LINEAR, POWER = "measure", "noise", "linear", "power"


class Line(NamedTuple):
    """(x - pivot) * gain + shift, clipped."""

    pivot: float = 0.0
    gain: float = 1.0
    shift: float = 0.0
    lowest: float = -_INFINITY
    highest: float = _INFINITY


class Summary(NamedTuple):
    lowest: float
    highest: float
    mean: float
    deviation: float


def _mapped(a: Any, step: str, x: Value) -> Value:
    if step == MEASURE:
        return x
    x = clamp(fma(x - a.line.pivot, a.line.gain, a.line.shift), a.line.lowest, a.line.highest)
    if step == LINEAR:
        return x
    return where(x > 0, maths.exp_nonpositive(maths.log_float32(maximum(x, _TINY), 0) * a.amount), x)


def _block(a: Any, step: str, block: Value) -> None:
    y, count = a.y + block * _BLOCK, minimum(a.size - block * _BLOCK, _BLOCK)
    if step == NOISE:
        for i in span(0, count, philox.NORMAL_SPAN):
            for k, normals in enumerate(philox.normals(a.seed, block * _BLOCK + i)):
                mask = first_lanes(count - i - k * LANES)
                y.store(i + k * LANES, fma(normals, a.amount, y.load(i + k * LANES, mask)), mask)
        return
    copy = colour.Planes(stack_buffer(torch.float32, _BLOCK), integer(1), integer(_BLOCK), count)
    for i in copy.vectors():
        mask = first_lanes(count - i)
        y.prefetch(i + _BLOCK)
        x = _mapped(a, step, y.load(i, mask))
        if step != MEASURE:
            y.store(i, x, mask)
        if step != LINEAR:
            copy.values.store(i, x)
    if step != LINEAR:
        pivot, summary = copy.values[0], a.summaries + block * 4
        mean, square = colour.moments(copy, integer(0), pivot)
        summary[2], summary[3] = mean + pivot.to(F64), square - mean * mean
        if step == MEASURE:
            summary.store(0, shuffle([0, LANES], *colour.value_range(copy)))


@kernel
def _sweep(step: str) -> Body:
    @staged
    def work(a: Any, begin: Value, end: Value) -> None:
        for block in span(begin, end):
            _block(a, step, block)

    def body(begin: int, end: int, a: Any) -> None:
        work(a, begin, end)

    return body


def _run(step: str, y: Tensor, line: Line | None = None, amount: float = 0.0, seed: int = 0) -> Tensor:
    """Runs one sweep, and returns each block's (least, greatest, mean, variance). MEASURE fills in all four, and POWER
    the last two.
    """
    summaries = y.new_zeros(-(-y.numel() // _BLOCK), 4, dtype=torch.float64)
    numbers = {"size": y.numel(), "line": line or Line(), "amount": float(amount), "seed": seed}
    _sweep(step).bind(y=y, summaries=summaries, **numbers).run(len(summaries), _BLOCKS_PER_THREAD)
    return summaries


def _measured(step: str, y: Tensor, line: Line | None = None, amount: float = 0.0) -> Summary:
    lowest, highest, means, variances = _run(step, y, line, amount).numpy().T
    shares = np.minimum(y.numel() - np.arange(len(means)) * _BLOCK, _BLOCK) / y.numel()
    with np.errstate(invalid="ignore"):  # an infinite voxel makes them NaN
        mean = (shares * means).sum()
        variance = (shares * (variances + (means - mean) ** 2)).sum()
    return Summary(float(lowest.min()), float(highest.max()), float(mean), max(float(variance), 0.0) ** 0.5)


def add_noise(y: Tensor, deviation: float, seed: int) -> Tensor:
    _run(NOISE, y, amount=deviation, seed=seed)
    return y


def contrast(y: Tensor, factor: float) -> Tensor:
    old = _measured(MEASURE, y)
    _run(LINEAR, y, Line(old.mean, factor, old.mean, old.lowest, old.highest))
    return y


def gamma(y: Tensor, exponent: float, inverted: bool) -> Tensor:
    old, sign = _measured(MEASURE, y), -1 if inverted else 1
    to_unit = Line(old.highest if inverted else old.lowest, sign / max(old.highest - old.lowest, _TINY), 0.0, 0.0, 1.0)
    new = _measured(POWER, y, to_unit, exponent)
    _run(LINEAR, y, Line(new.mean, sign * old.deviation / max(new.deviation, _TINY), old.mean))
    return y
