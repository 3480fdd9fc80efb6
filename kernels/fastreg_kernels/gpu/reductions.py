"""Sums and moments across threads, and the table through which they reach the next launch.

Each program of one launch writes its own entries of the table, and a later launch adds them up in a fixed order. So
programs never communicate within a launch, nothing needs zeroing, and results are deterministic.

All arithmetic is in the working dtype, as most GPUs are 64 times slower in float64. Moments are taken about a centre
that follows their mean, so neither a large mean nor an outlier costs the variance its digits.
"""

from typing import NamedTuple

import triton.language as tl

from fastreg_kernels.gpu.launch import INTERPRETED, LAST_FIRST, Kernel, device_function, quotient, scalar

# The terms lie along the axis that gets threads last, so that a warp reads neighbouring units.
_TERMS = tl.constexpr(0 if LAST_FIRST else 1)
_INTERPRETED, _BRANCHES = tl.constexpr(INTERPRETED), tl.constexpr(32)
_EXTRA_BITS = tl.constexpr(29)  # of float64's fraction, beyond float32's


class Moments(NamedTuple):
    count: tl.tensor
    centre: tl.tensor
    first: tl.tensor  # the sum of the deviations from the centre
    second: tl.tensor  # and of their squares


class Table(NamedTuple):
    """Where the partial sums lie in their buffer. A unit is a channel or a group, and has `run` sums in each line."""

    start: int
    field: int  # from one kind of sum to the next
    pitch: int  # from one line to the next
    run: int
    terms: int  # partial sums of one unit, over all lines


@device_function
def tree_sum(values: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """A sum across threads, which keeps the axis. A GPU adds in a tree; for the interpreter the tree is explicit."""
    if _INTERPRETED:
        while values.shape[AXIS] > _BRANCHES:
            before, length, after = values.shape[:AXIS], values.shape[AXIS], values.shape[AXIS + 1 :]
            values = tl.sum(tl.reshape(values, (*before, _BRANCHES, length // _BRANCHES, *after)), AXIS)
    return tl.sum(values, AXIS, keep_dims=True)


@device_function
def sum_both(a: tl.tensor, b: tl.tensor, AXIS: tl.constexpr) -> tuple:
    """Two sums across threads for the synchronisation cost of one. They keep the axis."""
    if a.shape[AXIS] > 1:
        a, b = tl.split(tree_sum(tl.join(a, b), AXIS))
    return a, b


@device_function
def recentred(m: Moments, centre: tl.tensor) -> Moments:
    shift = centre - m.centre
    first = m.first - m.count * shift
    return Moments(m.count, centre, first, m.second - shift * (m.first + first))


@device_function
def mean_with(m: Moments, count: tl.tensor, deviations: tl.tensor) -> tl.tensor:
    """The rounded mean once `count` more values have joined, whose deviations from the centre have this sum."""
    return m.centre + (m.first + deviations) * (1 / tl.maximum(m.count + count, 1.0))


@device_function
def joined(a: Moments, b: Moments) -> Moments:
    centre = mean_with(a, b.count, b.first + b.count * (b.centre - a.centre))
    a, b = recentred(a, centre), recentred(b, centre)
    return Moments(a.count + b.count, centre, a.first + b.first, a.second + b.second)


@device_function
def joined_along(m: Moments, AXIS: tl.constexpr) -> Moments:
    count, total = sum_both(m.count, m.count * m.centre, AXIS)
    centre = total * (1 / tl.maximum(count, 1.0))
    m = recentred(m, centre)
    first, second = sum_both(m.first, m.second, AXIS)
    return Moments(count, centre, first, second)


@device_function
def mean_and_variance(m: Moments) -> tuple:
    """The rounded mean, its rounding error, and the biased variance. All are zero if the count is."""
    m = recentred(m, mean_with(m, 0.0, 0.0))  # so that equal values have a variance of exactly zero
    share = 1 / tl.maximum(m.count, 1.0)
    rest = m.first * share
    variance = m.second * share - rest * rest
    return m.centre, rest, tl.where(variance < 0, 0.0, variance)


@device_function
def narrowed(mean: tl.tensor, DTYPE: tl.constexpr) -> tuple:
    """A float64 as the sum of two numbers of the working dtype, with one float64 instruction."""
    if tl.float64 == DTYPE:
        centre, rest = mean, tl.full(mean.shape, 0, DTYPE)
    else:
        bits = mean.to(tl.int64, bitcast=True)
        extra = bits & (2**_EXTRA_BITS - 1)
        centre = (bits - extra).to(tl.float64, bitcast=True).to(DTYPE)
        power = (centre.to(tl.int32, bitcast=True) & -(2**23)).to(DTYPE, bitcast=True)  # its sign and exponent
        rest = extra.to(tl.int32).to(DTYPE) * 2.0**-52 * power
    return centre, rest


@device_function
def inverse_deviation(variance: tl.tensor, eps: tl.tensor) -> tl.tensor:
    """1 / sqrt(variance + eps), in the dtype of eps."""
    variance = variance.to(eps.dtype) + eps
    return 1 / tl.sqrt(variance) if eps.dtype == tl.float64 else tl.rsqrt(variance)


@device_function
def store_vector(pointer: tl.tensor, index: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    if pointer is not None:
        tl.store(pointer + index, values, mask)


@device_function
def store_fields(entries: tl.tensor, field: tl.tensor, values: tl.tuple, mask: tl.tensor) -> None:
    for i in tl.static_range(len(values)):
        tl.store(entries + i * field, values[i], mask)


@device_function
def _entries(buffer: tl.tensor, table: Table, unit: tl.tensor, done: tl.tensor, AT_ONCE: tl.constexpr) -> tuple:
    """Pointers to the next AT_ONCE partial sums of each unit, and which of them exist."""
    term = done + tl.expand_dims(tl.arange(0, AT_ONCE), 1 - _TERMS)
    line = quotient(term, table.run)
    offsets = (
        line * table.pitch + (term - line * table.run) + tl.expand_dims(unit, _TERMS) * tl.cast(table.run, tl.int64)
    )
    return buffer + table.start + offsets, term < table.terms


@device_function
def _zeros(unit: tl.tensor, AT_ONCE: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    return tl.full((unit.shape[0], AT_ONCE) if _TERMS else (AT_ONCE, unit.shape[0]), 0, DTYPE)


@device_function
def total_sums(buffer: tl.tensor, table: Table, unit: tl.tensor, AT_ONCE: tl.constexpr, DTYPE: tl.constexpr) -> tuple:
    """The totals of the first two fields."""
    first = _zeros(unit, AT_ONCE, DTYPE)
    second = first
    done = table.terms * 0
    while done < table.terms:
        entries, live = _entries(buffer, table, unit, done, AT_ONCE)
        first += tl.load(entries, live, 0.0).to(DTYPE)
        second += tl.load(entries + table.field, live, 0.0).to(DTYPE)
        done += AT_ONCE
    first, second = sum_both(first, second, _TERMS)
    return tl.reshape(first, unit.shape), tl.reshape(second, unit.shape)


@device_function
def total_moments(
    buffer: tl.tensor,
    table: Table,
    unit: tl.tensor,
    AT_ONCE: tl.constexpr,
    DTYPE: tl.constexpr,
    EXCHANGED: tl.constexpr,
) -> Moments:
    """Merges each unit's partial moments. The table's fields are those of `Moments` or, if EXCHANGED, the count, the
    mean and the sum of squared deviations in float64.
    """
    zeros = _zeros(unit, AT_ONCE, DTYPE)
    m = Moments(zeros, zeros, zeros, zeros)
    done = table.terms * 0
    while done < table.terms:
        entries, live = _entries(buffer, table, unit, done, AT_ONCE)
        count, centre = tl.load(entries, live, 0.0).to(DTYPE), tl.load(entries + table.field, live, 0.0)
        first = tl.load(entries + 2 * table.field, live, 0.0).to(DTYPE)
        if EXCHANGED:
            centre, rest = narrowed(centre, DTYPE)
            first, second = count * rest, first + count * rest * rest
        else:
            second = tl.load(entries + 3 * table.field, live, 0.0)
        m = joined(m, Moments(count, centre, first, second))
        done += AT_ONCE
    m = joined_along(m, _TERMS)
    return Moments(*[tl.reshape(values, unit.shape) for values in m])


@device_function
def _units(units: tl.tensor, UNITS: tl.constexpr) -> tuple:
    lane = tl.program_id(0).to(tl.int64) * UNITS + tl.arange(0, UNITS)
    return tl.minimum(lane, units - 1), lane < units


@Kernel
def fastreg_merge_moments(
    partials: tl.tensor,
    totals: tl.tensor,
    start: tl.int64,
    field: tl.int64,
    pitch: tl.int64,
    run: tl.int32,
    terms: tl.int32,
    units: tl.int64,
    totals_start: tl.int64,
    UNITS: tl.constexpr,
    TERMS: tl.constexpr,
    EXCHANGED: tl.constexpr,
) -> None:
    """Merges the partial moments into a table of one line, with the fields that `total_moments` reads."""
    unit, live = _units(units, UNITS)
    m = total_moments(partials, Table(start, field, pitch, run, terms), unit, TERMS, partials.dtype.element_ty, False)
    if EXCHANGED:
        centre, rest, variance = mean_and_variance(m)
        store_fields(totals + unit, units, (m.count, centre.to(tl.float64) + rest, variance * m.count), live)
    else:
        store_fields(totals + totals_start + unit, units, m, live)


@Kernel
def fastreg_merge_sums(
    partials: tl.tensor,
    totals: tl.tensor,
    stats: tl.tensor,
    grad_weight: tl.tensor,
    grad_bias: tl.tensor,
    start: tl.int64,
    field: tl.int64,
    pitch: tl.int64,
    run: tl.int32,
    terms: tl.int32,
    units: tl.int64,
    totals_start: tl.int64,
    count: tl.float64,
    eps: tl.float64,
    UNITS: tl.constexpr,
    TERMS: tl.constexpr,
) -> None:
    """Adds up the partial sums of g and of g * (x - mean), and writes whichever outputs are given. `totals` is a table
    of one line, with `count` as its third field. Without `stats`, the second sums are already divided by the standard
    deviation.
    """
    unit, live = _units(units, UNITS)
    plain, along = total_sums(partials, Table(start, field, pitch, run, terms), unit, TERMS, partials.dtype.element_ty)
    if totals is not None:
        counts = tl.full((UNITS,), count, totals.dtype.element_ty)
        store_fields(totals + totals_start + unit, units, (plain, along, counts), live)
    if stats is not None:
        along *= inverse_deviation(tl.load(stats + units + unit), scalar(eps, partials))
    store_vector(grad_weight, unit, along, live)
    store_vector(grad_bias, unit, plain, live)
