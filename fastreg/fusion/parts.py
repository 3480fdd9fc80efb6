"""Divides consecutive layers, by their steps alone, into the parts that each share a kernel."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import BatchNorm2d, Module

from fastreg.fusion import matcher, table
from fastreg.fusion.matcher import Convolution, Norm, Run
from fastreg.ops import route
from fastreg.ops.call import Call
from fastreg.ops.chain import NO_NORM, Chain, ChainSettings, NormState
from fastreg.ops.depthwise import Depthwise, between, is_side

NEW_TENSOR = ""  # the reading of a layer that is not a step, but returns a tensor that nothing else holds


class ChainPart(NamedTuple):
    """Consecutive layers that share the chain's kernel or, without a `call`, are called one by one."""

    layers: Sequence[Module]
    reason: str = ""  # why they are not fused, if that is worth reporting
    call: Call | None = None
    chain: Chain = Chain()  # their steps, even if there is only one
    norm: Module | None = None
    state: NormState = NO_NORM
    synchronised: bool = False
    exposed: bool = False  # whether backward keeps an input that other code holds
    slopes: Tensor | None = None  # PReLU's weight


class DepthwisePart(NamedTuple):
    """A depthwise convolution, and any norms and activations around it that share its op."""

    layers: Sequence[Module]
    convolution: Any
    depthwise: Depthwise
    head: ChainPart
    tail: ChainPart
    apart: Sequence["Part"]  # what runs instead where the op has no kernel


Part = ChainPart | DepthwisePart
_NO_SIDE = ChainPart(())


def _joined(layers: Sequence[Module], run: Run, norm: Module | None, private: bool) -> Part:
    if isinstance(step := run.steps[0], Convolution):
        return DepthwisePart(layers, layers[0], Depthwise(*step), _NO_SIDE, _NO_SIDE, [ChainPart(layers)])
    chain = matcher.chain_of(run.steps)
    if chain is None:
        return ChainPart(layers, "PReLU is fused only right after a norm")
    call = Call(ChainSettings(chain), route.requested) if len(run.steps) > 1 else None
    synchronised = norm is not None and table.is_synchronised(norm)
    exposed = not private and matcher.keeps_input(chain)
    return ChainPart(layers, "", call, chain, norm, run.state, synchronised, exposed, run.slopes)


def _is_side(part: Part) -> bool:
    return (
        isinstance(part, ChainPart)
        and (part.synchronised or isinstance(part.norm, BatchNorm2d))
        and is_side(part.chain)
    )


def _with_neighbours(parts: list[Part]) -> list[Part]:
    """Join to each depthwise convolution the parts before and after it, if they fit."""
    joined: list[Any] = []
    rest: list[Any] = list(parts)
    while rest:
        part = rest.pop(0)
        if isinstance(part, DepthwisePart):
            head = joined.pop() if joined and _is_side(joined[-1]) else _NO_SIDE
            tail = rest.pop(0) if rest and _is_side(rest[0]) else _NO_SIDE
            if head.layers or tail.layers:
                layers = [*head.layers, *part.layers, *tail.layers]
                depthwise = between(head.chain, *part.depthwise[:3], tail.chain)
                part = DepthwisePart(layers, part.convolution, depthwise, head, tail, [head, part, tail])
        joined.append(part)
    return joined


def divide(layers: Sequence[Module], readings: Sequence[Run | str]) -> list[Part]:
    """Groups the layers into parts. `readings` holds each layer's steps, or the reason why it has none."""
    parts: list[Part] = []
    start, private = 0, False  # `private` says that no other code holds the next layer's input
    while start < len(layers):
        run, stop = readings[start], start + 1
        if isinstance(run, str):
            parts.append(ChainPart(layers[start:stop], run))
            private = run == NEW_TENSOR
        elif not matcher.may_lead(run, private):
            parts.append(ChainPart(layers[start:stop], matcher.SHARED_INPUT))
        else:
            norm = layers[start] if isinstance(run.steps[0], Norm) else None
            while stop < len(layers) and not isinstance(following := readings[stop], str):
                longer = matcher.join(run, following) if following.steps else run
                if longer is None:
                    break
                norm = layers[stop] if following.steps and isinstance(following.steps[0], Norm) else norm
                run, stop = longer, stop + 1
            parts.append(_joined(layers[start:stop], run, norm, private))
            private = True
        start = stop
    return _with_neighbours(parts)
