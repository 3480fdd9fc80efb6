"""One operation of TrivialAugment or RandAugment on float32 planes: a launch measures, and another applies it.

A program branches on its image's kind of operation, so nothing is compiled per kind.
"""

import torch
import triton.language as tl
from torch import Tensor

from fastreg_kernels import augment as spec
from fastreg_kernels.gpu.augment import colour, geometry
from fastreg_kernels.gpu.launch import Kernel, device_function

_MOST_SHARES = 16  # kept small, as each program adds up all the shares' histograms
_TOP_LEVEL, _SUMMARIES = tl.constexpr(spec.LEVELS - 1), tl.constexpr(colour.SHARES * colour.SUMMARY)


@device_function
def _level(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """The nearest of the LEVELS levels to x. NaN has level 0."""
    level = tl.floor((x - low) * tl.div_rn(tl.full((), _TOP_LEVEL, tl.float32), high - low) + 0.5)
    return tl.minimum(tl.where(level > 0, level, 0.0), _TOP_LEVEL)


@device_function
def _at_level(x: tl.tensor, level: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.where(x != x, x, level * tl.div_rn(high - low, tl.full((), _TOP_LEVEL, tl.float32)) + low)


@Kernel
def fastreg_policy_measure(
    x: tl.tensor,
    table: tl.tensor,
    operations: tl.tensor,
    summaries: tl.tensor,
    histograms: tl.tensor,
    operation_stride: tl.int32,
    area: tl.int32,
    BLOCK: tl.constexpr,
    CONTRACT: tl.constexpr,
) -> None:
    n = tl.program_id(0).to(tl.int64)
    plane, kind = n * tl.num_programs(2) + tl.program_id(2), tl.load(operations + n * operation_stride + spec.KIND)
    x += plane * area
    start = tl.program_id(1) * BLOCK
    if kind == spec.EQUALIZE:
        counts = tl.full((spec.LEVELS,), 0, tl.int32)
        while start < area:
            pixels = start + tl.arange(0, BLOCK)
            values = tl.load(x + tl.minimum(pixels, area - 1))
            levels = _level(values, tl.load(table + spec.LOWEST), tl.load(table + spec.HIGHEST))
            counts += tl.histogram(levels.to(tl.int32), spec.LEVELS, pixels < area)
            start += tl.num_programs(1) * BLOCK
        share = plane * tl.num_programs(1) + tl.program_id(1)
        tl.store(histograms + share * spec.LEVELS + tl.arange(0, spec.LEVELS), counts)
    elif (kind == spec.BLEND_MEAN) | (kind == spec.AUTOCONTRAST):
        lanes = colour.no_values(BLOCK)
        while start < area:
            pixels = start + tl.arange(0, BLOCK)
            lanes = colour.include(lanes, tl.load(x + tl.minimum(pixels, area - 1)), pixels < area, 1 / area)
            start += tl.num_programs(1) * BLOCK
        colour.leave(summaries + plane * _SUMMARIES, lanes, False)


@device_function
def moved(operation: tl.tensor, at: tl.tuple, size: tl.tensor, slack: tl.tensor, SMOOTH: tl.constexpr) -> tl.tensor:
    """The source row or column of these pixels, clamped to [-1, size]. Unless SMOOTH, it is a whole number."""
    source = at[0].to(tl.float32) * tl.load(operation) + (
        at[1].to(tl.float32) * tl.load(operation + 1) + tl.load(operation + 2)
    )
    if not SMOOTH:
        source = tl.floor(source + (slack + 0.5))
    return tl.minimum(tl.where(source > -1, source, -1.0), size.to(tl.float32))


@device_function
def _read(x: tl.tensor, row: tl.tensor, column: tl.tensor, size: tl.tuple, cval: tl.tensor) -> tl.tensor:
    inside = (row >= 0) & (row < size[0]) & (column >= 0) & (column < size[1])
    return tl.load(x + (row * size[1] + column), inside, cval)


@device_function
def _move(
    x: tl.tensor, table: tl.tensor, operation: tl.tensor, at: tl.tuple, size: tl.tuple, SMOOTH: tl.constexpr
) -> tl.tensor:
    slack, cval = tl.load(table + spec.SLACK), tl.load(table + spec.CVAL)
    row = moved(operation + spec.SOURCE_ROW, at, size[0], slack, SMOOTH)
    column = moved(operation + spec.SOURCE_COLUMN, at, size[1], slack, SMOOTH)
    top, left = tl.floor(row).to(tl.int32), tl.floor(column).to(tl.int32)
    upper = _read(x, top, left, size, cval)
    if SMOOTH:
        lower, across = _read(x, top + 1, left, size, cval), column - tl.floor(column)
        upper += (_read(x, top, left + 1, size, cval) - upper) * across
        lower += (_read(x, top + 1, left + 1, size, cval) - lower) * across
        upper += (lower - upper) * (row - tl.floor(row))
    return upper


@device_function
def _sharpen(
    x: tl.tensor, own: tl.tensor, table: tl.tensor, factor: tl.tensor, at: tl.tuple, size: tl.tuple
) -> tl.tensor:
    """The blur weighs a pixel by 5 / 13, and each of its neighbours by 1 / 13. It leaves out the image's border."""
    inside = (at[0] > 0) & (at[0] < size[0] - 1) & (at[1] > 0) & (at[1] < size[1] - 1)
    rises = tl.full(own.shape, 0, tl.float32)
    for k in tl.static_range(9):
        if k != 4:
            rises += tl.load(x + ((at[0] + (k // 3 - 1)) * size[1] + at[1] + (k % 3 - 1)), inside, 0.0) - own
    sharpened = own + rises * ((1 - factor) / 13)
    return tl.where(inside, colour.clamp(sharpened, tl.load(table + spec.LOWEST), tl.load(table + spec.HIGHEST)), own)


@device_function
def _equalized(histograms: tl.tensor, area: tl.tensor) -> tl.tensor:
    """Pillow's equalize: a level becomes 255 * (pixels below it) / (pixels below the highest level), in integers."""
    levels, counts, share = tl.arange(0, spec.LEVELS), tl.full((spec.LEVELS,), 0, tl.int32), area * 0
    while share < tl.num_programs(1):
        counts += tl.load(histograms + share * spec.LEVELS + levels)
        share += 1
    below = tl.cumsum(counts, 0) - counts
    step = tl.max(tl.where(counts > 0, below, 0)) // _TOP_LEVEL
    return tl.where(step > 0, tl.minimum((below + step // 2) // tl.maximum(step, 1), _TOP_LEVEL), levels)


@Kernel
def fastreg_policy(
    x: tl.tensor,
    y: tl.tensor,
    table: tl.tensor,
    operations: tl.tensor,
    summaries: tl.tensor,
    histograms: tl.tensor,
    operation_stride: tl.int32,
    height: tl.int32,
    width: tl.int32,
    SMOOTH: tl.constexpr,
    COLOURED: tl.constexpr,
    BLOCK: tl.constexpr,
    CONTRACT: tl.constexpr,
) -> None:
    n, area = tl.program_id(0).to(tl.int64), height * width
    first, operation = n * tl.num_programs(2), operations + n * operation_stride
    plane, kind, amount = first + tl.program_id(2), tl.load(operation + spec.KIND), tl.load(operation + spec.AMOUNT)
    low, high = tl.load(table + spec.LOWEST), tl.load(table + spec.HIGHEST)

    pivot, spread, new_levels = low, low * 0, tl.arange(0, spec.LEVELS)
    if kind == spec.BLEND_MEAN:
        pivot = colour.merged(summaries + first * _SUMMARIES).gray
        if COLOURED:
            green = colour.merged(summaries + (first + 1) * _SUMMARIES).gray
            pivot = colour.luma(pivot, green, colour.merged(summaries + (first + 2) * _SUMMARIES).gray)
    elif kind == spec.AUTOCONTRAST:
        summary = colour.merged(summaries + plane * _SUMMARIES)
        pivot, spread = summary.lowest, summary.highest - summary.lowest
    elif kind == spec.EQUALIZE:
        new_levels = _equalized(histograms + plane * tl.num_programs(1) * spec.LEVELS, area)

    start = tl.program_id(1) * BLOCK
    while start < area:
        pixels = tl.minimum(start + tl.arange(0, BLOCK), area - 1)
        value = tl.load(x + plane * area + pixels)
        if kind == spec.MOVE:
            value = _move(x + plane * area, table, operation, geometry.place(pixels, width), (height, width), SMOOTH)
        elif (kind == spec.BLEND_BLACK) | (kind == spec.BLEND_MEAN):
            value = colour.blend(value, pivot, amount, table)
        elif kind == spec.BLEND_GRAY:
            if COLOURED:
                red = x + first * area + pixels
                gray = colour.luma(tl.load(red), tl.load(red + area), tl.load(red + 2 * area))
                value = colour.blend(value, gray, amount, table)
        elif kind == spec.BLEND_BLURRED:
            value = _sharpen(x + plane * area, value, table, amount, geometry.place(pixels, width), (height, width))
        elif kind == spec.POSTERIZE:
            value = _at_level(value, tl.floor((_level(value, low, high) + 0.5) / amount) * amount, low, high)
        elif kind == spec.SOLARIZE:
            value = tl.where(_level(value, low, high) >= amount, low + high - value, value)
        elif (kind == spec.AUTOCONTRAST) & (spread != 0):
            value = colour.clamp((value - pivot) * ((high - low) / spread) + low, low, high)
        elif kind == spec.EQUALIZE:
            level = tl.gather(new_levels, _level(value, low, high).to(tl.int32), 0)
            value = _at_level(value, level.to(tl.float32), low, high)
        offsets = start + tl.arange(0, BLOCK)
        tl.store(y + plane * area + offsets, value, offsets < area)
        start += tl.num_programs(1) * BLOCK


def apply(table: Tensor, x: Tensor, operations: Tensor, smooth: bool) -> Tensor:
    """The result of each image's operations in turn. x is overwritten."""
    (images, channels, height, width), division = x.shape, geometry.divide(x, _MOST_SHARES)
    grid, stride, y = (*division.grid, channels), operations.stride(0), torch.empty_like(x)
    summaries = x.new_empty(images, channels, colour.SUMMARY, colour.SHARES)
    histograms = x.new_empty(images, channels, grid[1], spec.LEVELS, dtype=torch.int32)
    for operation in operations.unbind(1):
        shared, constants = (table, operation, summaries, histograms), division.constants
        fastreg_policy_measure(grid, (x, *shared), (stride, height * width), division.warps, **constants)
        sizes = stride, height, width
        fastreg_policy(grid, (x, y, *shared), sizes, division.warps, SMOOTH=smooth, COLOURED=channels == 3, **constants)
        x, y = y, x
    return x
