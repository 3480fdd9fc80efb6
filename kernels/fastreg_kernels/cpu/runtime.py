"""Compiles Numba kernels on first use and launches them on torch's thread pool.

    @kernel
    def scale(negate: bool):                    # compile-time choices, with a stable repr
        @staged
        def step(a, i):
            mask = first_lanes(a.size - i)
            x = a.x.load(i, mask) * a.factor
            a.y.store(i, -x if negate else x, mask)

        def body(begin, end, a):                # Numba code for tasks begin..end
            for task in range(begin, end):
                step(a, task * LANES)

        return body

    scale(True).bind(x=x, y=y, size=x.numel(), factor=2.0).run(tasks, grain=2048)

An argument is a tensor, an int, a float, None, or a NamedTuple of ints and floats. Each combination of dtypes and Nones
compiles once. A kernel can neither allocate nor raise, so `range` takes only constant steps.
"""

import functools
import re
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import numba
from llvmlite import binding
from numba import types
from torch import Tensor

from fastreg_kernels.cpu import cache
from fastreg_kernels.cpu.record import Layout, slot_format
from fastreg_kernels.cpu.staging import RecordType
from fastreg_kernels.cpu.threads import parallel_for

Body = Callable[[int, int, Any], None]


class Code(NamedTuple):
    address: int
    engine: Any  # owns the memory at the address
    pack: Callable[..., bytes]


class Launch(NamedTuple):
    """A compiled kernel with its arguments. The caller keeps the tensors alive."""

    code: Code
    values: list[int | float]

    def run(self, tasks: int, grain: int = 1, stage: int = 0) -> None:
        """Share tasks between threads, at least `grain` each. The kernel sees `stage` as `a.stage`."""
        parallel_for(tasks, grain, self.code.address, self.code.pack(stage, *self.values))


def _compile(body: Body, layout: Layout) -> bytes:
    """The entry point's name, a zero byte, and the machine code as an object file."""
    signature = types.void(types.int64, types.int64, RecordType(layout))
    entry = numba.cfunc(signature, error_model="numpy", _nrt=False, forceinline=True)(body)
    # The code is loaded without Numba's runtime, where a missing symbol would abort the process.
    if needed := re.findall(r"^declare .*@((?:numba|Py|NRT)\w+)", entry.inspect_llvm(), re.MULTILINE):
        raise TypeError(f"{body.__qualname__} can raise or allocate: it needs {', '.join(needed)}")
    return entry.native_name.encode() + b"\0" + entry._library.serialize_using_object_code()[2][0]


def _load(compiled: bytes) -> tuple[int, Any]:
    """The entry point's address, and the engine that owns it. Each kernel has its own, so names cannot collide."""
    name, code = compiled.split(b"\0", 1)
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine(jit=True)
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine.get_function_address(name.decode()), engine


class Kernel:
    def __init__(self, build: Callable[..., Body], choices: tuple[Any, ...]) -> None:
        self.build, self.choices = build, choices
        self.variants: dict[tuple[Any, ...], Code] = {}

    def bind(self, **arguments: Any) -> Launch:
        kinds: list[Any] = []
        values: list[int | float] = []
        for argument in arguments.values():
            if argument is None:
                kinds.append(None)
            elif isinstance(argument, Tensor):
                kinds.append(argument.dtype)
                values.append(argument.data_ptr())
            else:
                kinds.append(type(argument))
                values += argument if isinstance(argument, tuple) else (argument,)
        key = (*arguments, *kinds)
        variant = self.variants.get(key)
        if variant is None:  # threads that race here all keep the first one's code
            variant = self.variants.setdefault(
                key, self._prepare((("stage", int), *zip(arguments, kinds, strict=True)))
            )
        return Launch(variant, values)

    def _prepare(self, layout: Layout) -> Code:
        variant = repr((self.build.__name__, self.choices, layout))
        compiled = cache.fetch(self.build.__module__, variant, lambda: _compile(self.build(*self.choices), layout))
        return Code(*_load(compiled), struct.Struct(slot_format(layout)).pack)


def kernel(build: Callable[..., Body]) -> Callable[..., Kernel]:
    """Turn a function from compile-time choices to a kernel body into one from those choices to a Kernel."""
    return functools.cache(lambda *choices: Kernel(build, choices))
