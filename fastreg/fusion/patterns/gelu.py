"""GELU spelled out by hand: x (1 + t) / 2, where t is erf(x / sqrt 2) or tanh(sqrt(2 / pi) (x + 0.044715 x^3)).

The arithmetic on each side of t is expanded into a polynomial, so its order and grouping do not matter.
"""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from fastreg.fusion import nodes
from fastreg.fusion.nodes import calls, example
from fastreg.fusion.patterns.surgery import DIVIDES, MULTIPLIES, Surgeon, named, operands, tensor_of

Polynomial = dict[tuple[int, int], float]  # coefficients, by the powers of x and of t

_ROOT = math.sqrt(2 / math.pi)
_GELU: Polynomial = {(1, 0): 0.5, (1, 1): 0.5}
_INSIDE: dict[str, Polynomial] = {"none": {(1, 0): math.sqrt(0.5)}, "tanh": {(1, 0): _ROOT, (3, 0): 0.044715 * _ROOT}}
_APPROXIMATIONS = dict.fromkeys({*named("erf"), torch.special.erf}, "none") | dict.fromkeys(named("tanh"), "tanh")
_SUMS, _POWERS = nodes.ADDS - nodes.INPLACE_ADDS, named("pow")
_ARITHMETIC = _SUMS | _POWERS | MULTIPLIES | DIVIDES
_DEPTH = 6  # of the longest spelling


def _product(first: Polynomial, second: Polynomial) -> Polynomial:
    found: Any = Counter()
    for (i, j), a in first.items():
        for (k, m), b in second.items():
            found[i + k, j + m] += a * b
    return found


def _expanded(node: Any, known: dict[fx.Node, Polynomial], depth: int = _DEPTH) -> Polynomial | None:
    """The node in terms of the known ones. It joins them, as do those on the way to it."""
    if isinstance(node, int | float):
        return {(0, 0): node}
    if not isinstance(node, fx.Node) or node in known:
        return known.get(node)
    terms = operands(node, _ARITHMETIC) if depth and tensor_of(node) is not None else ()
    if not terms or not (first := _expanded(terms[0], known, depth - 1)):
        return None
    if not (second := _expanded(terms[1], known, depth - 1)):
        return None
    constant = second[0, 0] if second.keys() == {(0, 0)} else 0
    if calls(node, _SUMS):
        known[node] = {powers: first.get(powers, 0) + second.get(powers, 0) for powers in first | second}
    elif calls(node, MULTIPLIES):
        known[node] = _product(first, second)
    elif calls(node, DIVIDES) and constant:
        known[node] = _product(first, {(0, 0): 1 / constant})
    elif calls(node, _POWERS) and constant in (2, 3):
        known[node] = _product(first, first if constant == 2 else _product(first, first))
    return known.get(node)


def _matches(found: Polynomial | None, wanted: Polynomial, dtype: torch.dtype) -> bool:
    """Constants may be written out, to the dtype's precision."""
    tolerance = 1e-10 if dtype == torch.float64 else 1e-6
    if found is None or found.keys() != wanted.keys():
        return False
    return all(math.isclose(found[powers], wanted[powers], rel_tol=tolerance) for powers in wanted)


def _sources(node: Any, depth: int = _DEPTH) -> Iterator[fx.Node]:
    """What x may be: the tensors from which arithmetic leads to this node."""
    for term in operands(node, _ARITHMETIC) if depth else ():
        if tensor_of(term) is not None:
            yield term
            yield from _sources(term, depth - 1)


def find(surgeon: Surgeon, t: fx.Node) -> None:
    if not calls(t, _APPROXIMATIONS) or len(t.args) != 1:
        return
    approximate = _APPROXIMATIONS[t.target]
    for x in dict.fromkeys(_sources(t.args[0])):
        known, dtype, result = {x: {(1, 0): 1.0}}, example(x).dtype, t
        if not _matches(_expanded(t.args[0], known), _INSIDE[approximate], dtype):
            continue
        known[t] = {(0, 1): 1.0}
        while len(result.users) == 1 and _expanded(result := next(iter(result.users)), known):
            members = known.keys() - {x}
            if _matches(known[result], _GELU, dtype) and example(result).dtype == dtype:
                if surgeon.may_merge(members, result, [result]):
                    exposed = surgeon.exposed(members, x) if approximate == "none" else []  # the cube keeps x too
                    surgeon.replace(members, [result], F.gelu, (x,), exposed=exposed, approximate=approximate)
                return
