"""A kernel's arguments: 8-byte slots in memory, read by name where they are used."""

import functools
import typing
from collections.abc import Iterator
from typing import Any

import torch

from fastreg_kernels.cpu import simd
from fastreg_kernels.cpu.buffer import Buffer

# Names and kinds. A kind is a tensor's dtype, int, float, None, or a NamedTuple class of ints and floats.
Layout = tuple[tuple[str, Any], ...]


@functools.cache
def _nested(kind: type) -> Layout:
    return tuple(typing.get_type_hints(kind).items())


def slot_format(layout: Layout) -> str:
    """The `struct.pack` format of the layout's slots."""

    def of(kind: Any) -> str:
        if kind is None:
            return ""
        if isinstance(kind, torch.dtype) or issubclass(kind, int):
            return "q"
        return "d" if issubclass(kind, float) else slot_format(_nested(kind))

    return "".join(of(kind) for _, kind in layout)


@functools.cache
def _slots(kind: Layout | type) -> dict[str, tuple[int, Any]]:
    layout = _nested(kind) if isinstance(kind, type) else kind
    return {name: (len(slot_format(layout[:index])), field) for index, (name, field) in enumerate(layout)}


class Record:
    """Reads the arguments by name. A NamedTuple among them becomes a nested Record that keeps its methods, so only the
    fields that are used get loaded.
    """

    def __init__(self, address: Any, layout: Layout | type) -> None:
        self.ir, self._layout = address, layout

    def __iter__(self) -> Iterator[Any]:
        return (getattr(self, name) for name in _slots(self._layout))

    def __getattr__(self, name: str) -> Any:
        if name not in (slots := _slots(self._layout)):
            if isinstance(self._layout, type) and name in vars(self._layout):
                return vars(self._layout)[name].__get__(self)
            raise AttributeError(f"the kernel has no argument {name!r}")
        index, kind = slots[name]
        if kind is None:
            return None
        if isinstance(kind, type) and issubclass(kind, tuple):
            return Record((Buffer(self.ir, torch.int64) + index).ir, kind)
        value = simd.unchanging(Buffer(self.ir, torch.int64)[index])
        if isinstance(kind, torch.dtype):
            return Buffer(simd.builder.inttoptr(value.ir, self.ir.type), kind)
        return value.view(simd.F64) if issubclass(kind, float) else value
