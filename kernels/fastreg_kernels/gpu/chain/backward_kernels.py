"""The backward pass. With g the gradient of the norm's output, batch statistics give

    grad_x = scale * (g - mean(g) - (x - mean) * mean(g * (x - mean)) / (variance + eps)),

so one launch sums and a second applies.
"""

import triton.language as tl

from fastreg_kernels.gpu.chain.norm import affine_map, inverse_deviation, merge_partials, store_vector, write_partials
from fastreg_kernels.gpu.chain.pool import find_cells, unpool
from fastreg_kernels.gpu.chain.steps import Numbers, path_dropped, recompute
from fastreg_kernels.gpu.chain.tiles import (
    find_place,
    indexed,
    lane_sum,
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
from fastreg_kernels.gpu.launch import Kernel, device_function, scalar


@device_function
def _rounding(mean: tl.tensor, like: tl.tensor) -> tl.tensor:
    """The loop takes deviations from the mean rounded to its own dtype. This is what that leaves out."""
    return mean - mean.to(like.dtype).to(tl.float64)


@Kernel
def fastreg_backward(
    grad_y: tl.tensor,
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    factors: tl.tensor,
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
    groups: tl.int64,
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
    terms: tl.int32,
    share: tl.float64,
    STEPS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Write the gradients that are given. `partials` is a table to fill with sums of g and g * (x - mean); `sums` is
    one that an earlier launch filled, and `share` turns its totals into means."""
    sizes = indexed(
        (total, channels, inner, span, rows, groups, across, down, height, width, pooled_height, pooled_width), TILE
    )
    place = find_place(sizes, TILE, STEPS.window > 0, sums is not None)
    channel = place.channel
    affine = 0
    if STEPS.norm != "":
        mean = tl.load(stats + channel)
        inverse = inverse_deviation(tl.load(stats + sizes.channels + channel), scalar(eps, grad_y))
        affine = affine_map(mean, inverse, weight, bias, channel, TILE)
    noise = load_noise(seed, grad_y, scale, threshold, kept_shift, dropped_shift)
    path = 0 if factors is None else (factors, sample_size)
    numbers = Numbers(scalar(pre_slope, grad_y), affine, path, scalar(post_slope, grad_y), noise)
    if sums is not None:
        total_g, total_gx = merge_partials(sums, terms, channel, sizes.channels, TILE.terms)
        store_vector(grad_weight, channel, total_gx * inverse, leads(place))
        store_vector(grad_bias, channel, total_g, leads(place))
        slope = total_gx * tl.full((), share, tl.float64) * inverse * inverse
        level = total_g * tl.full((), share, tl.float64) - _rounding(mean, inverse) * slope
        tilt = spread(slope.to(inverse.dtype), TILE) * -numbers.affine.scale
        offset = spread(level.to(inverse.dtype), TILE) * -numbers.affine.scale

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
            raw, centred, summed = recompute(x, residual, site, sizes, numbers, STEPS, TILE)
            grad = perturbed(grad, site.offsets, noise, STEPS.noise)
            grad = STEPS.post.gradient(summed, numbers.post_slope, grad)
            if grad_residual is not None:
                write(grad_residual, site, grad, TILE)
            if STEPS.drop_path:
                grad = path_dropped(grad, site, numbers, TILE)
            if partials is not None:
                # Outside a tile the gradient is already zero, unless it is a neighbour's or the derivative is NaN.
                if TILE.grain != TILE.vector or STEPS.post.overflows:
                    grad, centred = tl.where(site.inside, grad, 0.0), tl.where(site.inside, centred, 0.0)
                sum_g += thread_sum(grad, TILE)
                sum_gx += thread_sum(grad * centred, TILE)
            if sums is not None:
                grad = norm_gradient(centred, numbers.affine.scale, tilt, offset, grad)
            elif STEPS.norm != "":
                grad = grad * numbers.affine.scale
            grad = STEPS.pre.gradient(raw, numbers.pre_slope, grad)
        if grad_x is not None:
            write(grad_x, site, grad, TILE)
        step += 1

    if partials is not None:
        lane_g, lane_gx = lane_sum(sum_g.to(tl.float64), TILE), lane_sum(sum_gx.to(tl.float64), TILE)
        lane_gx -= _rounding(tl.load(stats + channel), sum_g) * lane_g  # loaded again, to leave the loop its registers
        write_partials(partials, lane_g, lane_gx, sizes, place, TILE)


@Kernel
def fastreg_parameter_gradients(
    sums: tl.tensor,
    stats: tl.tensor,
    grad_weight: tl.tensor,
    grad_bias: tl.tensor,
    channels: tl.int64,
    terms: tl.int32,
    eps: tl.float64,
    CHANNELS: tl.constexpr,
    TERMS: tl.constexpr,
) -> None:
    """For passes in which no second launch of `fastreg_backward` adds up this process's own sums."""
    lane = tl.program_id(0).to(tl.int64) * CHANNELS + tl.arange(0, CHANNELS)
    channel = tl.minimum(lane, channels - 1)
    total_g, total_gx = merge_partials(sums, terms, channel, channels, TERMS)
    inverse = inverse_deviation(tl.load(stats + channels + channel), scalar(eps, stats))
    store_vector(grad_weight, channel, total_gx * inverse, lane < channels)
    store_vector(grad_bias, channel, total_g, lane < channels)
