"""Whether one setting's lower validation loss is more than noise."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import torch

from fastreg.tools.tuning.runner import Run

FALSE_ALARMS = 0.05  # the accepted probability of reporting a gain that is only noise
SEEDS, FEWER_SEEDS = 5, 3
_STUDENT = {SEEDS: 2.132, FEWER_SEEDS: 2.920}  # the 95th percentile of Student's t for the mean of that many


class Estimate(NamedTuple):
    mean: float
    margin: float

    def __str__(self) -> str:
        return f"{self.mean:.3g} ± {self.margin:.2g}" if math.isfinite(self.mean) else "diverged"

    @property
    def positive(self) -> bool:
        """Whether it is above 0 by more than its margin."""
        return self.mean > self.margin


def mean_loss(losses: Sequence[float]) -> Estimate:
    """The mean of the losses, with its standard error."""
    values = torch.tensor(losses, dtype=torch.float64)
    return Estimate(float(values.mean()), float(values.std()) / math.sqrt(len(values)))


def _luck_of_examples(gains: torch.Tensor, chance: float) -> float:
    """The margin for the choice of validation examples. With new examples, the mean of these [seeds, examples] gains
    would fall by more than this with probability `chance`.
    """
    seeds, count = gains.shape
    centred = gains.double() - gains.double().mean(1, keepdim=True)
    by_example = centred.mean(0)
    variance = float(by_example.var() - centred.var(0).mean() / seeds)  # the seeds' share has its own margin
    if variance <= 0:
        return 0.0
    # A gain often comes from a few examples, so the mean is skewed. This is Cornish and Fisher's quantile for that.
    skew = float(by_example.pow(3).sum() / by_example.square().sum() ** 1.5)
    normal = statistics.NormalDist().inv_cdf(1 - chance)
    return (normal - skew * (normal**2 - 1) / 6) * math.sqrt(variance / count)


def gain(before: Sequence[Run], after: Sequence[Run], candidates: int = 1) -> Estimate:
    """The fall in loss between runs on the same seeds, and the most that luck would explain.

    There are two kinds of luck: of the seeds, and of the validation examples. Fresh seeds measure the first without
    bias. But `after` was picked as the best of some `candidates` on these same examples, so retraining does not remove
    the second. Bonferroni's correction allows for that.
    """
    pairs = list(zip(before, after, strict=True))
    by_seed = mean_loss([old.loss - new.loss for old, new in pairs])
    if not math.isfinite(by_seed.mean):
        return Estimate(by_seed.mean, math.inf)
    by_example = torch.stack([old.losses - new.losses for old, new in pairs])
    examples = _luck_of_examples(by_example, FALSE_ALARMS / candidates)
    # Any part of the gain that one more mistake would cancel (see `hedged_loss`) also counts as luck.
    hedge = max(0, by_seed.mean - statistics.fmean(old.score - new.score for old, new in pairs))
    return Estimate(by_seed.mean, math.hypot(_STUDENT[len(pairs)] * by_seed.margin, examples) + hedge)
