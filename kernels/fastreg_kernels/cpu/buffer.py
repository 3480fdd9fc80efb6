"""Memory access for `@staged` functions. Halves are loaded as float32 and rounded when stored."""

from collections.abc import Callable
from typing import Any

import torch
from llvmlite import ir

from fastreg_kernels.cpu import simd, target
from fastreg_kernels.cpu.simd import F16, F32, F64, I8, I16, I32, I64, LANES, Value

# Outputs of this size or more bypass the caches: with the input they overflow a thread's share of the last level.
STREAMED_BYTES = 12 << 20
LINE_BYTES, _PAGE_BYTES = 64, 4096

_STORED = {
    torch.float64: F64,
    torch.float32: F32,
    torch.float16: F16,
    torch.bfloat16: I16,
    torch.int64: I64,
    torch.int32: I32,
    torch.int16: I16,
    torch.uint8: I8,
    torch.bool: I8,
}
_LOADED = _STORED | {torch.float16: F32, torch.bfloat16: F32, torch.uint8: I32, torch.bool: I32}


def _is_full(mask: Value) -> Value:
    return mask.view(ir.IntType(mask.lanes)) == -1


def branch(condition: Value, usual: Callable[[], Any], other: Callable[[], Any]) -> Any:
    builder, outcomes = simd.builder, []
    with builder.if_else(condition.ir, likely=True) as branches:
        for block, access in zip(branches, (usual, other), strict=True):
            with block:
                outcomes.append((access(), builder.block))
    if isinstance(outcomes[0][0].type, ir.VoidType):
        return None
    merged = builder.phi(outcomes[0][0].type)
    for outcome in outcomes:
        merged.add_incoming(*outcome)
    return merged


def _branch_on_full(mask: Value, full: Callable[[], Any], partial: Callable[[], Any]) -> Any:
    """Masked accesses are slow without AVX-512, so take the plain one when no lane is masked."""
    return partial() if target.HAS_MASKS else branch(_is_full(mask), full, partial)


class Buffer:
    """A tensor's memory, indexed in elements. Masked-off lanes are not written, and load as zero."""

    def __init__(self, address: ir.Value, dtype: torch.dtype) -> None:
        self.ir, self.dtype = address, dtype
        self.stored, self.element = _STORED[dtype], _LOADED[dtype]

    @property
    def address(self) -> Value:
        return Value(simd.builder.ptrtoint(self.ir, I64))

    def _pointer(self, index: Any, kind: ir.Type) -> ir.Value:
        size = self.dtype.itemsize
        offset = (
            simd.splat(index, I64, None) * size if isinstance(index, Value) else simd.splat(index * size, I64, None)
        )
        return simd.builder.bitcast(simd.builder.gep(self.ir, [offset.ir]), kind.as_pointer())

    def __add__(self, offset: Any) -> "Buffer":
        return Buffer(self._pointer(offset, I8), self.dtype)

    def view(self, dtype: torch.dtype) -> "Buffer":
        return Buffer(self.ir, dtype)

    def _decode(self, raw: ir.Value) -> Value:
        value = Value(raw)
        if self.dtype == torch.bfloat16:
            return (value.to(I32, signed=False) << 16).view(F32)
        return value.to(self.element, signed=False)

    def _encode(self, value: Value) -> ir.Value:
        value = value.to(self.element)
        if self.dtype == torch.bfloat16:
            bits = value.view(I32)
            to_nearest_even = bits + 0x7FFF + ((bits >> 16) & 1)
            return (simd.where(value != value, 0x7FC00000, to_nearest_even) >> 16).to(I16).ir
        return value.to(self.stored).ir

    def __getitem__(self, index: Any) -> Value:
        return self._decode(simd.builder.load(self._pointer(index, self.stored), align=1))

    def __setitem__(self, index: Any, value: Any) -> None:
        self.store(index, simd.splat(value, self.element, None))

    def load(self, index: Any, mask: Value | None = None, lanes: int = LANES) -> Value:
        kind = ir.VectorType(self.stored, mask.lanes if mask is not None else lanes)
        pointer = self._pointer(index, kind)

        def plain() -> ir.Value:
            return simd.builder.load(pointer, align=1)

        if mask is None:
            return self._decode(plain())
        name, arguments = f"masked.load.{simd.type_suffix(kind)}.p0", [pointer, I32(1), mask.ir, kind(None)]

        def masked() -> ir.Value:
            return simd.call_llvm(name, kind, arguments)

        if target.HAS_MASKS or not target.IS_X86 or self.dtype.itemsize >= 4:
            return self._decode(_branch_on_full(mask, plain, masked))
        # AVX2 would load narrow lanes one by one. A plain load cannot fault if it stays in the page of a wanted lane.
        offset = Value(simd.builder.ptrtoint(pointer, I64)) & (_PAGE_BYTES - 1)
        safe = (offset <= _PAGE_BYTES - kind.count * self.dtype.itemsize) & (mask.view(ir.IntType(kind.count)) != 0)
        return self._decode(branch(safe, lambda: simd.builder.select(mask.ir, plain(), kind(None)), masked))

    def store(self, index: Any, value: Value, mask: Value | None = None) -> None:
        self._store_encoded(index, self._encode(value), mask)

    def _store_encoded(self, index: Any, raw: ir.Value, mask: Value | None) -> None:
        pointer = self._pointer(index, raw.type)

        def plain() -> ir.Value:
            return simd.builder.store(raw, pointer, align=1)

        if mask is None:
            plain()
            return
        name, arguments = f"masked.store.{simd.type_suffix(raw.type)}.p0", [raw, pointer, I32(1), mask.ir]
        _branch_on_full(mask, plain, lambda: simd.call_llvm(name, ir.VoidType(), arguments))

    def write(self, index: Any, value: Value, streams: Value, mask: Value | None = None) -> None:
        """Store into an output. If `streams`, a whole and aligned vector goes past the caches, which saves reading its
        line first. End with `finish_streaming`."""
        builder, raw = simd.builder, self._encode(value)
        pointer, alignment = self._pointer(index, raw.type), min(raw.type.count * self.dtype.itemsize, LINE_BYTES)
        checked, streamed, cached, done = (builder.append_basic_block() for _ in range(4))
        builder.cbranch((streams != 0).ir, checked, cached)
        builder.position_at_end(checked)
        fits = Value(builder.ptrtoint(pointer, I64)) & (alignment - 1) == 0
        builder.cbranch((fits if mask is None else fits & _is_full(mask)).ir, streamed, cached)
        builder.position_at_end(streamed)
        builder.store(raw, pointer, align=alignment).set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))
        builder.branch(done)
        builder.position_at_end(cached)
        self._store_encoded(index, raw, mask)
        builder.branch(done)
        builder.position_at_end(done)

    def gather(self, indices: Value, mask: Value | None = None) -> Value:
        """Load each lane from its own index."""
        lanes = indices.ir.type.count
        kind = ir.VectorType(self.stored, lanes)
        addresses = indices.to(I64) * self.dtype.itemsize + Value(simd.builder.ptrtoint(self.ir, I64))
        pointers = simd.builder.inttoptr(addresses.ir, ir.VectorType(self.stored.as_pointer(), lanes))
        mask = simd.splat(True, simd.BOOL, lanes) if mask is None else mask
        name = f"masked.gather.{simd.type_suffix(kind)}.v{lanes}p0"
        return self._decode(simd.call_llvm(name, kind, [pointers, I32(1), mask.ir, kind(None)]))

    def prefetch(self, index: Any) -> None:
        """Start to fetch a vector's cache lines. The index may lie outside the tensor."""
        for lane in range(0, LANES, LINE_BYTES // self.dtype.itemsize):
            simd.call_llvm("prefetch.p0", ir.VoidType(), [self._pointer(index + lane, I8), I32(0), I32(3), I32(1)])


def finish_streaming() -> None:
    """Make this thread's streamed stores visible to the others."""
    if target.IS_X86:
        simd.call_llvm("x86.sse.sfence", ir.VoidType(), [])


def stack_buffer(dtype: torch.dtype, length: int) -> Buffer:
    """Uninitialised scratch space that lasts until the calling Numba function returns."""
    with simd.builder.goto_entry_block():
        space = simd.builder.alloca(_STORED[dtype], length)
    space.align = 64
    return Buffer(simd.builder.bitcast(space, I8.as_pointer()), dtype)
