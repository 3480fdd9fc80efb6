"""The sweep's timings as files and tables."""

import json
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


def label(conditions):
    return f"{conditions['cpu_capability']}, {conditions['threads']} thread{'s' * (conditions['threads'] > 1)}"


def _read(path):
    run = json.loads(path.read_text(encoding="utf-8"))
    return run["conditions"], [Timing(*row) for row in run["timings"]]


def save(folder, conditions, timings):
    """One line for each case: its name, its input's bytes, and fastreg's and stock's seconds. The file's other cases
    stay, if they were timed under the same conditions."""
    path = folder / f"{conditions['cpu_capability'].lower()}-{conditions['threads']}.json"
    if path.exists() and (before := _read(path))[0] == conditions:
        timings = {timing.case: timing for timing in (*before[1], *timings)}.values()
    rows = ",\n".join(json.dumps([*t[:2], *(float(f"{seconds:.3g}") for seconds in t[2:])]) for t in timings)
    head = json.dumps({"conditions": conditions})
    folder.mkdir(parents=True, exist_ok=True)
    path.write_text(f'{head[:-1]}, "timings": [\n{rows}\n]}}\n', encoding="utf-8")


def load(folder):
    """Each run's timings by its label, the longest run first."""
    runs = sorted(map(_read, sorted(folder.glob("*.json"))), key=lambda run: -len(run[1]))
    return {label(conditions): timings for conditions, timings in runs}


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
