"""The formulas of `fastreg_kernels.steps`, for staged code."""

from typing import Any

from fastreg_kernels.cpu import primitives
from fastreg_kernels.cpu.simd import Value, splat
from fastreg_kernels.steps import bound, norm
from fastreg_kernels.steps.activations import activation
from fastreg_kernels.steps.perturbations import Terms, perturbation

normalised = bound(norm.normalised, primitives)
norm_gradient = bound(norm.norm_gradient, primitives)


def activate(kind: str, slope: Value, x: Value) -> Value:
    return bound(activation(kind).apply, primitives)(x, slope)


def differentiate(kind: str, slope: Value, x: Value, grad: Value) -> Value:
    return bound(activation(kind).gradient, primitives)(x, slope, grad)


def is_flat(kind: str, x: Value) -> Value:
    """The lanes where the activation passes no gradient, such as ReLU's at x <= 0."""
    return bound(activation(kind).flat, primitives)(x)


def perturbed(kind: str, terms: Any, x: Value, random: Value) -> Value:
    """`random` is a mask of the kept lanes, or standard normals."""
    row = perturbation(kind)
    numbers: Any = {name: splat(getattr(terms, name), x.element) for name in ("scale", "kept_shift", "dropped_shift")}
    return bound(row.apply, primitives)(x, random.to(x.element) if row.gaussian else random, Terms(**numbers))
