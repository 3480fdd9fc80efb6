"""Tests and times the Triton kernels on a GPU, the most telling things first, and carries on past whatever fails."""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "kernels"))  # a bare checkout has installed nothing

import torch  # noqa: E402

from benchmarks.gpu import cases, groups, models, summary  # noqa: E402

FORMAT_VERSION = 1
DEFAULT_PARTS = ("smoke", "models", "check", "tests", "bench", "sweep")
_BYTES_PER_WORKER = 6e9  # of GPU memory
_WORKERS_PER_MODEL = 2  # a whole model needs the memory of this many
# One of `fastreg check`'s names for each family of kernels.
_SMOKE = {
    "dropout": "dropout, bfloat16",
    "masking": "drop block",
    "chain": "relu > norm > pool",
    "groups": "group norm",
    "rows": "layer norm",
    "penalty": "penalty",
    "augment": "image augmentation",
}
_GRACE_SECONDS = 10  # for an interrupted pytest to print the failures so far
_LOG_TAIL = 15  # lines
# A test file whose own peers are not installed, such as Keras, must not stop the others.
_PYTEST = [
    sys.executable,
    "-m",
    "pytest",
    "-q",
    "--tb=short",
    "-p",
    "no:cacheprovider",
    "--continue-on-collection-errors",
]
_NOT_FOR_A_GPU = "not offline and not test_command and not gpu_code and not graph_safety"  # these stand in for one
# Only fastreg's kernels: torch's have reports of their own, and its probes of the driver fail by design.
_SANITIZER = [
    "compute-sanitizer",
    "--error-exitcode",
    "1",
    "--kernel-name",
    "kns=fastreg_",
    "--report-api-errors",
    "no",
]
# Between them, every family of kernels at ragged sizes.
_SANITIZED = (
    "tests/gpu/test_tiling.py",
    "tests/ops/test_rows_kernels.py",
    "tests/ops/test_groupnorm.py",
    "tests/ops/test_masked.py",
    "tests/ops/test_masking.py",
    "tests/training/test_penalties.py",
    "tests/augment/test_kernels.py",
)


class Job(NamedTuple):
    name: str
    command: list
    environment: dict = {}


def test_jobs(arguments):
    """Every test that takes the Triton backend or is about a GPU. Those past 2^31 elements get the memory alone."""
    workers = ["--collect-only"] if arguments.dry_run else ["-n", str(arguments.workers)]
    shared = [*_PYTEST, "tests", "-k", f"(triton or gpu or cuda) and {_NOT_FOR_A_GPU} and not past_2_3"]
    alone = [*_PYTEST, "tests/gpu/test_device.py", "-k", "past_2_3"]
    return [Job("tests", shared + workers), Job("tests-huge", alone)]


def sanitizer_jobs(arguments):
    uncached = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}  # or an overrun would land in torch's pool unseen
    for tool in ("memcheck", "racecheck"):
        for path in _SANITIZED:
            tests = [*_PYTEST, path, "-k", "(triton or tiling) and not graph"]  # a capture needs the pool
            command = [*tests, "--collect-only"] if arguments.dry_run else [*_SANITIZER, "--tool", tool, *tests]
            yield Job(f"{tool}-{'-'.join(Path(path).with_suffix('').parts[1:])}", command, uncached)


def stages(arguments):
    """Lists of jobs, each with how many may run at once. Jobs that run together take turns to time."""

    def worker(part, *names):
        command = [sys.executable, "-m", "benchmarks.gpu.worker", part, *names, "--out", arguments.out]
        return Job("-".join((part, *names)), command + ["--dry-run"] * arguments.dry_run)

    def check(name, *options):
        command = [sys.executable, "-m", "fastreg", "check", *options, "--device"]
        dry = Job(name, [*command, "cpu", "--no-speed"], {"FASTREG_BACKEND": "triton"})
        return dry if arguments.dry_run else Job(name, [*command, "cuda:0"])

    def chosen(name):
        return any(text in name for text in arguments.only or [""])

    def benchmarks(names):
        variants = [(name, dtype) for name in filter(chosen, names) for dtype in groups.variants(name)]
        return [worker("bench", name, str(dtype).removeprefix("torch.")) for name, dtype in variants]

    for part in arguments.parts or DEFAULT_PARTS:
        if part == "smoke":
            jobs = [check(f"smoke-{family}", name) for family, name in _SMOKE.items() if chosen(family)]
        elif part == "models":
            jobs = benchmarks(models.NETWORKS)
        elif part == "check":
            jobs = [check("check")]
        elif part == "tests":
            jobs = test_jobs(arguments)
        elif part == "bench":
            jobs = benchmarks(groups.OP_GROUPS)
        elif part == "sweep":
            jobs = [worker(part, str(i)) for i, case in enumerate(cases.SWEPT) if chosen(cases.label(case))]
        else:
            jobs = list(sanitizer_jobs(arguments))
        yield jobs, {"tests": 1, "models": max(arguments.workers // _WORKERS_PER_MODEL, 1)}.get(part, arguments.workers)


def stop(process):
    """With its compile and test workers."""
    os.killpg(process.pid, signal.SIGINT)
    with suppress(subprocess.TimeoutExpired):
        process.wait(_GRACE_SECONDS)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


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
            stop(process)
            outcome = "out of time"
    return {"name": job.name, "outcome": outcome, "seconds": round(time.monotonic() - start, 1)}


def parse(argv):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"{', '.join(DEFAULT_PARTS)} or sanitize (default: all but the last)")
    add("--only", nargs="+", metavar="TEXT", help="only the cases and groups whose name contains one of these")
    add("--out", type=Path, default=Path("gpu-results"), metavar="DIR", help="default: gpu-results")
    add("--minutes", type=float, default=9, help="stop after this long, keeping what is done (default: 9)")
    add("--resume", action="store_true", help="leave out the jobs that an earlier run with this --out has finished")
    add("--workers", type=int, help="processes that test or compile at once (default: by cores and GPU memory)")
    add("--dry-run", action="store_true", help="run the same logic on tiny CPU tensors in Triton's interpreter")
    arguments = parser.parse_args(argv)
    if unknown := set(arguments.parts) - {*DEFAULT_PARTS, "sanitize"}:
        parser.error(f"there is no part {', '.join(sorted(unknown))}")
    names = [*map(cases.label, cases.SWEPT), *groups.GROUPS, *_SMOKE]
    if unmatched := [text for text in arguments.only or () if not any(text in name for name in names)]:
        parser.error(f"no case or group has {' or '.join(unmatched)} in its name")
    if not (arguments.dry_run or torch.cuda.is_available()):
        parser.error("there is no GPU here; --dry-run needs none")
    if not arguments.workers:
        fit = 1 if arguments.dry_run else torch.cuda.get_device_properties(0).total_memory // _BYTES_PER_WORKER
        arguments.workers = max(1, min(os.cpu_count(), int(fit)))
    arguments.out = arguments.out.resolve()
    return arguments


def environment(dry):
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), str(ROOT / "kernels"), os.environ.get("PYTHONPATH")])),
        "PYTHONUNBUFFERED": "1",
        "TRITON_INTERPRET": str(int(dry)),
        "TORCHINDUCTOR_COMPILE_THREADS": str(max(os.cpu_count() // len(models.NETWORKS), 1)),  # jobs share the cores
        **({"CUDA_VISIBLE_DEVICES": ""} if dry else {}),
    }


def announce(outcome, out):
    print(f"{outcome['name']}: {outcome['outcome']}, {outcome['seconds']} s", flush=True)
    if outcome["outcome"] in ("failed", "out of time"):
        log = (out / "logs" / f"{outcome['name']}.log").read_text(encoding="utf-8", errors="replace")
        print(*(f"    {line[:200]}\n" for line in log.splitlines()[-_LOG_TAIL:]), sep="", end="", flush=True)


def main(argv=None):
    arguments = parse(argv)
    deadline, out, names = time.monotonic() + 60 * arguments.minutes, arguments.out, []
    (out / "logs").mkdir(parents=True, exist_ok=True)
    record, variables = out / "summary.json", environment(arguments.dry_run)
    earlier = json.loads(record.read_text(encoding="utf-8"))["jobs"] if record.exists() else []
    outcomes = {outcome["name"]: outcome for outcome in earlier}
    finished = [job["name"] for job in earlier if arguments.resume and job["outcome"] in ("passed", "failed")]
    for jobs, at_once in stages(arguments):
        names += [job.name for job in jobs]
        jobs = [job for job in jobs if job.name not in finished]
        with ThreadPoolExecutor(at_once) as pool:
            for outcome in pool.map(lambda job: run(job, out, deadline, variables), jobs):
                outcomes[outcome["name"]] = outcome
                announce(outcome, out)
                state = {"format_version": FORMAT_VERSION, "dry_run": arguments.dry_run, "jobs": [*outcomes.values()]}
                record.write_text(json.dumps(state, indent=1), encoding="utf-8")
    (out / "summary.md").write_text(page := summary.page(out), encoding="utf-8")
    unfinished = [name for name in names if outcomes[name]["outcome"] != "passed"]
    print(f"\n{page}Results and logs are in {out}. Did not pass: {', '.join(unfinished) or 'none'}.")
    return 1 if unfinished else 0


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it, and so would its jobs
    sys.exit(main())
