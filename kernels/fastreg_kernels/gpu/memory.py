"""Allocates outputs and scratch space, through torch's caching allocator."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor


def scratch(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Callable[[], Tensor]:
    """An allocator of scratch space. Launches call it each time, so that no two streams or CUDA graphs share any."""
    return allocator(torch.empty(shape, dtype=dtype, device="meta"), device)


def allocator(like: Tensor, device: torch.device) -> Callable[[], Tensor]:
    """Makes uninitialised tensors on the device, with the shape, dense strides and dtype of `like`."""
    return functools.partial(torch.empty_strided, like.shape, like.stride(), dtype=like.dtype, device=device)
