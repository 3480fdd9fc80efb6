"""The kernel that warps, recolours, normalises and erases. Programs share out each image's pixels.

A step that needs a statistic of the whole image adds a launch, which samples the image instead of storing it. Each of
its programs leaves a summary of its share, and later ones merge those. The kernel is compiled per set of steps, never
for their amounts or for a shape.
"""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from fastreg_kernels import augment as spec
from fastreg_kernels.augment import Batch, Plan
from fastreg_kernels.gpu.augment import colour as colours
from fastreg_kernels.gpu.augment import geometry
from fastreg_kernels.gpu.augment.colour import SHARES, SUMMARY, clamp
from fastreg_kernels.gpu.augment.geometry import Axis, Image, Taps, drawn
from fastreg_kernels.gpu.launch import Kernel, device_function

_MEASURED = (spec.SHIFT_CHANNELS, spec.ADJUST_CONTRAST, spec.CENTER)  # in the order of each image's summaries
_SUMMARIES = tl.constexpr(SHARES * SUMMARY)


class Colour(NamedTuple):
    shift: tl.tensor
    lowest: tl.tensor  # of the warped image
    highest: tl.tensor
    brightness: tl.tensor
    contrast: tl.tensor
    gray: tl.tensor  # the mean that contrast pivots on
    saturation: tl.tensor
    hue: tl.tensor
    kept_channel: tl.tensor  # -1 for all


@device_function
def _toned(
    image: Image, colour: Colour, taps: Taps, channel: tl.tensor, STEPS: tl.constexpr, FILL: tl.constexpr
) -> tl.tensor:
    x = geometry.sample(image, taps, channel, STEPS, FILL)
    if STEPS & spec.SHIFT_CHANNELS:
        x = clamp(x + colour.shift, colour.lowest, colour.highest)
    if STEPS & spec.BRIGHTEN:
        x = colours.blend(x, tl.load(image.table + spec.BLACK), colour.brightness, image.table)
    if STEPS & spec.ADJUST_CONTRAST:
        x = colours.blend(x, colour.gray, colour.contrast, image.table)
    return x


@device_function
def _coloured(
    image: Image, colour: Colour, taps: Taps, channel: tl.tensor, STEPS: tl.constexpr, FILL: tl.constexpr
) -> tl.tensor:
    """A channel after all the colour steps. Over three unrolled channels, the compiler shares the common work."""
    if STEPS & (spec.SATURATE | spec.TURN_HUE):
        red, green = _toned(image, colour, taps, 0, STEPS, FILL), _toned(image, colour, taps, 1, STEPS, FILL)
        blue = _toned(image, colour, taps, 2, STEPS, FILL)
        if STEPS & spec.SATURATE:
            gray, factor = colours.luma(red, green, blue), colour.saturation
            red, green = colours.blend(red, gray, factor, image.table), colours.blend(green, gray, factor, image.table)
            blue = colours.blend(blue, gray, factor, image.table)
        if STEPS & spec.TURN_HUE:
            x = colours.turned(red, green, blue, colour.hue, channel)
        else:
            x = red if channel == 0 else green if channel == 1 else blue
    else:
        x = _toned(image, colour, taps, channel, STEPS, FILL)
    if STEPS & spec.FILTER:
        kept = (colour.kept_channel < 0) | (colour.kept_channel == channel)
        x = tl.where(kept, x, tl.load(image.table + spec.BLACK))
    return x


@device_function
def _colour(values: tl.tensor, summaries: tl.tensor, STEPS: tl.constexpr) -> Colour:
    shift, brightness = drawn(values, spec.CHANNEL_SHIFT), drawn(values, spec.BRIGHTNESS)
    saturation = tl.where(drawn(values, spec.GRAY) < 0, 0.0, drawn(values, spec.SATURATION))
    kept = tl.where(drawn(values, spec.FILTERED) < 0, drawn(values, spec.KEPT_CHANNEL).to(tl.int32), -1)
    lowest, highest, gray = shift, shift, shift  # unread without their steps
    if STEPS & spec.SHIFT_CHANNELS:
        summary = colours.merged(summaries)
        lowest, highest = summary.lowest, summary.highest
    if STEPS & spec.ADJUST_CONTRAST:
        gray = colours.merged(summaries + _SUMMARIES).gray
    contrast, hue = drawn(values, spec.CONTRAST), drawn(values, spec.HUE)
    return Colour(shift, lowest, highest, brightness, contrast, gray, saturation, hue, kept)


@device_function
def _pivot(image: Image, colour: Colour, STEPS: tl.constexpr, FILL: tl.constexpr) -> tl.tensor:
    """The image's first value. Moments about it do not cancel, and those of a flat image are exactly zero."""
    corner = tl.full((1,), 0, tl.int32)
    return tl.sum(_coloured(image, colour, geometry.locate(image, (corner, corner), STEPS, FILL), 0, STEPS, FILL))


@device_function
def _summarise(
    image: Image,
    colour: Colour,
    summaries: tl.tensor,
    STEPS: tl.constexpr,
    MEASURED: tl.constexpr,
    FILL: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    area, lanes = image.rows.output * image.columns.output, colours.no_values(BLOCK)
    pivot = _pivot(image, colour, STEPS, FILL) if MEASURED == spec.CENTER else 0.0
    start = tl.program_id(1) * BLOCK
    while start < area:
        pixels = start + tl.arange(0, BLOCK)
        taps = geometry.locate(image, geometry.place(tl.minimum(pixels, area - 1), image.columns.output), STEPS, FILL)
        first = area * 0
        while first < (3 if GROUP == 3 else image.channels):
            for k in tl.static_range(GROUP):
                x = _coloured(image, colour, taps, k if GROUP == 3 else first, STEPS, FILL) - pivot
                share = (
                    1 / image.channels if GROUP == 1 else colours.luma(1.0 * (k == 0), 1.0 * (k == 1), 1.0 * (k == 2))
                )
                lanes = colours.include(lanes, x, pixels < area, share / area)
            first += GROUP
        start += tl.num_programs(1) * BLOCK
    summaries += _SUMMARIES * (0 if MEASURED == spec.SHIFT_CHANNELS else 2 if MEASURED == spec.CENTER else 1)
    colours.leave(summaries, lanes, MEASURED == spec.CENTER)


@device_function
def _write(
    image: Image,
    colour: Colour,
    values: tl.tensor,
    summaries: tl.tensor,
    mean: tl.tensor,
    std: tl.tensor,
    y: tl.tensor,
    STEPS: tl.constexpr,
    FILL: tl.constexpr,
    FINAL: tl.constexpr,
    GROUP: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    area, width, channels = image.rows.output * image.columns.output, image.columns.output, image.channels
    gain = tl.load(image.table + spec.RESCALE) if FINAL else 1.0
    if STEPS & spec.CENTER:
        pivot, summary = _pivot(image, colour, STEPS, FILL), colours.merged(summaries + 2 * _SUMMARIES)
        if STEPS & spec.SCALE:
            gain /= tl.abs(gain) * tl.sqrt(summary.squares / summary.number) + spec.STD_EPSILON
    if STEPS & spec.ERASE:
        top, bottom, left, right = geometry.erased_box(image.rows, image.columns, values)

    start = tl.program_id(1) * BLOCK
    while start < area:
        pixels = start + tl.arange(0, BLOCK)
        row, column = geometry.place(tl.minimum(pixels, area - 1), width)
        taps = geometry.locate(image, (row, column), STEPS, FILL)
        first = area * 0
        while first < (3 if GROUP == 3 else channels):
            results = ()
            for k in tl.static_range(GROUP):  # all of a group's loads come before its first store
                value = _coloured(image, colour, taps, k if GROUP == 3 else first, STEPS, FILL)
                value = (value - pivot - summary.mean if STEPS & spec.CENTER else value) * gain
                if mean is not None:
                    value -= tl.load(mean + first + k)
                if std is not None:
                    value *= 1 / tl.load(std + first + k)
                if STEPS & spec.ERASE:
                    erased = (row >= top) & (row < bottom) & (column >= left) & (column < right)
                    value = tl.where(erased, tl.load(image.table + spec.ERASE_VALUE), value)
                results += (value,)  # type: ignore[assignment]
            for k in tl.static_range(GROUP):
                offsets = pixels * channels + (first + k) if INTERLEAVED else (first + k) * area + pixels
                tl.store(y + offsets, results[k], pixels < area)
            first += GROUP
        start += tl.num_programs(1) * BLOCK


@Kernel
def fastreg_augment(
    x: tl.tensor,
    y: tl.tensor,
    table: tl.tensor,
    indices: tl.tensor,
    mean: tl.tensor,
    std: tl.tensor,
    seed: tl.tensor,
    summaries: tl.tensor,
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
    MEASURED: tl.constexpr,
    FILL: tl.constexpr,
    FINAL: tl.constexpr,
    GROUP: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BLOCK: tl.constexpr,
    CONTRACT: tl.constexpr,
) -> None:
    n = tl.program_id(0).to(tl.int64)
    rows = Axis(height, row_stride, crop_height, output_height)
    columns = Axis(width, column_stride, crop_width, output_width)
    found = geometry.find(x, None, indices, n, (image_stride, channel_stride), rows, columns)
    values = geometry.draw(table, seed, n)
    image = Image(found[0], channels, found[1], rows, columns, geometry.affine(rows, columns, values), table)
    if summaries is not None:
        summaries += n * 3 * _SUMMARIES
    colour = _colour(values, summaries, STEPS)
    if MEASURED:
        _summarise(image, colour, summaries, STEPS, MEASURED, FILL, GROUP, BLOCK)
    else:
        y += n * channels * output_height * output_width
        _write(image, colour, values, summaries, mean, std, y, STEPS, FILL, FINAL, GROUP, INTERLEAVED, BLOCK)


def transform(
    plan: Plan, table: Tensor, batch: Batch, mean: Tensor | None, std: Tensor | None, y: Tensor, final: bool
) -> None:
    """All steps but RESIZE and POLICY. Unless `final`, it leaves out RESCALE."""
    measured = [step for step in _MEASURED if plan.steps & step]
    division = geometry.divide(y, SHARES) if measured else geometry.divide(y)
    summaries = table.new_empty(len(y), len(_MEASURED), SUMMARY, SHARES) if measured else None
    scalars, group = geometry.sizes(plan, batch.x, y), 3 if y.shape[1] == 3 else 1
    for step in (*measured, 0):
        written = (None, None, None) if step else (y, mean, std)
        fastreg_augment(
            division.grid,
            (batch.x, written[0], table, batch.indices, *written[1:], batch.seed, summaries),
            scalars,
            division.warps,
            STEPS=plan.steps & (step - 1),  # the steps before this one, which have lower flags; all of them for step 0
            MEASURED=step,
            FILL=plan.fill,
            FINAL=final,
            GROUP=group,
            INTERLEAVED=not (step or y.is_contiguous()),
            **division.constants,
        )
