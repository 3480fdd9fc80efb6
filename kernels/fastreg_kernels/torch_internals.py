"""The private names of torch that the kernels use. The allocator has a public fallback."""

import pkgutil

import torch
from torch import Tensor

ALLOCATOR = "torch._C._dynamo.guards:_empty_strided_cpu"

try:  # Inductor's allocator, at half the cost of the public one
    empty_strided_cpu = pkgutil.resolve_name(ALLOCATOR)
    empty_strided_cpu((1,), (1,), torch.int64)  # a changed signature counts as a lost name
except (ImportError, AttributeError, TypeError):

    def empty_strided_cpu(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")


def extension_file() -> str:
    """The path of torch's extension module. If that fails, `cpu.support` reports that there are no CPU kernels."""
    return str(torch._C.__file__)
