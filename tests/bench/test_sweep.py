"""python -m benchmarks.sweep"""

import re
import sys

import pytest
import torch

import fastreg
from benchmarks.sweep import __main__ as command
from benchmarks.sweep import cases, summary
from fastreg.bench import layers
from fastreg.bench.case import WrongResult
from fastreg.tools.catalogue import CATALOGUE, Case


def test_a_run_lists_its_cases_and_sums_them_up_by_op(monkeypatch, capsys):
    pattern = "^(bn_relu|dropout) 8x17x7x7 contiguous training float32 (module|converted)$"
    monkeypatch.setattr(sys, "argv", ["sweep", pattern, "--seconds", "0"])
    command.main()
    printed = capsys.readouterr().out
    assert printed.count("8x17x7x7") == 4
    assert re.findall(r"\| (\w+) +\| (\d+) ", printed) == [("bn_relu", "2"), ("dropout", "2"), ("All", "4")]


@pytest.mark.parametrize("op", ["bn_relu", "dropout"])
def test_a_wrong_gradient_is_not_timed(op, monkeypatch):
    real = layers.make_module

    def make_module(*arguments):
        module = real(*arguments)
        module.register_forward_hook(lambda _, inputs, y: y + (inputs[0] - inputs[0].detach()))
        return module

    monkeypatch.setattr(layers, "make_module", make_module)
    with pytest.raises(WrongResult, match="gradient"):
        command.time_case(Case(op, (8, 17, 7, 7)), 0)


@pytest.mark.parametrize("op", [op for op, entry in CATALOGUE.items() if entry.ways])
def test_every_op_runs_in_each_layout_mode_and_eager_way(op):
    """On torch's own ops, so this compiles nothing."""
    small = CATALOGUE[op].shapes.sizes[1]
    chosen = [case for case in cases.op_cases(op) if case.shape == small and case.dtype == "float32"]
    assert chosen
    with fastreg.backend("torch"):
        for case in chosen:
            case = case._replace(way="module") if case.way in cases.COMPILED else case
            work = layers.layer_work(case, torch.device("cpu"), {"stock": case.way})
            work.check()
            work.runs["stock"]()


def test_a_table_counts_the_large_losses():
    timings = [summary.Timing("", size, 1, stock) for size, stock in ((999_999, 0.5), (10**6, 0.94), (10**6, 0.96))]
    assert summary.table({"run": timings}).splitlines()[-1].split("|")[-2].strip() == "1"
