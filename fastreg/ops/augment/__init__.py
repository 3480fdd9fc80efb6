"""Batched image augmentation, MixUp and CutMix. Inputs that need a gradient take the plain-torch reference."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastreg.ops import dispatch
from fastreg.ops.augment import reference
from fastreg.ops.layout import memory_format
from fastreg_kernels.augment import DRAWS, MAX_EXTENT, Plan

_AUGMENTED = (torch.uint8, torch.float32, torch.bfloat16, torch.float16)


class Stage(NamedTuple):
    """One pass of the kernel, for images of one shape and dtype on one device."""

    plan: Plan
    table: Tensor
    size: tuple[int, int]  # of the output
    dtype: torch.dtype  # likewise
    random: bool


def _select(x: Tensor, *others: Tensor | None, dtypes: tuple[torch.dtype, ...] = dispatch.FLOATS) -> str:
    if x.requires_grad and torch.is_grad_enabled():
        dispatch.allow_reference("the images need a gradient")
        return "torch"
    return dispatch.select(x, *others, dtypes=dtypes)


def _allocate(x: Tensor, indices: Tensor | None, size: Sequence[int], dtype: torch.dtype, *_: Any) -> Tensor:
    shape = ((x if indices is None else indices).shape[0], x.shape[1], *size)
    return torch.empty(shape, dtype=dtype, device=x.device, memory_format=memory_format(x))


def _augment(
    x: Tensor,
    indices: Tensor | None,
    size: Sequence[int],
    dtype: torch.dtype,
    plan: Sequence[int],
    table: Tensor,
    mean: Tensor | None,
    std: Tensor | None,
    seed: Tensor | None,
    backend: str,
) -> Tensor:
    y = _allocate(x, indices, size, dtype)
    if (x.shape[2] - 1) * x.stride(2) + (x.shape[3] - 1) * x.stride(3) >= MAX_EXTENT:
        x, indices = (x if indices is None else x[indices]).contiguous(), None
    if y.numel():
        dispatch.kernels(backend, "augment").augment(Plan(*plan), table, x, indices, mean, std, seed, y)
    return y


augment_op = torch.library.custom_op(
    "fastreg::augment",
    _augment,
    mutates_args=(),
    schema="(Tensor x, Tensor? indices, int[] size, ScalarType dtype, int[] plan, Tensor table, Tensor? mean, "
    "Tensor? std, Tensor? seed, str backend) -> Tensor",
)
augment_op.register_fake(_allocate)


def augment(
    stage: Stage, x: Tensor, indices: Tensor | None = None, mean: Tensor | None = None, std: Tensor | None = None
) -> Tensor:
    """Transform x, or x[indices]. The caller has checked the arguments."""
    if stage.table.dtype == torch.float64:
        dispatch.allow_reference("there is no kernel for float64")
    if stage.table.dtype == torch.float64 or (backend := _select(x, indices, mean, std, dtypes=_AUGMENTED)) == "torch":
        batch = x if indices is None else x.index_select(0, indices)
        sample = torch.rand if stage.random else torch.zeros
        uniforms = sample(batch.shape[0], DRAWS, dtype=stage.table.dtype, device=x.device)
        y = reference.augment(stage.plan, stage.table, batch, mean, std, uniforms, stage.size)
        return y.to(stage.dtype).contiguous(memory_format=memory_format(x))
    seed = dispatch.draw_seed(x) if stage.random else None
    run = augment_op if torch.compiler.is_compiling() else _augment
    return run(x, indices, stage.size, stage.dtype, list(stage.plan), stage.table, mean, std, seed, backend)


def _allocate_mixed(x: Tensor, shares: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return torch.empty_like(x, memory_format=memory_format(x)), shares.new_empty(shares.shape)


def _mix(x: Tensor, shares: Tensor, centres: Tensor | None, backend: str) -> tuple[Tensor, Tensor]:
    y, kept = _allocate_mixed(x, shares)
    if y.numel():
        x, centres = x.contiguous(memory_format=memory_format(x)), None if centres is None else centres.contiguous()
        dispatch.kernels(backend, "augment").mix(x, shares.contiguous(), centres, y, kept)
    return y, kept


mix_op = torch.library.custom_op(
    "fastreg::mix",
    _mix,
    mutates_args=(),
    schema="(Tensor x, Tensor shares, Tensor? centres, str backend) -> (Tensor, Tensor)",
)
mix_op.register_fake(_allocate_mixed)


def mix(x: Tensor, shares: Tensor, centres: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each image mixed with the one before it, and the share of itself that it keeps: see `fastreg_kernels.augment`."""
    backend = _select(x, shares, centres)
    if backend == "torch":
        y, kept = reference.mix(x, shares, centres)
        return y.contiguous(memory_format=memory_format(x)), kept
    return (mix_op if torch.compiler.is_compiling() else _mix)(x, shares, centres, backend)
