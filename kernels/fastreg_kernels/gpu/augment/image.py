"""The augmentation kernel. Programs share out each image's pixels, one to a thread.

A step that needs a statistic of the whole image gives the image to one program, which samples it once more for each
such step instead of storing it. The kernel is compiled per set of steps, never for their amounts or for a shape.
"""

import zlib
from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from fastreg_kernels import augment as spec
from fastreg_kernels.augment import Plan
from fastreg_kernels.gpu import tuning
from fastreg_kernels.gpu.augment import geometry
from fastreg_kernels.gpu.augment.geometry import Axis, Image, Taps, drawn
from fastreg_kernels.gpu.launch import Kernel, device_function, hardware

_PIXELS_PER_THREAD = 2
_RED, _GREEN, _BLUE = map(tl.constexpr, spec.LUMA)
# Triton's disk cache does not see a module's attributes change, so the kernel takes a checksum of those that it reads.
_CONTRACT = zlib.crc32(repr([item for item in vars(spec).items() if item[0].isupper()]).encode())


class Colour(NamedTuple):
    shift: tl.tensor
    lowest: tl.tensor  # of the warped image
    highest: tl.tensor
    brightness: tl.tensor
    contrast: tl.tensor
    gray: tl.tensor  # the mean that contrast pivots on
    saturation: tl.tensor
    kept_channel: tl.tensor  # -1 for all


@device_function
def _clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, low, tl.PropagateNan.ALL), high, tl.PropagateNan.ALL)


@device_function
def _blend(x: tl.tensor, pivot: tl.tensor, factor: tl.tensor, table: tl.tensor) -> tl.tensor:
    return _clamp((x - pivot) * factor + pivot, tl.load(table + spec.LOWEST), tl.load(table + spec.HIGHEST))


@device_function
def _toned(
    image: Image, colour: Colour, taps: Taps, channel: tl.tensor, STEPS: tl.constexpr, FILL: tl.constexpr
) -> tl.tensor:
    x = geometry.sample(image, taps, channel, STEPS, FILL)
    if STEPS & spec.SHIFT_CHANNELS:
        x = _clamp(x + colour.shift, colour.lowest, colour.highest)
    if STEPS & spec.BRIGHTEN:
        x = _blend(x, tl.load(image.table + spec.BLACK), colour.brightness, image.table)
    if STEPS & spec.ADJUST_CONTRAST:
        x = _blend(x, colour.gray, colour.contrast, image.table)
    return x


@device_function
def _coloured(
    image: Image, colour: Colour, taps: Taps, channel: tl.tensor, STEPS: tl.constexpr, FILL: tl.constexpr
) -> tl.tensor:
    """A channel after all the colour steps. Over three unrolled channels, the compiler shares the gray value."""
    x = _toned(image, colour, taps, channel, STEPS, FILL)
    if STEPS & spec.SATURATE:
        gray = _RED * _toned(image, colour, taps, 0, STEPS, FILL) + _GREEN * _toned(image, colour, taps, 1, STEPS, FILL)
        x = _blend(x, gray + _BLUE * _toned(image, colour, taps, 2, STEPS, FILL), colour.saturation, image.table)
    if STEPS & spec.FILTER:
        kept = (colour.kept_channel < 0) | (colour.kept_channel == channel)
        x = tl.where(kept, x, tl.load(image.table + spec.BLACK))
    return x


@device_function
def _summary(
    image: Image, colour: Colour, STEPS: tl.constexpr, FILL: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr
) -> tuple:
    """The least and greatest value and the gray mean after these steps, then the float64 mean and variance.

    The compiler drops whichever of them the caller does not use.
    """
    area = image.rows.output * image.columns.output
    lowest, highest = tl.full((BLOCK,), float("inf"), tl.float32), tl.full((BLOCK,), float("-inf"), tl.float32)
    gray, sums, squares = (
        tl.full((BLOCK,), 0, tl.float32),
        tl.full((BLOCK,), 0, tl.float64),
        tl.full((BLOCK,), 0, tl.float64),
    )
    start = area * 0
    while start < area:
        pixels = start + tl.arange(0, BLOCK)
        taps = geometry.locate(image, tl.minimum(pixels, area - 1), STEPS, FILL)
        first = area * 0
        while first < (3 if GROUP == 3 else image.channels):
            for k in tl.static_range(GROUP):
                x = _coloured(image, colour, taps, k if GROUP == 3 else first, STEPS, FILL)
                lowest, highest = tl.minimum(lowest, x), tl.maximum(highest, x, tl.PropagateNan.ALL)
                x = tl.where(pixels < area, x, 0.0)
                gray += x * (1 / image.channels if GROUP == 1 else _RED if k == 0 else _GREEN if k == 1 else _BLUE)
                sums += x.to(tl.float64)
                squares += x.to(tl.float64) * x.to(tl.float64)
            first += GROUP
        start += BLOCK
    count = (area * image.channels).to(tl.float64)
    mean, any_nan = tl.sum(sums) / count, tl.sum(tl.where(highest != highest, highest, 0.0))
    return tl.min(lowest), tl.max(highest) + any_nan, tl.sum(gray) / area, mean, tl.sum(squares) / count - mean * mean


@device_function
def _colour(
    image: Image, values: tl.tensor, STEPS: tl.constexpr, FILL: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr
) -> Colour:
    shift, brightness, contrast = (
        drawn(values, spec.CHANNEL_SHIFT),
        drawn(values, spec.BRIGHTNESS),
        drawn(values, spec.CONTRAST),
    )
    saturation = tl.where(drawn(values, spec.GRAY) < 0, 0.0, drawn(values, spec.SATURATION))
    kept = tl.where(drawn(values, spec.FILTERED) < 0, drawn(values, spec.KEPT_CHANNEL).to(tl.int32), -1)
    # Each statistic is of the steps with lower flags, and is not read before it is known.
    colour = Colour(shift, shift, shift, brightness, contrast, shift, saturation, kept)
    if STEPS & spec.SHIFT_CHANNELS:
        summary = _summary(image, colour, STEPS & (spec.SHIFT_CHANNELS - 1), FILL, GROUP, BLOCK)
        colour = Colour(shift, summary[0], summary[1], brightness, contrast, shift, saturation, kept)
    if STEPS & spec.ADJUST_CONTRAST:
        summary = _summary(image, colour, STEPS & (spec.ADJUST_CONTRAST - 1), FILL, GROUP, BLOCK)
        colour = Colour(shift, colour.lowest, colour.highest, brightness, contrast, summary[2], saturation, kept)
    return colour


@Kernel
def fastreg_augment(
    x: tl.tensor,
    y: tl.tensor,
    table: tl.tensor,
    indices: tl.tensor,
    mean: tl.tensor,
    std: tl.tensor,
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
    FILL: tl.constexpr,
    GROUP: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BLOCK: tl.constexpr,
    CONTRACT: tl.constexpr,
) -> None:
    n, area = tl.program_id(0).to(tl.int64), output_height * output_width
    rows, columns = (
        Axis(height, row_stride, crop_height, output_height),
        Axis(width, column_stride, crop_width, output_width),
    )
    values = geometry.draw(table, seed, n)
    x += (n if indices is None else tl.load(indices + n)) * image_stride
    y += n * channels * area
    image = Image(
        x, channels, channel_stride.to(tl.int64), rows, columns, geometry.affine(rows, columns, values), table
    )
    colour = _colour(image, values, STEPS, FILL, GROUP, BLOCK)

    gain = tl.load(table + spec.RESCALE)
    if STEPS & spec.CENTER:
        summary = _summary(image, colour, STEPS, FILL, GROUP, BLOCK)
        centre = summary[3].to(tl.float32)
        remainder = (summary[3] - centre.to(tl.float64)).to(tl.float32)
        if STEPS & spec.SCALE:
            gain /= tl.abs(gain) * tl.sqrt(tl.maximum(summary[4].to(tl.float32), 0.0)) + spec.STD_EPSILON
    if STEPS & spec.ERASE:
        top, bottom, left, right = geometry.erased_box(rows, columns, values)

    start = tl.program_id(1) * BLOCK
    while start < area:
        pixels = start + tl.arange(0, BLOCK)
        taps = geometry.locate(image, tl.minimum(pixels, area - 1), STEPS, FILL)
        first = area * 0
        while first < (3 if GROUP == 3 else channels):
            results = ()
            for k in tl.static_range(GROUP):  # all of a group's loads come before its first store
                value = _coloured(image, colour, taps, k if GROUP == 3 else first, STEPS, FILL)
                value = (value - centre - remainder if STEPS & spec.CENTER else value) * gain
                if mean is not None:
                    value -= tl.load(mean + first + k)
                if std is not None:
                    value *= 1 / tl.load(std + first + k)
                if STEPS & spec.ERASE:
                    row, column = pixels // output_width, pixels % output_width
                    erased = (row >= top) & (row < bottom) & (column >= left) & (column < right)
                    value = tl.where(erased, tl.load(table + spec.ERASE_VALUE), value)
                results += (value,)  # type: ignore[assignment]
            for k in tl.static_range(GROUP):
                offsets = pixels * channels + (first + k) if INTERLEAVED else (first + k) * area + pixels
                tl.store(y + offsets, results[k], pixels < area)
            first += GROUP
        start += tl.num_programs(1) * BLOCK


def augment(
    plan: Plan,
    table: Tensor,
    x: Tensor,
    indices: Tensor | None,
    mean: Tensor | None,
    std: Tensor | None,
    seed: Tensor | None,
    y: Tensor,
) -> None:
    settings, machine = tuning.current, hardware(x.device)
    (images, channels, output_height, output_width), (height, width), strides = y.shape, x.shape[2:], x.stride()
    threads, shares = settings.resident_threads, 1
    if not plan.steps & spec.REDUCING:  # enough programs to fill the device twice, and no more: each draws again
        threads = settings.threads
        wanted = 2 * machine.multiprocessors * settings.resident_threads // threads
        shares = min(-(-output_height * output_width // (threads * _PIXELS_PER_THREAD)), -(-wanted // images))
    rows = (height, strides[2] * (height > 1), plan.crop_height, output_height)
    columns = (width, strides[3] * (width > 1), plan.crop_width, output_width)
    fastreg_augment(
        (images, shares),
        (x, y, table, indices, mean, std, seed),
        (channels, strides[0], strides[1], *rows, *columns),
        threads // machine.warp_size,
        STEPS=plan.steps,
        FILL=plan.fill,
        GROUP=3 if channels == 3 else 1,
        INTERLEAVED=not y.is_contiguous(),
        BLOCK=threads * _PIXELS_PER_THREAD,
        CONTRACT=_CONTRACT,
    )
