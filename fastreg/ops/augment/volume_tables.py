"""The small tables behind a volume's steps. They are made on the host, for the kernels and the reference."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fastreg_kernels.volume import FIELD_TAPS, Field

_BLUR_REACH = 4  # in standard deviations, as in SciPy
_KNOT_SPACING = 1.5  # in standard deviations, so that FIELD_TAPS knots reach three of them to each side


def _band(taps: np.ndarray, weights: np.ndarray) -> Tensor:
    """The band matrix in which output i takes weights[t, i] of input taps[t, i]."""
    count = taps.shape[1]
    distances = np.where(weights != 0, taps - np.arange(count), 0)
    radius = int(abs(distances).max())
    places = (distances + radius) * count + np.arange(count)
    return torch.from_numpy(np.bincount(places.ravel(), weights.ravel(), (2 * radius + 1) * count).reshape(-1, count))


def blur_band(count: int, deviation: float) -> Tensor:
    """The band matrix of a Gaussian blur. The axis is mirrored about its first and its last voxel."""
    radius, period = int(_BLUR_REACH * deviation + 0.5), max(2 * count - 2, 1)
    distances = np.arange(-radius, radius + 1)[:, None]
    weights, taps = (
        np.exp(-0.5 * (distances / (deviation if radius else 1)) ** 2),
        (np.arange(count) + distances) % period,
    )
    return _band(np.minimum(taps, period - taps), np.broadcast_to(weights / weights.sum(), taps.shape))


def low_resolution_band(count: int, scale: float) -> Tensor:
    """The band matrix that shrinks an axis by nearest neighbour, and enlarges it again linearly."""
    kept = max(round(count * scale), 1)
    position = np.clip((2 * np.arange(count) + 1) * kept / (2 * count) - 0.5, 0, kept - 1)
    below = position.astype(np.int64)
    neighbours = np.stack((below, np.minimum(below + 1, kept - 1)))
    return _band((2 * neighbours + 1) * count // (2 * kept), np.stack((1 + below - position, position - below)))


def _knots(count: int, smoothness: float) -> tuple[Tensor, Tensor]:
    """For each voxel of an axis, its first knot and the Gaussian weights of that knot and the next ones."""
    spacing = max(_KNOT_SPACING * smoothness, 1)
    position = np.arange(count) / spacing
    first = position.astype(np.int64)
    distances = (np.arange(FIELD_TAPS) - 1 + (first - position)[:, None]) * spacing
    weights = np.exp(-0.5 * (distances / smoothness) ** 2)
    return torch.from_numpy(first), torch.from_numpy(weights / np.linalg.norm(weights, axis=1, keepdims=True))


def elastic_field(size: Sequence[int], smoothness: Sequence[float], matrix: np.ndarray, seed: int) -> Field:
    """A random displacement: `matrix` times three fields of Gaussian-smoothed white noise, each with a standard
    deviation of 1 at every voxel.

    Smoothing removes any detail finer than its own width, so noise is drawn only on a grid of knots about that far
    apart.
    """
    first, weights = zip(*map(_knots, size, smoothness), strict=True)
    counts = [int(each[-1]) + FIELD_TAPS for each in first]
    noise = torch.randn(
        3, math.prod(counts), generator=torch.Generator().manual_seed(seed), dtype=torch.float32, device="cpu"
    )
    knots = (torch.from_numpy(matrix) @ noise.double()).view(3, *counts).permute(1, 2, 0, 3)
    along = (
        weights[2]
        .new_zeros(size[2], counts[2])
        .scatter_(1, first[2][:, None] + torch.arange(FIELD_TAPS, device="cpu"), weights[2])
    )
    return Field((knots @ along.T).float(), torch.cat(first[:2]), torch.cat(weights[:2]))
