"""Small matrices in staged code: copies to and from scratch space, transposes and products.

A vector is one cache line. A scratch matrix has whole vectors across and a multiple of BAND rows.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from fastreg_kernels.cpu import simd, target
from fastreg_kernels.cpu.buffer import LINE_BYTES, Buffer, stack_buffer
from fastreg_kernels.cpu.flow import Variable, integer, span, when
from fastreg_kernels.cpu.simd import I32, Value, first_lanes, fma, fma_pairs, minimum, shuffle, splat, where

BAND = 8

# The register tiles of a product, widest first: (vectors across, rows, rows of the tile for those left over). Their
# sums fill 24 of AVX-512's 32 registers, 12 of AVX2's 16, or 24 of NEON's 32. Eight independent sums hide the latency
# of two FMA units.
_TILES = ((4, 6, 4), (2, 8, 8), (1, 8, 8)) if target.HAS_MASKS else ((1, 6, 4),)


def round_up(count: Any, multiple: int) -> Any:
    return (count + (multiple - 1)) // multiple * multiple


@dataclass(frozen=True)
class Matrix:
    buffer: Buffer
    down: Any  # strides, in elements
    across: Any = 1

    @property
    def lanes(self) -> int:
        return LINE_BYTES // self.buffer.dtype.itemsize

    @property
    def transposed(self) -> "Matrix":
        return Matrix(self.buffer, self.across, self.down)

    def at(self, row: Any, column: Any = 0) -> "Matrix":
        """The submatrix that starts at (row, column)."""
        return Matrix(self.buffer + (row * self.down + column * self.across), self.down, self.across)

    def splat(self, number: Any) -> Value:
        return splat(number, self.buffer.element, self.lanes)

    def __getitem__(self, place: Any) -> Value:
        """Loads the vector that starts at (row, column)."""
        return self.at(*place).buffer.load(0, lanes=self.lanes)

    def __setitem__(self, place: Any, vector: Value) -> None:
        self.at(*place).buffer.store(0, vector)


class Lookahead:
    """A queue of rows that will soon be read or written. Each register tile of a product prefetches one of them.

    This saves a tenth of the time on short sequences. Rows beyond the capacity are left out.
    """

    _CAPACITY = 1024

    def __init__(self) -> None:
        self._starts, self._lengths = (stack_buffer(torch.int64, self._CAPACITY + 1) for _ in range(2))
        self._taken, self._expected = Variable(integer(0)), Variable(integer(0))
        self._starts[self._CAPACITY], self._lengths[self._CAPACITY] = self._starts.address, 0  # an empty row

    def clear(self) -> None:
        self._taken.value = self._expected.value = integer(0)

    def expect(self, matrix: Matrix, rows: Value, columns: Value) -> None:
        """Queues the matrix's first rows. They may lie outside the tensor, since a prefetch cannot fault."""
        for row in span(0, minimum(self._CAPACITY - self._expected.value, rows)):
            self._starts[self._expected.value] = matrix.at(row).buffer.address
            self._lengths[self._expected.value] = columns * matrix.buffer.dtype.itemsize
            self._expected.value += 1

    def take(self) -> tuple[Buffer, Value]:
        """The next row, and its length in bytes."""
        row = where(self._taken.value < self._expected.value, self._taken.value, self._CAPACITY)
        self._taken.value += 1
        return Buffer(simd.builder.inttoptr(self._starts[row].ir, self._starts.ir.type), torch.uint8), self._lengths[
            row
        ]


def fill(matrix: Matrix, rows: Any, columns: Any, number: float) -> None:
    for row in span(0, rows):
        for column in span(0, columns, matrix.lanes):
            matrix[row, column] = matrix.splat(number)


def load(scratch: Matrix, source: Matrix, rows: Any, columns: Value, padding: float = 0, factor: Any = None) -> None:
    """Copy from a tensor of any strides, padded to `lanes` rows and columns. Booleans become 0 or minus infinity."""
    lanes, element, rows = scratch.lanes, scratch.buffer.element, integer(rows)

    def converted(value: Value) -> Value:
        if source.buffer.dtype == torch.bool:
            return where(value != 0, splat(0, element, None), -torch.inf)
        return value.to(element) if factor is None else value.to(element) * factor

    whole = where(source.across == 1, columns // lanes * lanes, 0)
    for row in span(0, rows):
        line, copy = source.at(row).buffer, scratch.at(row).buffer
        for column in span(0, whole, lanes):
            copy.store(column, converted(line.load(column, lanes=lanes)))
        with when(whole < columns):
            copy.store(round_up(columns, lanes) - lanes, scratch.splat(padding))
            for column in span(whole, columns):
                copy[column] = converted(line[column * source.across])
    fill(scratch.at(rows), round_up(rows, lanes) - rows, columns, padding)


def store(
    output: Matrix,
    scratch: Matrix,
    rows: Any,
    columns: Value,
    finish: Callable[[Value, Value, Value, Value], Value] = lambda vector, *_: vector,
) -> None:
    """Copy to a tensor whose rows are dense, through `finish(vector, row, column, mask)`."""
    for row in span(0, rows):
        for column in span(0, columns, scratch.lanes):
            mask = first_lanes(columns - column, scratch.lanes)
            output.at(row).buffer.store(column, finish(scratch[row, column], row, column, mask), mask)


def transpose(result: Matrix, source: Matrix, rows: Any, columns: Any) -> None:
    """Between scratch matrices, in squares of BAND. The shuffles are AVX's: pairs, then fours, then halves."""
    rounds = (
        (1, (0, 8, 1, 9, 4, 12, 5, 13), 2),
        (2, (0, 1, 8, 9, 4, 5, 12, 13), 2),
        (4, (0, 1, 2, 3, 8, 9, 10, 11), 4),
    )
    for row in span(0, rows, BAND):
        for column in span(0, columns, BAND):
            square, turned = source.at(row, column), result.at(column, row)
            lines = [square.at(i).buffer.load(0, lanes=BAND) for i in range(BAND)]
            for bit, order, shift in rounds:
                lines = [
                    shuffle([lane + shift * bool(i & bit) for lane in order], lines[i & ~bit], lines[i | bit])
                    for i in range(BAND)
                ]
            for i, line in zip((0, 2, 1, 3, 4, 6, 5, 7), lines, strict=True):
                turned.at(i).buffer.store(0, line)


def pair_columns(result: Matrix, source: Matrix, rows: Value, columns: Value) -> None:
    """Packs each two neighbours in a row, which must be exact in bfloat16, into one element. It may work in place."""
    for row in span(0, round_up(rows, BAND)):
        for column in span(0, columns, source.lanes):
            result.at(row).buffer.view(torch.int16).store(column, source[row, column].view(I32) >> 16)


def pair_rows(matrix: Matrix, rows: Value, columns: Value) -> None:
    """Like `pair_columns`, for neighbours in a column. It works in place."""
    for row in span(0, rows, 2):
        for column in span(0, columns, matrix.lanes):
            low, high = (matrix[row + i, column].view(I32) for i in range(2))
            matrix[row >> 1, column] = (low >> 16 | high).view(matrix.buffer.element)


class Product(NamedTuple):
    adds: bool = False  # whether it adds to the result, and does not overwrite it
    factor: Any = None
    paired: bool = False  # whether the factors come from `pair_columns` and `pair_rows`, which doubles the speed


def _multiply_tile(
    c: Matrix, a: Matrix, b: Matrix, rows: int, vectors: int, depth: Value, ahead: Lookahead, how: Product
) -> None:
    columns = range(0, vectors * c.lanes, c.lanes)
    sums = {(row, column): Variable(c.splat(0)) for row in range(rows) for column in columns}
    (coming, length), multiply_add = ahead.take(), fma_pairs if how.paired else fma
    pace = (length * (integer(65536) // depth) + 65535) >> 16  # about length / depth, with no division for each tile
    for step in span(0, depth):
        coming.prefetch(step * pace)
        right = {column: b[step, column] for column in columns}
        for row in range(rows):
            left = c.splat(a.at(row, step).buffer[0])
            for column in columns:
                sums[row, column].value = multiply_add(left, right[column], sums[row, column].value)
    for place, total in sums.items():
        product = total.value if how.factor is None else total.value * how.factor
        c[place] = c[place] + product if how.adds else product


def multiply(
    c: Matrix, a: Matrix, b: Matrix, rows: Value, columns: Value, depth: Value, ahead: Lookahead, **options: Any
) -> None:
    """c = a @ b, or c += a @ b. Only single elements of `a` are read, so it may be transposed."""
    how = Product(**options)
    depth = (depth + 1) >> 1 if how.paired else depth
    rows, columns, start = round_up(rows, BAND), round_up(columns, c.lanes), integer(0)
    for vectors, usual, spare in _TILES:
        width = vectors * c.lanes
        stop = columns - (columns - start) % width
        split = rows // usual * usual
        split = where(split % spare == 0, split, split - usual)
        for column in span(start, stop, width):
            for height, first, last in [(usual, 0, split)] + [(spare, split, rows)] * (spare != usual):
                for row in span(first, last, height):
                    _multiply_tile(c.at(row, column), a.at(row), b.at(0, column), height, vectors, depth, ahead, how)
        start = stop
