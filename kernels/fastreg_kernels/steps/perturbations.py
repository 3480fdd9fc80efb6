"""Dropout and noise. Each is affine in x, so its derivative is its linear part, which is another row of the table."""

import math
from collections.abc import Callable
from typing import NamedTuple

from fastreg_kernels.steps import Formula, Value, look_up, m

_SELU_SATURATION = 1.7580993408473766


class Terms(NamedTuple):
    """The run-time numbers of a perturbation."""

    scale: float = 1.0
    threshold: int = 0
    kept_shift: float = 0.0
    dropped_shift: float = 0.0


class Perturbation(NamedTuple):
    apply: Formula  # (x, random, terms)
    linear_part: str  # applied to the gradient, with the same random numbers and terms
    terms: Callable[[float], Terms]  # from the amount
    masked: bool = False  # `random` says which elements are kept
    gaussian: bool = False  # `random` is standard normal


def unperturbed(x: Value, random: Value, terms: Value) -> Value:
    return x


def dropout(x: Value, kept: Value, terms: Value) -> Value:
    """A dropped element is multiplied by zero, so a dropped infinity or NaN gives NaN."""
    return x * m.where(kept, terms.scale, 0.0)


def alpha_dropout(x: Value, kept: Value, terms: Value) -> Value:
    return dropout(x, kept, terms) + m.where(kept, terms.kept_shift, terms.dropped_shift)


def gaussian_noise(x: Value, z: Value, terms: Value) -> Value:
    return m.fma(z, terms.scale, x)


def gaussian_dropout(x: Value, z: Value, terms: Value) -> Value:
    return x * m.fma(z, terms.scale, 1.0)


def _dropout_terms(p: float) -> Terms:
    return Terms(0.0 if p == 1 else 1 / (1 - p), min(round(p * 2**32), 2**32 - 1))


def _alpha_dropout_terms(p: float) -> Terms:
    """Klambauer et al. 2017: dropped units saturate, then an affine map restores zero mean and unit variance."""
    if p == 1:
        return _dropout_terms(p)
    scale = ((_SELU_SATURATION**2 * p + 1) * (1 - p)) ** -0.5
    return Terms(scale, _dropout_terms(p).threshold, _SELU_SATURATION * scale * p, _SELU_SATURATION * scale * (p - 1))


TABLE = {
    "": Perturbation(unperturbed, "", lambda amount: Terms()),
    "dropout": Perturbation(dropout, "dropout", _dropout_terms, masked=True),
    "alpha_dropout": Perturbation(alpha_dropout, "dropout", _alpha_dropout_terms, masked=True),
    "gaussian_noise": Perturbation(gaussian_noise, "", lambda std: Terms(float(std)), gaussian=True),
    "gaussian_dropout": Perturbation(
        gaussian_dropout, "gaussian_dropout", lambda p: Terms(math.sqrt(p / (1 - p))), gaussian=True
    ),
}


def perturbation(name: str) -> Perturbation:
    return look_up(TABLE, "kind of noise", name)
