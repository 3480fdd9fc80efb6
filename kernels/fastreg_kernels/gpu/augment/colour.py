"""The colour formulas, and the partial statistics that the programs working on one image merge into the image's."""

from typing import NamedTuple

import triton.language as tl

from fastreg_kernels import augment as spec
from fastreg_kernels.gpu.launch import device_function

SHARES = 64  # the most programs that summarise one image
SUMMARY = 6
_SHARES = tl.constexpr(SHARES)
_RED, _GREEN, _BLUE = map(tl.constexpr, spec.LUMA)


class Summary(NamedTuple):
    """Float32 statistics of the values in each lane, in a program's share of an image, or in a whole image."""

    lowest: tl.tensor
    highest: tl.tensor  # NaN if any value is
    gray: tl.tensor  # a weighted sum
    number: tl.tensor
    mean: tl.tensor
    squares: tl.tensor  # about the mean


@device_function
def clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, low, tl.PropagateNan.ALL), high, tl.PropagateNan.ALL)


@device_function
def blend(x: tl.tensor, pivot: tl.tensor, factor: tl.tensor, table: tl.tensor) -> tl.tensor:
    return clamp((x - pivot) * factor + pivot, tl.load(table + spec.LOWEST), tl.load(table + spec.HIGHEST))


@device_function
def luma(red: tl.tensor, green: tl.tensor, blue: tl.tensor) -> tl.tensor:
    return red * _RED + green * _GREEN + blue * _BLUE


@device_function
def turned(red: tl.tensor, green: tl.tensor, blue: tl.tensor, turns: tl.tensor, CHANNEL: tl.constexpr) -> tl.tensor:
    """One channel after the hue is rotated. Each pixel keeps its greatest and least channel value, and the channel's
    new value lies between them according to its distance from the new hue.
    """
    top = tl.maximum(tl.maximum(red, green, tl.PropagateNan.ALL), blue, tl.PropagateNan.ALL)
    chroma = top - tl.minimum(tl.minimum(red, green), blue)
    rise = tl.where(top == red, green - blue, tl.where(top == green, blue - red, red - green))
    sixths = tl.where(top == red, 0.0, tl.where(top == green, 2.0, 4.0)) + rise / tl.where(chroma > 0, chroma, 1.0)
    away = sixths + turns * 6 - 2 * CHANNEL
    return top - chroma * clamp(tl.abs(away - tl.floor(away * (1 / 6) + 0.5) * 6) - 1, 0.0, 1.0)


@device_function
def no_values(BLOCK: tl.constexpr) -> Summary:
    zero = tl.full((BLOCK,), 0, tl.float32)
    return Summary(zero + float("inf"), zero - float("inf"), zero, zero, zero, zero)


@device_function
def include(lanes: Summary, x: tl.tensor, valid: tl.tensor, weight: tl.tensor) -> Summary:
    """Welford's update. A lane that is not valid has to repeat a value of the image."""
    count, rise = lanes.number + valid.to(tl.float32), tl.where(valid, x - lanes.mean, 0.0)
    mean = lanes.mean + rise / tl.maximum(count, 1.0)
    lowest, highest = tl.minimum(lanes.lowest, x), tl.maximum(lanes.highest, x, tl.PropagateNan.ALL)
    gray = lanes.gray + tl.where(valid, x * weight, 0.0)
    return Summary(lowest, highest, gray, count, mean, lanes.squares + rise * (x - mean))


@device_function
def _joined(parts: Summary) -> Summary:
    count = tl.sum(parts.number)
    mean = tl.sum(parts.mean * parts.number) / count
    squares = tl.sum(parts.squares + parts.number * (parts.mean - mean) * (parts.mean - mean))
    any_nan = tl.sum(tl.where(parts.highest != parts.highest, parts.highest, 0.0))
    return Summary(tl.min(parts.lowest), tl.max(parts.highest) + any_nan, tl.sum(parts.gray), count, mean, squares)


@device_function
def leave(summaries: tl.tensor, lanes: Summary, MOMENTS: tl.constexpr) -> None:
    """Stores this program's column of [SUMMARY, SHARES]: the last three fields if MOMENTS, or else the first three."""
    summary = _joined(lanes)
    for k in tl.static_range(3 if MOMENTS else 0, 6 if MOMENTS else 3):
        tl.store(summaries + k * _SHARES + tl.program_id(1), summary[k])


@device_function
def merged(summaries: tl.tensor) -> Summary:
    """Joins the summaries that an earlier launch on the same grid stored. The compiler drops unread fields."""
    shares = tl.arange(0, _SHARES)
    at, left = summaries + shares, shares < tl.num_programs(1)
    return _joined(
        Summary(
            tl.load(at, left, float("inf")),
            tl.load(at + _SHARES, left, float("-inf")),
            tl.load(at + 2 * _SHARES, left, 0.0),
            tl.load(at + 3 * _SHARES, left, 0.0),
            tl.load(at + 4 * _SHARES, left, 0.0),
            tl.load(at + 5 * _SHARES, left, 0.0),
        )
    )
