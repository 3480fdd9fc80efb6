"""Draws and applies the shared masks of `fastreg_kernels.masking`."""

import math
from collections.abc import Callable

import triton.language as tl
from torch import Tensor

from fastreg_kernels.gpu import formulas, philox, tuning
from fastreg_kernels.gpu.dropout import Noise
from fastreg_kernels.gpu.launch import (
    INTERPRETED,
    NARROW_LIMIT,
    VECTOR_BYTES,
    Kernel,
    Series,
    device_function,
    multiple,
    quotient,
    scalar,
    widened,
)
from fastreg_kernels.masking import Sharing
from fastreg_kernels.noise import Terms

_TILE = 16384 if INTERPRETED else 1024  # decisions per program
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


def prepare_draw(threshold: int, like: Tensor) -> Callable[[Tensor, Tensor], None]:
    return fastreg_draw_mask.prepare(-(-like.numel() // _TILE), (like.numel(), threshold), TILE=_TILE).alone()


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
    """DropBlock. Few places start a dropped square, so a warp draws many places, and then clears each square in turn.

    Squares may overlap, which is safe because every store writes zero.
    """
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


def prepare_blocks(block: int, threshold: int, like: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
    samples, channels, height, width = like.shape
    rows, columns = height - block + 1, width - block + 1
    places = samples * channels * rows * columns
    scalars = (places, threshold, block, channels, rows, columns, *like.stride())
    clear = fastreg_clear_blocks.prepare(-(-places // _WARP_PLACES), scalars, 32, PLACES=_WARP_PLACES)
    count = fastreg_count_kept.prepare(-(-like.numel() // _COUNTED), (like.numel(),), TILE=_COUNTED)
    series = Series(("kept", "seed", "survivors"), clear, count)

    def launch(kept: Tensor, seed: Tensor) -> Tensor:
        survivors = seed.new_zeros(())
        series(kept.fill_(1), seed, survivors)
        return survivors

    return launch


@device_function
def _decisions(
    kept: tl.tensor,
    first: tl.tensor,
    offsets: tl.tensor,
    inside: tl.tensor,
    sharing: tl.tuple,
    SHARED: tl.constexpr,
) -> tl.tensor:
    """The mask's bytes for the vectors that start at `first`."""
    size, repeat, inner = sharing
    if SHARED == "not":
        found = tl.load(kept + offsets, inside)
    elif SHARED == "by runs":  # a run is no shorter than a vector, so a vector meets at most two
        run = quotient(first, repeat)
        end = (run + 1) * repeat
        found = tl.where(offsets < end, tl.load(kept + run, first < size), tl.load(kept + run + 1, end < size))
    else:
        found = tl.load(kept + quotient(offsets, repeat * inner) * inner + offsets % inner, inside)
    return found != 0


@device_function
def _mask_vectors(
    x: tl.tensor,
    y: tl.tensor,
    kept: tl.tensor,
    first: tl.tensor,
    inside: tl.tensor,
    sharing: tl.tuple,
    noise: Noise,
    KIND: tl.constexpr,
    SHARED: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    offsets = first + tl.arange(0, VECTOR)[None, :]
    values = widened(tl.load(x + offsets, inside))
    tl.store(y + offsets, KIND.apply(values, _decisions(kept, first, offsets, inside, sharing, SHARED), noise), inside)


@Kernel
def fastreg_apply_mask(
    x: tl.tensor,
    y: tl.tensor,
    kept: tl.tensor,
    survivors: tl.tensor,
    count: tl.int64,
    repeat: tl.int64,
    inner: tl.int64,
    scale: tl.float64,
    kept_shift: tl.float64,
    dropped_shift: tl.float64,
    KIND: tl.constexpr,
    SHARED: tl.constexpr,
    GRAIN: tl.constexpr,
    ROWS: tl.constexpr,
    VECTOR: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """Works on whole vectors, wherever the segments end. GRAIN divides `inner`."""
    index: tl.constexpr = tl.int64 if WIDE else tl.int32
    factor = scalar(scale, x)
    if survivors is not None:
        factor = count.to(factor.dtype) / tl.maximum(tl.load(survivors), 1).to(factor.dtype)
    noise = Noise(count, factor, count, scalar(kept_shift, x), scalar(dropped_shift, x))  # no key or threshold is read
    size = count.to(index)
    sharing = (size, repeat.to(index), multiple(inner.to(index), GRAIN))
    rows, vectors = tl.program_id(0).to(index) * ROWS + tl.arange(0, ROWS)[:, None], size // VECTOR
    _mask_vectors(x, y, kept, rows * VECTOR, rows < vectors, sharing, noise, KIND, SHARED, VECTOR)
    if (tl.program_id(0) == 0) & (vectors * VECTOR < size):
        tail = vectors * VECTOR + tl.arange(0, VECTOR)[None, :]
        _mask_vectors(x, y, kept, vectors * VECTOR, tail < size, sharing, noise, KIND, SHARED, VECTOR)


def prepare(kind: str, terms: Terms, sharing: Sharing, like: Tensor, counted: bool) -> Callable[..., None]:
    """The launch takes x, y, the mask and, if `counted`, its survivors, and then scales by size / survivors. y has x's
    dense strides, or is x."""
    settings, count, vector = tuning.current, like.numel(), VECTOR_BYTES // like.element_size()
    rows = settings.threads * settings.elementwise_vectors
    shared = "not" if sharing.repeat == 1 else "by runs" if sharing.by_runs and sharing.repeat >= vector else "by rows"
    return fastreg_apply_mask.prepare(
        -(-count // (rows * vector)),
        (count, sharing.repeat, sharing.inner, terms.scale, terms.kept_shift, terms.dropped_shift),
        settings.threads,
        KIND=formulas.perturbation(kind),
        SHARED=shared,
        GRAIN=math.gcd(sharing.inner, vector) if shared == "by rows" else 1,
        ROWS=rows,
        VECTOR=vector,
        WIDE=count >= NARROW_LIMIT,
    ).alone()
