import pytest
import torch

from fastreg.ops.chain import reference
from fastreg.ops.chain.launch import ForwardLauncher
from fastreg.ops.dropout import perturb
from tests.fusion.support import name_of


@pytest.fixture(autouse=True)
def default_dtype(request):
    """Tests take the default route, and `launched` shows that it reached a kernel. They run in float64, which keeps
    comparisons sharp and kernel variants few, unless they are marked `also_in_float32`."""
    torch.set_default_dtype(getattr(request, "param", torch.float64))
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
