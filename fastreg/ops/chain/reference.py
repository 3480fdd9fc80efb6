"""The chain in plain torch."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastreg.ops import dropout
from fastreg_kernels.chain import POOL_STRIDE, Chain


class NormState(NamedTuple):
    """A BatchNorm's tensors. With batch statistics, the last three are updated if they are given."""

    weight: Tensor | None = None
    bias: Tensor | None = None
    running_mean: Tensor | None = None
    running_var: Tensor | None = None
    batches: Tensor | None = None


NO_NORM = NormState()


def activate(x: Tensor, kind: str, slope: float) -> Tensor:
    if kind == "leaky_relu":
        return F.leaky_relu(x, slope)
    if kind == "gelu_tanh":
        return F.gelu(x, approximate="tanh")
    return getattr(F, kind)(x) if kind else x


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
    perturb: Callable[[Tensor, str, float], Tensor] = dropout.reference,
    normalise: Callable[[Chain, Tensor, NormState], Tensor] = normalise,
) -> Tensor:
    y = activate(x, chain.pre, chain.pre_slope)
    if chain.norm:
        y = normalise(chain, y, state)
    if residual is not None:
        y = y + residual
    y = activate(y, chain.post, chain.post_slope)
    if chain.noise:
        y = perturb(y, chain.noise, chain.amount)
    if chain.window:
        y = F.max_pool2d(y, chain.window, POOL_STRIDE, chain.padding, ceil_mode=chain.ceil_mode)
    return y


def rehearse(chain: Chain, x: Tensor, residual: Tensor | None, state: NormState) -> None:
    """Raise what torch raises for this call, if anything, and change nothing."""
    copies = NormState(state.weight, state.bias, *(None if t is None else t.clone() for t in state[2:]))
    run(chain._replace(noise=""), x, residual, copies)


def update_running(chain: Chain, state: NormState, stats: Tensor, count: int | Tensor) -> None:
    """Move the running statistics towards `stats`, the mean and biased variance of `count` values."""
    with torch.no_grad():
        if state.batches is not None:
            state.batches.add_(1)
        if state.running_mean is None or state.running_var is None:
            return
        momentum: float | Tensor | None = chain.momentum
        if momentum is None:
            momentum = 0.0 if state.batches is None else 1 / state.batches.double()
        for running, value in ((state.running_mean, stats[0]), (state.running_var, stats[1] * count / (count - 1))):
            running.copy_((1 - momentum) * running.double() + momentum * value)
