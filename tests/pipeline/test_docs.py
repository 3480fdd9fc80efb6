import re
from dataclasses import asdict
from pathlib import Path

import pytest
import torch

import fastreg
from fastreg.cli import COMMANDS, main
from fastreg.pipeline import data
from fastreg.pipeline.models import build_model
from fastreg.pipeline.recipes import RECIPES, flag
from tests.pipeline.toy import ROOT, same_weights

PAGE = (ROOT / "docs" / "pipeline.md").read_text(encoding="utf-8")


def example(containing):
    """The one Python block, in the page or the README, that has this text."""
    text = PAGE + (ROOT / "README.md").read_text(encoding="utf-8")
    (block,) = {block for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL) if containing in block}
    return block


def test_the_plain_loop_learns_the_sample():
    sample = data.load("sample")
    names = {"train": sample.train.take(torch.arange(1024)), "validation": sample.test.take(torch.arange(256))}
    exec(example("augment(train[0], rows)"), names)
    images, labels = sample.test
    assert (names["model"].eval()(images / 255).argmax(1) == labels).float().mean() > 0.7


def test_the_loading_example_runs():
    Path("runs/train-1").mkdir(parents=True)
    torch.save(weights := build_model(fastreg.nn).state_dict(), "runs/train-1/weights.pt")
    exec(example("runs/train-1/weights.pt"), names := {})
    assert same_weights(names["model"].state_dict(), weights)


def test_the_table_of_flags_is_the_recipes():
    def shown(value):
        return value if isinstance(value, str) else {"True": "on", "False": "off"}.get(str(value), f"{value:g}")

    for name, value in asdict(RECIPES["reference"]).items():
        assert f"| `{flag(name)}` | {shown(value)} | {shown(getattr(RECIPES['best'], name))} |" in PAGE


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert "--device" in capsys.readouterr().out
