"""The pictures. They are drawn without pyplot, so they need no display."""

import io
import math
import os
import statistics
from typing import Any

import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from fastreg.pipeline.ablation import NEAR_ZERO

_COLOURS = {"train": "tab:blue", "validation": "tab:orange", "test": "tab:green"}
_NAME_LENGTH = 24
_MISTAKES_IN_A_ROW = 6


def _png(figure: Figure) -> bytes:
    figure.savefig(buffer := io.BytesIO(), format="png", dpi=100)
    return buffer.getvalue()


def draw_curves(metrics: dict[str, Any]) -> bytes:
    """A run's loss and accuracy by epoch, from the contents of its metrics.json."""
    history = metrics["history"]
    epochs = [record["epoch"] for record in history]
    figure = Figure((10, 3.8), layout="constrained")
    for axes, quantity in zip(figure.subplots(1, 2), ("loss", "accuracy"), strict=True):
        for split, colour in _COLOURS.items():
            for suffix, style, note in (("", ".-", ""), ("_as_trained", ":", ", before recalibration")):
                if (key := f"{split}_{quantity}{suffix}") in history[0]:
                    axes.plot(epochs, [record[key] for record in history], style, color=colour, label=split + note)
        axes.plot(metrics["saved_epoch"], metrics[f"test_{quantity}"], "k*", markersize=10, label="test, saved weights")
        axes.set(xlabel="epoch", title=quantity.capitalize())
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(alpha=0.3)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend()
    return _png(figure)


def _drawable(name: str, fallback: str) -> str:
    """The name as plain text of limited length, or the fallback where the font lacks one of its characters."""
    font = font_manager.get_font(font_manager.findfont(font_manager.FontProperties()))
    if not all(char.isprintable() and font.get_char_index(ord(char)) for char in name):
        return fallback
    return (name if len(name) <= _NAME_LENGTH else f"{name[:11]}…{name[-12:]}").replace("$", r"\$")


def _class_names(report: dict[str, Any]) -> dict[str, str]:
    return {row["name"]: _drawable(row["name"], f"class {label}") for label, row in enumerate(report["classes"])}


def draw_confusion(report: dict[str, Any], shown: list[int]) -> bytes:
    """A row for each of the shown classes. Colours are shares of a row, so that a rare class's errors stand out."""
    rows, drawable = [report["classes"][label] for label in shown], _class_names(report)
    names = [drawable[row["name"]] for row in rows]
    counts = np.array([[row["predicted_as"].get(column["name"], 0) for column in rows] for row in rows])
    totals, columns = np.array([[row["images"]] for row in rows]), names
    if len(rows) < len(report["classes"]):
        counts, columns = np.hstack([counts, totals - counts.sum(1, keepdims=True)]), [*names, "any other"]
    shares, side = counts / totals.clip(1), 3.5 + 0.35 * len(rows)
    figure = Figure((side, side), layout="constrained")
    axes = figure.subplots()
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    for row, column in zip(*counts.nonzero(), strict=True):
        colour = "white" if shares[row, column] > 0.6 else "black"
        axes.text(column, row, str(counts[row, column]), ha="center", va="center", color=colour, fontsize=9)
    axes.set_xticks(range(len(columns)), columns, rotation=45, ha="right", rotation_mode="anchor")
    axes.set_yticks(range(len(names)), names)
    axes.set(xlabel="Predicted", ylabel="Label")
    return _png(figure)


def draw_mistakes(report: dict[str, Any], images: np.ndarray) -> bytes:
    """The report's worst mistakes. `images` is (N, C, H, W), as the network saw them, with white at about 1."""
    names, rows = _class_names(report), math.ceil(len(images) / _MISTAKES_IN_A_ROW)
    columns = max(2, min(len(images), _MISTAKES_IN_A_ROW))
    figure = Figure((2 * columns, 0.5 + 2.5 * rows), layout="constrained")
    wrong = round((1 - report["accuracy"]) * report["images"])
    title = f"The worst {len(images)} of {wrong:,} mistakes" if wrong > len(images) else "Every mistake"
    figure.suptitle(f"{title if wrong else 'No mistakes'} in {report['images']:,} images")
    for place, (mistake, image) in enumerate(zip(report["worst"], images, strict=True), 1):
        axes = figure.add_subplot(rows, columns, place)
        if (dark := image.min()) < -0.25:  # standardised values
            image = (image - dark) / max(image.max() - dark, 1e-6)
        axes.imshow((image.transpose(1, 2, 0) if len(image) == 3 else image[0]).clip(0, 1), cmap="gray", vmin=0, vmax=1)
        guess = f"{names[mistake['predicted']]}, {mistake['probability']:.0%}"
        axes.set_title(f"label: {names[mistake['label']]}\npredicted: {guess}", fontsize=8)
        source = mistake["image"]
        caption = _drawable(os.path.basename(source), "") if isinstance(source, str) else f"image {source}"
        axes.set_xlabel(caption, fontsize=8)
        axes.set(xticks=[], yticks=[])
    return _png(figure)


def _draw_losses(axes: Axes, runs: list[dict[str, Any]]) -> None:
    for index, run in enumerate(runs):
        train, validation = run["curves"]["train_loss"], run["curves"]["validation_loss"]
        epochs, hidden = range(1, len(train) + 1), "_" * bool(index)  # the legend skips labels that start with _
        axes.plot(epochs, train, color=_COLOURS["train"], linewidth=1, label=hidden + "training")
        axes.plot(epochs, validation, color=_COLOURS["validation"], linewidth=1, label=hidden + "validation")
        axes.fill_between(epochs, train, validation, color="grey", alpha=0.3 / len(runs), label=hidden + "gap")
        axes.plot(run["saved_epoch"], run["validation_loss"], "k.", label=hidden + "weights kept")


def _draw_spread(axes: Axes, runs: dict[str, list[dict[str, Any]]], key: str) -> None:
    for row, variant in enumerate(runs.values()):
        values = [100 * run[key] for run in variant]
        axes.plot([min(values), max(values)], [row, row], color="grey", linewidth=1)
        axes.plot(values, [row] * len(values), "|", color="grey")
        axes.plot(statistics.fmean(values), row, "o", color="tab:blue")
    axes.axvline(100 * statistics.fmean(run[key] for run in runs["none"]), color="grey", linestyle=":")
    axes.set_yticks(range(len(runs)), list(runs))
    axes.set_ylim(len(runs) - 0.5, -0.5)
    axes.grid(alpha=0.2)


def draw_ablation(runs: dict[str, list[dict[str, Any]]]) -> bytes:
    """Each variant's loss curves, above its final accuracy, gap and sparsity."""
    figure = Figure((13, 8.6), layout="constrained")
    top, bottom = figure.subfigures(2, squeeze=False)[:, 0]
    top.suptitle("Cross-entropy on clean images, by epoch: one line for each seed")
    grid = top.subplots(2, len(runs) // 2 + 1, sharex=True, sharey=True).ravel()
    for axes, (name, variant) in zip(grid, runs.items(), strict=False):
        _draw_losses(axes, variant)
        axes.set_title(name, fontsize=10)
    # One wild epoch would flatten every curve.
    losses = [loss for variant in runs.values() for run in variant for loss in run["curves"]["validation_loss"]]
    grid[0].set_ylim(0, 1.2 * statistics.quantiles(losses, n=50)[-1])
    grid[-1].axis("off")
    grid[-1].legend(*grid[0].get_legend_handles_labels(), loc="center", frameon=False)

    bottom.suptitle("The weights kept: the mean, and a tick for each seed")
    titles = {
        "validation_accuracy": "Validation accuracy, %",
        "gap": "Gap: training minus validation accuracy, points",
        "weight_sparsity": f"Weights within {NEAR_ZERO} of zero, %",
        "activation_sparsity": "Last hidden layer's activations at zero, %",
    }
    for axes, (key, title) in zip(bottom.subplots(1, len(titles), sharey=True), titles.items(), strict=True):
        _draw_spread(axes, runs, key)
        axes.set_xlabel(title, fontsize=9)
    return _png(figure)
