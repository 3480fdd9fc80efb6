"""Tests, sweeps and benchmarks the Triton kernels on a GPU, and carries on past whatever fails."""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
sys.path.append(str(ROOT / "kernels"))  # a bare checkout has installed nothing

import torch  # noqa: E402

from benchmarks.gpu import cases, groups  # noqa: E402

FORMAT_VERSION = 1
DEFAULT_PARTS = ("tests", "sweep", "bench")
_BYTES_PER_WORKER = 6e9  # of GPU memory
_PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]


class Job(NamedTuple):
    name: str
    command: list
    environment: dict = {}


def test_jobs(arguments):
    """Every test that takes the Triton backend or is about a GPU. Those past 2^31 elements get the memory alone."""
    workers = ["--collect-only"] if arguments.dry_run else ["-n", str(arguments.workers)]
    shared = [*_PYTEST, "tests", "-k", "(triton or gpu or cuda) and not offline and not command and not past_2_3"]
    alone = [*_PYTEST, "tests/gpu/test_device.py", "-k", "past_2_3"]
    return [Job("tests", shared + workers), Job("tests-huge", alone)]


def sanitizer_jobs(arguments):
    tests = [*_PYTEST, "tests/gpu/test_tiling.py", *["--collect-only"] * arguments.dry_run]
    uncached = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}  # or an overrun would land in torch's pool unseen
    return [
        Job(
            tool,
            ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"] * (not arguments.dry_run) + tests,
            uncached,
        )
        for tool in ("memcheck", "racecheck")
    ]


def stages(arguments):
    """Lists of jobs, each with how many may run at once. Compiling is parallel; timing has the GPU to itself."""

    def worker(part, *names, warm=False):
        flags = ["--out", arguments.out, *["--dry-run"] * arguments.dry_run, *["--warm"] * warm]
        label = [part, *names[: None if warm or part == "bench" else 0], *["warm"] * warm]
        return Job("-".join(label), [sys.executable, "-m", "benchmarks.gpu.worker", part, *names, *flags])

    def chosen(name):
        return any(text in name for text in arguments.only or [""])

    for part in arguments.parts or DEFAULT_PARTS:
        if part == "tests":
            yield test_jobs(arguments), 1
        elif part == "sanitize":
            yield sanitizer_jobs(arguments), 2
        elif part == "sweep":
            indices = [str(i) for i, case in enumerate(cases.CASES) if chosen(cases.label(case))]
            yield [worker(part, i, warm=True) for i in indices], arguments.workers
            yield [worker(part, *indices)] if indices else [], 1
        else:
            names = [name for name in groups.GROUPS if chosen(name)]
            variants = [(name, str(dtype).removeprefix("torch.")) for name in names for dtype in groups.variants(name)]
            yield [worker(part, *variant, warm=True) for variant in variants], arguments.workers
            yield [worker(part, name) for name in names], 1


def run(job, out, deadline, environment):
    """The job's outcome and seconds. Its output goes to a log."""
    start = time.monotonic()
    if start >= deadline:
        return {"name": job.name, "outcome": "not started", "seconds": 0.0}
    with (out / "logs" / f"{job.name}.log").open("w", encoding="utf-8") as log:
        options = {"cwd": ROOT, "env": environment | job.environment, "stdout": log, "stderr": log}
        try:
            process = subprocess.Popen(job.command, start_new_session=True, **options)
        except OSError as error:
            print(error, file=log)
            return {"name": job.name, "outcome": "failed", "seconds": 0.0}
        try:
            outcome = "failed" if process.wait(deadline - start) else "passed"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)  # with its compile and test workers
            process.wait()
            outcome = "out of time"
    return {"name": job.name, "outcome": outcome, "seconds": round(time.monotonic() - start, 1)}


def parse(argv):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help="tests, sweep, bench or sanitize (default: the first three)")
    add("--only", nargs="+", metavar="TEXT", help="only the cases and groups whose name contains one of these")
    add("--out", type=Path, default=Path("gpu-results"), metavar="DIR", help="default: gpu-results")
    add("--minutes", type=float, default=9.5, help="stop after this long, keeping what is done (default: 9.5)")
    add("--workers", type=int, help="processes that test or compile at once (default: by cores and GPU memory)")
    add("--dry-run", action="store_true", help="run the same logic on tiny CPU tensors in Triton's interpreter")
    arguments = parser.parse_args(argv)
    if unknown := set(arguments.parts) - {*DEFAULT_PARTS, "sanitize"}:
        parser.error(f"there is no part {', '.join(sorted(unknown))}")
    names = [*map(cases.label, cases.CASES), *groups.GROUPS]
    if unmatched := [text for text in arguments.only or () if not any(text in name for name in names)]:
        parser.error(f"no case or group has {' or '.join(unmatched)} in its name")
    if not (arguments.dry_run or torch.cuda.is_available()):
        parser.error("there is no GPU here; --dry-run needs none")
    if not arguments.workers:
        fit = 1 if arguments.dry_run else torch.cuda.get_device_properties(0).total_memory // _BYTES_PER_WORKER
        arguments.workers = max(1, min(os.cpu_count(), int(fit)))
    arguments.out = arguments.out.resolve()
    return arguments


def main(argv=None):
    arguments = parse(argv)
    deadline, outcomes = time.monotonic() + 60 * arguments.minutes, []
    (arguments.out / "logs").mkdir(parents=True, exist_ok=True)
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), str(ROOT / "kernels"), os.environ.get("PYTHONPATH")])),
        "TRITON_INTERPRET": str(int(arguments.dry_run)),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",  # the jobs themselves fill the cores
    }
    if arguments.dry_run:
        environment["CUDA_VISIBLE_DEVICES"] = ""
    for jobs, at_once in stages(arguments):
        with ThreadPoolExecutor(at_once) as pool:
            for outcome in pool.map(lambda job: run(job, arguments.out, deadline, environment), jobs):
                outcomes.append(outcome)
                print(f"{outcome['name']}: {outcome['outcome']}, {outcome['seconds']} s", flush=True)
                summary = {"format_version": FORMAT_VERSION, "dry_run": arguments.dry_run, "jobs": outcomes}
                (arguments.out / "summary.json").write_text(json.dumps(summary, indent=1), encoding="utf-8")
    unfinished = [outcome["name"] for outcome in outcomes if outcome["outcome"] != "passed"]
    print(f"Results and logs are in {arguments.out}. Did not pass: {', '.join(unfinished) or 'none'}.")
    return 1 if unfinished else 0


if __name__ == "__main__":
    sys.exit(main())
