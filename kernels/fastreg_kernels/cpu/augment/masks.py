"""Masks follow their images: each output pixel is traced back through the policy, and then the warp or the resize."""

from typing import Any, NamedTuple

from torch import Tensor

from fastreg_kernels import augment as spec
from fastreg_kernels.augment import Batch, Plan
from fastreg_kernels.cpu.augment import batches, geometry, policy, resize
from fastreg_kernels.cpu.augment.geometry import clamp
from fastreg_kernels.cpu.flow import Variable, span, when
from fastreg_kernels.cpu.memory import prefer_huge_pages
from fastreg_kernels.cpu.runtime import Body, kernel
from fastreg_kernels.cpu.simd import F32, I32, LANES, Value, minimum, splat, where
from fastreg_kernels.cpu.staging import staged

_BAND_PIXELS = 16384


class Shape(NamedTuple):
    channels: int
    height: int
    width: int
    band_rows: int
    bands: int


def _move_back(a: Any, n: Value, pixels: tuple[Value, Value]) -> tuple[tuple[Value, Value], Value]:
    """Traces pixels back through the policy. Returns their rows and columns, and -1 where one has left the image."""
    row, column = Variable(minimum(pixels[0], a.shape.height - 1)), Variable(pixels[1])
    outside = Variable(splat(0, F32))
    for k in span(0, a.given.operations):
        operation = batches.operation(a, n, a.given.operations - 1 - k)
        with when(operation[spec.KIND] == spec.MOVE):
            y, x = policy.moved(a, operation, (row.value, column.value))
            row.value, column.value = clamp(y, 0, a.shape.height - 1), clamp(x, 0, a.shape.width - 1)
            outside.value = where((row.value != y) | (column.value != x), -1, outside.value)
    return (row.value, column.value), outside.value


def _band(a: Any, resizes: bool, n: Value, top: Value) -> None:
    shape, source, values = a.shape, batches.picture(a, n), geometry.draw(a, n)
    cursor, tile = geometry.Cursor(a, top), geometry.new_tile()
    maps: Any = batches.boxes(a, n, source, values) if resizes else geometry.affine(a, values)
    for start, stop in geometry.tiles(minimum(shape.height - top, shape.band_rows) * shape.width):
        for i in span(0, stop - start, LANES):
            pixels, outside = _move_back(a, n, cursor.take())
            if resizes:
                row, column = ((resize.window(a, maps[k], pixels[k])[2] + maps[k].start).to(I32) for k in (0, 1))
                tile.offsets.store(i, row * source.row_stride + column * source.column_stride)
            else:
                geometry.record(a, tile, i, maps, pixels)
                outside = minimum(tile.down.load(i), outside)
            tile.down.store(i, outside)
        for channel in span(0, shape.channels):
            y = a.y + (((n * shape.channels + channel) * shape.height + top) * shape.width + start)
            for i in span(0, stop - start):
                y[i] = where(
                    tile.down[i] < 0, a.label, source.values[channel * source.channel_stride + tile.offsets[i]]
                )


@kernel
def _follow(resizes: bool) -> Body:
    @staged
    def work(a: Any, begin: Value, end: Value) -> None:
        for task in span(begin, end):
            _band(a, resizes, task // a.shape.bands, task % a.shape.bands * a.shape.band_rows)

    def body(begin: int, end: int, a: Any) -> None:
        work(a, begin, end)

    return body


def follow(plan: Plan, table: Tensor, batch: Batch, fill: int, y: Tensor) -> None:
    images, channels, height, width = y.shape
    band_rows = min(height, -(-_BAND_PIXELS // width))
    shape = Shape(channels, height, width, band_rows, -(-height // band_rows))
    prefer_huge_pages(y)
    arguments = batches.describe(batch, table)[1]
    launch = _follow(bool(plan.steps & spec.RESIZE)).bind(**arguments, y=y, label=fill, plan=plan, shape=shape)
    launch.run(images * shape.bands, -(-_BAND_PIXELS // (band_rows * width)))
