"""BatchNorm's per-channel arithmetic, and the table through which a reduction reaches the next launch.

The table is float64 [terms, 2, channels]. Each program of the first launch writes its own entries, and each program of
the second adds up, in a fixed order, those of its channels. So programs never communicate within a launch, nothing
needs zeroing, and results are deterministic.
"""

from typing import NamedTuple

import triton.language as tl

from fastreg_kernels.gpu.chain.plan import Sizes
from fastreg_kernels.gpu.chain.tiles import DEPTH, Place, spread
from fastreg_kernels.gpu.launch import device_function, widened


class Affine(NamedTuple):
    """y = (x - centre) * scale + shift. The centre is the mean, rounded; the shift makes up for that rounding."""

    centre: tl.tensor
    scale: tl.tensor
    shift: tl.tensor


@device_function
def write_partials(
    table: tl.tensor, first: tl.tensor, second: tl.tensor, sizes: Sizes, place: Place, TILE: tl.constexpr
) -> None:
    """Store a program's two sums per lane."""
    if TILE.folded:
        same = (place.channel[:, None] == place.channel[None, :]) & place.live[:, None]
        first = tl.sum(tl.where(same, first[:, None], 0.0), 0)
        second = tl.sum(tl.where(same, second[:, None], 0.0), 0)
        term, live = place.split, place.live & (place.repeat == 0)
    else:
        term, live = place.split * (sizes.span // sizes.channels) + place.repeat, place.live
    entry = table + term.to(tl.int64) * 2 * sizes.channels + place.channel
    tl.store(entry, first, live)
    tl.store(entry + sizes.channels, second, live)


@device_function
def merge_partials(
    table: tl.tensor, terms: tl.tensor, channel: tl.tensor, channels: tl.tensor, AT_ONCE: tl.constexpr
) -> tuple:
    """The two totals of each channel."""
    AXIS: tl.constexpr = DEPTH - 1  # the one that gets threads last, so that a warp reads neighbouring channels
    term = tl.expand_dims(tl.arange(0, AT_ONCE), 1 - AXIS)
    entry = table + term * 2 * channels.to(tl.int64) + tl.expand_dims(channel, AXIS)
    first = tl.full(entry.shape, 0, tl.float64)
    second = first
    start = terms * 0
    while start < terms:
        row, live = entry + start * 2 * channels.to(tl.int64), start + term < terms
        first += tl.load(row, live, 0.0)
        second += tl.load(row + channels, live, 0.0)
        start += AT_ONCE
    return tl.sum(first, AXIS), tl.sum(second, AXIS)


@device_function
def load_vector(pointer: tl.tensor, channel: tl.tensor) -> tl.tensor:
    return widened(tl.load(pointer + channel)).to(tl.float64)


@device_function
def store_vector(pointer: tl.tensor, channel: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    if pointer is not None:
        tl.store(pointer + channel, values if pointer.dtype.element_ty == tl.float64 else values.to(tl.float32), mask)


@device_function
def inverse_deviation(variance: tl.tensor, eps: tl.tensor) -> tl.tensor:
    """In the dtype of eps."""
    variance = variance.to(eps.dtype) + eps
    return 1 / tl.sqrt(variance) if eps.dtype == tl.float64 else tl.rsqrt(variance)


@device_function
def affine_map(
    mean: tl.tensor, inverse: tl.tensor, weight: tl.tensor, bias: tl.tensor, channel: tl.tensor, TILE: tl.constexpr
) -> Affine:
    """Backward repeats this on the same numbers, so it finds each kink where forward did."""
    centre, scale, shift = mean.to(inverse.dtype), inverse, tl.full(channel.shape, 0, inverse.dtype)
    if weight is not None:
        scale = scale * widened(tl.load(weight + channel))
    if bias is not None:
        shift = widened(tl.load(bias + channel))
    shift = tl.fma((centre.to(tl.float64) - mean).to(inverse.dtype), scale, shift)
    return Affine(spread(centre, TILE), spread(scale, TILE), spread(shift, TILE))
