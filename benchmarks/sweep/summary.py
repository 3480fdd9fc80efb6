"""The sweep's timings as tables."""

import statistics
from typing import NamedTuple

from fastreg.bench.report import markdown, times

MEGABYTE = 10**6
_TIE = 0.95  # ratios move by about this much between runs


class Timing(NamedTuple):
    case: str
    nbytes: int
    ours: float
    stock: float

    @property
    def ratio(self):
        return self.stock / self.ours

    @property
    def loses(self):
        return self.ratio < _TIE


def table(parts):
    """A row for each named list of timings."""
    rows = []
    for name, timings in parts.items():
        row = {"Cases": name, "Count": str(len(timings))}
        for size, small in (("under 1 MB", True), ("from 1 MB", False)):
            if ratios := [t.ratio for t in timings if (t.nbytes < MEGABYTE) == small]:
                row[f"Mean / worst, {size}"] = f"{times(statistics.geometric_mean(ratios))} / {times(min(ratios))}"
        rows.append(row | {f"Under {_TIE}×, from 1 MB": str(sum(t.loses and t.nbytes >= MEGABYTE for t in timings))})
    return markdown(rows)


def worst_table(timings, count):
    return markdown(
        [
            {"Case": t.case, "MB": f"{t.nbytes / MEGABYTE:.3f}", "fastreg, µs": f"{t.ours * 1e6:,.1f}"}
            | {"Against stock": times(t.ratio)}
            for t in sorted(timings, key=lambda t: t.ratio)[:count]
        ]
    )
