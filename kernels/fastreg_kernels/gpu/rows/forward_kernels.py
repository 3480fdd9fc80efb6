"""The forward pass: one launch or, for chunked rows, one before it for the statistics.

Deviations are summed about a centre near the mean, so they cancel at no mean.
"""

import triton.language as tl

from fastreg_kernels.gpu.dropout import Noise, load_noise
from fastreg_kernels.gpu.formulas import normalised
from fastreg_kernels.gpu.launch import Kernel, device_function, scalar, widened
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
def _moments(values: tl.tensor, site: Site, count: tl.tensor, STEPS: tl.constexpr) -> tuple:
    """Each row's centre, and the sums of the deviations from it and of their squares."""
    centre = tl.full(site.row.shape, 0, values.dtype)
    first = centre
    if STEPS.centres:
        centre = row_sum(values) / count.to(values.dtype)
        values = tl.where(site.inside, values - centre, 0.0)
        first = row_sum(values)
    return centre, first, row_sum(values * values)


@device_function
def _scale(rest: tl.tensor, square: tl.tensor, eps: tl.tensor) -> tl.tensor:
    """From the means of the deviations and of their squares."""
    variance = square - rest * rest
    variance = tl.where(variance < 0, 0.0, variance).to(eps.dtype) + eps
    return 1 / tl.sqrt(variance) if eps.dtype == tl.float64 else tl.rsqrt(variance)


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
    """Writes only the statistics. Each chunk's sums are moved, in float64, to the first chunk's centre."""
    height, length, tile = indexed(rows, TILE), indexed(width, TILE), indexed(tl.program_id(0), TILE)
    noise = load_noise(seed, x, factor, threshold, 0.0, 0.0)
    chunk = length * 0
    origin = tl.full((TILE.rows, 1), 0, tl.float64)
    first, second = origin, origin
    while chunk * TILE.columns < length:
        site = locate(tile, chunk, height, length, TILE)
        count = tl.minimum(length - chunk * TILE.columns, TILE.columns)
        values = _combined(x, residual, y, site, noise, indexed(sample, TILE), STEPS)
        near, plain, squares = _moments(values, site, count, STEPS)
        origin = tl.where(chunk == 0, near.to(tl.float64), origin)
        distance = near.to(tl.float64) - origin
        moved = plain.to(tl.float64) + count.to(tl.float64) * distance
        first += moved
        second += squares.to(tl.float64) + distance * (plain.to(tl.float64) + moved)
        chunk += 1
    rest = first / width.to(tl.float64)
    scale = _scale(rest, second / width.to(tl.float64), scalar(eps, x))
    centre = (origin + rest).to(scale.dtype)
    shift = (centre.to(tl.float64) - origin - rest).to(scale.dtype) * scale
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
        centre, first, second = _moments(values, site, length, STEPS)
        rest = first / length.to(first.dtype)
        scale = _scale(rest, second / length.to(first.dtype), scalar(eps, x))
        shift = -rest * scale
        if stats is not None:
            _write_stats(stats, site, scale, centre, shift, STEPS)
    values = normalised(values - centre, scale, shift) if STEPS.centres else values * scale
    if weight is not None:
        values *= read_vector(weight, chunk, length, TILE)
    if bias is not None:
        values += read_vector(bias, chunk, length, TILE)
    tl.store(y + site.offsets, values, site.inside)
