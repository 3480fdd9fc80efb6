"""Max pooling at stride 2, forward and backward, on a Site."""

import math
from collections.abc import Callable
from typing import Any

from fastreg_kernels.chain import WINNER_DROPPED, WINNER_TAP, Chain
from fastreg_kernels.cpu.chain.walks import Site
from fastreg_kernels.cpu.simd import I32, LANES, Value, first_lanes, interleave, shuffle, splat, where
from fastreg_kernels.noise import MASKED

Tap = tuple[Value, Value]  # values, and the flags that go into their winners


def planar_windows(chain: Chain) -> int:
    """How many windows fit in two vectors."""
    return LANES - (chain.window - 2)


def is_narrow(chain: Chain, width: int) -> bool:
    """Whether one vector holds a whole padded row of a planar map, so that a site needs no second one."""
    return width + chain.padding <= LANES


def _taps(chain: Chain, narrow: bool, site: Site, row: Value, evaluate: Callable[[Value, Value], Tap]) -> list[Tap]:
    """One row of the windows, column by column. Outside the map is minus infinity, which never wins."""
    left, taps = 2 * site.column - chain.padding, []
    for offset in (0, LANES)[: 2 - narrow] if site.planar else range(chain.window):
        position, mask = site.locate(row, left + offset)
        value, flags = evaluate(position, mask)
        taps.append((where(mask, value, -math.inf), flags))
    if not site.planar:
        return taps
    if narrow:
        taps.append((splat(-math.inf, taps[0][0].element), taps[0][1]))
    orders = [[(2 * lane + column) % (2 * LANES) for lane in range(LANES)] for column in range(chain.window)]
    return [(shuffle(order, taps[0][0], taps[1][0]), shuffle(order, taps[0][1], taps[1][1])) for order in orders]


def pool(chain: Chain, narrow: bool, a: Any, site: Site, evaluate: Callable[[Value, Value], Tap]) -> None:
    """Store the maxima of `evaluate(position, mask)`, and their winners."""
    top = 2 * site.row - chain.padding
    taps = [tap for row in range(chain.window) for tap in _taps(chain, narrow, site, top + row, evaluate)]
    best, winner = taps[0]
    if chain.padding:  # if all is minus infinity, the first tap inside the map wins
        at_top = site.row == 0
        at_left = first_lanes(1 - site.column) if site.planar else site.column == 0
        codes = {index: taps[index][1] | index for index in (0, 1, chain.window, chain.window + 1)}
        in_first_row = where(at_left, codes[1], codes[0])
        winner = where(at_top, where(at_left, codes[chain.window + 1], codes[chain.window]), in_first_row)
    for index, (value, flags) in enumerate(taps[1:], 1):
        wins = (value > best) | (value != value)
        best, winner = where(wins, value, best), where(wins, flags | index, winner)
    position, mask = site.locate(site.row, site.column, pooled=True)
    if site.planar:
        mask &= first_lanes(splat(planar_windows(chain), I32, None))
    a.out.store(position, best, mask)
    if a.winners is not None:
        a.winners.store(position, winner, mask)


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
