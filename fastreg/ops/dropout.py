"""Elementwise dropout and noise. Backward regenerates the random numbers from the seed, so no mask is stored."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastreg.ops import dispatch
from fastreg.ops.layout import dense_strides, with_strides
from fastreg_kernels.noise import terms

_terms = functools.lru_cache(maxsize=256)(terms)


def reference(x: Tensor, kind: str, amount: float, inplace: bool = False) -> Tensor:
    """The same distribution in plain torch, from torch's own random numbers. TorchScript compiles it."""
    if kind == "dropout":
        return F.dropout(x, amount, True, inplace)
    if kind == "alpha_dropout":
        return F.alpha_dropout(x, amount, True, inplace)
    if kind == "gaussian_noise":
        noise = torch.randn_like(x) * amount
        return x.add_(noise) if inplace else x + noise
    factors = 1 + torch.randn_like(x) * math.sqrt(amount / (1 - amount))
    return x.mul_(factors) if inplace else x * factors


def _launch(x: Tensor, y: Tensor, seed: Tensor, kind: str, amount: float, linear: bool, backend: str) -> Tensor:
    """Write the perturbed x into y. `linear` leaves out alpha dropout's shifts, which gives its gradient."""
    if y.numel():
        launcher = dispatch.kernels(backend, "dropout").perturb
        kernel_kind = "dropout" if linear and kind == "alpha_dropout" else kind
        launcher(kernel_kind, _terms(kind, amount), with_strides(x, y.stride()), y, seed)
    return y


def _allocate(x: Tensor, strides: Sequence[int], *_: Any) -> Tensor:
    return x.new_empty_strided(x.shape, strides)


def _run(x: Tensor, strides: Sequence[int], *settings: Any) -> Tensor:
    return _launch(x, _allocate(x, strides), *settings)


def gradient(grad: Tensor, strides: Sequence[int], seed: Tensor, kind: str, amount: float, backend: str) -> Tensor:
    """The input's gradient, itself differentiable. `strides` are the output's: they say where each element's random
    number lies in the stream."""
    if kind == "gaussian_noise":
        return grad
    settings = (seed, kind, amount, True, backend)
    if dispatch.opaque(grad):  # batched, dual or traced gradients: multiply by an explicit mask
        return grad * perturb_op(torch.ones(grad.shape, dtype=grad.dtype, device=grad.device), strides, *settings)
    return elementwise(Perturb, perturb_op, _launch, grad, strides, False, settings)


class Perturb(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, strides: Sequence[int], inplace: bool, settings: tuple) -> Tensor:
        ctx.strides, ctx.settings = strides, settings
        if inplace:
            ctx.mark_dirty(x)
        return _launch(x, x if inplace else _allocate(x, strides), *settings)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        seed, kind, amount, _, backend = ctx.settings
        return gradient(grad, ctx.strides, seed, kind, amount, backend), None, None, None


perturb_op = torch.library.custom_op(
    "fastreg::perturb",
    _run,
    mutates_args=(),
    schema="(Tensor x, SymInt[] strides, Tensor seed, str kind, float amount, bool linear, str backend) -> Tensor",
)
perturb_op.register_fake(_allocate)


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    _, ctx.strides, seed, ctx.kind, ctx.amount, _, ctx.backend = inputs
    ctx.save_for_backward(seed)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    if ctx.kind != "gaussian_noise":
        grad = perturb_op(grad, ctx.strides, *ctx.saved_tensors, ctx.kind, ctx.amount, True, ctx.backend)
    return grad, *[None] * 6


perturb_op.register_autograd(_differentiate, setup_context=_save)


def _writable(x: Tensor, strides: Sequence[int], tracked: bool) -> bool:
    """Whether a kernel may overwrite x. Otherwise `copy_` does it, and refuses what torch refuses before writing."""
    if tracked and (x.is_leaf or x._is_view()):
        return False
    return x.stride() == strides and (not x.is_inference() or torch.is_inference_mode_enabled())


def elementwise(
    function: Any, op: Any, launch: Any, x: Tensor, strides: Sequence[int], inplace: bool, settings: tuple
) -> Tensor:
    """Run `launch(x, y, *settings)`: behind its op under compile, in its autograd Function if tracked, or else bare."""
    if torch.compiler.is_compiling():
        y = op(x, strides, *settings)
        return x.copy_(y) if inplace else y
    tracked = x.requires_grad and torch.is_grad_enabled()
    overwrite = inplace and _writable(x, strides, tracked)
    if tracked:
        y = function.apply(x, strides, overwrite, settings)
    elif overwrite:
        y = launch(x, x, *settings)
        torch.autograd.graph.increment_version(x)
    else:
        y = launch(x, x.new_empty_strided(x.shape, strides), *settings)
    return x.copy_(y) if inplace and not overwrite else y


def perturb(x: Tensor, kind: str, amount: float, inplace: bool = False) -> Tensor:
    """Apply one of `fastreg_kernels.noise`'s perturbations. The caller has checked `amount`."""
    backend = dispatch.select(x)
    if backend == "torch" or dispatch.launch_bound(x):
        return reference(x, kind, amount, inplace)
    settings = (dispatch.draw_seed(x), kind, amount, False, backend)
    return elementwise(Perturb, perturb_op, _launch, x, dense_strides(x), inplace, settings)
