"""Tables of results. Each is a list of rows, and a row maps headings to cells."""

import statistics
from collections.abc import Sequence

from fastreg.bench.case import OURS, Target
from fastreg.bench.measure import Record

Row = dict[str, str]


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def times(ratio: float) -> str:
    return f"{_figure(ratio)}×"


def ratios(result: Record, target: Target) -> list[float]:
    """For each case that the target covers, the best peer's figure over fastreg's."""
    found = []
    for case in result["cases"]:
        figures = case[target.quantity]
        peers = [figures[name] for name in target.peers or figures if name != OURS and name in figures]
        if peers and target.cases in case["name"]:
            found.append(min(peers) / figures[OURS])
    return found


def summary_rows(result: Record) -> list[Row]:
    """The geometric mean and the worst case beside each of a group's targets."""
    rows = []
    peers = dict.fromkeys(name for case in result["cases"] for name in case["seconds"] if name != OURS)
    for target in (Target(**fields) for fields in result["targets"]):
        found = ratios(result, target)
        if not found:
            continue
        mean, worst = statistics.geometric_mean(found), min(found)
        goals = [f"{label}{goal:g}×" for label, goal in (("", target.mean), ("worst ", target.worst)) if goal]
        met = mean >= (target.mean or 0) and worst >= (target.worst or 0)
        scope = [result["title"], target.cases, "bytes saved for backward" * (target.quantity == "saved_bytes")]
        rows.append(
            {
                "Work": ", ".join(filter(None, scope)),
                "Against the best of": ", ".join(name for name in peers if name in (target.peers or peers)),
                "Mean": times(mean),
                "Worst": times(worst),
                "Target": ", ".join(goals),
                "Met": ("yes" if met else "no") if goals else "",
            }
        )
    return rows


def case_row(case: Record) -> Row:
    ours = case["seconds"][OURS]
    row = {"Case": case["name"], "fastreg, ms": _figure(ours * 1e3)}
    row |= {name: times(seconds / ours) for name, seconds in case["seconds"].items() if name != OURS}
    if case["copy_seconds"]:
        row["copy"] = times(case["copy_seconds"] / ours)
    if case["ceiling_share"]:
        row["Of ceiling"] = f"{case['ceiling_share']:.0%}"
    saved = dict(case["saved_bytes"])
    if any(saved.values()):
        ours_saved = saved.pop(OURS)
        row["Saved, MB"] = f"{ours_saved / 1e6:.2f} / {min(saved.values()) / 1e6:.2f}"
    return row | {name: note if isinstance(note, str) else _figure(note) for name, note in case["notes"].items()}


def markdown(rows: Sequence[Row]) -> str:
    """A table that also lines up as plain text."""
    headings = list(dict.fromkeys(heading for row in rows for heading in row))
    lines = [headings, *([row.get(heading, "") for heading in headings] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def case_table(result: Record) -> str:
    return markdown([case_row(case) for case in result["cases"]])
