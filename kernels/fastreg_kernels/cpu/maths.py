"""Elementary functions on vectors, as polynomials that are fitted at compile time."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from fastreg_kernels.cpu.simd import F32, I32, I64, Value, fma, minimum, where


def _fit(function: Callable[[float], float], low: float, high: float, degree: int) -> list[float]:
    """Coefficients, lowest first, of the Chebyshev interpolant on [low, high]."""
    series = np.polynomial.Chebyshev.interpolate(np.vectorize(function), degree, domain=[low, high])
    return series.convert(kind=np.polynomial.Polynomial).coef.astype(np.float64).tolist()


def _horner(x: Value, coefficients: Sequence[float]) -> Value:
    result = fma(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        result = fma(result, x, coefficient)
    return result


def _exp_parts(x: Value) -> tuple[Value, Value, Value, Value]:
    """e^x = 2^n (1 + r q) with |r| <= ln(2) / 2. Gives 2^n, r, q, and where e^x would be subnormal."""
    integer, mantissa_bits, bias, degree = (I32, 23, 127, 7) if x.element == F32 else (I64, 52, 1023, 13)
    rounder = 1.5 * 2**mantissa_bits + bias  # adding it leaves n + bias in the low bits
    rounded = fma(x, 1 / math.log(2), rounder)
    n = rounded - rounder
    r = fma(n, 2.1219444005469058e-4, fma(n, -0.693359375, x))  # ln 2 in two parts, the first one short
    power = (rounded.view(integer) << mantissa_bits).view(x.element)
    series = _horner(r, [1 / math.factorial(k) for k in range(1, degree + 1)])
    return power, r, series, x < (1 - bias) * math.log(2)


def exp_nonpositive(x: Value) -> Value:
    """e^x for x <= 0. Results that would be subnormal are zero."""
    power, r, series, underflows = _exp_parts(x)
    return where(underflows, 0, fma(series, r, 1) * power)


def expm1_nonpositive(x: Value) -> Value:
    """e^x - 1 for x <= 0, to full precision near 0."""
    power, r, series, underflows = _exp_parts(x)
    return where(underflows, -1, fma(series * r, power, power - 1))


def _short_exp(x: Value) -> Value:
    """`exp_nonpositive` to a few units of float32's last place, by a chain of dependent instructions half as long."""
    rounder, reach = 1.5 * 2**23 + 127, math.log(2) / 2
    rounded = fma(x, 1 / math.log(2), rounder)
    r = fma(rounded - rounder, -math.log(2), x)
    q, square = _fit(lambda v: math.expm1(v) / v if v else 1.0, -reach, reach, 4), r * r
    series = fma(square, fma(square, fma(r, q[4], q[3]), fma(r, q[2], q[1])), fma(r, q[0], 1))  # Estrin's scheme
    return where(x < -126 * math.log(2), 0, series * (rounded.view(I32) << 23).view(F32))


def sigmoid(x: Value) -> Value:
    small = (_short_exp if x.element == F32 else exp_nonpositive)(-abs(x))
    return where(x < 0, small, 1) / (small + 1)


def normal_cdf(x: Value) -> tuple[Value, Value]:
    """The standard normal distribution function, and e^(-x^2 / 2). The tail is that times a fitted polynomial."""
    reach = 9.0  # beyond it the tail is under 1e-18

    def tail_ratio(s: float) -> float:
        u = 8 / (s + 1.25) - 4
        return math.erfc(u / math.sqrt(2)) / 2 * math.exp(u * u / 2)

    gauss = exp_nonpositive(x * x * -0.5)
    coefficients = _fit(tail_ratio, 8 / (reach + 4) - 1.25, 0.75, 8 if x.element == F32 else 20)
    tail = gauss * _horner(8 / (minimum(abs(x), reach) + 4) - 1.25, coefficients)
    return where(x < 0, tail, 1 - tail), gauss


def log_float32(x: Value, exponent_offset: int) -> Value:
    """ln(x 2^exponent_offset) for positive normal x, split as 2^n (1 + f) with 1 + f between sqrt(1/2) and sqrt(2)."""
    root_half = 0x3F3504F3
    shifted = x.view(I32) + (0x3F800000 - root_half)
    n = ((shifted >> 23) + (exponent_offset - 127)).to(F32)
    f = ((shifted & 0x7FFFFF) + root_half).view(F32) - 1
    ratio = _fit(lambda v: math.log1p(v) / v, math.sqrt(0.5) - 1, math.sqrt(2) - 1, 8)
    return fma(n, math.log(2), f * _horner(f, ratio))


def cos_sin_of_turn(word: Value) -> tuple[Value, Value]:
    """The cosine and sine of 2 pi word / 2^32."""
    # Without its top bit the word is an angle of pi h, |h| <= 1/2, and a half turn that only flips both signs.
    h = (word << 1).to(F32) * 2.0**-32
    flip = (word + (1 << 30)) & (1 << 31)
    cos = _horner(h * h, _fit(lambda q: math.cos(math.pi * math.sqrt(q)), 0, 0.25, 4))
    sin = _horner(h * h, _fit(lambda q: math.sin(math.pi * math.sqrt(q)) / math.sqrt(q), 0, 0.25, 4)) * h
    return (cos.view(I32) ^ flip).view(F32), (sin.view(I32) ^ flip).view(F32)
