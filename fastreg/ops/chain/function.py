"""The chain's autograd Function, for eager calls."""

from typing import Any

import torch
from torch import Tensor

from fastreg.ops import dispatch
from fastreg.ops.chain.backward import torch_backward
from fastreg.ops.chain.launch import Saved, launch_backward, launch_forward, needed
from fastreg.ops.chain.library import call_registered_backward
from fastreg.ops.layout import memory_format

_launch_outside_graph = torch._disable_dynamo(launch_backward)


class ChainFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None, call: tuple
    ) -> Tensor:
        chain, backend, state, seed, exchange = call
        layout = memory_format(x)
        y, stats, winners = launch_forward(chain, backend, x, residual, state, seed, True, exchange, layout)
        saved = needed(chain, Saved(x, residual, weight, bias, seed, stats, winners))
        # The seed and the statistics are tiny and have to stay exact, so saved-tensor hooks do not get them.
        ctx.call = (chain, backend, x.shape, layout, exchange, saved.seed, stats)
        ctx.save_for_backward(*saved[:4], winners)
        return y

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        chain, backend, shape, layout, exchange, seed, stats = ctx.call
        x, residual, weight, bias, winners = ctx.saved_tensors
        saved, wanted = Saved(x, residual, weight, bias, seed, stats, winners), ctx.needs_input_grad
        if torch.is_grad_enabled() or dispatch.opaque(grad_y, x, residual, winners):
            return *torch_backward(chain, backend, grad_y, saved, shape, layout, exchange), None
        exchange = exchange if wanted[0] else None  # only x's gradient depends on other processes
        call = (chain, backend, grad_y, saved, shape, layout, wanted[1:4])
        if not torch.compiler.is_compiling():
            return *launch_backward(*call, exchange), None
        # Compiled autograd, which must not trace into a launcher.
        return *(call_registered_backward(*call) if exchange is None else _launch_outside_graph(*call, exchange)), None
