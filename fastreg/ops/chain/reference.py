"""The chain in plain torch."""

from collections.abc import Callable
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from fastreg.ops.activations import activate
from fastreg.ops.dropout import torch_noise
from fastreg_kernels.chain import POOL_STRIDE, Chain


class Settings(NamedTuple):
    chain: Chain
    group: int = 0  # from `sync.key`, if batch statistics are shared with other processes


class NormState(NamedTuple):
    """A BatchNorm's tensors. With batch statistics, the last three are updated if they are given."""

    weight: Tensor | None = None
    bias: Tensor | None = None
    running_mean: Tensor | None = None
    running_var: Tensor | None = None
    batches: Tensor | None = None


NO_NORM = NormState()


def normalise(chain: Chain, x: Tensor, state: NormState) -> Tensor:
    weight, bias, mean, var, batches = state
    training, momentum = chain.norm == "batch", chain.momentum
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
    normalise: Callable[[Chain, Tensor, NormState], Tensor] = normalise,
    factors: Tensor | None = None,
) -> Tensor:
    y = activate(x, chain.pre, chain.pre_slope)
    if chain.norm:
        y = normalise(chain, y, state)
    if factors is not None:
        y = (y * factors.view(-1, *[1] * (y.dim() - 1))).to(y.dtype)
    if residual is not None:
        y = y + residual
    y = activate(y, chain.post, chain.post_slope)
    if chain.noise:
        y = perturb(y, chain.noise, chain.amount)
    if chain.window:
        y = F.max_pool2d(y, chain.window, POOL_STRIDE, chain.padding, ceil_mode=chain.ceil_mode)
    return y
