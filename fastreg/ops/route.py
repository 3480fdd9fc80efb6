"""The rules and thresholds that decide where a call runs.

A call goes one of three ways. A kernel runs it; or torch does the arithmetic, on random numbers that the kernel draws;
or torch does it all. Only the last gives different random numbers. So choosing it must not depend on anything that can
differ between a forward pass and its recomputation: gradient mode, hooks, dispatch modes or compilers.
"""

import functools
import importlib
import importlib.util
import math
import os
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fastreg import torch_internals as internals
from fastreg.ops.layout import memory_format
from fastreg_kernels.chain import Chain
from fastreg_kernels.depthwise import Depthwise

BACKENDS = ("auto", "numba", "triton", "torch")
KERNEL_BACKENDS = ("numba", "triton")
FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)

# Forward and backward on a kernel cost the host about 60 µs, launches included. An H100 moves this many bytes in that
# time: see docs/gpu.md.
HOST_BYTES = 180 * 10**6
_SHARED_MASK_BYTES = 8 << 20  # below it torch's one multiplication is faster, as it needs no Python in backward
_FEW_DECISIONS = 16384  # a shared mask with more decisions is a sizeable second tensor for torch to read and keep
_SMALL_PLANE = 64  # elements of one channel's map, in a GroupNorm
_FEW_CHANNELS = 16  # with fewer, the channels-last depthwise kernel moves one element at a time
_COMPILED_CHAIN_BYTES = 3 << 20  # Inductor's code is used below it, as a registered op costs tens of µs a call
_FEW_QUERIES = 16  # the attention kernel works on vectors of this many queries

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_HAS_ONLY_AVX2 = torch.backends.cpu.get_cpu_capability() == "AVX2"
_HAS_TRITON = importlib.util.find_spec("triton") is not None


class BackendError(RuntimeError):
    """A forced backend has no kernel for this call."""


class Route(NamedTuple):
    """Which backend draws the random numbers and, if `reason` is set, why torch and not its kernel does the rest."""

    backend: str  # whose random numbers: "numba", "triton" or "torch"
    reason: str | None = None  # why torch does the arithmetic, if it does


def _torch_computes(reason: str) -> Route:
    """The route on a CPU where torch does the arithmetic, and the kernel still draws any random numbers."""
    return Route("numba", reason)


def _checked(name: str, source: str) -> str:
    if name not in BACKENDS:
        raise ValueError(f"{source} must be one of {', '.join(BACKENDS)}, but got {name!r}")
    return name


requested = _checked(os.environ.get("FASTREG_BACKEND") or "auto", "FASTREG_BACKEND")
_open_blocks = {object(): requested}  # in the order in which they were entered
_lock = threading.Lock()


@contextmanager
def backend(name: str) -> Iterator[None]:
    """Run fastreg's ops on "auto", "numba", "triton" or "torch" inside the block.

    A forced "numba" or "triton" runs that kernel or raises BackendError. Like torch's own backend flags the choice
    holds for the whole process, so that autograd's threads see it too. The latest block that is still open counts.
    """
    global requested
    block = object()
    with _lock:
        requested = _open_blocks[block] = _checked(name, "backend")
    try:
        yield
    finally:
        with _lock:
            del _open_blocks[block]
            requested = next(reversed(_open_blocks.values()))


@functools.cache
def kernels(name: str, module: str) -> ModuleType:
    """A backend's launchers, imported at first use so that `import fastreg` loads neither Numba nor Triton."""
    return importlib.import_module(f"fastreg_kernels.{'cpu' if name == 'numba' else 'gpu'}.{module}")


def certainly(condition: Any) -> bool:
    """`bool(condition)` for a test of sizes. A symbolic size that depends on the data gives False, not an error."""
    if isinstance(condition, torch.SymBool):
        return torch.fx.experimental.symbolic_shapes.guard_or_false(condition)
    return bool(condition)


def is_traced(tensor: Tensor) -> bool:
    """Whether this is a compiler's fake or functional tensor, whose values cannot be read."""
    return type(tensor) in internals.TRACED_TENSORS


def captured() -> bool:
    """Whether the model is being exported or traced into a program that has to run without fastreg."""
    return internals.exporting() or (not torch.compiler.is_dynamo_compiling() and internals.is_tracing())


def intercepted() -> bool:
    """Whether a compiler, tracer, dispatch mode or transform is active. Tensors made then must not be cached."""
    return torch.compiler.is_dynamo_compiling() or internals.torch_is_watched()


# Rules for which backend draws the random numbers


@functools.cache
def _numba_obstacle() -> str | None:
    if reason := kernels("numba", "support").obstacle():
        warnings.warn(f"fastreg has no CPU kernels, and uses torch's ops: {reason}", RuntimeWarning, stacklevel=2)
    return reason


@functools.cache
def _warn_of(device: torch.device, reason: str) -> None:
    warnings.warn(f"fastreg has no kernels for {device}, and uses torch's ops: {reason}", RuntimeWarning, stacklevel=2)


def _triton_obstacle(asked: str, device: torch.device) -> str | None:
    reason: str | None
    if not _HAS_TRITON:
        reason = "Triton is not installed"
    elif device.type == "cuda":
        reason = kernels("triton", "support").obstacle(device)
    else:
        interpreted = device.type in ("cpu", "meta") and kernels("triton", "support").takes_host_tensors()
        reason = None if interpreted else f"there is no Triton kernel for {device}"
    if reason and asked == "auto":
        _warn_of(device, reason)
    return reason


def _is_foreign(tensor: Tensor) -> bool:
    """Whether the tensor cannot be combined with a plain tensor of random numbers, as a nested one or a DTensor."""
    if tensor.is_nested or tensor.layout != torch.strided:
        return True
    if is_traced(tensor):
        return not internals.modes_are_active()
    return isinstance(tensor, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def for_device(asked: str, device: torch.device) -> Route:
    if asked == "torch":
        return Route("torch", "the torch backend is selected")
    if asked == "triton" or (device.type == "cuda" and asked == "auto"):
        reason = _triton_obstacle(asked, device)
        return Route("torch" if reason else "triton", reason)
    reason = _numba_obstacle() if device.type == "cpu" else f"there is no kernel for {device}"
    return Route("torch" if reason else "numba", reason)


def for_tensors(asked: str, tensors: Sequence[Tensor], dtypes: Sequence[torch.dtype]) -> Route:
    """The route for these tensors if the backend `asked` is requested. The first gives the device and the dtype."""
    if captured():
        return Route("torch", "the model is being exported or traced")
    if any(map(_is_foreign, tensors)):
        return Route("torch", "the tensor's values are not in plain strided memory")
    if tensors[0].dtype not in dtypes:
        return Route("torch", f"there is no kernel for {tensors[0].dtype}")
    return for_device(asked, tensors[0].device)


def has_attention_kernel(query: Tensor) -> bool:
    """Only the CPU has one. On a GPU torch's attention fuses dropout itself, and runs even under a forced backend."""
    return query.is_cpu and requested in ("auto", "numba") and not captured()


# Rules for whether the kernel or torch does the arithmetic


def is_thin_subclass(tensor: Tensor) -> bool:
    """Whether it is a plain tensor under a subclass that acts only through `__torch_function__`."""
    return type(tensor) not in _PLAIN_TYPES and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__


def dual(tensors: Sequence[Tensor]) -> str | None:
    if not internals.duals_may_exist() or torch.is_inference_mode_enabled():
        return None
    found = any(not is_traced(t) and forward_ad.unpack_dual(t).tangent is not None for t in tensors)
    return "a tensor has a forward-mode derivative" if found else None


def unreadable(tensors: Sequence[Tensor]) -> str | None:
    """Why a kernel cannot work on these tensors' memory, or None if it can."""
    if internals.transforms_are_active():
        return "a torch.func transform is active"
    for tensor in tensors:
        if type(tensor) not in _PLAIN_TYPES and not is_traced(tensor):
            return f"{type(tensor).__name__} is not a plain tensor"
        try:
            if tensor.is_neg() or internals.is_zero_tensor(tensor) or tensor.untyped_storage() is None:
                return "the tensor's values are not in its memory"
        except RuntimeError:  # batched and sparse tensors have no storage
            return "the tensor's values are not in plain strided memory"
    return None


# Rules for where "auto" prefers torch, because it is faster than the kernel


def torchs_passes(chain: Chain) -> float:
    """How many times torch's own ops read or write a tensor of the input's size, forward and backward."""
    activations = bool(chain.pre) + bool(chain.post)
    return 8 * bool(chain.norm) + 5 * activations + 3 * chain.residual + 4 * (chain.drop_path + bool(chain.window))


def _small_on_gpu(x: Tensor, passes: float) -> Route | None:
    """Routes small CUDA inputs to torch. A kernel's overhead on the host is hidden only if torch's ops would keep the
    GPU busy for longer. Under CUDA graphs there is no such overhead, so the kernel always runs.
    """
    limit = HOST_BYTES / max(passes, 1)
    if not x.is_cuda or (is_traced(x) and internals.inductor_captures_cuda_graphs()):
        return None
    if certainly(x.numel() * x.element_size() < int(limit)):
        return Route("torch", f"the input is under {limit / 10**6:.0f} MB, where a GPU waits for launches")
    return None


def for_noise(x: Tensor) -> Route | None:
    return _small_on_gpu(x, passes=4.5)


def for_shared_mask(x: Tensor, axes: int, kind: str) -> Route | None:
    if not x.is_cpu:
        return _small_on_gpu(x, passes=4)
    few = kind == "dropout" and certainly(math.prod(x.shape[:axes]) <= _FEW_DECISIONS)
    small = x.element_size() >= 4 and certainly(x.numel() * x.element_size() < _SHARED_MASK_BYTES)
    return _torch_computes("torch multiplies as fast") if few and small else None


def for_depthwise(x: Tensor, depthwise: Depthwise, channels_last: bool) -> Route | None:
    measures = "batch" in (depthwise.head_norm, depthwise.tail_norm)
    if channels_last and not measures and x.dtype == torch.float32 and certainly(x.shape[1] < _FEW_CHANNELS):
        return _torch_computes("with few channels and no batch statistics, torch's convolution is faster")
    return None


def _has_small_planes(x: Tensor, chain: Chain) -> bool:
    """GroupNorm's kernel has a fixed cost per channel, so torch is faster on small maps. With noise, torch is slow
    enough that only tiny samples favour it."""
    contiguous = memory_format(x) == torch.contiguous_format
    return contiguous and certainly(math.prod(x.shape[1 if chain.noise else 2 :]) < _SMALL_PLANE)


def for_chain(x: Tensor, chain: Chain, synchronised: bool) -> Route | None:
    if x.is_cpu and chain.groups and _has_small_planes(x, chain):
        return _torch_computes("torch's GroupNorm is faster on small contiguous maps")
    if chain.noise:
        return for_noise(x)  # the rule for a lone dropout, so that fusing does not change the random numbers
    if synchronised or (chain.masked and not x.is_cpu):  # in torch's ops these take dozens of launches
        return None
    if not x.is_cpu:
        return _small_on_gpu(x, torchs_passes(chain))
    return _for_compiled_chain(x, chain) if is_traced(x) else None


def _for_compiled_chain(x: Tensor, chain: Chain) -> Route | None:
    if chain.norm == "batch" and chain.momentum is None:  # the reference would have to read num_batches_tracked
        return None
    if torch.is_grad_enabled() and (chain.pre or chain.post or chain.window):  # Inductor is slow to save their masks
        return None
    # In inference without statistics or a pool the chain is pointwise. Inductor is as fast at that for any size, and
    # may fuse it with its neighbours.
    pointwise = not (torch.is_grad_enabled() or chain.window or chain.measures())
    small = x.numel() * x.element_size() < _COMPILED_CHAIN_BYTES
    if pointwise or torch.fx.experimental.symbolic_shapes.statically_known_true(small):
        return _torch_computes("the compiler's own code is as fast")
    return None


def torch_attends_faster(query: Tensor) -> bool:
    """Whether to use torch's attention where there is no dropout, as it then has a tiled kernel too.

    The exception is half precision with only AVX2, where fastreg's is several times faster. Other processors may
    multiply halves in hardware, which torch uses.
    """
    slow_halves = _HAS_ONLY_AVX2 and query.element_size() == 2
    return requested == "auto" and not (slow_halves and certainly(query.shape[-2] >= _FEW_QUERIES))
