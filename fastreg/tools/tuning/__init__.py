"""Finds the regularizers that a model needs, and says whether they help."""

import operator
import os
from collections.abc import Callable

import torch
from torch.nn import Module
from torch.nn.functional import cross_entropy

from fastreg.tools.tuning import search
from fastreg.tools.tuning.data import Data, Source
from fastreg.tools.tuning.loop import Loop, Loss, is_cross_entropy
from fastreg.tools.tuning.report import Tuning
from fastreg.tools.tuning.runner import Runner
from fastreg.tools.tuning.space import Space
from fastreg.training import weights
from fastreg.training.random_state import forked_random_state

_LEARNING_RATES = [1e-4, 3e-4, 1e-3, 3e-3, 1e-2]
_SMALLEST_IMAGE = 8


def _left_out(loop: Loop) -> dict[str, str]:
    """The regularizers that do not fit the model, the data or the loss, each with the first reason."""
    inputs, targets = loop.data.validation[0]
    is_image = inputs.dim() == 4 and min(inputs.shape[2:]) >= _SMALLEST_IMAGE
    one_label_each = len(loop.output_shape) == 1 and loop.data.lowest_target >= 0
    needs = [
        (loop.kinds - {"drop_path"}, ["dropout"], "the model has no dropout layers"),
        ("drop_path" in loop.kinds, ["drop_path"], "the model has no drop path layers"),
        (is_cross_entropy(loop.loss), ["label_smoothing", "mixup"], "the loss is not torch's cross-entropy"),
        (one_label_each, ["mixup"], "it needs one label for each example"),
        (is_image, ["augment"], "the inputs are not images of shape [N, C, H, W]"),
        (targets.dim() < 3, ["augment"], "the targets would have to move with the images"),
        (inputs.is_floating_point(), ["input_noise", "mixup", "augment"], "the inputs are not floating point"),
    ]
    reasons: dict[str, str] = {}
    for met, names, reason in needs:
        for name in () if met else names:
            reasons.setdefault(name, reason)
    return reasons


def _problem(loop: Loop, seed: int) -> tuple:
    """Identifies the problem: only trials with the same value may be compared. The untrained model's loss tells
    different loss functions and pretrained weights apart.
    """
    layers = [type(layer).__name__ for layer in loop.example.modules()]
    shapes = [(tuple(parameter.shape), parameter.requires_grad) for parameter in loop.example.parameters()]
    return layers, shapes, loop.data.digest(), f"{loop.first_loss:.3g}", seed


def tune(
    make_model: Callable[[], Module],
    train: Source,
    validation: Source,
    *,
    loss: Loss = cross_entropy,
    epochs: int = 30,
    trials: int = 20,
    seed: int = 0,
    storage: str | os.PathLike | None = None,
) -> Tuning:
    """Search the regularizers that fit, then compare the winner with early stopping alone on fresh seeds.

    `make_model()` builds a new model on the device to train on. `train` and `validation` are pairs of tensors (inputs,
    targets), or DataLoaders of such pairs. With `storage`, a file's path or a database's URL, a killed search resumes,
    and several processes share one. Print the result for a report.
    """
    if isinstance(make_model, Module) or not callable(make_model):
        raise TypeError(f"make_model has to be a function that builds a model, but is a {type(make_model).__name__}")
    for name, value, least in (("epochs", epochs, 1), ("trials", trials, 1), ("seed", seed, 0)):
        if operator.index(value) < least:
            raise ValueError(f"{name} has to be at least {least}, but got {value}")
    search.import_optuna()
    from rich.console import Console  # here, as it would slow down every import of fastreg
    from rich.progress import Progress

    with forked_random_state(set(range(torch.cuda.device_count()))), torch.enable_grad():
        torch.manual_seed(search.derived_seed(seed))
        loop = Loop(make_model, Data(train, validation), loss, epochs)
        study = search.open_study(storage, _problem(loop, seed), epochs)
        with Progress(console=Console(stderr=True), redirect_stdout=False, refresh_per_second=2) as progress:
            runner = Runner(loop.train, epochs, progress)
            lr = search.best_rate(study, runner, _LEARNING_RATES, seed)
            steps, spread = epochs * loop.data.steps, loop.data.spread()
            space = Space.build(_left_out(loop), lr, steps, spread, weights(loop.example), loop.first_loss)
            return search.search(study, runner, space, trials, seed, loop.lines)
