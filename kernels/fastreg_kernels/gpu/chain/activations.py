"""Activations and their derivatives, with torch's choices at the kinks and for NaN. An empty kind is the identity."""

import math

import triton.language as tl

from fastreg_kernels.gpu.launch import device_function

_SQRT_HALF = tl.constexpr(math.sqrt(0.5))
_NORMAL_PEAK = tl.constexpr(1 / math.sqrt(2 * math.pi))
# (1 + tanh(u)) / 2 = sigmoid(2u), and 2u = x (_LINEAR + _CUBIC x^2).
_LINEAR = tl.constexpr(2 * math.sqrt(2 / math.pi))
_CUBIC = tl.constexpr(2 * math.sqrt(2 / math.pi) * 0.044715)


@device_function
def _sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(-x))


@device_function
def _relu(x: tl.tensor) -> tl.tensor:
    return tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL)


@device_function
def _relu6(x: tl.tensor) -> tl.tensor:
    return tl.minimum(_relu(x), 6.0, propagate_nan=tl.PropagateNan.ALL)


@device_function
def activate(x: tl.tensor, slope: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND == "relu":
        x = _relu(x)
    elif KIND == "relu6":
        x = _relu6(x)
    elif KIND == "leaky_relu":
        x = tl.where(x > 0, x, x * slope)
    elif KIND == "silu":
        x = x * _sigmoid(x)
    elif KIND == "gelu":
        x = x * (0.5 + 0.5 * tl.erf(x * _SQRT_HALF))
    elif KIND == "gelu_tanh":
        x = x * _sigmoid(x * (x * x * _CUBIC + _LINEAR))
    elif KIND == "hardswish":
        x = x * _relu6(x + 3) * (1 / 6)
    return x


@device_function
def flat(x: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """Where "relu", "relu6" or the identity stops the gradient, even an infinite one."""
    stops = tl.full(x.shape, 0, tl.int1) if KIND == "" else x <= 0
    if KIND == "relu6":
        stops = stops | (x >= 6)
    return stops


@device_function
def backpropagate(grad: tl.tensor, x: tl.tensor, slope: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """The gradient of the activation's input x, from that of its output."""
    if KIND == "leaky_relu":
        grad = tl.where(x > 0, grad, grad * slope)
    elif KIND == "silu":
        gate = _sigmoid(x)
        grad = grad * gate * (1 + x * (1 - gate))
    elif KIND == "gelu":
        grad = grad * (0.5 + 0.5 * tl.erf(x * _SQRT_HALF) + x * tl.exp(-0.5 * x * x) * _NORMAL_PEAK)
    elif KIND == "gelu_tanh":
        gate = _sigmoid(x * (x * x * _CUBIC + _LINEAR))
        grad = grad * gate * (1 + x * (1 - gate) * (x * x * (3 * _CUBIC) + _LINEAR))
    elif KIND == "hardswish":
        grad = tl.where(x <= -3, 0.0, tl.where(x < 3, grad * (x * (1 / 3) + 0.5), grad))
    elif KIND != "":
        grad = tl.where(flat(x, KIND), 0.0, grad)
    return grad
