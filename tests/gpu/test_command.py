"""`python -m benchmarks.gpu`, dry: a typo found on a GPU costs its time."""

import json
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("triton")

from benchmarks import tables  # noqa: E402
from benchmarks.gpu import __main__ as command  # noqa: E402
from benchmarks.gpu import cases, groups, models, summary, tuner, worker  # noqa: E402
from benchmarks.gpu.turns import Turns  # noqa: E402
from fastreg.bench.case import Benchmark  # noqa: E402
from fastreg.tools.check import CHECKS  # noqa: E402

no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="these need the interpreter, and a GPU runs the real one")


def outcomes(folder):
    return {job["name"]: job["outcome"] for job in json.loads((folder / "summary.json").read_text())["jobs"]}


def work(folder, *job):
    with torch.backends.cudnn.flags(enabled=True):  # restores the flag that the worker sets
        return worker.main([*job, "--dry-run", "--out", str(folder)])


def test_a_dry_run_writes_results_that_the_tables_read(tmp_path, monkeypatch):
    """Without two packages that only the CPU's kernels and the downloads need."""
    for name in ("pooch", "platformdirs"):
        (tmp_path / f"{name}.py").write_text("raise ImportError")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert command.main(["smoke", "bench", "--only", "dropout2d", "rows", "--dry-run", "--out", str(tmp_path)]) == 0
    assert outcomes(tmp_path) == {"smoke-rows": "passed", "bench-dropout2d-bfloat16": "passed"}
    results = tables.load(tmp_path / "results")
    assert [result["conditions"]["cuda_graphs"] for result in results] == [False, True]
    assert "large 4x8x10x10 channels_last" in tables.tables(results)
    assert "| Dropout2d | bfloat16 | CUDA graphs |" in (tmp_path / "summary.md").read_text(encoding="utf-8")


def test_it_carries_on_past_failures_and_stops_at_its_deadline(tmp_path, monkeypatch, capsys):
    jobs = [
        command.Job("crashes", [sys.executable, "-c", "raise SystemExit('the cause')"]),
        command.Job("missing", [tmp_path / "absent"]),
        command.Job("works", [sys.executable, "-c", "print('fine')"]),
    ]
    monkeypatch.setattr(command, "stages", lambda arguments: [(jobs, 1)])
    assert command.main(["--dry-run", "--out", str(tmp_path)]) == 1
    assert outcomes(tmp_path) == {"crashes": "failed", "missing": "failed", "works": "passed"}
    assert (tmp_path / "logs" / "works.log").read_text() == "fine\n"

    assert "    the cause\n" in capsys.readouterr().out

    jobs.append(command.Job("new", [sys.executable, "-c", ""]))
    assert command.main(["--dry-run", "--resume", "--out", str(tmp_path)]) == 1
    assert capsys.readouterr().out.startswith("new: passed") and len(outcomes(tmp_path)) == 4

    slow = command.Job("slow", [sys.executable, "-S", "-c", "import time; time.sleep(600)"])
    monkeypatch.setattr(command, "_GRACE_SECONDS", 0.1)
    deadline = time.monotonic() + 1
    assert [command.run(slow, tmp_path, deadline, {})["outcome"] for _ in range(2)] == ["out of time", "not started"]


def test_the_jobs_for_a_real_gpu(tmp_path, monkeypatch):
    """Pytest collects what the sanitizer's jobs name, behind a stand-in that takes the real one's options."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=13e9))
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    ((tests, _), _), (sanitized, at_once) = command.stages(command.parse(["tests", "sanitize"]))
    assert tests.command[-2:] == ["-n", "2"] and at_once == 2
    assert all((command.ROOT / path).exists() for path in command._SANITIZED)

    stand_in = tmp_path / "compute-sanitizer"
    options = "--tool|--error-exitcode|--kernel-name|--report-api-errors"
    stand_in.write_text(f'#!/bin/sh\nwhile :; do case $1 in {options}) shift 2;; *) exec "$@" --co;; esac; done\n')
    stand_in.chmod(0o755)
    variables = command.environment(True) | {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    (job,) = [job for job in sanitized if job.name == "racecheck-training-test_penalties"]
    collected = subprocess.check_output(job.command, cwd=command.ROOT, env=variables, text=True)
    assert "test_any_sizes[triton]" in collected and "[numba" not in collected


def test_the_most_telling_jobs_come_first_and_each_has_a_name_of_its_own():
    arguments = command.parse(["--dry-run"])
    smoke, whole, *rest = [[job.name for job in jobs] for jobs, _ in command.stages(arguments)]
    assert smoke and all(name.startswith("smoke-") for name in smoke)
    assert all(any(text in name for name in CHECKS) for text in command._SMOKE.values())
    assert whole == [f"bench-{name}-float32" for name in models.NETWORKS]
    names = [*smoke, *whole, *(name for part in rest for name in part)]
    assert len(set(names)) == len(names) and {"check", "tests", "tests-huge", "sweep-0"} <= set(names)
    assert {name.split("-")[1] for name in names if name.startswith("bench-")} == set(groups.GROUPS)


def test_jobs_compile_together_and_all_time_alone_before_any_goes_on(tmp_path):
    events, together = [], threading.Barrier(3, timeout=60)

    def job(number):
        with closing(Turns(tmp_path)) as turns:
            together.wait()
            time.sleep(0.02 * number)
            events.append("compiled")
            with turns.alone():
                events.append("start")
                time.sleep(0.02)
                events.append("end")
            events.append("goes on")

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(job, range(3)))
    assert events == ["compiled"] * 3 + ["start", "end"] * 3 + ["goes on"] * 3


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
    monkeypatch.setattr(groups, "TARGETS", {})  # and so no Inductor
    assert work(tmp_path, "bench", "batchnorm") == 1 and "ZeroDivisionError" in capsys.readouterr().out
    (case,) = tables.load(tmp_path / "results")[0]["cases"]
    assert list(case["seconds"]) == ["fastreg", "eager", "eager, no cuDNN"]


@no_gpu
def test_the_sweep_times_each_launch_of_the_changes_that_have_an_effect(backend, tmp_path, monkeypatch):
    monkeypatch.setattr(tuner, "CHANGES", {"elementwise_vectors": (1,), "row_bytes": (64,)})
    assert cases.SWEPT[0].op == "dropout" and work(tmp_path, "sweep", "0") == 0
    launches = json.loads((tmp_path / "sweep" / "0.json").read_text(encoding="utf-8"))["launches"]
    assert [launch["change"] for launch in launches] == [{}, {}, *[{"elementwise_vectors": 1}] * 2]
    assert {launch["bytes"] for launch in launches} == {2 * 2 * 600 + 8}
    assert tuner.Tuner(len(cases.SWEPT) - 1, "cpu", True).launches({})
    assert "| Dropout, 2×3×10×10 NCHW bfloat16 |" in summary.page(tmp_path)


@no_gpu
def test_compile_peers_and_models_reach_the_summary(tmp_path, monkeypatch):
    monkeypatch.setattr(worker, "time_interleaved", lambda runs, *_: dict.fromkeys(runs, 1.0))
    monkeypatch.setattr(worker.measure, "time_interleaved", worker.time_interleaved)
    with torch.compiler.set_stance(force_backend="eager"):
        for names in (["dropout_add_layer_norm", "bfloat16"], ["unet"], ["augment_batched"]):
            assert work(tmp_path, "bench", *names) == 0
    assert {
        "| Dropout → + residual → LayerNorm, bfloat16, eager, large | compile | 1.00× | 1.00× | worst 1× | yes |",
        "| GroupNorm U-Net training step, batch 4, converted, CUDA graphs | 1000.00 | 1.00× | 1.00× | |",
        "| GroupNorm U-Net training step, batch 8, with Inductor, eager | 1000.00 | 1.00× | | 1.00× |",
        "| GroupNorm U-Net training step, autocast, eager, compile backend | eager | 1.00× | 1.00× | 1.5× | no |",
    } <= {" ".join(row.split()) for row in summary.page(tmp_path).splitlines()}


@pytest.mark.parametrize("name", models.NETWORKS)
def test_each_network_takes_its_batch_and_gives_logits_last(name):
    for package in models.NETWORKS[name].requires:
        pytest.importorskip(package)
    model, draw = models.NETWORKS[name].build(True)
    logits = model(draw(2))
    assert len(logits) == 2 and logits.shape[-1] >= 10


@no_gpu
def test_nothing_is_timed_without_a_gpu_or_its_kernels(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(worker.route, "_HAS_TRITON", False)
    for main, options, cause in ((command.main, [], "no GPU"), (worker.main, ["noise", "--dry-run"], "not installed")):
        with pytest.raises(SystemExit):
            main(["bench", *options, "--out", str(tmp_path)])
        assert cause in capsys.readouterr().err
