"""How a depthwise convolution's work is divided. It depends on the shape alone, so any thread count gives equal bits.

A vector's lanes are a block of successive channels, in either layout. A task is a group of blocks and a split of the
units, which are whole maps or pieces of them. It takes a unit in bands of rows, and each band block by block, and so
moves through memory in order. Each block keeps a ring of the rows that its window covers, padded with zeros.
"""

from collections.abc import Sequence
from typing import NamedTuple

from fastreg_kernels.cpu.simd import LANES
from fastreg_kernels.depthwise import Depthwise

TILE = 4  # columns whose sums stay in registers: eight of AVX2's, which hides the latency of two FMA units
STATE = 16  # vectors that a block has for its coefficients and sums

_TASKS = 48
_FEW_TASKS = 16  # with fewer splits than this, channels are divided even though that shortens the runs in memory
_SPLIT_POSITIONS = (512, 8192)  # the fewest that repay a split's sums, and the most to add up in float32
_PIECE_ROWS = 16  # the fewest rows in a piece, since neighbouring pieces both read the rows at their border
_GROUP_BLOCKS = 4
_RING_VECTORS = 6144  # the most for a group's rings, so that they stay in the L2 cache
_BAND_POSITIONS = 64
_STAGED_POSITIONS = 256


class Plan(NamedTuple):
    batch: int
    channels: int
    height: int
    width: int
    out_height: int
    out_width: int
    size: int
    stride: int
    padding: int
    planar: int  # whether the tensors are contiguous, rather than channels last
    blocks: int
    group: int  # blocks in a group
    groups: int
    pieces: int  # pieces in a map
    splits: int
    band: int  # output rows in a band
    ring_rows: int  # a power of two
    # Scratch space, in vectors:
    pitch: int  # from one row of a ring to the next
    ring: int  # from one block's ring to the next. Where a band is a whole unit, they share one
    rings: int
    line: int  # a row of results, with room for the last tile
    staged: int  # a band of one tensor, or 0 where tensors are used in place

    @property
    def taps(self) -> int:
        return self.size * self.size

    @property
    def scratch(self) -> int:
        """The elements that a thread needs. `Workspace` lays them out."""
        return LANES * (self.rings + 2 * self.line + 4 * self.staged + self.group * (STATE + 2 * self.taps))


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def make_plan(settings: Depthwise, shape: Sequence[int], planar: bool, backward: bool) -> Plan:
    (batch, channels, height, width), (size, stride, padding) = shape, settings[:3]
    out_height, out_width = settings.convolved(height), settings.convolved(width)
    line = width + stride * TILE
    if backward:  # the ring holds z's gradient
        pitch, covered = 2 * size + line // stride, _ceil_div(size, stride)
    else:
        pitch, covered = size + line, size
    ring_rows, blocks = 1 << (covered - 1).bit_length(), _ceil_div(channels, LANES)

    positions, (least, most) = batch * out_height * out_width, _SPLIT_POSITIONS
    wanted = max(min(_ceil_div(_TASKS, blocks if planar else 1), positions // least), _ceil_div(positions, most))
    pieces = max(1, min(_ceil_div(wanted, batch), out_height // _PIECE_ROWS))
    splits, unit_rows = min(wanted, batch * pieces), _ceil_div(out_height, pieces)

    staged = planar or channels < LANES
    band = min(_ceil_div(_STAGED_POSITIONS if staged else _BAND_POSITIONS, width * stride), unit_rows)
    ring = ring_rows * pitch if band < unit_rows else 0
    group = min(max(_GROUP_BLOCKS, blocks * splits // _FEW_TASKS), _RING_VECTORS // max(ring, 4 * size * size))
    groups = blocks if planar else _ceil_div(blocks, max(group, 1))
    group = _ceil_div(blocks, groups)
    return Plan(
        *(batch, channels, height, width, out_height, out_width, size, stride, padding, int(planar)),
        *(blocks, group, _ceil_div(blocks, group), pieces, splits, band, ring_rows),
        *(pitch, ring, ring * (group - 1) + ring_rows * pitch, line, (band * stride + size) * width * staged),
    )
