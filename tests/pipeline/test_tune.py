import json
import shlex
from pathlib import Path

import matplotlib.image
import numpy as np
import pytest

import fastreg
from fastreg.cli import main
from fastreg.pipeline import scoring
from fastreg.tools.tuning import search
from tests.pipeline.toy import toy_arrays

pytest.importorskip("optuna")


@pytest.fixture(autouse=True)
def _no_kernels():
    with fastreg.backend("torch"):  # those of so many networks would take long to compile
        yield


def test_the_printed_command_trains_what_was_scored_and_the_test_set_is_not_used(toy, train, capsys, monkeypatch):
    arrays = toy_arrays(sizes=(90, 24))
    kept = (arrays["y_train"] > 0) | (np.arange(90) < 40)  # imbalanced, so that the loss is a mean over classes
    np.savez("toy.npz", **arrays | {name: arrays[name][kept] for name in ("x_train", "y_train")})
    with monkeypatch.context() as patch:
        scored, score = set(), scoring.score
        patch.setattr(scoring, "score", lambda *arguments: scored.add(arguments[2]) or score(*arguments))
        assert main(["tune", *toy, "--trials", "3", "--no-flip"]) == 0
    printed, results = capsys.readouterr().out, json.loads(Path("runs/tune-1/tuning.json").read_text())
    assert scored == {"validation"} and len(results["trials"]) == 3
    assert results["command"] in printed and "Left out mixup" in printed
    assert matplotlib.image.imread("runs/tune-1/tuning.png").std() > 0

    seed = search.derived_seed(0, search._FRESH, 0)
    metrics = train(*shlex.split(results["command"])[2:], "--seed", str(seed), "--device", "cpu").metrics
    assert metrics["settings"].items() >= results["best"].items()
    tuned = results["best"] in [trial["settings"] for trial in results["trials"]]
    expected = results["tuned_losses" if tuned else "plain_losses"][0]
    assert metrics["history"][metrics["saved_epoch"] - 1]["validation_loss"] == pytest.approx(expected, rel=1e-4)


def test_a_given_rate_is_kept_and_a_stored_search_goes_on(toy, refused):
    flags = ["tune", *toy, "--epochs", "1", "--lr", "0.0123", "--storage", "search.log"]
    assert main([*flags, "--trials", "2"]) == main([*flags, "--trials", "1"]) == 0
    first, second = (json.loads(Path(f"runs/tune-{number}/tuning.json").read_text())["trials"] for number in (1, 2))
    assert first == second and [trial["settings"]["lr"] for trial in first] == [0.0123] * 2
    assert "already holds a run" in refused(*flags, "--out", "runs/tune-1")


def test_failures_name_their_cause(toy, refused):
    assert "--trials must be" in refused("tune", *toy, "--trials", "0")
    assert "--validation must be" in refused("tune", *toy, "--validation", "0")
    assert "--storage cannot be used" in refused("tune", *toy, "--storage", "missing/search.log")
    assert "try a lower --lr" in refused("tune", *toy, "--lr", "1e30", "--trials", "1")
