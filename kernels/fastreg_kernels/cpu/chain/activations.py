"""Activations and their gradients, with torch's choices at kinks and for NaN."""

import math

from fastreg_kernels.cpu.maths import normal_cdf, sigmoid
from fastreg_kernels.cpu.simd import Value, fma, maximum, minimum, where

# 0.5 (1 + tanh u) = sigmoid(2u), and 2u = x (LINEAR + CUBIC x^2)
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = _LINEAR * 0.044715


def _relu6(x: Value) -> Value:
    return minimum(maximum(x, 0), 6)


def activate(kind: str, slope: Value, x: Value) -> Value:
    match kind:
        case "relu":
            return maximum(x, 0)
        case "relu6":
            return _relu6(x)
        case "leaky_relu":
            return where(x > 0, x, x * slope)
        case "silu":
            return x * sigmoid(x)
        case "gelu":
            return x * normal_cdf(x)[0]
        case "gelu_tanh":
            return x * sigmoid(x * fma(x * x, _CUBIC, _LINEAR))
        case "hardswish":
            return x * (_relu6(x + 3) * (1 / 6))
    return x


def is_flat(kind: str, x: Value) -> Value:
    """Where "relu" or "relu6" lets no gradient through."""
    return x <= 0 if kind == "relu" else (x <= 0) | (x >= 6)


def differentiate(kind: str, slope: Value, x: Value, grad: Value) -> Value:
    match kind:
        case "relu" | "relu6":
            return where(is_flat(kind, x), 0, grad)
        case "leaky_relu":
            return where(x > 0, grad, grad * slope)
        case "silu":
            gate = sigmoid(x)
            return grad * gate * fma(x, 1 - gate, 1)
        case "gelu":
            cdf, gauss = normal_cdf(x)
            return grad * fma(x * gauss, 1 / math.sqrt(2 * math.pi), cdf)
        case "gelu_tanh":
            gate = sigmoid(x * fma(x * x, _CUBIC, _LINEAR))
            return grad * gate * fma(x * (1 - gate), fma(x * x, 3 * _CUBIC, _LINEAR), 1)
        case "hardswish":
            return where(x <= -3, 0, where(x >= 3, grad, grad * fma(x, 1 / 3, 0.5)))
    return grad
