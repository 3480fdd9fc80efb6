"""Makes a batch of patches from volumes, by steps whose random parameters have been drawn."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastreg import torch_internals as internals
from fastreg.ops import route
from fastreg.ops.augment import volume_reference as reference
from fastreg.ops.augment.lists import check_storage, kernel_backend
from fastreg_kernels.volume import Warp

VOLUME_DTYPES = (torch.uint8, torch.int16, torch.uint16, torch.int32, *route.FLOATS)


class Channel(NamedTuple):
    """One channel's intensity steps. The gather writes gain * x + shift. Each of the later `steps` is the name of a
    function in `fastreg_kernels.volume`, followed by its arguments.
    """

    gain: float
    shift: float
    steps: list[tuple[Any, ...]]


class Patch(NamedTuple):
    x: Tensor  # [C, D, H, W]
    labels: Tensor | None  # [any, D, H, W], in an integer dtype
    warp: Warp
    channels: list[Channel]


class Output(NamedTuple):
    size: tuple[int, int, int]
    dtype: torch.dtype
    cval: float
    mask_fill: int


def _later_steps(implementation: Any, y: Tensor, channel: Channel) -> Tensor:
    for name, *arguments in channel.steps:
        y = getattr(implementation, name)(y, *arguments)
    return y


def _in_torch(patch: Patch, out: Output) -> tuple[Tensor, Tensor | None]:
    working = torch.float64 if torch.float64 in (patch.x.dtype, out.dtype) else torch.float32
    like = torch.empty(0, dtype=working, device=patch.x.device)
    position, filled = reference.positions(patch.warp, patch.x.shape[1:], out.size, like)
    read: Callable[..., Tensor] = reference.nearest if patch.warp.exact else reference.trilinear
    gathered = torch.where(filled, out.cval, read(patch.x, position).to(working))
    channels = zip(gathered, patch.channels, strict=True)
    y = torch.stack([_later_steps(reference, x * channel.gain + channel.shift, channel) for x, channel in channels])
    labels = (
        None if patch.labels is None else reference.nearest(patch.labels, position).masked_fill(filled, out.mask_fill)
    )
    return y.to(out.dtype).contiguous(), labels


def _on_kernels(patches: Sequence[Patch], out: Output) -> tuple[Tensor, Tensor | None]:
    kernels, memory, first = route.kernels("numba", "volume"), route.kernels("numba", "memory"), patches[0]

    def allocate(like: Tensor, dtype: torch.dtype) -> Tensor:
        return memory.prefer_huge_pages(like.new_empty(len(patches), len(like), *out.size, dtype=dtype))

    y = allocate(first.x, out.dtype)
    masks = None if first.labels is None else allocate(first.labels, first.labels.dtype)
    scratch = None if out.dtype == torch.float32 else y.new_empty(out.size, dtype=torch.float32)
    for n, patch in enumerate(patches):
        for c, channel in enumerate(patch.channels):
            values = y[n, c] if scratch is None else scratch
            kernels.sample(patch.x[c], patch.warp, out.cval, channel.gain, channel.shift, values)
            _later_steps(kernels, values, channel)
            if scratch is not None:
                y[n, c] = scratch
        if masks is not None and patch.labels is not None:
            for labels, followed in zip(patch.labels, masks[n], strict=True):
                kernels.follow(labels, patch.warp, out.mask_fill, followed)
    return y, masks


def backend_for(tensors: Sequence[Tensor], dtype: torch.dtype) -> str:
    """Whether "numba" or "torch" makes patches of this dtype from these volumes and masks."""
    obstacle = None
    if torch.float64 in (tensors[0].dtype, dtype):
        obstacle = "there is no kernel for float64"
    elif internals.modes_are_active():
        obstacle = "a dispatch mode has to see each op"
    asked = route.requested
    if asked == "triton":
        obstacle = "volumes have no Triton kernel"
    elif asked == "auto" and not tensors[0].is_cpu:
        asked = "torch"
    backend = kernel_backend(asked, tensors, VOLUME_DTYPES, obstacle)
    for tensor in tensors if backend == "numba" else ():
        check_storage(tensor)
    return backend


def make_patches(backend: str, patches: Sequence[Patch], out: Output) -> tuple[Tensor, Tensor | None]:
    """The batch of patches and its masks. The volumes may differ only in size, and each mask has its volume's size."""
    if backend == "numba":
        return _on_kernels(patches, out)
    y, masks = zip(*[_in_torch(patch, out) for patch in patches], strict=True)
    return torch.stack(y), None if masks[0] is None else torch.stack(masks)
