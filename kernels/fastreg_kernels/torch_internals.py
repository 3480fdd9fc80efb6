"""The private names of torch that the kernels use. The allocator has a public fallback."""

import torch
from torch import Tensor

try:  # Inductor's allocator, at half the cost of the public one
    from torch._C._dynamo.guards import _empty_strided_cpu as empty_strided_cpu  # type: ignore[attr-defined]
except ImportError:

    def empty_strided_cpu(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")


def extension_file() -> str:
    """That of torch's extension module. Without it `cpu.support` reports that there are no CPU kernels."""
    return str(torch._C.__file__)
