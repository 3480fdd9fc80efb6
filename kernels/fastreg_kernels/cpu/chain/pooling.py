"""Max pooling at stride 2, forward and backward, on a Site."""

import math
from collections.abc import Callable
from typing import Any

from fastreg_kernels.chain import WINNER_BLOCKED, WINNER_DROPPED, WINNER_TAP, Chain
from fastreg_kernels.cpu.chain.walks import Site
from fastreg_kernels.cpu.simd import I32, LANES, Value, first_lanes, interleave, maximum, minimum, shuffle, splat, where
from fastreg_kernels.noise import MASKED

Tap = tuple[Value, Value]  # values, and the flags that go into their winners


def planar_windows(chain: Chain) -> int:
    """How many windows fit in two vectors."""
    return LANES - (chain.window - 2)


def is_narrow(chain: Chain, width: int) -> bool:
    """Whether one vector holds a whole padded row of a planar map, so that a site needs no second one."""
    return width + chain.padding <= LANES


def _clamp(window_index: Value, tap: int, chain: Chain, size: Value) -> tuple[Value, Value]:
    """A tap's row or column, and its number in the window. One outside the map repeats its neighbour, harmlessly."""
    start = 2 * window_index - chain.padding
    index = minimum(start + tap, size - 1) if tap else maximum(start, 0)  # no window starts beyond the map
    return index, index - start


def _taps(chain: Chain, narrow: bool, site: Site, row: Value, evaluate: Callable[[Value, Value], Tap]) -> list[Tap]:
    """One row of the windows, column by column, with the columns added to the flags."""
    taps = []
    if not site.planar:
        for tap in range(chain.window):
            column, number = _clamp(site.column, tap, chain, site.plan.width)
            value, flags = evaluate(*site.locate(row, column, clamped=True))
            taps.append((value, flags + number))
        return taps
    for offset in (0, LANES)[: 2 - narrow]:
        position, mask = site.locate(row, 2 * site.column - chain.padding + offset, clamped=True)
        value, flags = evaluate(position, mask)
        taps.append((where(mask, value, -math.inf), flags))
    if narrow:
        taps.append((splat(-math.inf, value.element), flags))
    (left, left_flags), (right, right_flags) = taps
    orders = [[(2 * lane + column) % (2 * LANES) for lane in range(LANES)] for column in range(chain.window)]
    taps = [
        (shuffle(order, left, right), shuffle(order, left_flags, right_flags) + i) for i, order in enumerate(orders)
    ]
    if chain.padding:  # minus infinity wins only as the first tap, and then stands for its neighbour
        taps[0] = taps[0][0], where(first_lanes(1 - site.column), taps[1][1], taps[0][1])
    return taps


def pool(chain: Chain, narrow: bool, a: Any, site: Site, evaluate: Callable[[Value, Value], Tap]) -> None:
    """Store the maxima of `evaluate(position, mask)`, and their winners."""
    taps = []
    for tap in range(chain.window):
        row, number = _clamp(site.row, tap, chain, site.plan.height)
        taps += [(value, code + number * chain.window) for value, code in _taps(chain, narrow, site, row, evaluate)]
    best, winner = taps[0]
    for value, code in taps[1:]:
        wins = (value > best) | (value != value)
        best, winner = where(wins, value, best), where(wins, code, winner)
    position, mask = site.locate(site.row, site.column, pooled=True)
    if site.planar:
        mask &= first_lanes(splat(planar_windows(chain), I32, None))
    a.out.store(position, best, mask)
    if a.winners is not None:
        a.winners.store(position, minimum(winner, WINNER_BLOCKED) if chain.winners_suffice() else winner, mask)


def cells(chain: Chain, plan: Any) -> tuple[Value, Value]:
    """Backward divides the padded map into 2 x 2 cells. Window (i, j) starts at cell (i, j)."""
    return (plan.height + chain.padding + 1) >> 1, (plan.width + chain.padding + 1) >> 1


def unpool(chain: Chain, narrow: bool, a: Any, site: Site) -> list[tuple[Value, Value, Value]]:
    """The position, mask and gradient of each vector of a cell, gathered from the windows that cover it."""
    grads: dict[tuple[int, int], Value] = {}
    for up in range(chain.window - 1):
        for back in range(chain.window - 1):
            position, mask = site.locate(site.row - up, site.column - back, pooled=True)
            if not up and not back:
                a.grad_y.prefetch(position + a.plan.pooled_ahead)
            grad, winner = a.grad_y.load(position, mask), a.winners.load(position, mask)
            if chain.winners_suffice():
                if chain.noise in MASKED:
                    grad *= where((winner & WINNER_DROPPED) == 0, splat(a.terms.scale, grad.element), 0)
                winner &= WINNER_TAP  # a blocked winner now matches no tap
            for row in range(2 * up, min(2 * up + 2, chain.window)):
                for column in range(2 * back, min(2 * back + 2, chain.window)):
                    part, corner = where(winner == row * chain.window + column, grad, 0), (row % 2, column % 2)
                    grads[corner] = grads[corner] + part if corner in grads else part
    top, left, vectors = 2 * site.row - chain.padding, 2 * site.column - chain.padding, []
    for row in range(2):
        pair = (grads[row, 0], grads[row, 1])
        for i, grad in enumerate(interleave(*pair)[: 2 - narrow] if site.planar else pair):
            vectors.append((*site.locate(top + row, left + i * (LANES if site.planar else 1)), grad))
    return vectors
