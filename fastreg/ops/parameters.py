"""Which dtype a kernel takes a layer's parameters in."""

from collections.abc import Iterable

import torch
from torch import Tensor


def first_dtype(tensors: Iterable[Tensor | None], default: torch.dtype) -> torch.dtype:
    return next((tensor.dtype for tensor in tensors if tensor is not None), default)


def parameter_dtype(dtype: torch.dtype, tensors: Iterable[Tensor | None], mixes: bool = True) -> torch.dtype:
    """The dtype that all of a layer's parameters must have: the input's `dtype`, or float32 beside a half-precision
    input if torch allows that (`mixes`).
    """
    return torch.float32 if mixes and dtype.itemsize == 2 and first_dtype(tensors, dtype) == torch.float32 else dtype
