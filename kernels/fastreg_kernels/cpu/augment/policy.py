"""The operations of TrivialAugment and RandAugment, in place on the planes of a whole image."""

from typing import Any

import torch

from fastreg_kernels import augment as spec
from fastreg_kernels.cpu.augment import batches, colour, geometry, taps
from fastreg_kernels.cpu.augment.colour import Limits, Planes
from fastreg_kernels.cpu.augment.geometry import clamp, has, lerp
from fastreg_kernels.cpu.buffer import Buffer, stack_buffer
from fastreg_kernels.cpu.flow import Variable, span, when
from fastreg_kernels.cpu.simd import (
    F32,
    I32,
    I64,
    LANES,
    Value,
    call,
    first_lanes,
    fma,
    iota,
    maximum,
    minimum,
    splat,
    where,
)

_MARGIN = 3  # a framed copy has one pixel of CVAL before each row and column, and two after
_TOP_LEVEL = spec.LEVELS - 1
_HISTOGRAMS = 4  # neighbouring pixels use different histograms, or each count would wait for the last store


def scratch_size(channels: int, height: int, width: int) -> int:
    return channels * (height + _MARGIN) * (width + _MARGIN) + 2 * LANES


def _framed(a: Any, spare: Buffer, channel: Value, row: Value | int) -> Buffer:
    """The framed copy of a channel, starting at this row's first pixel."""
    return spare + ((channel * (a.shape.height + _MARGIN) + row + 1) * (a.shape.width + _MARGIN) + 1)


def _frame(a: Any, planes: Planes, spare: Buffer) -> None:
    """Copies the planes into `spare` with a frame of CVAL. What it writes past a row's end is overwritten later."""
    height, width, cval = a.shape.height, a.shape.width, a.table[spec.CVAL]
    for channel in span(0, planes.channels):
        colour.fill(_framed(a, spare, channel, -1) + -1, width + _MARGIN + 1, cval)
        for row in span(0, height):
            line = _framed(a, spare, channel, row)
            for i in span(0, width, LANES):
                line.store(i, planes.plane(channel).load(row * width + i))
            line.store(width, splat(cval, F32))
        colour.fill(_framed(a, spare, channel, height), 2 * (width + _MARGIN), cval)


def moved(a: Any, operation: Buffer, pixels: tuple[Value, Value]) -> list[Value]:
    """The source row and column of these pixels, clamped to [-1, size]. Without BILINEAR they are whole numbers."""
    smooth, found = has(a, spec.BILINEAR), []
    for first, size in ((spec.SOURCE_ROW, a.shape.height), (spec.SOURCE_COLUMN, a.shape.width)):
        at = fma(pixels[0], operation[first], fma(pixels[1], operation[first + 1], operation[first + 2]))
        at = where(smooth, at, call("floor", at + (a.table[spec.SLACK] + 0.5)))
        found.append(minimum(where(at > -1, at, -1), size.to(F32)))
    return found


def _move(a: Any, operation: Buffer, planes: Planes, spare: Buffer) -> None:
    cursor, tile, stride = geometry.Cursor(a, 0), geometry.new_tile(), a.shape.width + _MARGIN
    for start, stop in geometry.tiles(planes.pixels):
        for i in span(0, stop - start, LANES):
            position = moved(a, operation, cursor.take())
            row, column = (call("floor", at) for at in position)
            tile.offsets.store(i, row.to(I32) * stride + column.to(I32))
            tile.down.store(i, position[0] - row)
            tile.across.store(i, position[1] - column)
        for channel in span(0, planes.channels):
            copy, plane = _framed(a, spare, channel, 0), planes.plane(channel) + start
            for i in span(0, stop - start, LANES):
                pairs, across = taps.runs([copy, copy + stride], tile.offsets + i, 2), tile.across.load(i)
                upper, lower = (lerp(left, right, across) for left, right in pairs)
                plane.store(i, lerp(upper, lower, tile.down.load(i)))


def _sharpen(a: Any, planes: Planes, spare: Buffer, factor: Value, limits: Limits) -> None:
    """The blur weighs a pixel by 5 / 13, and each of its neighbours by 1 / 13. It leaves out the image's border."""
    width, around = a.shape.width, [(down, across) for down in (-1, 0, 1) for across in (-1, 0, 1) if down or across]
    for channel in span(0, planes.channels):
        for row in span(1, a.shape.height - 1):
            for i in span(1, width - 1, LANES):
                line = _framed(a, spare, channel, row) + i
                x = line.load(0)
                rises = [line.load(down * (width + _MARGIN) + across) - x for down, across in around]
                sharpened = clamp(fma(sum(rises[1:], rises[0]), (1 - factor) / 13, x), *limits)
                planes.plane(channel).store(row * width + i, sharpened, first_lanes(width - 1 - i))


def _level(x: Value, limits: Limits) -> Value:
    """The nearest of the LEVELS levels to x. NaN has level 0."""
    level = call("floor", fma(x - limits[0], _TOP_LEVEL / (limits[1] - limits[0]), 0.5))
    return minimum(where(level > 0, level, 0), _TOP_LEVEL)


def _at_level(x: Value, level: Value, limits: Limits) -> Value:
    return where(x != x, x, fma(level, (limits[1] - limits[0]) / _TOP_LEVEL, limits[0]))


def _stretch(planes: Planes, limits: Limits) -> None:
    lowest, highest = colour.value_range(planes)
    gain = (limits[1] - limits[0]) / (highest - lowest)
    planes.update(lambda x: where(lowest == highest, x, clamp(fma(x - lowest, gain, limits[0]), *limits)))


def _equalize(planes: Planes, spare: Buffer, limits: Limits) -> None:
    """Pillow's equalize: a level becomes 255 * (pixels below it) / (pixels below the highest level), in integers."""
    size = (_HISTOGRAMS + 1) * spec.LEVELS  # the extra histogram takes the lanes past the image's end
    counts, new_levels = stack_buffer(torch.int32, size), stack_buffer(torch.float32, size)
    places, highest, below = spare.view(torch.int32), Variable(splat(0, I64, None)), Variable(splat(0, I64, None))
    for i in span(0, size, LANES):
        counts.store(i, splat(0, I32))
    for i in planes.vectors():
        histogram = where(first_lanes(planes.pixels - i), iota() & (_HISTOGRAMS - 1), _HISTOGRAMS)
        places.store(i, _level(planes.values.load(i), limits).to(I32) + histogram * spec.LEVELS)
    for i in planes.vectors():
        for lane in range(LANES):
            counts[places[i + lane]] += 1
    for level in span(0, spec.LEVELS):
        counts[level] = sum(counts[histogram * spec.LEVELS + level] for histogram in range(_HISTOGRAMS))
        highest.value = where(counts[level] > 0, counts[level].to(I64), highest.value)
    step = (planes.pixels - highest.value) // _TOP_LEVEL
    for level in span(0, spec.LEVELS):
        new = where(step > 0, minimum((below.value + step // 2) // maximum(step, 1), _TOP_LEVEL), level)
        below.value += counts[level]
        for k in range(_HISTOGRAMS + 1):
            new_levels[k * spec.LEVELS + level] = new
    for i in planes.vectors():
        ((level,),) = taps.runs([new_levels], places + i, 1)
        planes.values.store(i, _at_level(planes.values.load(i), level, limits))


def _apply(a: Any, operation: Buffer, planes: Planes, spare: Buffer) -> None:
    limits, kind, amount = (a.table[spec.LOWEST], a.table[spec.HIGHEST]), operation[spec.KIND], operation[spec.AMOUNT]
    with when((kind == spec.MOVE) | (kind == spec.BLEND_BLURRED)):
        _frame(a, planes, spare)
    with when(kind == spec.MOVE):
        _move(a, operation, planes, spare)
    with when(kind == spec.BLEND_BLACK):
        colour.blend(planes, limits[0], amount, limits)
    with when((kind == spec.BLEND_GRAY) & (planes.channels == 3)):
        colour.saturate(planes, amount, limits)
    with when(kind == spec.BLEND_MEAN):
        colour.blend(planes, colour.mean_gray(planes), amount, limits)
    with when(kind == spec.BLEND_BLURRED):
        _sharpen(a, planes, spare, amount, limits)
    with when(kind == spec.POSTERIZE):
        planes.update(lambda x: _at_level(x, call("floor", _level(x, limits) * (1 / amount)) * amount, limits))
    with when(kind == spec.SOLARIZE):
        planes.update(lambda x: where(_level(x, limits) >= amount, (limits[0] + limits[1]) - x, x))
    for channel in span(0, planes.channels):
        with when(kind == spec.AUTOCONTRAST):
            _stretch(planes.only(channel), limits)
        with when(kind == spec.EQUALIZE):
            _equalize(planes.only(channel), spare, limits)


def apply(a: Any, n: Value, planes: Planes, spare: Buffer) -> None:
    for k in span(0, a.given.operations):
        _apply(a, batches.operation(a, n, k), planes, spare)
