"""Lays out a chain's inputs, allocates its outputs and calls the backend."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastreg.ops import dispatch
from fastreg_kernels.chain import Backward, Chain, Exchange, Forward

Gradients = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]


class Saved(NamedTuple):
    """What backward reads."""

    x: Tensor | None
    residual: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    seed: Tensor | None
    stats: Tensor | None
    winners: Tensor | None


def needed(chain: Chain) -> tuple[bool, bool]:
    """Whether backward reads x and the seed, and whether it reads the residual."""
    return not chain.winners_suffice(), bool(chain.post)


def _empty(
    like: Tensor, shape: Sequence[int], layout: torch.memory_format | None = None, dtype: torch.dtype | None = None
) -> Tensor:
    """On the meta device `empty_like` and `new_empty` run in Python, ten times as slowly, and import SymPy."""
    return torch.empty(shape, dtype=dtype or like.dtype, device=like.device, memory_format=layout)


def allocate_forward(
    chain: Chain, x: Tensor, layout: torch.memory_format, differentiable: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The output, the statistics and the winners."""
    stats = _empty(x, (2, x.shape[1]), dtype=torch.float64) if chain.norm else None
    if not chain.window:
        return _empty(x, x.shape, layout), stats, None
    shape = (*x.shape[:2], chain.pooled(x.shape[2]), chain.pooled(x.shape[3]))
    return _empty(x, shape, layout), stats, _empty(x, shape, layout, torch.uint8) if differentiable else None


def allocate_backward(
    grad_y: Tensor, saved: Saved, shape: Sequence[int], layout: torch.memory_format, wanted: Sequence[bool]
) -> Gradients:
    """The gradients of x and of each one `wanted` among the residual, the weight and the bias."""
    weight, bias = saved.weight, saved.bias
    return (
        _empty(grad_y, shape, layout),
        _empty(grad_y, shape, layout) if wanted[0] else None,
        _empty(weight, weight.shape) if wanted[1] and weight is not None else None,
        _empty(bias, bias.shape) if wanted[2] and bias is not None else None,
    )


def _example(tensor: Tensor, layout: torch.memory_format) -> Tensor:
    """A tensor without values, laid out as the kernel gets this one."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta", memory_format=layout)


def _absent() -> None:
    return None


def _allocators(backend: str, device: torch.device, examples: Sequence[Tensor | None]) -> list[Callable[[], Any]]:
    allocator = dispatch.kernels(backend, "memory").allocator
    return [_absent if like is None else allocator(like, device) for like in examples]


def _arranger(tensors: Sequence[Tensor | None], layouts: Sequence[torch.memory_format]) -> Callable[..., Any] | None:
    """What makes tensors like these dense, each in its layout. None if they are."""
    pairs = zip(tensors, layouts, strict=True)
    if all(t is None or t.is_contiguous(memory_format=layout) for t, layout in pairs):
        return None
    return lambda *others: [
        None if t is None else t.contiguous(memory_format=layout) for t, layout in zip(others, layouts, strict=True)
    ]


class ForwardLauncher:
    """Runs a chain on tensors like the given ones."""

    def __init__(
        self,
        chain: Chain,
        backend: str,
        layout: torch.memory_format,
        differentiable: bool,
        x: Tensor,
        residual: Tensor | None,
        *state: Tensor | None,
    ) -> None:
        self.chain, self.backend, self.layout, self.shape = chain, backend, layout, x.shape
        self.differentiable, self.needed = differentiable, needed(chain)
        like = _example(x, layout)
        outputs = allocate_forward(chain, like, layout, differentiable)
        seed = _empty(like, (1,), dtype=torch.int64) if chain.noise else None
        examples = Forward._make((like, residual, *state, seed, *outputs))
        self._launch = dispatch.kernels(backend, "chain").prepare_forward(chain, examples)
        self._allocators = _allocators(backend, x.device, outputs)
        self._arrange = _arranger((x, residual), (layout, layout))

    def run(
        self, x: Tensor, residual: Tensor | None, state: tuple, seed: Tensor | None, exchange: Exchange | None = None
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The output, the statistics and the winners."""
        if self._arrange:
            x, residual = self._arrange(x, residual)
        new_y, new_stats, new_winners = self._allocators
        outputs = (new_y(), new_stats(), new_winners())
        self._launch((x, residual, *state, seed, *outputs), exchange)
        return outputs


class BackwardLauncher:
    """Runs a chain's backward pass on tensors like the given ones: the output's gradient, then a `Saved`'s."""

    def __init__(
        self,
        chain: Chain,
        backend: str,
        shape: Sequence[int],
        layout: torch.memory_format,
        wanted: Sequence[bool],
        grad_y: Tensor,
        *saved: Tensor | None,
    ) -> None:
        # Saved-tensor hooks may hand back any strides.
        layouts = (layout, layout, layout, *[torch.contiguous_format] * 4, layout)
        like = _example(grad_y, layout)
        grads = allocate_backward(like, Saved(*saved), shape, layout, wanted)
        examples = Backward._make((like, *saved, *grads))
        self._launch = dispatch.kernels(backend, "chain").prepare_backward(chain, examples)
        self._allocators = _allocators(backend, grad_y.device, grads)
        self._arrange = _arranger((grad_y, *saved), layouts)

    def run(self, inputs: Sequence[Tensor | None], exchange: Exchange | None = None) -> Gradients:
        new_x, new_residual, new_weight, new_bias = self._allocators
        grads = (new_x(), new_residual(), new_weight(), new_bias())
        self._launch((*(self._arrange(*inputs) if self._arrange else inputs), *grads), exchange)
        return grads
