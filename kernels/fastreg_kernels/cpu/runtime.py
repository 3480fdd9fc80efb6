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
import operator
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import binding
from torch import Tensor

from fastreg_kernels.cpu import cache
from fastreg_kernels.cpu.compiler import ENTRY, compile_body
from fastreg_kernels.cpu.record import Layout, slot_format
from fastreg_kernels.cpu.threads import parallel_for

Body = Callable[[int, int, Any], None]

_address, _is_given = Tensor.data_ptr, functools.partial(operator.is_not, None)  # neither enters a Python frame
_FAILED = "torch_parallel_for failed"


class Code(NamedTuple):
    address: int
    engine: Any  # owns the memory at the address
    pack_pointers: Callable[..., bytes]
    pack_numbers: Callable[..., bytes]


class Step(NamedTuple):
    """Tasks to share between threads, at least `grain` each. The kernel sees `stage` as `a.stage`."""

    tasks: int
    grain: int = 1
    stage: int = 0


class Launch(NamedTuple):
    """A compiled kernel with its arguments. It does not keep the tensors alive."""

    code: Code
    pointers: list[int]
    numbers: dict[str, Any]

    def _packed_numbers(self, stage: int) -> bytes:
        flat: list[int | float] = []
        for number in self.numbers.values():
            flat += number if isinstance(number, tuple) else (number,)
        return self.code.pack_numbers(stage, *flat)

    def run(self, tasks: int, grain: int = 1) -> None:
        arguments = self.code.pack_pointers(*self.pointers) + self._packed_numbers(0)
        if parallel_for(0, tasks, grain, self.code.address, arguments):
            raise RuntimeError(_FAILED)

    def reusable(self, *steps: Step) -> Callable[..., None]:
        """A function that runs these steps on new tensors, with the order, dtypes and Nones of the bound ones."""
        address, pack = self.code.address, self.code.pack_pointers
        packed = [(tasks, grain, self._packed_numbers(stage)) for tasks, grain, stage in steps]

        def launch(*tensors: Tensor | None) -> None:
            pointers = pack(*map(_address, filter(_is_given, tensors)))  # type: ignore[arg-type]
            for tasks, grain, numbers in packed:
                if parallel_for(0, tasks, grain, address, pointers + numbers):
                    raise RuntimeError(_FAILED)

        return launch


def _load(code: bytes) -> tuple[int, Any]:
    """The entry point's address, and the engine that owns it. Each kernel has its own, so names cannot collide."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine(jit=True)
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine.get_function_address(ENTRY), engine


class Kernel:
    def __init__(self, build: Callable[..., Body], choices: tuple[Any, ...]) -> None:
        self.build, self.choices = build, choices
        self.variants: dict[tuple[Any, ...], Code] = {}

    def bind(self, **arguments: Any) -> Launch:
        tensors: list[tuple[str, Any]] = []
        pointers, numbers = [], {}
        for name, argument in arguments.items():
            if argument is None:
                tensors.append((name, None))
            elif isinstance(argument, Tensor):
                tensors.append((name, argument.dtype))
                pointers.append(argument.data_ptr())
            else:
                numbers[name] = argument
        key = (*tensors, *numbers, *map(type, numbers.values()))
        variant = self.variants.get(key)
        if variant is None:  # threads that race here all keep the first one's code
            kinds = (("stage", int), *((name, type(number)) for name, number in numbers.items()))
            variant = self.variants.setdefault(key, self._build(tuple(tensors), kinds))
        return Launch(variant, pointers, numbers)

    def _build(self, tensors: Layout, numbers: Layout) -> Code:
        layout = tensors + numbers
        variant = repr((self.build.__name__, self.choices, layout))
        compiled = cache.fetch(self.build.__module__, variant, lambda: compile_body(self.build(*self.choices), layout))
        return Code(*_load(compiled), *(struct.Struct(slot_format(part)).pack for part in (tensors, numbers)))


def kernel(build: Callable[..., Body]) -> Callable[..., Kernel]:
    """Decorates `build(*choices)`, which returns a kernel body. The result returns a cached Kernel for the choices."""
    return functools.cache(lambda *choices: Kernel(build, choices))
