"""Defines and launches Triton kernels: on the tensors' device and its current stream, with little Python per launch.

    @Kernel
    def _scale(x: tl.tensor, y: tl.tensor, count: tl.int64, factor: tl.float64, BLOCK: tl.constexpr) -> None: ...

    _scale(programs, (x, y), (x.numel(), 0.5), warps=4, BLOCK=1024)

    halve = _scale.prepare(programs, (x.numel(), 0.5), threads=128, BLOCK=1024)  # where the scalars stay
    quarter = Series(("x", "y"), halve, halve.given(x="y"))
    quarter(x, y)

A kernel's parameters are pointers (`tl.tensor`; None is allowed), then scalars (annotated with their dtype), then
constants. It is compiled once per set of constants, pointer dtypes and alignments, and never for a scalar's value.

Triton's ordinary launch inspects every argument to find the compiled code, which takes longer than many kernels run.
A direct launch finds that code here, and hands it addresses. It relies on Triton's internals, so `support` tests it on
each device and turns it off if it fails.
"""

import copy
import functools
import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.runtime import driver

_RUNTIME, _COMPILATION = triton.knobs.runtime, triton.knobs.compilation
INTERPRETED = bool(_RUNTIME.interpret)
VECTOR_BYTES = 16  # the widest access, and the alignment that Triton specialises pointers on
NARROW_LIMIT = 2**30  # below this many elements int32 offsets have room for a last, partly masked tile
# Triton spreads threads over a tile's contiguous axis first. Then 3.6 goes on from the first axis, and later versions
# from the last.
LAST_FIRST = not triton.__version__.startswith("3.6.")
_BUFFER_BYTES = 2**31  # on AMD, Triton also specialises a pointer on whether its storage is smaller

direct_launch_failure: str | None = None  # once it is set, every launch is Triton's ordinary one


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
        self.pointers = [parameter.name for parameter in parameters if parameter.annotation is tl.tensor]
        self.constants = [parameter.name for parameter in parameters if parameter.annotation is tl.constexpr]
        self.jitted = triton.jit(function, do_not_specialize=scalars)
        self.compiled: dict[tuple, Any] = {}

    def prepare(
        self,
        grid: int | tuple[int, ...],
        scalars: Sequence[Any],
        threads: int = 128,
        registers: int | None = None,
        **constants: Any,
    ) -> "Prepared":
        """Fixes all arguments but the tensors. `registers` limits each thread's registers on NVIDIA. The assembler also
        uses up that allowance, by issuing loads earlier.
        """
        return Prepared(self, grid, scalars, threads, registers, constants)

    def __call__(
        self,
        grid: int | tuple[int, ...],
        tensors: Sequence[Any],
        scalars: Sequence[Any],
        warps: int = 4,
        registers: int | None = None,
        **constants: Any,
    ) -> None:
        Prepared(self, grid, scalars, warps * hardware(tensors[0].device).warp_size, registers, constants)(*tensors)


@functools.cache
def on_nvidia() -> bool:
    """Whether the GPU is NVIDIA's. It is cached because on ROCm the query reads all the device's properties."""
    return driver.active.get_current_target().backend == "cuda"


def _fit_buffers(tensors: Sequence[Tensor | None]) -> list[bool]:
    return [tensor is None or tensor.untyped_storage().nbytes() < _BUFFER_BYTES for tensor in tensors]


class Prepared:
    """A launch that lacks only its tensors. They are on one device, and the first is not None."""

    def __init__(
        self,
        kernel: Kernel,
        grid: int | tuple[int, ...],
        scalars: Sequence[Any],
        threads: int,
        registers: int | None,
        constants: dict[str, Any],
    ) -> None:
        self.kernel, self.scalars, self.threads, self.registers = kernel, scalars, threads, registers
        self.grid = (grid, 1, 1) if isinstance(grid, int) else (*grid, 1, 1)[:3]
        self.constants = {name: constants[name] for name in kernel.constants}
        self.rest = (*scalars, *self.constants.values())
        self.sources: Sequence[str | None] = kernel.pointers  # the names of its tensors in a `Series`

    def given(self, **sources: str | None) -> "Prepared":
        """A copy for a `Series`, in which each of these parameters gets the tensor of another name, or None."""
        other = copy.copy(self)
        other.sources = tuple((dict(zip(self.kernel.pointers, self.sources, strict=True)) | sources).values())
        return other

    def alone(self) -> "Series":
        return Series(self.kernel.pointers, self)

    def __call__(self, *tensors: Any) -> Any:
        """Returns Triton's compiled kernel after a direct launch."""
        if INTERPRETED:
            with np.errstate(all="ignore"):  # masked lanes may overflow, as they do on a GPU
                return self.kernel.jitted[self.grid](*tensors, *self.scalars, **self.constants)
        index = tensors[0].get_device()
        if index >= 0 and index != torch.cuda.current_device():
            with torch.cuda.device(index):
                return self(*tensors)
        if direct_launch_failure:
            self.kernel.jitted[self.grid](*tensors, *self.scalars, **self._keywords(tensors[0].device))
            return None
        addresses = [None if tensor is None else tensor.data_ptr() for tensor in tensors]
        compiled = self._compiled(index, tensors, addresses)
        compiled[self.grid](*addresses, *self.rest, stream=driver.active.get_current_stream(index))
        return compiled

    def _keywords(self, device: torch.device) -> dict[str, Any]:
        """The constants and the compiler's options. From Triton 3.10, fused multiply-adds have to be asked for."""
        options = {"num_warps": max(self.threads // hardware(device).warp_size, 1), "enable_fp_fusion": True}
        return self.constants | options | ({"maxnreg": self.registers} if on_nvidia() else {})

    def _compiled(self, index: int, tensors: Sequence[Any], addresses: Sequence[int | None]) -> Any:
        kinds = [a if a is None else (t.dtype, not a % VECTOR_BYTES) for t, a in zip(tensors, addresses, strict=True)]
        small = () if on_nvidia() else _fit_buffers(tensors)
        mode = _RUNTIME.debug, _COMPILATION.instrumentation_mode
        key = (index, mode, self.threads, self.registers, *kinds, *small, *self.constants.values())
        compiled = self.kernel.compiled.get(key)
        if compiled is None:
            keywords = self._keywords(tensors[0].device)
            compiled = self.kernel.jitted.run(*tensors, *self.scalars, grid=self.grid, warmup=True, **keywords)
            self.kernel.compiled[key] = compiled
        return compiled


class Series:
    """Several launches in a row, on tensors with these names. It keeps no tensor.

    Every call must pass the same dtypes, and None in the same places. A usual call then runs the same compiled code as
    the last, so it skips the search for that code. A call is usual if its tensors are aligned and on the current
    device, and Triton is not being debugged, instrumented or profiled.
    """

    def __init__(self, names: Sequence[str], *launches: Prepared) -> None:
        places = [*names, None]
        self._launches = [(launch, operator.itemgetter(*map(places.index, launch.sources))) for launch in launches]
        self._usual: dict[int, tuple] = {}  # by device

    def __call__(self, *tensors: Any) -> None:
        addresses = [None if tensor is None else tensor.data_ptr() for tensor in tensors]
        index = tensors[0].get_device()
        usual = not (
            INTERPRETED
            or direct_launch_failure
            or functools.reduce(operator.or_, filter(None, addresses), 0) % VECTOR_BYTES
            or (index >= 0 and index != torch.cuda.current_device())
            or _RUNTIME.debug
            or _COMPILATION.instrumentation_mode
            or getattr(_RUNTIME.launch_enter_hook, "calls", _RUNTIME.launch_enter_hook)  # a chain, a function or None
            or getattr(_RUNTIME.launch_exit_hook, "calls", _RUNTIME.launch_exit_hook)
            or not (on_nvidia() or all(_fit_buffers(tensors)))
        )
        if usual and index in self._usual:
            current_stream, runs = self._usual[index]
            stream = current_stream(index)
            addresses.append(None)
            for run, (x, y, z), function, metadata, pick, rest in runs:
                run(x, y, z, stream, function, metadata, None, None, None, *pick(addresses), *rest)
            return
        kernels = [launch(*pick((*tensors, None))) for launch, pick in self._launches]
        if usual and all(kernels):  # a tool that replaces `Prepared.__call__` returns None, so as to see every call
            runs = [
                (kernel.run, launch.grid, kernel.function, kernel.packed_metadata, pick, launch.rest)
                for kernel, (launch, pick) in zip(kernels, self._launches, strict=True)
            ]
            self._usual[index] = driver.active.get_current_stream, runs


@device_function
def widened(values: tl.tensor) -> tl.tensor:
    """In the dtype that arithmetic is done in: float64 for float64, otherwise float32."""
    return values.to(tl.float64 if values.dtype == tl.float64 else tl.float32)


@device_function
def laid_out_like(values: tl.tensor, loaded: tl.tensor) -> tl.tensor:
    """`values`, held by the same threads as the floats `loaded`.

    Triton may choose other threads for what does not depend on a load, and then move it through shared memory. This
    comparison adds such a dependence. It is always false, so LLVM removes it.
    """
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
    """Rounds n down to a multiple of FACTOR. If n already is one, this just lets the compiler know."""
    return n // FACTOR * FACTOR
