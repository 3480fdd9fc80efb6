"""Max pooling at stride 2: forward by windows, backward by 2x2 cells of the input, so that neither needs atomics."""

from typing import NamedTuple

import triton.language as tl

from fastreg_kernels import chain
from fastreg_kernels.gpu import philox
from fastreg_kernels.gpu.chain.plan import Sizes
from fastreg_kernels.gpu.chain.steps import Numbers, recompute
from fastreg_kernels.gpu.chain.tiles import COLUMNS, DEPTH, ROWS, Place, Site, along, spread
from fastreg_kernels.gpu.dropout import perturbed
from fastreg_kernels.gpu.launch import device_function, laid_out_like, multiple, quotient, widened

_TAP = tl.constexpr(chain.WINNER_TAP)
_DROPPED = tl.constexpr(chain.WINNER_DROPPED)
_BLOCKED = tl.constexpr(chain.WINNER_BLOCKED)


class Cells(NamedTuple):
    """Where a tile's rows lie. A row is one cell or, in a paired tile, the cells that one vector of input spans."""

    sample: tl.tensor
    line: tl.tensor
    across: tl.tensor
    live: tl.tensor


@device_function
def find_cells(sizes: Sizes, tile: tl.tensor, TILE: tl.constexpr) -> Cells:
    row = tile * TILE.rows + along(TILE.rows, ROWS)
    line = quotient(row, sizes.across)
    sample = quotient(line, sizes.down)
    return Cells(sample, line - sample * sizes.down, row - line * sizes.across, row < sizes.rows)


@device_function
def _site(
    sizes: Sizes,
    place: Place,
    cells: Cells,
    h: tl.tensor,
    w: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    TILE: tl.constexpr,
) -> Site:
    """Pixel (h, w) of maps of the given size."""
    position = ((place.sample + cells.sample) * height + h) * width + w
    positioned = cells.live & (h >= 0) & (h < height) & (w >= 0) & (w < width)
    if TILE.planes:
        offsets = ((cells.sample * sizes.channels + spread(place.slot, TILE)) * height + h) * width + w
        inside = positioned & spread(place.live, TILE)
    else:
        column, vectors = along(TILE.columns, COLUMNS), sizes.channels // TILE.vector
        vector = place.block * (TILE.columns // TILE.vector) + column // TILE.vector
        offsets = (position * vectors + vector) * TILE.vector + column % TILE.vector
        inside = positioned & (vector < vectors)
    return Site(offsets, inside, inside, inside, inside, position, positioned)


@device_function
def _input_site(sizes: Sizes, place: Place, cells: Cells, dh: tl.tensor, dw: tl.tensor, TILE: tl.constexpr) -> Site:
    """The input at (dh, dw) from each cell's corner; if paired, with the element to its right."""
    if TILE.paired:
        w, width = cells.across * TILE.vector + dw + along(TILE.vector, COLUMNS), multiple(sizes.width, TILE.vector)
    else:
        w, width = cells.across * 2 + dw, sizes.width
    return _site(sizes, place, cells, cells.line * 2 + dh, w, sizes.height, width, TILE)


@device_function
def _pooled_column(cells: Cells, TILE: tl.constexpr) -> tl.tensor:
    return cells.across * (TILE.vector // 2) + along(TILE.vector // 2, COLUMNS) if TILE.paired else cells.across


@device_function
def pooled_site(
    sizes: Sizes, place: Place, cells: Cells, DH: tl.constexpr, DW: tl.constexpr, TILE: tl.constexpr
) -> Site:
    """The window at (DH, DW) from each cell's own."""
    width = multiple(sizes.pooled_width, TILE.vector // 2) if TILE.paired else sizes.pooled_width
    return _site(
        sizes, place, cells, cells.line + DH, _pooled_column(cells, TILE) + DW, sizes.pooled_height, width, TILE
    )


@device_function
def _candidates(
    x: tl.tensor,
    residual: tl.tensor,
    mask: tl.tensor,
    site: Site,
    sizes: Sizes,
    numbers: Numbers,
    STEPS: tl.constexpr,
    TILE: tl.constexpr,
) -> tuple:
    """What the pool compares, and the bits that a winner gets besides its position."""
    raw, _, _, summed = recompute(x, residual, mask, site, sizes, numbers, STEPS, TILE)
    values = STEPS.post.apply(summed, numbers.post_slope)
    flags = tl.full(values.shape, 0, tl.int32)
    if STEPS.winners_suffice and STEPS.noise.masked:
        kept = laid_out_like(philox.kept(numbers.noise.key, site.offsets, numbers.noise.threshold), raw)
        values, flags = STEPS.noise.apply(values, kept, numbers.noise), tl.where(kept, flags, _DROPPED)
    else:
        values = perturbed(values, site.offsets, numbers.noise, STEPS.noise)
    if STEPS.winners_suffice:
        flags = tl.where(STEPS.pre.flat(raw) | STEPS.post.flat(summed), _BLOCKED, flags)
    return values, flags


@device_function
def _nearest_tap(window: tl.tensor, TAP: tl.constexpr, size: tl.tensor, PADDING: tl.constexpr) -> tl.tensor:
    """A tap beyond the map repeats the nearest one within, which changes neither the first maximum nor the last NaN."""
    start = window * 2 - PADDING
    return tl.minimum(tl.maximum(start + TAP, 0), size - 1) - start


@device_function
def _side(pairs: tl.tensor, RIGHT: tl.constexpr) -> tl.tensor:
    left, right = tl.split(tl.reshape(pairs, (pairs.shape[0], pairs.shape[1], pairs.shape[2], pairs.shape[3] // 2, 2)))
    return right if RIGHT else left


@device_function
def pool(
    x: tl.tensor,
    residual: tl.tensor,
    mask: tl.tensor,
    sizes: Sizes,
    place: Place,
    cells: Cells,
    numbers: Numbers,
    STEPS: tl.constexpr,
    TILE: tl.constexpr,
) -> tuple:
    """Each window's maximum, and its winner: a byte that tells backward where in the window the maximum lies."""
    WINDOW: tl.constexpr = STEPS.window
    PAD: tl.constexpr = STEPS.padding
    for i in tl.static_range(WINDOW):
        row = _nearest_tap(cells.line, i, sizes.height, PAD)
        if TILE.paired:
            site = _input_site(sizes, place, cells, row - PAD, 0, TILE)
            pairs, pair_flags = _candidates(x, residual, mask, site, sizes, numbers, STEPS, TILE)
        for j in tl.static_range(WINDOW):
            if not TILE.paired:
                column = _nearest_tap(cells.across, j, sizes.width, PAD)
                site = _input_site(sizes, place, cells, row - PAD, column - PAD, TILE)
                values, flags = _candidates(x, residual, mask, site, sizes, numbers, STEPS, TILE)
            elif j - PAD == 0 or j - PAD == 1:
                column, values, flags = j, _side(pairs, j - PAD), _side(pair_flags, j - PAD)
            else:  # in the pair to the left or to the right
                column = _nearest_tap(_pooled_column(cells, TILE), j, sizes.width, PAD)
                site = _input_site(sizes, place, cells, row - PAD, 2 - 4 * PAD, TILE)
                values, flags = _candidates(x, residual, mask, site, sizes, numbers, STEPS, TILE)
                values = tl.where(column == j, _side(values, PAD), _side(pairs, 1 - PAD))
                flags = tl.where(column == j, _side(flags, PAD), _side(pair_flags, 1 - PAD))
            flags |= row * STEPS.window + column
            if i + j == 0:
                best, winner = values, flags
            else:
                wins = (values > best) | (values != values)
                best, winner = tl.where(wins, values, best), tl.where(wins, flags, winner)
    return best, winner


@device_function
def _doubled(values: tl.tensor) -> tl.tensor:
    return tl.reshape(tl.join(values, values), (values.shape[0], values.shape[1], values.shape[2], values.shape[3] * 2))


@device_function
def unpool(
    grad_y: tl.tensor,
    winners: tl.tensor,
    sizes: Sizes,
    place: Place,
    cells: Cells,
    numbers: Numbers,
    STEPS: tl.constexpr,
    TILE: tl.constexpr,
) -> tuple:
    """The site of the cells' elements, and the gradient that the windows over them send there."""
    if TILE.paired:
        dh, dw = along(2, DEPTH), along(TILE.vector, COLUMNS) % 2
        site = _input_site(sizes, place, cells, dh, 0, TILE)
    else:
        # Column by column. If the four elements looked contiguous, Triton would spread a cell over several threads.
        dh, dw = along(4, DEPTH) % 2, along(4, DEPTH) // 2
        site = _input_site(sizes, place, cells, dh, dw, TILE)
    OVERLAPS: tl.constexpr = STEPS.window - 1
    NEIGHBOUR: tl.constexpr = 2 * STEPS.padding - 1  # the side on which another window of 3 overlaps a cell
    grad = tl.full(site.offsets.shape, 0, numbers.pre_slope.dtype)
    for a in tl.static_range(OVERLAPS):
        for b in tl.static_range(OVERLAPS):
            window = pooled_site(sizes, place, cells, a * NEIGHBOUR, b * NEIGHBOUR, TILE)
            sent = widened(tl.load(grad_y + window.offsets, window.inside))
            winner = tl.load(winners + window.offsets, window.inside, _BLOCKED).to(tl.int32)
            if STEPS.winners_suffice and STEPS.noise.masked:
                sent = sent * tl.where((winner & _DROPPED) != 0, 0.0, numbers.noise.scale)
                winner = winner & _TAP
            if TILE.paired:
                sent, winner = _doubled(sent), _doubled(winner)
            i, j = dh + (STEPS.padding - 2 * a * NEIGHBOUR), dw + (STEPS.padding - 2 * b * NEIGHBOUR)
            covered = (i >= 0) & (i < STEPS.window) & (j >= 0) & (j < STEPS.window)
            grad = tl.where(covered & (winner == i * STEPS.window + j), sent if a + b == 0 else grad + sent, grad)
    return site, grad
