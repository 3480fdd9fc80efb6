"""The backward pass. A program keeps its columns and steps through rows, with the parameters' sums in registers.

It leaves them in a table [2, programs, width], which a last launch adds up in a fixed order. Chunked rows get their
two means from a launch before.
"""

import triton.language as tl

from fastreg_kernels.gpu.dropout import load_noise
from fastreg_kernels.gpu.formulas import norm_gradient, normalised
from fastreg_kernels.gpu.launch import Kernel, device_function, multiple
from fastreg_kernels.gpu.reductions import tree_sum
from fastreg_kernels.gpu.rows.tiles import (
    Site,
    columns_of,
    divide,
    dropped,
    indexed,
    locate,
    read,
    read_stats,
    read_vector,
    row_sum,
)


@device_function
def _unit(summed: tl.tensor, stats: tl.tensor, site: Site, STEPS: tl.constexpr) -> tuple:
    """The normalised values, and each row's scale."""
    values = read(summed, site)
    scale, centre, shift = read_stats(stats, site, STEPS)
    centred = tl.where(site.inside, values - centre, 0.0) if STEPS.centres else values
    return normalised(centred, scale, shift) if STEPS.centres else centred * scale, scale


@Kernel
def fastreg_row_means(
    grad_y: tl.tensor,
    summed: tl.tensor,
    weight: tl.tensor,
    stats: tl.tensor,
    means: tl.tensor,
    rows: tl.int64,
    width: tl.int64,
    STEPS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Writes each row's means of g and of g * x_hat, where x_hat is the normalised input and g its gradient."""
    height, length, tile = indexed(rows, TILE), indexed(width, TILE), indexed(tl.program_id(0), TILE)
    chunk = length * 0
    plain = tl.full((TILE.rows, 1), 0, means.dtype.element_ty)
    along = plain
    while chunk * TILE.columns < length:
        site = locate(tile, chunk, height, length, TILE)
        grad = read(grad_y, site)
        if weight is not None:
            grad *= read_vector(weight, chunk, length, TILE)
        plain += row_sum(grad)
        along += row_sum(grad * _unit(summed, stats, site, STEPS)[0])
        chunk += 1
    last = locate(tile, chunk, height, length, TILE)
    tl.store(means + 2 * last.row, plain / width.to(plain.dtype), last.live)
    tl.store(means + 2 * last.row + 1, along / width.to(plain.dtype), last.live)


@Kernel
def fastreg_row_backward(
    grad_y: tl.tensor,
    grad_summed: tl.tensor,
    summed: tl.tensor,
    weight: tl.tensor,
    stats: tl.tensor,
    seed: tl.tensor,
    grad_x: tl.tensor,
    grad_residual: tl.tensor,
    means: tl.tensor,
    partials: tl.tensor,
    rows: tl.int64,
    width: tl.int64,
    sample: tl.int64,
    factor: tl.float64,
    threshold: tl.int64,
    STEPS: tl.constexpr,
    TILE: tl.constexpr,
    WEIGHT: tl.constexpr,
    BIAS: tl.constexpr,
) -> None:
    """WEIGHT and BIAS say which of the table's lines to fill."""
    height, length = indexed(rows, TILE), indexed(width, TILE)
    split, splits, chunk = divide(length, TILE)
    noise = load_noise(seed, grad_y, factor, threshold, 0.0, 0.0)
    share = 1 / length.to(noise.scale.dtype)
    if weight is not None:
        weights = read_vector(weight, chunk, length, TILE)
    for_weight = tl.full((TILE.rows, TILE.columns), 0, share.dtype)
    for_bias = for_weight
    tile = split
    while tile * TILE.rows < height:
        site = locate(tile, chunk, height, length, TILE)
        grad = read(grad_y, site)
        unit, scale = _unit(summed, stats, site, STEPS)
        if WEIGHT:
            for_weight += grad * unit
        if BIAS:
            for_bias += grad
        if weight is not None:
            grad *= weights
        if means is not None:
            plain, along = tl.load(means + 2 * site.row, site.live), tl.load(means + 2 * site.row + 1, site.live)
        else:
            plain, along = row_sum(grad) * share, row_sum(grad * unit) * share
        grad = norm_gradient(unit, scale, -scale * along, -scale * plain if STEPS.centres else 0.0, grad)
        if grad_summed is not None:
            grad += read(grad_summed, site)
        if grad_residual is not None:
            tl.store(grad_residual + site.offsets, grad, site.inside)
        if grad_x is not None:
            tl.store(grad_x + site.offsets, dropped(grad, site, noise, indexed(sample, TILE), STEPS), site.inside)
        tile += splits
    column, within = columns_of(chunk, length, TILE)
    pitch = multiple(width.to(tl.int64), TILE.grain)
    if BIAS:
        tl.store(partials + pitch * split + column, tree_sum(for_bias, 0), within)
    if WEIGHT:
        tl.store(partials + pitch * (splits + split) + column, tree_sum(for_weight, 0), within)
