"""What the dropout and masking ops share: their output is laid out like their input, or is their input."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastreg.ops import dispatch
from fastreg.ops.memo import remembered

Launch = Callable[..., None]  # (x, y, *random tensors), for x and y of the same dense strides


class Launcher:
    """Runs a kernel on tensors like x."""

    __slots__ = ("allocate", "launch", "laid_out")

    def __init__(self, backend: str, x: Tensor, strides: Sequence[int], prepare: Callable[[Tensor], Launch]) -> None:
        """`strides` are the output's. `prepare` gets a tensor like the output, and may not keep it."""
        self.laid_out = x.stride() == tuple(strides)
        like = x if self.laid_out else torch.empty_strided(x.shape, strides, dtype=x.dtype, device="meta")
        self.allocate = dispatch.kernels(backend, "memory").allocator(like, x.device)
        self.launch: Launch = prepare(like) if x.numel() else lambda *_: None

    def run(self, x: Tensor, overwrite: bool, *random: Tensor | None) -> Tensor:
        y = x if overwrite else self.allocate()
        self.launch(x if self.laid_out else y.copy_(x), y, *random)
        return y


def allocate(x: Tensor, strides: Sequence[int], *_: Any) -> Tensor:
    """The fake kernel of an op whose first arguments are these."""
    return x.new_empty_strided(x.shape, strides)


def _writable(x: Tensor, tracked: bool) -> bool:
    """Whether a kernel may overwrite x. Otherwise `copy_` does it, and refuses what torch refuses before writing."""
    if tracked and (x.is_leaf or x._is_view()):
        return False
    return not x.is_inference() or torch.is_inference_mode_enabled()


def run(function: Any, launcher: Launcher, x: Tensor, inplace: bool, random: tuple, settings: tuple) -> Tensor:
    """An eager call: in the autograd Function if it is tracked, or else bare."""
    tracked = x.requires_grad and torch.is_grad_enabled()
    overwrite = inplace and launcher.laid_out and _writable(x, tracked)
    if tracked:
        y = function.apply(x, (launcher, overwrite, random, settings))
    else:
        y = launcher.run(x, overwrite, *random)
        if overwrite:
            torch.autograd.graph.increment_version(x)
    return x.copy_(y) if inplace and not overwrite else y


class Op(NamedTuple):
    """The three forms of an op. Its settings start with the output's strides."""

    launcher: Callable[..., Launcher]  # (*settings, x)
    function: Any
    registered: Callable[..., Tensor]  # (x, strides, *random tensors, *the other settings)


def _unless_opaque(launcher: Callable[..., Launcher], settings: tuple, grad: Tensor) -> Launcher | None:
    return None if dispatch.opaque(grad) else launcher(*settings, grad)


def gradient(op: Op, grad: Tensor, random: tuple, settings: tuple) -> Tensor:
    """The op's linear part applied to the gradient, itself differentiable."""
    if not torch.compiler.is_compiling():
        launcher = remembered(_unless_opaque, (op.launcher, settings), (grad,))
        if launcher is not None:
            return run(op.function, launcher, grad, False, random, settings)
    arguments = (settings[0], *random, *settings[1:])
    if not dispatch.opaque(grad):
        return op.registered(grad, *arguments)
    # Batched, dual or traced gradients: multiply by explicit factors.
    return grad * op.registered(torch.ones(grad.shape, dtype=grad.dtype, device=grad.device), *arguments)
