"""fastreg changes nothing that is not its own, and does not grow."""

import gc
import sys

import pytest
import torch

import fastreg
from fastreg import nn
from tests.compat.processes import finish, start
from tests.compat.subjects import build, maps, norm

IMPORT = """
import logging, os, pickle, random, signal, sys, threading, warnings
import numpy, torch

def state():
    spaces = (torch, torch.Tensor, torch.nn, torch.nn.functional, torch.nn.Module, torch.fx.Tracer)
    return [
        [{name: id(value) for name, value in vars(space).items()} for space in spaces],
        pickle.dumps((random.getstate(), numpy.random.get_state(), torch.get_rng_state().tolist())),
        (torch.get_num_threads(), torch.get_default_dtype(), torch.cuda.is_initialized(), numpy.geterr()),
        (dict(os.environ), list(sys.path), list(sys.meta_path), list(warnings.filters), list(logging.root.handlers)),
        (threading.active_count(), signal.getsignal(signal.SIGINT), sys.getrecursionlimit()),
        (torch.serialization.get_safe_globals(), list(sys.path_hooks)),
    ]

before = state()
import fastreg
from fastreg import nn
import fastreg.nn.functional
assert state() == before
heavy = {"numba", "llvmlite", "triton", "matplotlib", "rich", "sympy", "torch._dynamo"}
assert not heavy & sys.modules.keys(), heavy & sys.modules.keys()

nn.Dropout()(torch.ones(3, dtype=torch.float64, requires_grad=True)).sum().backward()
assert heavy & sys.modules.keys() == {"numba", "llvmlite"}
assert "fastreg_kernels.cpu.chain" not in sys.modules

x = torch.ones(9, 3, 9, 9, dtype=torch.float64).to(memory_format=torch.channels_last).requires_grad_()
layers = nn.Sequential(nn.BatchNorm2d(3).double(), nn.ReLU(), nn.MaxPool2d(2), nn.DropBlock2d(0.1, 2), nn.Dropout())
layers(x).sum().backward()
assert heavy & sys.modules.keys() == {"numba", "llvmlite"}
"""


def test_importing_changes_no_global_state_and_loads_nothing_heavy():
    finish(start("-c", IMPORT))


def test_new_shapes_and_rates_compile_nothing(monkeypatch):
    from fastreg_kernels.cpu.runtime import Kernel

    def run(batch, channels, side, p):
        layers = [nn.BatchNorm2d(channels, eps=p, momentum=p), nn.ReLU(), nn.Tanh(), nn.Dropout(p), nn.GaussianNoise(p)]
        x = maps(shape=(batch, channels, side, side + 1))
        (nn.Sequential(*layers).double()(x).sum() + fastreg.penalty(x, p, p)).backward()

    with fastreg.backend("numba"):
        for shape in ((2, 3, 4), (64, 64, 2)):  # many small planes have a kernel of their own
            run(*shape, 0.3)
        monkeypatch.setattr(Kernel, "_build", lambda *_: pytest.fail("a new variant was needed"))
        for step in range(1, 60):
            run(step, 1 + step * 7 % 40, 1 + step % 17, step / 61)


def test_memory_stays_flat_over_ten_thousand_steps():
    model = nn.Sequential(norm(), nn.ReLU(), nn.ActivityPenalty(l2=1), build("dropout")).double()
    inputs = [maps(shape=(batch, 3, 2, 2)).detach() for batch in range(2, 9)]

    def train(steps):
        for step in steps:
            model[3].p = step / 20_000  # no two are alike
            (model(inputs[step % 7]).sum() + fastreg.activity_loss(model)).backward()
        getattr(sys, "_clear_internal_caches", sys._clear_type_cache)()  # it holds up to 4,096 names of attributes
        return sys.getallocatedblocks()  # a tensor or a graph node that stayed would hold Python objects

    gc.collect()
    gc.disable()  # cycles count as growth
    try:
        with fastreg.backend("numba"):
            settled = train(range(1, 4000))  # our bounded caches fill first
            final = train(range(4000, 10_001))
    finally:
        gc.enable()
    assert final - settled < 500
    assert torch.isfinite(model[0].running_var).all()
