"""What both directions share: a thread's scratch space, its way through a task, and access to a band of a tensor."""

from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from fastreg_kernels.cpu.attention.matrices import BAND, Matrix, transpose
from fastreg_kernels.cpu.buffer import Buffer, stack_buffer
from fastreg_kernels.cpu.chain.walks import Coefficients
from fastreg_kernels.cpu.depthwise.plan import STATE, TILE
from fastreg_kernels.cpu.flow import Variable, claimed, integer, span, when
from fastreg_kernels.cpu.runtime import Body
from fastreg_kernels.cpu.simd import LANES, Value, first_lanes, maximum, minimum, splat, where
from fastreg_kernels.cpu.staging import staged

START, SWEEP, MERGE = range(3)  # a kernel's stages. START has one task, SWEEP one per thread, and MERGE one per block

_COEFFICIENTS = {"head": 0, "tail": 3}  # their offsets in a block's state. The head needs no tilt or offset
_SUMS = 8  # the offset in a block's state of three float64 vectors of sums


def get(vectors: Buffer, index: Any) -> Value:
    return vectors.load(index * LANES)


def put(vectors: Buffer, index: Any, value: Value) -> None:
    vectors.store(index * LANES, value)


def zero(vectors: Buffer, count: Any) -> None:
    for index in span(0, count):
        put(vectors, index, splat(0, vectors.element))


def rounded(value: Value, dtype: torch.dtype) -> Value:
    """The value, rounded as if it had been stored in a tensor of this dtype."""
    slot = stack_buffer(dtype, LANES)
    slot.store(0, value)
    return slot.load(0)


def as_chain(a: Any, side: str, **more: Any) -> Any:
    """One side's arguments, under the names that `chain.norm` reads."""
    return SimpleNamespace(
        plan=a.plan,
        out=a.x,
        numbers=getattr(a, side),
        stats=a.stats + 2 * a.plan.channels * (side == "tail"),
        weight=getattr(a, f"{side}_weight"),
        bias=getattr(a, f"{side}_bias"),
        **more,
    )


class Block:
    """A vector of channels, and what a thread keeps for it.

    The last block is moved back so that all its lanes are real channels. The channels that it repeats get the same bits
    twice, and no access to a map needs a mask.
    """

    def __init__(self, a: Any, space: "Workspace", index: Value, slot: Value) -> None:
        p = a.plan
        self.channel, self.mask = maximum(minimum(index * LANES, p.channels - LANES), 0), first_lanes(p.channels)
        self.state = space.states + slot * (STATE + 2 * p.taps) * LANES
        self.sums = (self.state + _SUMS * LANES).view(torch.float64)
        self.filters = self.state + STATE * LANES
        self.filter_sums = self.filters + p.taps * LANES
        self._plan, self._ring = p, space.rings + slot * p.ring * LANES

    def ring_row(self, row: Value) -> Buffer:
        return self._ring + (row & (self._plan.ring_rows - 1)) * self._plan.pitch * LANES

    def keep(self, side: str, k: Coefficients) -> None:
        for index, vector in enumerate(k, _COEFFICIENTS[side]):
            if vector is not None:
                put(self.state, index, vector)

    def coefficients(self, side: str) -> Coefficients:
        return Coefficients(*(get(self.state, _COEFFICIENTS[side] + i) for i in range(len(Coefficients._fields))))

    def pack_filters(self, a: Any) -> None:
        p = a.plan
        for lane in span(0, minimum(p.channels, LANES)):
            for tap in span(0, p.taps):
                self.filters[tap * LANES + lane] = a.filters[(self.channel + lane) * p.taps + tap]
        if a.filters.dtype != a.x.dtype:
            for tap in span(0, p.taps):
                put(self.filters, tap, rounded(get(self.filters, tap), a.x.dtype))


class Band(NamedTuple):
    """Rows of z, in one sample."""

    sample: Value
    top: Value
    bottom: Value
    first: Value  # the unit's rows
    last: Value

    @property
    def starts_unit(self) -> Value:
        """Whether this is its unit's first band, at which the ring is still empty."""
        return self.top == self.first


def units_of(plan: Any, split: Value) -> tuple[Value, Value]:
    units = plan.batch * plan.pieces
    return units * split // plan.splits, units * (split + 1) // plan.splits


def first_row(plan: Any, unit: Value) -> Value:
    """The unit's first row of z, counting the rows of all samples together."""
    return unit * plan.out_height // plan.pieces


def _counter(a: Any) -> Buffer:
    """The count of the tasks that have been claimed. It is in the first vector of the scratch space."""
    return a.scratch.view(torch.int64)


def in_stages(sweep: Callable[[Any, "Workspace"], None], finish: Callable[[Any, Value], None]) -> Body:
    """A kernel body that runs START, SWEEP or MERGE. `finish` gets the first channel of each block."""

    @staged
    def run(a: Any, begin: Value, end: Value) -> None:
        with when(a.stage == START):
            _counter(a)[0] = 0
        with when(a.stage == SWEEP):
            sweep(a, Workspace(a, begin))
        with when(a.stage == MERGE):
            for block in span(begin, end):
                finish(a, block * LANES)

    def body(begin: int, end: int, a: Any) -> None:
        run(a, begin, end)

    return body


class Workspace:
    def __init__(self, a: Any, thread: Value) -> None:
        p, self._a = a.plan, a
        self.rings = a.scratch + (LANES + thread * p.scratch)
        self.lines = [self.rings + (p.rings + i * p.line) * LANES for i in range(2)]
        self.stages = [self.lines[1] + (p.line + i * p.staged) * LANES for i in range(4)]
        self.states = self.stages[3] + p.staged * LANES
        zero(self.rings, p.scratch // LANES)  # the padding is never written again

    def _blocks(self, group: Value) -> Iterator[Block]:
        p = self._a.plan
        for slot in span(0, minimum(p.blocks - group * p.group, p.group)):
            yield Block(self._a, self, group * p.group + slot, slot)

    def work(
        self,
        prepare: Callable[[Block], None],
        visit: Callable[[Block, Band, Value], None],
        report: Callable[[Block, Value], None],
    ) -> None:
        """Take tasks until none is left. `visit` also learns whether the band is its task's first."""
        a, p = self._a, self._a.plan
        prepared = Variable(integer(-1))
        for task in claimed(_counter(a), p.groups * p.splits, integer(1)):
            group, split = task // p.splits, task % p.splits
            with when(prepared.value != group):
                prepared.value = group
                for block in self._blocks(group):
                    block.pack_filters(a)
                    prepare(block)
            first_unit, stop = units_of(p, split)
            for unit in span(first_unit, stop):
                sample = unit // p.pieces
                first, last = (first_row(p, each) - sample * p.out_height for each in (unit, unit + 1))
                for top in span(first, last, p.band):
                    band = Band(sample, top, minimum(top + p.band, last), first, last)
                    for block in self._blocks(group):
                        visit(block, band, band.starts_unit & (unit == first_unit))
            for block in self._blocks(group):
                report(block, split)


class Rows:
    """A block's rows `top` to `bottom` of one map of a tensor, as vectors.

    With a `stage`, they are transposed to it by `fetch` or from it by `flush`. Without one they are used in place.
    """

    def __init__(
        self, plan: Any, tensor: Buffer, small: bool, place: tuple[Block, Band], top: Value, bottom: Value, stage: Any
    ) -> None:
        """`small` says that the tensor has z's shape, not x's."""
        p, (block, band), self._top, self._stage = plan, place, top, stage
        height, self._width = (p.out_height, p.out_width) if small else (p.height, p.width)
        self._plan, self._count, area = p, (bottom - top) * self._width, height * self._width
        maps, coming = tensor + band.sample * area * p.channels, bottom * self._width
        if stage is None:
            self._map = maps + block.channel
            # With one group, its blocks divide the next band in memory order to prefetch it, not by channel.
            share = p.band * (1 if small else p.stride) * self._width
            self._coming = maps + (coming * p.channels + block.channel * where(p.groups == 1, share, 1))
            self._inner = where(p.groups == 1, LANES, p.channels)
        else:
            strides = where(p.planar != 0, area, 1), where(p.planar != 0, 1, p.channels)
            self._planes = Matrix(maps, *strides).at(block.channel, top * self._width)
            self._coming = maps + (block.channel * area + where(bottom == height, area * p.channels, coming))
            whole = self._count == area  # the next band's vector i is at (i % LANES) * inner + (i // LANES) * outer
            self._inner, self._outer = where(whole, LANES, area), where(whole, integer(LANES * LANES), LANES)
        self._prefetched = Variable(integer(0))

    def row(self, index: Value) -> Callable[[Value], Buffer]:
        """A function from a column of this row to the address of its vector."""
        if self._stage is None:
            start, step = self._map + index * self._width * self._plan.channels, self._plan.channels
        else:
            start, step = self._stage + (index - self._top) * self._width * LANES, LANES
        return lambda column: start + column * step

    def prefetch(self) -> None:
        """Prefetches another TILE vectors of the next band. Calling it amid the arithmetic hides the wait."""
        done = self._prefetched.value
        if self._stage is None:
            start, self._prefetched.value = self._coming + done, done + TILE * self._inner
        else:
            start = self._coming + ((done & (LANES - 1)) * self._inner + (done >> 4) * self._outer)
            self._prefetched.value = done + TILE
        for i in range(TILE):
            start.prefetch(i * self._inner)

    def fetch(self) -> "Rows":
        self._transpose(True)
        return self

    def flush(self) -> None:
        self._transpose(False)

    def _transpose(self, inwards: bool) -> None:
        if self._stage is None:
            return
        p, planes, vectors, count = self._plan, self._planes, Matrix(self._stage, LANES), self._count
        in_squares = (p.channels >= LANES) & (count >= BAND)
        with when(in_squares):
            for lane in span(0, LANES, BAND):
                for start in span(0, count, BAND):
                    position = minimum(start, count - BAND)
                    square, turned = Matrix(planes.buffer, planes.down).at(lane, position), vectors.at(position, lane)
                    transpose(*((turned, square) if inwards else (square, turned)), BAND, BAND)
        with when(~in_squares):
            for lane in span(0, minimum(p.channels, LANES)):
                for position in span(0, count):
                    source, target = planes.at(lane, position).buffer, vectors.at(position, lane).buffer
                    source, target = (source, target) if inwards else (target, source)
                    target[0] = source[0]
