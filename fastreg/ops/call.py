"""The values that describe a call of an op, and their form as the arguments of a `torch.library` op."""

import functools
import typing
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

_SCHEMA_TYPES: dict[Any, str] = {
    str: "str",
    bool: "bool",
    int: "int",
    float: "float",
    float | None: "float?",
    torch.dtype: "ScalarType",
    tuple[float, ...]: "float[]",
    tuple[str, ...]: "str[]",
    tuple[int, ...] | None: "SymInt[]?",
}


class Spec(NamedTuple):
    """The shape, dtype and strides that a launch assumes for a tensor."""

    shape: Sequence[int]
    dtype: torch.dtype
    strides: Sequence[int] | None = None  # None means contiguous


SEED = Spec((1,), torch.int64)


class Call(NamedTuple):
    """Everything about a call except its tensors. Backward reuses the forward pass's Call, so it is not routed
    again.
    """

    settings: Any  # the op's NamedTuple
    backend: str  # the one asked for, until the call is routed
    shape: tuple[int, ...] | None = None  # of the first tensor; None until the call is routed
    # The layout in which the kernel reads the first tensor, which also orders its random numbers.
    strides: tuple[int, ...] | None = None
    wanted: tuple[str, ...] = ()  # the inputs that need a gradient

    def like(self, dtype: torch.dtype) -> Spec:
        return Spec(self.shape or (), dtype, self.strides)

    def but(self, settings: Any) -> "Call":
        return Call(settings, self.backend, self.shape, self.strides, self.wanted)


def if_given(tensor: Tensor | None, spec: Spec | None) -> Spec | None:
    return None if tensor is None else spec


def flat(tensors: Sequence[Any]) -> Sequence[Any]:
    """An op's inputs as one flat sequence. The last input may be a list, which is unpacked."""
    return (*tensors[:-1], *tensors[-1]) if tensors and isinstance(tensors[-1], list) else tensors


def grouped(tensors: Sequence[Any], count: int) -> Sequence[Any]:
    """Undoes `flat`, for `count` values of which the last is a list."""
    return (*tensors[: count - 1], list(tensors[count - 1 :]))


@functools.cache
def _fields(kind: type, settings: type | None) -> list[tuple[str, Any]]:
    return [(name, settings if hint is Any else hint) for name, hint in typing.get_type_hints(kind).items()]


def parameters(settings: type, kind: type = Call) -> Iterator[str]:
    """The `torch.library` schema of a Call with this type of settings: one parameter for each field, nested or not."""
    prefix = f"{kind.__name__.lower()}_"
    for name, hint in _fields(kind, settings):
        yield from parameters(settings, hint) if hasattr(hint, "_fields") else [f"{_SCHEMA_TYPES[hint]} {prefix}{name}"]


def arguments(value: tuple) -> list[Any]:
    found = []
    for item in value:
        found += arguments(item) if isinstance(item, tuple) and type(item) is not tuple else [item]
    return found


def from_arguments(settings: type, values: Iterator[Any], kind: type = Call) -> Any:
    """Undoes `arguments`."""
    found = []
    for _, hint in _fields(kind, settings):
        value = from_arguments(settings, values, hint) if hint not in _SCHEMA_TYPES else next(values)
        found.append(tuple(value) if isinstance(value, list) else value)
    return kind(*found)
