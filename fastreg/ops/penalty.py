"""L1 and L2 penalties over many tensors, with one launch for each dtype and device among them."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastreg.ops import dispatch
from fastreg.ops.layout import dense_strides
from fastreg_kernels.penalty import padded


def check_coefficients(**coefficients: float) -> None:
    for name, value in coefficients.items():
        if isinstance(value, Tensor):
            raise TypeError(f"{name} has to be a number; to scale a penalty by a tensor, multiply the result")
        if not 0 <= value < math.inf:
            raise ValueError(f"{name} has to be finite and non-negative, but got {value}")


def _wide(dtype: torch.dtype) -> torch.dtype:
    """Sums of halves would overflow."""
    return torch.promote_types(dtype, torch.float32)


def _added(terms: Sequence[Tensor]) -> Tensor:
    return sum((term.to(terms[0].device) for term in terms[1:]), terms[0])


def reference(tensors: Sequence[Tensor], l1: float, l2: float) -> Tensor:
    terms = []
    for tensor in tensors:
        w = tensor.abs() if tensor.is_complex() else tensor
        w = w.to(_wide(w.dtype))
        terms.append(l1 * w.abs().sum() + l2 * w.square().sum() if l2 else l1 * w.abs().sum())
    return _added(terms)


def _dense(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_contiguous() or tensor.stride() == dense_strides(tensor) else tensor.clone()


def _groups(tensors: Iterable[Tensor]) -> list[tuple[str, list[Tensor]]]:
    """The tensors by dtype and device, each group with its backend. No kernel is needed for empty ones."""
    groups: dict[tuple[torch.dtype, torch.device, bool], list[Tensor]] = {}
    for tensor in tensors:
        groups.setdefault((tensor.dtype, tensor.device, tensor.numel() == 0), []).append(tensor)
    for dtype, _, _ in groups:
        if not (dtype.is_floating_point or dtype.is_complex):
            raise TypeError(f"a penalty needs floating-point tensors, but got {dtype}")
    return [("torch" if empty else dispatch.select(*group), group) for (_, _, empty), group in groups.items()]


def _total(tensors: Sequence[Tensor], l1: float, l2: float, backend: str) -> Tensor:
    return dispatch.kernels(backend, "penalty").total([*map(_dense, tensors)], l1, l2).to(_wide(tensors[0].dtype))


def _allocate_gradient(tensors: Sequence[Tensor], *_: Any) -> Tensor:
    return tensors[0].new_empty(sum(padded(tensor.numel()) for tensor in tensors))


def _flat_gradient(tensors: Sequence[Tensor], upstream: Tensor, l1: float, l2: float, backend: str) -> Tensor:
    flat = _allocate_gradient(tensors)
    dispatch.kernels(backend, "penalty").gradient([*map(_dense, tensors)], l1, l2, upstream, flat)
    return flat


def _gradients(ctx: Any, upstream: Tensor, launch: Any) -> list[Tensor | None]:
    """From `launch`, as views of one flat tensor; or else from torch ops, which are differentiable and batchable."""
    l1, l2, _ = ctx.settings
    tensors = ctx.saved_tensors
    if launch is None or torch.is_grad_enabled():
        grads = [(upstream * (l1 * w.sign() + 2 * l2 * w if l2 else l1 * w.sign())).to(w.dtype) for w in tensors]
    else:
        flat, grads, position = launch(tensors, upstream, *ctx.settings), [], 0
        for tensor in tensors:
            grads.append(flat.as_strided(tensor.shape, dense_strides(tensor), position))
            position += padded(tensor.numel())
    found = iter(grads)
    return [next(found) if tracked else None for tracked in ctx.tracked]


def _save(ctx: Any, tensors: Sequence[Tensor], settings: tuple) -> None:
    ctx.settings, ctx.tracked = settings, [tensor.requires_grad for tensor in tensors]
    ctx.save_for_backward(*(tensor for tensor in tensors if tensor.requires_grad))


class Penalty(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: tuple, *tensors: Tensor) -> Tensor:
        _save(ctx, tensors, settings)
        return _total(tensors, *settings)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        launch = gradient_op if torch.compiler.is_compiling() else _flat_gradient  # compiled autograd
        return None, *_gradients(ctx, upstream, None if dispatch.opaque(upstream) else launch)


def _register(name: str, body: Any, schema: str, mutated: Sequence[str] = ()) -> Any:
    # The table of chunks outlives a call, which the memory pool of Inductor's CUDA graphs does not allow.
    tags = (torch.Tag.cudagraph_unsafe,)
    return torch.library.custom_op(f"fastreg::{name}", body, mutates_args=mutated, schema=schema, tags=tags)


penalty_op = _register("penalty", _total, "(Tensor[] tensors, float l1, float l2, str backend) -> Tensor")
gradient_op = _register(
    "penalty_backward", _flat_gradient, "(Tensor[] tensors, Tensor upstream, float l1, float l2, str backend) -> Tensor"
)
penalty_op.register_fake(lambda tensors, *_: tensors[0].new_empty((), dtype=_wide(tensors[0].dtype)))
gradient_op.register_fake(_allocate_gradient)
penalty_op.register_autograd(
    lambda ctx, upstream: (_gradients(ctx, upstream, gradient_op), None, None, None),
    setup_context=lambda ctx, inputs, output: _save(ctx, inputs[0], inputs[1:]),
)


def penalty(tensors: Sequence[Tensor], l1: float, l2: float) -> Tensor:
    """l1 * sum(|w|) + l2 * sum(w^2) over at least one tensor. The caller has checked the coefficients."""
    terms = []
    for backend, group in _groups(tensors):
        if backend == "torch":
            terms.append(reference(group, l1, l2))
        elif torch.compiler.is_compiling():
            terms.append(penalty_op(group, l1, l2, backend))
        elif torch.is_grad_enabled() and any(tensor.requires_grad for tensor in group):
            terms.append(Penalty.apply((l1, l2, backend), *group))
        else:
            terms.append(_total(group, l1, l2, backend))
    return _added(terms)


def shrink_reference(tensors: Sequence[Tensor], threshold: float) -> None:
    for tensor in tensors:
        w = tensor.to(_wide(tensor.dtype))
        tensor.copy_(w.sgn() * (w.abs() - threshold).clamp(min=0))


def _shrink(tensors: Sequence[Tensor], threshold: float, backend: str) -> None:
    # What the kernel may not write goes through `copy_`, which refuses what torch refuses.
    protected = not torch.is_inference_mode_enabled()
    targets = [tensor.clone() if protected and tensor.is_inference() else _dense(tensor) for tensor in tensors]
    for tensor, target in zip(tensors, targets, strict=True):
        if target is not tensor:
            tensor.copy_(target)  # a rehearsal, so that a refusal comes before any weight has moved
    dispatch.kernels(backend, "penalty").shrink(targets, threshold)
    for tensor, target in zip(tensors, targets, strict=True):
        if target is not tensor:
            tensor.copy_(target)


shrink_op = _register("shrink_", _shrink, "(Tensor(a!)[] tensors, float threshold, str backend) -> ()", ["tensors"])


def shrink(tensors: Sequence[Tensor], threshold: float) -> None:
    """Soft-threshold distinct tensors in place, outside autograd."""
    with torch.no_grad():
        for backend, group in _groups(tensors):
            if backend == "torch":
                shrink_reference(group, threshold)
            elif torch.compiler.is_compiling():
                shrink_op(group, threshold, backend)
            else:
                _shrink(group, threshold, backend)
                torch.autograd.graph.increment_version(group)
