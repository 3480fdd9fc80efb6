"""The backward pass. With g the gradient of the norm's output, batch statistics give

    grad_x = scale * (g - mean(g) - (x - mean) * mean(g * (x - mean)) / (variance + eps)),

so one launch sums and a second applies. In a group the weights differ, so they go inside its means.
"""

import triton.language as tl

from fastreg_kernels.gpu.chain.norm import affine_map, saved_statistics, unit_of, weighted, write_partials
from fastreg_kernels.gpu.chain.pool import find_cells, unpool
from fastreg_kernels.gpu.chain.steps import Numbers, path_dropped, recompute
from fastreg_kernels.gpu.chain.tiles import (
    ROWS,
    find_place,
    indexed,
    lanes_of,
    leads,
    locate,
    read,
    spread,
    thread_sum,
    thread_zeros,
    tile_at,
    write,
)
from fastreg_kernels.gpu.dropout import load_noise, perturbed
from fastreg_kernels.gpu.formulas import norm_gradient
from fastreg_kernels.gpu.launch import Kernel, scalar
from fastreg_kernels.gpu.reductions import Table, store_vector, sum_both, total_sums


@Kernel
def fastreg_backward(
    grad_y: tl.tensor,
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    factors: tl.tensor,
    mask: tl.tensor,
    seed: tl.tensor,
    stats: tl.tensor,
    winners: tl.tensor,
    grad_x: tl.tensor,
    grad_residual: tl.tensor,
    grad_weight: tl.tensor,
    grad_bias: tl.tensor,
    partials: tl.tensor,
    sums: tl.tensor,
    total: tl.int64,
    channels: tl.int64,
    inner: tl.int64,
    span: tl.int64,
    rows: tl.int64,
    blocks: tl.int64,
    across: tl.int64,
    down: tl.int64,
    height: tl.int64,
    width: tl.int64,
    pooled_height: tl.int64,
    pooled_width: tl.int64,
    pre_slope: tl.float64,
    post_slope: tl.float64,
    eps: tl.float64,
    scale: tl.float64,
    threshold: tl.int64,
    kept_shift: tl.float64,
    dropped_shift: tl.float64,
    sample_size: tl.int64,
    start: tl.int64,
    field: tl.int64,
    pitch: tl.int64,
    run: tl.int32,
    terms: tl.int32,
    group_width: tl.int32,
    population: tl.int64,
    STEPS: tl.constexpr,
    TILE: tl.constexpr,
    EXCHANGED: tl.constexpr,
) -> None:
    """Writes each gradient whose pointer is not None.

    The first launch fills the table `partials` with sums of g and g * (x - mean). The second gets that table as `sums`,
    over `population` values for each channel or group. A group norm's table has four fields: those two sums times the
    weight, and the gradients of the bias and the weight.
    """
    sizes = indexed(
        (total, channels, inner, span, rows, blocks, across, down, height, width, pooled_height, pooled_width), TILE
    )
    place = find_place(sizes, TILE, STEPS.window > 0, sums is not None)
    affine, epsilon = 0, scalar(eps, grad_y)
    if STEPS.norm != "":
        found = saved_statistics(stats, sizes, place, epsilon)
        affine = affine_map(found, weight, bias, place, TILE)
    noise = load_noise(seed, grad_y, scale, threshold, kept_shift, dropped_shift)
    path = 0 if factors is None else (factors, sample_size)
    numbers = Numbers(scalar(pre_slope, grad_y), affine, path, scalar(post_slope, grad_y), noise)
    if sums is not None:
        table, unit = Table(start, field, pitch, run, terms), unit_of(place, group_width, TILE)
        total_g, total_gx = total_sums(sums, table, unit, TILE.terms, epsilon.dtype)
        store_vector(grad_weight, place.channel, total_gx * found.inverse, leads(place))
        store_vector(grad_bias, place.channel, total_g, leads(place))
        count = population
        if mask is not None or EXCHANGED:
            count = tl.load((sums if mask is None else stats) + 2 * sizes.channels)
        share = 1 / tl.maximum(count.to(epsilon.dtype), 1.0)
        slope = total_gx * share * found.inverse * found.inverse
        factor = spread(found.inverse, TILE) if TILE.apart else numbers.affine.scale
        tilt, offset = spread(slope, TILE) * -factor, spread(total_g * share - found.rest * slope, TILE) * -factor

    sum_g = thread_zeros(numbers.pre_slope, TILE)
    sum_gx = sum_g
    step = place.steps * 0
    while step < place.steps:
        tile = tile_at(place, step, sums is not None)
        if STEPS.window:
            site, grad = unpool(grad_y, winners, sizes, place, find_cells(sizes, tile, TILE), numbers, STEPS, TILE)
        else:
            site = locate(sizes, place, tile, TILE)
            grad = read(grad_y, site, sizes, TILE)
        if not STEPS.winners_suffice:
            raw, kept, centred, summed = recompute(x, residual, mask, site, sizes, numbers, STEPS, TILE)
            grad = perturbed(grad, site.offsets, noise, STEPS.noise)
            grad = STEPS.post.gradient(summed, numbers.post_slope, grad)
            if grad_residual is not None:
                write(grad_residual, site, grad, TILE)
            if STEPS.drop_path:
                grad = path_dropped(grad, site, numbers, TILE)
            if partials is not None:
                # Elements outside the tile already have a zero gradient, unless a ragged vector loaded a neighbour's,
                # the activation's derivative is NaN there, or the norm has a mask.
                if TILE.grain != TILE.vector or STEPS.post.overflows or mask is not None:
                    grad, centred = tl.where(kept, grad, 0.0), tl.where(kept, centred, 0.0)
                sum_g += thread_sum(grad, TILE)
                sum_gx += thread_sum(grad * centred, TILE)
            if sums is not None:
                grad = norm_gradient(centred, numbers.affine.scale, tilt, offset, grad)
            elif STEPS.norm != "":
                grad = grad * numbers.affine.scale
            if mask is not None:
                grad = tl.where(kept, grad, 0.0)
            grad = STEPS.pre.gradient(raw, numbers.pre_slope, grad)
        if grad_x is not None:
            write(grad_x, site, grad, TILE)
        step += 1

    if partials is not None:
        sum_g, sum_gx = sum_both(sum_g, sum_gx, ROWS)
        found = saved_statistics(stats, sizes, place, epsilon)  # loaded again, to leave the loop its registers
        plain = lanes_of(sum_g, TILE)
        along = lanes_of(sum_gx, TILE) - found.rest * plain
        if TILE.apart:
            fields = weighted(plain, weight, place), weighted(along, weight, place), plain, along * found.inverse
            write_partials(partials, fields, sizes, place, TILE)
        else:
            write_partials(partials, (plain, along), sizes, place, TILE)
