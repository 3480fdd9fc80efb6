"""How both backends walk many tensors in one launch: a table cuts them into chunks.

The tensors of a launch are dense and not empty, and share a dtype and a device. A kernel gets a pointer to the first
and finds the others by their distance from it. Their gradients go into one flat tensor, each padded to ALIGNMENT.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

CHUNK = 16384  # elements
ALIGNMENT = 16


class Chunks(NamedTuple):
    table: Tensor  # int64 [chunks, 3]: bytes from the first tensor, length, position in the flat gradient
    aligned: bool  # whether every distance is a multiple of 16 bytes


def padded(size: int) -> int:
    return (size + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT


@functools.lru_cache(maxsize=64)  # parameters stay where they are, so a training loop builds its table once
def _chunks(distances: tuple[int, ...], sizes: tuple[int, ...], itemsize: int, device: torch.device) -> Chunks:
    rows, position = [], 0
    for distance, size in zip(distances, sizes, strict=True):
        starts = np.arange(0, size, CHUNK, dtype=np.int64)
        rows.append(np.stack([distance + starts * itemsize, np.minimum(size - starts, CHUNK), position + starts], 1))
        position += padded(size)
    return Chunks(torch.from_numpy(np.concatenate(rows)).to(device), all(distance % 16 == 0 for distance in distances))


def chunks(tensors: Sequence[Tensor]) -> Chunks:
    first = tensors[0]
    origin = first.data_ptr()
    distances, sizes = tuple([t.data_ptr() - origin for t in tensors]), tuple([t.numel() for t in tensors])
    return _chunks(distances, sizes, first.element_size(), first.device)
