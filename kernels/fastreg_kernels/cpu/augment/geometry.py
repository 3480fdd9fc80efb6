"""Staged code for an image's random parameters, and for where they send each output pixel."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from fastreg_kernels import augment as spec
from fastreg_kernels.cpu import maths, philox
from fastreg_kernels.cpu.buffer import Buffer, stack_buffer
from fastreg_kernels.cpu.flow import Variable, span, when
from fastreg_kernels.cpu.simd import (
    F32,
    F64,
    I32,
    I64,
    LANES,
    Value,
    call,
    first_lanes,
    fma,
    interleave,
    iota,
    maximum,
    minimum,
    shuffle,
    splat,
    where,
)

TILE = 512  # pixels


class Tile(NamedTuple):
    """Where a run of output pixels reads each channel. Filling it in a loop of its own halves the time of a warp."""

    offsets: Buffer  # of the nearest pixel, or of the first of four
    down: Buffer  # the weight of the lower two, or -1 for the constant fill
    across: Buffer


class Affine(NamedTuple):
    """One input coordinate, as an affine function of the row and column in the crop."""

    per_row: Value
    per_column: Value
    origin: Value


def clamp(x: Value, low: Any, high: Any) -> Value:
    return minimum(maximum(x, low), high)


def has(a: Any, step: int) -> Value:
    return (a.plan.steps & step) != 0


def lerp(first: Value, second: Value, weight: Value) -> Value:
    return fma(second - first, weight, first)


def draw(a: Any, image: Value) -> Buffer:
    """The image's draws, by their names in `fastreg_kernels.augment`."""
    words = philox.philox(a.seed[0], iota(philox.BLOCKS, I64) + (a.first + image) * spec.DRAW_BLOCKS)
    pairs = [
        shuffle([lane // 2 + lane % 2 * 8 for lane in range(LANES)], *(w.to(I32) for w in words[k::2])) for k in (0, 1)
    ]
    values = stack_buffer(torch.float32, 2 * LANES)
    for first, word in zip((0, LANES), interleave(*pairs), strict=True):
        mask = first_lanes(splat(spec.DRAWS - first, I32, None))
        low, span, count = (a.table.load(part + first, mask) for part in (0, spec.SPANS, spec.COUNTS))
        uniform = (word >> 8).to(F32) * 2.0**-24
        choice = a.table.gather(where(count > 0, low, 0).to(I32) + (count * uniform).to(I32))
        values.store(first, where(count > 0, choice, fma(span, uniform, low)))
    return values


def _cos_sin(angle: Value) -> tuple[Value, Value]:
    cos, sin = maths.cos_sin_of_turn((angle.to(F64) * (2**31 / math.pi)).to(I64).to(I32))
    return where(angle == 0, 1, cos).to(F64), sin.to(F64)


def affine(a: Any, values: Buffer) -> tuple[Affine, Affine]:
    """The maps to the input's row and column: flip, offset, zoom, shear, shift and rotation, composed in float64."""

    def zoomed(crop: Value, size: Value, flip: int, offset: int, zoom: int) -> tuple[Value, Value, Value]:
        centre, factor, flipped = (size - 1).to(F64) * 0.5, values[zoom].to(F64), values[flip] < 0
        origin = where(flipped, crop - 1, 0).to(F64) + values[offset].to(F64) - centre
        return where(flipped, -factor, factor), origin * factor, centre

    x_step, x_origin, x_centre = zoomed(a.plan.crop_width, a.source.width, spec.FLIP_X, spec.CROP_X, spec.ZOOM_X)
    y_step, y_origin, y_centre = zoomed(a.plan.crop_height, a.source.height, spec.FLIP_Y, spec.CROP_Y, spec.ZOOM_Y)
    cos, sin = _cos_sin(values[spec.SHEAR])
    x = (-sin * y_step, x_step, x_origin - sin * y_origin + values[spec.SHIFT_X].to(F64))
    y = (cos * y_step, 0, cos * y_origin + values[spec.SHIFT_Y].to(F64))
    cos, sin = _cos_sin(values[spec.ANGLE])
    row = [(sin * u + cos * v + centre).to(F32) for u, v, centre in zip(x, y, (0, 0, y_centre), strict=True)]
    column = [(cos * u - sin * v + centre).to(F32) for u, v, centre in zip(x, y, (0, 0, x_centre), strict=True)]
    return Affine(*row), Affine(*column)


class Cursor:
    """The rows and columns of a band's pixels, a vector at a time. Vectors run on from one row into the next."""

    def __init__(self, a: Any, top: Value | int) -> None:
        lanes, self._width = iota(LANES, F32), a.shape.width.to(F32)
        rows = call("floor", (lanes + 0.5) / self._width)
        self._rows, self._columns = Variable(rows + top), Variable(lanes - rows * self._width)
        self._rows_ahead = call("floor", LANES / self._width)

    def take(self) -> tuple[Value, Value]:
        pixels, width = (self._rows.value, self._columns.value), self._width
        rows, columns = pixels[0] + self._rows_ahead, pixels[1] + (LANES - self._rows_ahead * width)
        self._rows.value = where(columns >= width, rows + 1, rows)
        self._columns.value = where(columns >= width, columns - width, columns)
        return pixels


def tiles(pixels: Value) -> Iterator[tuple[Value, Value]]:
    for start in span(0, pixels, TILE):
        yield start, minimum(start + TILE, pixels)


def _locate(a: Any, maps: tuple[Affine, Affine], pixels: tuple[Value, Value]) -> tuple[Value, ...]:
    """The input row and column of these output pixels."""

    def in_crop(pixel: Value, crop: Value, size: Value) -> Value:
        scale = crop.to(F32) / size.to(F32)
        return clamp(fma(pixel, scale, fma(scale, 0.5, -0.5)), 0, (crop - 1).to(F32))

    row = in_crop(pixels[0], a.plan.crop_height, a.shape.height)
    column = in_crop(pixels[1], a.plan.crop_width, a.shape.width)
    return tuple(fma(row, each.per_row, fma(column, each.per_column, each.origin)) for each in maps)


def outside(position: Value, size: Value, slack: Value) -> Value:
    return (position < -slack) | (position > (size - 1).to(F32) + slack)


def _reflect(at: Value, size: Value) -> Value:
    nearest_origin = call("floor", fma(at + 0.5, 0.5 / size, 0.5)) * (size * 2)
    return abs(at + 0.5 - nearest_origin) - 0.5


def _wrap(at: Value, size: Value, slack: Value) -> Value:
    period = maximum(size - 1, 1).to(F32)
    turns = call("floor", (at + where(at < 0, -slack, slack)) / period)
    return where(outside(at, size, slack), at - turns * period, at)


def folded(fill: Value, position: Sequence[Value], sizes: Sequence[Value], slack: Value) -> list[Value]:
    """The position along each axis after a reflecting or wrapping fill mode."""
    found = [Variable(at) for at in position]
    with when(fill == spec.FILL_REFLECT):
        for at, size in zip(found, sizes, strict=True):
            at.value = _reflect(at.value, size.to(F32))
    with when(fill == spec.FILL_WRAP):
        for at, size in zip(found, sizes, strict=True):
            at.value = _wrap(at.value, size, slack)
    return [at.value for at in found]


def new_tile() -> Tile:
    return Tile(*(stack_buffer(dtype, TILE) for dtype in (torch.int32, torch.float32, torch.float32)))


def record(a: Any, tile: Tile, i: Value, maps: tuple[Affine, Affine], pixels: tuple[Value, Value]) -> None:
    source, bilinear, slack = a.source, has(a, spec.BILINEAR), a.table[spec.SLACK]
    position = folded(a.plan.fill, _locate(a, maps, pixels), (source.height, source.width), slack)

    def split(at: Value, size: Value) -> tuple[Value, Value]:
        at = clamp(at, 0, (size - 1).to(F32))
        whole = minimum((at + where(bilinear, 0, slack + 0.5)).to(I32), maximum(size - 1 - bilinear.to(I64), 0))
        return whole, abs(at - whole.to(F32))

    (row, down), (column, across) = split(position[0], source.height), split(position[1], source.width)
    beyond = outside(position[0], source.height, slack) | outside(position[1], source.width, slack)
    tile.offsets.store(i, row * source.row_stride + column * source.column_stride)
    tile.down.store(i, where(beyond & (a.plan.fill == spec.FILL_CONSTANT), -1, down))
    tile.across.store(i, across)


def erased_box(a: Any, values: Buffer) -> tuple[Value, ...]:
    """The top, height, left and width of the rectangle to erase."""
    area, log_ratio = values[spec.ERASE_AREA] * (a.shape.height * a.shape.width), values[spec.ERASE_LOG_RATIO]
    ratio = maths.exp_nonpositive(-abs(log_ratio))
    ratio = where(log_ratio > 0, 1 / ratio, ratio)
    box = []
    for size, square, place in (
        (a.shape.height, area * ratio, spec.ERASE_Y),
        (a.shape.width, area / ratio, spec.ERASE_X),
    ):
        length = clamp((call("sqrt", square) + 0.5).to(I64), 1, size)
        box += [(values[place] * (size - length + 1)).to(I64), length]
    return tuple(box)
