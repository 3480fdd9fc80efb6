"""`fastreg check`."""

import pytest
import torch

import fastreg
from fastreg import cli, torch_internals
from fastreg.ops import route
from fastreg.tools import speed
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
    assert (
        f"torch {torch.__version__}" in output
        and "threads): numba" in output
        and output.endswith("2 of 2 checks passed\n")
    )


def test_it_says_when_a_lost_name_of_torchs_makes_fastreg_slow(capsys, monkeypatch):
    assert "slow" not in check(capsys, "gaussian noise")[1]
    monkeypatch.setattr(torch_internals, "_losses", {})
    monkeypatch.setattr(torch_internals, "NAMES", [])
    with pytest.warns(RuntimeWarning):
        torch_internals._find("torch:_gone", bool, cost="calls take longer")
    status, output = check(capsys, "gaussian noise")
    assert status == 0 and "torch._gone, so in fastreg calls take longer" in output


@pytest.mark.skipif(torch.cuda.is_available(), reason="Triton takes CPU tensors only in its interpreter")
def test_it_ends_with_the_speed_of_each_family(capsys, monkeypatch):
    """Every step really runs, on a clock by which fastreg wins at batches of 1, 4 and 8 but not of 2."""
    pytest.importorskip("triton")
    families = [case._replace(shape=(1, *[min(side, 4) for side in case.shape[1:]])) for case in speed.FAMILIES]
    families[0] = families[0]._replace(shape=(1, 5, 5, 4))  # 200 bytes

    def clock(runs, device, seconds):
        batch = len({name: run() for name, run in runs.items()}["copy"])
        return {"fastreg": 2e-9, "copy": 0.8e-9, "torch": 1e-9 if batch == 2 else 3e-9}

    monkeypatch.setattr(speed, "FAMILIES", families)
    monkeypatch.setattr(speed, "time_interleaved", clock)
    monkeypatch.setattr(speed, "_LARGEST_CPU_INPUT", 1600)
    monkeypatch.setattr("fastreg_kernels.gpu.launch.direct_launch_failure", "the cause")
    with fastreg.backend("triton"):
        status, output = check(capsys, "gaussian noise", "--speed")
    lines = output.splitlines()[-len(families) :]
    assert status == 0 and "its direct launch failed: the cause" in output
    # Dropout moves its input four times, as two copies do.
    assert lines[0].endswith("at 0.0016 MB: 80% of a copy's 4000 GB/s, 1.50x torch, faster from 0.0008 MB")
    assert all("1.50x torch" in line and " 0% " not in line for line in lines[:-1])
    assert "ImageAugment" in lines[-1] and "40% of a copy" in lines[-1] and "torch" not in lines[-1]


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
    status, output = check(capsys, "gaussian noise", "norm > add > relu", "--speed")
    assert status == 1 and output.count("FAILED") == 1 and output.endswith("1 of 2 checks passed\n")


def test_checking_nothing_is_no_success(capsys):
    assert check(capsys, "no such kernel")[0] == 2
    with fastreg.backend("torch"):
        status, output = check(capsys)
    assert status == 1 and "the torch backend is selected" in output
