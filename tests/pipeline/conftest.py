import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from fastreg.cli import main
from fastreg.pipeline import plots
from tests.pipeline.toy import DRAWINGS, toy_arrays


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _no_pictures(request, monkeypatch):
    """Drawing takes longer than a toy run trains. A test that looks at the pictures asks for the `pictures` fixture."""
    if "pictures" not in request.fixturenames:
        for name in DRAWINGS:
            monkeypatch.setattr(plots, name, lambda *_: b"")


@pytest.fixture
def pictures():
    pass


@pytest.fixture
def toy(tmp_path):
    """The flags of a run that takes a moment."""
    np.savez(tmp_path / "toy.npz", **toy_arrays())
    return [
        "--data",
        str(tmp_path / "toy.npz"),
        "--width",
        "4",
        "--batch-size",
        "16",
        "--epochs",
        "2",
        "--device",
        "cpu",
    ]


@pytest.fixture
def train(tmp_path, capsys):
    """Runs `fastreg train`, which has to succeed, and returns what it wrote."""

    def run(*flags, out=None):
        out = tmp_path / (out or f"run-{len(list(tmp_path.iterdir()))}")
        assert main(["train", *flags, "--out", str(out)]) == 0, capsys.readouterr().err
        metrics = json.loads((out / "metrics.json").read_text())
        weights = torch.load(out / "weights.pt")
        return SimpleNamespace(path=out, metrics=metrics, weights=weights, printed=capsys.readouterr().out)

    return run


@pytest.fixture
def refused(capsys):
    """Runs a command, which has to fail with one line, and returns that line."""

    def run(*arguments):
        assert main(list(map(str, arguments))) == 1
        (line,) = capsys.readouterr().err.splitlines()
        return line

    return run
