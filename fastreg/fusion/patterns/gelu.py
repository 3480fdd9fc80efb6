"""GELU spelled out by hand: x (1 + t) / 2, where t is erf(x / sqrt 2) or tanh(sqrt(2 / pi) (x + 0.044715 x^3)).

The arithmetic on each side of t is expanded into a polynomial, so its order and grouping do not matter.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import sympy
import torch
import torch.nn.functional as F
from torch import Tensor, fx

from fastreg.fusion import nodes
from fastreg.fusion.graph import Rewriter
from fastreg.fusion.nodes import calls, example, named, operands, tensor_of
from fastreg.fusion.patterns.original import original
from fastreg.ops import route

_X, _T = sympy.symbols("x t")
_INSIDE = {"none": _X * math.sqrt(0.5), "tanh": math.sqrt(2 / math.pi) * (_X + 0.044715 * _X**3)}
_APPROXIMATIONS = dict.fromkeys({*named("erf"), torch.special.erf}, "none") | dict.fromkeys(named("tanh"), "tanh")
_ARITHMETIC = dict.fromkeys(nodes.DIVIDES, operator.truediv)
_ARITHMETIC |= {target: getattr(operator, name) for name in ("add", "mul", "pow") for target in named(name)}
_DEPTH = 6  # the deepest nesting of arithmetic that is searched


def gelu(x: Tensor, approximate: str, spelled: Callable[..., Tensor]) -> Tensor:
    """`F.gelu`, unless x^3 could overflow. Then the original code runs, as spellings differ in their NaNs and infs."""
    limit = torch.finfo(x.dtype).max ** (1 / 3)
    is_ordinary = x.numel() and not route.is_traced(x) and all(abs(end) < limit for end in x.detach().aminmax())
    return F.gelu(x, approximate=approximate) if is_ordinary else spelled(x)


def _expression(node: Any, known: dict[fx.Node, Any], depth: int = _DEPTH) -> Any:
    """The node as a sympy expression in the `known` nodes, or NaN. It adds each node that it expands to `known`."""
    if isinstance(node, int | float):
        return sympy.Number(node)
    if depth and tensor_of(node) is not None and node not in known and (terms := operands(node, _ARITHMETIC)):
        known[node] = _ARITHMETIC[node.target](*(_expression(term, known, depth - 1) for term in terms))
    return known.get(node, sympy.nan)


def _matches(found: Any, wanted: Any, dtype: torch.dtype) -> bool:
    """Whether two polynomials are equal. Coefficients need only be close, as code often has rounded constants."""
    found, wanted = (sympy.nsimplify(each, rational=True).expand().as_coefficients_dict() for each in (found, wanted))
    tolerance = 1e-10 if dtype == torch.float64 else 1e-6
    return found.keys() == wanted.keys() and all(abs(found[term] / wanted[term] - 1) < tolerance for term in wanted)


def _sources(node: Any, depth: int = _DEPTH) -> list[fx.Node]:
    """The candidates for x: the tensors from which this node is computed by arithmetic alone."""
    terms = [term for term in operands(node, _ARITHMETIC) if depth and tensor_of(term) is not None]
    return [source for term in terms for source in (term, *_sources(term, depth - 1))]


def find(rewriter: Rewriter, t: fx.Node) -> None:
    if not calls(t, _APPROXIMATIONS) or len(t.args) != 1:
        return
    approximate = _APPROXIMATIONS[t.target]
    for x in dict.fromkeys(_sources(t.args[0])):
        known, dtype, result = {x: _X}, example(x).dtype, t
        if not example(x).is_cpu or not _matches(_expression(t.args[0], known), _INSIDE[approximate], dtype):
            continue  # on a GPU, looking at the values would wait for the device
        known[t] = _T
        while len(result.users) == 1 and _expression(result := next(iter(result.users)), known) is not sympy.nan:
            if _matches(known[result], _X * (1 + _T) / 2, dtype) and example(result).dtype == dtype:
                if not rewriter.obstacle(members := sorted(known.keys() - {x}), x):
                    x = rewriter.kept(x, members) if approximate == "none" else x  # the tanh form's cube saves x anyway
                    rewriter.replace(members, gelu, x, approximate, original(members)[0])
                return
