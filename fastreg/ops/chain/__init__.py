"""The fused chain: activation -> batch norm -> + residual -> activation -> dropout or noise -> max pool."""

import functools
from typing import Any

import torch
from torch import Tensor

from fastreg.ops import dispatch, dropout
from fastreg.ops.chain import reference, sync
from fastreg.ops.chain.function import ChainFunction
from fastreg.ops.chain.launch import ForwardLauncher
from fastreg.ops.chain.library import call_registered
from fastreg.ops.chain.reference import NO_NORM, NormState
from fastreg.ops.layout import is_standard, memory_format
from fastreg.ops.memo import remembered
from fastreg_kernels.chain import Chain, Exchange

__all__ = ["NO_NORM", "Chain", "NormState", "norm_chain", "prepare", "route", "run_chain", "run_prepared"]

_HALVES = (torch.bfloat16, torch.float16)


def _norm_chain(norm: str, momentum: float | None, eps: float) -> Chain:
    return Chain(norm=norm, momentum=momentum, eps=eps)


_remembered_norm_chain = functools.lru_cache(maxsize=256)(_norm_chain)


def norm_chain(norm: str, momentum: float | None, eps: float) -> Chain:
    return (_norm_chain if torch.compiler.is_compiling() else _remembered_norm_chain)(norm, momentum, eps)


def _norm_obstacle(chain: Chain, x: Tensor, state: NormState, joined: bool) -> str | None:
    channels, dtype = x.shape[1], None
    for vector in state[:4]:
        if vector is None:
            continue
        if vector.shape != (channels,) or not vector.is_contiguous():
            return f"a BatchNorm vector is not {channels} contiguous values"
        dtype = dtype or vector.dtype
        if vector.dtype != dtype or (dtype != x.dtype and (dtype != torch.float32 or x.dtype not in _HALVES)):
            return f"the input is {x.dtype} and a BatchNorm vector is {vector.dtype}"
    tracked = state.running_mean is not None
    if tracked != (state.running_var is not None) or (chain.norm == "running" and not tracked):
        return "a running statistic is missing"
    if tracked and (state.running_mean.requires_grad or state.running_var.requires_grad):  # type: ignore[union-attr]
        return "the running statistics require gradients"
    if state.batches is not None and (state.batches.dtype != torch.int64 or state.batches.numel() != 1):
        return "the batch counter is not one int64"
    if chain.norm == "batch" and x.numel() == channels and not joined:
        return "there is one value per channel"
    if chain.eps <= 0:
        return "eps is not positive"
    return None


def _obstacle(chain: Chain, x: Tensor, residual: Tensor | None, state: NormState, joined: bool) -> str | None:
    """Why one kernel cannot run this chain. Launchers take raw pointers, so this is all that guards them."""
    empty = x.numel() == 0
    # Under compile a size may depend on the data.
    if torch.fx.experimental.symbolic_shapes.guard_or_true(empty) if torch.compiler.is_compiling() else empty:
        return "the input is empty"
    if x.dim() < 2:
        return "the input has no channel dimension"
    if residual is not None and (residual.shape != x.shape or residual.dtype != x.dtype):
        return "the residual's shape or dtype differs from the input's"
    if chain.window and (x.dim() != 4 or min(chain.pooled(x.shape[2]), chain.pooled(x.shape[3])) < 1):
        return "the input is not a batch of maps that the pool fits"
    if chain.norm:
        return _norm_obstacle(chain, x, state, joined)
    # Without a norm torch keeps an unusual order of strides, and the mask follows that order.
    return None if is_standard(x) else "the input is neither contiguous nor channels last"


def route(
    chain: Chain, x: Tensor, residual: Tensor | None = None, state: NormState = NO_NORM, joined: bool = False
) -> tuple[str, str | None]:
    """The backend that runs this chain as one kernel, or "torch" and the reason why none does.

    `joined` says that the statistics are shared with other processes.
    """
    backend, reason = dispatch.route(x, residual, *state)
    if not reason and not joined and dispatch.launch_bound(x):
        reason = "the input is under 1 MiB, where a GPU waits for launches"
    if not reason and not chain.norm and not chain.window and dropout.is_tiny(x):
        reason = "the input is so small that the layers are faster apart"
    reason = reason or _obstacle(chain, x, residual, state, joined)
    return ("torch", reason) if reason else (backend, None)


Prepared = tuple[str, str | None, ForwardLauncher | None]  # a route, and for an eager call of a kernel its launcher


def _prepare_eager(chain: Chain, joined: bool, x: Tensor, residual: Tensor | None, *state: Any) -> Prepared:
    backend, reason = route(chain, x, residual, NormState(*state), joined)
    if reason:
        return backend, reason, None
    tracked = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (x, residual, *state[:2]))
    return backend, None, ForwardLauncher(chain, backend, memory_format(x), tracked, x, residual, *state)


def prepare(chain: Chain, x: Tensor, residual: Tensor | None, state: NormState, joined: bool = False) -> Prepared:
    if torch.compiler.is_compiling():
        return *route(chain, x, residual, state, joined), None
    return remembered(_prepare_eager, (chain, joined), (x, residual, *state))


def run_chain(
    chain: Chain,
    x: Tensor,
    residual: Tensor | None = None,
    state: NormState = NO_NORM,
    exchange: Exchange | None = None,
) -> Tensor:
    """Run the chain: in one kernel where one can, otherwise step by step, raising what torch raises."""
    if exchange is not None and torch.compiler.is_compiling():  # the collectives lie between a kernel's stages
        return _outside_graph(chain, x, residual, state, exchange)
    prepared = prepare(chain, x, residual, state, exchange is not None)
    if not prepared[1]:
        return run_prepared(chain, prepared, x, residual, state, exchange)
    if dispatch.forced() and (dispatch.opaque(x) or x.numel()):
        reference.rehearse(chain, x, residual, state)
        dispatch.allow_reference(prepared[1])
    normalise = reference.normalise if exchange is None else functools.partial(sync.normalise, exchange)
    return reference.run(chain, x, residual, state, dropout.perturb, normalise)


_outside_graph = torch._disable_dynamo(run_chain)


def run_prepared(
    chain: Chain,
    prepared: Prepared,
    x: Tensor,
    residual: Tensor | None,
    state: NormState,
    exchange: Exchange | None = None,
) -> Tensor:
    """Run the chain on the kernel that `prepare` has just found for these arguments."""
    backend, _, launcher = prepared
    if torch.compiler.is_compiling():
        launcher = None
    if launcher is None and exchange is not None:
        return _outside_graph(chain, x, residual, state, exchange)
    seed = dispatch.draw_seed(x) if chain.noise else None
    if launcher is None:
        return call_registered(chain, backend, x, residual, state, seed)
    if launcher.differentiable:
        return ChainFunction.apply(x, residual, state[0], state[1], (launcher, state, seed, exchange))
    return launcher.run(x, residual, state, seed, exchange)[0]
