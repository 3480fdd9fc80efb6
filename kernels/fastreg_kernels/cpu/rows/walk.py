"""The loop that takes a visitor along one row, and adds up what it returns."""

from collections.abc import Callable
from typing import Any, NamedTuple

from fastreg_kernels.cpu import philox
from fastreg_kernels.cpu.dropout import kept_at
from fastreg_kernels.cpu.philox import MASK_SPAN
from fastreg_kernels.cpu.simd import F64, I16, LANES, Value, first_lanes, fma, splat, total, unchanging, where
from fastreg_kernels.cpu.staging import inlined, staged

_BLOCK = 32 * MASK_SPAN  # elements whose sums are taken in the working precision, before they are added in float64


class Plan(NamedTuple):
    rows: int
    width: int
    split: int  # rows in a task
    sample: int  # rows in a sample
    ahead: int  # the distance to prefetch at
    streams: int  # whether to write past the caches, which saves reading each line first
    eps: float


class Row(NamedTuple):
    """Where a row lies, and those of its `steps.norm` coefficients that are known so far."""

    index: Any
    start: Any
    scratch: Any  # a Buffer that is indexed by column
    scale: Any = None
    centre: Any = None
    shift: Any = None
    tilt: Any = None
    offset: Any = None


class Vector(NamedTuple):
    column: Value
    position: Value  # in the tensor
    mask: Value | None
    kept: Any  # the noise's decisions

    def inside(self, values: Value) -> Value:
        return values if self.mask is None else where(self.mask, values, 0)


Terms = tuple[Value, Value, Value] | None  # (a, b, c): the walk sums a, and b * c


def _decisions(noise: str, a: Any, row: Row, column: Value, vectors: int) -> list[Any]:
    """The mask for each of these vectors. Rows whose width is a multiple of MASK_SPAN draw it in place. Other rows, and
    drop path, read a bitmap that was drawn beforehand.
    """
    if not noise:
        return [None] * vectors
    if noise == "drop_path":
        return [kept_at(a.bitmap, row.index // a.plan.sample).view(I16) & 1 != 0] * vectors
    if a.bitmap is None:
        return philox.kept(unchanging(a.seed[0]), row.start + column, a.terms.threshold)
    return [kept_at(a.bitmap, row.start + column + k * LANES) for k in range(vectors)]


def row_walk(visit: Callable[[Any, Row, Vector], Terms], noise: str = "") -> Any:
    """A Numba function (a, row) that calls visit(a, row, vector), and gives the two means of its terms in float64."""

    def step(a: Any, row: Row, sums: Any, column: Value, vectors: int, mask: Value | None) -> Any:
        kept, columns = _decisions(noise, a, row, column, vectors), [column + k * LANES for k in range(vectors)]
        terms = [visit(a, row, Vector(at, row.start + at, mask, kept[k])) for k, at in enumerate(columns)]
        if not (terms := [term for term in terms if term]):
            return sums
        # These are added up before they join `sums`, so that a span need not wait for the one before it.
        first, second = terms[0][0], terms[0][1] * terms[0][2]
        for plain, left, right in terms[1:]:
            first, second = first + plain, fma(left, right, second)
        return sums[0] + first, sums[1] + second

    span = staged(lambda a, row, sums, column: step(a, row, sums, column, MASK_SPAN // LANES, None))
    ragged = staged(lambda a, row, sums, column: step(a, row, sums, column, 1, first_lanes(a.plan.width - column)))
    zeros = staged(lambda row: (splat(0, row.scratch.element),) * 2)
    added = staged(lambda totals, sums: tuple(t + total(s).to(F64) for t, s in zip(totals, sums, strict=True)))

    def walk(a: Any, row: Row) -> tuple[float, float]:
        width, totals, column = a.plan.width, (0.0, 0.0), 0
        while column < width:
            stop, sums = min(column + _BLOCK, width), zeros(row)
            while column + MASK_SPAN <= stop:
                sums = span(a, row, sums, column)
                column += MASK_SPAN
            while column < stop:
                sums = ragged(a, row, sums, column)
                column += LANES
            totals = added(totals, sums)
        share = 1 / width
        return totals[0] * share, totals[1] * share

    return inlined(walk)
