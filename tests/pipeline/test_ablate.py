import json
from pathlib import Path

import matplotlib.image
import pytest

import fastreg
from fastreg.cli import main
from fastreg.pipeline import ablation
from tests.pipeline.toy import ROOT


def test_every_variant_is_trained_tabulated_and_drawn(toy, capsys, refused):
    with fastreg.backend("torch"):  # the kernels of thirteen networks would take long to compile
        assert main(["ablate", *toy, "--seeds", "2", "--epochs", "3", "--lr", "0.02"]) == 0
    printed, results = capsys.readouterr().out, json.loads(Path("runs/ablate-1/ablation.json").read_text())
    runs = results["runs"]
    assert len(runs) == 13
    assert "Validation" in printed and "Test" not in printed and "…" not in printed
    assert matplotlib.image.imread("runs/ablate-1/ablation.png").std() > 0
    for name, (first, second) in runs.items():
        assert any(line.split("  ")[1:2] == [name] for line in printed.splitlines())
        assert first["curves"] != second["curves"]
        assert (first["curves"] == runs["none"][0]["curves"]) == (name in ("none", "early stopping"))
        assert first["curves"]["train_loss"][first["saved_epoch"] - 1] == pytest.approx(first["train_loss"], abs=1e-4)
    assert runs["L2"][0]["weight_sparsity"] > runs["none"][0]["weight_sparsity"]
    assert runs["activity penalty"][0]["activation_sparsity"] > runs["none"][0]["activation_sparsity"]
    assert "already holds a run" in refused("ablate", *toy, "--out", "runs/ablate-1")


def test_the_table_gives_the_mean_and_standard_deviation():
    run = {"validation_loss": 0.5, "gap": 0.1, "weight_sparsity": 0.25, "activation_sparsity": 0.75}
    runs = [run | {"validation_accuracy": accuracy} for accuracy in (0.8, 0.82, 0.84)]
    assert list(ablation.summarise(runs).values()) == ["82.0 ± 2.0", "0.500", "10.0", "25", "75"]
    assert ablation.summarise(runs[:1])["Accuracy, %"] == "80.0"


def test_the_published_ablation_is_of_these_variants():
    published = json.loads((ROOT / "benchmarks" / "results" / "training_ablation.json").read_bytes())
    page = (ROOT / "docs" / "tuning.md").read_text(encoding="utf-8")
    assert published["variants"] == ablation.VARIANTS
    assert published["settings"].items() >= ablation.PLAIN.items()
    for name, runs in published["runs"].items():
        (row,) = (line for line in page.splitlines() if line.startswith(f"| {name} |"))
        assert row.endswith(f"| {' | '.join(ablation.summarise(runs).values())} |")


def test_failures_name_their_cause(toy, refused):
    assert "--seeds must be" in refused("ablate", *toy, "--seeds", "0")
    assert "in the variant 'none'" in refused("ablate", *toy, "--lr", "1e30")
