"""Runs trainings under one progress bar. `tune`, `fastreg tune` and `fastreg ablate` each bring their own training."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

if TYPE_CHECKING:
    from rich.progress import Progress

Choice = dict[str, Any]  # settings by name
Watch = Callable[[float], None]  # takes each epoch's score, of which lower is better


@dataclass
class Run:
    """A finished training, at the epoch whose weights were kept. The defaults are those of one that diverged."""

    loss: float = math.inf  # on the validation set
    score: float = math.inf  # what runs are ranked by: `loss`, or for a classifier `hedged_loss`
    losses: Tensor = field(default_factory=lambda: torch.tensor(math.inf))  # of each validation example
    model: Any = None
    record: dict[str, Any] = field(default_factory=dict)  # whatever else the training measured

    @property
    def diverged(self) -> bool:
        return not math.isfinite(self.loss)


def random_label_losses(logits: Tensor) -> Tensor:
    """Each example's cross-entropy, averaged over all the labels that it could have. Masked classes stay finite."""
    return -logits.float().log_softmax(1).clamp(min=-100).mean(1).flatten()


def hedged_loss(loss: float, random_labels: list[Tensor]) -> float:
    """A classifier's validation loss, had there been one more example, with a random label.

    A small validation set may happen to hold no mistake, and then favours the most overconfident model. Adding one
    example, as in Laplace's rule of succession, corrects that. On a large set the effect vanishes.
    """
    losses = torch.cat(random_labels)
    return loss + (float(losses.mean()) - loss) / (len(losses) + 1)


Train = Callable[[Choice, int, Watch], Run]  # the int is a seed


@dataclass
class Runner:
    train: Train
    epochs: int
    progress: "Progress"

    def stage(self, name: str, runs: int, done: int = 0) -> None:
        """Start a bar for that many runs."""
        self.progress.add_task(name, total=runs * self.epochs, completed=done * self.epochs)

    def run(self, choice: Choice, seed: int, watch: Watch = lambda score: None) -> Run:
        bar = self.progress.tasks[-1]
        end = bar.completed + self.epochs

        def after_epoch(score: float) -> None:
            self.progress.advance(bar.id)
            watch(score)

        try:
            return self.train(choice, seed, after_epoch)
        finally:  # a run may stop early or be pruned
            self.progress.update(bar.id, completed=end)

    def repeat(self, name: str, variants: dict[str, Choice], seeds: Iterable[int]) -> Iterator[tuple[str, Run]]:
        """Train each variant on the same seeds."""
        seeds = list(seeds)
        self.stage(name, len(variants) * len(seeds))
        for variant, choice in variants.items():
            for seed in seeds:
                yield variant, self.run(choice, seed)
