import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import fastreg
from fastreg import nn
from fastreg.ops import dispatch


def test_blocks_nest_and_restore_after_an_error():
    x = torch.ones(1)
    with fastreg.backend("numba"):
        with pytest.raises(KeyError), fastreg.backend("torch"):
            assert dispatch.select(x) == "torch"
            raise KeyError
        assert dispatch.select(x) == "numba"


def test_an_unknown_backend():
    with pytest.raises(ValueError, match="must be one of"), fastreg.backend("cuda"):
        pass


def test_the_torch_backend_gives_torchs_own_mask():
    masks = []
    for layer in (nn.Dropout(), torch.nn.Dropout()):
        torch.manual_seed(0)
        with fastreg.backend("torch"):
            masks.append(layer(torch.ones(100)))
    assert torch.equal(*masks)


@pytest.mark.parametrize("layer", [nn.Dropout(), nn.BatchNorm1d(3, device="meta")])
def test_a_forced_backend_does_not_fall_back(layer):
    x = torch.ones(2, 3, device="meta")
    with fastreg.backend("auto"):
        assert layer(x).is_meta
    with fastreg.backend("numba"), pytest.raises(fastreg.BackendError, match="meta"):
        layer(x)


def test_only_small_gpu_tensors_go_to_torch_and_only_unforced():
    small, large = (SimpleNamespace(is_cuda=True, nbytes=size) for size in (2**20 - 4, 2**20))
    with fastreg.backend("auto"):
        assert [dispatch.launch_bound(x) for x in (small, large, torch.ones(1))] == [True, False, False]
    with fastreg.backend("triton"):
        assert not dispatch.launch_bound(small)


def test_a_launch_bound_chain_is_torchs_own_layers(monkeypatch):
    monkeypatch.setattr(dispatch, "launch_bound", lambda x: True)
    x, outputs = torch.randn(4, 3, 5, 5), []
    for names in (nn, torch.nn):
        torch.manual_seed(0)
        with fastreg.backend("auto"):
            outputs.append(names.Sequential(names.BatchNorm2d(3), names.ReLU(), names.Dropout())(x))
    assert torch.equal(*outputs)


def test_the_environment_sets_the_default():
    script = "import torch, fastreg.ops.dispatch as d; print(d.select(torch.ones(1)))"
    environment = os.environ | {"FASTREG_BACKEND": "torch", "PYTHONPATH": "kernels"}
    output = subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parents[2], env=environment)
    assert output.strip() == b"torch"
