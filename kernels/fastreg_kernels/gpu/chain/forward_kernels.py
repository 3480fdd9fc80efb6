"""The forward pass: one launch measures the input, and one does everything else."""

import triton.language as tl

from fastreg_kernels.gpu.chain.norm import affine_map, statistics, stats_of, unit_of, write_partials
from fastreg_kernels.gpu.chain.pool import find_cells, pool, pooled_site
from fastreg_kernels.gpu.chain.steps import Numbers, recompute
from fastreg_kernels.gpu.chain.tiles import (
    DEPTH,
    ROWS,
    along,
    find_place,
    indexed,
    lanes_of,
    leads,
    locate,
    read,
    thread_sum,
    thread_zeros,
    tile_at,
    unmasked,
    write,
)
from fastreg_kernels.gpu.dropout import load_noise, perturbed
from fastreg_kernels.gpu.launch import Kernel, device_function, laid_out_like, scalar, widened
from fastreg_kernels.gpu.reductions import (
    Moments,
    Table,
    joined_along,
    mean_and_variance,
    mean_with,
    recentred,
    total_moments,
)


@device_function
def _count(counted: tl.tensor, sums: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    return laid_out_like(thread_sum(counted.to(tl.int32), TILE), sums).to(sums.dtype)


@Kernel
def fastreg_moments(
    x: tl.tensor,
    mask: tl.tensor,
    partials: tl.tensor,
    batches: tl.tensor,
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
    PRE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Write each lane's `Moments`, and count the batch."""
    sizes = indexed(
        (total, channels, inner, span, rows, blocks, across, down, height, width, pooled_height, pooled_width), TILE
    )
    place = find_place(sizes, TILE, False, False)
    slope = scalar(pre_slope, x)
    first_only: tl.constexpr = mask is None and TILE.grain == TILE.vector
    zeros = thread_zeros(slope, TILE)
    m = Moments(zeros, zeros, zeros, zeros)
    step = place.steps * 0
    while step < place.steps:
        site = locate(sizes, place, tile_at(place, step, False), TILE)
        values = PRE.apply(read(x, site, sizes, TILE), slope)
        kept, counted = site.inside, site.counted
        if mask is not None:
            kept = unmasked(mask, site, values)
            counted = kept
        # Each thread first moves its centre to the mean of the old and new values, so that the squares do not cancel.
        # With no mask and whole vectors, the new values at depth 0 suffice: that loses a factor of the depth at most.
        polled = kept & (along(TILE.depth, DEPTH) == 0) if first_only else kept
        plain = thread_sum(tl.where(polled, values, 0.0), TILE)
        count = _count(counted, plain, TILE)
        votes = _count(polled, plain, TILE) if first_only else count
        m = recentred(m, mean_with(m, votes, plain - votes * m.centre))
        deviations = tl.where(kept, values - m.centre, 0.0)
        first, second = thread_sum(deviations, TILE), thread_sum(deviations * deviations, TILE)
        m = Moments(m.count + count, m.centre, m.first + first, m.second + second)
        step += 1

    write_partials(partials, [lanes_of(sums, TILE) for sums in joined_along(m, ROWS)], sizes, place, TILE)
    if batches is not None:  # noqa: SIM102 (decided at compile time)
        if tl.program_id(0) == 0:
            tl.atomic_add(batches, 1, sem="relaxed")


@device_function
def _track(running: tl.tensor, value: tl.tensor, momentum: tl.tensor, mask: tl.tensor) -> None:
    tl.store(running, (1 - momentum) * widened(tl.load(running, mask)) + momentum * value, mask)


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
    mask: tl.tensor,
    seed: tl.tensor,
    y: tl.tensor,
    stats: tl.tensor,
    winners: tl.tensor,
    partials: tl.tensor,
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
    momentum: tl.float64,
    cumulative: tl.int32,
    STEPS: tl.constexpr,
    TILE: tl.constexpr,
    EXCHANGED: tl.constexpr,
) -> None:
    """Runs every step of the chain. `fastreg_moments` has already counted this batch in `batches`."""
    sizes = indexed(
        (total, channels, inner, span, rows, blocks, across, down, height, width, pooled_height, pooled_width), TILE
    )
    place = find_place(sizes, TILE, STEPS.window > 0, STEPS.measures)
    affine = 0
    if STEPS.norm != "":
        epsilon, saved = scalar(eps, x), stats_of(stats, place)
        if STEPS.measures:
            table, unit = Table(start, field, pitch, run, terms), unit_of(place, group_width, TILE)
            m = total_moments(partials, table, unit, TILE.terms, epsilon.dtype, EXCHANGED)
            centre, rest, variance = mean_and_variance(m)
            mean = centre.to(tl.float64) + rest
            if mask is not None:
                tl.store(saved + 2 * sizes.channels, m.count, leads(place))
            if running_mean is not None:  # noqa: SIM102 (decided at compile time)
                if place.split == 0:
                    rate, tracked = scalar(momentum, x), leads(place) & (m.count > 1)
                    if batches is not None:
                        rate = tl.where(cumulative != 0, 1 / tl.load(batches).to(rate.dtype), rate)
                    _track(running_mean + place.channel, centre, rate, tracked)
                    _track(running_var + place.channel, variance * (m.count / (m.count - 1)), rate, tracked)
        else:
            mean = widened(tl.load(running_mean + place.channel)).to(tl.float64)
            variance = widened(tl.load(running_var + place.channel))
        tl.store(saved, mean, leads(place))
        tl.store(saved + sizes.channels, variance, leads(place))
        affine = affine_map(statistics(mean, variance, epsilon), weight, bias, place, TILE)
    noise = load_noise(seed, x, scale, threshold, kept_shift, dropped_shift)
    path = 0 if factors is None else (factors, sample_size)
    numbers = Numbers(scalar(pre_slope, x), affine, path, scalar(post_slope, x), noise)

    step = place.steps * 0
    while step < place.steps:
        tile = tile_at(place, step, STEPS.measures)
        if STEPS.window:
            cells = find_cells(sizes, tile, TILE)
            values, winner = pool(x, residual, mask, sizes, place, cells, numbers, STEPS, TILE)
            site = pooled_site(sizes, place, cells, 0, 0, TILE)
            if winners is not None:
                write(winners, site, winner, TILE)
        else:
            site = locate(sizes, place, tile, TILE)
            summed = recompute(x, residual, mask, site, sizes, numbers, STEPS, TILE)[3]
            values = perturbed(STEPS.post.apply(summed, numbers.post_slope), site.offsets, noise, STEPS.noise)
        write(y, site, values, TILE)
        step += 1
