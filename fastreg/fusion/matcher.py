"""Decides which operations share a kernel. Each operation is a chain of one step, and `join` puts two together.

The readers here take a layer's settings or a call's arguments. They return the step, or why the chain has none like it.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastreg.ops.chain import NO_NORM, Chain, NormState, norm_chain
from fastreg_kernels.chain import POOL_STRIDE
from fastreg_kernels.noise import MASKED

SHARED_INPUT = "it overwrites a tensor that other code may read"

# The chain's slots in order, each with the fields that describe it.
_SLOTS = (
    ("pre", "pre_slope"),
    ("norm", "momentum", "eps"),
    ("residual",),
    ("post", "post_slope"),
    ("noise", "amount"),
    ("window", "padding", "ceil_mode"),
)
_POOLS = ((2, 0), (3, 0), (3, 1))  # window and padding


class Step(NamedTuple):
    """One or more consecutive operations on a tensor."""

    chain: Chain | None  # None if the tensor passes through, as in dropout in eval
    inplace: bool = False  # whether the first operation overwrites its input
    state: NormState = NO_NORM
    residual: Any = None


PASS = Step(None)


def activation(kind: str, inplace: bool = False, slope: float = 0.0) -> Step:
    return Step(Chain(kind, pre_slope=float(slope)), inplace)


def gelu(approximate: str) -> Step | str:
    if approximate not in ("none", "tanh"):
        return f"there is no {approximate!r} approximation"
    return activation("gelu" if approximate == "none" else "gelu_tanh")


def hardtanh(low: float, high: float, inplace: bool) -> Step | str:
    return activation("relu6", inplace) if low == 0 and high == 6 else "it clamps to a range other than [0, 6]"


def noise(kind: str, amount: float, training: bool = True, inplace: bool = False) -> Step | str:
    limit = math.inf if kind == "gaussian_noise" else 1
    if not (0 <= amount <= limit if kind in MASKED else 0 <= amount < limit):
        return "its rate is out of range"
    return Step(Chain(noise=kind, amount=float(amount)), inplace) if training and amount else PASS


def norm(statistics: str, momentum: float | None, eps: float) -> Step:
    return Step(norm_chain(statistics, momentum, eps))


def _side(size: Any) -> int | None:
    """The one number that a square size stands for."""
    if isinstance(size, tuple | list):
        size = size[0] if len(size) in (1, 2) and size[0] == size[-1] else None
    return size if type(size) is int else None


def max_pool(window: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool, indices: bool) -> Step | str:
    if indices:
        return "it returns indices"
    shape = (_side(window), _side(padding))
    if shape not in _POOLS or _side(stride or window) != POOL_STRIDE or _side(dilation) != 1:
        return "only undilated 2x2 and 3x3 pools of stride 2 are fused"
    return Step(Chain(window=shape[0], padding=shape[1], ceil_mode=bool(ceil_mode)))  # type: ignore[arg-type]


def _filled(chain: Chain) -> list[int]:
    return [slot for slot, fields in enumerate(_SLOTS) if getattr(chain, fields[0])]


def _edited(chain: Chain, changes: dict[str, Any]) -> Chain:
    """`_replace`, whose result Dynamo in torch 2.11 cannot pass on."""
    values: list[Any] = [changes.get(field, chain[index]) for index, field in enumerate(Chain._fields)]
    return Chain(*values)


def _join_chains(head: Chain, tail: Chain) -> Chain | None:
    if tail.residual and not tail.norm and not head.norm:
        return None  # without a norm, backward would keep more than torch does
    if tail.pre and head.norm and not tail.norm:
        tail = _edited(tail, {"pre": "", "pre_slope": 0.0, "post": tail.pre, "post_slope": tail.pre_slope})
    slots = _filled(tail)
    if _filled(head)[-1] >= slots[0]:
        return None
    return _edited(head, {field: getattr(tail, field) for slot in slots for field in _SLOTS[slot]})


def may_lead(step: Step, private: bool) -> bool:
    """Whether a chain may start here. A chain never writes its input, so an in-place first step needs an input that
    is `private`: one that no other code can read."""
    return step.chain is not None and (private or not step.inplace)


def join(head: Step, tail: Step) -> Step | None:
    """`head`, which may lead, and then `tail` as one chain, or None if a chain does not run in that order."""
    if tail.chain is None:
        return head
    assert head.chain is not None
    chain = _join_chains(head.chain, tail.chain)
    if chain is None:
        return None
    state = tail.state if tail.chain.norm else head.state
    return Step(chain, head.inplace, state, tail.residual if tail.chain.residual else head.residual)


def keeps_input(chain: Chain) -> bool:
    """Whether backward reads the chain's input where torch's would not: ReLU keeps its output, and dropout a mask."""
    return (chain.pre == "relu" or not (chain.pre or chain.norm)) and not chain.winners_suffice()


def insulate(tensor: Tensor) -> Tensor:
    """A tensor for a chain to keep, in place of one that other code holds and may overwrite before backward."""
    if not torch.is_grad_enabled():
        return tensor
    # Autograd refuses in-place ops on a leaf that requires gradients. A compiled graph may also be given other tensors.
    return tensor if not torch.compiler.is_compiling() and tensor.requires_grad and tensor.is_leaf else tensor.clone()
