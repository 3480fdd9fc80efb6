"""What a search found, in words and as a picture."""

import itertools
import math
import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

from fastreg.tools.tuning.runner import Choice
from fastreg.tools.tuning.space import Space
from fastreg.tools.tuning.verdict import Estimate, mean_loss

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PLAIN, _TUNED = "early stopping alone", "best trial"


class Trial(NamedTuple):
    settings: Choice
    score: float  # infinite if it diverged
    pruned: bool

    @property
    def diverged(self) -> bool:
        return not math.isfinite(self.score)


@dataclass(repr=False)
class Tuning:
    """The result of `tune`. Print it for a report."""

    settings: Choice  # the best trial's, if it stayed ahead on fresh seeds, or else those of early stopping alone
    model: Any  # the best of the runs on fresh seeds with `settings`, in eval mode
    space: Space
    winner: Choice  # the best trial's settings
    plain_losses: list[float]  # the validation loss of early stopping alone, on each fresh seed
    tuned_losses: list[float]  # the same for the best trial's settings
    gain: Estimate
    effects: dict[str, Estimate]  # the rise in loss without each regularizer; empty unless `helps`
    trials: list[Trial]
    usage: str

    @property
    def helps(self) -> bool:
        """Whether the gain over early stopping alone is more than noise."""
        return self.gain.positive

    def _verdict(self) -> str:
        (fall, luck), before = self.gain, mean_loss(self.plain_losses).mean
        if self.helps:
            share = f" ({fall / before:.0%})" if before >= fall else ""
            return f"The best trial helps: the loss falls by {fall:.3g}{share}, and luck could explain {luck:.2g}."
        if not math.isfinite(fall):
            reason = "a run on a fresh seed diverged"
        elif fall > 0:
            reason = f"the loss falls by {fall:.3g}, but luck could explain {luck:.2g}"
        else:
            reason = "the loss does not fall"
        kept = f"those of {_PLAIN}" if self.settings == self.space.plain else "the best trial's, as a guess"
        return f"There is no gain beyond noise: {reason}.\nThe settings below are {kept}."

    def __repr__(self) -> str:
        pruned, diverged = sum(each.pruned for each in self.trials), sum(each.diverged for each in self.trials)
        lines = [
            f"{len(self.trials)} trials, of which {pruned} were pruned and {diverged} diverged.",
            *(f"Left out {name}: {reason}." for name, reason in self.space.left_out.items()),
            "",
            f"Validation loss on {len(self.plain_losses)} fresh seeds, mean ± standard error:",
            f"  {_PLAIN:22}{mean_loss(self.plain_losses)}",
            f"  {_TUNED:22}{mean_loss(self.tuned_losses)}",
            self._verdict(),
        ]
        if self.effects:
            lines += ["", "Without each regularizer the loss rises by this, ± what luck could explain:"]
            for name, effect in sorted(self.effects.items(), key=lambda item: -item[1].mean):
                note = "mattered" if effect.positive or effect.mean == math.inf else "within noise"
                lines.append(f"  {name:17}{self.winner[name]!s:10}{effect!s:22}{note}")
        return "\n".join([*lines, "", self.usage])

    def plot(self, path: str | os.PathLike | BinaryIO | None = None) -> "Figure":
        """The trials, the fresh seeds and each regularizer's effect, as a Matplotlib figure. It is saved to `path`."""
        from matplotlib.figure import Figure
        from matplotlib.ticker import MaxNLocator

        figure = Figure((12 if self.effects else 8, 3.6), layout="constrained")
        search, fresh, *others = figure.subplots(1, 2 + bool(self.effects))
        scores = [trial.score for trial in self.trials]
        for pruned, style, label in ((False, "o", "finished"), (True, "x", "pruned")):
            points = [(number, each.score) for number, each in enumerate(self.trials, 1) if each.pruned == pruned]
            search.plot(*zip(*points, strict=True), style, label=label)
        search.step(range(1, len(scores) + 1), list(itertools.accumulate(scores, min)), "k", where="post", label="best")
        for number in (number for number, each in enumerate(self.trials, 1) if each.diverged):
            search.text(number, 0.98, "diverged", transform=search.get_xaxis_transform(), rotation=90, va="top")
        search.set(title="The search", xlabel="trial", ylabel="validation score")
        search.xaxis.set_major_locator(MaxNLocator(integer=True))
        search.legend()

        for column, losses in enumerate((self.plain_losses, self.tuned_losses)):
            mean, error = mean_loss(losses)
            fresh.plot([column - 0.1] * len(losses), losses, "_", color="grey")
            fresh.errorbar(column, mean, error, fmt="o", color="tab:blue", capsize=4)
        fresh.set_xticks([0, 1], [_PLAIN, _TUNED])
        title = "Fresh seeds: " + ("a gain" if self.helps else "no gain") + " beyond noise"
        fresh.set(title=title, ylabel="validation loss", xlim=(-0.6, 1.6))

        for axes in others:
            effects = {name: effect for name, effect in self.effects.items() if math.isfinite(effect.mean)}
            for name, effect in sorted(effects.items(), key=lambda item: item[1].mean):
                axes.barh(name, effect.mean, xerr=effect.margin, color="tab:blue" if effect.positive else "lightgrey")
            axes.axvline(0, color="black", linewidth=1)
            axes.set(title="What mattered", xlabel="rise in validation loss without it")
        if path is not None:
            figure.savefig(path)
        return figure
