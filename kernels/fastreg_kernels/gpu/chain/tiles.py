"""Addressing inside the chain's kernels, for the tilings that `plan` describes."""

from typing import NamedTuple

import triton.language as tl

from fastreg_kernels.gpu.chain.plan import Sizes
from fastreg_kernels.gpu.launch import LAST_FIRST, device_function, laid_out_like, multiple, quotient, widened

# A tile has four axes, with the planes on axis 1. Each thread has to hold the whole depth, so that it can sum along it
# without other threads. So the depth is the axis over which Triton spreads threads last.
DEPTH, ROWS = map(tl.constexpr, (0, 2) if LAST_FIRST else (2, 0))
COLUMNS = tl.constexpr(3)


class Place(NamedTuple):
    """A program's share of the work. A lane is one plane or one column of its tiles, and has one channel.

    The fields from `slot` on have an entry for each lane.
    """

    block: tl.tensor  # which block of lanes the program owns
    sample: tl.tensor  # the program's sample, for a group norm in channels last; otherwise 0
    split: tl.tensor  # its number among the programs that share the block
    splits: tl.tensor
    steps: tl.tensor
    slot: tl.tensor  # the channel, or for a group norm sample * channels + channel. Always in range
    channel: tl.tensor
    repeat: tl.tensor  # which of its channel's columns the lane is
    entry: tl.tensor  # the lane's position in a line of the table of partial sums
    live: tl.tensor  # false for the lanes that only fill up the last block


class Site(NamedTuple):
    """The elements of one tile."""

    offsets: tl.tensor
    inside: tl.tensor  # the element is this program's
    whole: tl.tensor  # every element of its vector is this program's
    readable: tl.tensor  # its vector is needed, and lies within the tensor
    counted: tl.tensor  # its `thread_sum` is the number of elements that are inside
    position: tl.tensor  # the offset in a tensor with no channel axis, like the norm's mask
    positioned: tl.tensor  # `position` may be read. True at least where `inside` is


@device_function
def indexed(sizes: tl.tuple, TILE: tl.constexpr) -> Sizes:
    """The `Sizes` in the tile's offset type."""
    return Sizes(*[size.to(tl.int64 if TILE.wide else tl.int32) for size in sizes])


@device_function
def blocks_per_sample(sizes: Sizes, TILE: tl.constexpr) -> tl.tensor:
    return (sizes.span + (TILE.columns - 1)) // TILE.columns


@device_function
def find_place(sizes: Sizes, TILE: tl.constexpr, POOLED: tl.constexpr, REVERSED: tl.constexpr) -> Place:
    index: tl.constexpr = tl.int64 if TILE.wide else tl.int32
    program, programs = tl.program_id(0).to(index), tl.num_programs(0).to(index)
    if REVERSED:
        program = programs - 1 - program
    split, splits = quotient(program, sizes.blocks), quotient(programs, sizes.blocks)
    block, sample = program - split * sizes.blocks, program * 0
    AT_ONCE: tl.constexpr = TILE.rows if POOLED else TILE.rows * TILE.depth
    steps = quotient((sizes.rows + (AT_ONCE - 1)) // AT_ONCE - split + splits - 1, splits)
    if TILE.planes:
        lane = block * TILE.planes + tl.arange(0, TILE.planes)
        slot, repeat, entry = tl.minimum(lane, sizes.span - 1), lane * 0, lane
        channel = slot - quotient(slot, sizes.channels) * sizes.channels if TILE.apart else slot
    else:
        if TILE.apart:
            sample = quotient(block, blocks_per_sample(sizes, TILE))
            block -= sample * blocks_per_sample(sizes, TILE)
        lane = block * TILE.columns + tl.arange(0, TILE.columns)
        channel, repeat = tl.minimum(lane, sizes.channels - 1), lane * 0
        if TILE.repeats:
            plane = quotient(lane, sizes.inner)
            period = quotient(plane, sizes.channels)
            channel, repeat = plane - period * sizes.channels, lane + (period - plane) * sizes.inner
        slot, entry = sample * sizes.channels + channel, sample * sizes.channels + lane
    return Place(block, sample, split, splits, steps, slot, channel, repeat, entry, lane < sizes.span)


@device_function
def tile_at(place: Place, step: tl.tensor, REVERSED: tl.constexpr) -> tl.tensor:
    """A second pass runs backwards, so that it starts with what the first left in the L2 cache."""
    return place.split + place.splits * (place.steps - 1 - step if REVERSED else step)


@device_function
def leads(place: Place) -> tl.tensor:
    """True in one lane of one program for each channel."""
    # Triton 3.9's interpreter gives a broadcast scalar comparison the wrong dtype, so compare after broadcasting.
    return place.live & ((place.repeat | place.split) == 0)


@device_function
def spread(lanes: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """From one value per lane to a shape that broadcasts over a tile."""
    return lanes[None, :, None, None] if TILE.planes else lanes[None, None, None, :]


@device_function
def thread_zeros(like: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """Zeros in the shape of `thread_sum`."""
    lanes = spread(tl.full((TILE.planes if TILE.planes else TILE.columns,), 0, like.dtype), TILE)
    return lanes + (along(TILE.rows, ROWS) * 0).to(like.dtype)


@device_function
def thread_sum(values: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """Add up the values of each lane that one thread holds."""
    if TILE.depth > 1:
        values = tl.sum(values, DEPTH, keep_dims=True)
    if TILE.planes:
        values = tl.sum(values, COLUMNS, keep_dims=True)
    return values


@device_function
def lanes_of(values: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """From thread sums that are added up along ROWS to one value per lane."""
    return tl.reshape(values, (TILE.planes if TILE.planes else TILE.columns,))


@device_function
def along(COUNT: tl.constexpr, AXIS: tl.constexpr) -> tl.tensor:
    """0 .. COUNT - 1 along DEPTH, ROWS or COLUMNS."""
    index = tl.arange(0, COUNT)
    if AXIS == 0:
        index = index[:, None, None, None]
    elif AXIS == 2:
        index = index[None, None, :, None]
    else:
        index = index[None, None, None, :]
    return index


@device_function
def locate(sizes: Sizes, place: Place, tile: tl.tensor, TILE: tl.constexpr) -> Site:
    """The elements of a tile, when there is no pool."""
    VECTOR: tl.constexpr = TILE.vector
    row = (tile * TILE.depth + along(TILE.depth, DEPTH)) * TILE.rows + along(TILE.rows, ROWS)
    column = along(TILE.columns, COLUMNS)
    if TILE.planes:
        inner = multiple(sizes.inner, TILE.grain)
        sample = place.sample if TILE.apart else quotient(row, sizes.across)
        start = (sample * sizes.channels + spread(place.slot, TILE)) * inner
        end = start + inner
        first = (start // VECTOR + row - sample * sizes.across) * VECTOR
        live = (row < sizes.rows) & spread(place.live, TILE)
        position = sample * inner - start + first + column
    else:
        start, end = 0, multiple(sizes.total, TILE.grain)
        vector = place.block * (TILE.columns // VECTOR) + column // VECTOR
        first = ((place.sample * sizes.rows + row) * (sizes.span // VECTOR) + vector) * VECTOR
        live = (row < sizes.rows) & (vector < sizes.span // VECTOR)
        position = row  # a masked norm has one pixel in each row
    offsets = first + column % VECTOR
    live = tl.broadcast_to(live, offsets.shape)
    inside, whole, readable, count = live, live, live, live
    if TILE.grain != VECTOR:
        # One bit for each element of the vector that is this program's. One test then serves a whole grain.
        one = tl.full((), 1, tl.int32)
        low = tl.minimum(tl.maximum(start - first, 0), VECTOR).to(tl.int32)
        high = tl.where(live, tl.minimum(tl.maximum(end - first, 0), VECTOR).to(tl.int32), low)
        inside = (((one << high) - (one << low)) & (one << multiple(column % VECTOR, TILE.grain))) != 0
        whole = live & (first >= start) & (first + VECTOR <= end)
        readable = live & (first < end)
        count = tl.where(column == 0, high - low, 0) if TILE.planes else inside
        if TILE.tail:
            readable &= first + VECTOR <= sizes.total
    positioned = inside if TILE.planes else row < sizes.rows
    return Site(offsets, inside, whole, readable, count, position, positioned)


@device_function
def unmasked(mask: tl.tensor, site: Site, loaded: tl.tensor) -> tl.tensor:
    """The elements that are inside and that the norm's mask keeps, in the threads of the tile `loaded`."""
    return site.inside & laid_out_like(tl.load(mask + site.position, site.positioned, False), loaded)


@device_function
def read(pointer: tl.tensor, site: Site, sizes: Sizes, TILE: tl.constexpr) -> tl.tensor:
    """Loads whole vectors: elements that are not `inside` are zero, or in a ragged tile belong to a neighbour."""
    if TILE.tail:
        # The tensor's last vector is partial, so it is loaded by elements, and used wherever `readable` is false.
        tail = multiple(sizes.total, TILE.vector) + along(TILE.columns, COLUMNS) % TILE.vector
        values = tl.load(pointer + site.offsets, site.readable, tl.load(pointer + tail, tail < sizes.total))
    else:
        values = tl.load(pointer + site.offsets, site.readable, 0.0)
    return widened(values)


@device_function
def write(pointer: tl.tensor, site: Site, values: tl.tensor, TILE: tl.constexpr) -> None:
    tl.store(pointer + site.offsets, values, site.whole)
    if TILE.grain != TILE.vector:
        tl.store(pointer + site.offsets, values, site.inside & ~site.whole)
