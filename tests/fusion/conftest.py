import pytest
import torch

import fastreg
from fastreg.ops.chain import reference
from fastreg.ops.chain.launch import ForwardLauncher
from fastreg.ops.dropout import perturb
from tests.fusion.support import name_of


@pytest.fixture(autouse=True)
def _float64_on_numba():
    """Matching does not depend on the backend, and one dtype keeps the kernel variants few."""
    torch.set_default_dtype(torch.float64)
    with fastreg.backend("numba"):
        yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture
def launched(monkeypatch):
    """The chains whose forward kernels ran, such as "norm relu pool"."""
    chains, real = [], ForwardLauncher.run

    def run(launcher, *arguments):
        chains.append(name_of(launcher.chain))
        return real(launcher, *arguments)

    monkeypatch.setattr(ForwardLauncher, "run", run)
    return chains


@pytest.fixture
def matched(monkeypatch):
    """Like `launched`, but each chain runs step by step: tests of matching alone need not compile a kernel for it."""
    chains = []

    def run(chain, prepared, x, residual, state, exchange=None):
        chains.append(name_of(chain))
        return reference.run(chain, x, residual, state, perturb)

    monkeypatch.setattr("fastreg.fusion.layers.run_prepared", run)
    monkeypatch.setattr("fastreg.ops.chain.run_prepared", run)
    monkeypatch.setattr("fastreg.ops.chain.ForwardLauncher", lambda *_: None)
    return chains
