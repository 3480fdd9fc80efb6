"""Trains one network under each regularizer in turn, and measures what each buys."""

import statistics
from typing import Any

from torch import Tensor

from fastreg.pipeline import scoring, variants
from fastreg.pipeline.trainer import Record, Trainer
from fastreg.tools.tuning.runner import Run, Watch

# A half-width reference network, at a rate that lets it overfit within its epochs.
PLAIN: dict[str, Any] = {
    "recipe": "reference",
    "width": 16,
    "epochs": 30,
    "batch_size": 128,
    "lr": 2e-3,
    "validation": 0.25,
    "dropout": 0.0,
    "augment": "none",
    "batch_norm": False,
    "norm_momentum": 0.1,
    "recalibrate": False,
}
_ALONE: dict[str, dict[str, Any]] = {
    "early stopping": {"early_stopping": 5},
    "input noise": {"input_noise": 0.2},
    "hidden noise": {"hidden_noise": 0.3},
    "weight noise": {"weight_noise": 0.03},
    "dropout": {"dropout": 0.5},
    "augmentation": {"augment": "crop"},
    "L1": {"l1": 1e-4},
    "L2": {"l2": 1e-3},
    "activity penalty": {"activity": 2e-3},
    "BatchNorm": {"batch_norm": True},
}
# All ten at full strength would underfit, so the "all" variant divides each rate and coefficient by ten.
_SHARED = {
    name: value / len(_ALONE) if isinstance(value, float) else value
    for changes in _ALONE.values()
    for name, value in changes.items()
}
# Dropout and noise ahead of BatchNorm leave it with the wrong statistics, so those variants recalibrate.
VARIANTS: dict[str, dict[str, Any]] = {
    "none": {},
    **_ALONE,
    "dropout + BatchNorm": _ALONE["dropout"] | _ALONE["BatchNorm"] | {"recalibrate": True},
    "all": _SHARED | {"recalibrate": True},
}

NEAR_ZERO = 1e-3
_TRAINING_PROBE = 1000


def _share(masks: list[Tensor]) -> float:
    return sum(int(mask.sum()) for mask in masks) / sum(mask.numel() for mask in masks)


def measure(trainer: Trainer, watch: Watch) -> Run:
    """Train to the end. Training images are scored like the others, clean and in eval mode, so that the gap is fair."""
    # A stratified split is sorted by class, so it has to be sampled at random.
    probe = trainer.train.take(slice(_TRAINING_PROBE))
    if trainer.settings.stratify:
        probe = scoring.sample(trainer.train, _TRAINING_PROBE)
    trainer.watched["train"] = probe
    saved_epoch = variants.fit(trainer, watch)
    model, scores = trainer.scores(trainer.watched | {"test": trainer.test})
    silent: list[Tensor] = []
    with model.network.get_submodule("features").register_forward_hook(
        lambda _, __, output: silent.append(output == 0)
    ):
        scoring.score(model, trainer.watched["validation"], "validation", trainer.share)
    record = {
        "seed": trainer.settings.seed,
        "saved_epoch": saved_epoch,
        **scores,
        "gap": scores["train_accuracy"] - scores["validation_accuracy"],
        "weight_sparsity": _share([weight.abs() < NEAR_ZERO for weight in trainer.weights]),
        "activation_sparsity": _share(silent),
        "curves": {key: [round(record[key], 4) for record in trainer.history] for key in scores if "test" not in key},
    }
    return Run(scores["validation_loss"], record=record)


def summarise(runs: list[Record]) -> dict[str, str]:
    """A variant's row of validation scores: means over seeds, and the standard deviation of the accuracy.

    It has no test score, which would invite choosing a regularizer on the test set.
    """

    def mean(key: str) -> float:
        return statistics.fmean(run[key] for run in runs)

    accuracies = [100 * run["validation_accuracy"] for run in runs]
    spread = f" ± {statistics.stdev(accuracies):.1f}" if len(runs) > 1 else ""
    return {
        "Accuracy, %": f"{statistics.fmean(accuracies):.1f}{spread}",
        "Loss": f"{mean('validation_loss'):.3f}",
        "Gap, points": f"{100 * mean('gap'):.1f}",
        "Weights near 0, %": f"{100 * mean('weight_sparsity'):.0f}",
        "Activations at 0, %": f"{100 * mean('activation_sparsity'):.0f}",
    }
