"""Tiles of rows. A row that fits in one tile is read once; a longer one is cut into chunks, and read twice."""

import math
from typing import NamedTuple

import torch
import triton.language as tl

from fastreg_kernels.gpu import philox
from fastreg_kernels.gpu.dropout import Noise, perturbed
from fastreg_kernels.gpu.launch import (
    INTERPRETED,
    NARROW_LIMIT,
    device_function,
    multiple,
    quotient,
    widened,
)

WIDEST_TILE = 4096  # elements of float32: 16 for each of 256 threads
_GRAIN = 8  # elements in the widest access to a half type, and in a block of the mask


class Tile(NamedTuple):
    """The shape of a tile. It is a compile-time constant."""

    rows: int
    columns: int
    grain: int  # divides the width
    chunked: bool
    wide: bool  # 64-bit offsets


class Steps(NamedTuple):
    """What the kernel computes. It is a compile-time constant."""

    centres: bool
    noise: tl.constexpr  # a row from `gpu.formulas`
    by_sample: bool


def choose_tile(rows: int, width: int, dtype: torch.dtype, elements: int) -> Tile:
    """A tile of at least `elements` elements. The number of rows decides only whether offsets need 64 bits."""
    widest = WIDEST_TILE // (2 if dtype == torch.float64 else 1)
    columns = min(1 << (width - 1).bit_length(), widest)
    height = max(1, (widest * 8 if INTERPRETED else elements) // columns)
    return Tile(height, columns, math.gcd(width, _GRAIN), width > columns, rows * width >= NARROW_LIMIT)


class Site(NamedTuple):
    """The elements of one tile. Rows lie along the first axis."""

    row: tl.tensor
    live: tl.tensor  # the row exists
    column: tl.tensor
    offsets: tl.tensor
    inside: tl.tensor


@device_function
def indexed(size: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    return size.to(tl.int64 if TILE.wide else tl.int32)


@device_function
def columns_of(chunk: tl.tensor, width: tl.tensor, TILE: tl.constexpr) -> tuple:
    """A chunk's columns, and which of them exist."""
    column = chunk * TILE.columns + tl.arange(0, TILE.columns)[None, :]
    return column, column < multiple(width, TILE.grain)


@device_function
def locate(tile: tl.tensor, chunk: tl.tensor, rows: tl.tensor, width: tl.tensor, TILE: tl.constexpr) -> Site:
    row = tile * TILE.rows + tl.arange(0, TILE.rows)[:, None]
    column, within = columns_of(chunk, width, TILE)
    offsets = row * (width // TILE.grain) * TILE.grain + column
    return Site(row, row < rows, column, offsets, (row < rows) & within)


@device_function
def divide(width: tl.tensor, TILE: tl.constexpr) -> tuple:
    """This program's number among those that share its chunk, their count, and the chunk."""
    program, programs = indexed(tl.program_id(0), TILE), indexed(tl.num_programs(0), TILE)
    chunks = (width + (TILE.columns - 1)) // TILE.columns if TILE.chunked else width * 0 + 1
    number = quotient(program, chunks)
    return number, quotient(programs, chunks), program - number * chunks


@device_function
def read(pointer: tl.tensor, site: Site) -> tl.tensor:
    return widened(tl.load(pointer + site.offsets, site.inside, 0.0))


@device_function
def read_vector(pointer: tl.tensor, chunk: tl.tensor, width: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    column, within = columns_of(chunk, width, TILE)
    return widened(tl.load(pointer + column, within, 0.0))


@device_function
def row_sum(values: tl.tensor) -> tl.tensor:
    return tl.sum(values, 1, keep_dims=True)


@device_function
def read_stats(stats: tl.tensor, site: Site, STEPS: tl.constexpr) -> tuple:
    """Each row's scale, centre and shift."""
    entry = stats + site.row.to(tl.int64) * (3 if STEPS.centres else 1)
    scale = tl.load(entry, site.live, 0.0)
    centre = tl.full(scale.shape, 0, scale.dtype)
    shift = centre
    if STEPS.centres:
        centre, shift = tl.load(entry + 1, site.live, 0.0), tl.load(entry + 2, site.live, 0.0)
    return scale, centre, shift


@device_function
def dropped(values: tl.tensor, site: Site, noise: Noise, sample: tl.tensor, STEPS: tl.constexpr) -> tl.tensor:
    """Dropout or drop path. `sample` is the number of rows in one sample."""
    if STEPS.by_sample:
        values = STEPS.noise.apply(values, philox.kept(noise.key, quotient(site.row, sample), noise.threshold), noise)
    else:
        values = perturbed(values, site.offsets, noise, STEPS.noise)
    return values
