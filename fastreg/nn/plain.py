"""Versions in torch's ops of the functions that torch lacks, for FX to trace. None of them branches on a tensor."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastreg.ops.dropout import torch_noise
from fastreg.ops.masking import torch_blocks


def gaussian_noise(input: Tensor, std: float, training: bool = True) -> Tensor:
    return torch_noise(input, "gaussian_noise", std) if training and std != 0 else input


def gaussian_dropout(input: Tensor, p: float, training: bool = True) -> Tensor:
    return torch_noise(input, "gaussian_dropout", p) if training and p != 0 else input


def drop_path(input: Tensor, p: float, training: bool = True) -> Tensor:
    return torch.feature_dropout(input.unsqueeze(0), p, training).squeeze(0)


def drop_block2d(input: Tensor, p: float, block_size: int, training: bool = True) -> Tensor:
    if not training or p == 0:
        return input
    fitting = input[:, :, :block_size].size(2)  # min(block_size, height), in a form that FX can trace
    return torch_blocks(input, p, input[:, :, :, :fitting].size(3))


def activity_penalty(input: Tensor, l1: float = 0.0, l2: float = 0.0) -> Tensor:
    wide = input.to(torch.promote_types(input.dtype, torch.float32))
    total = l1 * wide.abs().sum()
    if l2 != 0:
        total = total + l2 * wide.square().sum()
    return total / wide.new_full([], input.size(0)).clamp(min=1)


def _dropout_add(input: Tensor, residual: Tensor | None, p: float, training: bool) -> Tensor:
    dropped = F.dropout(input, p, training)
    return dropped if residual is None else dropped + residual


def dropout_add_layer_norm(
    input: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    p: float,
    training: bool = True,
    eps: float = 1e-5,
    return_sum: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    summed = _dropout_add(input, residual, p, training)
    y = F.layer_norm(summed, [summed.size(-1)], weight, bias, eps)
    if return_sum:
        return y, summed
    return y


def dropout_add_rms_norm(
    input: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    p: float,
    training: bool = True,
    eps: float | None = 1e-5,
    return_sum: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    summed = _dropout_add(input, residual, p, training)
    y = F.rms_norm(summed, [summed.size(-1)], weight, eps)
    if return_sum:
        return y, summed
    return y
