"""How a chain's work is divided. It depends on the shape alone, so any thread count gives the same bits.

Channels are divided into groups, and each group's elements into splits. In a planar tensor (NCHW) a vector lies within
one channel; in an interleaved one (channels last) its lanes are successive channels.
"""

import functools
import math
from typing import NamedTuple

from fastreg_kernels.cpu.buffer import STREAMED_BYTES
from fastreg_kernels.cpu.simd import LANES

MAX_GROUP = 1024  # a group's coefficients and sums live on the stack

_UNIT = 1 << 15  # elements that are worth a task
_UNITS = 64  # tasks that fill any processor
_SPLIT_ROWS = 32  # interleaved rows that are worth clearing and merging a row of sums
_RUN = 512  # contiguous elements that the hardware prefetches well
_AHEAD = 2048  # elements that cover the memory's latency
_TILE = 512  # elements walked channel by channel before moving on


class Plan(NamedTuple):
    rows: int  # planar: samples; interleaved: positions / fold
    channels: int
    inner: int  # planar: elements in a plane; interleaved: 1
    fold: int  # interleaved positions taken as one row, so that few channels still fill the lanes
    group: int
    groups: int
    splits: int
    pieces: int  # of the splits, how many divide a plane
    tile: int  # rows
    ahead: int  # the distance to prefetch at
    streams: int  # whether to write past the caches, which saves reading each line first
    # Only for a pool:
    batch: int
    height: int
    width: int
    out_height: int
    out_width: int
    pooled_ahead: int


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _best_fold(positions: int, channels: int) -> int:
    """The divisor of the positions that wastes the fewest lanes."""
    folds = [fold for fold in range(1, 4 * LANES) if positions % fold == 0 and fold * channels <= MAX_GROUP]
    return min(folds, key=lambda fold: _ceil_div(fold * channels, LANES) / fold, default=1)


def _group_size(channels: int, per_channel: int, plane: int | None) -> int:
    """Groups are equal, so that threads finish together. Interleaved rows stay whole unless they are few or long."""
    if plane is not None:
        wanted, multiple = max(_ceil_div(_UNIT, per_channel), _ceil_div(_RUN, plane)), 1
    else:
        wanted, multiple = max(_UNIT // per_channel, _RUN) if per_channel < 2 * _SPLIT_ROWS else MAX_GROUP, LANES
    groups = _ceil_div(channels, min(wanted, MAX_GROUP))
    return min(_ceil_div(channels, groups * multiple) * multiple, channels)


@functools.lru_cache(maxsize=1024)
def make_plan(shape: tuple[int, ...], planar: bool, pooled_shape: tuple[int, ...] | None, itemsize: int) -> Plan:
    batch, channels, inner = shape[0], shape[1], math.prod(shape[2:])
    per_channel = batch * inner
    group = _group_size(channels, per_channel, inner if planar else None)
    groups = _ceil_div(channels, group)
    splits = max(1, min(_ceil_div(_UNITS, groups), per_channel * group // _UNIT))
    if planar:
        rows, fold, pieces = batch, 1, max(1, splits // batch)
        splits = min(splits, batch) * pieces
        tile = _ceil_div(_TILE, inner)
        run = group * inner // pieces  # a short one is prefetched from a later row
        ahead = _AHEAD if run >= 4 * _AHEAD or groups == 1 else channels * inner * tile * _ceil_div(_AHEAD, tile * run)
    else:
        fold = 1 if pooled_shape or groups > 1 else _best_fold(per_channel, channels)
        rows, inner, pieces = per_channel // fold, 1, 1
        splits = max(1, min(splits, rows // _SPLIT_ROWS))
        tile = max(8, _TILE // (fold * group))
        stride = 2 * shape[3] if pooled_shape else tile * fold  # positions that are visited together
        ahead = channels * stride * _ceil_div(_AHEAD, stride * group)
    whole_lines = inner % LANES == 0 and not pooled_shape if planar else channels * fold % LANES == 0 and itemsize >= 4
    streams = whole_lines and per_channel * channels * itemsize >= STREAMED_BYTES
    maps: tuple[int, ...] = (0,) * 5
    if pooled_shape:
        maps = (*shape[2:], *pooled_shape[2:], ahead * math.prod(pooled_shape) // math.prod(shape))
    return Plan(rows, channels, inner, fold, group, groups, splits, pieces, tile, ahead, streams, batch, *maps)
