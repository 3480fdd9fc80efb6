"""Staged reads of an image's pixels.

Scattered reads are the cost of a warp, so adjacent taps are fetched as one word of up to eight bytes. They are plain
loads, from offsets in memory: on Zen 5 sixteen of them take 3.5 ns, and the gather instruction 6.
"""

from typing import Any

import torch
from llvmlite import ir

from fastreg_kernels.cpu import simd
from fastreg_kernels.cpu.buffer import Buffer
from fastreg_kernels.cpu.simd import F16, F32, I16, I32, I64, LANES, Value, first_lanes, shuffle

PLANAR, PACKED, STRIDED = "planar", "packed", "strided"  # what is adjacent in memory: columns, three channels, neither


def fetch(bases: list[Buffer], offsets: Buffer, word: ir.Type) -> list[Value]:
    """For each base, the unaligned words at a vector's worth of offsets, which count its elements."""
    builder = simd.builder
    vectors = [ir.VectorType(word, LANES)(None) for _ in bases]
    for lane in range(LANES):
        offset = offsets[lane]
        for k, base in enumerate(bases):
            loaded = builder.load(builder.bitcast((base + offset).ir, word.as_pointer()), align=1)
            vectors[k] = builder.insert_element(vectors[k], loaded, I32(lane))
    return [Value(vector) for vector in vectors]


def _unpack(words: Value, dtype: torch.dtype) -> list[Value]:
    """Splits each lane's word into its elements, in memory order, as float32."""
    if words.element == I64:
        halves = [shuffle(range(half, 2 * LANES, 2), words.view(I32)) for half in (0, 1)]
        return [value for half in halves for value in _unpack(half, dtype)]
    shifted = [words.to(I32, signed=False) >> shift for shift in range(0, words.element.width, 8 * dtype.itemsize)]
    if dtype == torch.uint8:
        return [(bits & 255).to(F32) for bits in shifted]
    if dtype in (torch.int16, torch.uint16):
        return [bits.to(I16).to(I32, signed=dtype.is_signed).to(F32) for bits in shifted]
    if dtype == torch.int32:
        return [bits.to(F32) for bits in shifted]
    if dtype == torch.float16:
        return [bits.to(I16).view(F16).to(F32) for bits in shifted]
    return [(bits << 16 if dtype == torch.bfloat16 else bits).view(F32) for bits in shifted]


def runs(bases: list[Buffer], offsets: Buffer, count: int, dtype: torch.dtype | None = None) -> list[list[Value]]:
    """For each base, `count` consecutive elements from each offset, read as `dtype` if that is given."""
    dtype = dtype or bases[0].dtype
    found: list[list[Value]] = [[] for _ in bases]
    while (done := len(found[0])) < count:
        size = next(size for size in (8, 4, 2, 1) if size <= (count - done) * dtype.itemsize)
        for run, words in zip(
            found, fetch([base + done for base in bases], offsets, ir.IntType(8 * size)), strict=True
        ):
            run += _unpack(words, dtype)
    return found


def read(layout: str, source: Any, base: Buffer, offsets: Buffer, side: int) -> list[list[Value]]:
    """The square of pixels with this side at each offset, row by row: of three channels if PACKED, else of one."""
    rows = [base + source.row_stride * row for row in range(side)]
    if layout == STRIDED:
        corners = [row + source.column_stride * column for row in rows for column in range(side)]
        return [[value for (value,) in runs(corners, offsets, 1)]]
    depth = 3 if layout == PACKED else 1
    values = [value for run in runs(rows, offsets, side * depth) for value in run]
    return [values[channel::depth] for channel in range(depth)]


def _joined(vectors: list[Value]) -> tuple[Value, Value]:
    """Three vectors as the two operands of a shuffle."""
    return shuffle(range(2 * LANES), *vectors[:2]), shuffle(range(2 * LANES), vectors[2], vectors[2])


def load(base: Buffer, pixel: Value, left: Value, depth: int) -> list[Value]:
    """Loads consecutive pixels with 1 or 3 interleaved channels, as one vector per channel. `left` pixels remain."""
    parts = [base.load(pixel * depth + k * LANES, first_lanes(left * depth - k * LANES)).to(F32) for k in range(depth)]
    return parts if depth == 1 else [shuffle(range(channel, 3 * LANES, 3), *_joined(parts)) for channel in range(3)]


def store(base: Buffer, pixel: Value, left: Value, channels: list[Value]) -> None:
    """The reverse of `load`."""
    depth = len(channels)
    for k in range(depth):
        order = [at % 3 * LANES + at // 3 for at in range(k * LANES, (k + 1) * LANES)]
        part = channels[0] if depth == 1 else shuffle(order, *_joined(channels))
        base.store(pixel * depth + k * LANES, part, first_lanes(left * depth - k * LANES))
