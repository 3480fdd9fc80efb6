"""The steps of `fastreg_kernels.volume` in torch's ops, on any device. They return new tensors."""

from collections.abc import Sequence
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from fastreg.ops.augment.reference import fold, normals
from fastreg_kernels import augment as spec
from fastreg_kernels.volume import FIELD_TAPS, Field, Warp


def _displacement(field: Field, depth: int, like: Tensor) -> Tensor:
    """The field interpolated at every voxel of the patch, as [3, D, H, W]."""
    rows, first, weights = field.rows.to(like), field.first.to(like.device), field.weights.to(like)
    for axis, part in ((1, slice(depth, None)), (0, slice(depth))):
        shares = weights[part].view(-1, FIELD_TAPS, *[1] * (3 - axis))
        rows = torch.stack([rows.index_select(axis, first[part] + k) * shares[:, k] for k in range(FIELD_TAPS)]).sum(0)
    return rows.movedim(2, 0)


def positions(warp: Warp, source: Sequence[int], size: Sequence[int], like: Tensor) -> tuple[list[Tensor], Tensor]:
    """The position in the volume that each voxel of the patch reads, one tensor per axis, and which voxels get the fill
    value. `like` gives the dtype and the device.
    """
    d, h, w = torch.meshgrid([torch.arange(n, dtype=like.dtype, device=like.device) for n in size], indexing="ij")
    found = [row[0] * d + row[1] * h + row[2] * w + row[3] for row in warp.matrix]
    if warp.field is not None:
        found = [at + move for at, move in zip(found, _displacement(warp.field, size[0], like), strict=True)]
    slack = like.new_full((), spec.SLACK_PER_PIXEL * max(source))
    inside, outside = zip(*[fold(at, n, warp.fill, slack) for at, n in zip(found, source, strict=True)], strict=True)
    return list(inside), (outside[0] | outside[1] | outside[2]) & (warp.fill == spec.FILL_CONSTANT)


def nearest(x: Tensor, position: Sequence[Tensor]) -> Tensor:
    """Samples a [C, D, H, W] volume at the voxels nearest to these positions."""
    half = 0.5 + spec.SLACK_PER_PIXEL * max(x.shape[1:])
    return _voxels(x, [(at + half).long() for at in position])


def _voxels(x: Tensor, index: Sequence[Tensor]) -> Tensor:
    if x.dtype == torch.uint16:  # few of torch's ops take uint16
        return _voxels(x.view(torch.int16), index).int() & 0xFFFF
    return x[:, index[0], index[1], index[2]]


def trilinear(x: Tensor, position: Sequence[Tensor]) -> Tensor:
    """Interpolates a [C, D, H, W] volume. `grid_sample` would first need the whole volume as floats."""
    sizes = x.shape[1:]
    below = [at.floor().clamp(max=max(n - 2, 0)) for at, n in zip(position, sizes, strict=True)]
    pairs = [(at.long(), at.long() + (n > 1)) for at, n in zip(below, sizes, strict=True)]
    corners = [_voxels(x, index).to(position[0].dtype) for index in product(*pairs)]
    for axis in (2, 1, 0):
        weight = position[axis] - below[axis]
        corners = [corners[k].lerp(corners[k + 1], weight) for k in range(0, len(corners), 2)]
    return corners[0]


def add_noise(y: Tensor, deviation: float, seed: int) -> Tensor:
    key = torch.full((1,), seed, device=y.device)
    return y + deviation * normals(key, y.numel(), y.dtype).view(y.shape)


def filtered(y: Tensor, bands: Sequence[Tensor]) -> Tensor:
    for band in reversed(bands):
        count, radius = y.shape[2], len(band) // 2
        padded, y = F.pad(y, (radius, radius)), torch.zeros_like(y)
        for tap, weights in enumerate(band.to(y)):
            y = y + torch.where(weights != 0, padded[..., tap : tap + count], 0) * weights
        y = y.movedim(2, 0)  # makes the next axis the last; three such moves restore the order
    return y


def contrast(y: Tensor, factor: float) -> Tensor:
    mean = y.mean()
    return (mean + factor * (y - mean)).clamp(y.min(), y.max())


def gamma(y: Tensor, exponent: float, inverted: bool) -> Tensor:
    if inverted:
        return -gamma(-y, exponent, False)
    tiny = torch.finfo(y.dtype).tiny
    unit = (y - y.min()) / (y.max() - y.min()).clamp(min=tiny)
    curved = torch.where(unit > 0, unit.clamp(min=tiny) ** exponent, 0)  # at 0 the slope may be infinite
    return (curved - curved.mean()) / curved.std(correction=0).clamp(min=tiny) * y.std(correction=0) + y.mean()
