"""Resizes a box of an image into planes, ROWS output rows at a time.

Source rows are combined first, as they lie in memory. The result is transposed, so that a vector holds one column of
the ROWS rows, and columns are combined in the same way. That takes no gather, for any layout and any scale.

Each mean is a running one, m += (x - m) w / (the weights so far), so that a flat image stays exactly flat. Rounding
errors there would be magnified by autocontrast and by samplewise scaling.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from fastreg_kernels import augment as spec
from fastreg_kernels.cpu.augment import batches
from fastreg_kernels.cpu.augment.batches import Box, Picture
from fastreg_kernels.cpu.augment.colour import Planes
from fastreg_kernels.cpu.augment.geometry import has, lerp
from fastreg_kernels.cpu.buffer import LINE_BYTES, Buffer, stack_buffer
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
    iota,
    maximum,
    minimum,
    shuffle,
    splat,
    where,
)

ROWS = 16
_SIDE = 8  # of a square that is transposed in registers
_RUN = 4 * LANES  # source values that are combined at once
Meanwhile = Callable[[Value, Value], None]


class Filter(NamedTuple):
    """For each output along an axis, the source pixels that it takes."""

    first: Buffer
    counts: Buffer
    weights: Buffer  # [tap, output]
    outputs: Value  # padded with copies of the last


class Strip(NamedTuple):
    """ROWS rows of the source's columns from `left` on, combined and transposed."""

    values: Buffer
    left: Value
    runs: Value  # a source row is one run in memory, or one for each channel
    length: Value  # of a run
    run_stride: Value  # these strides count vectors of ROWS
    channel_stride: Value
    column_stride: Value


def padded(count: Any, unit: int = LANES) -> Any:
    return (count + (unit - 1)) // unit * unit


def _filter_size(size: Any, count: Any) -> Any:
    return (2 * size // count + 5) * padded(count)  # `first`, `counts` and at most 2 size / count + 3 taps


def scratch_size(channels: int, source: Sequence[int], size: Sequence[int]) -> int:
    return sum(map(_filter_size, source, size)) + channels * padded(source[1], _RUN) * ROWS


def _filters(a: Any, source: Picture, spare: Buffer) -> tuple[Filter, Filter, Buffer]:
    found = []
    for size, count in ((source.height, a.shape.height), (source.width, a.shape.width)):
        integers, outputs = spare.view(torch.int32), padded(count)
        found.append(Filter(integers, integers + outputs, spare + 2 * outputs, outputs))
        spare += _filter_size(size, count)
    return found[0], found[1], spare


def window(a: Any, box: Box, outputs: Value) -> tuple[Value, Value, Value]:
    """The centre of each output, the weights' reach, and the first pixel within it. See `fastreg_kernels.augment`."""
    smooth, antialias = has(a, spec.BILINEAR), has(a, spec.ANTIALIAS)
    centre = fma(fma(outputs.to(F64), box.step, box.origin), 4, 2) * box.length + (~smooth).to(F64)
    reach = where(smooth, where(antialias, maximum(box.length, box.resized), box.resized) * 4, box.resized * 2)
    return centre, reach, call("floor", maximum(centre - reach + box.resized * 2, 0) / (box.resized * 4))


def _design(a: Any, box: Box, taps: Filter, count: Value) -> None:
    for i in span(0, count, LANES):
        centre, reach, first = window(a, box, minimum(iota() + i, count - 1))
        end = minimum(call("floor", (centre + reach + (box.resized * 2 - 1)) / (box.resized * 4)), box.length)
        taps.first.store(i, (first + box.start).to(I32))
        taps.counts.store(i, (end - first).to(I32))
        distance, total = Variable(fma(first, 4, 2) * box.resized - centre), Variable(splat(0, F64))
        for tap in span(0, (reach / (box.resized * 2)).to(I64) + 1):
            weight = maximum(reach - abs(distance.value), 0)
            distance.value, total.value = distance.value + box.resized * 4, total.value + weight
            taps.weights.store(tap * taps.outputs + i, weight.to(F32) / total.value.to(F32))


def _mean(
    taps: Filter, output: Value, source: Buffer, stride: Value, load: Callable[[Buffer], list[Value]]
) -> list[Value]:
    """The weighted mean, over one output's taps, of the vectors that `load` reads at each tap."""
    at = Variable(taps.first[output].to(I64) * stride)
    means = [Variable(x) for x in load(source + at.value)]
    for tap in span(taps.outputs + output, taps.outputs * taps.counts[output], taps.outputs):
        at.value += stride
        for mean, x in zip(means, load(source + at.value), strict=True):
            mean.value = lerp(mean.value, x, taps.weights[tap])
    return [mean.value for mean in means]


def _strip(a: Any, source: Picture, columns: Filter, values: Buffer) -> Strip:
    channels, ends = a.shape.channels, (0, a.shape.width - 1)
    left = minimum(*(columns.first[end] for end in ends)).to(I64)
    count = maximum(*(columns.first[end] + columns.counts[end] for end in ends)).to(I64) - left
    packed = (source.column_stride > 1) & (source.width > 1)
    depth = where(packed, channels, 1)
    run_stride = padded(count * depth, _RUN)
    return Strip(
        values, left, where(packed, 1, channels), count * depth, run_stride, where(packed, 1, run_stride), depth
    )


def _transposed(square: Buffer, stride: int) -> list[Value]:
    """The columns of an 8 x 8 square. Halves are paired as they load, so that no shuffle crosses 128 bits."""
    found = []
    for left in (0, 4):
        halves = [square.load(row * stride + left, lanes=4) for row in range(_SIDE)]
        rows = [shuffle(range(8), halves[row], halves[row + 4]) for row in range(4)]
        for low in (0, 2):
            pairs = [shuffle([low + k for k in (0, 8, 1, 9, 4, 12, 5, 13)], *rows[row : row + 2]) for row in (0, 2)]
            found += [shuffle([half + k for k in (0, 1, 8, 9, 4, 5, 12, 13)], *pairs) for half in (0, 2)]
    return found


def _fetch(source: Picture, rows: Filter, top: Value, strip: Strip) -> None:
    """Prefetches an image's first strip. Each later strip is prefetched while the one before it is combined."""
    ends = rows.first[top], rows.first[top + (ROWS - 1)]
    for run in span(0, strip.runs):
        values = source.values + (run * source.channel_stride + strip.left * source.column_stride)
        for row in span(minimum(*ends), maximum(*ends) + rows.counts[top]):
            for i in span(0, strip.length, max(LANES, LINE_BYTES // values.dtype.itemsize)):
                values.prefetch(row * source.row_stride + i)


def _combine_rows(source: Picture, rows: Filter, top: Value, strip: Strip, tile: Buffer) -> None:
    ahead = (rows.first[minimum(top + ROWS, rows.outputs - 1)] - rows.first[top]).to(I64) * source.row_stride

    def whole(values: Buffer) -> list[Value]:
        for k in range(0, _RUN, max(LANES, LINE_BYTES // values.dtype.itemsize)):
            values.prefetch(ahead + k)  # for the next strip
        return [values.load(k).to(F32) for k in range(0, _RUN, LANES)]

    def short(values: Buffer) -> list[Value]:
        return [values.load(k, first_lanes(strip.length - k)).to(F32) for k in range(0, _RUN, LANES)]

    for run in span(0, strip.runs):
        for start in span(0, strip.length, _RUN):
            i = maximum(minimum(start, strip.length - _RUN), 0)  # the last part overlaps the one before it
            values = source.values + (run * source.channel_stride + strip.left * source.column_stride + i)
            for load, chosen in ((whole, strip.length >= _RUN), (short, strip.length < _RUN)):
                with when(chosen):
                    for row in span(0, ROWS):
                        for k, mean in enumerate(_mean(rows, top + row, values, source.row_stride, load)):
                            tile.store(row * _RUN + k * LANES, mean)
            for column in span(0, minimum(strip.length, _RUN), _SIDE):
                square, columns = tile + column, strip.values + (run * strip.run_stride + i + column) * ROWS
                for part in range(0, ROWS, _SIDE):
                    for k, vector in enumerate(_transposed(square + part * _RUN, _RUN)):
                        columns.store(k * ROWS + part, vector)


def _combine_columns(
    group: int, strip: Strip, columns: Filter, planes: Planes, width: Value, tile: Buffer, meanwhile: Meanwhile
) -> None:
    def load(values: Buffer) -> list[Value]:
        return [values.load(k * strip.channel_stride * ROWS, lanes=ROWS) for k in range(group)]

    for channel in span(0, planes.channels, group):
        values = strip.values + (channel * strip.channel_stride - strip.left * strip.column_stride) * ROWS
        for left in span(0, width, _SIDE):
            for column in span(0, _SIDE):
                meanwhile(channel, left + column)
                for k, mean in enumerate(_mean(columns, left + column, values, strip.column_stride * ROWS, load)):
                    tile.store((k * _SIDE + column) * ROWS, mean)
            mask = first_lanes(width - left, _SIDE)
            for part, chosen in ((None, left + _SIDE <= width), (mask, left + _SIDE > width)):
                with when(chosen):
                    for member in span(0, group):
                        for top in span(0, ROWS, _SIDE):
                            corner = planes.plane(channel + member) + (top * width + left)
                            for row, vector in enumerate(_transposed(tile + (member * _SIDE * ROWS + top), ROWS)):
                                corner.store(row * width, vector, part)


def band(
    a: Any,
    group: int,
    n: Value,
    values: Buffer,
    planes: Planes,
    spare: Buffer,
    rows: tuple[Value, Value],
    is_new: Value,
    meanwhile: Meanwhile,
) -> None:
    """Fills the planes with these rows of image n, taking `group` channels at once.

    The filters stay in `spare` from one band of an image to the next. `meanwhile(channel, column)` is called for each
    column of each group, so that the caller can prefetch while the arithmetic runs.
    """
    source, width, tile = batches.picture(a, n), a.shape.width, stack_buffer(torch.float32, ROWS * _RUN)
    down, across, rest = _filters(a, source, spare)
    with when(is_new):
        boxes = batches.boxes(a, n, source, values)
        _design(a, boxes[0], down, a.shape.height)
        _design(a, boxes[1], across, width)
    strip = _strip(a, source, across, rest)
    with when(is_new):
        _fetch(source, down, rows[0], strip)
    for top in span(*rows, ROWS):
        _combine_rows(source, down, top, strip, tile)
        part = planes._replace(values=planes.values + (top - rows[0]) * width)
        _combine_columns(group, strip, across, part, width, tile, meanwhile)
