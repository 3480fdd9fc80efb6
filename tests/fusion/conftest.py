import functools

import pytest
import torch

from fastreg.ops import route
from fastreg.ops.chain import NormState, Operands, chain_op, reference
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
    chains, real = [], chain_op.prepare

    def prepare(call, *examples):
        launch = real(call, *examples)
        return lambda *tensors: chains.append(name_of(call.settings.chain)) or launch(*tensors)

    monkeypatch.setattr(chain_op, "prepare", prepare)
    return chains


@pytest.fixture
def matched(monkeypatch):
    """Like `launched`, but each chain runs step by step: tests of matching alone need not compile a kernel for it."""
    chains = []

    def run(chain, t):
        chains.append(name_of(chain))
        t = Operands(*t)
        others = {"factors": t.factors, "mask": t.mask, "slopes": t.slopes}
        return reference.run(chain, t.x, t.residual, NormState(*t[3:8]), perturb, **others)

    def on_kernel(call, t, *flags):
        return real(call, t, *flags) if route.is_traced(t.x) else functools.partial(run, call.settings.chain)

    real = chain_op._on_kernel
    monkeypatch.setattr(chain_op, "_on_kernel", on_kernel)
    return chains
