"""The forward pass: one launch for batch statistics, one for everything else."""

import triton.language as tl

from fastreg_kernels.gpu.chain.norm import (
    affine_map,
    inverse_deviation,
    load_vector,
    merge_partials,
    store_vector,
    write_partials,
)
from fastreg_kernels.gpu.chain.plan import Sizes
from fastreg_kernels.gpu.chain.pool import find_cells, pool, pooled_site
from fastreg_kernels.gpu.chain.steps import Numbers, recompute
from fastreg_kernels.gpu.chain.tiles import (
    ROWS,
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
from fastreg_kernels.gpu.launch import Kernel, device_function, laid_out_like, scalar, widened


@device_function
def _typical(x: tl.tensor, sizes: Sizes, channel: tl.tensor) -> tl.tensor:
    """The median of each channel's first, middle and last element."""
    period = sizes.channels * sizes.inner
    start = x + channel * sizes.inner
    a = widened(tl.load(start))
    b = widened(tl.load(start + (sizes.total // period // 2 * period + sizes.inner // 2)))
    c = widened(tl.load(start + (sizes.total - period + sizes.inner - 1)))
    return tl.maximum(tl.minimum(a, b), tl.minimum(tl.maximum(a, b), c))


@Kernel
def fastreg_moments(
    x: tl.tensor,
    table: tl.tensor,
    batches: tl.tensor,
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
    PRE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Write each channel's origin and count to the table's first term, and partial sums of the deviations from that
    origin, and of their squares, to the rest."""
    sizes = indexed(
        (total, channels, inner, span, rows, groups, across, down, height, width, pooled_height, pooled_width), TILE
    )
    place = find_place(sizes, TILE, False, False)
    slope = scalar(pre_slope, x)
    origin = PRE.apply(_typical(x, sizes, place.channel), slope)

    # A thread sums deviations from a pivot of its own, which follows its mean: they cancel at no mean or outlier.
    site = locate(sizes, place, place.split, TILE)
    pivot = thread_sum(tl.where(site.inside, PRE.apply(read(x, site, sizes, TILE), slope), 0.0), TILE)
    seen = laid_out_like(thread_sum(site.counted.to(tl.int32), TILE), pivot)
    if TILE.planes and TILE.grain != TILE.vector:  # a thread's own first values may come in a later tile
        pivot, seen = tl.sum(pivot, ROWS, keep_dims=True), tl.sum(seen, ROWS, keep_dims=True)
    count = thread_zeros(slope, TILE)
    pivot, first, second = count + pivot / tl.maximum(seen, 1), count, count
    step = place.steps * 0
    while step < place.steps:
        site = locate(sizes, place, tile_at(place, step, False), TILE)
        values = PRE.apply(read(x, site, sizes, TILE), slope)
        count += laid_out_like(thread_sum(site.counted.to(tl.int32), TILE), first)
        deviations = tl.where(site.inside, values - pivot, 0.0)
        first += thread_sum(deviations, TILE)
        second += thread_sum(deviations * deviations, TILE)
        moved = pivot + first * (1 / tl.maximum(count, 1.0))
        first, second = _shifted(count, first, second, moved - pivot)
        pivot = moved
        step += 1

    shift = spread(origin, TILE).to(tl.float64) - pivot.to(tl.float64)
    first, second = _shifted(count.to(tl.float64), first.to(tl.float64), second.to(tl.float64), shift)
    write_partials(table + 2 * sizes.channels, lane_sum(first, TILE), lane_sum(second, TILE), sizes, place, TILE)
    tl.store(table + place.channel, origin, leads(place))
    tl.store(table + sizes.channels + place.channel, sizes.total // sizes.channels, leads(place))
    if batches is not None:  # noqa: SIM102 (decided at compile time)
        if tl.program_id(0) == 0:
            tl.atomic_add(batches, 1, sem="relaxed")


@device_function
def _shifted(count: tl.tensor, first: tl.tensor, second: tl.tensor, shift: tl.tensor) -> tuple:
    """From the sums of d and d^2 to those of d - shift and its square."""
    rest = first - count * shift
    return rest, second - shift * (first + rest)


@device_function
def _track(running: tl.tensor, value: tl.tensor, momentum: tl.tensor, channel: tl.tensor, mask: tl.tensor) -> None:
    previous = widened(tl.load(running + channel, mask)).to(tl.float64)
    store_vector(running, channel, (1 - momentum) * previous + momentum * value, mask)


@Kernel
def fastreg_forward(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    running_mean: tl.tensor,
    running_var: tl.tensor,
    batches: tl.tensor,
    factors: tl.tensor,
    seed: tl.tensor,
    y: tl.tensor,
    stats: tl.tensor,
    winners: tl.tensor,
    table: tl.tensor,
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
    momentum: tl.float64,
    STEPS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """`batches`, already incremented, is given for a cumulative average only."""
    sizes = indexed(
        (total, channels, inner, span, rows, groups, across, down, height, width, pooled_height, pooled_width), TILE
    )
    place = find_place(sizes, TILE, STEPS.window > 0, STEPS.norm == "batch")
    channel = place.channel
    affine = 0
    if STEPS.norm != "":
        if STEPS.norm == "batch":
            first, second = merge_partials(table + 2 * sizes.channels, terms, channel, sizes.channels, TILE.terms)
            count = tl.load(table + sizes.channels)
            offset = first * (1 / count)
            mean = tl.load(table + channel) + offset
            variance = second * (1 / count) - offset * offset
            variance = tl.where(variance < 0, 0.0, variance)
            if running_mean is not None:  # noqa: SIM102 (decided at compile time)
                if place.split == 0:
                    rate = tl.full((), momentum, tl.float64) if batches is None else 1 / tl.load(batches).to(tl.float64)
                    _track(running_mean, mean, rate, channel, leads(place))
                    _track(running_var, variance * (count / (count - 1)), rate, channel, leads(place))
        else:
            mean, variance = load_vector(running_mean, channel), load_vector(running_var, channel)
        tl.store(stats + channel, mean, leads(place))
        tl.store(stats + sizes.channels + channel, variance, leads(place))
        affine = affine_map(mean, inverse_deviation(variance, scalar(eps, x)), weight, bias, channel, TILE)
    noise = load_noise(seed, x, scale, threshold, kept_shift, dropped_shift)
    path = 0 if factors is None else (factors, sample_size)
    numbers = Numbers(scalar(pre_slope, x), affine, path, scalar(post_slope, x), noise)

    step = place.steps * 0
    while step < place.steps:
        tile = tile_at(place, step, STEPS.norm == "batch")
        if STEPS.window:
            cells = find_cells(sizes, tile, TILE)
            values, winner = pool(x, residual, sizes, place, cells, numbers, STEPS, TILE)
            site = pooled_site(sizes, place, cells, 0, 0, TILE)
            if winners is not None:
                write(winners, site, winner, TILE)
        else:
            site = locate(sizes, place, tile, TILE)
            summed = recompute(x, residual, site, sizes, numbers, STEPS, TILE)[2]
            values = perturbed(STEPS.post.apply(summed, numbers.post_slope), site.offsets, noise, STEPS.noise)
        write(y, site, values, TILE)
        step += 1
