"""Crops, rotates, zooms, deforms and flips a channel in one gather.

A rotated row cuts across many cache lines, and uses the rest of each in the rows and slices beside it. So a task is a
few rows of many slices, whose part of the volume stays in the second-level cache.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastreg_kernels import augment as spec
from fastreg_kernels.cpu.augment import geometry, taps
from fastreg_kernels.cpu.augment.geometry import TILE, clamp, lerp
from fastreg_kernels.cpu.buffer import Buffer, stack_buffer
from fastreg_kernels.cpu.flow import Variable, span, when
from fastreg_kernels.cpu.runtime import Body, kernel
from fastreg_kernels.cpu.simd import (
    F32,
    F64,
    I32,
    I64,
    LANES,
    Value,
    first_lanes,
    fma,
    iota,
    maximum,
    minimum,
    shuffle,
    where,
)
from fastreg_kernels.cpu.staging import staged
from fastreg_kernels.volume import FIELD_TAPS, Field, Warp

_TASK_ROWS, _TASK_SLICES = 16, 64
_SLICES_AHEAD = 3
_VOXELS_PER_THREAD = 1 << 15
_NO_FIELD = Field(
    torch.zeros(1, 1, 3, 1, dtype=torch.float32, device="cpu"),
    torch.zeros(1, dtype=torch.int64, device="cpu"),
    torch.zeros(1, device="cpu"),
)

# How voxels are read: as labels, as the nearest value, or as eight corners that are adjacent in pairs or are not.
LABELS, NEAREST, PAIRS, CORNERS = "labels", "nearest", "pairs", "corners"


class Axis(NamedTuple):
    """An axis of the volume, and its row of the warp's matrix."""

    size: int
    stride: int  # 0 if the size is 1
    per_slice: float
    per_row: float
    per_column: float
    origin: float


class Patch(NamedTuple):
    depth: int
    height: int
    width: int
    field_rows: int  # 0 without a field
    fill: int
    slack: float
    ahead: int  # the offset from a voxel to the one that is read a few slices later
    copies: bool  # whether each row can be copied from contiguous memory in the volume


class Tile(NamedTuple):
    """Where a run of the patch's voxels reads. The weights are along each axis, and a first weight of -1 means fill."""

    offsets: Buffer
    weights: list[Buffer]


def _axes(a: Any) -> list[Any]:
    return [a.slices, a.rows, a.columns]


def _displaced(a: Any, position: list[Value], slice_: Value, row: Value, column: Value) -> list[Value]:
    patch, sums = a.patch, [Variable(each) for each in position]
    with when(patch.field_rows != 0):
        mask, row = first_lanes(patch.width - column), patch.depth + row
        moves = [Variable(each * 0) for each in position]  # summed apart, as a large position would round each term
        for i in span(0, FIELD_TAPS):
            rows = a.field + (((a.first[slice_] + i) * patch.field_rows + a.first[row]) * 3 * patch.width + column)
            for axis, move in enumerate(moves):
                part = rows.load(axis * patch.width, mask) * a.weights[row * FIELD_TAPS]
                for j in range(1, FIELD_TAPS):
                    part = fma(rows.load((3 * j + axis) * patch.width, mask), a.weights[row * FIELD_TAPS + j], part)
                move.value = fma(part, a.weights[slice_ * FIELD_TAPS + i], move.value)
        for total, move in zip(sums, moves, strict=True):
            total.value += move.value
    return [total.value for total in sums]


def _locate(a: Any, tile: Tile, i: Value, position: list[Value], smooth: bool) -> None:
    axes, slack, parts, beyond = _axes(a), a.patch.slack.to(F32), [], []
    position = geometry.folded(a.patch.fill, position, [axis.size for axis in axes], slack)
    for axis, at in zip(axes, position, strict=True):
        beyond.append(geometry.outside(at, axis.size, slack))
        at = clamp(at, 0, (axis.size - 1).to(F32))
        whole = minimum(at.to(I32), maximum(axis.size - 2, 0)) if smooth else (at + (slack + 0.5)).to(I32)
        parts.append((whole.to(tile.offsets.element) * axis.stride, abs(at - whole.to(F32))))
    tile.offsets.store(i, parts[0][0] + parts[1][0] + parts[2][0])
    filled = (beyond[0] | beyond[1] | beyond[2]) & (a.patch.fill == spec.FILL_CONSTANT)
    tile.weights[0].store(i, where(filled, -1, parts[0][1]))
    for k in (1, 2) if smooth else ():
        tile.weights[k].store(i, parts[k][1])


def _read(a: Any, reading: str, dtype: torch.dtype, tile: Tile, i: Value) -> Value:
    offsets = tile.offsets + i
    if reading == LABELS:
        return taps.fetch([a.x], offsets, a.x.stored)[0]
    if reading == NEAREST:
        return taps.runs([a.x], offsets, 1, dtype)[0][0]
    rows = [a.x + (i * a.slices.stride + j * a.rows.stride) for i in (0, 1) for j in (0, 1)]
    if reading == PAIRS:
        found = taps.runs(rows, offsets, 2, dtype)
    else:
        found = taps.runs([row + k * a.columns.stride for row in rows for k in (0, 1)], offsets, 1, dtype)
    corners = [value for run in found for value in run]
    for weights in reversed(tile.weights):
        corners = [lerp(corners[k], corners[k + 1], weights.load(i)) for k in range(0, len(corners), 2)]
    return corners[0]


def _write(a: Any, reading: str, y: Buffer, column: Value, x: Value) -> None:
    y.prefetch(column + a.patch.height * a.patch.width)  # the next slice is too far away for the hardware prefetcher
    y.store(column, x if reading == LABELS else fma(x, a.gain, a.shift), first_lanes(a.patch.width - column))


def _copy_row(a: Any, reading: str, dtype: torch.dtype, start: list[Value], y: Buffer) -> None:
    """Copies a whole row that starts at the voxel `start`, forwards or backwards."""
    offsets = [at.to(I64) * axis.stride for at, axis in zip(start, _axes(a), strict=True)]
    x, width = a.x + (offsets[0] + offsets[1] + offsets[2]), a.patch.width
    for backwards in (False, True):
        with when(a.columns.per_column < 0 if backwards else a.columns.per_column > 0):
            for i in span(0, width, LANES):
                column = minimum(i, width - LANES)  # the last vector overlaps the one before it
                first = -column - (LANES - 1) if backwards else column
                x.prefetch(first + a.patch.ahead)
                run = x.load(first)
                run = shuffle(reversed(range(LANES)), run) if backwards else run
                _write(a, reading, y, column, run if reading == LABELS else run.to(F32, signed=dtype != torch.uint16))


def _row(a: Any, reading: str, dtype: torch.dtype, tile: Tile, slice_: Value, row: Value) -> None:
    patch, axes = a.patch, _axes(a)
    y = a.y + (slice_ * patch.height + row) * patch.width
    start = [fma(slice_.to(F64), axis.per_slice, fma(row.to(F64), axis.per_row, axis.origin)) for axis in axes]
    copies = patch.copies != 0
    if reading in (LABELS, NEAREST):
        end = fma((patch.width - 1).to(F64), a.columns.per_column, start[2])
        for at, axis in zip([*start, end], [*axes, a.columns], strict=True):
            copies &= (at >= 0) & (at < axis.size)
        with when(copies):
            _copy_row(a, reading, dtype, start, y)
    with when(~copies):
        for left, right in geometry.tiles(patch.width):
            for column in span(left, right, LANES):
                columns = minimum(iota() + column, patch.width - 1).to(F32)
                position = [fma(columns, axis.per_column, at) for at, axis in zip(start, axes, strict=True)]
                _locate(
                    a, tile, column - left, _displaced(a, position, slice_, row, column), reading in (PAIRS, CORNERS)
                )
            for column in span(left, right, LANES):
                for lane in range(0, LANES, 2):  # the hardware prefetcher cannot follow a slanting path
                    a.x.prefetch(tile.offsets[column - left + lane + (row & 1)].to(I64) + patch.ahead)
                x = _read(a, reading, dtype, tile, column - left)
                _write(a, reading, y, column, where(tile.weights[0].load(column - left) < 0, a.background, x))


@kernel
def _gather(reading: str, dtype: torch.dtype, offset_dtype: torch.dtype) -> Body:
    @staged
    def work(a: Any, begin: Value, end: Value) -> None:
        patch = a.patch
        tile = Tile(stack_buffer(offset_dtype, TILE), [stack_buffer(torch.float32, TILE) for _ in range(3)])
        bands = (patch.height + (_TASK_ROWS - 1)) // _TASK_ROWS
        for task in span(begin, end):
            front, top = task // bands * _TASK_SLICES, task % bands * _TASK_ROWS
            for slice_ in span(front, minimum(front + _TASK_SLICES, patch.depth)):
                for row in span(top, minimum(top + _TASK_ROWS, patch.height)):
                    _row(a, reading, dtype, tile, slice_, row)

    def body(begin: int, end: int, a: Any) -> None:
        work(a, begin, end)

    return body


def _launch(reading: str, x: Tensor, warp: Warp, y: Tensor, **numbers: float) -> None:
    axes = [
        Axis(size, stride * (size > 1), *row)
        for size, stride, row in zip(x.shape, x.stride(), warp.matrix, strict=True)
    ]
    (depth, height, width), (rows, first, weights) = y.shape, warp.field or _NO_FIELD
    rows, weights = rows.contiguous(), weights.float()
    copies = warp.exact and axes[2].stride == 1 and width >= LANES
    slack = spec.SLACK_PER_PIXEL * max(x.shape)
    ahead = sum(round(_SLICES_AHEAD * axis.per_slice) * axis.stride for axis in axes)
    patch = Patch(depth, height, width, rows.shape[1] if warp.field else 0, warp.fill, slack, ahead, copies)
    is_large = sum((axis.size - 1) * axis.stride for axis in axes) >= 2**31
    launch = _gather(reading, x.dtype, torch.int64 if is_large else torch.int32).bind(
        x=x.view(torch.int16) if x.dtype == torch.uint16 else x,
        y=y,
        field=rows,
        first=first,
        weights=weights,
        patch=patch,
        **dict(zip(("slices", "rows", "columns"), axes, strict=True)),
        **numbers,
    )
    tasks = -(-depth // _TASK_SLICES) * -(-height // _TASK_ROWS)
    launch.run(tasks, -(-_VOXELS_PER_THREAD * tasks // y.numel()))


def sample(x: Tensor, warp: Warp, cval: float, gain: float, shift: float, y: Tensor) -> None:
    reading = NEAREST if warp.exact else PAIRS if x.stride(2) == 1 and x.shape[2] > 1 else CORNERS
    _launch(reading, x, warp, y, background=float(cval), gain=float(gain), shift=float(shift))


def follow(labels: Tensor, warp: Warp, fill: int, y: Tensor) -> None:
    _launch(LABELS, labels, warp, y, background=fill)
