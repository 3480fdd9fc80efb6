"""Masks follow their images: each output pixel is traced back through the policy, and then the warp or the resize."""

import triton.language as tl
from torch import Tensor

from fastreg_kernels import augment as spec
from fastreg_kernels.augment import Batch, Plan
from fastreg_kernels.gpu.augment import geometry, policy, resize
from fastreg_kernels.gpu.augment.geometry import Axis, Image, drawn
from fastreg_kernels.gpu.launch import Kernel, device_function


@device_function
def _move_back(operations: tl.tensor, count: tl.tensor, at: tl.tuple, size: tl.tuple, slack: tl.tensor) -> tuple:
    """Traces pixels back through the operations. Returns their row and column, and whether they left the image."""
    row, column = at
    outside, k = row < 0, count - 1
    while k >= 0:
        operation = operations + k * spec.OPERATION
        if tl.load(operation + spec.KIND) == spec.MOVE:
            y = policy.moved(operation + spec.SOURCE_ROW, (row, column), size[0], slack, False).to(tl.int32)
            x = policy.moved(operation + spec.SOURCE_COLUMN, (row, column), size[1], slack, False).to(tl.int32)
            row, column = tl.minimum(tl.maximum(y, 0), size[0] - 1), tl.minimum(tl.maximum(x, 0), size[1] - 1)
            outside |= (row != y) | (column != x)
        k -= 1
    return row, column, outside


@Kernel
def fastreg_follow(
    x: tl.tensor,
    y: tl.tensor,
    table: tl.tensor,
    sources: tl.tensor,
    indices: tl.tensor,
    boxes: tl.tensor,
    operations: tl.tensor,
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
    count: tl.int32,
    label: tl.int64,
    STEPS: tl.constexpr,
    FILL: tl.constexpr,
    BLOCK: tl.constexpr,
    CONTRACT: tl.constexpr,
) -> None:
    n, area = tl.program_id(0).to(tl.int64), output_height * output_width
    rows = Axis(height, row_stride, crop_height, output_height)
    columns = Axis(width, column_stride, crop_width, output_width)
    mask, plane, rows, columns = geometry.find(x, sources, indices, n, (image_stride, channel_stride), rows, columns)
    values = geometry.draw(table, seed, n)
    flip_y, flip_x = drawn(values, spec.FLIP_Y), drawn(values, spec.FLIP_X)
    image = Image(mask, channels, plane, rows, columns, geometry.affine(rows, columns, values), table)

    start = tl.program_id(1) * BLOCK
    while start < area:
        pixels = start + tl.arange(0, BLOCK)
        row, column = geometry.place(tl.minimum(pixels, area - 1), output_width)
        outside = row < 0
        if operations is not None:
            own, size = operations + n * count * spec.OPERATION, (output_height, output_width)
            row, column, outside = _move_back(own, count, (row, column), size, tl.load(table + spec.SLACK))
        if boxes is not None:
            offsets = resize.window(boxes + n * 8, rows, flip_y, row, STEPS).offsets
            offsets += resize.window(boxes + n * 8 + 4, columns, flip_x, column, STEPS).offsets
        else:
            taps = geometry.locate(image, (row, column), STEPS, FILL)
            offsets = taps.offsets
            if STEPS & spec.WARP and FILL == spec.FILL_CONSTANT:
                outside |= taps.beyond
        channel = area * 0
        while channel < channels:
            found = tl.load(mask + channel * plane + offsets)
            found = tl.where(outside, label.to(found.dtype), found)
            tl.store(y + (n * channels + channel) * area + pixels, found, pixels < area)
            channel += 1
        start += tl.num_programs(1) * BLOCK


def follow(plan: Plan, table: Tensor, batch: Batch, fill: int, y: Tensor) -> None:
    division, count = geometry.divide(y), 0 if batch.operations is None else batch.operations.shape[1]
    fastreg_follow(
        division.grid,
        (batch.x, y, table, batch.sources, batch.indices, batch.boxes, batch.operations, batch.seed),
        (*geometry.sizes(plan, batch.x, y), count, fill),
        division.warps,
        STEPS=plan.steps & spec.WARP,
        FILL=plan.fill,
        **division.constants,
    )
