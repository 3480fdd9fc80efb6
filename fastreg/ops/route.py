"""What runs where: every rule and threshold.

A call goes one of three ways. A kernel runs it; or torch does the arithmetic, on random numbers that the kernel draws;
or torch does it all. Only the last gives other numbers, so nothing that can change between a forward pass and its
recomputation leads to it: not gradient mode, hooks, dispatch modes or compilers.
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
from fastreg.ops.layout import dense_strides, memory_format, sharing
from fastreg_kernels.chain import Chain
from fastreg_kernels.depthwise import Depthwise

BACKENDS = ("auto", "numba", "triton", "torch")
KERNEL_BACKENDS = ("numba", "triton")
FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)

# From this size on, torch's ops keep an H100 busy for longer than the host takes over a kernel's step: see docs/gpu.md.
GPU_BYTES = 64 * 10**6
_GPU_MASK_BYTES = 90 * 10**6  # of a shared mask, which takes more launches and saves no pass
_SHARED_MASK_BYTES = 8 << 20  # below it torch's one multiplication is as fast, and needs no Python in backward
_BFLOAT16_MASK_BYTES = 2 << 20  # the same where torch's arithmetic is slow
_COMPILED_CHAIN_BYTES = 3 << 20  # a registered op costs some 50 µs a call
_LONE_NORM_BYTES = 6 << 20  # below it torch's own norm runs in cache, and a kernel saves less than its Python costs
_NARROW_NORM, _WIDE_NORM = 32, 1 << 18  # values to a mean. Torch pays for each mean, and gives it to one thread
_NARROW_ROW = 16  # elements: the CPU kernel would piece each vector's decisions together from several rows
_FEW_CHANNELS = 16  # below it the depthwise kernel moves single elements
_SMALL_PLANE, _SMALL_LONE_PLANE = 64, 256  # elements, of a GroupNorm among other steps and alone
_SMALL_POOLED_PLANE = 36  # elements. The kernel evaluates all nine taps of a window, inside the map or not
FEW_DECISIONS = 16384
_FEW_QUERIES, _FEW_SCORES = 16, 1 << 16  # a vector of attention's kernel holds 16 queries

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_HAS_ONLY_AVX2 = torch.backends.cpu.get_cpu_capability() == "AVX2"
_HAS_TRITON = importlib.util.find_spec("triton") is not None


class BackendError(RuntimeError):
    """A forced backend has no kernel for this call."""


class Route(NamedTuple):
    backend: str  # whose random numbers: "numba", "triton" or "torch"
    reason: str | None = None  # why torch does the arithmetic, if it does


_TORCHS_NORM = Route("numba", "with no step beside it, torch's norm is as fast at this size")


def _checked(name: str, source: str) -> str:
    if name not in BACKENDS:
        raise ValueError(f"{source} must be one of {', '.join(BACKENDS)}, but got {name!r}")
    return name


requested = _checked(os.environ.get("FASTREG_BACKEND") or "auto", "FASTREG_BACKEND")
_open_blocks = {object(): requested}  # in the order in which they were entered
_lock = threading.Lock()
plans_are_watched = False  # by `explain` or `compare`, which have to see every call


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
    """A test of sizes, which counts as false where a compiler finds that it depends on the data."""
    if isinstance(condition, torch.SymBool):
        return torch.fx.experimental.symbolic_shapes.guard_or_false(condition)
    return bool(condition)


def is_traced(tensor: Tensor) -> bool:
    """Whether it is a compiler's stand-in, which has no values."""
    return type(tensor) in internals.TRACED_TENSORS


def captured() -> bool:
    """Whether the model is being exported or traced into a program that has to run without fastreg."""
    return internals.exporting() or torch.jit.is_tracing()


def intercepted() -> bool:
    """Whether something other than the tensors has a say in the route, or may keep what a call makes."""
    return torch.compiler.is_dynamo_compiling() or internals.torch_is_watched()


# Whose random numbers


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
    """Whether it cannot be combined with a plain tensor of random numbers."""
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
    """The backend that serves such tensors. The first gives the device and the dtype."""
    if captured():
        return Route("torch", "the model is being exported or traced")
    if any(map(_is_foreign, tensors)):
        return Route("torch", "the tensor's values are not in plain strided memory")
    if tensors[0].dtype not in dtypes:
        return Route("torch", f"there is no kernel for {tensors[0].dtype}")
    return for_device(asked, tensors[0].device)


def has_attention_kernel(query: Tensor) -> bool:
    """Elsewhere torch's own kernels fuse dropout, so attention is torch's even under a forced backend."""
    return query.is_cpu and requested in ("auto", "numba") and not captured()


# Who does the arithmetic


def is_veneered(tensor: Tensor) -> bool:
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
        except RuntimeError:  # batched and sparse tensors have none
            return "the tensor's values are not in plain strided memory"
    return None


# Where "auto" finds torch faster than a kernel that could run


def _small_on_gpu(x: Tensor, limit: int = GPU_BYTES) -> Route | None:
    if x.is_cuda and certainly(x.numel() * x.element_size() < limit):
        return Route("torch", f"the input is under {limit // 10**6} MB, where a GPU waits for launches")
    return None


def may_skip_planning(x: Any) -> bool:
    """Whether a layer may ask a rule about x by itself. Planning would cost a tenth of a small step in torch."""
    if intercepted() or plans_are_watched or requested != "auto":
        return False
    return type(x) is Tensor and x.layout == torch.strided and not x.is_nested


def plainly_small_on_gpu(x: Any) -> bool:
    """Whether the rules below are sure to hand x to torch."""
    return type(x) is Tensor and x.is_cuda and may_skip_planning(x) and x.nbytes < GPU_BYTES


def for_lone_norm(x: Tensor, width: int) -> Route | None:
    """A LayerNorm or GroupNorm with no other step, and `width` values to each mean."""
    usual = x.is_cpu and x.dtype in (torch.float32, torch.float64) and not is_traced(x)
    return _TORCHS_NORM if usual and x.nbytes < _LONE_NORM_BYTES and _NARROW_NORM <= width < _WIDE_NORM else None


def for_lone_group_norm(x: Tensor, groups: int) -> Route | None:
    """Torch's code for channels last loses the variance at a large mean."""
    if is_traced(x) or len(strides := x.stride()) < 2 or (len(strides) > 3 and strides[1] <= strides[-1]):
        return None
    return for_lone_norm(x, x.numel() // (x.size(0) * groups or 1))


def for_noise(x: Tensor) -> Route | None:
    return _small_on_gpu(x)


def for_shared_mask(x: Tensor, axes: int, kind: str) -> Route | None:
    if not x.is_cpu:
        return _small_on_gpu(x, _GPU_MASK_BYTES)
    if kind != "dropout" or not certainly(math.prod(x.shape[:axes]) <= FEW_DECISIONS):
        return None
    limit = _BFLOAT16_MASK_BYTES if x.dtype == torch.bfloat16 else _SHARED_MASK_BYTES
    if certainly(x.numel() * x.element_size() < limit):
        return Route("numba", "torch multiplies as fast")
    if x.stride() != dense_strides(x):
        return Route("numba", "the kernel would first copy the input")
    shared = sharing(x.shape, x.stride(), axes)
    return Route("numba", "its rows are narrow") if shared is None or 1 < shared.inner < _NARROW_ROW else None


def for_depthwise(x: Tensor, depthwise: Depthwise, channels_last: bool) -> Route | None:
    norms = depthwise.head_norm, depthwise.tail_norm
    if "batch" in norms or x.dtype != torch.float32 or x.dim() != 4:
        return None
    if certainly(x.shape[1] < _FEW_CHANNELS):
        return Route("numba", "with few channels and no batch statistics, torch's convolution is as fast")
    if channels_last and depthwise.size == 3 and depthwise.stride == 2 and not any(norms):
        return Route("numba", "without a norm beside it, torch's convolution is as fast")
    return None


def _for_group_norm(x: Tensor, chain: Chain) -> Route | None:
    """The kernel pays for each plane. Beside torch's slow noise, only what it pays for each sample shows."""
    if memory_format(x) != torch.contiguous_format:  # see `for_lone_group_norm`
        return None
    fused = chain.pre or chain.post or chain.residual or chain.window or chain.drop_path or chain.noise
    if certainly(math.prod(x.shape[1 if chain.noise else 2 :]) < (_SMALL_PLANE if fused else _SMALL_LONE_PLANE)):
        return Route("numba", "torch's GroupNorm is faster on small contiguous maps")
    return None if fused else for_lone_group_norm(x, chain.groups)


def for_chain(x: Tensor, chain: Chain, synchronised: bool) -> Route | None:
    if x.is_cpu and chain.groups and (preferred := _for_group_norm(x, chain)):
        return preferred
    if chain.noise:
        return for_noise(x)  # so that fused and unfused layers draw alike
    if synchronised or (chain.masked and not x.is_cpu):  # their references take dozens of launches
        return None
    if not x.is_cpu:
        return _small_on_gpu(x)
    if is_traced(x) and chain.norm == "batch" and chain.momentum is None:  # the reference would read the counter
        return None
    if chain.window == 3 and certainly(math.prod(x.shape[2:]) < _SMALL_POOLED_PLANE):
        return Route("numba", "torch's 3x3 pool is faster on maps this small")
    if not is_traced(x):
        return None
    if torch.is_grad_enabled() and (chain.pre or chain.post or chain.window):  # Inductor stores their masks slowly
        return None
    # One pointwise pass is no slower at any size, and may join its neighbours.
    pointwise = not (torch.is_grad_enabled() or chain.window or chain.measures())
    small = x.numel() * x.element_size() < _COMPILED_CHAIN_BYTES
    if pointwise or torch.fx.experimental.symbolic_shapes.statically_known_true(small):
        return Route("numba", "the compiler's own code is as fast")
    return None


def torch_attends_faster(query: Tensor, key: Tensor) -> bool:
    """Without dropout, where torch has a tiled kernel too. With AVX2 ours is a little faster in float32, and several
    times in halves. Other processors may multiply halves in hardware, which torch uses."""
    filled = certainly(query.shape[-2] >= _FEW_QUERIES)
    large = filled and certainly(math.prod(query.shape[:-1]) * key.shape[-2] >= _FEW_SCORES)
    return requested == "auto" and not (_HAS_ONLY_AVX2 and large)
