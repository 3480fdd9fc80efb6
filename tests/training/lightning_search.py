"""Seeded combinations of the Trainer's options: python -m tests.training.lightning_search COUNT SEED [PROCESSES]

Two things have to hold. The weights at the end give the best metric that was logged, and a run that resumes from a
checkpoint ends as the unbroken one did.
"""

import logging
import os
import random
import sys
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path

import lightning
import torch
import torch.distributed as dist
from lightning.pytorch import callbacks
from torch.utils.data import DataLoader

from fastreg.training import GL, PQ
from fastreg.training.lightning import EarlyStopping, Recalibrate

DATA = 2 * torch.randn(8, 2, generator=torch.Generator().manual_seed(0)) + 1
BATCHES = 3  # in an epoch
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}


@dataclass
class Case:
    seed: int
    schedule: dict
    limits: dict
    sanity_steps: int
    optimization: str
    averaging: str | None
    recalibrates: bool
    rule: dict
    saves_at: str = "on_validation_end"


def draw(seed):
    choice = random.Random(seed).choice
    schedules = [
        {},
        {},
        {"val_check_interval": 1},
        {"val_check_interval": 2},
        {"check_val_every_n_epoch": 2},
        {"check_val_every_n_epoch": None, "val_check_interval": 4},
    ]
    return Case(
        seed,
        choice(schedules),
        choice([{}, {}, {"min_epochs": 5}, {"min_steps": 11}, {"max_epochs": 4}]),
        choice([0, 2]),
        choice(["automatic", "automatic", "manual", "raw"]),
        choice([None, "steps", "epochs", "by hand"]),
        choice([False, True]),
        choice([{"patience": 1}, {"patience": 2}, {"criterion": GL(20)}, {"criterion": PQ(0.01, strip=2)}]),
        choice(["on_validation_end", "on_train_epoch_end"]),
    )


class Drifting(lightning.LightningModule):
    """Chases a wandering target, so the metric has plateaus and recoveries. No step depends on the loader."""

    def __init__(self, seed=0, optimization="automatic"):
        super().__init__()
        torch.manual_seed(seed)
        self.layers = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2), torch.nn.Linear(2, 1))
        self.offsets = torch.randn(40).repeat_interleave(2)
        self.register_buffer("steps", torch.tensor(0))
        self.automatic_optimization, self.raw = optimization == "automatic", optimization == "raw"
        self.metrics, self.last_step = [], None

    def forward(self, x):
        return self.layers(x).squeeze(1)

    def loss(self, offset=0):
        return (self(DATA) - DATA[:, 0] - offset).square().mean()

    def training_step(self, _):
        self.steps += 1
        self.last_step = int(self.steps)
        loss = self.loss(3 * self.offsets[self.steps] + self.global_rank)
        # Lightning's own mean of an epoch is wrong after a resume in the middle of it.
        whole_epochs = isinstance(self.trainer.val_check_interval, float)
        self.log("train_loss", loss, on_step=not whole_epochs, on_epoch=whole_epochs, batch_size=1)
        if self.automatic_optimization:
            return loss
        optimizer = self.optimizers(use_pl_optimizer=not self.raw)
        optimizer.zero_grad()
        self.manual_backward(loss)
        optimizer.step()

    def validation_step(self, _):
        metric = self.loss(self.global_rank)
        self.log("metric", metric, batch_size=1)
        if not self.trainer.sanity_checking:
            self.metrics.append(float(metric))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)


class EpochAverage(callbacks.WeightAveraging):
    def should_update(self, step_idx=None, epoch_idx=None):
        return epoch_idx is not None


class Shrinking(callbacks.Callback):
    """Stands for the many hand-written averages: it validates other weights, and leaves them in at the end."""

    def on_validation_start(self, trainer, module):
        module.layers[0].weight.data *= 0.5

    def on_validation_end(self, trainer, module):
        module.layers[0].weight.data *= 2

    on_train_end = on_validation_start


class Saver(callbacks.Checkpoint):
    """Keeps every checkpoint, also where `global_step` stays 0 and `ModelCheckpoint` would save none."""

    def __init__(self, folder, hook):
        self.folder, self.paths = folder, []
        setattr(self, hook, self.save)

    def save(self, trainer, _):
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self.paths.append(Path(self.folder, f"{len(self.paths)}.ckpt"))
            trainer.save_checkpoint(self.paths[-1])


def fit(case, processes, *others, resume=None):
    task = Drifting(case.seed, case.optimization)
    averages = {"steps": lambda: callbacks.EMAWeightAveraging(decay=0.6), "epochs": EpochAverage, "by hand": Shrinking}
    chosen = [EarlyStopping("metric", train_loss="train_loss" if "PQ" in str(case.rule) else None, **case.rule)]
    chosen += [averages[case.averaging]()] if case.averaging else []
    chosen += [Recalibrate([DATA])] if case.recalibrates else []
    random.Random(case.seed).shuffle(chosen)
    options = {"max_epochs": 8, "num_sanity_val_steps": case.sanity_steps, **case.schedule, **case.limits, **QUIET}
    if processes > 1:
        options |= {"devices": processes, "strategy": "ddp", "use_distributed_sampler": False}
    trainer = lightning.Trainer(callbacks=[*chosen, *others], enable_checkpointing=bool(others), **options)
    trainer.fit(task, DataLoader(range(BATCHES)), DataLoader([0]), ckpt_path=resume)
    return trainer, task


def check(case, folder, processes=1, resumes=2):
    saver = Saver(folder, case.saves_at)
    trainer, task = fit(case, processes, saver)
    with torch.no_grad():
        assert float(task.eval().loss()) == min(trainer.strategy.broadcast(task.metrics)), case
    if case.recalibrates:
        torch.testing.assert_close(task.layers[1].running_mean, task.layers[0](DATA).mean(0), msg=str(case))
    stopping = trainer.early_stopping_callback
    assert stopping.stopper.epoch == len(task.metrics), case
    paths = trainer.strategy.broadcast(saver.paths)
    for path in random.Random(case.seed).sample(paths, min(resumes, len(paths))):
        other, resumed = fit(case, processes, resume=path)
        where = f"{case}, from {path.name} of {len(paths)}"
        assert resumed.last_step in (None, task.last_step), where
        assert other.early_stopping_callback.stopper.epoch == stopping.stopper.epoch, where
        assert other.early_stopping_callback.stopped_epoch == stopping.stopped_epoch, where
        torch.testing.assert_close(resumed.state_dict(), task.state_dict(), rtol=0, atol=0, msg=where)


def search(rank, processes, folder, seeds):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    if processes > 1:
        os.environ["LOCAL_RANK"] = str(rank)  # so that Lightning starts no processes of its own
        dist.init_process_group("gloo", store=dist.FileStore(f"{folder}/store"), rank=rank, world_size=processes)
    for seed in seeds:
        check(draw(seed), folder, processes)


def main(count, first_seed, processes=1):
    with tempfile.TemporaryDirectory() as folder:
        arguments = processes, folder, range(first_seed, first_seed + count)
        torch.multiprocessing.start_processes(search, arguments, processes, start_method="fork")
    print(f"{count} cases hold")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
