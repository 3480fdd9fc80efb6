"""Band matrices along the three axes of a patch, in place: blur and simulated low resolution.

Each row of a plane is mixed with the rows around it, into a line of a ring buffer. Once no later row needs the original
row, that line is filtered along its length and written back over it. The first sweep does this to each slice. The
second does it to the planes that cross the slices, without the filter along the line.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastreg_kernels.cpu.buffer import Buffer
from fastreg_kernels.cpu.flow import Variable, span, when
from fastreg_kernels.cpu.runtime import Body, kernel
from fastreg_kernels.cpu.simd import F32, LANES, Value, first_lanes, fma, splat, where
from fastreg_kernels.cpu.staging import staged

_RUN = 4 * LANES  # four sums at once hide the latency of each
_ROWS_AHEAD = 4
_VOXELS_PER_THREAD = 1 << 15


class Sweep(NamedTuple):
    planes: int
    plane_stride: int
    rows: int
    row_stride: int
    width: int
    down: int  # the radius of the band
    across: int
    padded: int  # the width in whole runs
    lines: int  # in the ring: a power of two above `down`
    workers: int


def _runs(width: Value, run: Callable[[Value, list[Any]], None]) -> None:
    """Calls `run` with each run's first column and its vectors' masks, which only the last run needs."""
    for left in span(0, width - (_RUN - 1), _RUN):
        run(left, [None] * (_RUN // LANES))
    with when(width % _RUN != 0):
        run(width - width % _RUN, [first_lanes(width % _RUN - k) for k in range(0, _RUN, LANES)])


def _down(a: Any, plane: Buffer, row: Value, line: Buffer, left: Value, masks: list[Any]) -> None:
    sweep, sums = a.sweep, [Variable(splat(0, F32)) for _ in masks]
    for tap in span(0, 2 * sweep.down + 1):
        weight, x = a.down[tap * sweep.rows + row], plane + ((row + tap - sweep.down) * sweep.row_stride + left)
        with when(weight != 0):
            for k, total in enumerate(sums):
                total.value = fma(x.load(k * LANES, masks[k]), weight, total.value)
    for k, total in enumerate(sums):
        line.store(left + k * LANES, total.value)
        plane.prefetch((row + sweep.down + _ROWS_AHEAD) * sweep.row_stride + left + k * LANES)


def _across(a: Any, line: Buffer, y: Buffer, left: Value, masks: list[Any]) -> None:
    sweep, sums = a.sweep, [Variable(splat(0, F32)) for _ in masks]
    for tap in span(0, 2 * sweep.across + 1):
        weights, x = a.across + (tap * sweep.padded + left), line + (left + tap - sweep.across)
        for k, total in enumerate(sums):
            weight = weights.load(k * LANES)
            total.value = where(weight != 0, fma(x.load(k * LANES), weight, total.value), total.value)
    for k, total in enumerate(sums):
        y.store(left + k * LANES, total.value, masks[k])


def _plane(a: Any, plane: Buffer, ring: Buffer) -> None:
    sweep = a.sweep
    for row in span(0, sweep.rows + sweep.down):
        with when(row < sweep.rows):
            _runs(sweep.width, partial(_down, a, plane, row, ring + (row & (sweep.lines - 1)) * sweep.padded))
        free = row - sweep.down  # no later row reads this one
        with when(free >= 0):
            line = ring + (free & (sweep.lines - 1)) * sweep.padded
            _runs(sweep.width, partial(_across, a, line, plane + free * sweep.row_stride))


@kernel
def _filter() -> Body:
    @staged
    def work(a: Any, begin: Value, end: Value) -> None:
        sweep = a.sweep
        for worker in span(begin, end):
            for plane in span(sweep.planes * worker // sweep.workers, sweep.planes * (worker + 1) // sweep.workers):
                _plane(a, a.y + plane * sweep.plane_stride, a.scratch + worker * a.share)

    def body(begin: int, end: int, a: Any) -> None:
        work(a, begin, end)

    return body


def _sweep(y: Tensor, down: Tensor, across: Tensor) -> None:
    planes, rows, width = y.shape
    padded, margin = -(-width // _RUN) * _RUN, -(-len(across) // LANES) * LANES  # taps reach past a row's ends
    workers = max(1, min(torch.get_num_threads(), planes, y.numel() // _VOXELS_PER_THREAD))
    radius = len(down) // 2
    lines = 1 << radius.bit_length()
    sweep = Sweep(planes, y.stride(0), rows, y.stride(1), width, radius, len(across) // 2, padded, lines, workers)
    share = lines * padded + 2 * margin
    scratch, down = y.new_zeros(workers * share), down.float()
    across = torch.nn.functional.pad(across.float(), (0, padded - width))
    _filter().bind(y=y, scratch=scratch[margin:], down=down, across=across, sweep=sweep, share=share).run(workers)


def filtered(y: Tensor, bands: Sequence[Tensor]) -> Tensor:
    _sweep(y, bands[1], bands[2])
    if len(bands[0]) > 1:
        _sweep(y.transpose(0, 1), bands[0], y.new_ones(1, y.shape[2]))
    return y
