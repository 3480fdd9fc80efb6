"""`fastreg_kernels.steps.Primitives` on SIMD vectors."""

from typing import Any

from fastreg_kernels.cpu.maths import exp_nonpositive, expm1_nonpositive, normal_cdf, sigmoid
from fastreg_kernels.cpu.simd import Value, fma, maximum, minimum, where

__all__ = [
    "Value",
    "exp_nonpositive",
    "expm1_nonpositive",
    "fma",
    "maximum",
    "minimum",
    "normal_cdf",
    "sigmoid",
    "where",
]

absolute = abs


def function(formula: Any) -> Any:
    """Staged code is plain Python, so a formula needs no wrapper."""
    return formula


constant = function
