"""BatchNorm over a process group: the collectives, and the norm in plain torch for where no kernel runs.

A process on a kernel and one without make the same collectives, so an empty batch or a fallback on one rank is no
concern of the others: one all-gather in forward, and one all-reduce in backward if the input needs a gradient.
"""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from fastreg.ops.chain.reference import NormState, update_running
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


class GroupExchange:
    """The `Exchange` of one forward pass and its backward passes."""

    def __init__(self, group: Any, values: int) -> None:
        """`values` is how many each channel has in this process."""
        self.group, self.values = group, values

    def moments(self, local: Tensor) -> Tensor:
        gathered = local.new_empty((dist.get_world_size(self.group), *local.shape))
        dist.all_gather(list(gathered.unbind()), local.contiguous(), group=self.group)
        counts, means, squares = gathered.unbind(1)
        count = counts.sum(0)
        if self.values < 2 and count[0] == 1:  # every rank finds this, and others need not wait for their device
            raise ValueError("Expected more than 1 value per channel when training, got 1 in all processes together")
        # Chan et al. 1979: squared deviations about the joint mean, without cancellation.
        self.count = count.clamp(min=1)
        mean = (counts * means).sum(0) / self.count
        return torch.stack((count, mean, (squares + counts * (means - mean).square()).sum(0)))

    def means(self, local: Tensor) -> Tensor:
        return _Sum.apply(local, self.group) / self.count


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


def normalise(exchange: Exchange, chain: Chain, x: Tensor, state: NormState) -> Tensor:
    """`reference.normalise`, by the statistics of all processes."""
    with torch.no_grad():
        # Raises what torch raises for these sizes and dtypes.
        copies = [None if vector is None else vector.clone() for vector in state[2:4]]
        F.batch_norm(x.new_zeros((2, x.shape[1])), *copies, state.weight, state.bias, True, 0.0, chain.eps)  # type: ignore[call-arg, arg-type]
        values, wide = x.numel() // x.shape[1], x.double()
        mean = _channel_sums(wide)[0] / max(values, 1)
        squares = _channel_sums((wide - _along(mean, x)).square())[0]
        count, mean, squares = exchange.moments(torch.stack((torch.full_like(mean, values), mean, squares)))
        stats = torch.stack((mean, squares / count.clamp(min=1)))
    empty = not values and not count[0]
    update_running(chain, NormState(batches=state.batches) if empty else state, stats, count)
    return Normalise.apply(x, state.weight, state.bias, stats, chain.eps, exchange)
