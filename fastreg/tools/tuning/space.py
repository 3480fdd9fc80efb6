"""The regularizers that are searched, and how strong each may be."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastreg.tools.tuning.runner import Choice

OFF = -0.6  # the search draws each strength from here to 1, and a regularizer is on above 0

# The weakest and the strongest setting, in the units that `Space.build` explains.
_RANGES = {
    "augment": (0.25, 1.5),
    "input_noise": (0.1, 0.8),
    "dropout": (0.05, 0.6),
    "drop_path": (0.03, 0.4),
    "weight_noise": (0.05, 0.8),
    "weight_decay": (0.1, 4),
    "l1": (0.005, 0.3),
    "label_smoothing": (0.005, 0.2),
    "mixup": (0.03, 0.8),
}
# The first trials try each family at a moderate strength, and then all of them gently.
_STARTS = [
    {"augment": 0.4, "label_smoothing": 0.2},
    {"input_noise": 0.5, "label_smoothing": 0.2},
    {"dropout": 0.7, "drop_path": 0.5, "weight_noise": 0.3},
    {"weight_decay": 0.5, "l1": 0.4},
    {"label_smoothing": 0.5, "mixup": 0.3},
    dict.fromkeys(set(_RANGES) - {"mixup"}, 0.25),
]


class Space(NamedTuple):
    ranges: dict[str, Sequence[Any]]  # (weakest, strongest), or a list of names in the order of their strength
    left_out: dict[str, str]  # with the reason
    plain: Choice  # early stopping alone
    faster: float = 4  # regularized training often wants a higher learning rate: up to this many times the plain one

    @classmethod
    def build(
        cls, left_out: dict[str, str], lr: float, steps: int, spread: float, weights: Iterable[Tensor], loss: float
    ) -> "Space":
        """Ranges that suit any scale of data and model, given the inputs' `spread` and the untrained model's `loss`."""
        with torch.no_grad():
            sums = torch.tensor([[w.numel(), float(w.abs().sum()), float(w.square().sum())] for w in weights])
        count, absolute, squares = sums.reshape(-1, 3).sum(0).tolist()
        if not absolute:
            left_out = left_out | dict.fromkeys(("weight_noise", "weight_decay", "l1"), "no weight matrix is trained")
        units = {
            "input_noise": spread,
            "weight_noise": (squares / (count or 1)) ** 0.5,  # a typical weight
            "weight_decay": 1 / (lr * steps),  # shrinks the weights by a factor of e over a run at the full rate
            "l1": (abs(loss) or 1) / (absolute or 1),  # makes the penalty as large as the loss
        }
        names = [name for name in _RANGES if name not in left_out]
        ranges: dict[str, Any] = {name: tuple(end * units.get(name, 1) for end in _RANGES[name]) for name in names}
        return cls(ranges, left_out, dict.fromkeys(names, 0.0) | {"lr": lr})

    def starts(self) -> list[dict[str, float]]:
        fitting = [start for start in _STARTS if start.keys() & self.ranges.keys()]
        return [{name: start.get(name, OFF / 2) for name in self.ranges} | {"lr": 0.7} for start in fitting]

    def choice(self, strengths: dict[str, float]) -> Choice:
        """The settings for these strengths, interpolated geometrically. They are rounded here, so that the printed
        values are exactly those that were trained.
        """
        choice = dict(self.plain)
        if strengths["lr"] > 0 and self.faster > 1:
            choice["lr"] = rounded(choice["lr"] * self.faster ** strengths["lr"])
        for name, values in self.ranges.items():
            if (strength := strengths[name]) > 0:
                if isinstance(values, list):
                    choice[name] = values[min(int(strength * len(values)), len(values) - 1)]
                else:
                    choice[name] = rounded(values[0] * (values[1] / values[0]) ** strength)
        return choice


def rounded(value: float) -> float:
    return float(f"{value:.2g}")
