"""Activations, with torch's choices at kinks, at infinities and for NaN. A new one is its formulas and a row."""

import math
from typing import NamedTuple

from fastreg_kernels.steps import Formula, Value, look_up, m

_NORMAL_PEAK = 1 / math.sqrt(2 * math.pi)
# (1 + tanh u) / 2 = sigmoid(2u), and in GELU's approximation 2u = x (_LINEAR + _CUBIC x^2).
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = _LINEAR * 0.044715


class Activation(NamedTuple):
    apply: Formula  # (x, slope)
    gradient: Formula  # (x, slope, grad): the gradient of x, from that of the output
    flat: Formula | None = None  # (x), only for a gate: where the derivative is 0. Elsewhere it is 1
    heavy: bool = False  # it takes an exponential, and so many registers
    overflows: bool = False  # the derivative of a large, finite x may be NaN

    @property
    def is_gate(self) -> bool:
        return self.flat is not None


def identity(x: Value, slope: Value) -> Value:
    return x


def identity_gradient(x: Value, slope: Value, grad: Value) -> Value:
    return grad


def identity_flat(x: Value) -> Value:
    return x < x


def relu(x: Value, slope: Value) -> Value:
    return m.maximum(x, 0.0)


def relu_flat(x: Value) -> Value:
    return x <= 0


def relu_gradient(x: Value, slope: Value, grad: Value) -> Value:
    return m.where(relu_flat(x), 0.0, grad)


def relu6(x: Value, slope: Value) -> Value:
    return m.minimum(m.maximum(x, 0.0), 6.0)


def relu6_flat(x: Value) -> Value:
    return (x <= 0) | (x >= 6)


def relu6_gradient(x: Value, slope: Value, grad: Value) -> Value:
    return m.where(relu6_flat(x), 0.0, grad)


def leaky_relu(x: Value, slope: Value) -> Value:
    return m.where(x > 0, x, x * slope)


def leaky_relu_gradient(x: Value, slope: Value, grad: Value) -> Value:
    return m.where(x > 0, grad, grad * slope)


def elu(x: Value, slope: Value) -> Value:
    return m.where(x <= 0, m.expm1_nonpositive(x) * slope, x)


def elu_gradient(x: Value, slope: Value, grad: Value) -> Value:
    return m.where(x > 0, grad, grad * slope * m.exp_nonpositive(x))


def hardsigmoid(x: Value, slope: Value) -> Value:
    return relu6(x + 3, slope) * (1 / 6)


def hardsigmoid_gradient(x: Value, slope: Value, grad: Value) -> Value:
    return m.where(m.absolute(x) < 3, grad * (1 / 6), 0.0)


def hardswish(x: Value, slope: Value) -> Value:
    return x * hardsigmoid(x, slope)


def hardswish_gradient(x: Value, slope: Value, grad: Value) -> Value:
    return m.where(x <= -3, 0.0, m.where(x >= 3, grad, grad * m.fma(x, 1 / 3, 0.5)))


def sigmoid(x: Value, slope: Value) -> Value:
    return m.sigmoid(x)


def sigmoid_gradient(x: Value, slope: Value, grad: Value) -> Value:
    y = m.sigmoid(x)
    return grad * (1 - y) * y


def tanh(x: Value, slope: Value) -> Value:
    small = m.expm1_nonpositive(m.absolute(x) * -2)
    return m.where(x < 0, small, 0 - small) / (small + 2)


def tanh_gradient(x: Value, slope: Value, grad: Value) -> Value:
    small = m.exp_nonpositive(m.absolute(x) * -2)
    return grad * (small * 4 / ((small + 1) * (small + 1)))


def silu(x: Value, slope: Value) -> Value:
    return x * m.sigmoid(x)


def silu_gradient(x: Value, slope: Value, grad: Value) -> Value:
    gate = m.sigmoid(x)
    return grad * gate * m.fma(x, 1 - gate, 1.0)


def _mish_gate(x: Value) -> Value:
    """tanh(softplus(x)) and its derivative, from e^x = a / b with neither a nor b above 1."""
    small = m.exp_nonpositive(-m.absolute(x))
    a, b = m.where(x < 0, small, 1.0), m.where(x < 0, 1.0, small)
    above, square = a * m.fma(b, 2.0, a), b * b
    inverse = 1 / m.fma(square, 2.0, above)
    return above * inverse, a * square * (a + b) * (inverse * inverse * 4)


def mish(x: Value, slope: Value) -> Value:
    return x * _mish_gate(x)[0]


def mish_gradient(x: Value, slope: Value, grad: Value) -> Value:
    gate, derivative = _mish_gate(x)
    return grad * m.fma(x, derivative, gate)


def gelu(x: Value, slope: Value) -> Value:
    return x * m.normal_cdf(x)[0]


def gelu_gradient(x: Value, slope: Value, grad: Value) -> Value:
    cdf, gauss = m.normal_cdf(x)
    return grad * m.fma(x * gauss, _NORMAL_PEAK, cdf)


def _gelu_tanh_gate(x: Value) -> Value:
    return m.sigmoid(x * m.fma(x * x, _CUBIC, _LINEAR))


def gelu_tanh(x: Value, slope: Value) -> Value:
    return x * _gelu_tanh_gate(x)


def gelu_tanh_gradient(x: Value, slope: Value, grad: Value) -> Value:
    gate = _gelu_tanh_gate(x)
    return grad * gate * m.fma(x * (1 - gate), m.fma(x * x, 3 * _CUBIC, _LINEAR), 1.0)


TABLE = {
    "": Activation(identity, identity_gradient, identity_flat),
    "relu": Activation(relu, relu_gradient, relu_flat),
    "relu6": Activation(relu6, relu6_gradient, relu6_flat),
    "leaky_relu": Activation(leaky_relu, leaky_relu_gradient),
    "silu": Activation(silu, silu_gradient, heavy=True),
    "gelu": Activation(gelu, gelu_gradient, heavy=True),
    "gelu_tanh": Activation(gelu_tanh, gelu_tanh_gradient, heavy=True, overflows=True),
    "hardswish": Activation(hardswish, hardswish_gradient),
    "tanh": Activation(tanh, tanh_gradient, heavy=True),
    "sigmoid": Activation(sigmoid, sigmoid_gradient, heavy=True),
    "elu": Activation(elu, elu_gradient, heavy=True),
    "mish": Activation(mish, mish_gradient, heavy=True),
    "hardsigmoid": Activation(hardsigmoid, hardsigmoid_gradient),
}


def activation(name: str) -> Activation:
    return look_up(TABLE, "activation", name)
