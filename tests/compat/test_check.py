"""`fastreg check`."""

import pytest
import torch

import fastreg
from fastreg import cli
from fastreg.ops import route
from fastreg.tools.catalogue import MAPS
from fastreg.tools.check import CHECKS, largest_error, limit


def check(capsys, *arguments):
    return cli.main(["check", *arguments, "--device", "cpu"]), capsys.readouterr().out


@pytest.mark.parametrize("name", [name for name, case in CHECKS.items() if not case.entry.cpu_only])
def test_each_check_passes_on_triton(name):
    """Triton's interpreter compiles nothing, so it can afford the whole list."""
    pytest.importorskip("triton")
    case = CHECKS[name]
    case = case._replace(shape=(2, 3, 5, 7)) if case.shape == MAPS.check else case
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    with fastreg.backend("triton"):
        assert largest_error(case, device) <= limit(case)


def test_it_prints_versions_and_backends(capsys):
    status, output = check(capsys, "gaussian noise", "norm > add > relu")
    assert status == 0
    assert f"torch {torch.__version__}" in output and "threads): numba" in output and "2 of 2 checks passed" in output


def _raise(*_):
    raise OSError("no compiler")


@pytest.mark.parametrize(
    ("launcher", "fault"),
    [
        ("forward", lambda tensors: tensors.y.view(-1)[-1].add_(1e-6)),
        ("forward", lambda tensors: tensors.running_var.mul_(1.001)),
        ("backward", lambda tensors: tensors.grad_bias[0].fill_(torch.nan)),
        ("backward", _raise),
    ],
)
def test_a_faulty_kernel_fails_it(launcher, fault, capsys, monkeypatch):
    kernels = route.kernels("numba", "chain")
    real = getattr(kernels, f"prepare_{launcher}")

    def prepare(chain, like):
        launch = real(chain, like)
        return lambda tensors, exchange: (launch(tensors, exchange), fault(like._make(tensors)))

    monkeypatch.setattr(kernels, f"prepare_{launcher}", prepare)
    status, output = check(capsys, "gaussian noise", "norm > add > relu")
    assert status == 1 and output.count("FAILED") == 1 and "1 of 2 checks passed" in output


def test_checking_nothing_is_no_success(capsys):
    assert check(capsys, "no such kernel")[0] == 2
    with fastreg.backend("torch"):
        status, output = check(capsys)
    assert status == 1 and "the torch backend is selected" in output
