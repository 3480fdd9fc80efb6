import errno
import io
import json
import os
import signal
import subprocess
import sys
import zipfile
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from fastreg.cli import main
from fastreg.pipeline import data, folder
from fastreg.pipeline.data.scale import Levels
from fastreg.pipeline.trainer import Trainer
from tests.pipeline.toy import SUBPROCESS, same_weights, toy_arrays, untimed

STOCK = ["--impl", "torch"]
EVERYTHING = ["--input-noise=.1", "--hidden-noise=.1", "--weight-noise=.01", "--l1=1e-4", "--activity=1e-4"]


def interrupt_at(monkeypatch, owner, name, call):
    """Press Ctrl-C as the given call of a function starts."""
    calls, original = iter(range(1, 10**6)), getattr(owner, name)

    def interrupting(*arguments):
        if next(calls) == call:
            raise KeyboardInterrupt
        return original(*arguments)

    monkeypatch.setattr(owner, name, interrupting)


def assert_same_run(first, second):
    assert same_weights(first.weights, second.weights)
    assert untimed(first.metrics) == untimed(second.metrics)


@pytest.mark.parametrize("write", range(1, 9))  # three checkpoints, three pictures, the weights, the metrics
def test_an_interruption_in_any_write_changes_nothing(train, toy, monkeypatch, capsys, write):
    unbroken = train(*toy, *STOCK)
    interrupt_at(monkeypatch, os, "fsync", write)
    assert main(["train", *toy, *STOCK, "--out", "my run"]) == 130
    assert "continue with --resume --out 'my run'" in capsys.readouterr().err
    assert_same_run(train(*toy, *STOCK, "--resume", out="my run"), unbroken)


@pytest.mark.parametrize(
    "flags", [[], [*STOCK, *EVERYTHING, "--early-stopping", "1", "--lr", "0.05"], [*STOCK, "--recipe", "best"]]
)
def test_resuming_from_the_middle_of_an_epoch_needs_no_flags(train, toy, monkeypatch, flags):
    flags = [*toy, *flags, "--epochs", "4"]
    unbroken = train(*flags)
    interrupt_at(monkeypatch, Trainer, "_backward", 7)
    assert main(["train", *flags, "--out", "broken"]) == 130
    resumed = train("--resume", "--device", "cpu", out="broken")
    assert "Resuming after epoch 1." in resumed.printed
    assert_same_run(resumed, unbroken)


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_a_killed_process_holds_its_folder_only_while_it_lives(train, toy, refused):
    flags = [*toy, "--epochs", "12"]
    command = [sys.executable, "-m", "fastreg", "train", *flags, "--out", "killed"]
    threads = {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    with subprocess.Popen(command, env=SUBPROCESS | threads, stdout=subprocess.PIPE) as process:
        try:
            assert any(line.startswith(b"Epoch 2") for line in process.stdout)
            process.send_signal(signal.SIGSTOP)
            assert "in use by another run" in refused("train", *flags, "--out", "killed", "--resume")
        finally:
            process.kill()
    assert_same_run(train(*flags, "--resume", out="killed"), train(*flags))


def test_a_full_disk_names_the_file_and_leaves_nothing_behind(train, toy, refused, monkeypatch):
    calls, fsync = iter(range(99)), os.fsync

    def filling(descriptor):
        if next(calls) == 2:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", filling)
    line = refused("train", *toy, *STOCK, "--out", "full")
    assert str(Path("full/checkpoint.pt")) in line and os.strerror(errno.ENOSPC) in line
    assert not list(Path("full").glob("*.partial"))
    assert "Resuming after epoch 1." in train("--resume", out="full").printed


@pytest.mark.parametrize(
    ("pixels", "scales"),
    [
        ({"x_train": lambda x: x // 128, "x_test": lambda x: x // 128}, (1 / 255, 1 / 255)),
        ({"x_test": lambda x: x / 255}, (1 / 255, 1)),
    ],
)
def test_a_run_of_format_1_goes_on_with_the_scales_and_flips_that_it_began_with(
    train, toy, monkeypatch, pixels, scales
):
    np.savez("toy.npz", **{key: pixels.get(key, np.asarray)(array) for key, array in toy_arrays().items()})
    with monkeypatch.context() as patch:
        patch.setattr(data, "assemble", partial(data.assemble, levels=tuple(map(Levels, scales))))
        unbroken = train(*toy, *STOCK, "--flip", "--no-stratify")
        interrupt_at(patch, Trainer, "run_epoch", 2)
        assert main(["train", *toy, *STOCK, "--flip", "--no-stratify", "--out", "old"]) == 130
    state = torch.load("old/checkpoint.pt") | {"format": 1}
    del state["scales"], state["black"], state["deep_files"]
    for newer in ("flip", "image_size", "average_flips", "average_shifts", "stratify"):
        del state["settings"][newer]
    torch.save(state, "old/checkpoint.pt")
    for _ in range(2):  # the second time from today's format
        Path("old/metrics.json").unlink(missing_ok=True)
        assert_same_run(train("--resume", "--flip", out="old"), unbroken)
    assert torch.load("old/checkpoint.pt")["format"] == folder.FORMAT


def test_no_run_overwrites_another(train, toy, refused):
    first = train(*toy, *STOCK)
    before = {path: path.read_bytes() for path in first.path.glob("[!.]*")}
    assert "already holds a run" in refused("train", *toy, *STOCK, "--seed", "1", "--out", first.path)
    assert train("--resume", out=first.path).metrics == first.metrics
    (checkpoint := first.path / "checkpoint.pt").unlink()
    assert "already holds a run" in refused("train", *toy, *STOCK, "--resume", "--out", first.path)
    assert all(path.read_bytes() == content for path, content in before.items() if path != checkpoint)


def test_default_folders_are_numbered_and_the_newest_resumes(toy, monkeypatch):
    Path("runs/train-9").mkdir(parents=True)
    Path("runs/train-notes").mkdir()
    interrupt_at(monkeypatch, Trainer, "run_epoch", 2)
    assert main(["train", *toy, *STOCK]) == 130
    assert main(["train", "--resume"]) == 0
    assert len(json.loads(Path("runs/train-10/metrics.json").read_text())["history"]) == 2
    monkeypatch.setattr(folder, "newest_default", lambda command: 8)  # as if two runs had started since it looked
    assert folder.new_default("train") == Path("runs/train-11")


def test_a_run_resumes_only_as_it_was_started(train, toy, refused):
    run = train(*toy, *STOCK)
    resume = ["train", "--resume", "--out", run.path]
    assert "started with --lr 0.0001" in refused(*resume, "--lr", "0.1")
    Path("toy.npz").rename("moved.npz")
    train("--resume", "--data", "moved.npz", out=run.path)
    np.savez("toy.npz", **toy_arrays(sizes=(64, 25)))
    assert "no longer holds the data" in refused(*resume)


def test_an_unreadable_checkpoint_is_refused_and_left_alone(train, toy, refused):
    path = train(*toy, *STOCK).path / "checkpoint.pt"
    good, state = path.read_bytes(), torch.load(path)
    weights = good.index(state["model"]["dense.weight"].numpy().tobytes())
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(emptied := io.BytesIO(), "w") as target:
        for name in source.namelist():  # whole as an archive, but the unpickler's error has no message
            target.writestr(name, b"" if name.endswith("data.pkl") else source.read(name))
    for content in (good[:-100], good[:weights] + bytes(8) + good[weights + 8 :], emptied.getvalue()):
        path.write_bytes(content)
        assert "checkpoint.pt is damaged" in refused("train", "--resume", "--out", path.parent)
        assert path.read_bytes() == content
    torch.save({**state, "format": 99}, path)
    assert "has checkpoint format 99" in refused("train", "--resume", "--out", path.parent)
    torch.save({**state, "processes": 2}, path)
    assert "used 2 processes" in refused("train", "--resume", "--out", path.parent)


@pytest.mark.parametrize(("step", "cause"), [(6, "the loss became NaN"), (8, "the weights became NaN")])
def test_divergence_keeps_the_last_good_checkpoint(train, toy, refused, monkeypatch, step, cause):
    toy = [*toy, "--validation", "0"]  # four steps an epoch
    good, calls, backward = train(*toy, *STOCK, "--epochs", "1", "--no-recalibrate"), iter(range(99)), Trainer._backward

    def poisoned(trainer, indices):
        measured = backward(trainer, indices)
        if next(calls) == step:
            trainer.model.conv1.weight.grad.fill_(torch.nan)
        return measured

    monkeypatch.setattr(Trainer, "_backward", poisoned)
    line = refused("train", *toy, *STOCK, "--out", "diverged")
    assert cause in line
    assert "keeps the state of epoch 1" in line
    assert same_weights(torch.load("diverged/checkpoint.pt")["model"], good.weights)
    assert not Path("diverged/metrics.json").exists()


@pytest.mark.parametrize("scoring", ["--recalibrate", "--no-recalibrate"])
def test_finite_weights_that_overflow_are_not_reported(toy, refused, scoring):
    flags = [*toy, *STOCK, "--lr", "1e30", "--batch-size", "64", "--epochs", "1", scoring]
    assert "try a lower --lr" in refused("train", *flags, "--out", "overflow")
    assert not Path("overflow/weights.pt").exists()
