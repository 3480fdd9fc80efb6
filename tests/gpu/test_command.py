"""`python -m benchmarks.gpu`, dry: a typo found on a GPU costs its time."""

import json
import sys
import time

import pytest
import torch

pytest.importorskip("triton")

from benchmarks import tables  # noqa: E402
from benchmarks.gpu import __main__ as command  # noqa: E402
from benchmarks.gpu import cases, groups, tuner, worker  # noqa: E402
from fastreg.bench.case import Benchmark  # noqa: E402

no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="these need the interpreter, and a GPU runs the real one")


def outcomes(folder):
    return {job["name"]: job["outcome"] for job in json.loads((folder / "summary.json").read_text())["jobs"]}


def test_a_dry_run_writes_results_that_the_tables_read(tmp_path):
    assert command.main(["bench", "--only", "dropout2d", "--dry-run", "--out", str(tmp_path)]) == 0
    assert outcomes(tmp_path) == {"bench-dropout2d-bfloat16-warm": "passed", "bench-dropout2d": "passed"}
    results = tables.load(tmp_path / "results")
    assert [result["conditions"]["cuda_graphs"] for result in results] == [False, True]
    assert "large 4x4x10x10 channels_last" in tables.tables(results)


def test_it_carries_on_past_failures_and_stops_at_its_deadline(tmp_path, monkeypatch):
    jobs = [
        command.Job("crashes", [sys.executable, "-c", "raise SystemExit(3)"]),
        command.Job("missing", [tmp_path / "absent"]),
        command.Job("works", [sys.executable, "-c", "print('fine')"]),
    ]
    monkeypatch.setattr(command, "stages", lambda arguments: [(jobs, 1)])
    assert command.main(["--dry-run", "--out", str(tmp_path)]) == 1
    assert outcomes(tmp_path) == {"crashes": "failed", "missing": "failed", "works": "passed"}
    assert (tmp_path / "logs" / "works.log").read_text() == "fine\n"

    slow = command.Job("slow", [sys.executable, "-c", "import time; time.sleep(600)"])
    deadline = time.monotonic() + 1
    assert [command.run(slow, tmp_path, deadline, {})["outcome"] for _ in range(2)] == ["out of time", "not started"]


def test_every_part_has_jobs_with_names_of_their_own():
    arguments = command.parse(["tests", "sweep", "bench", "sanitize", "--dry-run"])
    names = [job.name for jobs, _ in command.stages(arguments) for job in jobs]
    assert len(set(names)) == len(names)
    assert {"tests", "tests-huge", "sweep", "racecheck", *(f"bench-{name}" for name in groups.GROUPS)} <= set(names)


@pytest.mark.parametrize("arguments", [["benhc"], ["--only", "nothing"]])
def test_misspelt_arguments_are_refused_before_any_work(arguments, capsys):
    with pytest.raises(SystemExit):
        command.parse([*arguments, "--dry-run"])
    assert arguments[-1] in capsys.readouterr().err


@no_gpu
def test_a_failing_case_leaves_the_others_timed(backend, tmp_path, monkeypatch, capsys):
    group = groups.variants("batchnorm", dry=True)[torch.float32]
    group = group._replace(cases=[Benchmark("broken", lambda settings: 1 / 0), group.cases[-1]])
    monkeypatch.setattr(groups, "variants", lambda name, dry: {torch.float32: group})
    dry = worker.Worker(True, True, tmp_path)
    dry.bench("batchnorm", [])
    assert dry.failures == 1 and "ZeroDivisionError" in capsys.readouterr().out
    (case,) = tables.load(tmp_path / "results")[0]["cases"]
    assert list(case["seconds"]) == ["fastreg", "eager", "eager, no cuDNN"]


@no_gpu
def test_the_sweep_times_each_launch_of_the_changes_that_have_an_effect(backend, tmp_path, monkeypatch):
    monkeypatch.setattr(tuner, "CHANGES", {"elementwise_vectors": (1,), "row_bytes": (64,)})
    dry = worker.Worker(True, True, tmp_path)
    dry.sweep([next(i for i, case in enumerate(cases.CASES) if case.op == "dropout")])
    launches = json.loads((tmp_path / "sweep.json").read_text(encoding="utf-8"))["launches"]
    assert [launch["change"] for launch in launches] == [{}, {}, *[{"elementwise_vectors": 1}] * 2]
    assert {launch["bytes"] for launch in launches} == {2 * 2 * 600 + 8}
