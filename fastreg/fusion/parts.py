"""Divides consecutive layers, by their steps alone, into the parts that each share a kernel."""

import functools
from typing import Any, NamedTuple

from fastreg.fusion import matcher
from fastreg.fusion.matcher import Convolution, Norm, Run
from fastreg.ops.chain import Chain
from fastreg.ops.depthwise import Depthwise, between, is_side


class Part(NamedTuple):
    """Consecutive layers that share a kernel or, without a chain, are called."""

    start: int
    stop: int
    chain: Chain | None = None
    norm: int | None = None  # which layer that is
    exposed: bool = False  # whether backward keeps an input that other code holds
    reason: str | None = None  # why they are called, if it is worth telling
    active: bool = True  # False for layers that are off, and would return their input


class Fused(NamedTuple):
    """A depthwise convolution, and any norms and activations around it that share its op."""

    start: int
    stop: int
    depthwise: Depthwise
    convolution: int  # which layer that is
    head: int | None  # the norms
    tail: int | None
    apart: tuple  # the parts to run instead, where the op has no kernel


def _with_neighbours(parts: list[Any], runs: list[Any]) -> list[Any]:
    """Join to each lone convolution the parts before and after it, if they fit."""

    def side(part: Any) -> Chain:
        if not isinstance(part, Part) or part.norm is None:
            return Chain()
        chain = part.chain or matcher.chain_of(runs[part.norm].steps)
        return chain if chain is not None and is_side(chain) else Chain()

    def is_off(part: Any) -> bool:
        return isinstance(part, Part) and not part.active

    joined: list[Any] = []
    rest = list(parts)
    while rest:
        part = rest.pop(0)
        if not isinstance(part, Fused):
            joined.append(part)
            continue
        before, after = 1 + (len(joined) > 0 and is_off(joined[-1])), 1
        while after < len(rest) and is_off(rest[after - 1]):
            after += 1
        head = side(joined[-before]) if len(joined) >= before else Chain()
        tail = side(rest[after - 1]) if rest else Chain()
        apart: list[Any] = [part]
        if head.norm:
            joined, apart = joined[:-before], joined[-before:] + apart
        if tail.norm:
            apart, rest = apart + rest[:after], rest[after:]
        norms = apart[0].norm if head.norm else None, apart[-1].norm if tail.norm else None
        depthwise = between(head, *part.depthwise[:3], tail)
        whole = Fused(apart[0].start, apart[-1].stop, depthwise, part.convolution, *norms, tuple(apart))
        joined.append(whole if len(apart) > 1 else part)
    return joined


def divide(private: bool, *readings: tuple | str) -> list[Part | Fused]:
    """`private` says whether only the Sequential holds the input of the first layer."""
    runs: list[Any] = [reading if isinstance(reading, str) else Run(*reading) for reading in readings]
    parts: list[Any] = []
    start = 0
    while start < len(runs):
        joined, stop = runs[start], start + 1
        if isinstance(joined, str) or not matcher.may_lead(joined, private):
            refused = isinstance(joined, str)
            reason = joined if refused else matcher.SHARED_INPUT
            parts.append(Part(start, stop, None, None, False, reason, refused or len(joined.steps) > 0))
            start, private = stop, private and not refused
            continue
        if isinstance(step := joined.steps[0], Convolution):
            parts.append(Fused(start, stop, Depthwise(*step), start, None, None, (Part(start, stop),)))
            start, private = stop, True
            continue
        while stop < len(runs) and not isinstance(runs[stop], str):
            longer = matcher.join(joined, runs[stop])
            if longer is None:
                break
            joined, stop = longer, stop + 1
        chain = matcher.chain_of(joined.steps)
        norms = [i for i in range(start, stop) if runs[i].steps and isinstance(runs[i].steps[0], Norm)]
        if chain is None or len(joined.steps) < 2:
            parts += [Part(start, start + 1, None, start if norms else None), Part(start + 1, stop, active=False)]
        else:
            exposed = not private and matcher.keeps_input(chain)
            parts.append(Part(start, stop, chain, norms[0] if norms else None, exposed))
        start, private = stop, True
    return _with_neighbours(parts, runs)


divide_remembered = functools.lru_cache(maxsize=1024)(divide)
