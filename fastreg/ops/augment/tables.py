"""Small tables on the device. They are copied there once, and outlive any CUDA graph that reads them."""

import functools

import numpy as np
import torch
from torch import Tensor

from fastreg.ops import route

_captured: dict[int, Tensor] = {}


def _kept(tensor: Tensor) -> Tensor:
    if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
        _captured[id(tensor)] = tensor
    return tensor


def kept_for_replay(tensor: Tensor) -> Tensor:
    """Keeps the tensor alive for good if a CUDA graph is being captured, since every replay will read its memory."""
    return tensor if torch.compiler.is_compiling() else _kept(tensor)


@functools.lru_cache(maxsize=256)
def _uploaded(values: tuple, dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.from_numpy(np.array(values)).to(device, dtype)  # NumPy reads nested tuples faster


def resident(values: tuple, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The values as a cached tensor on the device, for a launch. Callers share it, so none may write to it."""
    return _kept(_uploaded(values, dtype, device))


def uploaded(values: tuple, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Like `resident`, for code that may be traced. A trace's tensors must not be cached, so it gets a new one."""
    return torch.tensor(values, dtype=dtype, device=device) if route.intercepted() else resident(values, dtype, device)
