"""Decides which operations share a kernel: steps do if they fill a chain's slots in order."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastreg.ops.activations import ACTIVATIONS
from fastreg.ops.chain import NO_NORM, Chain, NormState
from fastreg.ops.dropout import Noise

SHARED_INPUT = "it overwrites a tensor that other code may read"


class Activation(NamedTuple):
    kind: str
    slope: float = 0.0
    learned: bool = False  # PReLU: a "leaky_relu" whose slopes are a tensor


class Norm(NamedTuple):
    statistics: str  # "batch", "running" or "group"
    momentum: float | None
    eps: float
    groups: int = 0
    masked: bool = False


class DropPath(NamedTuple):
    p: float | None = None  # None if the model has drawn the factors itself


class Add(NamedTuple):
    kind: str = "add"


class Pool(NamedTuple):
    window: int
    padding: int
    ceil_mode: bool


class Convolution(NamedTuple):
    """A depthwise one. It is in no chain, but may join the chains on either side of it."""

    size: int
    stride: int
    padding: int


Step = Activation | Norm | DropPath | Add | Noise | Pool | Convolution


def _place(step: Step, normed: bool) -> tuple[int, dict[str, Any]]:
    """The step's slot, and the fields of a Chain that describe it there."""
    if isinstance(step, Activation):
        if normed:
            return 4, {"post": step.kind, "post_slope": step.slope, "prelu": step.learned}
        return -1 if step.learned else 0, {"pre": step.kind, "pre_slope": step.slope}
    if isinstance(step, Norm):
        return 1, dict(zip(("norm", "momentum", "eps", "groups", "masked"), step, strict=True))
    if isinstance(step, DropPath):
        return 2 if normed else -1, {"drop_path": True}
    if isinstance(step, Add):  # without a norm, backward would keep more than torch does
        return 3 if normed else -1, {"residual": True}
    if isinstance(step, Noise):
        return 5, {"noise": step.kind, "amount": step.amount}
    if isinstance(step, Pool):
        return 6, {"window": step.window, "padding": step.padding, "ceil_mode": step.ceil_mode}
    if isinstance(step, Convolution):
        return -1, {}
    raise TypeError(f"a chain has no step like {step!r}")


def chain_of(steps: Sequence[Step]) -> Chain | None:
    """None if there are no steps, or if a chain does not run in that order."""
    fields: dict[str, Any] = {}
    last = -1
    for step in steps:
        slot, described = _place(step, "norm" in fields)
        if slot <= last:
            return None
        last = slot
        fields.update(described)
    return Chain(**fields) if fields else None


def steps_of(chain: Chain) -> tuple[Step, ...]:
    steps: tuple[Any, ...] = (
        chain.pre and Activation(chain.pre, chain.pre_slope),
        chain.norm and Norm(chain.norm, chain.momentum, chain.eps, chain.groups, chain.masked),
        chain.drop_path and DropPath(),
        chain.residual and Add(),
        chain.post and Activation(chain.post, chain.post_slope, chain.prelu),
        chain.noise and Noise(chain.noise, chain.amount),
        chain.window and Pool(chain.window, chain.padding, chain.ceil_mode),
    )
    return tuple(filter(None, steps))


class Run(NamedTuple):
    """Consecutive steps on one tensor."""

    steps: tuple[Step, ...]  # none if the tensor passes through, as in dropout in eval
    inplace: bool = False  # whether the first overwrites its input
    state: NormState = NO_NORM
    residual: Any = None
    factors: Any = None  # drop path's, if they are drawn already
    mask: Any = None  # the norm's
    slopes: Any = None  # PReLU's weight

    def tensors(self) -> tuple[Any, ...]:
        """All but the input."""
        return *self.state, self.residual, self.factors, self.mask, self.slopes


PASS = Run(())


def may_lead(run: Run, private: bool) -> bool:
    """Whether a chain may start here. A chain never writes its input, so an in-place first step needs an input that
    is `private`: one that no other code can read."""
    return len(run.steps) > 0 and (private or not run.inplace)


def join(head: Run, tail: Run) -> Run | None:
    """`head`, which may lead, and then `tail` as one chain, or None if a chain does not run in that order."""
    if chain_of(head.steps + tail.steps) is None:
        return None
    norm = tail if any(isinstance(step, Norm) for step in tail.steps) else head
    residual = head.residual if tail.residual is None else tail.residual
    factors = head.factors if tail.factors is None else tail.factors
    slopes = head.slopes if tail.slopes is None else tail.slopes
    return Run(head.steps + tail.steps, head.inplace, norm.state, residual, factors, norm.mask, slopes)


def keeps_input(chain: Chain) -> bool:
    """Whether backward reads the chain's input where torch's would not: ReLU keeps its output, and dropout a mask."""
    return (ACTIVATIONS[chain.pre].keeps_output if chain.pre else not chain.norm) and not chain.winners_suffice()


def insulate(tensor: Tensor) -> Tensor:
    """A tensor for a chain to keep, in place of one that other code holds and may overwrite before backward."""
    if not torch.is_grad_enabled():
        return tensor
    # Autograd refuses in-place ops on a leaf that requires gradients. A compiled graph may also be given other tensors.
    return tensor if not torch.compiler.is_compiling() and tensor.requires_grad and tensor.is_leaf else tensor.clone()
