"""Chains between convolutions that Inductor moves to channels last."""

import copy
import re

import pytest
import torch
from torch._inductor.utils import run_and_get_code

import fastreg
from fastreg import nn
from fastreg.ops.chain import Chain, run_chain
from fastreg.ops.launcher import Launcher


class Network(torch.nn.Module):
    """One output channel, 1×1 filters and no running statistics: only a transpose would need generated code."""

    def __init__(self):
        super().__init__()
        norm = nn.BatchNorm2d(8, track_running_stats=False)
        self.stem = nn.Sequential(nn.Conv2d(8, 8, 1), norm, nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 8, 1))
        self.shortcut = nn.Conv2d(8, 8, 1, 2)
        self.head = nn.Sequential(nn.Conv2d(8, 8, 1), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 1, 1))

    def forward(self, x):
        return self.head(run_chain(Chain(norm="batch", residual=True, post="relu"), self.stem(x), self.shortcut(x)))


def step(model, x):
    torch.manual_seed(1)
    y = model(x)
    return y, torch.autograd.grad(y, list(model.parameters()), y.detach())


@pytest.fixture
def compiled_step(monkeypatch):
    """Gives the step's results, the generated code, and how many inputs each launch copied at run time."""
    copies, launch = [], Launcher.run
    monkeypatch.setattr(Launcher, "run", lambda self, *a: copies.append(len(self._copies)) or launch(self, *a))

    def run(model, x):
        torch.compiler.reset()
        with torch._inductor.config.patch(fx_graph_cache=False):
            results, codes = run_and_get_code(step, torch.compile(model, fullgraph=True), x)
        return results, "".join(codes), copies[:]

    return run


def test_chains_add_no_transposes_in_either_direction(compiled_step):
    model, x = Network(), torch.randn(2, 8, 12, 12)
    with fastreg.backend("torch"):
        expected = step(copy.deepcopy(model).double(), x.double())
    with fastreg.backend("auto"):
        found, code, copies = compiled_step(model, x)
    torch.testing.assert_close(found, expected, check_dtype=False, rtol=1e-4, atol=1e-4)
    (transposed,) = re.findall(r"^ +cpp_fused\w+\((.*)\)", code, re.MULTILINE)
    assert re.fullmatch(r"primals_\d+, buf\d+", transposed)  # the input, for the first convolutions
    assert copies == [0] * 6


def test_a_chain_that_draws_keeps_eagers_layout_and_so_its_numbers(compiled_step):
    model = nn.Sequential(nn.Conv2d(1, 8, 1), nn.ReLU(), nn.Dropout(), nn.MaxPool2d(2), nn.Conv2d(8, 1, 1))
    x = torch.randn(2, 1, 12, 12)
    with fastreg.backend("auto"):
        found, code, copies = compiled_step(model, x)
        torch.testing.assert_close(found, step(model, x))
    assert "(2, 8, 12, 12), (1152, 1, 96, 8)" in code and copies == [0, 0]
