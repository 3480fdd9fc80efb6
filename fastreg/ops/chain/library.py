"""The chain as torch.library ops, for torch.compile. They are pure: the running statistics move outside them."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastreg.ops import dispatch
from fastreg.ops.chain import reference
from fastreg.ops.chain.backward import torch_backward
from fastreg.ops.chain.launch import (
    BackwardLauncher,
    ForwardLauncher,
    Saved,
    allocate_backward,
    allocate_forward,
    needed,
)
from fastreg.ops.chain.reference import NormState, update_running
from fastreg.ops.layout import memory_format
from fastreg.ops.memo import remembered
from fastreg_kernels.chain import Chain

_SCHEMA_TYPES = {str: "str", bool: "bool", int: "int", float: "float"}
_CHAIN_SCHEMA = ", ".join(
    f"{_SCHEMA_TYPES[type(default)]} chain_{name}" for name, default in Chain._field_defaults.items()
)
_FORWARD_SCHEMA = (
    "(Tensor x, Tensor? residual, Tensor? weight, Tensor? bias, Tensor? mean, Tensor? var, Tensor? seed, "
    f"MemoryFormat layout, str backend, {_CHAIN_SCHEMA}) -> (Tensor, Tensor, Tensor)"
)
_BACKWARD_SCHEMA = (
    f"(Tensor grad_y, {', '.join(f'Tensor? {name}' for name in Saved._fields)}, SymInt[] shape, MemoryFormat layout, "
    f"bool[] wanted, str backend, {_CHAIN_SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor)"
)


def _register(name: str, schema: str, body: Callable[..., Sequence[Tensor | None]]) -> Any:
    """Register `body(launch, *arguments)`. An op cannot return None, so an empty tensor stands for it."""

    def variant(launch: bool) -> Callable[..., tuple[Tensor, ...]]:
        return lambda first, *rest: tuple(first.new_empty(0) if t is None else t for t in body(launch, first, *rest))

    op = torch.library.custom_op(f"fastreg::{name}", variant(True), mutates_args=(), schema=schema)
    op.register_fake(variant(False))
    return op


def _forward(launch: bool, *arguments: Any) -> Sequence[Tensor | None]:
    x, residual, weight, bias, mean, var, seed, layout, backend, *fields = arguments
    if not launch:
        return allocate_forward(Chain(*fields), x, layout, True)
    state = NormState(weight, bias, mean, var)
    launcher = remembered(ForwardLauncher, (Chain(*fields), backend, layout, True), (x, residual, *state))
    return launcher.run(x, residual, state, seed)


def _backward(launch: bool, grad_y: Tensor, *arguments: Any) -> Sequence[Tensor | None]:
    saved = Saved(*arguments[: len(Saved._fields)])
    shape, layout, wanted, backend, *fields = arguments[len(saved) :]
    if not launch:
        return allocate_backward(grad_y, saved, shape, layout, wanted)
    settings, inputs = (Chain(*fields), backend, tuple(shape), layout, tuple(wanted)), (grad_y, *saved)
    return remembered(BackwardLauncher, settings, inputs).run(inputs)


chain_op = _register("chain", _FORWARD_SCHEMA, _forward)
chain_backward_op = _register("chain_backward", _BACKWARD_SCHEMA, _backward)


def _save(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor, Tensor]) -> None:
    x, residual, weight, bias, _, _, seed, ctx.layout, ctx.backend, *fields = inputs
    ctx.chain, ctx.shape, ctx.arity = Chain(*fields), x.shape, len(inputs)
    ctx.wanted = [t is not None and t.requires_grad for t in (residual, weight, bias)]
    _, stats, winners = output
    ctx.mark_non_differentiable(stats, winners)
    reads_x, reads_residual = needed(ctx.chain)
    x, seed = (x, seed) if reads_x else (None, None)
    outputs = (stats if ctx.chain.norm else None, winners if ctx.chain.window else None)
    ctx.save_for_backward(x, residual if reads_residual else None, weight, bias, seed, *outputs)


def _only(wanted: Sequence[bool], grad_x: Tensor | None, *rest: Tensor | None) -> list[Tensor | None]:
    return [grad_x, *(grad if keep else None for grad, keep in zip(rest, wanted, strict=True))]


def call_registered_backward(
    chain: Chain,
    backend: str,
    grad_y: Tensor,
    saved: Saved,
    shape: Sequence[int],
    layout: torch.memory_format,
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    fields = chain._replace(momentum=0.0)
    return _only(wanted, *chain_backward_op(grad_y, *saved, shape, layout, wanted, backend, *fields))


def _differentiate(ctx: Any, grad_y: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    call = (ctx.chain, ctx.backend, grad_y, Saved(*ctx.saved_tensors), ctx.shape, ctx.layout)
    if torch.is_grad_enabled():
        return *_only(ctx.wanted, *torch_backward(*call)), *[None] * (ctx.arity - 4)
    return *call_registered_backward(*call, ctx.wanted), *[None] * (ctx.arity - 4)


chain_op.register_autograd(_differentiate, setup_context=_save)


def _compiler_is_faster(chain: Chain, x: Tensor) -> bool:
    if chain.noise or (chain.norm == "batch" and chain.momentum is None):  # the reference would read the counter
        return False
    if torch.is_grad_enabled():  # Inductor stores an activation's or a pool's mask slowly
        return dispatch.compiler_is_faster(x, 64 << 10 if chain.pre or chain.post or chain.window else 3 << 20)
    # One pointwise pass is no slower at any size, and may join its neighbours.
    return dispatch.compiler_is_faster(x, 3 << 20 if chain.window or chain.norm == "batch" else sys.maxsize)


def call_registered(
    chain: Chain, backend: str, x: Tensor, residual: Tensor | None, state: NormState, seed: Tensor | None
) -> Tensor:
    """The "fastreg" backend takes this call whole. Other backends trace through it."""
    if _compiler_is_faster(chain, x):
        return reference.run(chain, x, residual, state)
    running = (state.running_mean, state.running_var) if chain.norm == "running" else (None, None)
    fields = chain._replace(momentum=0.0)
    y, stats, _ = chain_op(x, residual, state.weight, state.bias, *running, seed, memory_format(x), backend, *fields)
    if chain.norm == "batch":
        update_running(chain, state, stats, x.numel() // x.shape[1])
    return y
