"""The random stream of `fastreg_kernels.noise` in NumPy, for checking the kernels."""

import numpy as np
import torch
from torch import Tensor

from fastreg_kernels.noise import PHILOX_KEY_STEPS, PHILOX_MULTIPLIERS, PHILOX_ROUNDS

_LOW = 2**32 - 1


def words(seed: int, count: int) -> Tensor:
    """The stream's first 32-bit words, as int64."""
    blocks: np.ndarray = np.arange(-(-count // 4), dtype=np.uint64)
    a, b, c, d = blocks & _LOW, blocks >> 32, 0 * blocks, 0 * blocks
    for step in range(PHILOX_ROUNDS):
        first, second = a * PHILOX_MULTIPLIERS[0], c * PHILOX_MULTIPLIERS[1]
        keys = (seed + step * PHILOX_KEY_STEPS[0]) & _LOW, ((seed >> 32) + step * PHILOX_KEY_STEPS[1]) & _LOW
        a, b, c, d = second >> 32 ^ b ^ keys[0], second & _LOW, first >> 32 ^ d ^ keys[1], first & _LOW
    return torch.from_numpy(np.stack((a, b, c, d), 1).astype(np.int64)).flatten()[:count]


def kept(seed: int, count: int, threshold: int) -> Tensor:
    plain = words(seed, -(-count // 2))
    rotated = (plain << 16 | plain >> 16) & _LOW
    return torch.stack((plain, rotated), 1).flatten()[:count] >= threshold


def normals(seed: int, count: int) -> Tensor:
    a, b = words(seed, count + count % 2).double().view(-1, 2).T
    radius, angle = (-2 * ((a + 0.5) / 2**32).log()).sqrt(), 2 * torch.pi * b / 2**32
    return torch.stack((radius * angle.cos(), radius * angle.sin()), 1).flatten()[:count]
