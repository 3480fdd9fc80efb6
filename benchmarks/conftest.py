import pytest
import torch

from benchmarks.native import probe_ceiling
from fastreg.bench.case import Settings
from fastreg.bench.report import markdown


def pytest_addoption(parser):
    group = parser.getgroup("fastreg")
    group.addoption("--device", default="cpu")
    group.addoption("--dtype", default="float32")
    group.addoption("--cuda-graphs", action="store_true")
    group.addoption("--no-compile", action="store_true", help="leave out the torch.compile peer")


@pytest.fixture(scope="session")
def settings(pytestconfig):
    option = pytestconfig.option
    return Settings(
        torch.device(option.device), getattr(torch, option.dtype), not option.no_compile, option.cuda_graphs
    )


@pytest.fixture(scope="session")
def ceiling(settings):
    return probe_ceiling() if settings.device.type == "cpu" else {}


def pytest_terminal_summary(terminalreporter):
    passed = terminalreporter.stats.get("passed", [])
    rows = [value for test in passed for name, value in test.user_properties if name == "row"]
    for group in dict.fromkeys(row["Group"] for row in rows):
        terminalreporter.section(group)
        terminalreporter.line(markdown([row for row in rows if row["Group"] == group]))
