"""The random stream of `fastreg_kernels.noise` in plain torch, and what each random layer makes of it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastreg.ops.augment.reference import philox
from fastreg_kernels.noise import GAUSSIAN, terms

_LOW = 2**32 - 1


def words(seed: int, count: int) -> Tensor:
    """The stream's first 32-bit words, as int64."""
    return philox(torch.tensor(seed), torch.arange(-(-count // 4))).flatten()[:count]


def kept(seed: int, count: int, threshold: int) -> Tensor:
    plain = words(seed, -(-count // 2))
    rotated = (plain << 16 | plain >> 16) & _LOW
    return torch.stack((plain, rotated), 1).flatten()[:count] >= threshold


def normals(seed: int, count: int) -> Tensor:
    a, b = words(seed, count + count % 2).double().view(-1, 2).T
    radius, angle = (-2 * ((a + 0.5) / 2**32).log()).sqrt(), 2 * torch.pi * b / 2**32
    return torch.stack((radius * angle.cos(), radius * angle.sin()), 1).flatten()[:count]


class Noise(NamedTuple):
    """How a random layer uses the stream."""

    kind: str  # one of fastreg_kernels.noise's
    axes: int | None = None  # only this many leading axes get random numbers of their own; None means all

    def apply(self, seed: int, strides: Sequence[int], x: Tensor, amount: float, block: int | None = None) -> Tensor:
        """The layer's output for x, where the kernel's input has these strides."""
        if block:
            return _drop_blocks(seed, x, amount, block)
        shape = x.shape[: self.axes]

        def spread(values: Tensor) -> Tensor:
            return values.view(*shape, *[1] * (x.dim() - self.axes)) if self.axes else values.as_strided(shape, strides)

        scale, threshold, kept_shift, dropped_shift = terms(self.kind, amount)
        if self.kind in GAUSSIAN:
            z = scale * spread(normals(seed, shape.numel()))
            return x + z if self.kind == "gaussian_noise" else x * (1 + z)
        return torch.where(spread(kept(seed, shape.numel(), threshold)), x * scale + kept_shift, dropped_shift)

    def moments(self, amount: float, block: int | None = None) -> tuple[float, float]:
        """The mean and the standard deviation of the layer's output for an input of ones."""
        p = 1 - math.exp(-amount) if block else amount  # squares overlap, so they cover less than `amount`
        scale, _, kept_shift, dropped_shift = terms(self.kind, p)
        if self.kind in GAUSSIAN:
            return 1, scale
        gap = scale + kept_shift - dropped_shift
        return dropped_shift + (1 - p) * gap, gap * math.sqrt(p * (1 - p))


def _drop_blocks(seed: int, x: Tensor, p: float, block: int) -> Tensor:
    places = (*x.shape[:2], x.shape[2] - block + 1, x.shape[3] - block + 1)
    rate = p * x.shape[2] * x.shape[3] / (block**2 * places[2] * places[3])
    corners = ~kept(seed, math.prod(places), terms("dropout", rate).threshold).view(places)
    spared = F.max_pool2d(F.pad(corners.double(), [block - 1] * 4), block, 1) == 0
    return x * spared * x.numel() / spared.sum()


NOISES = {
    "Dropout": Noise("dropout"),
    "AlphaDropout": Noise("alpha_dropout"),
    "GaussianNoise": Noise("gaussian_noise"),
    "GaussianDropout": Noise("gaussian_dropout"),
    **{f"Dropout{rank}d": Noise("dropout", 2) for rank in (1, 2, 3)},
    "FeatureAlphaDropout": Noise("alpha_dropout", 2),
    "DropPath": Noise("dropout", 1),
    "DropBlock2d": Noise("dropout"),
}
