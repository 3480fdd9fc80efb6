import json
import math
from dataclasses import asdict
from pathlib import Path

import matplotlib.image
import numpy as np
import pytest
import torch

import fastreg
from fastreg.cli import main
from fastreg.pipeline import data, scoring
from fastreg.pipeline.models import build_model
from fastreg.pipeline.processes import Group
from fastreg.pipeline.recipes import RECIPES
from fastreg.pipeline.settings import Settings, resolve
from fastreg.pipeline.trainer import Trainer
from tests.pipeline.toy import same_weights, toy_arrays, untimed

STOCK = ["--impl", "torch"]  # for tests of the loop itself, which then compile no kernels


@pytest.mark.filterwarnings("ignore:Using padding=.same.")
def test_the_sample_trains_on_the_kernels_and_its_weights_load_into_plain_torch(capsys, pictures):
    with fastreg.backend("numba"):
        assert main(["train", "--epochs", "2", "--device", "cpu"]) == 0
    printed, metrics = capsys.readouterr().out, json.loads(Path("runs/train-1/metrics.json").read_text())
    assert "bundled sample" in printed
    assert "56/56" in printed
    assert metrics["format"] == 4
    assert "divided by 255" in printed
    assert [record["epoch"] for record in metrics["history"]] == [1, 2]
    assert metrics["test_accuracy"] > 0.55
    assert metrics["history"][-1]["validation_accuracy"] > 0.55
    for picture in ("curves", "confusion", "mistakes"):
        assert matplotlib.image.imread(f"runs/train-1/{picture}.png").std() > 0

    nn = torch.nn
    plain = nn.Sequential()
    for name, layer in {
        "conv1": nn.Conv2d(1, 32, 2, padding="same"),
        "relu1": nn.ReLU(),
        "norm1": nn.BatchNorm2d(32, eps=1e-3),
        "pool1": nn.MaxPool2d(2),
        "conv2": nn.Conv2d(32, 64, 2, padding="same"),
        "relu2": nn.ReLU(),
        "pool2": nn.MaxPool2d(2),
        "flatten": nn.Flatten(),
        "dense": nn.Linear(3136, 1024),
        "relu3": nn.ReLU(),
        "norm2": nn.BatchNorm1d(1024, eps=1e-3),
        "logits": nn.Linear(1024, 10),
    }.items():
        plain.add_module(name, layer)
    plain.load_state_dict(torch.load("runs/train-1/weights.pt"))
    images, labels = data.load("sample").test
    with torch.no_grad():
        logits = plain.eval()(images / 255)
    assert float(nn.functional.cross_entropy(logits, labels)) == pytest.approx(metrics["test_loss"], rel=1e-4)
    assert float((logits.argmax(1) == labels).float().mean()) == pytest.approx(metrics["test_accuracy"], abs=2e-3)

    with torch.no_grad():
        model = fastreg.pipeline.load("runs/train-1")
        one_by_one = torch.cat([model(image[None]) for image in images[:8]])
    torch.testing.assert_close(one_by_one, logits[:8], rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("recipe", ["reference", "best"])
def test_every_regularizer_acts_and_leaves_weights_that_the_stock_model_loads(train, toy, recipe):
    common = [*toy, *STOCK, "--recipe", recipe, "--epochs", "1", "--precision", "float32"]
    base = train(*common)
    assert same_weights(base.weights, train(*common).weights)
    flags = ["--input-noise=0.1", "--hidden-noise=0.1", "--weight-noise=0.1", "--dropout=0.3", "--activity=0.1"]
    flags += ["--no-batch-norm", "--precision=bfloat16"]
    if recipe == "reference":  # the rest do not depend on the network
        flags += ["--augment=none", "--l1=0.1", "--l2=0.1", "--weight-decay=1", "--label-smoothing=0.2", "--seed=1"]
        flags += ["--lr=0.01", "--batch-size=8", "--optimizer=muon", "--schedule=one-cycle"]
    for flag in flags:
        changed = train(*common, flag)
        assert not torch.equal(changed.weights["conv2.weight"], base.weights["conv2.weight"]), flag
        stock = build_model(torch.nn, Settings(**changed.metrics["settings"]), (1, 9, 7), 3)
        stock.load_state_dict(changed.weights)


def test_both_implementations_follow_the_same_curve(train, toy):
    common = [*toy, "--dropout", "0", "--augment", "none", "--lr", "1e-3"]
    with fastreg.backend("numba"):  # which --impl torch has to override
        ours, stock = train(*common).metrics, train(*common, *STOCK).metrics
    assert ours["test_loss"] == pytest.approx(stock["test_loss"], rel=1e-2)
    assert ours["history"][1]["train_loss"] == pytest.approx(stock["history"][1]["train_loss"], rel=1e-2)


@pytest.mark.parametrize(("recipe", "shape"), [("reference", (5, 11, 3)), ("best", (3, 13, 6)), ("reference", (1, 1))])
def test_other_images_are_learnt(train, toy, recipe, shape):
    arrays = toy_arrays(shape, classes=2)
    np.savez("own.npz", **{key: array / 255 if key[0] == "x" else np.eye(2)[array] for key, array in arrays.items()})
    flags = ["--data", "own.npz", "--recipe", recipe, "--epochs", "8", "--lr", "0.01", "--augment", "none"]
    assert train(*toy, *STOCK, *flags, "--precision", "float32", "--recalibrate").metrics["test_accuracy"] > 0.9


def test_recalibration_changes_only_the_statistics_and_both_scores_are_reported(train, toy):
    raw, recalibrated = train(*toy, *STOCK, "--no-recalibrate"), train(*toy, *STOCK, "--track-test")
    assert recalibrated.metrics["test_loss_as_trained"] == raw.metrics["test_loss"]
    assert recalibrated.metrics["history"][-1]["test_loss"] == recalibrated.metrics["test_loss"]
    changed = {name for name, tensor in raw.weights.items() if not tensor.equal(recalibrated.weights[name])}
    assert changed == {f"norm{layer}.running_{statistic}" for layer in (1, 2) for statistic in ("mean", "var")}


def test_early_stopping_restores_the_best_epoch_and_never_sees_the_test_set(train, toy, monkeypatch):
    arrays = toy_arrays()
    np.savez("noise.npz", **{**arrays, "y_train": np.random.default_rng(0).permutation(arrays["y_train"])})
    flags = [*toy, *STOCK, "--data", "noise.npz", "--lr", "0.01", "--epochs", "50", "--early-stopping", "2"]
    scored, score = [], scoring.score
    monkeypatch.setattr(scoring, "score", lambda *arguments: scored.append(arguments[2]) or score(*arguments))
    run = train(*flags, "--no-recalibrate")
    losses = [record["validation_loss"] for record in run.metrics["history"]]
    assert scored == ["validation"] * len(losses) + ["test"]
    assert run.metrics["saved_epoch"] == np.argmin(losses) + 1 == len(losses) - 2
    assert "Stopped early" in run.printed
    shorter = train(*flags, "--no-recalibrate", "--epochs", str(run.metrics["saved_epoch"]))
    assert same_weights(run.weights, shorter.weights)


@pytest.mark.parametrize("flags", [["--early-stopping", "2"], []])
def test_statistics_that_lag_do_not_spoil_a_short_run(train, toy, flags):
    flags = [
        "--recipe",
        "best",
        "--precision",
        "float32",
        "--batch-size",
        "32",
        "--epochs",
        "6",
        "--lr",
        "0.03",
        *flags,
    ]
    assert train(*toy, *STOCK, *flags, "--augment", "none").metrics["test_accuracy"] > 0.9


def test_a_rare_class_is_learnt_by_default(train, toy):
    rng, arrays = np.random.default_rng(0), {}
    for split, counts in (("train", (500, 15)), ("test", (100, 100))):
        labels = np.repeat([0, 1], counts)
        brightness = rng.normal(100 + 40 * labels, 20)  # two deviations apart: at best 84% of each class is found
        arrays |= {
            f"x_{split}": brightness[:, None, None] + rng.normal(0, 5, (len(labels), 4, 4)),
            f"y_{split}": labels,
        }
    np.savez("toy.npz", **arrays)
    flags = [*toy, *STOCK, "--batch-size", "64", "--epochs", "4", "--lr", "0.01", "--augment", "none"]
    run, plain = train(*flags), train(*flags, "--no-balance")
    assert "imbalanced" in run.printed and "imbalanced" not in plain.printed
    assert min(row["recall"] for row in run.metrics["report"]["classes"]) > 0.7
    assert plain.metrics["report"]["classes"][1]["recall"] < 0.5

    validation = data.hold_out(data.load("toy.npz").train, 0.1, stratify=True)[1]
    logits = fastreg.pipeline.load(run.path)((validation.images * 255).round().byte())
    weight = 1 / validation.labels.bincount()
    expected = torch.nn.functional.cross_entropy(logits, validation.labels, weight).item()
    assert run.metrics["history"][-1]["validation_loss"] == pytest.approx(expected, rel=0.05)


def test_balanced_classes_train_as_they_do_without_balancing(train, toy):
    assert same_weights(train(*toy, *STOCK).weights, train(*toy, *STOCK, "--no-balance").weights)


def test_the_recorded_runs_keep_their_settings():
    chosen = {"data": "fashion-mnist", "recipe": "best"}
    for name, recipe in RECIPES.items():
        if not recipe.pretrained:
            resolved = resolve(chosen | {"recipe": name, "precision": "float32"}, torch.device("cpu"))
            assert asdict(resolved).items() >= (asdict(recipe) | {"precision": "float32", "stratify": False}).items()
    assert resolve(chosen | {"early_stopping": 2}, torch.device("cpu")).recalibrate


@pytest.mark.parametrize("augment", ["affine", "crop"])
def test_only_fashion_mnist_is_flipped_unasked(toy, augment):
    def flips(**given):
        cpu = torch.device("cpu")
        settings = resolve(given | {"augment": augment, "impl": "torch", "width": 1}, cpu)
        return Trainer(settings, data.load("toy.npz"), Group(cpu)).augment.horizontal_flip

    assert flips() and flips(data="fashion-mnist") and flips(data="toy.npz", flip=True)
    assert not flips(data="toy.npz") and not flips(flip=False)


def test_the_validation_images_are_not_trained_on():
    rows = torch.arange(50)
    kept, held = data.hold_out(data.Split(rows, rows), 0.2)
    assert len(held.labels) == 10
    assert sorted(kept.labels.tolist() + held.labels.tolist()) == rows.tolist()


def test_a_batch_larger_than_the_data_is_all_of_it(train, toy):
    whole, larger = (untimed(train(*toy, *STOCK, "--batch-size", size).metrics) for size in ("64", "1000"))
    assert whole["history"] == larger["history"]
    assert math.isfinite(whole["test_loss"])


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--dropout 1.5", "--dropout must be at least 0 and below 1"),
        ("--lr nan", "--lr must be positive"),
        ("--l1 -1", "--l1 must be"),
        ("--epochs 0", "--epochs must be"),
        ("--seed -1", "--seed must be"),
        ("--batch-size 1", "--batch-size must be"),
        ("--validation 0.999 --no-stratify", "two images a step"),
        ("--early-stopping 2 --validation 0", "needs a --validation"),
        ("--width 1024", "lower --width"),
        ("--model resnet18", "--model must be reference, vgg, whitened or timm/NAME"),
        ("--recipe fast", "set --image-size"),
        ("--device abacus", "--device abacus"),
        ("--device cuda:99", "--device cuda:99"),
        ("--device meta", "--device meta"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(refused, toy, flags, cause):
    assert cause in refused("train", *toy, *flags.split())
    assert not Path("runs").exists()


def test_paths_are_printed_as_they_are(train, toy):
    assert "[bold]:smile:" in train(*toy, *STOCK, out="[bold]:smile:").printed
