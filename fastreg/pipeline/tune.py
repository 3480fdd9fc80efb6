"""`fastreg tune`."""

import argparse
import io
import math
import shlex
from dataclasses import asdict
from functools import partial
from typing import Any

import torch

from fastreg.pipeline import balance, display, folder, processes, scoring, settings, variants
from fastreg.pipeline.errors import PipelineError, first_line, printable
from fastreg.pipeline.recipes import flag
from fastreg.pipeline.trainer import Trainer
from fastreg.tools.tuning import search
from fastreg.tools.tuning.loop import patience
from fastreg.tools.tuning.report import Tuning
from fastreg.tools.tuning.runner import Choice, Run, Runner, Watch, hedged_loss, random_label_losses
from fastreg.tools.tuning.space import Space, rounded

_FLAGS = (
    *("data", "channels", "image_size", "validation", "flip"),
    *("recipe", "model", "width", "epochs", "batch_size", "lr", "precision", "seed"),
)
# These switch off the regularizers that the recipes have by default.
_UNREGULARIZED = {"dropout": 0.0, "augment": "none", "weight_decay": 0.0, "label_smoothing": 0.0}
_LEFT_OUT = dict.fromkeys(("drop_path", "mixup"), "`fastreg train` has no flag for it")
_AUGMENTATIONS = ["shift", "crop", "photo", "affine"]
_RATE_FACTORS = (0.3, 1, 3, 10)  # of the recipe's learning rate
_SPREAD_IMAGES = 64


def add_arguments(parser: argparse.ArgumentParser) -> None:
    variants.add_flags(parser, "tune")
    parser.add_argument("--trials", type=int, default=20, metavar="N", help="settings to try (default: 20)")
    parser.add_argument("--storage", metavar="FILE", help="a file or database URL from which a killed search resumes")
    settings.add_flags(parser, _FLAGS)


def _measure(trainer: Trainer, watch: Watch) -> Run:
    """Train to the end. The test set is never scored."""
    variants.fit(trainer, watch)
    assert trainer.validation
    model, labels = trainer.scores({})[0].eval(), trainer.validation.labels.cpu()
    with torch.no_grad():
        logits = torch.cat([model(part.pixels()).cpu() for part in scoring.batches(trainer.validation, trainer.share)])
    losses = torch.nn.functional.cross_entropy(logits.double(), labels, reduction="none")
    if trainer.balanced:
        losses *= len(labels) * balance.weights(labels)
    return Run(loss := float(losses.mean()), hedged_loss(loss, [random_label_losses(logits)]), losses)


def _space(trainer: Trainer, lr: float) -> Space:
    spread = float(trainer.classifier.preprocess(scoring.sample(trainer.train, _SPREAD_IMAGES).pixels()).std())
    steps, first_loss = trainer.settings.epochs * trainer.steps, math.log(len(trainer.classifier.classes))
    space = Space.build(_LEFT_OUT, lr, steps, spread or 1, trainer.weights, first_loss)
    return space._replace(ranges=space.ranges | {"augment": _AUGMENTATIONS}, plain=space.plain | {"augment": "none"})


def _command(given: dict[str, Any], choice: Choice) -> str:
    words = ["fastreg", "train"]
    for name, value in (given | choice).items():
        words += [flag(name if value else f"no_{name}")] if isinstance(value, bool) else [flag(name), str(value)]
    return shlex.join(words)


def _results(result: Tuning) -> dict[str, Any]:
    """The result in a form for JSON, with null for losses and scores that diverged."""

    def number(value: float) -> float | None:
        return value if math.isfinite(value) else None

    return {
        "best": result.settings,
        "helps": result.helps,
        "command": result.usage,
        "plain_losses": list(map(number, result.plain_losses)),
        "tuned_losses": list(map(number, result.tuned_losses)),
        "trials": [trial._asdict() | {"score": number(trial.score)} for trial in result.trials],
    }


def run(arguments: argparse.Namespace) -> int:
    if arguments.trials < 1:
        raise PipelineError(f"--trials must be at least 1, but is {arguments.trials}")
    try:
        search.import_optuna()
    except ModuleNotFoundError as error:
        raise PipelineError(str(error)) from error
    console, given = display.open_console(), settings.given_flags(arguments)
    device = processes.find_device(arguments.device)
    if given.get("validation") == 0:
        raise PipelineError("--validation must be above 0: the search never looks at the test set")
    given["early_stopping"] = patience(settings.resolve(given, device).epochs)
    runs = variants.Variants(given | _UNREGULARIZED, device, console, _measure)
    plain, example = runs.plain, runs.trainer({}, 0)
    problem = asdict(plain) | {"data": runs.dataset.fingerprint()}, "lr" in given
    try:
        study = search.open_study(arguments.storage, problem, plain.epochs)
    except Exception as error:  # Optuna lets out whatever its database driver or its parser raises
        raise PipelineError(f"--storage cannot be used: {first_line(error)}") from error

    place = folder.RunFolder(arguments.out or folder.new_default("tune"))
    with place.claim():
        with display.progress_bar(console) as progress:
            runner = Runner(runs.train, plain.epochs, progress)
            try:
                if "lr" in given:
                    space = _space(example, plain.lr)._replace(faster=1)
                else:
                    rates = [rounded(plain.lr * factor) for factor in _RATE_FACTORS]
                    space = _space(example, search.best_rate(study, runner, rates, plain.seed))
                result = search.search(study, runner, space, arguments.trials, plain.seed, partial(_command, given))
            except search.AllDiverged as error:
                raise PipelineError(f"{error}: try a lower --lr") from error
        place.write_json(folder.TUNING_RESULTS, {"settings": asdict(plain), **_results(result)})
        result.plot(picture := io.BytesIO())
        place.write(folder.TUNING_FIGURE, picture.getvalue())
    for line in f"{result}\n".split("\n"):
        console.print(printable(line))
    console.print(printable(f"{folder.TUNING_FIGURE} and {folder.TUNING_RESULTS} are in {place.path}"))
    return 0
