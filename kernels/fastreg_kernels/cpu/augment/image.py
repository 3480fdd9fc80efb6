"""The augmentation kernel. It samples a band of rows into cached float32 planes, recolours them there and writes them.

It is compiled per pair of dtypes and layout, and with or without a resize and a policy. The other steps are chosen at
run time, once per band.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastreg_kernels import augment as spec
from fastreg_kernels.augment import Batch, Plan
from fastreg_kernels.cpu.augment import batches, colour, geometry, policy, resize, taps, warp
from fastreg_kernels.cpu.augment.colour import Planes
from fastreg_kernels.cpu.augment.geometry import has
from fastreg_kernels.cpu.buffer import Buffer
from fastreg_kernels.cpu.flow import Variable, claimed, integer, span, when
from fastreg_kernels.cpu.memory import prefer_huge_pages
from fastreg_kernels.cpu.runtime import Body, kernel
from fastreg_kernels.cpu.simd import F32, F64, Value, fma, maximum, minimum, where
from fastreg_kernels.cpu.staging import staged

_BAND_VALUES = 4096  # half of a small first-level cache
_VALUES_PER_THREAD = 16384
_RUNS = 4  # a worker's share of the bands is claimed in at least this many runs
_COUNTER_STRIDE = 8  # a cache line


class Shape(NamedTuple):
    images: int
    channels: int
    height: int
    width: int
    band_rows: int
    bands: int
    plane: int  # the stride of the scratch planes
    scratch: int  # a worker's share: its planes, and then what a resize or a policy needs
    workers: int


class Normalised(NamedTuple):
    mean: bool
    std: bool


def _output(a: Any, n: Value, channel: Value, depth: int, row: Value) -> Buffer:
    """The output from this row on, where `depth` channels are interleaved."""
    shape = a.shape
    return a.y + ((n * shape.channels + channel) * shape.height + row * depth) * shape.width


def _channel_terms(a: Any, channel: Value, sample: tuple[Value, Value]) -> tuple[Value, ...]:
    """For y = ((x - centre) * gain + shift) * scale, where the shift restores what rounding takes off the centre."""
    centre, gain = sample
    mean = where(a.normalised.mean != 0, a.mean[channel * a.normalised.mean], 0)
    std = where(a.normalised.std != 0, a.std[channel * a.normalised.std], 1)
    return centre.to(F32), gain.to(F32), ((centre.to(F32).to(F64) - centre) * gain - mean).to(F32), 1 / std


def _fetch_output(a: Any, n: Value, top: Value, group: int, depth: int, channel: Value, column: Value) -> None:
    """Prefetches the part of a band's output that corresponds to one column of the resize."""
    for k in range(group):
        y = _output(a, n, channel + k // depth, depth, top)
        y.prefetch((column * depth + k % depth) * resize.ROWS)


def _write(a: Any, n: Value, planes: Planes, depth: int, top: Value) -> None:
    sample = colour.sample_terms(a, planes)
    for channel in span(0, planes.channels, depth):
        y, terms = _output(a, n, channel, depth, top), [_channel_terms(a, channel + k, sample) for k in range(depth)]
        for i in planes.vectors():
            pixels = [
                fma(planes.plane(channel + k).load(i) - centre, gain, shift) * scale
                for k, (centre, gain, shift, scale) in enumerate(terms)
            ]
            taps.store(y, i, planes.pixels - i, pixels)


def _erase(a: Any, n: Value, values: Buffer, depth: int, top: Value, bottom: Value) -> None:
    first, rows, left, columns = geometry.erased_box(a, values)
    for channel in span(0, a.shape.channels, depth):
        for row in span(maximum(first, top), minimum(first + rows, bottom)):
            colour.fill(_output(a, n, channel, depth, row) + left * depth, columns * depth, a.table[spec.ERASE_VALUE])


def _bands(a: Any, worker: Value) -> Iterator[Value]:
    """Loops over the bands that this worker takes: first its own share, then what is left of the others', since images
    differ in their work. The shares lie far apart, because threads that write side by side would each clear the same
    huge page.
    """
    shape, units = a.shape, a.shape.images * a.shape.bands
    for k in span(0, shape.workers):
        share = (worker + k) % shape.workers
        first, end = units * share // shape.workers, units * (share + 1) // shape.workers
        run = maximum(minimum((end - first) // _RUNS, shape.bands), 1)
        for unit in claimed(a.counters + share * _COUNTER_STRIDE, end - first, run):
            yield first + unit


@kernel
def _augment(layout: str, depth: int, resizes: bool, has_policy: bool) -> Body:
    """`depth` channels, 1 or 3, are interleaved in the output. A resize takes three at once if the layout is PACKED."""

    group = 3 if layout == taps.PACKED else 1

    @staged
    def work(a: Any, worker: Value) -> None:
        shape, scratch = a.shape, a.scratch + worker * a.shape.scratch
        spare, latest = scratch + shape.channels * shape.plane, Variable(integer(-1))
        for unit in _bands(a, worker):
            n, top = unit // shape.bands, unit % shape.bands * shape.band_rows
            bottom, values = minimum(top + shape.band_rows, shape.height), geometry.draw(a, n)
            planes = Planes(scratch, shape.channels, shape.plane, (bottom - top) * shape.width)
            if resizes:
                fetch = partial(_fetch_output, a, n, top, group, depth)
                resize.band(a, group, n, values, planes, spare, (top, bottom), n != latest.value, fetch)
                latest.value = n
            else:
                warp.band(a, layout, n, values, planes, top)
            if has_policy:
                policy.apply(a, n, planes, spare)
            colour.recolour(a, planes, values)
            _write(a, n, planes, depth, top)
            with when(has(a, spec.ERASE) & (values[spec.ERASED] < 0)):
                _erase(a, n, values, depth, top, bottom)

    def body(begin: int, end: int, a: Any) -> None:
        work(a, begin)

    return body


def augment(plan: Plan, table: Tensor, batch: Batch, mean: Tensor | None, std: Tensor | None, y: Tensor) -> None:
    images, channels, height, width = y.shape
    interleaved = not y.is_contiguous()
    if interleaved and channels != 3:
        planar = y.new_empty(y.shape)
        augment(plan, table, batch, mean, std, planar)
        y.copy_(planar)
        return
    layout, arguments = batches.describe(batch, table)
    resizes, has_policy, spare = bool(plan.steps & spec.RESIZE), bool(plan.steps & spec.POLICY), 0
    bands = 1 if plan.steps & spec.REDUCING else min(height, -(-channels * height * width // _BAND_VALUES))
    band_rows = -(-height // bands)
    if resizes:
        layout, band_rows = taps.PACKED if channels == 3 else taps.PLANAR, resize.padded(band_rows, resize.ROWS)
        spare = resize.scratch_size(channels, batches.largest(batch), (height, width))
    if has_policy:
        spare = max(spare, policy.scratch_size(channels, height, width))
    bands, plane = -(-height // band_rows), resize.padded(band_rows * width)
    share = channels * plane + resize.padded(spare)
    workers = max(1, min(torch.get_num_threads(), images * bands, y.numel() // _VALUES_PER_THREAD))
    scratch, counters = table.new_empty(workers * share), table.new_zeros(workers * _COUNTER_STRIDE, dtype=torch.int64)
    prefer_huge_pages(y)
    _augment(layout, 3 if interleaved else 1, resizes, has_policy).bind(
        **arguments,
        y=y,
        scratch=scratch,
        counters=counters,
        mean=table if mean is None else mean,
        std=table if std is None else std,
        normalised=Normalised(mean is not None, std is not None),
        plan=plan,
        shape=Shape(images, channels, height, width, band_rows, bands, plane, share, workers),
    ).run(workers)
