"""The backward pass. It recomputes each tile's softmax P from the statistics, and its kept weights W from the seed.

grad_value = W^T grad_out        grad_scores = W * (grad_out value^T) - P * rowsum(grad_out * out)
grad_key = scale * grad_scores^T query        grad_query = scale * grad_scores key
"""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from fastreg_kernels.cpu.attention.matrices import (
    BAND,
    Matrix,
    fill,
    load,
    multiply,
    pair_columns,
    pair_rows,
    round_up,
    store,
    transpose,
)
from fastreg_kernels.cpu.attention.plan import KEYS, QUERIES
from fastreg_kernels.cpu.attention.tiles import (
    Tile,
    carve,
    expect,
    is_paired,
    keys_seen,
    matrix_of,
    pairs_of_keys,
    powers,
    scales,
    scored,
)
from fastreg_kernels.cpu.flow import Variable, claimed, span, when
from fastreg_kernels.cpu.runtime import Body, kernel
from fastreg_kernels.cpu.simd import Value, first_lanes, fma, minimum, total, where
from fastreg_kernels.cpu.staging import staged

_PEAK, _INVERSE_SUM, _ROW_SUM = range(3)  # rows of the statistics


def _hand_of_keys(a: Any, hand: Value) -> Iterator[tuple[Value, Value]]:
    """Loops over the key tiles of a hand (see `BackwardPlan`): each one's first key, and its row in scratch space."""
    for first_key in span(hand * KEYS, a.problem.keys, a.plan.hands * KEYS):
        yield first_key, (first_key - hand * KEYS) // a.plan.hands


def _hand_in(a: Any, name: str, place: tuple[Value, Value, Value], sums: Matrix, rows: Value, columns: Value) -> None:
    """Adds this round's sums to those of earlier rounds, starting at `place`, which is (batch, head, row). The last
    round writes the gradient.
    """
    gradient, carried = (matrix_of(a, f"{kind}_{name}", *place[:2]).at(place[2]) for kind in ("grad", "carried"))
    with when(a.stage > 0):
        for row in span(0, rows):
            for column in span(0, columns, sums.lanes):
                sums[row, column] += carried.at(row).buffer.load(column, first_lanes(columns - column, sums.lanes))
    with when(a.stage < a.plan.hands - 1):
        store(carried, sums, rows, columns)
    with when(a.stage == a.plan.hands - 1):
        store(gradient, sums, rows, columns)


def _load_queries(a: Any, s: SimpleNamespace, batch: Value, head: Value, first: Value, queries: Value) -> None:
    problem, lanes = a.problem, s.scores.lanes
    query, out, grad_out = (matrix_of(a, name, batch, head).at(first) for name in ("query", "out", "grad_out"))
    load(s.query, query, queries, problem.key_size, factor=scales(a)[0])
    transpose(s.query_t, s.query, round_up(queries, lanes), problem.key_size)
    load(s.grad_out, grad_out, queries, problem.value_size)
    transpose(s.grad_out_t, s.grad_out, round_up(queries, lanes), problem.value_size)
    if is_paired(a):
        pair_rows(s.query_t, problem.key_size, queries)
        pair_rows(s.grad_out_t, problem.value_size, queries)
    load(s.stats, matrix_of(a, "stats", batch, head).at(0, first), 2, queries)
    load(s.rows, out, queries, problem.value_size)
    for row in span(0, queries):
        products = Variable(s.rows.splat(0))
        for column in span(0, problem.value_size, lanes):
            products.value = fma(s.rows[row, column], s.grad_out[row, column], products.value)
        s.stats.at(_ROW_SUM).buffer[row] = total(products.value)


def _differentiate_softmax(a: Any, tile: Tile, s: SimpleNamespace) -> None:
    """Turns `s.scores` into W, and `s.grad_scores` from the gradient of W into that of the scores."""
    for query in span(0, tile.queries, s.scores.lanes):
        peak, inverse_sum = s.stats[_PEAK, query], s.stats[_INVERSE_SUM, query]
        kept_factor, shift = inverse_sum * a.problem.kept_scale, -inverse_sum * s.stats[_ROW_SUM, query]
        for key, kept in pairs_of_keys(a, s, tile, query):
            for i, power in enumerate(powers(s.scores, key, query, peak)):
                place, factor = (key + i, query), where(kept[i], kept_factor, 0)
                s.scores[place] = power * factor
                s.grad_scores[place] = power * fma(s.grad_scores[place], factor, shift)


def _add_to_grad_mask(a: Any, tile: Tile, s: SimpleNamespace) -> None:
    sums = matrix_of(a, "grad_mask", tile.batch, tile.head).at(tile.first_query, tile.first_key)
    transpose(s.rows, s.grad_scores, tile.keys, tile.queries)
    store(
        sums, s.rows, tile.queries, tile.keys, lambda x, row, column, mask: x + sums.at(row).buffer.load(column, mask)
    )


def _differentiate_tile(a: Any, tile: Tile, s: SimpleNamespace, row: Value) -> None:
    key_size, value_size, keys, queries = a.problem.key_size, a.problem.value_size, tile.keys, tile.queries
    for _ in scored(a, tile, s, (s.key_pairs if is_paired(a) else s.key).at(row), s.query_t):
        multiply(s.grad_scores, s.value.at(row), s.grad_out_t, keys, queries, value_size, s.ahead, paired=is_paired(a))
        _differentiate_softmax(a, tile, s)
        multiply(s.grad_value.at(row), s.scores, s.grad_out, keys, value_size, queries, s.ahead, adds=True)
        multiply(
            s.grad_key.at(row), s.grad_scores, s.query, keys, key_size, queries, s.ahead, adds=True, factor=scales(a)[1]
        )
        multiply(s.grad_query_t, s.key.at(row).transposed, s.grad_scores, key_size, queries, keys, s.ahead, adds=True)
        if a.grad_mask is not None:
            _add_to_grad_mask(a, tile, s)


def _place(a: Any, turn: Value) -> tuple[Value, Value, Value, Value]:
    """The batch, key head, hand of keys and first query of a turn. A task has a turn for each key head of its team."""
    plan = a.plan
    task, member = turn // plan.turns, turn % plan.turns
    team, hand = task // plan.hands, task % plan.hands
    teams_across = a.problem.heads // a.problem.group // plan.team_key_heads
    batch = team // teams_across + member // plan.team_key_heads  # one term of each sum is 0
    key_head = team % teams_across + member % plan.team_key_heads
    return batch, key_head, hand, (hand + a.stage) % plan.hands * QUERIES


def _look_ahead(a: Any, s: SimpleNamespace, turn: Value, head: Value, first: Value) -> None:
    """Queues for prefetching the rows that are needed after the tile of queries that starts at `first`."""
    (batch, key_head, hand, _), following = _place(a, turn), first + a.plan.hands * QUERIES
    s.ahead.clear()
    expect(a, s, ("grad_query",), batch, head, first, QUERIES)
    expect(a, s, ("query", "grad_out", "out"), batch, head, following, QUERIES)
    with when((following >= a.problem.queries) & ((head + 1) % a.problem.group == 0)):
        next_batch, next_key_head, next_hand, next_first = _place(a, turn + 1)
        for first_key, _ in _hand_of_keys(a, hand):
            expect(a, s, ("grad_key", "grad_value"), batch, key_head, first_key, KEYS)
        for first_key, _ in _hand_of_keys(a, next_hand):
            expect(a, s, ("key", "value"), next_batch, next_key_head, first_key, KEYS)
        expect(a, s, ("query", "grad_out", "out"), next_batch, next_key_head * a.problem.group, next_first, QUERIES)


def _differentiate(a: Any, s: SimpleNamespace, turn: Value) -> None:
    """One turn: the gradients from one hand of a key head's keys, and this round's hand of the queries reading them."""
    problem, hands, (batch, key_head, hand, first_query) = a.problem, a.plan.hands, _place(a, turn)
    sides = (("key", s.key, s.grad_key, problem.key_size), ("value", s.value, s.grad_value, problem.value_size))
    for first_key, row in _hand_of_keys(a, hand):
        keys = minimum(problem.keys - first_key, KEYS)
        for name, copy, sums, size in sides:
            load(copy.at(row), matrix_of(a, name, batch, key_head).at(first_key), keys, size)
            fill(sums.at(row), round_up(keys, BAND), size, 0)
            if is_paired(a):  # the queries' gradient still needs the keys in float32
                pair_columns((s.key_pairs if name == "key" else copy).at(row), copy.at(row), keys, size)

    for head in span(key_head * problem.group, (key_head + 1) * problem.group):
        for first in span(first_query, problem.queries, hands * QUERIES):
            queries = minimum(problem.queries - first, QUERIES)
            _load_queries(a, s, batch, head, first, queries)
            _look_ahead(a, s, turn, head, first)
            fill(s.grad_query_t, round_up(problem.key_size, BAND), queries, 0)
            for first_key, row in _hand_of_keys(a, hand):
                tile = Tile(batch, head, first, queries, first_key, keys_seen(problem, first_key, first + queries))
                _differentiate_tile(a, tile, s, row)
            for row in span(0, problem.key_size):
                for column in span(0, queries, s.rows.lanes):
                    s.grad_query_t[row, column] *= problem.scale
            transpose(s.rows, s.grad_query_t, problem.key_size, queries)
            _hand_in(a, "query", (batch, head, first), s.rows, queries, problem.key_size)

    for first_key, row in _hand_of_keys(a, hand):
        for name, _, sums, size in sides:
            _hand_in(a, name, (batch, key_head, first_key), sums.at(row), minimum(problem.keys - first_key, KEYS), size)


@kernel
def backward_kernel() -> Body:
    @staged
    def work(a: Any, thread: Value) -> None:
        s = carve(a, thread)
        for turn in claimed(a.counters + a.stage, a.plan.tasks * a.plan.turns, a.run * a.plan.turns):
            _differentiate(a, s, turn)

    def body(begin: int, end: int, a: Any) -> None:
        work(a, begin)

    return body
