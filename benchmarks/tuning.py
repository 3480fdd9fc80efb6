"""The test loss after `fastreg.tune`, beside that of early stopping alone, on small real tasks.

It also counts how often `helps` is true where there is nothing to gain. It needs scikit-learn and scikit-image.
"""

import argparse
import json
import statistics
from pathlib import Path

import numpy as np
import torch
from torch import nn

import fastreg
from fastreg.pipeline import data as pipeline_data
from fastreg.tools.machine import cpu_name, versions
from fastreg.tools.tuning import verdict
from fastreg.tools.tuning.data import Data
from fastreg.tools.tuning.loop import Loop
from fastreg.tools.tuning.runner import Run

RECORD = Path(__file__).parent / "results" / "tuning.json"
EPOCHS, TRIALS, TEST_SEEDS = 30, 20, 3


def mlp(inputs, outputs):
    hidden = (nn.Linear(inputs, 128), nn.ReLU(), nn.Dropout(), nn.Linear(128, 128), nn.ReLU(), nn.Dropout())
    return nn.Sequential(*hidden, nn.Linear(128, outputs))


def cnn(side, outputs):
    """The first layer strides over larger images, which keeps a run to about a second."""
    stride = 1 if side < 16 else 2
    first = (nn.Conv2d(1, 8, 3, stride, 1), nn.ReLU(), nn.Conv2d(8, 16, 3, 2, 1), nn.ReLU(), nn.Flatten())
    features = 16 * (-(-side // (2 * stride))) ** 2
    return nn.Sequential(*first, nn.Dropout(), nn.Linear(features, 64), nn.ReLU(), nn.Dropout(), nn.Linear(64, outputs))


def from_sklearn(name):
    from sklearn import datasets

    found = getattr(datasets, f"load_{name}")()
    return found.images[:, None] if name == "digits" else found.data, found.target


def faces():
    from skimage.data import lfw_subset

    return lfw_subset()[:, None], (np.arange(200) < 100).astype(int)


def fashion():
    sample = pipeline_data.load("sample").train
    return sample.images.contiguous().numpy(), sample.labels.numpy()


# The data, how many examples train and validate (the rest are the test set), and how many random splits are tuned.
TASKS = {
    "digits": (lambda: from_sklearn("digits"), 300, 300, 3),
    "faces": (faces, 70, 50, 8),
    "wine": (lambda: from_sklearn("wine"), 60, 50, 10),
    "diabetes": (lambda: from_sklearn("diabetes"), 180, 110, 8),
    "fashion": (fashion, 500, 500, 3),
    "breast cancer": (lambda: from_sklearn("breast_cancer"), 200, 150, 8),
}
HELD_OUT = ("fashion", "breast cancer")  # first run after the search space was fixed


def prepare(task, split):
    """The model's maker, the loss, and the three parts, standardised by the training part."""
    load, training, validating, _ = TASKS[task]
    inputs, targets = map(torch.as_tensor, load())
    order = torch.randperm(len(inputs), generator=torch.Generator().manual_seed(split))
    parts = order.tensor_split([training, training + validating])

    def standardised(values):
        known, axes = values[parts[0]].float(), 0 if values.dim() == 2 else None
        return (values.float() - known.mean(axes)) / known.std(axes)

    inputs, outputs, loss = standardised(inputs), int(targets.max()) + 1, nn.functional.cross_entropy
    if targets.is_floating_point():
        targets, outputs, loss = standardised(targets[:, None]), 1, nn.functional.mse_loss
    network = mlp if inputs.dim() == 2 else cnn
    return lambda: network(inputs.shape[-1], outputs), loss, [(inputs[rows], targets[rows]) for rows in parts]


def measure(task, split):
    """Both settings are trained again on seeds that the search never saw, so the choice of a lucky run adds nothing."""
    make_model, loss, (train, validation, (inputs, targets)) = prepare(task, split)
    result = fastreg.tune(make_model, train, validation, loss=loss, epochs=EPOCHS, trials=TRIALS, seed=split)
    loop = Loop(make_model, Data(train, validation), loss, EPOCHS)

    def test_loss(settings):
        models = [loop.train(settings, seed).model for seed in range(TEST_SEEDS)]
        return round(statistics.fmean(float(loss(model(inputs).detach(), targets)) for model in models), 4)

    used = {name: value for name, value in result.settings.items() if value}
    losses = {"plain": test_loss(result.space.plain), "tuned": test_loss(result.settings)}
    return {"task": task, "split": split, **losses, "helps": result.helps, "settings": used}


def on_random_labels(seed):
    """Whether the winner leads on the validation set, and whether `tune` believes it."""
    generator = torch.Generator().manual_seed(seed)
    parts = [(torch.randn(64, 10, generator=generator), torch.randint(2, (64,), generator=generator)) for _ in range(2)]
    result = fastreg.tune(lambda: mlp(10, 2), *parts, epochs=10, trials=TRIALS, seed=seed)
    return result.gain.mean > 0, result.helps


def on_equal_settings(seed, examples=200):
    """The same for settings that are all equally good. Each has its luck with each example, and so has each run."""
    generator = torch.Generator().manual_seed(seed)

    def luck(*shape):  # a few examples have most of the loss
        return torch.randn(*shape, examples, generator=generator).exp()

    def fresh_runs(setting):
        return [Run(float(losses.mean()), float(losses.mean()), losses) for losses in setting + luck(verdict.SEEDS) / 2]

    plain, trials = luck(), luck(TRIALS)
    winner = trials[(trials + luck(TRIALS) / 2).mean(1).argmin()]
    gain = verdict.gain(fresh_runs(plain), fresh_runs(winner), TRIALS)
    return gain.mean > 0, gain.positive


def count(search, searches):
    leads, helps = map(sum, zip(*map(search, range(searches)), strict=True))
    return {"searches": searches, "winner_leads": leads, "helps": helps}


def table(rows):
    """The lines of docs/tuning.md. The error is the standard error over the splits."""
    changes = []
    for task in TASKS:
        own = [row for row in rows if row["task"] == task]
        plain, tuned = (statistics.fmean(row[key] for row in own) for key in ("plain", "tuned"))
        change, error = verdict.mean_loss([100 * (row["tuned"] - row["plain"]) / plain for row in own])
        changes.append(change)
        figures = f"{plain:.3f} | {tuned:.3f} | {change:+.1f} ± {error:.1f}"
        yield f"| {figures} | {sum(row['helps'] for row in own)} of {len(own)} |".replace("-", "−")
    yield f"| **{statistics.fmean(changes):+.1f}** |".replace("-", "−")


def main():
    argparse.ArgumentParser(prog="python -m benchmarks.tuning", description=__doc__).parse_args()
    torch.set_num_threads(1)
    rows = []
    for task, (*_, splits) in TASKS.items():
        for split in range(splits):
            rows.append(measure(task, split))
            print(rows[-1], flush=True)
    noise = {"random labels": count(on_random_labels, 40), "equal settings": count(on_equal_settings, 1000)}
    about = json.dumps({"cpu": cpu_name(), "versions": versions(), "held_out": HELD_OUT, "noise": noise})
    RECORD.write_text(
        about[:-1] + ', "rows": [\n' + ",\n".join(map(json.dumps, rows)) + "\n]}\n"
    )  # a line for each row
    print(*table(rows), noise, sep="\n")


if __name__ == "__main__":
    main()
