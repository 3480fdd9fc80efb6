"""Lays out a chain's inputs, allocates its outputs and calls the backend."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastreg.ops import dispatch
from fastreg.ops.chain.reference import NormState
from fastreg.ops.layout import memory_format
from fastreg_kernels.chain import Backward, Chain, Exchange, Forward

Gradients = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]


class Saved(NamedTuple):
    """What backward reads."""

    x: Tensor | None
    residual: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    seed: Tensor | None
    stats: Tensor | None
    winners: Tensor | None


def needed(chain: Chain, saved: Saved) -> Saved:
    """Without the activations that backward can do without."""
    if chain.winners_suffice():
        return Saved(None, None, None, None, None, None, saved.winners)
    return saved._replace(residual=None) if chain.residual and not chain.post else saved


def _dense(tensor: Tensor | None, layout: torch.memory_format) -> Tensor | None:
    return None if tensor is None else tensor.contiguous(memory_format=layout)


def allocate_forward(
    chain: Chain, x: Tensor, layout: torch.memory_format, differentiable: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The output, the statistics and the winners."""
    stats = x.new_empty((2, x.shape[1]), dtype=torch.float64) if chain.norm else None
    if not chain.window:
        return torch.empty_like(x, memory_format=layout), stats, None
    shape = (*x.shape[:2], chain.pooled(x.shape[2]), chain.pooled(x.shape[3]))
    y = torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=layout)
    return y, stats, torch.empty_like(y, dtype=torch.uint8) if differentiable else None


def launch_forward(
    chain: Chain,
    backend: str,
    x: Tensor,
    residual: Tensor | None,
    state: NormState,
    seed: Tensor | None,
    differentiable: bool,
    exchange: Exchange | None = None,
    layout: torch.memory_format | None = None,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    layout = layout or memory_format(x)
    outputs = allocate_forward(chain, x, layout, differentiable)
    tensors = Forward(x.contiguous(memory_format=layout), _dense(residual, layout), *state, seed, *outputs)
    dispatch.kernels(backend, "chain").forward(chain, tensors, exchange)
    return outputs


def allocate_backward(
    grad_y: Tensor, saved: Saved, shape: Sequence[int], layout: torch.memory_format, wanted: Sequence[bool]
) -> Gradients:
    """The gradients of x and of each one `wanted` among the residual, the weight and the bias."""
    grad_x = torch.empty(shape, dtype=grad_y.dtype, device=grad_y.device, memory_format=layout)
    return (
        grad_x,
        torch.empty_like(grad_x) if wanted[0] else None,
        torch.empty_like(saved.weight) if wanted[1] and saved.weight is not None else None,
        torch.empty_like(saved.bias) if wanted[2] and saved.bias is not None else None,
    )


def launch_backward(
    chain: Chain,
    backend: str,
    grad_y: Tensor,
    saved: Saved,
    shape: Sequence[int],
    layout: torch.memory_format,
    wanted: Sequence[bool],
    exchange: Exchange | None = None,
) -> Gradients:
    grads = allocate_backward(grad_y, saved, shape, layout, wanted)
    # Saved-tensor hooks may hand back any strides.
    x, residual, weight, bias, seed, stats, winners = saved
    tensors = Backward(
        grad_y.contiguous(memory_format=layout),
        _dense(x, layout),
        _dense(residual, layout),
        _dense(weight, torch.contiguous_format),
        _dense(bias, torch.contiguous_format),
        seed,
        _dense(stats, torch.contiguous_format),
        _dense(winners, layout),
        *grads,
    )
    dispatch.kernels(backend, "chain").backward(chain, tensors, exchange)
    return grads
