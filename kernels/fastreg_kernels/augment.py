"""What the augmentation kernels compute, and what both backends' launchers take.

`augment(plan, table, x, indices, mean, std, seed, y)` writes image indices[n] of x, transformed, into y[n]. x is
[M, C, H, W] with any strides that keep a plane within MAX_EXTENT elements; y is dense, contiguous or channels last.
`indices` (int64, in range), `mean` and `std` (float32 [C]) are contiguous, or None. `seed` is None if no draw is
random. Every step computes in float32.

Geometry, from an output pixel back to the input: flip, scale to the crop's size (pixel centres, clamped), add the
crop's offset, then rotation . shift . shear . zoom about the input's centre, and the fill mode. The other steps follow
in the order of their flags below.

`mix(x, shares, centres, y, kept)` mixes image n of x with image n - 1 into y[n], and writes the share that it keeps to
kept[n]. Without `centres` it blends them by shares[n]; a share of 1 copies. With them it pastes a box about centres[n]
(row and column, as fractions), whose sides are sqrt(1 - shares[n]) of the image's, clipped and rounded to pixels.
x and y are dense in one layout. The rest are contiguous, and float64 if x is, or else float32.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

FILL_MODES = ("nearest", "constant", "reflect", "wrap")
FILL_NEAREST, FILL_CONSTANT, FILL_REFLECT, FILL_WRAP = range(4)
MAX_EXTENT = 2**30  # offsets within a plane are 32-bit
LUMA = (0.2989, 0.587, 0.114)

WARP = 1  # without it, the output's pixels are the input's
BILINEAR = 2  # without it, the nearest pixel
SHIFT_CHANNELS = 4  # clipped to the warped image's own range
BRIGHTEN = 8  # this step and the next two are clipped to [LOWEST, HIGHEST]
ADJUST_CONTRAST = 16
SATURATE = 32  # three channels only; also makes an image gray
FILTER = 64
CENTER = 128  # samplewise, after RESCALE
SCALE = 256  # samplewise, only with CENTER; (x - mean) / std follows
ERASE = 512
REDUCING = SHIFT_CHANNELS | ADJUST_CONTRAST | CENTER  # these need the whole image
STD_EPSILON = 1e-6

# Each image's random numbers. Draw d of image n is made from word d % 4 of the stream's block n * DRAW_BLOCKS + d // 4,
# as u = (word >> 8) / 2^24. An event (a flip, GRAY, FILTERED, ERASED) happens if its value is negative.
ANGLE, SHEAR, ZOOM_X, ZOOM_Y, SHIFT_X, SHIFT_Y, FLIP_X, FLIP_Y, CROP_X, CROP_Y = range(10)
CHANNEL_SHIFT, BRIGHTNESS, CONTRAST, SATURATION, GRAY, FILTERED, KEPT_CHANNEL = range(10, 17)
ERASED, ERASE_AREA, ERASE_LOG_RATIO, ERASE_X, ERASE_Y = range(17, 22)
DRAW_BLOCKS = 6
DRAWS = 4 * DRAW_BLOCKS

# The float32 table holds each draw's low, then its span, then its count; the constants; then lists of choices.
# A draw's value is low + span * u, or, if it has a count, table[low + floor(count * u)].
SPANS, COUNTS = DRAWS, 2 * DRAWS
CVAL, LOWEST, HIGHEST, BLACK, RESCALE, ERASE_VALUE, SLACK, CHOICES = range(3 * DRAWS, 3 * DRAWS + 8)
# A point within SLACK of the image is inside it, and one within SLACK of a tie rounds up. Otherwise float32's
# rounding errors would fill a border after a quarter turn, and pick pixels unevenly when resizing.
SLACK_PER_PIXEL = 2.0**-20


class Plan(NamedTuple):
    """The steps to take. Their amounts are in the table, so that no kernel is specialised on them."""

    steps: int
    fill: int
    crop_height: int
    crop_width: int


class Uniform(NamedTuple):
    low: float
    high: float


Distribution = Uniform | Sequence[float]  # a sequence lists equally likely values


def build_table(draws: Mapping[int, Distribution], constants: Mapping[int, float]) -> list[float]:
    """The table's values. A draw that is not given leaves the image as it is."""
    table = [0.0] * CHOICES
    for factor in (ZOOM_X, ZOOM_Y, BRIGHTNESS, CONTRAST, SATURATION, RESCALE):
        table[factor] = 1.0
    for position, value in constants.items():
        table[position] = value
    for draw, distribution in draws.items():
        if isinstance(distribution, Uniform):
            table[draw], table[SPANS + draw] = distribution.low, distribution.high - distribution.low
        else:
            table[draw], table[COUNTS + draw] = len(table), len(distribution)
            table.extend(distribution)
    return table


def fault(plan: Plan, table: Sequence[float], source: Sequence[int], size: Sequence[int]) -> str | None:
    """Why the kernels might leave their memory with these settings, on [C, H, W] images and an output of this size."""
    if len(table) < CHOICES or not 0 <= plan.fill < len(FILL_MODES) or not 0 <= table[SLACK] < 0.25:
        return "the table or the fill mode is malformed"
    if not all(0 < side <= 2**17 for side in (*plan[2:], *size)) or source[0] * math.prod(size) > MAX_EXTENT:
        return "a size is out of range"
    if not plan.steps & WARP and tuple(source[1:]) != tuple(size):
        return "the size changes without a warp"
    if plan.steps & SATURATE and source[0] != 3:
        return "saturation needs three channels"
    for draw in range(DRAWS):
        low, span, count = table[draw], table[SPANS + draw], table[COUNTS + draw]
        if count != 0 and not (CHOICES <= low < low + count <= len(table) < 2**23):
            return "a list of choices lies outside the table"
        values = table[int(low) : math.ceil(low + count)] if count else (low, low + span)
        if draw <= CROP_Y and not all(abs(value) <= 2**31 for value in values):
            return "a geometric draw is out of range"
    return None
