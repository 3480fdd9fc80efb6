"""What the forward and the backward kernel both do with a tile of scores.

Tiles are transposed: a row is a key and a lane is a query. So the softmax needs no sums across lanes, keys and values
are read an element at a time whatever their size, and a lane's Philox block decides eight successive rows.
"""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from fastreg_kernels.attention import KEYS_PER_DRAW
from fastreg_kernels.cpu import target
from fastreg_kernels.cpu.attention.matrices import BAND, Lookahead, Matrix, fill, load, multiply, round_up, transpose
from fastreg_kernels.cpu.attention.plan import KEYS, count, pitch, scratch_size
from fastreg_kernels.cpu.buffer import stack_buffer
from fastreg_kernels.cpu.flow import Variable, span, when
from fastreg_kernels.cpu.maths import exp_nonpositive
from fastreg_kernels.cpu.philox import philox
from fastreg_kernels.cpu.simd import (
    I32,
    I64,
    LANES,
    Value,
    below_unsigned,
    constant,
    iota,
    maximum,
    minimum,
    shuffle,
    splat,
    total,
    where,
)


class Tile(NamedTuple):
    batch: Value
    head: Value
    first_query: Value
    queries: Value
    first_key: Value
    keys: Value


def matrix_of(a: Any, name: str, batch: Value, head: Value) -> Matrix:
    strides = getattr(a, f"{name}_strides")
    return Matrix(getattr(a, name) + (batch * strides.batch + head * strides.head), strides.row, strides.column)


def is_paired(a: Any) -> bool:
    """Whether products of two inputs use the bfloat16 dot-product instruction, for which they need no rounding.
    Products with the softmax weights never do, since those would have to be rounded.
    """
    return target.HAS_BFLOAT16_PAIRS and a.query.dtype == torch.bfloat16


def scales(a: Any) -> tuple[Any, Any]:
    """Where the scale goes: (factor for the queries, factor for the scores). In bfloat16 pairs it goes on the scores,
    because a scaled query would no longer be exact in bfloat16.
    """
    return (None, a.problem.scale) if is_paired(a) else (a.problem.scale, None)


def expect(
    a: Any, s: SimpleNamespace, names: tuple[str, ...], batch: Value, head: Value, first: Any, rows: Any
) -> None:
    """Queues up to `rows` rows of each named tensor, from row `first`, for prefetching."""
    for name in names:
        length = a.problem.keys if name.endswith(("key", "value")) else a.problem.queries
        size = a.problem.key_size if name.endswith(("query", "key")) else a.problem.value_size
        s.ahead.expect(matrix_of(a, name, batch, head).at(first), minimum(length - first, rows), size)


def carve(a: Any, thread: Value) -> SimpleNamespace:
    """A thread's scratch space: the plan's matrices, Philox's `words` and the rows to fetch `ahead`."""
    regions, matrices = a.plan.regions(a.problem), {}
    space = a.scratch + thread * scratch_size(regions)
    for name, (rows, columns) in regions.items():
        matrices[name] = Matrix(space, pitch(columns))
        space += round_up(rows, LANES) * pitch(columns)
    words = Matrix(stack_buffer(torch.int32, KEYS // 2 * LANES), LANES)
    fill(words, KEYS // 2, LANES, 0)
    return SimpleNamespace(**matrices, words=words, ahead=Lookahead())


def keys_seen(problem: Any, first_key: Value, query_stop: Value) -> Value:
    """How many of a tile's keys the queries before `query_stop` can see. It may be negative."""
    return minimum(where(problem.causal != 0, minimum(query_stop, problem.keys), problem.keys) - first_key, KEYS)


def _any_visible(mask: Matrix, tile: Tile) -> Value:
    seen = Variable(splat(0, I32, mask.lanes))
    for query in span(0, tile.queries):
        for key in span(0, tile.keys, mask.lanes):
            seen.value |= where(mask[query, key] != -torch.inf, splat(-1, I32, None), 0)
    return total(seen.value) != 0


def scored(a: Any, tile: Tile, s: SimpleNamespace, key: Matrix, query_t: Matrix) -> Iterator[None]:
    """Computes the tile's masked scores into `s.scores` and yields. At run time, the body of the caller's `for` is
    skipped if all the scores are hidden.
    """
    problem, lanes, visible = a.problem, s.scores.lanes, Variable(tile.keys > 0)
    if a.mask is not None:
        with when(visible.value):
            mask = matrix_of(a, "mask", tile.batch, tile.head).at(tile.first_query, tile.first_key)
            load(s.rows, mask, tile.queries, tile.keys, padding=-torch.inf)
            visible.value = _any_visible(s.rows, tile)
    with when(visible.value):
        if a.mask is not None:
            transpose(s.scores, s.rows, round_up(tile.queries, lanes), tile.keys)
        how = {"adds": a.mask is not None, "factor": scales(a)[1], "paired": is_paired(a)}
        multiply(s.scores, key, query_t, tile.keys, tile.queries, problem.key_size, s.ahead, **how)
        # Hide the rows that pad the tile, and what lies past the diagonal.
        diagonal = where(problem.causal != 0, minimum(tile.first_query - tile.first_key, KEYS), KEYS)
        for query in span(0, tile.queries, lanes):
            last_seen = minimum(iota(lanes) + (diagonal + query), tile.keys - 1)
            for row in span(maximum(minimum(diagonal + query + 1, tile.keys), 0), round_up(tile.keys, BAND)):
                s.scores[row, query] = where(last_seen < row, -torch.inf, s.scores[row, query])
        yield


def _draw(a: Any, tile: Tile, query: Value, words: Matrix, lanes: int) -> None:
    """Philox words for `lanes` of the tile's queries, in a row for each pair of keys."""
    problem = a.problem
    blocks = problem.draws // KEYS_PER_DRAW
    row = (tile.batch * problem.heads + tile.head) * problem.queries + tile.first_query + query
    # Words come in 64-bit lanes. With the queries in this order, one shuffle within 128 bits packs two sets of them.
    order = [lane + half for half in (0, 2) for lane in range(lanes) if lane % 4 < 2]
    packing = [lane // 4 * 4 + lane % 2 * 2 + lane % 4 // 2 * lanes for lane in range(lanes)]
    first = (constant(order, I64) + row) * blocks + tile.first_key // KEYS_PER_DRAW
    seed = a.seed[0]
    for block in span(0, count(tile.keys, KEYS_PER_DRAW)):
        for i, word in enumerate(philox(seed, first + block)):
            words.at(4 * block + i).buffer.store(0, shuffle(packing, word.view(I32)))


def pairs_of_keys(a: Any, s: SimpleNamespace, tile: Tile, query: Value) -> Iterator[tuple[Value, list[Value]]]:
    """Loops over the tile's keys, padding included, two at a time. Yields the first key, and dropout's decisions at
    both keys for a vector of queries.

    Philox runs first, in a loop of its own. In one loop with the exponential it would spill AVX2's registers.
    """
    lanes, threshold = s.scores.lanes, a.problem.threshold
    at_once = lanes if target.HAS_MASKS else 8
    with when(threshold != 0):  # with a threshold of 0, any words keep all the weights
        for lane in span(0, lanes, at_once):
            _draw(a, tile, query + lane, s.words.at(0, lane), at_once)
    for key in span(0, round_up(tile.keys, BAND), 2):
        word = s.words.at(key >> 1).buffer.load(0, lanes=lanes)
        yield key, [~below_unsigned(bits, threshold) for bits in (word, word << 16 | word >> 16)]


def powers(scores: Matrix, key: Value, query: Value, peak: Value) -> list[Value]:
    """exp(score - peak) in two rows, as one long vector so that their chains of dependent instructions overlap."""
    lanes = scores.lanes
    both = exp_nonpositive(shuffle(range(2 * lanes), *(scores[key + i, query] - peak for i in range(2))))
    return [shuffle(range(i * lanes, (i + 1) * lanes), both) for i in range(2)]
