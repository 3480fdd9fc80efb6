"""What the augmentation kernels compute, and what both backends' launchers take.

`augment(plan, table, batch, mean, std, y)` writes image indices[n] of a Batch, transformed, into y[n]. y is dense,
contiguous or channels last. `mean` and `std` (float32 [C]) are contiguous, or None. Every step computes in float32.

WARP's geometry, from an output pixel back to the input: flip, scale to the crop's size (pixel centres, clamped), add
the crop's offset, then rotation . shift . shear . zoom about the input's centre, and the fill mode. The other steps
follow in the order of their flags below.

RESIZE takes its place: a launch has one or the other. Along each axis a box (start, L, R, skip) resizes the L pixels
from `start` to R, and keeps those from `skip` on, which may then be flipped. Pixel p of the R is a weighted mean of the
pixels i of the L. With lengths in units of 1 / 4R pixels, its centre is (4p + 2) L, and theirs are (4i + 2) R. A weight
falls linearly with the distance, to zero at 4 max(L, R) with ANTIALIAS, or else at 4R. Without BILINEAR that reach is
2R, and the centre is moved by 1 to break ties. Boxes are clamped to the image.

`follow(plan, table, batch, fill, y)` gives a Batch of masks the same geometry by nearest neighbour, and writes `fill`
where an image gets CVAL. y is contiguous. The plan has no BILINEAR.

`mix(x, shares, centres, y, kept)` mixes image n of x with image n - 1 into y[n], and writes the share that it keeps to
kept[n]. Without `centres` it blends them by shares[n]; a share of 1 copies. With them it pastes a box about centres[n]
(row and column, as fractions), whose sides are sqrt(1 - shares[n]) of the image's, clipped and rounded to pixels.
A negative row makes that image blend. x and y are dense in one layout. The rest are contiguous, and float64 if x is,
or else float32.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

FILL_MODES = ("nearest", "constant", "reflect", "wrap")
FILL_NEAREST, FILL_CONSTANT, FILL_REFLECT, FILL_WRAP = range(4)
MAX_EXTENT = 2**30  # offsets within a plane are 32-bit
MAX_LENGTH = 2**17  # of a side
MAX_RESIZED = 2**31  # a box's R
LUMA = (0.2989, 0.587, 0.114)

WARP = 1  # without it or RESIZE, the output's pixels are the input's
RESIZE = 2
BILINEAR = 4  # without it, the nearest pixel
ANTIALIAS = 8
POLICY = 16  # one or three channels only
SHIFT_CHANNELS = 32  # clipped to the warped image's own range
BRIGHTEN = 64  # this step and the next two are clipped to [LOWEST, HIGHEST]
ADJUST_CONTRAST = 128
SATURATE = 256  # three channels only; also makes an image gray
TURN_HUE = 512  # three channels only
FILTER = 1024
CENTER = 2048  # samplewise, after RESCALE
SCALE = 4096  # samplewise, only with CENTER; (x - mean) / std follows
ERASE = 8192
REDUCING = POLICY | SHIFT_CHANNELS | ADJUST_CONTRAST | CENTER  # these need the whole image
STD_EPSILON = 1e-6

# Each image's random numbers. Draw d of image n is made from word d % 4 of the stream's block n * DRAW_BLOCKS + d // 4,
# as u = (word >> 8) / 2^24. An event (a flip, GRAY, FILTERED, ERASED) happens if its value is negative.
ANGLE, SHEAR, ZOOM_X, ZOOM_Y, SHIFT_X, SHIFT_Y, FLIP_X, FLIP_Y, CROP_X, CROP_Y = range(10)
CHANNEL_SHIFT, BRIGHTNESS, CONTRAST, SATURATION, GRAY, FILTERED, KEPT_CHANNEL = range(10, 17)
ERASED, ERASE_AREA, ERASE_LOG_RATIO, ERASE_X, ERASE_Y = range(17, 22)
HUE = 22  # in turns
DRAW_BLOCKS = 6
DRAWS = 4 * DRAW_BLOCKS

# The float32 table holds each draw's low, then its span, then its count; the constants; then lists of choices.
# A draw's value is low + span * u, or, if it has a count, table[low + floor(count * u)].
SPANS, COUNTS = DRAWS, 2 * DRAWS
CVAL, LOWEST, HIGHEST, BLACK, RESCALE, ERASE_VALUE, SLACK, CHOICES = range(3 * DRAWS, 3 * DRAWS + 8)
# A point within SLACK of the image is inside it, and one within SLACK of a tie rounds up. Otherwise float32's
# rounding errors would fill a border after a quarter turn, and pick pixels unevenly when resizing.
SLACK_PER_PIXEL = 2.0**-20

# A policy's operation is a row of OPERATION float32 numbers: its kind, its amount, and then the source's row and its
# column, each as (per row, per column, origin). Pixels lie in [LOWEST, HIGHEST], which is divided into LEVELS.
KIND, AMOUNT, SOURCE_ROW, SOURCE_COLUMN, OPERATION = 0, 1, 2, 5, 8
LEVELS = 256
KEEP = 0  # leaves the image unchanged, as does any unknown kind
MOVE = 1  # samples the image on an endless background of CVAL
BLEND_BLACK, BLEND_GRAY, BLEND_MEAN, BLEND_BLURRED = range(2, 6)  # clips pivot + amount * (x - pivot)
POSTERIZE = 6  # rounds to a level, and that down to a multiple of the amount
SOLARIZE = 7  # inverts from the level that the amount gives
AUTOCONTRAST, EQUALIZE = 8, 9  # by channel

# A row of `sources` places one image of a list. Its distance from the first is in bytes.
DISTANCE, HEIGHT, WIDTH, CHANNEL_STRIDE, ROW_STRIDE, COLUMN_STRIDE, SOURCE = range(7)


class Batch(NamedTuple):
    """Images or masks, and what decides their geometry. All but x are contiguous.

    x has any strides that keep a plane within MAX_EXTENT elements. Images to RESIZE have to be `in_runs`.
    """

    x: Tensor  # [M, C, H, W]. For a list it holds only the first image
    sources: Tensor | None  # int64 [N, SOURCE] for a list, which needs RESIZE
    indices: Tensor | None  # int64 [N], in range
    boxes: Tensor | None  # int64 [N, 2, 4] for RESIZE: of the rows, and of the columns
    operations: Tensor | None  # float32 [N, K, OPERATION] for POLICY
    seed: Tensor | None  # None if no draw is random
    first: int = 0  # the first image's number in the random stream; on a GPU always 0


def in_runs(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether each row of an image is contiguous: either for each channel, or with all channels interleaved."""
    return strides[-1] == 1 or (strides[-3] == 1 and strides[-1] == shape[-3])


def sources(images: Sequence[Tensor]) -> tuple[tuple[int, ...], ...]:
    origin = images[0].data_ptr()
    return tuple([(image.data_ptr() - origin, *image.shape[1:], *image.stride()) for image in images])


class Plan(NamedTuple):
    """The steps to take. Their amounts are in the table, so that no kernel is specialised on them."""

    steps: int
    fill: int
    crop_height: int
    crop_width: int

    def nearest(self) -> "Plan":
        """The plan for the masks."""
        return self._replace(steps=self.steps & ~BILINEAR)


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
    """Why these settings could make a kernel go out of bounds, or None. `source` is [C, H, W], `size` the output's."""
    if len(table) < CHOICES or not 0 <= plan.fill < len(FILL_MODES) or not 0 <= table[SLACK] < 0.25:
        return "the table or the fill mode is malformed"
    if not all(0 < side <= MAX_LENGTH for side in (*plan[2:], *size)) or source[0] * math.prod(size) > MAX_EXTENT:
        return "a size is out of range"
    if plan.steps & RESIZE and max(source[1], source[2]) > MAX_LENGTH:
        return "a size is out of range"
    if not plan.steps & (WARP | RESIZE) and tuple(source[1:]) != tuple(size):
        return "the size changes without a warp"
    if plan.steps & (SATURATE | TURN_HUE) and source[0] != 3:
        return "saturation and hue need three channels"
    if plan.steps & POLICY and source[0] not in (1, 3):
        return "a policy needs one channel or three"
    for draw in range(DRAWS):
        low, span, count = table[draw], table[SPANS + draw], table[COUNTS + draw]
        if count != 0 and not (CHOICES <= low < low + count <= len(table) < 2**23):
            return "a list of choices lies outside the table"
        values = table[int(low) : math.ceil(low + count)] if count else (low, low + span)
        if draw <= CROP_Y and not all(abs(value) <= 2**31 for value in values):
            return "a geometric draw is out of range"
    return None
