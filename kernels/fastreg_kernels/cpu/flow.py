"""Run-time loops and branches inside staged code, so that a deep nest can pass Python objects between its levels."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from llvmlite import ir

from fastreg_kernels.cpu import simd
from fastreg_kernels.cpu.buffer import Buffer
from fastreg_kernels.cpu.simd import I64, Value


def integer(number: Any) -> Value:
    return simd.splat(number, I64, None)


@contextmanager
def as_long_as(condition: Callable[[], Value]) -> Iterator[None]:
    """A `while` that LLVM neither unrolls nor vectorises, which would only lengthen the compilation."""
    builder, module = simd.builder, simd.builder.module
    test, body, done = (builder.append_basic_block() for _ in range(3))
    builder.branch(test)
    builder.position_at_end(test)
    builder.cbranch(condition().ir, body, done)
    builder.position_at_end(body)
    yield
    # LLVM requires loop metadata to refer to itself first.
    hints = ir.MDValue(module, [], name=str(len(module.metadata)))
    hints.operands = (hints, module.add_metadata(["llvm.loop.disable_nonforced"]))
    builder.branch(test).set_metadata("llvm.loop", hints)
    builder.position_at_end(done)


def span(start: Any, stop: Any, step: Any = 1) -> Iterator[Value]:
    """`range` at run time, for a positive step. The body of the `for` is traced once, and must not break."""
    index = Variable(integer(start))
    with as_long_as(lambda: index.value < stop):
        yield index.value
        index.value += step


def when(condition: Value) -> AbstractContextManager[Any]:
    return simd.builder.if_then(condition.ir)


class Variable:
    """A mutable value that lasts across loop iterations and branches. LLVM keeps it in registers."""

    def __init__(self, initial: Value) -> None:
        with simd.builder.goto_entry_block():
            self._slot = simd.builder.alloca(initial.ir.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(simd.builder.load(self._slot))

    @value.setter
    def value(self, new: Value) -> None:
        simd.builder.store(new.ir, self._slot)


def claimed(counter: Buffer, tasks: Value, run: Value) -> Iterator[Value]:
    """Loop over the tasks that this thread takes, `run` at a time, from a shared int64 counter that starts at zero."""

    def claim() -> Value:
        pointer = simd.builder.bitcast(counter.ir, ir.PointerType(I64))
        return Value(simd.builder.atomic_rmw("add", pointer, run.ir, "monotonic"))

    first = Variable(claim())
    with as_long_as(lambda: first.value < tasks):
        yield from span(first.value, simd.minimum(first.value + run, tasks))
        first.value = claim()
