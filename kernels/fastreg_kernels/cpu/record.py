"""A kernel's arguments: 8-byte slots in memory, read by name where they are used."""

import functools
import typing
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
    """For `struct.pack`."""

    def of(kind: Any) -> str:
        if kind is None:
            return ""
        if isinstance(kind, torch.dtype) or issubclass(kind, int):
            return "q"
        return "d" if issubclass(kind, float) else slot_format(_nested(kind))

    return "".join(of(kind) for _, kind in layout)


class Record:
    def __init__(self, address: Any, layout: Layout) -> None:
        self.ir, self._layout = address, layout

    def __getattr__(self, name: str) -> Any:
        names = [field for field, _ in self._layout]
        if name not in names:
            raise AttributeError(f"the kernel has no argument {name!r}")
        index = names.index(name)
        kind = self._layout[index][1]
        if kind is None:
            return None
        slot = Buffer(self.ir, torch.int64) + len(slot_format(self._layout[:index]))
        if isinstance(kind, type) and issubclass(kind, tuple):
            return kind(*(getattr(Record(slot.ir, _nested(kind)), field) for field, _ in _nested(kind)))
        value = simd.unchanging(slot[0])
        if isinstance(kind, torch.dtype):
            return Buffer(simd.builder.inttoptr(value.ir, self.ir.type), kind)
        return value.view(simd.F64) if issubclass(kind, float) else value
