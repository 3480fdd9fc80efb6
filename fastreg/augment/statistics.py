"""Featurewise statistics of a data set, gathered batch by batch in float64."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from fastreg_kernels.augment import STD_EPSILON

MAX_WHITENED = 2**14  # values in one image: the float64 scatter matrix then takes 2 GiB
_ROUNDING = 1e-6  # singular values below this share of the largest are float32's rounding errors


class Statistics(NamedTuple):
    mean: Tensor  # [C]
    std: Tensor  # [C], with STD_EPSILON added
    whitening: Tensor | None  # [C * H * W, C * H * W]


def measure(batches: Iterable[Tensor], zca_epsilon: float | None) -> Statistics:
    """The statistics of [N, C, H, W] batches, with the ZCA matrix if an epsilon is given."""
    count = 0
    for batch in batches:
        batch = batch.double()
        if not count:
            origin = batch.mean((0, 2, 3))  # sums about a point near the mean do not cancel
            sums, squares = torch.zeros_like(batch[0]), torch.zeros_like(origin)
            features = 0 if zca_epsilon is None else sums.numel()
            if features > MAX_WHITENED:
                raise ValueError(f"zca_whitening takes images of up to {MAX_WHITENED} values, but got {features}")
            scatter = batch.new_zeros(features, features)
        batch = batch - origin[:, None, None]
        count += len(batch)
        sums += batch.sum(0)
        squares += batch.square().mean((2, 3)).sum(0)
        if features:
            flat = batch.flatten(1)
            scatter.addmm_(flat.T, flat)
    if not squares.isfinite().all():
        raise ValueError("cannot fit on images that hold NaN or infinity")
    mean = sums.mean((1, 2)) / count
    std = (squares / count - mean.square()).clamp(min=0).sqrt() + STD_EPSILON
    if zca_epsilon is None:
        return Statistics(origin + mean, std, None)

    # With m the channel means and s the sums: sum (x - m)(x - m)' = sum x x' - s m' - m (s - count m)'.
    centre, sums = mean[:, None, None].expand_as(sums).flatten(), sums.flatten()
    eigenvalues, axes = torch.linalg.eigh(scatter.addr_(sums, -centre).addr_(centre, count * centre - sums))
    singular = eigenvalues.clamp(min=0).sqrt()
    gains = torch.where(singular > _ROUNDING * singular[-1], count**0.5 / (singular + zca_epsilon), 0)
    return Statistics(origin + mean, std, (axes * gains) @ axes.T)
