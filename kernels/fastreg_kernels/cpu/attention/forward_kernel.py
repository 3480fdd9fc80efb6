"""The forward pass, with the running softmax of Milakov and Gimelshein (2018), as in FlashAttention."""

from types import SimpleNamespace
from typing import Any

import torch

from fastreg_kernels.cpu.attention.matrices import (
    BAND,
    fill,
    load,
    multiply,
    pair_columns,
    pair_rows,
    round_up,
    store,
    transpose,
)
from fastreg_kernels.cpu.attention.plan import KEYS, QUERIES, count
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
from fastreg_kernels.cpu.maths import exp_nonpositive
from fastreg_kernels.cpu.runtime import Body, kernel
from fastreg_kernels.cpu.simd import Value, fma, maximum, minimum, where
from fastreg_kernels.cpu.staging import staged

_PEAK, _SUM = 0, 1  # rows of the statistics


def _weigh(a: Any, tile: Tile, s: SimpleNamespace, offset: Value) -> None:
    """Turns scores into unnormalised weights with dropout applied, and rescales the running sums to the new maximum."""
    scores, stats, out_t = s.scores, s.stats.at(0, offset), s.out_t.at(0, offset)
    for query in span(0, tile.queries, scores.lanes):
        highest = Variable(stats[_PEAK, query])
        for key in span(0, tile.keys, BAND):
            band = [scores[key + i, query] for i in range(BAND)]
            while len(band) > 1:
                band = list(map(maximum, band[::2], band[1::2]))
            highest.value = maximum(highest.value, band[0])
        peak, added = highest.value, Variable(scores.splat(0))
        for key, kept in pairs_of_keys(a, s, tile, query):
            weights = powers(scores, key, query, peak)
            added.value += weights[0] + weights[1]
            for i in range(2):
                scores[key + i, query] = where(kept[i], weights[i], 0)
        shrink = exp_nonpositive(stats[_PEAK, query] - peak)
        stats[_PEAK, query], stats[_SUM, query] = peak, fma(stats[_SUM, query], shrink, added.value)
        for row in span(0, a.problem.value_size):
            out_t[row, query] *= shrink


def _place(a: Any, task: Value) -> tuple[Value, Value, Value]:
    """A task's batch, head and first query. Panels go last to first, so that the longest causal ones start first."""
    panels = count(a.problem.queries, a.plan.panel)
    head = task // panels
    return head // a.problem.heads, head % a.problem.heads, (panels - 1 - task % panels) * a.plan.panel


def _attend(a: Any, s: SimpleNamespace, task: Value) -> None:
    problem, lanes, (batch, head, first) = a.problem, s.scores.lanes, _place(a, task)
    panel = minimum(problem.queries - first, a.plan.panel)
    query, out = (matrix_of(a, name, batch, head).at(first) for name in ("query", "out"))
    key, value = (matrix_of(a, name, batch, head // problem.group) for name in ("key", "value"))

    for offset in span(0, panel, QUERIES):
        queries = minimum(panel - offset, QUERIES)
        load(s.rows, query.at(offset), queries, problem.key_size, factor=scales(a)[0])
        transpose(s.query_t.at(0, offset), s.rows, round_up(queries, lanes), problem.key_size)
    if is_paired(a):
        pair_rows(s.query_t, problem.key_size, panel)
    fill(s.out_t, round_up(problem.value_size, BAND), panel, 0)
    fill(s.stats.at(_PEAK), 1, panel, torch.finfo(a.scratch.dtype).min)  # finite, so that a hidden row gives no NaN
    fill(s.stats.at(_SUM), 1, panel, 0)

    key_stop = where(problem.causal != 0, minimum(first + panel, problem.keys), problem.keys)
    for first_key in span(0, key_stop, KEYS):
        s.ahead.clear()
        expect(
            a,
            s,
            ("key", "value"),
            batch,
            head // problem.group,
            first_key + KEYS,
            minimum(key_stop - first_key - KEYS, KEYS),
        )
        with when(first_key + KEYS >= key_stop):
            next_batch, next_head, next_first = _place(a, task + 1)
            expect(a, s, ("out",), batch, head, first, panel)
            expect(a, s, ("query",), next_batch, next_head, next_first, a.plan.panel)
            expect(a, s, ("key", "value"), next_batch, next_head // problem.group, 0, KEYS)
        keys = keys_seen(problem, first_key, first + panel)
        load(s.key, key.at(first_key), keys, problem.key_size)
        if is_paired(a):
            pair_columns(s.key, s.key, keys, problem.key_size)
        load(s.value, value.at(first_key), keys, problem.value_size)
        for offset in span(0, panel, QUERIES):
            start, queries = first + offset, minimum(panel - offset, QUERIES)
            tile = Tile(batch, head, start, queries, first_key, keys_seen(problem, first_key, start + queries))
            for _ in scored(a, tile, s, s.key, s.query_t.at(0, offset)):
                _weigh(a, tile, s, offset)
                sums = s.out_t.at(0, offset)
                multiply(sums, s.value.transposed, s.scores, problem.value_size, queries, tile.keys, s.ahead, adds=True)

    for column in span(0, panel, lanes):
        s.stats[_SUM, column] = where(s.stats[_SUM, column] == 0, 0, 1 / s.stats[_SUM, column])
        factor = s.stats[_SUM, column] * problem.kept_scale
        for row in span(0, problem.value_size):
            s.out_t[row, column] *= factor
    store(matrix_of(a, "stats", batch, head).at(0, first), s.stats, 2, panel)
    for offset in span(0, panel, QUERIES):
        queries = minimum(panel - offset, QUERIES)
        transpose(s.rows, s.out_t.at(0, offset), problem.value_size, queries)
        store(out.at(offset), s.rows, queries, problem.value_size)


@kernel
def forward_kernel() -> Body:
    @staged
    def work(a: Any, thread: Value) -> None:
        s = carve(a, thread)
        for task in claimed(a.counters, a.plan.tasks, a.run):
            _attend(a, s, task)

    def body(begin: int, end: int, a: Any) -> None:
        work(a, begin)

    return body
