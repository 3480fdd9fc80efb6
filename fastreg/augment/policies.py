"""TrivialAugment's wide space (Müller and Hutter 2021) and RandAugment (Cubuk et al. 2020), as torchvision has them.

A policy is a table of equally likely operations, from which each image draws.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fastreg_kernels import augment as spec

STRONGEST = 30  # magnitudes run from 0 to this


class _Space(NamedTuple):
    """The amounts at the strongest magnitude."""

    shear: float
    shifts: tuple[float, float]  # pixels down and across
    degrees: float
    blend: float
    lost_bits: int


def _space(policy: str, height: int, width: int) -> _Space:
    if policy == "trivial":
        return _Space(0.99, (32, 32), 135, 0.99, 6)
    return _Space(0.3, (150 / 331 * height, 150 / 331 * width), 30, 0.9, 4)


def operations(policy: str, magnitude: int, size: tuple[int, int], device: torch.device) -> Tensor:
    """The policy's table, with a row for each of 14 operations, 2 signs and each magnitude. "trivial" has every
    magnitude, and "rand" only the given one.
    """
    space, bins = (
        _space(policy, *size),
        range(STRONGEST + 1) if policy == "trivial" else range(magnitude, magnitude + 1),
    )
    strength = torch.arange(bins.start, bins.stop, dtype=torch.float32, device=device).repeat(2)
    signed = torch.cat((strength[: len(bins)], -strength[: len(bins)]))

    def rows(kind: int, amount: Tensor | float = 0, row: tuple = (1, 0, 0), column: tuple = (0, 1, 0)) -> Tensor:
        return torch.stack([torch.zeros_like(strength) + value for value in (kind, amount, *row, *column)], 1)

    shear, angle = signed * (space.shear / STRONGEST), signed * math.radians(space.degrees / STRONGEST)
    # The 1e-3 keeps an exact quotient from being floored one too low on a GPU, which divides by multiplying.
    down, across = (((strength * most + 1e-3) / STRONGEST).floor() * signed.sign() for most in space.shifts)
    cos, sin, (y, x) = angle.cos(), angle.sin(), ((side - 1) / 2 for side in size)
    blends = spec.BLEND_BLACK, spec.BLEND_GRAY, spec.BLEND_MEAN, spec.BLEND_BLURRED
    return torch.cat(
        [
            rows(spec.KEEP),
            rows(spec.MOVE, column=(shear, 1, shear / 2)),  # shears are about the image's corner
            rows(spec.MOVE, row=(1, shear, shear / 2)),
            rows(spec.MOVE, column=(0, 1, -across)),
            rows(spec.MOVE, row=(1, 0, -down)),
            rows(spec.MOVE, row=(cos, sin, y - cos * y - sin * x), column=(-sin, cos, x + sin * y - cos * x)),
            *(rows(kind, 1 + signed * (space.blend / STRONGEST)) for kind in blends),
            rows(spec.POSTERIZE, (strength * (space.lost_bits / STRONGEST)).round().exp2().round()),
            rows(spec.SOLARIZE, (STRONGEST - strength) * ((spec.LEVELS - 1) / STRONGEST)),
            rows(spec.AUTOCONTRAST),
            rows(spec.EQUALIZE),
        ]
    )
