"""Resizes a box of each image into float32 planes. A thread walks its pixel's window, whose rows its neighbours share.

Each mean is a running one, m += (x - m) w / (the weights so far), so that a flat image stays exactly flat.
"""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from fastreg_kernels import augment as spec
from fastreg_kernels.augment import Batch, Plan
from fastreg_kernels.gpu.augment import geometry
from fastreg_kernels.gpu.augment.geometry import Axis, drawn
from fastreg_kernels.gpu.launch import Kernel, device_function, quotient


class Window(NamedTuple):
    """Along one axis, the source pixels of some outputs. See `fastreg_kernels.augment` for the units."""

    offsets: tl.tensor  # of each output's first source pixel
    counts: tl.tensor
    most: tl.tensor  # a bound on the counts
    rise: tl.tensor  # that pixel's distance from the start of the triangle of weights, which is 2 * reach wide
    fall: tl.tensor  # and its distance from the end
    step: tl.tensor


@device_function
def window(box: tl.tensor, axis: Axis, flip: tl.tensor, outputs: tl.tensor, STEPS: tl.constexpr) -> Window:
    start = tl.minimum(tl.maximum(tl.load(box), 0), axis.size - 1)
    length = tl.minimum(tl.maximum(tl.load(box + 1), 1), axis.size - start)
    resized = tl.minimum(tl.maximum(tl.load(box + 2), axis.output), spec.MAX_RESIZED)
    skip = tl.minimum(tl.maximum(tl.load(box + 3), 0), resized - axis.output)
    centre = ((tl.where(flip < 0, axis.output - 1 - outputs, outputs) + skip) * 4 + 2) * length
    if STEPS & spec.BILINEAR:
        reach = (tl.maximum(length, resized) if STEPS & spec.ANTIALIAS else resized) * 4
    else:
        centre, reach = centre + 1, resized * 2
    first = quotient(tl.maximum(centre - reach + resized * 2, 0), resized * 4)
    end = tl.minimum(quotient(centre + reach + resized * 2 - 1, resized * 4), length)
    distance = (first * 4 + 2) * resized - centre
    return Window(
        (first + start).to(tl.int32) * axis.stride,
        (end - first).to(tl.int32),
        quotient(reach + resized * 2 - 1, resized * 2).to(tl.int32),
        (reach + distance).to(tl.float32),
        (reach - distance).to(tl.float32),
        (resized * 4).to(tl.float32),
    )


@device_function
def _weigh(taps: Window, tap: tl.tensor, total: tl.tensor) -> tuple:
    """This tap's share of the weights so far, and their new total."""
    moved = tap.to(tl.float32) * taps.step
    weight = tl.maximum(tl.minimum(taps.rise + moved, taps.fall - moved), 0.0)
    return weight / (total + weight), total + weight


@device_function
def _include(
    means: tl.tuple, values: tl.tuple, taps: Window, tap: tl.tensor, share: tl.tensor, GROUP: tl.constexpr
) -> tuple:
    results = ()
    for k in tl.static_range(GROUP):
        mean = tl.where(tap == 0, values[k], means[k] + (values[k] - means[k]) * share)
        results += (tl.where(tap < taps.counts, mean, means[k]),)  # type: ignore[assignment]
    return results


@device_function
def _zeros(GROUP: tl.constexpr, BLOCK: tl.constexpr) -> tuple:
    zeros = ()
    for _ in tl.static_range(GROUP):
        zeros += (tl.full((BLOCK,), 0, tl.float32),)  # type: ignore[assignment]
    return zeros


@device_function
def _row_means(
    x: tl.tensor, strides: tl.tuple, across: Window, inside: tl.tensor, GROUP: tl.constexpr, BLOCK: tl.constexpr
) -> tuple:
    means, total, tap = _zeros(GROUP, BLOCK), tl.full((BLOCK,), 0, tl.float32), across.most * 0
    while tap < across.most:
        values = ()
        for k in tl.static_range(GROUP):
            loaded = tl.load(x + k * strides[0] + tap * strides[1], inside & (tap < across.counts), 0)
            values += (loaded.to(tl.float32),)  # type: ignore[assignment]
        share, total = _weigh(across, tap, total)
        means = _include(means, values, across, tap, share, GROUP)
        tap += 1
    return means


@Kernel
def fastreg_resize(
    x: tl.tensor,
    y: tl.tensor,
    table: tl.tensor,
    sources: tl.tensor,
    indices: tl.tensor,
    boxes: tl.tensor,
    seed: tl.tensor,
    channels: tl.int32,
    image_stride: tl.int64,
    channel_stride: tl.int64,
    height: tl.int32,
    row_stride: tl.int32,
    crop_height: tl.int32,
    output_height: tl.int32,
    width: tl.int32,
    column_stride: tl.int32,
    crop_width: tl.int32,
    output_width: tl.int32,
    STEPS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
    CONTRACT: tl.constexpr,
) -> None:
    n, area = tl.program_id(0).to(tl.int64), output_height * output_width
    rows = Axis(height, row_stride, crop_height, output_height)
    columns = Axis(width, column_stride, crop_width, output_width)
    image, plane, rows, columns = geometry.find(x, sources, indices, n, (image_stride, channel_stride), rows, columns)
    values = geometry.draw(table, seed, n)
    flip_y, flip_x = drawn(values, spec.FLIP_Y), drawn(values, spec.FLIP_X)

    start = tl.program_id(1) * BLOCK
    while start < area:
        pixels = start + tl.arange(0, BLOCK)
        row, column = geometry.place(tl.minimum(pixels, area - 1), output_width)
        down = window(boxes + n * 8, rows, flip_y, row, STEPS)
        across = window(boxes + n * 8 + 4, columns, flip_x, column, STEPS)
        first = area * 0
        while first < channels:
            means, total, tap = _zeros(GROUP, BLOCK), tl.full((BLOCK,), 0, tl.float32), area * 0
            while tap < down.most:
                line = image + first * plane + (down.offsets + across.offsets + tap * rows.stride)
                found = _row_means(line, (plane, columns.stride), across, tap < down.counts, GROUP, BLOCK)
                share, total = _weigh(down, tap, total)
                means = _include(means, found, down, tap, share, GROUP)
                tap += 1
            for k in tl.static_range(GROUP):
                tl.store(y + (n * channels + first + k) * area + pixels, means[k], pixels < area)
            first += GROUP
        start += tl.num_programs(1) * BLOCK


def resize(plan: Plan, table: Tensor, batch: Batch, y: Tensor) -> None:
    division = geometry.divide(y)
    fastreg_resize(
        division.grid,
        (batch.x, y, table, batch.sources, batch.indices, batch.boxes, batch.seed),
        geometry.sizes(plan, batch.x, y),
        division.warps,
        STEPS=plan.steps & (spec.BILINEAR | spec.ANTIALIAS),
        GROUP=3 if y.shape[1] == 3 else 1,
        **division.constants,
    )
