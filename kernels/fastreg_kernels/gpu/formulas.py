"""The activations, perturbations and norm formulas of `fastreg_kernels.steps`, for Triton.

A kernel takes a row of one of those tables as a constant, and calls its formulas: `PRE.apply(x, slope)`.
"""

import functools
import hashlib
import inspect
from typing import Any

import triton.language as tl

from fastreg_kernels.gpu import primitives
from fastreg_kernels.gpu.launch import INTERPRETED
from fastreg_kernels.steps import activations, bound, norm, perturbations

normalised = bound(norm.normalised, primitives)
norm_gradient = bound(norm.norm_gradient, primitives)


class _Row:
    """A table's row, with these formulas compiled. Triton's disk cache identifies a constant by its repr, so the repr
    includes a hash of the formulas' source, and of the source of what they call.
    """

    def __init__(self, name: str, row: Any, *formulas: str) -> None:
        compiled = {part: bound(getattr(row, part), primitives) for part in formulas if getattr(row, part)}
        plain = {part: value for part, value in row._asdict().items() if not inspect.isfunction(value)}
        vars(self).update(plain | compiled)
        keys = [] if INTERPRETED else [formula.cache_key for formula in compiled.values()]
        self._repr = f"{name}_{hashlib.sha256(repr((plain, keys)).encode()).hexdigest()[:16]}"

    def __repr__(self) -> str:
        return self._repr


def _constant(row: _Row) -> Any:
    return row if INTERPRETED else tl.constexpr(row)


@functools.cache
def activation(name: str) -> Any:
    return _constant(_Row(name, activations.activation(name), "apply", "gradient", "flat"))


@functools.cache
def perturbation(name: str) -> Any:
    return _constant(_Row(name, perturbations.perturbation(name), "apply"))
