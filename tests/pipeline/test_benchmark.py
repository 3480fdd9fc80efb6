import json
from dataclasses import asdict
from pathlib import Path

import pytest

import fastreg
from benchmarks import recipes
from fastreg.pipeline.recipes import RECIPES
from fastreg.pipeline.settings import Settings
from tests.pipeline.toy import ROOT


@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*fork")
def test_the_end_to_end_benchmark_runs():
    pytest.importorskip("torchvision")
    from benchmarks import training

    with fastreg.backend("torch"):  # other tests cover the kernels, which would have to compile for bfloat16
        training.main(["--data", "sample", "--steps", "1", "--seconds", "0", "--default-malloc", "--out", "speed.json"])
    step_ms = json.loads(Path("speed.json").read_text())["step_ms"]
    assert {"fastreg, float32", "tuned stock, float32", "usual stock, 2 workers"} <= step_ms.keys()


@pytest.mark.parametrize("name", recipes.FLAGS)
def test_the_published_runs_are_of_todays_recipes(name):
    run = json.loads(recipes.RECORD.read_bytes())[name]
    recipe = asdict(RECIPES[name.removesuffix("_torch")])
    recipe["precision"] = "float32" if name == "reference" else "bfloat16"  # as the page says
    if name.endswith("_torch"):
        recipe["impl"] = "torch"
    assert asdict(Settings(**run["settings"])).items() >= recipe.items()
    assert f"| {run['test_accuracy']:.2%} |" in (ROOT / "docs/training-results.md").read_text(encoding="utf-8")
