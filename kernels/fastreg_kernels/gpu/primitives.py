"""`fastreg_kernels.steps.Primitives` on Triton's tiles."""

import math

import triton
import triton.language as tl

from fastreg_kernels.gpu.launch import device_function

Value, function, constant = tl.tensor, device_function, tl.constexpr

_SQRT_HALF = tl.constexpr(math.sqrt(0.5))


@device_function
def where(condition: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where(condition, a, b)


@device_function
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@device_function
def minimum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@device_function
def absolute(x: tl.tensor) -> tl.tensor:
    return tl.abs(x)


@device_function
def fma(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    ones = tl.full(a.shape, 1, a.dtype)  # `tl.fma` does not broadcast, and would round a number to float32
    return tl.fma(a, ones * b, ones * c)


@device_function
def exp_nonpositive(x: tl.tensor) -> tl.tensor:
    return tl.exp(x)


@device_function
def expm1_nonpositive(x: tl.tensor) -> tl.tensor:
    """e^x - 1 for x <= 0. Near 0 the subtraction would cancel, so it uses the Taylor series there."""
    series = tl.full(x.shape, 0, x.dtype)
    for k in tl.static_range(12 if x.dtype == tl.float64 else 7, 0, -1):
        series = (series + 1 / _factorial(k)) * x
    return tl.where(x > -0.25, series, tl.exp(x) - 1)


@triton.constexpr_function
def _factorial(k: int) -> int:
    return math.factorial(k)


@device_function
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(-x))


@device_function
def normal_cdf(x: tl.tensor) -> tuple:
    return 0.5 + 0.5 * tl.erf(x * _SQRT_HALF), tl.exp(-0.5 * x * x)
