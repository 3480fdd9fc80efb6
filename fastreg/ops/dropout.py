"""Elementwise dropout and noise. Backward regenerates the random numbers from the seed, so no mask is stored."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastreg.ops import dispatch, elementwise
from fastreg.ops.elementwise import Launcher
from fastreg.ops.layout import dense_strides
from fastreg.ops.memo import remembered
from fastreg_kernels.noise import MASKED, terms

_TINY = 1024  # elements
_COMPILED_BYTES = 32 << 10


def reference(x: Tensor, kind: str, amount: float, inplace: bool = False) -> Tensor:
    """The same distribution in plain torch, from torch's own random numbers. TorchScript compiles it."""
    if kind == "dropout":
        return F.dropout(x, amount, True, inplace)
    if kind == "alpha_dropout":
        return F.alpha_dropout(x, amount, True, inplace)
    if kind == "gaussian_noise":
        noise = torch.randn_like(x)
        return x.add_(noise, alpha=amount) if inplace else torch.add(x, noise, alpha=amount)
    factors = torch.randn_like(x).mul_(math.sqrt(amount / (1 - amount))).add_(1)
    return x.mul_(factors) if inplace else x * factors


def _launcher(strides: Sequence[int], kind: str, amount: float, linear: bool, backend: str, x: Tensor) -> Launcher:
    """`linear` leaves out alpha dropout's shifts, which gives its gradient."""
    kernel_kind = "dropout" if linear and kind == "alpha_dropout" else kind
    prepare = functools.partial(dispatch.kernels(backend, "dropout").prepare, kernel_kind, terms(kind, amount))
    return Launcher(backend, x, strides, prepare)


def _run(x: Tensor, strides: Sequence[int], seed: Tensor, *settings: Any) -> Tensor:
    return remembered(_launcher, (tuple(strides), *settings), (x,)).run(x, False, seed)


def gradient(grad: Tensor, seed: Tensor, settings: tuple) -> Tensor:
    """`settings` are a linear `_launcher`'s, with the output's strides: they place each element in the stream."""
    return grad if settings[1] == "gaussian_noise" else elementwise.gradient(_OP, grad, (seed,), settings)


class Perturb(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, call: tuple) -> Tensor:
        launcher, overwrite, (seed,), settings = call
        ctx.call = (seed, settings)
        if overwrite:
            ctx.mark_dirty(x)
        return launcher.run(x, overwrite, seed)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return gradient(grad, *ctx.call), None


perturb_op = torch.library.custom_op(
    "fastreg::perturb",
    _run,
    mutates_args=(),
    schema="(Tensor x, SymInt[] strides, Tensor seed, str kind, float amount, bool linear, str backend) -> Tensor",
)
perturb_op.register_fake(elementwise.allocate)


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    _, ctx.strides, seed, ctx.kind, ctx.amount, _, ctx.backend = inputs
    ctx.save_for_backward(seed)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    if ctx.kind != "gaussian_noise":
        grad = perturb_op(grad, ctx.strides, *ctx.saved_tensors, ctx.kind, ctx.amount, True, ctx.backend)
    return grad, *[None] * 6


perturb_op.register_autograd(_differentiate, setup_context=_save)
_OP = elementwise.Op(_launcher, Perturb, perturb_op)


def is_tiny(x: Tensor) -> bool:
    """Whether "auto" has the kernel only draw, and torch multiply or add: its backward costs less than a Function's.

    Halves are left out, as they would round the factors.
    """
    if dispatch.requested != "auto" or torch.compiler.is_compiling() or not (x.is_cpu and x.itemsize >= 4):
        return False
    return x.requires_grad and torch.is_grad_enabled() and x.numel() <= _TINY


def _select(x: Tensor) -> str:
    backend = dispatch.select(x)
    return "torch" if dispatch.launch_bound(x) else backend


def factor_drawer(neutral: Tensor, kind: str, amount: float, backend: str) -> Callable[[], Tensor]:
    """A function that perturbs these dense ones or zeros afresh at each call."""
    launcher = _launcher(neutral.stride(), kind, amount, False, backend, neutral)
    return lambda: launcher.run(neutral, False, dispatch.draw_seed(neutral))


def _decide(kind: str, amount: float, inplace: bool, x: Tensor) -> Callable[[Tensor], Tensor]:
    """What perturbs tensors like x."""
    if (backend := _select(x)) == "torch":
        return lambda x: reference(x, kind, amount, inplace)
    strides = dense_strides(x)
    if is_tiny(x) and not inplace and kind != "alpha_dropout":
        combine, identity = (torch.add, 0) if kind == "gaussian_noise" else (torch.mul, 1)
        draw = factor_drawer(torch.full_like(x, identity), kind, amount, backend)
        return lambda x: combine(x, draw())
    launcher, settings = _launcher(strides, kind, amount, False, backend, x), (strides, kind, amount, True, backend)
    return lambda x: elementwise.run(Perturb, launcher, x, inplace, (dispatch.draw_seed(x),), settings)


def perturb(x: Tensor, kind: str, amount: float, inplace: bool = False) -> Tensor:
    """Apply one of `fastreg_kernels.noise`'s perturbations. The caller has checked `amount`."""
    if not torch.compiler.is_compiling():
        return remembered(_decide, (kind, amount, inplace), (x,))(x)
    if (backend := _select(x)) == "torch" or (kind in MASKED and dispatch.compiler_is_faster(x, _COMPILED_BYTES)):
        return reference(x, kind, amount, inplace)
    seed = dispatch.draw_seed(x)
    y = perturb_op(x, dense_strides(x), seed, kind, amount, False, backend)
    return x.copy_(y) if inplace else y
