"""Draws and applies the shared masks of `fastreg_kernels.masking`."""

import triton
import triton.language as tl
from torch import Tensor

from fastreg_kernels.gpu import philox
from fastreg_kernels.gpu.launch import INTERPRETED, NARROW_LIMIT, VECTOR_BYTES, Kernel, device_function, scalar, widened
from fastreg_kernels.masking import Sharing
from fastreg_kernels.noise import Terms

_TILE = 16384 if INTERPRETED else 1024  # elements per program
_WARP_PLACES = 256  # a Philox block per thread
_COUNTED = 4096  # bytes per program


@device_function
def _block_offsets(SIZE: tl.constexpr) -> tl.tensor:
    """This program's positions in the stream, with a Philox block in each row."""
    rows = tl.program_id(0).to(tl.int64) * (SIZE // 8) + tl.arange(0, SIZE // 8)
    return rows[:, None] * 8 + tl.arange(0, 8)[None, :]


@Kernel
def fastreg_draw_mask(
    kept: tl.tensor, seed: tl.tensor, size: tl.int64, threshold: tl.int64, TILE: tl.constexpr
) -> None:
    offsets = _block_offsets(TILE)
    tl.store(kept + offsets, philox.kept(tl.load(seed), offsets, threshold).to(tl.uint8), offsets < size)


def draw(kept: Tensor, threshold: int, seed: Tensor) -> None:
    fastreg_draw_mask(-(-kept.numel() // _TILE), (kept, seed), (kept.numel(), threshold), TILE=_TILE)


@Kernel
def fastreg_clear_blocks(
    kept: tl.tensor,
    seed: tl.tensor,
    places: tl.int64,
    threshold: tl.int64,
    block: tl.int32,
    channels: tl.int64,
    rows: tl.int64,
    columns: tl.int64,
    sample_stride: tl.int64,
    channel_stride: tl.int64,
    row_stride: tl.int64,
    column_stride: tl.int64,
    PLACES: tl.constexpr,
) -> None:
    """Corners are rare, so one warp draws many, then clears their squares in turn. Racing stores all write zero."""
    offsets, origin = _block_offsets(PLACES), tl.program_id(0).to(tl.int64) * PLACES
    dropped = ~philox.kept(tl.load(seed), offsets, threshold) & (offsets < places)
    pending = tl.where(dropped, (offsets - origin).to(tl.int32), PLACES)
    nearest = tl.min(pending)
    while nearest < PLACES:
        line, column = (origin + nearest) // columns, (origin + nearest) % columns
        plane, row = line // rows, line % rows
        corner = kept + plane // channels * sample_stride + plane % channels * channel_stride
        start = 0
        while start < block * block:
            cell = start + tl.arange(0, 64)
            at = (row + cell // block) * row_stride + (column + cell % block) * column_stride
            tl.store(corner + at, 0, cell < block * block)
            start += 64
        pending = tl.where(pending == nearest, PLACES, pending)
        nearest = tl.min(pending)


@Kernel
def fastreg_count_kept(kept: tl.tensor, survivors: tl.tensor, size: tl.int64, TILE: tl.constexpr) -> None:
    first = tl.program_id(0).to(tl.int64) * TILE
    offsets = first + tl.arange(0, TILE)
    if first + TILE <= size:  # noqa: SIM108 (a mask on a ragged length would make every access scalar)
        found = tl.load(kept + offsets)
    else:
        found = tl.load(kept + offsets, offsets < size, 0)
    tl.atomic_add(survivors, tl.sum(found.to(tl.int32)).to(tl.int64), sem="relaxed")


def draw_blocks(kept: Tensor, block: int, threshold: int, seed: Tensor) -> Tensor:
    """Fill the dense 4-D mask, and return how many of its elements are kept."""
    kept.fill_(1)
    samples, channels, height, width = kept.shape
    rows, columns = height - block + 1, width - block + 1
    places, survivors = samples * channels * rows * columns, seed.new_zeros(())
    scalars = (places, threshold, block, channels, rows, columns, *kept.stride())
    fastreg_clear_blocks(-(-places // _WARP_PLACES), (kept, seed), scalars, warps=1, PLACES=_WARP_PLACES)
    fastreg_count_kept(-(-kept.numel() // _COUNTED), (kept, survivors), (kept.numel(),), TILE=_COUNTED)
    return survivors


@Kernel
def fastreg_apply_mask(
    x: tl.tensor,
    y: tl.tensor,
    kept: tl.tensor,
    survivors: tl.tensor,
    segments: tl.int64,
    vectors: tl.int64,
    repeat: tl.int64,
    scale: tl.float64,
    kept_shift: tl.float64,
    dropped_shift: tl.float64,
    SHIFTED: tl.constexpr,
    BY_RUNS: tl.constexpr,
    VECTOR: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """A tile's rows are segments, each of `vectors` times VECTOR elements, so that no element needs a division."""
    index: tl.constexpr = tl.int64 if WIDE else tl.int32
    length = vectors.to(index) * VECTOR
    program, across = tl.program_id(0).to(index), (length + COLUMNS - 1) // COLUMNS
    rows = (program // across * ROWS + tl.arange(0, ROWS))[:, None]
    columns = (program % across * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    inside = (rows < segments.to(index)) & (columns < length)
    if BY_RUNS:
        keep = tl.load(kept + rows, rows < segments.to(index)) != 0
    else:
        keep = tl.load(kept + rows // repeat.to(index) * length + columns, inside) != 0
    factor = scalar(scale, x)
    if survivors is not None:
        factor = (segments * length).to(factor.dtype) / tl.maximum(tl.load(survivors), 1).to(factor.dtype)
    values = widened(tl.load(x + rows * length + columns, inside)) * tl.where(keep, factor, 0.0)
    if SHIFTED:
        values += tl.where(keep, scalar(kept_shift, x), scalar(dropped_shift, x))
    tl.store(y + rows * length + columns, values, inside)


def apply(
    kind: str, terms: Terms, x: Tensor, y: Tensor, kept: Tensor, survivors: Tensor | None, sharing: Sharing
) -> None:
    """Write the masked x into y, which has its dense strides or is x. With `survivors`, scale by size / survivors."""
    length, segments = sharing.segment, x.numel() // sharing.segment
    vector = min(length & -length, VECTOR_BYTES // x.element_size())
    columns = min(max(triton.next_power_of_2(length), 8), _TILE)
    rows = _TILE // columns
    fastreg_apply_mask(
        -(-segments // rows) * -(-length // columns),
        (x, y, kept, survivors),
        (segments, length // vector, sharing.repeat, terms.scale, terms.kept_shift, terms.dropped_shift),
        SHIFTED=kind == "alpha_dropout",
        BY_RUNS=sharing.by_runs,
        VECTOR=vector,
        ROWS=rows,
        COLUMNS=columns,
        WIDE=x.numel() >= NARROW_LIMIT,
    )
