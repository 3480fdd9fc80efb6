"""An image's random parameters, and the input pixels that they send to each output pixel."""

import zlib
from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from fastreg_kernels import augment as spec
from fastreg_kernels.augment import Plan
from fastreg_kernels.gpu import philox, tuning
from fastreg_kernels.gpu.launch import device_function, hardware

_PIXELS_PER_THREAD = 2
# Triton's disk cache does not notice when `spec`'s constants change, so each kernel takes their checksum as CONTRACT.
_CONTRACT = zlib.crc32(repr([item for item in vars(spec).items() if item[0].isupper()]).encode())


class Axis(NamedTuple):
    size: tl.tensor  # of the input
    stride: tl.tensor
    crop: tl.tensor
    output: tl.tensor


class Affine(NamedTuple):
    """One input coordinate, as an affine function of the row and column in the crop."""

    per_row: tl.tensor
    per_column: tl.tensor
    origin: tl.tensor


class Image(NamedTuple):
    x: tl.tensor
    channels: tl.tensor
    channel_stride: tl.tensor
    rows: Axis
    columns: Axis
    maps: tuple
    table: tl.tensor


class Taps(NamedTuple):
    offsets: tl.tensor  # of the nearest pixel, or of the first of four
    down: tl.tensor  # the weight of the lower two
    across: tl.tensor
    beyond: tl.tensor


class Division(NamedTuple):
    """How programs share out each image's pixels."""

    grid: tuple[int, int]  # images, and shares of each
    warps: int
    constants: dict[str, int]


def divide(y: Tensor, most: int = 2**16 - 1) -> Division:
    """Chooses enough programs to fill the device twice, and no more, because each has a fixed cost to set up."""
    settings, machine, (images, _, height, width) = tuning.current, hardware(y.device), y.shape
    block = settings.threads * _PIXELS_PER_THREAD
    wanted = 2 * machine.multiprocessors * settings.resident_threads // settings.threads
    shares = min(-(-height * width // block), -(-wanted // images), most)
    return Division((images, shares), settings.threads // machine.warp_size, {"BLOCK": block, "CONTRACT": _CONTRACT})


def sizes(plan: Plan, x: Tensor, y: Tensor) -> tuple[int, ...]:
    """The scalar arguments that the kernels over a Batch share."""
    (_, channels, height, width), strides = x.shape, x.stride()
    rows = (height, strides[2] * (height > 1), plan.crop_height, y.shape[2])
    columns = (width, strides[3] * (width > 1), plan.crop_width, y.shape[3])
    return channels, strides[0], strides[1], *rows, *columns


@device_function
def find(
    x: tl.tensor, sources: tl.tensor, indices: tl.tensor, n: tl.tensor, strides: tl.tuple, rows: Axis, columns: Axis
) -> tuple:
    """Image n of a batch or of a list: its first element, the stride of its channels, and its axes."""
    if sources is None:
        x += (n if indices is None else tl.load(indices + n)) * strides[0]
        channel_stride = strides[1].to(tl.int64)
    else:
        row = sources + n * spec.SOURCE
        x = (x.to(tl.int64) + tl.load(row + spec.DISTANCE)).to(x.dtype)
        channel_stride = tl.load(row + spec.CHANNEL_STRIDE)
        rows = _listed(rows, row + spec.HEIGHT, row + spec.ROW_STRIDE)
        columns = _listed(columns, row + spec.WIDTH, row + spec.COLUMN_STRIDE)
    return x, channel_stride, rows, columns


@device_function
def _listed(axis: Axis, size: tl.tensor, stride: tl.tensor) -> Axis:
    return Axis(tl.load(size).to(tl.int32), tl.load(stride).to(tl.int32), axis.crop, axis.output)


@device_function
def draw(table: tl.tensor, seed: tl.tensor, image: tl.tensor) -> tl.tensor:
    """The image's draws, one in each lane of a warp."""
    lanes = tl.minimum(tl.arange(0, 32), spec.DRAWS - 1)
    uniform = tl.full((32,), 0, tl.float32)
    if seed is not None:
        w0, w1, w2, w3 = philox.block(tl.load(seed), image * spec.DRAW_BLOCKS + (lanes >> 2))
        upper = (lanes & 2) != 0
        word = tl.where((lanes & 1) != 0, tl.where(upper, w3, w1), tl.where(upper, w2, w0))
        uniform = (word >> 8).to(tl.float32) * 2.0**-24
    low, span, count = tl.load(table + lanes), tl.load(table + spec.SPANS + lanes), tl.load(table + spec.COUNTS + lanes)
    choice = tl.load(table + tl.where(count > 0, low, 0.0).to(tl.int32) + (count * uniform).to(tl.int32))
    return tl.where(count > 0, choice, low + span * uniform)


@device_function
def drawn(values: tl.tensor, DRAW: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, 32) == DRAW, values, 0.0))


@device_function
def _zoomed(axis: Axis, flip: tl.tensor, offset: tl.tensor, zoom: tl.tensor) -> tuple:
    centre = (axis.size - 1).to(tl.float32) * 0.5
    origin = tl.where(flip < 0, axis.crop - 1, 0).to(tl.float32) + offset - centre
    return tl.where(flip < 0, -zoom, zoom), origin * zoom, centre


@device_function
def affine(rows: Axis, columns: Axis, values: tl.tensor) -> tuple:
    """The maps to the input's row and column: flip, offset, zoom, shear, shift and rotation, composed."""
    x_step, x, x_centre = _zoomed(
        columns, drawn(values, spec.FLIP_X), drawn(values, spec.CROP_X), drawn(values, spec.ZOOM_X)
    )
    y_step, y, y_centre = _zoomed(
        rows, drawn(values, spec.FLIP_Y), drawn(values, spec.CROP_Y), drawn(values, spec.ZOOM_Y)
    )
    shear, angle = drawn(values, spec.SHEAR), drawn(values, spec.ANGLE)
    cos, sin = tl.cos(shear), tl.sin(shear)
    x, y = x - sin * y + drawn(values, spec.SHIFT_X), cos * y + drawn(values, spec.SHIFT_Y)
    x_per_row, y_per_row = -sin * y_step, cos * y_step
    cos, sin = tl.cos(angle), tl.sin(angle)
    row = Affine(sin * x_per_row + cos * y_per_row, sin * x_step, sin * x + cos * y + y_centre)
    return row, Affine(cos * x_per_row - sin * y_per_row, cos * x_step, cos * x - sin * y + x_centre)


@device_function
def _in_crop(pixel: tl.tensor, axis: Axis) -> tl.tensor:
    crop = axis.crop.to(tl.float32)
    scale = tl.div_rn(crop, axis.output.to(tl.float32))
    return tl.minimum(tl.maximum(pixel.to(tl.float32) * scale + (scale * 0.5 - 0.5), 0.0), crop - 1)


@device_function
def _split(at: tl.tensor, axis: Axis, slack: tl.tensor, STEPS: tl.constexpr, FILL: tl.constexpr) -> tuple:
    """The offset of the first tap along the axis, the weight of the second, and whether the point lay outside."""
    size = axis.size.to(tl.float32)
    outside = (at < -slack) | (at > size - 1 + slack)
    if FILL == spec.FILL_REFLECT:
        at = tl.abs(at + 0.5 - tl.floor((at + 0.5) * (0.5 / size) + 0.5) * (2 * size)) - 0.5
    elif FILL == spec.FILL_WRAP:
        period = tl.maximum(size - 1, 1.0)
        at = tl.where(outside, at - tl.floor((at + tl.where(at < 0, -slack, slack)) / period) * period, at)
    at = tl.minimum(tl.maximum(at, 0.0), size - 1)
    if STEPS & spec.BILINEAR:
        whole = tl.minimum(at.to(tl.int32), tl.maximum(axis.size - 2, 0))
    else:
        whole = (at + (slack + 0.5)).to(tl.int32)
    return whole * axis.stride, at - whole.to(tl.float32), outside


@device_function
def place(pixels: tl.tensor, width: tl.tensor) -> tuple:
    """The row and column of each pixel."""
    row = pixels // width
    return row, pixels - row * width


@device_function
def locate(image: Image, at: tl.tuple, STEPS: tl.constexpr, FILL: tl.constexpr) -> Taps:
    rows, columns = image.rows, image.columns
    row, column = at
    if STEPS & spec.WARP:
        y, x, slack = _in_crop(row, rows), _in_crop(column, columns), tl.load(image.table + spec.SLACK)
        first, second = image.maps
        row, down, above = _split(y * first.per_row + x * first.per_column + first.origin, rows, slack, STEPS, FILL)
        column, across, beside = _split(
            y * second.per_row + x * second.per_column + second.origin, columns, slack, STEPS, FILL
        )
        taps = Taps(row + column, down, across, above | beside)
    else:
        taps = Taps(row * rows.stride + column * columns.stride, row, row, row)  # only the offsets are read
    return taps


@device_function
def sample(image: Image, taps: Taps, channel: tl.tensor, STEPS: tl.constexpr, FILL: tl.constexpr) -> tl.tensor:
    first = image.x + channel * image.channel_stride + taps.offsets
    x = tl.load(first).to(tl.float32)
    if STEPS & spec.BILINEAR:
        below, right = image.rows.stride, image.columns.stride
        lower = tl.load(first + below).to(tl.float32)
        x += (tl.load(first + right).to(tl.float32) - x) * taps.across
        lower += (tl.load(first + below + right).to(tl.float32) - lower) * taps.across
        x += (lower - x) * taps.down
    if STEPS & spec.WARP and FILL == spec.FILL_CONSTANT:
        x = tl.where(taps.beyond, tl.load(image.table + spec.CVAL), x)
    return x


@device_function
def _covered(size: tl.tensor, square: tl.tensor, place: tl.tensor) -> tuple:
    length = tl.minimum(tl.maximum((tl.sqrt(square) + 0.5).to(tl.int32), 1), size)
    start = (place * (size - length + 1).to(tl.float32)).to(tl.int32)
    return start, start + length


@device_function
def erased_box(rows: Axis, columns: Axis, values: tl.tensor) -> tuple:
    """The top, bottom, left and right of the rectangle to erase, which may be empty."""
    area = drawn(values, spec.ERASE_AREA) * (rows.output * columns.output).to(tl.float32)
    ratio = tl.exp(drawn(values, spec.ERASE_LOG_RATIO))
    top, bottom = _covered(rows.output, area * ratio, drawn(values, spec.ERASE_Y))
    left, right = _covered(columns.output, area / ratio, drawn(values, spec.ERASE_X))
    return top, tl.where(drawn(values, spec.ERASED) < 0, bottom, top), left, right
