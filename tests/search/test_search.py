"""Every way to run a program draws plain eager's random numbers, and matches float64 wherever stock torch does.

This is a quick sample, from few kernel variants and Inductor graphs. `python -m tests.search` draws from them all.
"""

import random

import pytest
import torch

from fastreg import nn
from tests.search import programs
from tests.search.oracle import Oracle, judge
from tests.search.programs import Program, draw_program
from tests.search.ways import Way, draw_way

STACKS = [
    ("dropout",),
    ("linear", "dropout_", "add"),
    ("alpha dropout", "tanh", "gaussian noise"),
    ("gaussian dropout", "drop path", "add"),
    ("channel dropout_", "feature alpha dropout"),
    ("conv", "drop block"),
    ("conv", "norm", "relu_", "pool"),
    ("conv", "relu", "dropout", "pool"),
    ("norm in eval", "channel dropout"),
    ("norm", "drop path", "add", "relu"),
    ("group norm", "silu_", "dropout"),
    ("tracking instance norm", "leaky relu", "dropout"),
    ("masked norm", "relu"),
    ("linear", "dropout", "add", "layer norm"),
    ("attention", "drop path", "add", "rms norm"),
    ("dropout add norm",),
    ("norm", "relu6", "depthwise", "norm", "relu6"),
    ("geometry",),
    ("colour",),
    ("mixup",),
    ("cutmix",),
]
BLOCK = Program(("conv", "norm", "relu", "pool"), (4, 8, 12, 12), form="converted")
KNOWN_HARD = {
    "backward inside the compiled step": (Program(("dropout",), (16, 256)), Way("fastreg", backward="inside")),
    "a mode around a reentrant forward": (
        Program(("dropout",), (400, 250)),
        Way(checkpoint="reentrant", context="flop counter", around="forward"),
    ),
    "a dual level around a recomputation": (
        Program(("dropout",), (4, 250)),
        Way(checkpoint="non-reentrant", context="dual level", around="backward"),
    ),
    "a static graph recomputed by a dynamic one": (
        Program(("dropout",), (8, 256), more=4),
        Way("inductor", checkpoint="reentrant"),
    ),
    "an eager forward recomputed by compiled autograd": (
        Program(("dropout",), (2, 256)),
        Way(backward="compiled autograd", checkpoint="reentrant"),
    ),
    "a hook removed before backward": (
        BLOCK,
        Way(checkpoint="non-reentrant", context="hook on the second layer", around="forward"),
    ),
    "drop path fused in forward and recomputed": (
        Program(("norm", "drop path", "add", "relu"), (9, 3, 4, 4), more=2),
        Way("fastreg", checkpoint="non-reentrant"),
    ),
    "a lone layer norm that skips planning in one pass": (
        Program(("layer norm", "dropout"), (6, 40)),
        Way(checkpoint="non-reentrant", context="flop counter", around="forward"),
    ),
    "a lone group norm on a subclass": (
        Program(("group norm",), (3, 4, 16, 16)),
        Way(checkpoint="non-reentrant", subclass=True),
    ),
    "squeeze-and-excitation in a checkpoint": (
        Program(("norm", "excite", "dropout"), (4, 8, 6, 6), layout="channels last"),
        Way("fastreg", checkpoint="non-reentrant", compile_checkpoint=True),
    ),
    "channels of 8 MiB": (Program(("channel dropout",), (33, 16, 64, 64)), Way(subclass=True)),
}


def faults(program, ways):
    oracle = Oracle(program)
    return [f'--replay "{program}, {way}": {found}' for way in ways if (found := judge(oracle, way)[1])]


@pytest.mark.parametrize("name", KNOWN_HARD)
def test_routes_that_are_known_to_be_hard(name):
    program, way = KNOWN_HARD[name]
    assert not faults(program, [way])


@pytest.mark.parametrize("layers", STACKS, ids=", ".join)
def test_drawn_programs_in_drawn_ways(layers):
    rng, found = random.Random(" ".join(layers)), []
    for _ in range(2):
        program = draw_program(rng, layers, dtypes=["float32"], large=0)
        ways = [draw_way(rng, ["eager", "aot_eager", "fastreg"], compiled=0.2) for _ in range(3)]
        if "silu_" in layers and torch.__version__ < "2.14":  # it fails on any graph that starts with an in-place SiLU
            ways = [way for way in ways if not (way.subclass and way.compiler)]
        found += faults(program, [Way(), *ways])
    assert not found, "\n".join(found)


class Skewed(nn.Dropout):
    """Right forward. Its gradient is too large by `skew`."""

    def forward(self, x):
        return super().forward(x + (x - x.detach()) * self.skew)


@pytest.mark.parametrize(("dtype", "skew"), [("float64", 1e-8), ("float32", 1e-3), ("bfloat16", 0.7)])
def test_the_oracle_tells_a_wrong_gradient_from_rounding(dtype, skew, monkeypatch):
    monkeypatch.setitem(programs.OPS, "skewed", programs.Op(lambda _: Skewed(0.3), read=programs.read_affine))
    oracle = Oracle(Program(("relu", "skewed", "pool"), (8, 8, 12, 12), dtype, form="by hand"))
    for Skewed.skew, verdict in ((0, "right"), (skew, "wrong")):
        assert judge(oracle, Way())[0] == verdict


def test_only_what_stock_gets_wrong_is_excused():
    """A checkpoint counts its batch twice, and Tanh needs the output that dropout overwrites."""
    assert judge(Oracle(BLOCK), Way(checkpoint="reentrant")) == ("as in stock", [])
    assert judge(Oracle(Program(("tanh", "dropout_"), (8, 256), form="by hand")), Way()) == ("as in stock", [])
    assert judge(Oracle(BLOCK), Way()) == ("right", [])
