"""Batched image augmentation: one pass gathers, converts, warps, flips, adjusts colour, normalises and erases."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastreg.ops.augment import reference
from fastreg.ops.layout import memory_format
from fastreg_kernels.augment import DRAWS, Plan


class Stage(NamedTuple):
    """One pass of the kernel, for images of one shape and dtype on one device."""

    plan: Plan
    table: Tensor
    size: tuple[int, int]  # of the output
    dtype: torch.dtype  # likewise
    random: bool


def augment(
    stage: Stage, x: Tensor, indices: Tensor | None = None, mean: Tensor | None = None, std: Tensor | None = None
) -> Tensor:
    """Transform x, or x[indices]. The caller has checked the arguments."""
    batch = x if indices is None else x.index_select(0, indices)
    sample = torch.rand if stage.random else torch.zeros
    uniforms = sample(batch.shape[0], DRAWS, dtype=stage.table.dtype, device=x.device)
    y = reference.augment(stage.plan, stage.table, batch, mean, std, uniforms, stage.size)
    return y.to(stage.dtype, memory_format=memory_format(x), copy=True)
