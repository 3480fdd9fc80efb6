"""Cuts a chain's tensors into tiles and programs.

A program keeps the same channels while it steps through rows, so their coefficients and sums stay in registers.

- Columns (channels last, or small contiguous maps): the tensor is a matrix whose rows hold whole periods of the channel
  pattern and whole vectors. A program owns a block of columns.
- Planes (larger contiguous maps): a row is one aligned vector that overlaps a map. A program owns a few channels.

A group norm keeps samples apart: a program's rows are then the pixels of one sample, or the vectors of its own planes.
Under a pool, a row is a window (forward) or a 2x2 cell of the input (backward). A `Tile` never depends on the batch
size, short of needing 64-bit offsets, so a new batch size compiles nothing.
"""

import functools
import math
from typing import NamedTuple

import torch

from fastreg_kernels.chain import Chain
from fastreg_kernels.gpu.launch import NARROW_LIMIT, VECTOR_BYTES, hardware
from fastreg_kernels.gpu.reductions import Table
from fastreg_kernels.gpu.tuning import Tuning

_MOST_STEPS = 512  # bounds the rounding of a thread's float32 sums
_FULL_ENOUGH = 0.7  # the share of the chip that a single wave of programs must fill
_MANY_WAVES = 6  # otherwise there are so many that the last, partial one hardly counts
_FEWEST_STEPS = 4  # so many pay for a program's fixed cost
_MERGE_COST = 4  # reading one partial sum takes as long as reading this many elements
_LONGEST_RUN = 128  # a group with more channels gets a launch of its own to add up its partial sums
_FEWEST_ROWS = 4  # neighbouring vectors that the threads of a small plane read at once
MERGED_TERMS = 128  # partial sums of one channel or group that a merging launch reads in each step
_REGISTER_FILE = 2**16


class Tile(NamedTuple):
    """Compile-time. Values have four axes: planes, depth, rows and columns."""

    planes: int  # 0 for columns
    depth: int  # vectors of one thread that share their channels
    rows: int
    columns: int
    vector: int  # elements per access
    grain: int  # maps start and end at multiples of this; below `vector`, some vectors straddle an end
    tail: bool  # the tensor itself may end within a vector
    paired: bool  # a vector holds both columns of its pooling cells
    repeats: bool  # a channel has several columns
    apart: bool  # each sample has statistics of its own
    terms: int  # partial sums per channel that are read at once
    wide: bool  # 64-bit offsets


class Sizes(NamedTuple):
    """Run-time."""

    total: int
    channels: int
    inner: int  # consecutive elements of one channel
    span: int  # columns of the matrix, or planes that have programs of their own
    rows: int  # of one sample, if they are kept apart
    blocks: int  # programs side by side; the rest of the grid splits the rows
    across: int = 1  # rows per map, or under a pool per line of a map
    down: int = 1  # lines per map
    height: int = 1
    width: int = 1
    pooled_height: int = 1
    pooled_width: int = 1


class Plan(NamedTuple):
    tile: Tile
    sizes: Sizes
    programs: int
    options: tuple[int, int | None]  # threads, and registers per thread
    partials: Table  # where the partial sums of each channel or group lie
    at_once: int  # how many of them a merging launch reads in each step
    staged: bool  # there are so many that a merging launch adds them up, and not each program of the next pass


class Work(NamedTuple):
    """What a pass does, as far as its tiling cares."""

    inputs: int  # tensors of x's size that it reads
    per_channel: bool
    merges: bool  # it writes or reads partial sums
    heavy: int  # steps that need many registers per element
    pool: Chain | None = None  # only its window, padding and ceil_mode are set
    backward: bool = False
    masked: bool = False
    group_width: int = 0  # of a group norm
    exchanged: bool = False  # other processes get the totals, so a launch adds them up in any case


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _power_above(n: int) -> int:
    return 1 << (n - 1).bit_length()


def _splits(tiles: int, blocks: int, slots: int, one_wave: bool, merge_steps: float) -> int:
    """How many programs share a block's tiles.

    The device runs `slots` programs at once. Each further split costs every program `merge_steps` steps of adding up.
    """
    splits = slots // blocks
    if not one_wave or splits * blocks < _FULL_ENOUGH * slots:
        splits = max(splits, min(_ceil_div(_MANY_WAVES * slots, blocks), tiles // _FEWEST_STEPS))
    if merge_steps:
        splits = min(splits, int(math.sqrt(tiles / merge_steps)))  # minimises tiles / splits + splits * merge_steps
    return min(max(splits, _ceil_div(tiles, _MOST_STEPS)), tiles)


def _unpooled(shape: torch.Size, last: bool, vector: int, work: Work, tuning: Tuning) -> tuple[Sizes, bool, int]:
    """The sizes, whether rows are vectors of planes, and the grain."""
    total = shape.numel()
    grain = math.gcd(total // shape[0], vector)
    if not work.per_channel:
        return Sizes(total, 1, 1, vector, _ceil_div(total, vector), 1), False, grain
    channels = shape[1]
    inner = 1 if last else total // (shape[0] * channels)
    # In a group norm a vector must not span two samples. In a masked norm its part of the mask must be contiguous.
    single = work.group_width or work.masked
    if inner > (1 if single else tuning.small_plane):
        grain = math.gcd(inner, vector)
        across = _ceil_div(inner + vector - grain, vector)
        return Sizes(total, channels, inner, channels, shape[0] * across, 1, across), True, grain
    if single:
        return Sizes(total, channels, 1, channels, total // channels, 1), False, math.gcd(channels, vector)
    span = math.lcm(channels * inner, vector)
    return Sizes(total, channels, inner, span, _ceil_div(total, span), 1), False, grain


def _pooled(shape: torch.Size, last: bool, vector: int, pool: Chain, backward: bool) -> tuple[Sizes, int]:
    """The sizes, and the elements per access: as many as divide a pixel or, in a contiguous map, a line."""
    samples, channels, height, width = shape
    pooled = pool.pooled(height), pool.pooled(width)
    down, across = (_ceil_div(height, 2), _ceil_div(width, 2)) if backward else pooled
    vector = math.gcd(channels, vector) if last else math.gcd(width, 2 * pooled[1], vector)
    if not last and 2 * pooled[1] > width:  # the last window has no pair of its own
        vector = 1
    if not last and vector > 1:
        across //= vector // 2
    rows = samples * down * across
    return Sizes(shape.numel(), channels, 1, channels, rows, 1, across, down, height, width, *pooled), vector


def _vectors(shape: torch.Size, last: bool, full: int, loads: int, work: Work, tuning: Tuning) -> tuple[Sizes, Tile]:
    """The sizes, and the tile of a single thread, which takes `loads` vectors of `full` elements if it can."""
    if work.pool is None:
        sizes, planar, grain = _unpooled(shape, last, full, work, tuning)
        vector = grain if (work.group_width or work.masked) and not planar else full
        tail, paired = shape[1:].numel() % vector != 0, False
        depth, rows = (max(1, loads // 2) if grain < vector and (work.inputs == 1 or not planar) else loads), 1
    else:
        sizes, vector = _pooled(shape, last, full, work.pool, work.backward)
        planar, grain, tail, paired = not last, vector, False, not last and vector > 1
        taps = 2 if paired else 4
        depth = taps if work.backward else 1
        rows = max(1, min(loads * full // vector, 2 * loads) // (taps * (work.pool.window - 1) * 2))
    flags = tail, paired, sizes.span > sizes.channels, work.group_width > 0
    return sizes, Tile(
        int(planar), depth, rows, vector, vector, grain, *flags, 1, max(sizes.total, sizes.span) >= NARROW_LIMIT
    )


def _among(threads: int, tile: Tile, sizes: Sizes, pooled: bool, tuning: Tuning) -> Tile:
    """From the tile of one thread to that of a program."""
    if tile.planes:
        planes, columns = min(tuning.planes, _power_above(sizes.channels)), tile.vector
    else:
        widest = tuning.row_bytes // VECTOR_BYTES * tile.vector * (1 if sizes.inner == 1 else 2)
        if -sizes.span % widest >= max(widest // 2, sizes.span // 8):  # the last block would be half empty
            widest //= 2
        planes, columns = 0, min(_power_above(sizes.span), widest)
    rows, depth = max(1, threads * tile.rows * tile.vector // (columns * max(planes, 1))), tile.depth
    if tile.apart:  # a sample may have fewer rows than the tile. Spare threads then take further planes
        needed = _power_above(sizes.rows)
        if planes:
            fitted = min(rows, needed, needed if pooled else max(_FEWEST_ROWS, needed // depth))
            planes, rows = planes * rows // fitted, fitted
        depth = depth if pooled else min(depth, max(1, needed // rows))
    return tile._replace(planes=planes, depth=depth, rows=rows, columns=columns)


@functools.lru_cache(maxsize=4096)
def make_plan(shape: torch.Size, last: bool, itemsize: int, device: torch.device, work: Work, tuning: Tuning) -> Plan:
    """`last` says that the layout is channels last."""
    full, pooled = VECTOR_BYTES // itemsize, work.pool is not None
    loads = max(1, tuning.vectors // _power_above(work.inputs + work.masked) >> work.heavy)
    sizes, tile = _vectors(shape, last, full, loads, work, tuning)
    planar, samples = tile.planes > 0, shape[0] if tile.apart else 1
    entries = sizes.span * samples  # in one line of the table of partial sums
    inner = 1 if planar else sizes.inner  # neighbouring entries that belong to one channel
    run, terms_per_split = work.group_width or inner, sizes.span // sizes.channels * (work.group_width or 1)
    staged = run > _LONGEST_RUN if planar else tile.apart or terms_per_split > 2
    inline = work.merges and not staged
    sizes = sizes._replace(rows=sizes.rows // samples, span=entries if planar else sizes.span)

    # A thread must hold all four vectors of a pooling cell. Where that takes many registers, halve the threads.
    demanding = pooled and (work.heavy or work.inputs > 1 or itemsize == 8)
    resident = tuning.resident_threads // 2 if demanding else tuning.resident_threads
    # Each program reads the partial sums of all that share its channels. So in channels last, use few large programs.
    large = work.merges and not planar and inner == 1 and not tile.apart
    threads = resident if large else min(tuning.threads, resident)
    tile = _among(threads, tile, sizes, pooled, tuning)
    lanes = tile.planes or tile.columns
    blocks = _ceil_div(sizes.span, lanes) * (1 if planar else samples)
    tiles = _ceil_div(sizes.rows, tile.rows if pooled else tile.rows * tile.depth)

    slots = hardware(device).multiprocessors * resident // threads
    if work.per_channel:
        merge_steps = inline * _MERGE_COST * terms_per_split * lanes / (threads * loads * full)
        # Pooled or ragged planes keep few loads in flight per thread, so they need as many threads as will fit.
        splits = _splits(tiles, blocks, slots, not (planar and (pooled or tile.grain < full)), merge_steps)
        registers = min(_REGISTER_FILE // resident, 255)
    else:
        steps = min(max(tiles * blocks // (2 * _MANY_WAVES * slots), 1), _FEWEST_STEPS)
        splits, registers = _ceil_div(tiles, steps), None

    partials = Table(0, splits * entries, samples * sizes.channels * inner, run, splits * terms_per_split)
    if inline or work.exchanged:
        tile = tile._replace(terms=max(1, threads * (1 if planar else 4) // lanes))
    at_once = MERGED_TERMS
    if tile.apart:  # as many as a batch of one has, so that the batch size does not change the compiled code
        at_once = min(_power_above(run * tiles), tuning.merged // min(_power_above(sizes.channels // run), 4))
    return Plan(tile, sizes._replace(blocks=blocks), blocks * splits, (threads, registers), partials, at_once, staged)
