"""BatchNorm over a process group: the collectives, and the norm in plain torch for where no kernel runs.

A process on a kernel and one without make the same collectives, so an empty batch or a fallback on one rank is no
concern of the others: one all-gather in forward, and one all-reduce in backward if the input needs a gradient.
"""

import math
import weakref
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from fastreg import torch_internals as internals
from fastreg.ops.call import Call
from fastreg.ops.chain.reference import NormState
from fastreg_kernels.chain import Chain, Exchange


class _Sum(torch.autograd.Function):
    """The sum over a group, which is its own transpose."""

    @staticmethod
    def forward(ctx: Any, local: Tensor, group: Any) -> Tensor:
        ctx.group, total = group, local.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Sum.apply(grad, ctx.group), None


_groups: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


@internals.outside_graph
def key(group: Any) -> int:
    """A number that stands for a process group, or for the default one, among an op's settings."""
    group = group or dist.group.WORLD
    _groups[id(group)] = group
    return id(group)


class GroupExchange(NamedTuple):
    key: int
    values: int  # how many each channel has in this process

    def moments(self, local: Tensor) -> Tensor:
        group = _groups[self.key]
        gathered = local.new_empty((dist.get_world_size(group), *local.shape))
        dist.all_gather(list(gathered.unbind()), local.contiguous(), group=group)
        counts, means, squares = gathered.unbind(1)
        count = counts.sum(0)
        if self.values < 2 and count[0] == 1:  # every rank finds this, and others need not wait for their device
            raise ValueError("Expected more than 1 value per channel when training, got 1 in all processes together")
        # Chan et al. 1979: squared deviations about the joint mean, without cancellation.
        mean = (counts * means).sum(0) / count.clamp(min=1)
        return torch.stack((count, mean, (squares + counts * (means - mean).square()).sum(0)))

    def means(self, local: Tensor) -> Tensor:
        totals = _Sum.apply(torch.cat((local, torch.full_like(local[:1], self.values))), _groups[self.key])
        return totals[:-1] / totals[-1].detach().clamp(min=1)


def exchange(call: Call) -> GroupExchange | None:
    shape = call.shape or ()
    return GroupExchange(call.settings.group, math.prod(shape) // shape[1]) if call.settings.group else None


def _along(vector: Tensor, x: Tensor) -> Tensor:
    return vector.reshape(-1, *[1] * (x.dim() - 2))


def _channel_sums(*tensors: Tensor) -> Tensor:
    return torch.stack([t.sum((0, *range(2, t.dim()))) for t in tensors])


class Normalise(torch.autograd.Function):
    """The norm, given the whole batch's mean and variance. All in float64, and differentiable to any order."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, stats: Tensor, eps: float, exchange: Exchange
    ) -> Tensor:
        ctx.call = (stats, eps, exchange)
        ctx.save_for_backward(x, weight)
        scale = (stats[1] + eps).rsqrt() * (1 if weight is None else weight)
        y = (x - _along(stats[0], x)) * _along(scale, x)
        return (y if bias is None else y + _along(bias, x)).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (mean, var), eps, exchange = ctx.call
        x, weight = ctx.saved_tensors
        wanted, grad_x = ctx.needs_input_grad, None
        grad, centred = grad.double(), x - _along(mean, x)
        if wanted[0] and torch.is_grad_enabled():  # a second derivative needs the statistics as functions of x
            offset, square = exchange.means(_channel_sums(centred, centred.square()))
            centred, var = centred - _along(offset, x), square - offset.square()
        inverse_std, sums = (var + eps).rsqrt(), _channel_sums(grad, grad * centred)
        if wanted[0]:
            plain, weighted = exchange.means(sums)
            scale = inverse_std * (1 if weight is None else weight)
            grad_x = (grad - _along(plain, x) - centred * _along(weighted * inverse_std.square(), x)) * _along(scale, x)
        return grad_x, sums[1] * inverse_std if wanted[1] else None, sums[0] if wanted[2] else None, None, None, None


def _update_running(chain: Chain, state: NormState, stats: Tensor, count: Tensor) -> None:
    """Move the running statistics towards `stats`, the mean and biased variance of `count` values."""
    if state.batches is not None:
        state.batches.add_(1)
    if state.running_mean is None or state.running_var is None:
        return
    momentum: float | Tensor | None = chain.momentum
    if momentum is None:
        momentum = 0.0 if state.batches is None else 1 / state.batches.double()
    for running, value in ((state.running_mean, stats[0]), (state.running_var, stats[1] * count / (count - 1))):
        running.copy_((1 - momentum) * running.double() + momentum * value)


def normalise(group: int, chain: Chain, x: Tensor, state: NormState) -> Tensor:
    """`reference.normalise`, by the statistics of all processes."""
    with torch.no_grad():
        # Raises what torch raises for these sizes and dtypes.
        copies = [None if vector is None else vector.clone() for vector in state[2:4]]
        F.batch_norm(x.new_zeros((2, x.shape[1])), *copies, state.weight, state.bias, True, 0.0, chain.eps)  # type: ignore[call-arg, arg-type]
        values, wide = x.numel() // x.shape[1], x.double()
        exchange = GroupExchange(group, values)
        mean = _channel_sums(wide)[0] / max(values, 1)
        squares = _channel_sums((wide - _along(mean, x)).square())[0]
        count, mean, squares = exchange.moments(torch.stack((torch.full_like(mean, values), mean, squares)))
        stats = torch.stack((mean, squares / count.clamp(min=1)))
        empty = not values and not count[0]
        _update_running(chain, NormState(batches=state.batches) if empty else state, stats, count)
    return Normalise.apply(x, state.weight, state.bias, stats, chain.eps, exchange)
