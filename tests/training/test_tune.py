import functools
import json
import math
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import fastreg
from benchmarks import tuning as benchmark
from fastreg.tools.tuning import _left_out, verdict
from fastreg.tools.tuning.data import Data
from fastreg.tools.tuning.loop import Loop
from fastreg.tools.tuning.runner import Run, hedged_loss, random_label_losses
from fastreg.tools.tuning.space import OFF, Space
from tests.pipeline.toy import ROOT, SUBPROCESS

optuna = pytest.importorskip("optuna")
QUICK = {"epochs": 2, "trials": 3}


@pytest.fixture(autouse=True)
def _no_kernels():
    with fastreg.backend("torch"):  # they have their own tests, and take long to compile
        yield


def small():
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Dropout(), nn.Linear(8, 2))


def pair(rows=16, seed=0):
    inputs = torch.randn(rows, 4, generator=torch.Generator().manual_seed(seed))
    return inputs, (inputs[:, 0] > 0).long()


def test_it_finds_the_gain_of_a_sparse_regression_and_says_what_mattered(tmp_path):
    inputs = torch.randn(1040, 60)
    targets = inputs[:, :1] + 0.1 * torch.randn(1040, 1)
    train, validation, test = zip(inputs.split([40, 200, 800]), targets.split([40, 200, 800]), strict=True)
    loader = DataLoader(TensorDataset(*train), batch_size=5, shuffle=True)
    result = fastreg.tune(lambda: nn.Linear(60, 1), loader, validation, loss=F.mse_loss, epochs=15, trials=8)

    assert result.helps is True and not result.model.training
    assert result.settings.keys() == {"input_noise", "weight_noise", "weight_decay", "l1", "lr"}
    assert result.effects["l1"].positive
    assert F.mse_loss(result.model(test[0]), test[1]) < 0.7 * min(result.plain_losses)
    assert F.mse_loss(result.model(validation[0]), validation[1]).item() == pytest.approx(min(result.tuned_losses))
    for words in ("best trial helps", "mattered", "Left out mixup: the loss is not", "Left out dropout: the model"):
        assert words in str(result)
    assert len(result.plot(tmp_path / "plot.png").axes) == 3 and (tmp_path / "plot.png").stat().st_size


def test_random_labels_give_no_gain():
    train, validation = ((torch.randn(32, 4), torch.randint(2, (32,))) for _ in range(2))
    result = fastreg.tune(small, train, validation, epochs=3, trials=8)
    assert result.helps is False and result.effects == {}
    assert "no gain" in str(result)
    assert result.settings in (result.winner, result.space.plain)


def test_the_best_of_twenty_equal_settings_usually_leads_and_rarely_helps():
    found = benchmark.count(benchmark.on_equal_settings, 300)
    assert found["winner_leads"] > 240 and found["helps"] <= 300 * verdict.FALSE_ALARMS


def test_overconfidence_on_a_validation_set_without_mistakes_is_no_gain():
    def runs(margin):
        logits = torch.tensor([[margin, 0.0]] * 30)
        losses = F.cross_entropy(logits, torch.zeros(30, dtype=int), reduction="none")
        loss = float(losses.mean())
        return [Run(loss, hedged_loss(loss, [random_label_losses(logits)]), losses)] * verdict.SEEDS

    assert verdict.gain(runs(1), runs(4)).positive
    overconfident = verdict.gain(runs(4), runs(20))
    assert overconfident.mean > 0 and not overconfident.positive


class Images(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(1, 2, 3, bias=False), nn.BatchNorm2d(2), nn.ReLU(), nn.Dropout(), nn.Flatten()
        )
        self.drop_path, self.head = nn.Identity(), nn.LazyLinear(3)

    def forward(self, x):
        return self.head(self.drop_path(self.body(x)))


EVERYTHING = {"augment": 0.5, "input_noise": 0.1, "dropout": 0.2, "drop_path": 0.3, "weight_noise": 0.01}
EVERYTHING |= {"weight_decay": 0.5, "l1": 0.001, "label_smoothing": 0.1, "mixup": 0.4}


def built():
    model = Images()
    model.eval()(torch.zeros(1, 1, 8, 8))
    return model


@pytest.fixture
def images():
    return [(torch.randn(6, 1, 8, 8), torch.arange(6) % 3) for _ in range(3)]


def test_each_regularizer_changes_the_training_and_all_fit_an_image_classifier(images):
    loop = Loop(Images, Data(images, images[0]), nn.CrossEntropyLoss(), 1)
    assert _left_out(loop) == {}
    choices = [{}, {}, *({name: value} for name, value in EVERYTHING.items())]
    plain, again, *others = (loop.train(choice | {"lr": 0.01}, 0) for choice in choices)
    assert plain.loss == again.loss and len({run.loss for run in (plain, *others)}) == 1 + len(EVERYTHING)
    assert plain.model.body[3].p == 0 and loop.loss.label_smoothing == 0
    clean = plain.model.body[0](torch.cat([inputs for inputs, _ in images]))
    assert_close(plain.model.body[1].running_mean, clean.mean((0, 2, 3)))


@pytest.mark.parametrize("choice", [EVERYTHING, {}], ids=["everything", "nothing"])
def test_the_printed_lines_train_the_same_model(images, choice):
    inputs, labels = images[0]
    loop, choice = Loop(built, Data(images, images[:1]), F.cross_entropy, 3), choice | {"lr": 0.01}
    names = {"torch": torch, "fastreg": fastreg, "make_model": built, "loader": images}
    names["validation_loss"] = lambda model: F.cross_entropy(model(inputs), labels)
    torch.manual_seed(7)
    exec(loop.lines(choice), names)
    assert_close(names["model"].state_dict(), loop.train(choice, 7).model.state_dict(), rtol=1e-3, atol=1e-3)


def test_tokens_and_masks_leave_out_what_cannot_apply():
    tokens = torch.randint(5, (8, 1)), torch.arange(8) % 2
    loop = Loop(lambda: nn.Sequential(nn.Embedding(5, 2), nn.Flatten()), Data(tokens, tokens), F.cross_entropy, 1)
    assert _left_out(loop).keys() == {"dropout", "drop_path", "input_noise", "mixup", "augment"}
    masks = torch.randn(4, 1, 8, 8), torch.randint(2, (4, 8, 8))
    loop = Loop(lambda: nn.Conv2d(1, 2, 1), Data(masks, masks), F.cross_entropy, 1)
    assert _left_out(loop).keys() == {"dropout", "drop_path", "mixup", "augment"}


@given(st.integers(2, 70), st.integers(1, 40))
def test_each_examples_loss_is_found_in_one_order_from_a_shuffling_loader(rows, batch):
    inputs, labels = pair(rows)
    loader = DataLoader(TensorDataset(inputs, labels), batch_size=batch, shuffle=True)
    loop = Loop(small, Data(pair(), loader), F.cross_entropy, 1)
    model = loop.example.eval()
    expected = F.cross_entropy(model(inputs), labels, reduction="none").detach().double()
    assert_close(loop._losses(model).sort()[0], expected.sort()[0], atol=1e-4, rtol=0)
    assert torch.equal(loop._losses(model), loop._losses(model))
    assert loop._assess(model)[0] == pytest.approx(float(expected.mean()), abs=1e-6)


@given(st.floats(OFF, 1), st.floats(1e-3, 1e3))
def test_settings_are_off_or_in_range_and_follow_the_scale_of_the_inputs(strength, spread):
    space = Space.build({}, 1e-3, 100, spread, [torch.ones(3, 3)], 1.0)
    choice = space.choice(dict.fromkeys([*space.ranges, "lr"], strength))
    if strength <= 0:
        assert choice == space.plain
    else:
        assert all(0.95 * low <= choice[name] <= 1.05 * high for name, (low, high) in space.ranges.items())
        assert 0.09 < choice["input_noise"] / spread < 0.85


def test_a_seed_repeats_and_the_callers_random_state_stays():
    before = torch.get_rng_state()
    first, second, other = (fastreg.tune(small, pair(), pair(seed=1), **QUICK, seed=seed) for seed in (0, 0, 1))
    assert str(first) == str(second) != str(other)
    assert torch.equal(torch.get_rng_state(), before)


def test_seeds_differ_even_if_make_model_sets_its_own():
    loader = DataLoader(TensorDataset(*pair()), batch_size=4, shuffle=True)
    result = fastreg.tune(lambda: torch.manual_seed(0) and small(), loader, pair(), epochs=1, trials=1)
    assert len(set(result.plain_losses)) == verdict.SEEDS


class BreaksUnderDropout(nn.Sequential):
    def forward(self, x):
        return super().forward(x) * (math.nan if self[2].p and self.training else 1)


def test_a_diverged_trial_is_recorded_and_the_search_goes_on():
    result = fastreg.tune(lambda: BreaksUnderDropout(*small()), pair(), pair(), epochs=2, trials=9)
    assert [trial.diverged for trial in result.trials] == [trial.settings["dropout"] > 0 for trial in result.trials]
    assert len(result.trials) == 9 and result.settings["dropout"] == 0
    assert f"{sum(trial.diverged for trial in result.trials)} diverged" in str(result)
    assert "diverged" in [text.get_text() for text in result.plot().axes[0].texts]
    with pytest.raises(RuntimeError, match="at every learning rate"):
        fastreg.tune(small, pair(), pair(), loss=lambda outputs, _: outputs.sum() * math.nan, **QUICK)


def test_bad_trials_are_pruned():
    assert any(trial.pruned for trial in fastreg.tune(small, pair(), pair(), epochs=4, trials=12).trials)


@pytest.mark.parametrize("form", ["path", "url"])
def test_a_killed_search_resumes_and_other_data_starts_anew(tmp_path, form):
    storage, built = tmp_path / "search.log" if form == "path" else f"sqlite:///{tmp_path}/search.db", []

    def counted(limit=None):
        built.append(None)
        if len(built) == limit:
            raise KeyboardInterrupt
        return small()

    tune = functools.partial(fastreg.tune, train=pair(), validation=pair(), epochs=1, trials=8, storage=storage)
    with pytest.raises(KeyboardInterrupt):
        tune(lambda: counted(limit=2 + 5 + 7))  # two to inspect, five learning rates, and the seventh trial
    built.clear()
    result = tune(counted)
    assert len(built) == 2 + 2 + 2 * verdict.SEEDS + verdict.FEWER_SEEDS * len(result.effects)
    assert len({str(trial.settings) for trial in result.trials}) == 8
    assert len(tune(small, train=pair(seed=2), trials=1).trials) == 1


def test_a_second_worker_shares_the_trials(tmp_path):
    tune = functools.partial(fastreg.tune, train=pair(), validation=pair(), epochs=1, storage=tmp_path / "search.log")
    calls, theirs = iter(range(1000)), []

    def joined_during_a_trial():
        if next(calls) == 2 + 5 + 1:
            theirs.extend(tune(small, trials=7).trials)
        return small()

    ours = tune(joined_during_a_trial, trials=9).trials
    assert len(theirs) == 7 and all(trial in ours for trial in theirs)
    assert len({str(trial.settings) for trial in ours}) == 9


SHARED, (X, Y) = small(), pair()


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"make_model": SHARED}, TypeError, "function that builds"),
        ({"make_model": lambda: SHARED}, ValueError, "new model at each call"),
        ({"make_model": lambda: None}, TypeError, "returned NoneType"),
        ({"make_model": nn.ReLU}, ValueError, "no parameters"),
        ({"train": iter([(X, Y)])}, TypeError, "used up"),
        ({"train": X}, TypeError, "pair of tensors"),
        ({"train": (X.numpy(), Y.numpy())}, TypeError, "pair of tensors"),
        ({"train": (X, Y[1:])}, ValueError, r"train has inputs of shape \[16, 4\] for targets of \[15\]"),
        ({"validation": (X[:0], Y[:0])}, ValueError, "validation needs at least 2"),
        ({"validation": (X / 0, Y)}, ValueError, "validation holds NaN"),
        ({"loss": nn.CrossEntropyLoss(reduction="none")}, ValueError, "one number"),
        ({"make_model": lambda: nn.Linear(4, 1), "loss": F.mse_loss}, ValueError, "shape of the model's output"),
        ({"trials": 0}, ValueError, "trials has to be at least 1"),
        ({"epochs": 2.5}, TypeError, "integer"),
    ],
)
def test_bad_input_is_refused_before_anything_is_stored(tmp_path, changes, error, message):
    arguments = {"make_model": small, "train": (X, Y), "validation": (X, Y), "storage": tmp_path / "search.log"}
    with pytest.raises(error, match=message):
        fastreg.tune(**arguments | changes)
    assert list(tmp_path.iterdir()) == []


def test_optuna_is_imported_only_on_use_and_its_absence_is_explained(monkeypatch):
    code = "import sys, fastreg; assert not {'optuna', 'matplotlib'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], env=SUBPROCESS, check=True)
    monkeypatch.setitem(sys.modules, "optuna", None)
    with pytest.raises(ImportError, match="pip install optuna"):
        fastreg.tune(small, pair(), pair())


def test_the_published_table_is_the_records():
    record, page = json.loads(benchmark.RECORD.read_bytes()), (ROOT / "docs" / "tuning.md").read_text(encoding="utf-8")
    assert len(record["rows"]) == sum(splits for *_, splits in benchmark.TASKS.values())
    assert [line for line in benchmark.table(record["rows"]) if line not in page] == []
