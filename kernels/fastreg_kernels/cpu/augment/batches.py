"""A Batch as a kernel's arguments, and where the kernel finds each image, box and operation in them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastreg_kernels import augment as spec
from fastreg_kernels.augment import Batch
from fastreg_kernels.cpu.augment import taps
from fastreg_kernels.cpu.augment.geometry import clamp
from fastreg_kernels.cpu.buffer import Buffer
from fastreg_kernels.cpu.simd import F64, Value, where

# This is passed in place of absent tensors, which saves compiling variants for None.
_UNUSED = torch.zeros(spec.SOURCE, dtype=torch.int64, device="cpu")


class Source(NamedTuple):
    height: int
    width: int
    image_stride: int
    channel_stride: int
    row_stride: int  # 0 for a single row, and likewise for a single column
    column_stride: int
    dense: bool  # whether its rows follow one another


class Given(NamedTuple):
    sources: bool
    indices: bool
    operations: int  # for each image


class Picture(NamedTuple):
    """One image, of a batch or of a list."""

    values: Buffer
    height: Value
    width: Value
    channel_stride: Value
    row_stride: Value
    column_stride: Value


class Box(NamedTuple):
    """A RESIZE box along one axis. It is in float64, which holds the products of these integers exactly."""

    start: Value
    length: Value
    resized: Value
    origin: Value  # the resized pixel that the first output shows
    step: Value  # -1 if flipped


def describe(batch: Batch, table: Tensor) -> tuple[str, dict[str, Any]]:
    """The layout of x, as `taps` names it, and the kernel's arguments for the batch."""
    _, channels, height, width = batch.x.shape
    image_stride, channel_stride, row_stride, column_stride = batch.x.stride()
    row_stride, column_stride = row_stride * (height > 1), column_stride * (width > 1)
    packed = (channels, channel_stride, column_stride) == (3, 1, 3)
    layout = taps.PACKED if packed else taps.PLANAR if column_stride == 1 else taps.STRIDED
    dense = layout != taps.STRIDED and row_stride == width * column_stride
    operations = batch.operations
    return layout, {
        "x": batch.x,
        "table": table,
        "sources": _UNUSED if batch.sources is None else batch.sources,
        "indices": _UNUSED if batch.indices is None else batch.indices,
        "boxes": _UNUSED if batch.boxes is None else batch.boxes,
        "operations": table if operations is None else operations,
        "seed": _UNUSED if batch.seed is None else batch.seed,
        "first": batch.first,
        "given": Given(
            batch.sources is not None, batch.indices is not None, 0 if operations is None else operations.shape[1]
        ),
        "source": Source(height, width, image_stride, channel_stride, row_stride, column_stride, dense),
    }


def largest(batch: Batch) -> list[int]:
    """The greatest height and the greatest width."""
    if batch.sources is None:
        return list(batch.x.shape[2:])
    return batch.sources[:, spec.HEIGHT : spec.WIDTH + 1].amax(0).tolist()


def image(a: Any, n: Value) -> Buffer:
    return a.x + where(a.given.indices != 0, a.indices[n * a.given.indices], n) * a.source.image_stride


def picture(a: Any, n: Value) -> Picture:
    listed, row = a.given.sources != 0, a.sources + n * a.given.sources * spec.SOURCE
    values = image(a, where(listed, 0, n)).view(torch.uint8) + row[spec.DISTANCE]
    fields = enumerate(Picture._fields[1:], spec.HEIGHT)
    return Picture(values.view(a.x.dtype), *(where(listed, row[k], getattr(a.source, name)) for k, name in fields))


def boxes(a: Any, n: Value, source: Picture, values: Buffer) -> tuple[Box, Box]:
    def along(axis: int, size: Value, count: Value, flip: int) -> Box:
        box, flipped = a.boxes + (2 * n + axis) * 4, values[flip] < 0
        start, resized = clamp(box[0], 0, size - 1), clamp(box[2], count, spec.MAX_RESIZED)
        origin = clamp(box[3], 0, resized - count) + where(flipped, count - 1, 0)
        numbers = start, clamp(box[1], 1, size - start), resized, origin, 1 - 2 * flipped.to(start.element)
        return Box(*(number.to(F64) for number in numbers))

    return along(0, source.height, a.shape.height, spec.FLIP_Y), along(1, source.width, a.shape.width, spec.FLIP_X)


def operation(a: Any, n: Value, k: Value) -> Buffer:
    return a.operations + (n * a.given.operations + k) * spec.OPERATION
