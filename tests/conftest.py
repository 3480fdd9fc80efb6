import dataclasses
import os

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

import fastreg
from fastreg.ops import memo

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads this when it is first imported
os.environ.setdefault("KERAS_BACKEND", "torch")
os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # for workers and subprocesses, which would spin on shared cores

# Shrinking a failure can take minutes in Triton's interpreter, so it is on request: --hypothesis-profile=shrink.
settings.register_profile(
    "shrink", derandomize=True, deadline=None, max_examples=20, database=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("seeded", settings.get_profile("shrink"), phases=[Phase.explicit, Phase.generate])
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _fresh():
    torch.manual_seed(0)
    memo.forget()  # an earlier test's decisions may hold its mocks, or bypass this one's


@pytest.fixture(params=["numba", "triton"])
def backend(request):
    """Forces each kernel backend in turn. Without a GPU, Triton runs in its interpreter."""
    if request.param == "triton":
        # The interpreter works out an overflow check for each integer operation, and then discards it.
        builder = pytest.importorskip("triton.runtime.interpreter").interpreter_builder
        builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    with fastreg.backend(request.param):
        yield request.param


@pytest.fixture
def device(backend):
    """Where the forced backend's tensors live."""
    return "cuda" if backend == "triton" and torch.cuda.is_available() else "cpu"
