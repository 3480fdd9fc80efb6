"""Allocates outputs, through torch's caching allocator."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor


def allocator(like: Tensor, device: torch.device) -> Callable[[], Tensor]:
    """Makes uninitialised tensors on the device, with the shape, dense strides and dtype of `like`."""
    return functools.partial(torch.empty_strided, like.shape, like.stride(), dtype=like.dtype, device=device)
