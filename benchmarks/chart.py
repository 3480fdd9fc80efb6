"""Draws the README's chart from benchmarks/results: python -m benchmarks.chart"""

import statistics
from typing import NamedTuple

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator

from benchmarks.models import DEFAULT_HEAP, HEAP_KEPT
from benchmarks.native import ROOT
from benchmarks.tables import RESULTS, is_untuned, load, load_models
from fastreg.bench.case import Target
from fastreg.bench.measure import variant
from fastreg.bench.report import ratios

CHART = ROOT / "docs" / "speedups.svg"
TIE = 1.05  # means move by more than this between runs

# The background is transparent, so each colour is a mid-tone that shows on both white and near-black.
_TEXT, _FASTER, _NO_FASTER = "#737d88", "#2f81f7", "#c9691c"
_STYLE = {
    "svg.fonttype": "none",  # text stays text
    "svg.hashsalt": "fastreg",  # ids are otherwise random
    "font.family": "sans-serif",
    "font.sans-serif": ["Helvetica", "Arial", "DejaVu Sans"],
    "font.size": 10,
    **dict.fromkeys(("text.color", "xtick.color", "grid.color"), _TEXT),
}
_WIDTH, _ROW, _ABOVE, _BELOW = 8.4, 0.19, 0.5, 0.3  # inches
_LAYERS = (
    *("dropout", "attention", "dropout_add_layer_norm", "batchnorm", "bn_relu", "depthwise3"),
    *("gn_silu", "in_leaky", "layer_norm", "drop_path"),
)
_DATA = ("augment_recipe", "augment_crop", "augment_targets", "volume_recipe")


class Row(NamedTuple):
    label: str
    speedups: list[float]  # one for each case
    heap_kept: list[float] | None = None  # of whole steps

    @property
    def mean(self):
        return statistics.geometric_mean(self.speedups)

    def cells(self):
        kept = f"{_figure(statistics.geometric_mean(self.heap_kept))}×" if self.heap_kept else ""
        return [self.label, f"{_figure(self.mean)}×", kept]


def _figure(ratio):
    return f"{ratio:.{(ratio < 3) + (ratio < 30)}f}"


def row_of(label, results, whole=False):
    def speedups(cases):
        return [ratio for result in results for ratio in ratios(result, Target(cases=cases))]

    return Row(label, speedups(DEFAULT_HEAP), speedups(HEAP_KEPT)) if whole else Row(label, speedups(""))


def _model_rows(results):
    """A row for each model, with its layouts as cases. The untuned CNNs share one."""
    groups = {}
    for result in results:
        groups.setdefault("20 other CNNs" if is_untuned(result) else result["title"].split(",")[0], []).append(result)
    return [row_of(label, group, whole=True) for label, group in groups.items()]


def sections(models, groups):
    """The rows under each heading, fastest first."""
    headed = {
        f"Whole training steps, {dtype}": _model_rows(each for each in models if each["conditions"]["dtype"] == dtype)
        for dtype in ("float32", "bfloat16")
    }
    for heading, names in (("Layers, forward and backward", _LAYERS), ("Augmentation", _DATA)):
        charted = [each for each in groups if each["group"] in names and not variant(each["conditions"])]
        headed[heading] = [row_of(each["title"], [each]) for each in charted]
    return {heading: sorted(rows, key=lambda row: -row.mean) for heading, rows in headed.items() if rows}


def hardware(results):
    form = "{cpu} ({cpu_capability}), {threads} threads, torch {versions[torch]}"
    return "; ".join(sorted({form.format(**result["conditions"]) for result in results}))


def _draw_row(axes, line, row):
    colour = _FASTER if row.mean > TIE else _NO_FASTER
    axes.plot(
        [min(row.speedups), max(row.speedups)],
        [line, line],
        color=colour,
        alpha=0.45,
        linewidth=4,
        solid_capstyle="butt",
    )
    axes.plot(row.mean, line, "o", color=colour, markersize=6)
    for text, x, side in zip(row.cells(), (-0.015, 1.12, 1.16), ("right", "right", "left"), strict=True):
        axes.text(x, line, text, transform=axes.get_yaxis_transform(), ha=side, va="center")


def draw(models, groups):
    parts = sections(models, groups)
    lines = [line for heading, rows in parts.items() for line in (heading, *rows)]
    speedups = [speedup for rows in parts.values() for row in rows for speedup in row.speedups]
    height = _ABOVE + _ROW * len(lines) + _BELOW
    title = "Speed-up over the fastest alternative in each case"
    if any(row.mean <= TIE for rows in parts.values() for row in rows):
        title += f"; orange is a tie or a loss, up to {TIE}×"
    figure = Figure((_WIDTH, height))
    figure.text(0.5, 1 - 0.17 / height, title, ha="center", weight="bold")
    figure.text(0.5, 1 - 0.37 / height, hardware(models + groups), ha="center")

    axes = figure.add_axes((0.36, _BELOW / height, 0.48, _ROW * len(lines) / height), frameon=False, yticks=[])
    axes.set(xscale="log", xlim=(min(1, *speedups) / 1.25, max(speedups) * 1.15), ylim=(len(lines) - 0.3, -0.5))
    axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), minor_locator=NullLocator(), major_formatter="{x:g}×")
    axes.tick_params(length=0)
    axes.grid(alpha=0.2)
    axes.axvline(1, color=_TEXT, linewidth=1.2)
    for position, line in enumerate(lines):
        if isinstance(line, Row):
            _draw_row(axes, position, line)
        else:
            axes.text(
                -0.015, position, line, transform=axes.get_yaxis_transform(), ha="right", va="center", weight="bold"
            )
    for text, x, side in (("mean", 1.12, "right"), ("heap kept", 1.16, "left")):
        axes.text(x, 0, text, transform=axes.get_yaxis_transform(), ha=side, va="center", weight="bold")
    return figure


def save(path):
    with matplotlib.rc_context(_STYLE):
        figure = draw(load_models(), load(RESULTS))
        figure.savefig(path, transparent=True, bbox_inches="tight", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    save(CHART)
