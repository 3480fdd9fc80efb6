import dataclasses
import os
from pathlib import Path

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

# What plain `pytest` runs: every op against float64 on each backend, and the main ways in which users reach them.
QUICK = (
    *("ops", "augment", "stored", "compat/test_check", "compat/test_namespace", "compat/test_fallbacks"),
    *(f"fusion/test_{name}" for name in ("sequential", "convert", "excitation", "prelu")),
    *(f"training/test_{name}" for name in ("penalties", "activity", "weight_noise", "early_stopping", "recalibration")),
    "pipeline/test_train",
)


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="run every test, and not only the quick selection")


def is_quick(config):
    """Naming a path, or a keyword with -k, also selects from all the tests."""
    return config.args_source is config.ArgsSource.TESTPATHS and not (config.option.all or config.option.keyword)


def pytest_ignore_collect(collection_path, config):
    if is_quick(config) and collection_path.match("test_*.py"):
        path = collection_path.relative_to(Path(__file__).parent).with_suffix("")
        return not any(map(path.is_relative_to, QUICK)) or None
    return None


def pytest_report_header(config):
    return "This is the quick selection of the tests. --all runs every one." if is_quick(config) else []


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
