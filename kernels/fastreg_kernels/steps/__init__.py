"""The pointwise steps of every kernel: each formula and its derivative, once, for both backends.

A formula is straight-line arithmetic on `Value`s, on numbers, and on the `Primitives` that it reaches as `m`. It may
call other formulas and read its module's numbers. `bound` gives it a backend's `m`: on the CPU it then runs at compile
time and emits vector instructions, and on a GPU Triton compiles its source. Nothing here imports Numba or Triton.
"""

import ast
import functools
import inspect
from collections.abc import Callable, Mapping
from types import FunctionType, ModuleType
from typing import Any, Protocol, TypeAlias, TypeVar, cast

Value: TypeAlias = Any  # a vector or a tile of float32 or float64, or of conditions
Formula = Callable[..., Any]
_Row = TypeVar("_Row")


class Primitives(Protocol):
    """What `cpu.primitives` and `gpu.primitives` provide. The first number of each is a Value, and a NaN stays."""

    def where(self, condition: Value, a: Value, b: Value) -> Value: ...
    def maximum(self, a: Value, b: Value) -> Value: ...
    def minimum(self, a: Value, b: Value) -> Value: ...
    def absolute(self, x: Value) -> Value: ...
    def fma(self, a: Value, b: Value, c: Value) -> Value: ...
    def exp_nonpositive(self, x: Value) -> Value: ...
    def expm1_nonpositive(self, x: Value) -> Value: ...
    def sigmoid(self, x: Value) -> Value: ...
    def normal_cdf(self, x: Value) -> tuple[Value, Value]:
        """Also e^(-x^2 / 2)."""


m = cast(Primitives, None)  # until a formula is bound


@functools.cache
def bound(formula: Formula, primitives: ModuleType) -> Any:
    """A copy of the formula over these primitives, whose `function` and `constant` make Python's fit for a kernel."""
    scope = {"__name__": formula.__module__, "m": primitives, "Value": primitives.Value}
    names = {node.id for node in ast.walk(ast.parse(inspect.getsource(formula))) if isinstance(node, ast.Name)}
    for name in (names & formula.__globals__.keys()) - scope.keys():
        value = formula.__globals__[name]
        scope[name] = bound(value, primitives) if callable(value) else primitives.constant(value)
    return primitives.function(FunctionType(formula.__code__, scope))


def look_up(table: Mapping[str, _Row], what: str, name: str) -> _Row:
    if name not in table:
        raise ValueError(f"unknown {what} {name!r}: expected one of {', '.join(filter(None, table))}")
    return table[name]
