"""Chooses what runs an op: a Numba kernel, a Triton kernel or the plain-torch reference."""

import functools
import importlib
import importlib.util
import os
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

import torch
from torch import Tensor
from torch._C._dynamo.guards import _empty_strided_cpu  # type: ignore[attr-defined]
from torch.autograd import forward_ad

BACKENDS = ("auto", "numba", "triton", "torch")
FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)

_LAUNCH_BOUND_BYTES = 1 << 20  # a GPU moves this in under a microsecond, and a launch from Python takes ten
_SEEDS = 2**63 - 1
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_HAS_TRITON = importlib.util.find_spec("triton") is not None
_functorch_is_active, _is_tracing = torch._C._are_functorch_transforms_active, torch._C._is_tracing
_dispatch_modes, _function_modes = torch._C._len_torch_dispatch_stack, torch._C._len_torch_function_stack


class BackendError(RuntimeError):
    """A forced backend has no kernel for this call."""


def _checked(name: str, source: str) -> str:
    if name not in BACKENDS:
        raise ValueError(f"{source} must be one of {', '.join(BACKENDS)}, but got {name!r}")
    return name


requested = _checked(os.environ.get("FASTREG_BACKEND") or "auto", "FASTREG_BACKEND")


@contextmanager
def backend(name: str) -> Iterator[None]:
    """Run fastreg's ops on "auto", "numba", "triton" or "torch" inside the block.

    A forced "numba" or "triton" runs that kernel or raises BackendError. Like torch's own backend flags the choice
    holds for the whole process, so that autograd's threads see it too.
    """
    global requested
    previous, requested = requested, _checked(name, "backend")
    try:
        yield
    finally:
        requested = previous


@functools.cache
def kernels(name: str, module: str) -> ModuleType:
    """A backend's launchers, imported at first use so that `import fastreg` loads neither Numba nor Triton."""
    return importlib.import_module(f"fastreg_kernels.{'cpu' if name == 'numba' else 'gpu'}.{module}")


def _holds_values(tensor: Tensor) -> bool:
    try:
        # Autograd's zero tensors and freed shards have a null pointer.
        return not tensor.is_neg() and bool(tensor.data_ptr() or tensor.is_meta or not tensor.numel())
    except RuntimeError:  # sparse, batched and lazy tensors have none
        return False


def exporting() -> bool:
    # Not is_exporting(), which torch 2.11 answers with True under any torch.compile.
    return torch.compiler._is_exporting_flag


def intercepted(compiling: bool = False) -> str | None:
    """Why torch has to see every op just now, or None if it need not."""
    if _functorch_is_active():
        return "a torch.func transform is active"
    if forward_ad._current_level >= 0:
        return "forward-mode differentiation is active"
    if compiling:
        return "the model is being exported" if exporting() else None
    if (
        _is_tracing()
        or _dispatch_modes()
        or (_function_modes() and torch._ops._len_torch_dispatch_stack_pre_dispatch())
    ):
        return "the model is being traced"
    return None


def opaque(*tensors: Tensor | None) -> str | None:
    """Why a kernel cannot work on these tensors' memory, or None if it can."""
    compiling = torch.compiler.is_compiling()
    if reason := intercepted(compiling):
        return reason
    for tensor in tensors:
        if tensor is None:
            continue
        if type(tensor) not in _PLAIN_TYPES:
            return f"{type(tensor).__name__} is not a plain tensor"
        if tensor.is_nested or not (tensor.layout == torch.strided if compiling else _holds_values(tensor)):
            return "the tensor's values are not in plain strided memory"
    return None


def route(x: Tensor, *others: Tensor | None, dtypes: tuple[torch.dtype, ...] = FLOATS) -> tuple[str, str | None]:
    """The backend for a call on these tensors, and the reason if that is "torch"."""
    if requested == "torch":
        return "torch", "the torch backend is selected"
    reason = opaque(x, *others)
    if reason:
        return "torch", reason
    if x.dtype not in dtypes:
        return "torch", f"there is no kernel for {x.dtype}"
    device = x.device
    for other in others:
        if other is not None and other.device != device:
            return "torch", f"the tensors are on both {device} and {other.device}"
    if requested == "triton" or (x.is_cuda and requested == "auto"):
        # Forced, Triton also takes CPU and meta tensors: its interpreter and offline compilation use them.
        if _HAS_TRITON and (x.is_cuda or x.is_cpu or x.is_meta):
            return "triton", None
        return "torch", f"there is no Triton kernel for {device}" if _HAS_TRITON else "Triton is not installed"
    return ("numba", None) if x.is_cpu else ("torch", f"there is no kernel for {device}")


def launch_bound(x: Tensor) -> bool:
    """Whether x is so small, for a GPU, that "auto" prefers torch's cheaper launches to dropout and chain kernels."""
    return x.is_cuda and requested == "auto" and not torch.compiler.is_compiling() and x.nbytes < _LAUNCH_BOUND_BYTES


def compiler_is_faster(x: Tensor, limit: int) -> bool:
    """Whether "auto" leaves an op to the compiler, as x is on the CPU and known to be under `limit` bytes. A registered
    op costs some 50 µs a call."""
    small = x.numel() * x.element_size() < limit
    return requested == "auto" and x.is_cpu and torch.fx.experimental.symbolic_shapes.statically_known_true(small)


def forced() -> bool:
    """Whether a kernel backend was asked for by name."""
    return requested in ("numba", "triton")


def allow_reference(reason: str | None) -> None:
    """Call before falling back to torch: raises if a kernel backend is forced."""
    if forced():
        raise BackendError(f"the {requested} backend cannot run this call: {reason}")


def select(x: Tensor, *others: Tensor | None, dtypes: tuple[torch.dtype, ...] = FLOATS) -> str:
    """The backend for a call: "numba", "triton", or "torch" where a fallback is allowed."""
    name, reason = route(x, *others, dtypes=dtypes)
    if reason:
        allow_reference(reason)
    return name


def draw_seed(x: Tensor) -> Tensor:
    """A Philox key from torch's generator for x's device. It stays on the device, so graph replays get fresh ones."""
    if x.is_cpu and not torch.compiler.is_compiling():  # the same number, sooner
        return _empty_strided_cpu((1,), (1,), torch.int64).random_(_SEEDS)
    return torch.randint(_SEEDS, (1,), dtype=torch.int64, device=x.device)
