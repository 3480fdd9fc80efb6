"""The chain's backward pass in torch ops."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastreg.ops.call import Call
from fastreg.ops.chain import reference, sync
from fastreg.ops.dropout import Noise, perturb_op
from fastreg.ops.replay import replayed_gradients
from fastreg_kernels.chain import POOL_STRIDE, WINNER_BLOCKED, WINNER_DROPPED, WINNER_TAP, Chain
from fastreg_kernels.noise import MASKED, terms


class Saved(NamedTuple):
    """What backward reads."""

    grad_y: Tensor
    x: Tensor | None = None
    residual: Tensor | None = None
    slopes: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None
    factors: Tensor | None = None
    mask: Tensor | None = None
    seed: Tensor | None = None
    stats: Tensor | None = None
    winners: Tensor | None = None


def _unpool(chain: Chain, grad_y: Tensor, winners: Tensor, shape: Sequence[int]) -> Tensor:
    """Send each pooled gradient to its winner."""
    blocked = winners == WINNER_BLOCKED
    if chain.winners_suffice():
        if chain.noise in MASKED:
            grad_y = grad_y * ((winners & WINNER_DROPPED) == 0) * terms(chain.noise, chain.amount).scale
        grad_y = grad_y.masked_fill(blocked, 0)
    taps = (winners & WINNER_TAP).long()
    top, left = (torch.arange(size, device=taps.device) * POOL_STRIDE - chain.padding for size in taps.shape[2:])
    positions = (top[:, None] + taps // chain.window) * shape[3] + left + taps % chain.window
    maps = (shape[0], shape[1], -1)
    zeros = grad_y.new_zeros((shape[0], shape[1], shape[2] * shape[3]))
    return zeros.scatter_add(2, positions.masked_fill(blocked, 0).reshape(maps), grad_y.reshape(maps)).reshape(shape)


def torch_backward(call: Call, saved: Saved) -> tuple[Tensor | None, ...]:
    """Backward in torch ops, with the forward pass's mask and winners: for second derivatives and batched gradients."""
    chain, grad, exchange = call.settings.chain, saved.grad_y, sync.exchange(call, saved.mask)
    if saved.winners is not None:
        grad = _unpool(chain, grad, saved.winners, call.shape or ())
    if chain.winners_suffice():
        return grad, None, None, None, None
    if saved.seed is not None:
        grad = perturb_op.backward(call.but(Noise(chain.noise, chain.amount)), grad, saved.seed)[0]

    def joined(chain: Chain, x: Tensor, state: reference.NormState, mask: Tensor | None) -> Tensor:
        assert saved.stats is not None and exchange is not None
        return sync.normalise_by(saved.stats, exchange, chain, x, state)

    def forward(
        x: Tensor, residual: Tensor | None, slopes: Tensor | None, weight: Tensor | None, bias: Tensor | None
    ) -> Tensor:
        state = reference.NormState(weight, bias)
        if chain.norm == "running" and saved.stats is not None:
            state = reference.frozen(x, weight, bias, saved.stats)
        if chain.norm == "group" and not chain.pre and saved.stats is not None and x.itemsize >= 4:
            # Torch's gradient cancels at a large mean, and the norm of x less a constant is the same.
            x = x - saved.stats[:, 0].to(x.dtype).view(*x.shape[:2], *[1] * (x.dim() - 2))
        steps, normalise = chain._replace(noise="", window=0), reference.normalise if exchange is None else joined
        others: dict[str, Any] = {"factors": saved.factors, "mask": saved.mask, "slopes": slopes}
        return reference.run(steps, x, residual, state, normalise=normalise, **others)

    grads = replayed_gradients(forward, (saved.x, saved.residual, saved.slopes, saved.weight, saved.bias), grad)
    if "residual" in call.wanted and saved.residual is None:
        grads[1] = grad
    return tuple(grads)
