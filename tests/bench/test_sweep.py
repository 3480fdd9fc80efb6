"""python -m benchmarks.sweep"""

import sys

import pytest
import torch

import fastreg
from benchmarks import tables
from benchmarks.sweep import __main__ as command
from benchmarks.sweep import cases, summary
from fastreg.bench import layers
from fastreg.bench.case import WrongResult
from fastreg.tools.catalogue import CATALOGUE, Case


def test_a_run_writes_what_the_tables_read(tmp_path, monkeypatch, capsys):
    pattern = "^(bn_relu|dropout) 8x17x7x7 contiguous training float32 (module|converted)$"
    monkeypatch.setattr(sys, "argv", ["sweep", pattern, "--seconds", "0", "--out", str(tmp_path)])
    command.main()
    (timings,) = summary.load(tmp_path).values()
    assert len(timings) == 4 and timings[0].case in capsys.readouterr().out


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


def test_the_recorded_cases_are_still_in_the_sweep():
    recorded = {timing.case for timings in summary.load(tables.RESULTS / "sweep").values() for timing in timings}
    assert recorded and recorded <= set(map(str, cases.all_cases()))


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


def test_a_later_run_replaces_its_own_cases_and_those_of_other_conditions(tmp_path):
    conditions = {"cpu_capability": "AVX2", "threads": 2, "version": 1}
    first, second, again = (summary.Timing(name, 1, 1, stock) for name, stock in (("a", 1), ("b", 1), ("b", 2)))
    summary.save(tmp_path, conditions, [first, second])
    summary.save(tmp_path, conditions, [again])
    assert summary.load(tmp_path) == {"AVX2, 2 threads": [first, again]}
    summary.save(tmp_path, conditions | {"version": 2}, [second])
    assert summary.load(tmp_path) == {"AVX2, 2 threads": [second]}
