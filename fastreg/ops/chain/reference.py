"""The chain in plain torch."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastreg.ops import route
from fastreg.ops.activations import activate
from fastreg.ops.chain import masked
from fastreg.ops.dropout import torch_noise
from fastreg.ops.layout import memory_format
from fastreg.ops.parameters import first_dtype
from fastreg_kernels.chain import POOL_STRIDE, Chain


class ChainSettings(NamedTuple):
    chain: Chain
    group: int = 0  # from `sync.key`, if batch statistics are shared with other processes


class NormState(NamedTuple):
    """A norm's tensors. With the input's statistics, the last three are updated if they are given."""

    weight: Tensor | None = None
    bias: Tensor | None = None
    running_mean: Tensor | None = None
    running_var: Tensor | None = None
    batches: Tensor | None = None


NO_NORM = NormState()


def frozen(x: Tensor, weight: Tensor | None, bias: Tensor | None, stats: Tensor) -> NormState:
    """A state whose running statistics are those that a kernel has recorded."""
    return NormState(weight, bias, *stats.to(first_dtype((weight, bias), torch.promote_types(x.dtype, torch.float))))


def laid_out_like(x: Tensor, y: Tensor) -> Tensor:
    """As a kernel would write y, since the noise after it follows the layout. An exported model keeps torch's."""
    if route.captured():
        return y
    if memory_format(x) == torch.contiguous_format:
        return y.contiguous()
    return y.movedim(1, -1).contiguous().movedim(-1, 1)  # vmap refuses a memory format


def normalise(chain: Chain, x: Tensor, state: NormState, mask: Tensor | None = None) -> Tensor:
    weight, bias, mean, var, batches = state
    training, momentum = chain.norm == "batch", chain.momentum
    if chain.norm == "group" and chain.groups:
        if x.is_contiguous() or route.captured():
            return F.group_norm(x, chain.groups, weight, bias, chain.eps)
        # Torch's code for channels last loses the variance at a large mean.
        return laid_out_like(x, F.group_norm(x.contiguous(), chain.groups, weight, bias, chain.eps))
    if chain.norm == "group":
        y = F.instance_norm(x, mean, var, weight, bias, True, momentum or 0.0, chain.eps)
        # The flat view makes y's gradient contiguous. Torch misreads a channels-last one in a batch of one sample.
        return laid_out_like(x, y if route.captured() else y.flatten().view_as(y))
    if mask is not None:
        y = masked.batch_norm(x, mask, mean, var, batches, weight, bias, training, momentum, chain.eps)
        return laid_out_like(x, y)
    if momentum is None:
        momentum = 1 / (float(batches) + 1) if training and batches is not None else 0.0
    y = F.batch_norm(x, mean, var, weight, bias, training, momentum, chain.eps)
    if training and batches is not None:
        batches.add_(1)  # last, so that a refused input is not counted
    return y


def run(
    chain: Chain,
    x: Tensor,
    residual: Tensor | None = None,
    state: NormState = NO_NORM,
    perturb: Callable[[Tensor, str, float], Tensor] = torch_noise,
    normalise: Callable[[Chain, Tensor, NormState, Tensor | None], Tensor] = normalise,
    factors: Tensor | None = None,
    mask: Tensor | None = None,
    slopes: Tensor | None = None,
) -> Tensor:
    y = activate(x, chain.pre, chain.pre_slope)
    if chain.norm:
        y = normalise(chain, y, state, mask)
    if factors is not None:
        y = (y * factors.view(-1, *[1] * (y.dim() - 1))).to(y.dtype)
    if residual is not None:
        y = y + residual
    y = activate(y, chain.post, chain.post_slope) if slopes is None else F.prelu(y, slopes)
    if chain.noise:
        y = perturb(y, chain.noise, chain.amount)
    if chain.window:
        y = F.max_pool2d(y, chain.window, POOL_STRIDE, chain.padding, ceil_mode=chain.ceil_mode)
    return y
