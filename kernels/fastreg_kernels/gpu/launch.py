"""Defines and launches Triton kernels: on the tensors' device and its current stream, with little Python per launch.

    @Kernel
    def _scale(x: tl.tensor, y: tl.tensor, count: tl.int64, factor: tl.float64, BLOCK: tl.constexpr) -> None: ...

    _scale(programs, (x, y), (x.numel(), 0.5), warps=4, BLOCK=1024)

A kernel's parameters are pointers (`tl.tensor`; None is allowed), then scalars (annotated with their dtype), then
constants. It is compiled once per set of constants, pointer dtypes and alignments, and never for a scalar's value.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.runtime import driver

INTERPRETED = bool(triton.knobs.runtime.interpret)
VECTOR_BYTES = 16  # the widest access, and the alignment that Triton specialises pointers on
NARROW_LIMIT = 2**30  # below this many elements int32 offsets have room for a last, partly masked tile


def device_function(function: Callable[..., Any]) -> Any:
    """`triton.jit` for what kernels call. The interpreter gets plain Python: its wrapper costs a millisecond a call."""
    return function if INTERPRETED else triton.jit(function)


class Hardware(NamedTuple):
    multiprocessors: int
    warp_size: int


@functools.cache
def hardware(device: torch.device) -> Hardware:
    if INTERPRETED:
        return Hardware(1, 32)
    with torch.cuda.device(device if device.type == "cuda" else -1):
        properties = driver.active.utils.get_device_properties(driver.active.get_current_device())
        return Hardware(properties["multiprocessor_count"], driver.active.get_current_target().warp_size)


class Kernel:
    """A decorator, in place of `triton.jit`, for kernels that the host launches."""

    def __init__(self, function: Callable[..., None]) -> None:
        parameters = inspect.signature(function).parameters.values()
        scalars = [parameter.name for parameter in parameters if isinstance(parameter.annotation, tl.dtype)]
        self.constants = [parameter.name for parameter in parameters if parameter.annotation is tl.constexpr]
        self.jitted = triton.jit(function, do_not_specialize=scalars)
        self.compiled: dict[tuple, tuple[Any, list]] = {}

    def __call__(
        self,
        grid: int | tuple[int, ...],
        tensors: Sequence[Any],
        scalars: Sequence[float],
        warps: int = 4,
        registers: int | None = None,
        **constants: Any,
    ) -> None:
        """`tensors` are on one device, and the first is not None.

        Given `registers` per thread, NVIDIA's assembler uses no more, and uses them to issue loads early.
        """
        grid = (grid, 1, 1) if isinstance(grid, int) else (*grid, 1, 1)[:3]
        if INTERPRETED:
            with np.errstate(all="ignore"):  # masked lanes may overflow, as they do on a GPU
                self.jitted[grid](*tensors, *scalars, **constants)
            return
        first: Tensor = tensors[0]
        index = first.get_device()
        if index >= 0 and index != torch.cuda.current_device():
            with torch.cuda.device(index):
                return self(grid, tensors, scalars, warps, registers, **constants)
        addresses = [None if tensor is None else tensor.data_ptr() for tensor in tensors]
        kinds = [a if a is None else (t.dtype, not a % VECTOR_BYTES) for t, a in zip(tensors, addresses, strict=True)]
        key = (index, warps, registers, *kinds, *constants.items())
        found = self.compiled.get(key)
        if found is not None:
            compiled, values = found
            compiled[grid](*addresses, *scalars, *values, stream=driver.active.get_current_stream(index))
            return
        nvidia = driver.active.get_current_target().backend == "cuda"
        options = {"num_warps": warps} | ({"maxnreg": registers} if nvidia else {})
        compiled = self.jitted[grid](*tensors, *scalars, **constants, **options)
        if nvidia:  # AMD's also specialises on the size of each storage
            self.compiled[key] = compiled, [constants[name] for name in self.constants]


@device_function
def widened(values: tl.tensor) -> tl.tensor:
    """In the dtype that arithmetic is done in: float64 for float64, otherwise float32."""
    return values.to(tl.float64 if values.dtype == tl.float64 else tl.float32)


@device_function
def laid_out_like(values: tl.tensor, loaded: tl.tensor) -> tl.tensor:
    """`values`, in the same threads as the floats `loaded`. Triton may otherwise pass what does not depend on a load
    through shared memory. The comparison is always false, and LLVM removes it."""
    return tl.where(loaded < loaded, tl.full(values.shape, 0, values.dtype), values)


@device_function
def scalar(value: tl.tensor, pointer: tl.tensor) -> tl.tensor:
    """A `tl.float64` argument in the arithmetic dtype of `pointer`'s elements. The interpreter passes a bare float."""
    return tl.full((), value, tl.float64 if pointer.dtype.element_ty == tl.float64 else tl.float32)


@device_function
def quotient(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """a // b for numbers that are not negative, without the instructions that handle signs."""
    unsigned: tl.constexpr = tl.uint64 if a.dtype == tl.int64 else tl.uint32
    return (a.to(unsigned) // b.to(unsigned)).to(a.dtype)


@device_function
def multiple(n: tl.tensor, FACTOR: tl.constexpr) -> tl.tensor:
    """n, rounded down to a multiple of FACTOR in a way that the compiler can see."""
    return n // FACTOR * FACTOR
