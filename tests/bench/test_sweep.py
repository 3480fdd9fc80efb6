"""python -m benchmarks.sweep"""

import sys

import pytest

from benchmarks.sweep import __main__ as command
from benchmarks.sweep import cases, summary
from fastreg.bench.case import WrongResult


def test_a_run_writes_what_the_tables_read(tmp_path, monkeypatch, capsys):
    pattern = "^(bn_relu|dropout) 8x17x7x7 contiguous training float32 (module|converted)$"
    monkeypatch.setattr(sys, "argv", ["sweep", pattern, "--seconds", "0", "--out", str(tmp_path)])
    command.main()
    (timings,) = summary.load(tmp_path).values()
    assert len(timings) == 4 and timings[0].case in capsys.readouterr().out


@pytest.mark.parametrize("op", ["bn_relu", "dropout"])
def test_a_wrong_gradient_is_not_timed(op, monkeypatch):
    real = cases.rivals

    def rivals(case, x):
        ours, stock = real(case, x)
        ours.register_forward_hook(lambda _, inputs, y: y + (inputs[0] - inputs[0].detach()))
        return ours, stock

    monkeypatch.setattr(cases, "rivals", rivals)
    with pytest.raises(WrongResult, match="gradient"):
        command.time_case(cases.Case(op, cases.SMALL), 0)


def test_the_floor_depends_on_the_size():
    assert [summary.Timing("", size, 1, 0.95).misses for size in (999_999, 10**6)] == [False, True]
