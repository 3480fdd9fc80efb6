"""How well a model does on each class. One accuracy can hide a rare class that is never found."""

import math
import statistics
from collections import Counter
from typing import Any

import torch
from rich import box
from rich.console import Console
from rich.table import Column, Table

from fastreg.pipeline import folder, plots, scoring
from fastreg.pipeline.classifier import Classifier, Preprocess
from fastreg.pipeline.data import Split
from fastreg.pipeline.data.photos import Photos
from fastreg.pipeline.errors import printable

Report = dict[str, Any]

SHOWN_CLASSES = 30
_SHOWN_MISTAKES = 24
_Z = statistics.NormalDist().inv_cdf(0.975)


def interval(hits: int, count: int) -> list[float]:
    """Wilson's 95% interval for a share. Unlike ± two standard errors, it holds for few images and near 0 and 1."""
    centre, radius = hits + _Z**2 / 2, _Z * math.sqrt(hits * (count - hits) / count + _Z**2 / 4)
    return [max(0.0, (centre - radius) / (count + _Z**2)), min(1.0, (centre + radius) / (count + _Z**2))]


def summarise(outcomes: scoring.Outcomes, names: list[str]) -> Report:
    """The overall and per-class scores. Recall is None for a class with no image, and precision for one that is never
    predicted.
    """
    labels, predicted = outcomes.labels.tolist(), outcomes.predicted.tolist()
    counts, guesses = Counter(labels), Counter(predicted)
    confusion: list[dict[str, int]] = [{} for _ in names]
    for (label, guess), count in Counter(zip(labels, predicted, strict=True)).most_common():
        confusion[label][names[guess]] = count
    hits = [row.get(name, 0) for name, row in zip(names, confusion, strict=True)]
    largest = max(sorted(counts), key=counts.__getitem__)
    return {
        "images": len(labels),
        "loss": float(outcomes.losses.mean()),
        "accuracy": sum(hits) / len(labels),
        "interval": interval(sum(hits), len(labels)),
        "mean_recall": statistics.fmean(hits[label] / count for label, count in counts.items()),
        "largest_class": names[largest],
        "largest_class_accuracy": counts[largest] / len(labels),
        "classes": [
            {
                "name": name,
                "images": counts[label],
                "recall": hits[label] / counts[label] if counts[label] else None,
                "interval": interval(hits[label], counts[label]) if counts[label] else None,
                "precision": hits[label] / guesses[label] if guesses[label] else None,
                "predicted_as": confusion[label],
            }
            for label, name in enumerate(names)
        ],
    }


def _shown_classes(report: Report) -> list[int]:
    """The labels of the classes to show: all, or the SHOWN_CLASSES with the lowest recall."""
    recalls = [math.inf if row["recall"] is None else row["recall"] for row in report["classes"]]
    return sorted(sorted(range(len(recalls)), key=recalls.__getitem__)[:SHOWN_CLASSES])


def write(model: Classifier, split: Split, outcomes: scoring.Outcomes, place: folder.RunFolder) -> Report:
    """Draw the confusion matrix and the worst mistakes into the folder, and return the report."""
    report = summarise(outcomes, model.classes)
    wrong = (outcomes.predicted != outcomes.labels).nonzero()[:, 0]
    rows = wrong[outcomes.losses[wrong].argsort(descending=True, stable=True)[:_SHOWN_MISTAKES]]
    worst = split.take(rows.to(split.labels.device))
    report["worst"] = [
        {
            "image": split.images.paths[row] if isinstance(split.images, Photos) else row,
            "label": model.classes[outcomes.labels[row]],
            "predicted": model.classes[outcomes.predicted[row]],
            "probability": float(outcomes.probabilities[row]),
        }
        for row in rows.tolist()
    ]
    as_seen = Preprocess(model.preprocess.inputs._replace(mean=None, std=None))
    images = as_seen(worst.pixels()).cpu() if len(rows) else torch.empty(0)
    place.write(folder.CONFUSION, plots.draw_confusion(report, _shown_classes(report)))
    place.write(folder.MISTAKES, plots.draw_mistakes(report, images.numpy()))
    return report


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def _range(ends: list[float] | None) -> str:
    return f"{100 * ends[0]:.1f} to {ends[1]:.1%}" if ends else "-"


def show(console: Console, report: Report) -> None:
    figures = (
        Column(title, justify="right", no_wrap=True) for title in ("Images", "Recall", "95% interval", "Precision")
    )
    table = Table(Column("Class", overflow="fold"), *figures, box=box.SIMPLE_HEAD)
    for row in (report["classes"][label] for label in _shown_classes(report)):
        cells = (f"{row['images']:,}", _percent(row["recall"]), _range(row["interval"]), _percent(row["precision"]))
        table.add_row(printable(row["name"]), *cells)
    console.print(table)
    if len(report["classes"]) > SHOWN_CLASSES:
        console.print(f"These are the {SHOWN_CLASSES} of {len(report['classes']):,} classes with the lowest recall.")
    console.print(
        f"Accuracy {report['accuracy']:.2%} on {report['images']:,} images "
        f"(95% interval {_range(report['interval'])}). Mean recall {report['mean_recall']:.2%}."
    )
    console.print(
        printable(f"Always guessing {report['largest_class']} would score {report['largest_class_accuracy']:.2%}.")
    )
