"""A norm's arithmetic for each lane: its statistics, its coefficients and its partial sums."""

from typing import NamedTuple

import triton.language as tl

from fastreg_kernels.gpu.chain.plan import Sizes
from fastreg_kernels.gpu.chain.tiles import Place, blocks_per_sample, spread
from fastreg_kernels.gpu.launch import device_function, quotient, widened
from fastreg_kernels.gpu.reductions import inverse_deviation, narrowed, store_fields


class Affine(NamedTuple):
    """y = (x - centre) * scale + shift. The centre is the mean, rounded; the shift makes up for that rounding."""

    centre: tl.tensor
    scale: tl.tensor
    shift: tl.tensor


class Statistics(NamedTuple):
    centre: tl.tensor
    rest: tl.tensor  # the mean, less the centre
    inverse: tl.tensor  # 1 / sqrt(variance + eps)


@device_function
def stats_of(stats: tl.tensor, place: Place) -> tl.tensor:
    """Where each lane's mean is saved. A group norm saves a row of means and a row of variances for each sample."""
    return stats + (2 * place.slot - place.channel)


@device_function
def statistics(mean: tl.tensor, variance: tl.tensor, eps: tl.tensor) -> Statistics:
    """Backward repeats this on the same numbers, so that a ReLU opens for exactly the elements that it did forward."""
    centre, rest = narrowed(mean, eps.dtype)
    return Statistics(centre, rest, inverse_deviation(variance, eps))


@device_function
def saved_statistics(stats: tl.tensor, sizes: Sizes, place: Place, eps: tl.tensor) -> Statistics:
    saved = stats_of(stats, place)
    return statistics(tl.load(saved), tl.load(saved + sizes.channels), eps)


@device_function
def weighted(values: tl.tensor, weight: tl.tensor, place: Place) -> tl.tensor:
    if weight is not None:
        values *= widened(tl.load(weight + place.channel))
    return values


@device_function
def affine_map(found: Statistics, weight: tl.tensor, bias: tl.tensor, place: Place, TILE: tl.constexpr) -> Affine:
    scale, shift = weighted(found.inverse, weight, place), tl.full(place.channel.shape, 0, found.inverse.dtype)
    if bias is not None:
        shift = widened(tl.load(bias + place.channel))
    return Affine(spread(found.centre, TILE), spread(scale, TILE), spread(tl.fma(-found.rest, scale, shift), TILE))


@device_function
def unit_of(place: Place, group_width: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """The number of the channel, or of the sample's group, whose totals each lane needs."""
    return quotient(place.slot, group_width) if TILE.apart else place.slot


@device_function
def write_partials(partials: tl.tensor, sums: tl.tuple, sizes: Sizes, place: Place, TILE: tl.constexpr) -> None:
    """Store a program's sums for each lane, in a table [sums, splits, entries]."""
    line = tl.cast(sizes.span, tl.int64)
    if TILE.apart and not TILE.planes:
        line = line * quotient(sizes.blocks, blocks_per_sample(sizes, TILE))
    store_fields(partials + line * place.split + place.entry, line * place.splits, sums, place.live)
