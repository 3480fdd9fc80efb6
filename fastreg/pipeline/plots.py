"""The pictures. They are drawn without pyplot, so they need no display."""

import io
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

_COLOURS = {"train": "tab:blue", "validation": "tab:orange", "test": "tab:green"}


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
