import types

import pytest
import torch

import fastreg
from fastreg.ops import dispatch
from fastreg.ops.chain import reference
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
    chains, real = [], dispatch.kernels

    def kernels(backend, module):
        launchers = real(backend, module)
        if module != "chain":
            return launchers

        def forward(chain, *rest):
            chains.append(name_of(chain))
            launchers.forward(chain, *rest)

        return types.SimpleNamespace(forward=forward, backward=launchers.backward)

    monkeypatch.setattr(dispatch, "kernels", kernels)
    return chains


@pytest.fixture
def matched(monkeypatch):
    """Like `launched`, but each chain runs step by step: tests of matching alone need not compile a kernel for it."""
    chains = []

    def run(chain, backend, x, residual, state, exchange=None):
        chains.append(name_of(chain))
        return reference.run(chain, x, residual, state, perturb)

    monkeypatch.setattr("fastreg.fusion.layers.run_routed", run)
    monkeypatch.setattr("fastreg.ops.chain.run_routed", run)
    return chains
