"""Torch's private names."""

import json
import os
import pkgutil

import pytest

from fastreg import torch_internals
from fastreg_kernels.torch_internals import ALLOCATOR
from tests.compat.processes import finish, start

NAMES = [*torch_internals.NAMES, ALLOCATOR]

# Each name is taken away in a fork, before fastreg is imported. A function is also tried with another signature.
WITHOUT_EACH = """
import importlib, json, os, pkgutil, sys, traceback, warnings
import torch, torch._dynamo, fastreg_kernels.cpu.chain, fastreg_kernels.cpu.support  # once, as they are slow
from tests.support import python_frames

resolve = pkgutil.resolve_name
torch.set_num_threads(1)

def step(name, changed):
    def resolve_without(wanted):
        if name not in (wanted, "all"):
            return resolve(wanted)
        if changed:
            return lambda *, new_argument: None
        raise AttributeError(wanted)

    pkgutil.resolve_name = resolve_without
    allocation = importlib.reload(sys.modules["fastreg_kernels.torch_internals"])
    sys.modules["fastreg_kernels.cpu.memory"].empty_strided_cpu = allocation.empty_strided_cpu
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        from fastreg import nn, torch_internals
        pkgutil.resolve_name = resolve
        x = torch.randn(8, 3, 4, 4, dtype=torch.float64, requires_grad=True)
        model = nn.Sequential(nn.BatchNorm2d(3), nn.ReLU(), nn.Dropout()).double()
        for _ in range(3):
            y = model(x)
            expected = torch.nn.BatchNorm2d(3).double()(x).relu() * 2 * (y != 0)
            torch.testing.assert_close(y, expected)
            torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), x) for each in (y, expected)))
        frames = [python_frames(each, x) for each in (model, model[0], model[2])]
    return frames, [str(each.message) for each in warned if "fastreg" in str(each.message)], torch_internals.lost()

for name, changed in json.loads(sys.argv[1]):
    if not os.fork():
        try:
            print("result", json.dumps([name, changed, *step(name, changed)]), flush=True)
        except Exception:
            print(name, changed, traceback.format_exc(), flush=True)
        os._exit(0)
    os.wait()
"""


@pytest.mark.parametrize("name", NAMES)
def test_torch_has(name):
    assert pkgutil.resolve_name(name) is not None


def test_nothing_is_lost_on_this_torch():
    assert torch_internals.lost() == []


@pytest.mark.skipif(not hasattr(os, "fork"), reason="forks")
def test_without_any_one_name_a_step_is_right_and_either_about_as_quick_or_reported():
    # Those of the compilers are looked up when they are used, and have no part in an eager step.
    eager = [name for name in NAMES if not name.startswith(("torch._inductor", "torch._dynamo"))]
    cases = [["", False], ["all", False], *([name, False] for name in eager)]
    cases += [
        [name, True] for name in eager if callable(found := pkgutil.resolve_name(name)) and type(found) is not type
    ]
    printed = finish(start("-c", WITHOUT_EACH, json.dumps(cases)))
    results = [json.loads(line.removeprefix("result")) for line in printed.splitlines() if line.startswith("result")]
    assert [result[:2] for result in results] == cases, printed
    usual, slow = results[0][2], set()
    for name, _, frames, warnings, lost in results[2:]:
        assert warnings == lost and len(lost) <= 1, name
        if any(now > 2 * before for now, before in zip(frames, usual, strict=True)):
            assert name.replace(":", ".") in lost[0], name
            slow.add(name.partition(":")[2])
    assert slow <= {"_len_torch_dispatch_stack", "_current_level"}


def test_a_lost_name_without_a_fallback_raises_an_error_that_names_it(monkeypatch):
    monkeypatch.setattr(torch_internals, "NAMES", [])
    with pytest.raises(RuntimeError, match="removed or changed torch._gone"):
        torch_internals._find("torch:_gone")()
