"""Explicit SIMD for `@staged` functions. Each operation on a Value emits one LLVM instruction.

Vectors have LANES lanes unless built otherwise; LLVM splits them to fit the processor's registers. Nothing is
reassociated or contracted, so NaN and infinity behave, and a formula gives the same bits wherever it is inlined.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from fastreg_kernels.cpu import target

LANES = 16

BOOL, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F16, F32, F64 = ir.HalfType(), ir.FloatType(), ir.DoubleType()
_FLOAT_BITS = {F16: 16, F32: 32, F64: 64}

builder: Any = None  # set by `staged`, under Numba's compiler lock


def bits_of(element: ir.Type) -> int:
    return _FLOAT_BITS.get(element) or element.width


def shaped(element: ir.Type, lanes: int | None) -> ir.Type:
    return element if lanes is None else ir.VectorType(element, lanes)


def _operator(on_integers: str, on_floats: str = "", reflected: bool = False) -> Callable[[Value, Any], Value]:
    def apply(self: Value, other: Any) -> Value:
        left, right = unify(other, self) if reflected else unify(self, other)
        return Value(getattr(builder, on_floats if left.is_float else on_integers)(left.ir, right.ir))

    return apply


def _comparison(symbol: str) -> Callable[[Value, Any], Value]:
    def apply(self: Value, other: Any) -> Value:
        left, right = unify(self, other)
        floating = builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered
        return Value((floating if left.is_float else builder.icmp_signed)(symbol, left.ir, right.ir))

    return apply


class Value:
    """A run-time scalar or vector. Integers compare and divide as signed, rounding to zero; `>>` shifts in zeros."""

    def __init__(self, value: ir.Value) -> None:
        self.ir = value
        vector = isinstance(value.type, ir.VectorType)
        self.element = value.type.element if vector else value.type
        self.lanes: int | None = value.type.count if vector else None
        self.is_float = self.element in _FLOAT_BITS

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__, __rsub__ = _operator("sub", "fsub"), _operator("sub", "fsub", reflected=True)
    __truediv__, __rtruediv__ = _operator("", "fdiv"), _operator("", "fdiv", reflected=True)
    __floordiv__, __mod__ = _operator("sdiv"), _operator("srem")
    __and__, __or__, __xor__ = _operator("and_"), _operator("or_"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("lshr")
    __lt__, __le__, __gt__, __ge__ = (_comparison(symbol) for symbol in ("<", "<=", ">", ">="))
    __eq__, __ne__ = _comparison("=="), _comparison("!=")  # type: ignore[assignment]

    def __neg__(self) -> Value:
        return Value(builder.fneg(self.ir)) if self.is_float else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __abs__(self) -> Value:
        return call("fabs", self)

    def __bool__(self) -> bool:
        raise TypeError("a Value is known only at run time: use where()")

    def to(self, element: ir.Type, signed: bool = True) -> Value:
        """Convert each lane. Floats round to nearest, but towards zero when they become integers."""
        if element == self.element:
            return self
        if F16 in (self.element, element) and not target.HAS_FLOAT16:
            return _from_float16(self).to(element) if self.element == F16 else _to_float16(self.to(F32))
        signed = signed and self.element != BOOL
        wider = bits_of(element) > bits_of(self.element)
        if self.is_float:
            name = ("fpext" if wider else "fptrunc") if element in _FLOAT_BITS else "fptosi"
        elif element in _FLOAT_BITS:
            name = "sitofp" if signed else "uitofp"
        else:
            name = ("sext" if signed else "zext") if wider else "trunc"
        return Value(getattr(builder, name)(self.ir, shaped(element, self.lanes)))

    def view(self, element: ir.Type) -> Value:
        """The same bits as lanes of another type, or as a scalar if they make just one."""
        lanes = bits_of(self.element) * (self.lanes or 1) // bits_of(element)
        return Value(builder.bitcast(self.ir, shaped(element, lanes if lanes > 1 else None)))


# Without F16C, LLVM would convert float16 by calls to a library that may be absent.

_REBIAS = (127 - 15) << 23  # from float16's exponent to float32's


def _from_float16(value: Value) -> Value:
    bits = value.view(I16).to(I32, signed=False)
    size = bits & 0x7FFF
    normal = (size << 13) + _REBIAS
    subnormal = (size.to(F32) * 2.0**-24).view(I32)
    widened = where(size < 0x400, subnormal, where(size < 0x7C00, normal, normal + _REBIAS))
    return (widened | ((bits & 0x8000) << 16)).view(F32)


def _to_float16(value: Value) -> Value:
    size = abs(value).view(I32)
    normal = minimum((size - _REBIAS + 0xFFF + ((size >> 13) & 1)) >> 13, 0x7C00)  # to nearest even, or to infinity
    subnormal = (abs(value) + 0.5).view(I32) & 0x7FF  # the last place of 0.5 is that of float16's subnormals
    narrowed = where(value != value, 0x7E00, where(abs(value) < 2.0**-14, subnormal, normal))
    return (narrowed | ((value.view(I32) >> 16) & 0x8000)).to(I16).view(F16)


def _wrapped(number: Any, element: ir.Type) -> Any:
    return float(number) if element in _FLOAT_BITS else int(number) % (1 << element.width)


def constant(numbers: Iterable[float], element: ir.Type) -> Value:
    """A vector of these numbers."""
    lanes = [ir.Constant(element, _wrapped(number, element)) for number in numbers]
    return Value(ir.Constant(ir.VectorType(element, len(lanes)), lanes))


def splat(value: Any, element: ir.Type, lanes: int | None = LANES) -> Value:
    """A number or scalar in every lane (or as a scalar, for no lanes). A vector is only converted."""
    if not isinstance(value, Value):
        return constant([value] * lanes, element) if lanes else Value(ir.Constant(element, _wrapped(value, element)))
    value = value.to(element)
    if value.lanes or not lanes:
        return value
    first = builder.insert_element(ir.Constant(ir.VectorType(element, 1), None), value.ir, I32(0))
    return shuffle([0] * lanes, Value(first))


def unify(*operands: Any) -> list[Value]:
    """Converts all operands to one type: that of the vectors, or else of the first float, or else the first Value."""
    values = [operand for operand in operands if isinstance(operand, Value)]
    vectors = [value for value in values if value.lanes]
    if any(vector.ir.type != vectors[0].ir.type for vector in vectors):
        raise TypeError(f"vectors of different types: {', '.join(str(vector.ir.type) for vector in vectors)}")
    model = (vectors or [value for value in values if value.is_float] or values)[0]
    return [splat(operand, model.element, model.lanes) for operand in operands]


def iota(lanes: int = LANES, element: ir.Type = I32) -> Value:
    return constant(range(lanes), element)


def below_unsigned(a: Any, b: Any) -> Value:
    left, right = unify(a, b)
    return Value(builder.icmp_unsigned("<", left.ir, right.ir))


def first_lanes(count: Value, lanes: int = LANES) -> Value:
    """A mask of the first `count` lanes, for any count above -2^31."""
    return iota(lanes) < minimum(count, lanes)


def where(condition: Value, a: Any, b: Any) -> Value:
    """At least one of a and b must be a Value."""
    a, b = unify(a, b)
    a, b = (splat(value, value.element, value.lanes or condition.lanes) for value in (a, b))
    return Value(builder.select(condition.ir, a.ir, b.ir))


def maximum(a: Value, b: Any) -> Value:
    """A NaN in `a` stays."""
    return where(a < b, b, a)


def minimum(a: Value, b: Any) -> Value:
    """A NaN in `a` stays."""
    return where(a > b, b, a)


def shuffle(order: Iterable[int], a: Value, b: Value | None = None) -> Value:
    """Pick lanes from a followed by b."""
    return Value(builder.shuffle_vector(a.ir, (a if b is None else b).ir, constant(order, I32).ir))


def interleave(a: Value, b: Value) -> tuple[Value, Value]:
    """a0 b0 a1 b1 ..., as two vectors."""
    lanes = a.ir.type.count
    order = [lane // 2 + lane % 2 * lanes for lane in range(2 * lanes)]
    return shuffle(order[:lanes], a, b), shuffle(order[lanes:], a, b)


def total(vector: Value) -> Value:
    """The sum of the lanes, added as a tree."""
    while (lanes := vector.ir.type.count) > 1:
        vector = shuffle(range(lanes // 2), vector) + shuffle(range(lanes // 2, lanes), vector)
    return Value(builder.extract_element(vector.ir, I32(0)))


def unchanging(loaded: Value) -> Value:
    """Marks a load as invariant, so that LLVM can hoist it, and all that is computed from it, out of loops."""
    loaded.ir.set_metadata("invariant.load", builder.module.add_metadata([]))
    return loaded


def type_suffix(kind: ir.Type) -> str:
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{type_suffix(kind.element)}"
    return f"{'f' if kind in _FLOAT_BITS else 'i'}{bits_of(kind)}"


def call_llvm(name: str, result: ir.Type, arguments: Sequence[ir.Value]) -> ir.Value:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}"), arguments)


def call(name: str, *operands: Any) -> Value:
    """A lanewise LLVM intrinsic, such as "sqrt", "floor" or "copysign"."""
    values = [value.ir for value in unify(*operands)]
    return Value(call_llvm(f"{name}.{type_suffix(values[0].type)}", values[0].type, values))


def fma(a: Any, b: Any, c: Any) -> Value:
    """a * b + c, rounded once where the processor can."""
    return call("fmuladd", a, b, c)


class _BFloat16(ir.Type):
    """LLVM's bfloat type, which llvmlite lacks."""

    def _to_string(self) -> str:
        return "bfloat"


_PAIRS = ir.VectorType(_BFloat16(), 2 * LANES)


def fma_pairs(a: Value, b: Value, c: Value) -> Value:
    """a0 * b0 + a1 * b1 + c, where each lane of a and b holds two bfloat16s. Subnormal numbers count as zero."""
    pairs = [builder.bitcast(each.ir, _PAIRS) for each in (a, b)]
    return Value(call_llvm("x86.avx512bf16.dpbf16ps.512", c.ir.type, [c.ir, *pairs]))
