import sys
from dataclasses import replace

import pytest
import torch
from torch.utils.data import DataLoader

import fastreg
from fastreg.training import PQ
from tests.compat.processes import finish, start

lightning = pytest.importorskip("lightning")

from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint  # noqa: E402

from fastreg.training.lightning import EarlyStopping, Recalibrate  # noqa: E402
from tests.training import lightning_search as search  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")

DATA = 3 * torch.randn(8, 2, generator=torch.Generator().manual_seed(0)) + 5
METRICS = [5, 4, 2, 3, 2.5, 6, 1, 1, 1, 1]  # each for `every` steps, of which an epoch has four


class Task(lightning.LightningModule):
    def __init__(self, every=4):
        super().__init__()
        self.dropout, self.norm, self.frozen = torch.nn.Dropout(), torch.nn.BatchNorm1d(2), torch.nn.BatchNorm1d(2)
        self.frozen.eval()
        self.register_buffer("steps", torch.tensor(0))
        self.every, self.means = every, []

    def forward(self, x):
        return self.frozen(self.norm(self.dropout(x)))

    def metric(self):
        return float(METRICS[int(self.steps) // self.every - 1])

    def training_step(self, x):
        self.steps += 1
        self.log(
            "running", float(METRICS[(int(self.steps) - 1) // self.every]), on_step=False, on_epoch=True, batch_size=1
        )
        self.log("train_loss", float(self.steps), on_step=False, on_epoch=True, batch_size=1)
        return self(x).square().mean()

    def validation_step(self, x):
        self.means.append(self.norm.running_mean.clone())
        self.log("loss", self.metric(), batch_size=1)

    def on_train_epoch_end(self):
        self.log("late", self.metric())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.fixture
def fit(tmp_path):
    def fit(task, *callbacks, validates=True, resume=None, saves_late=None, **options):
        saver = ModelCheckpoint(
            tmp_path, "{step}", save_top_k=-1, enable_version_counter=False, save_on_train_epoch_end=saves_late
        )
        options = {"max_epochs": 9, **search.QUIET, **options}
        trainer = lightning.Trainer(callbacks=[saver, *callbacks], **options)
        resume = resume and tmp_path / f"step={resume}.ckpt"
        trainer.fit(task, DataLoader(DATA, 2), DataLoader(DATA, 8) if validates else None, ckpt_path=resume)
        return trainer

    return fit


@pytest.mark.parametrize(
    ("monitor", "every", "options"),
    [
        ("loss", 4, {}),
        ("loss", 2, {"val_check_interval": 2}),
        ("loss", 8, {"check_val_every_n_epoch": 2, "max_epochs": 20}),
        ("loss", 12, {"check_val_every_n_epoch": 3, "max_epochs": 30, "num_sanity_val_steps": 0}),
        ("loss", 4, {"saves_late": False}),
        ("late", 4, {"validates": False}),
        ("late", 4, {"saves_late": False}),
        ("late", 8, {"check_val_every_n_epoch": 2, "max_epochs": 20}),
        ("running", 4, {"saves_late": False}),
    ],
)
def test_it_stops_restores_the_best_weights_and_resumes_from_any_checkpoint(fit, monitor, every, options):
    for resume in (None, 2 * every, 3 * every, 4 * every, 5 * every):
        task, stopping = Task(every), EarlyStopping(monitor, patience=2)
        trainer = fit(task, stopping, resume=resume, **options)
        assert (trainer.global_step, task.steps) == (5 * every, 3 * every), resume
        assert (stopping.stopper.epoch, stopping.stopper.best, stopping.stopper.best_epoch) == (5, 2, 2)


@pytest.mark.parametrize("seed", range(16))
def test_a_sample_of_the_search(seed, tmp_path):
    search.check(search.draw(seed), tmp_path)


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
def test_the_search_in_two_processes():
    assert "4 cases hold" in finish(start("-m", search.__name__, 4, 16, 2, GLOO_SOCKET_IFNAME="lo"))


@pytest.mark.parametrize(
    "changes",
    [
        {"optimization": "raw"},
        {"averaging": "steps"},
        {"averaging": "steps", "seed": 1},  # the callbacks in the other order
        {"averaging": "epochs", "recalibrates": True},
        {"rule": {"criterion": PQ(0.01, strip=2)}},
        {"limits": {"max_epochs": 2}, "saves_at": "on_train_epoch_end"},
    ],
    ids=str,
)
def test_a_run_ends_with_the_weights_that_scored_best(changes, tmp_path):
    search.check(
        replace(search.Case(0, {}, {}, 0, "automatic", None, False, {"patience": 2}), **changes), tmp_path, 1, 8
    )


def test_the_trainer_goes_on_using_the_best_average(fit, tmp_path):
    task = search.Drifting()
    trainer = fit(task, EarlyStopping("metric", patience=2), EMAWeightAveraging(decay=0.6), Recalibrate([DATA]))
    best = min(task.metrics)
    assert best < task.metrics[-1] and trainer.validate(task, DataLoader([0]), verbose=False)[0]["metric"] == best
    trainer.save_checkpoint(tmp_path / "final.ckpt")
    torch.testing.assert_close(torch.load(tmp_path / "final.ckpt")["state_dict"], task.state_dict())


@pytest.mark.parametrize("validates", [True, False])
def test_checkpoints_and_the_final_model_have_the_statistics_of_the_average(fit, validates, tmp_path):
    task = search.Drifting()
    fit(task, Recalibrate([DATA]), search.EpochAverage(), validates=validates, max_epochs=3)
    for state in (task.state_dict(), torch.load(tmp_path / "step=8.ckpt")["state_dict"]):
        expected = state["layers.0.weight"] @ DATA.mean(0) + state["layers.0.bias"]
        torch.testing.assert_close(state["layers.1.running_mean"], expected)


def test_a_training_metric_keeps_the_average_that_its_checkpoint_has(fit, tmp_path):
    fit(task := Task(), EarlyStopping("running", patience=2), EMAWeightAveraging(decay=0.6), validates=False)
    torch.testing.assert_close(torch.load(tmp_path / "step=12.ckpt")["state_dict"], task.state_dict())


def test_an_epochs_metric_is_not_credited_to_later_weights(fit):
    stopping = EarlyStopping("late", patience=9)
    fit(task := Task(), stopping, check_val_every_n_epoch=None, val_check_interval=10, max_epochs=3)
    assert (stopping.best_score, task.steps) == (2, 12)


@pytest.mark.parametrize("same_module", [False, True])
def test_each_fold_starts_afresh(fit, same_module):
    stopping = EarlyStopping("loss", patience=2)
    fit(task := Task(), stopping)
    task = task if same_module else Task()
    task.steps.zero_()
    fit(task, stopping, max_epochs=2)
    assert (task.steps, stopping.best_score, stopping.stopped_epoch) == (8, 4, 0)


def test_a_trainer_that_goes_on_keeps_the_progress(fit):
    trainer = fit(task := Task(), stopping := EarlyStopping("loss", patience=2), max_epochs=3)
    trainer.fit_loop.max_epochs = 9
    trainer.fit(task, DataLoader(DATA, 2), DataLoader(DATA, 8))
    assert (task.steps, stopping.stopper.epoch) == (12, 5)


def test_a_stop_that_waits_for_min_epochs_survives_a_recovery_and_a_resume(fit):
    for resume in (None, 20, 28):
        trainer = fit(task := Task(), EarlyStopping("loss", patience=2), min_epochs=8, max_epochs=10, resume=resume)
        assert (trainer.global_step, task.steps) == (32, 28)


def test_it_has_the_attributes_of_lightnings_callback(fit):
    ours, theirs = EarlyStopping("loss", patience=2), lightning.pytorch.callbacks.EarlyStopping("loss", patience=2)
    names = {name for name in vars(theirs) if name[0] != "_"} - {"check_finite", "stopping_reason_message"}
    assert all(getattr(ours, name) == getattr(theirs, name) for name in names)
    fit(Task(), ours, theirs)
    assert all(getattr(ours, name) == getattr(theirs, name) for name in names)
    assert (ours.stopped_epoch, ours.best_score, ours.wait_count) == (4, 2, 2)


@pytest.mark.parametrize("step", [16, 20])
def test_a_checkpoint_of_the_last_release_resumes(fit, step, tmp_path):
    fit(Task(), stopping := EarlyStopping("loss", patience=2))
    checkpoint = torch.load(tmp_path / f"step={step}.ckpt")
    states = checkpoint["callbacks"]
    old = {"stopper": states.pop(stopping.state_key)["stopper"], "reported_step": step}
    states["fastreg.EarlyStopping{'monitor': 'loss'}"] = old
    torch.save(checkpoint, tmp_path / f"step={step}.ckpt")
    assert fit(task := Task(), EarlyStopping("loss", patience=2), resume=step).global_step == 20 and task.steps == 12


def test_a_stopped_run_goes_on_with_more_patience(fit):
    fit(task := Task(), EarlyStopping("loss", patience=2, restore_best=False))
    assert task.steps == 20
    fit(task := Task(), EarlyStopping("loss", patience=4), resume=20)
    assert task.steps == 28


def test_pq_gets_each_epochs_own_training_loss(fit):
    with pytest.raises(ValueError, match="needs train_loss"):
        EarlyStopping("loss", criterion=PQ(0.1))
    stopping = EarlyStopping("loss", train_loss="train_loss", criterion=PQ(0.1, strip=2))
    assert fit(Task(), stopping).global_step == 16
    assert stopping.stopper.state_dict()["train_losses"] == [2.5, 6.5, 10.5, 14.5]


def test_a_metric_that_is_not_logged(fit):
    with pytest.raises(RuntimeError, match="needs the metric 'los', but the module has logged .*loss"):
        fit(Task(), EarlyStopping("los"))


@pytest.mark.parametrize("validates", [True, False])
def test_validation_and_checkpoints_see_fresh_statistics_and_frozen_layers_stay(fit, validates, tmp_path):
    class Scaled(Task):
        def on_before_batch_transfer(self, x, _):
            return x + 1

        def on_after_batch_transfer(self, x, _):
            return x * 2

    task, expected = Scaled(), 2 * (DATA.mean(0) + 1)
    fit(task, Recalibrate(DATA.split(4)), validates=validates, max_steps=10, num_sanity_val_steps=0)
    saved = torch.load(tmp_path / "step=4.ckpt", weights_only=True)["state_dict"]["norm.running_mean"]
    assert len(task.means) >= 2 * validates
    for mean in (saved, *task.means, task.norm.running_mean):
        torch.testing.assert_close(mean, expected)
    assert not task.frozen.running_mean.any() and not task.frozen.training and task.dropout.training


def test_both_callbacks_with_a_call_in_the_trainers_precision(fit):
    task, batches = Task(), [{"x": x} for x in DATA.split(4)]
    recalibrating = Recalibrate(batches, lambda module, batch: module(batch["x"]))
    fit(task, EarlyStopping("loss", patience=2), recalibrating, precision="64-true")
    assert task.steps == 12
    torch.testing.assert_close(task.norm.running_mean, DATA.double().mean(0))


def test_batches_that_can_be_read_only_once_are_refused():
    with pytest.raises(TypeError, match="cannot be an iterator"):
        Recalibrate(iter(DATA))


def test_the_options_are_those_of_the_plain_class():
    assert vars(EarlyStopping("loss", patience=3, mode="max").stopper) == vars(fastreg.EarlyStopping(3, mode="max"))
