"""The forward pass: one launch or, for chunked rows, one before it for the statistics.

Deviations are summed about a centre near the mean, so a large mean does not cost the variance its digits.
"""

import triton.language as tl

from fastreg_kernels.gpu.dropout import Noise, load_noise
from fastreg_kernels.gpu.formulas import normalised
from fastreg_kernels.gpu.launch import Kernel, device_function, scalar, widened
from fastreg_kernels.gpu.reductions import Moments, inverse_deviation, joined, mean_and_variance
from fastreg_kernels.gpu.rows.tiles import (
    Site,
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
def _combined(
    x: tl.tensor, residual: tl.tensor, y: tl.tensor, site: Site, noise: Noise, sample: tl.tensor, STEPS: tl.constexpr
) -> tl.tensor:
    """The norm's input."""
    values = dropped(read(x, site), site, noise, sample, STEPS)
    if residual is not None:
        values += read(residual, site)
    if residual is not None or STEPS.noise.masked:
        values = widened(values.to(y.dtype.element_ty))
    return values


@device_function
def _moments(values: tl.tensor, site: Site, count: tl.tensor, STEPS: tl.constexpr) -> Moments:
    """Each row's moments: about its mean for LayerNorm, and about zero for RMSNorm."""
    centre = tl.full(site.row.shape, 0, values.dtype)
    first, counts = centre, centre + count.to(values.dtype)
    if STEPS.centres:
        centre = row_sum(values) / counts
        values = tl.where(site.inside, values - centre, 0.0)
        first = row_sum(values)
    return Moments(counts, centre, first, row_sum(values * values))


@device_function
def _coefficients(m: Moments, eps: tl.tensor, STEPS: tl.constexpr) -> tuple:
    """Each row's scale, centre and shift."""
    centre, rest, variance = m.centre, m.first, m.second / m.count
    if STEPS.centres:
        centre, rest, variance = mean_and_variance(m)
    scale = inverse_deviation(variance, eps)
    return scale, centre, -rest * scale


@device_function
def _write_stats(
    stats: tl.tensor, site: Site, scale: tl.tensor, centre: tl.tensor, shift: tl.tensor, STEPS: tl.constexpr
) -> None:
    entry = stats + site.row.to(tl.int64) * (3 if STEPS.centres else 1)
    tl.store(entry, scale, site.live)
    if STEPS.centres:
        tl.store(entry + 1, centre, site.live)
        tl.store(entry + 2, shift, site.live)


@Kernel
def fastreg_row_moments(
    x: tl.tensor,
    residual: tl.tensor,
    seed: tl.tensor,
    y: tl.tensor,
    stats: tl.tensor,
    rows: tl.int64,
    width: tl.int64,
    sample: tl.int64,
    factor: tl.float64,
    threshold: tl.int64,
    eps: tl.float64,
    STEPS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Writes only the statistics."""
    height, length, tile = indexed(rows, TILE), indexed(width, TILE), indexed(tl.program_id(0), TILE)
    noise = load_noise(seed, x, factor, threshold, 0.0, 0.0)
    chunk = length * 0
    zeros = tl.full((TILE.rows, 1), 0, noise.scale.dtype)
    m = Moments(zeros, zeros, zeros, zeros)
    while chunk * TILE.columns < length:
        site = locate(tile, chunk, height, length, TILE)
        count = tl.minimum(length - chunk * TILE.columns, TILE.columns)
        more = _moments(_combined(x, residual, y, site, noise, indexed(sample, TILE), STEPS), site, count, STEPS)
        m = joined(m, more) if STEPS.centres else Moments(m.count + more.count, zeros, zeros, m.second + more.second)
        chunk += 1
    scale, centre, shift = _coefficients(m, scalar(eps, x), STEPS)
    _write_stats(stats, locate(tile, chunk, height, length, TILE), scale, centre, shift, STEPS)


@Kernel
def fastreg_row_forward(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    seed: tl.tensor,
    y: tl.tensor,
    summed: tl.tensor,
    stats: tl.tensor,
    rows: tl.int64,
    width: tl.int64,
    sample: tl.int64,
    factor: tl.float64,
    threshold: tl.int64,
    eps: tl.float64,
    STEPS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    length = indexed(width, TILE)
    tile, _, chunk = divide(length, TILE)
    site = locate(tile, chunk, indexed(rows, TILE), length, TILE)
    noise = load_noise(seed, x, factor, threshold, 0.0, 0.0)
    values = _combined(x, residual, y, site, noise, indexed(sample, TILE), STEPS)
    if summed is not None:
        tl.store(summed + site.offsets, values, site.inside)
    if TILE.chunked:
        scale, centre, shift = read_stats(stats, site, STEPS)
    else:
        scale, centre, shift = _coefficients(_moments(values, site, length, STEPS), scalar(eps, x), STEPS)
        if stats is not None:
            _write_stats(stats, site, scale, centre, shift, STEPS)
    values = normalised(values - centre, scale, shift) if STEPS.centres else values * scale
    if weight is not None:
        values *= read_vector(weight, chunk, length, TILE)
    if bias is not None:
        values += read_vector(bias, chunk, length, TILE)
    tl.store(y + site.offsets, values, site.inside)
