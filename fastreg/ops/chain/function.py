"""The chain's autograd Function, for eager calls."""

from typing import Any

import torch
from torch import Tensor

from fastreg.ops import dispatch
from fastreg.ops.chain.backward import torch_backward
from fastreg.ops.chain.launch import BackwardLauncher, ForwardLauncher, Gradients, Saved
from fastreg.ops.chain.library import call_registered_backward
from fastreg.ops.memo import remembered
from fastreg_kernels.chain import Exchange


def _needs_torch(inputs: tuple) -> bool:
    """Whether the gradients have to be differentiable, or the tensors are not for a kernel."""
    return torch.is_grad_enabled() or bool(dispatch.opaque(*inputs))


def _launcher(forward: ForwardLauncher, wanted: tuple[bool, ...], *inputs: Any) -> BackwardLauncher | None:
    if _needs_torch(inputs):
        return None
    return BackwardLauncher(forward.chain, forward.backend, forward.shape, forward.layout, wanted[1:4], *inputs)


def _launch(forward: ForwardLauncher, wanted: tuple, inputs: tuple, exchange: Exchange | None) -> Gradients | None:
    launcher = remembered(_launcher, (forward, wanted), inputs)
    # Only x's gradient depends on other processes.
    return None if launcher is None else launcher.run(inputs, exchange if wanted[0] else None)


_launch_outside_graph = torch._disable_dynamo(_launch)


class ChainFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None, call: tuple
    ) -> Tensor:
        launcher, state, seed, exchange = call
        y, stats, winners = launcher.run(x, residual, state, seed, exchange)
        reads_x, reads_residual = launcher.needed
        # The seed and the statistics are tiny and have to stay exact, so saved-tensor hooks do not get them.
        ctx.call = (launcher, exchange, seed if reads_x else None, stats)
        ctx.save_for_backward(x if reads_x else None, residual if reads_residual else None, weight, bias, winners)
        return y

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        forward, exchange, seed, stats = ctx.call
        x, residual, weight, bias, winners = ctx.saved_tensors
        inputs, wanted = (grad_y, x, residual, weight, bias, seed, stats, winners), ctx.needs_input_grad
        compiling = torch.compiler.is_compiling()  # compiled autograd, which must not trace into a launcher
        if not compiling or (exchange is not None and wanted[0]):
            grads = (_launch_outside_graph if compiling else _launch)(forward, wanted, inputs, exchange)
            if grads is not None:
                return *grads, None
        call = (forward.chain, forward.backend, grad_y, Saved(*inputs[1:]), forward.shape, forward.layout)
        if _needs_torch(inputs):
            return *torch_backward(*call, exchange), None
        return *call_registered_backward(*call, wanted[1:4]), None
