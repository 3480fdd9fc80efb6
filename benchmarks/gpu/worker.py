"""One job of `python -m benchmarks.gpu`, in a process of its own so that a fault on the device ends no other."""

import argparse
import functools
import gc
import json
import sys
import traceback
from contextlib import closing, contextmanager
from pathlib import Path

import torch

import fastreg
from benchmarks.gpu import groups, models
from benchmarks.gpu.tuner import Tuner
from benchmarks.gpu.turns import Turns
from fastreg.bench import measure, report
from fastreg.bench.case import Settings
from fastreg.bench.timer import graphed
from fastreg.ops import route
from fastreg.tools.timing import time_interleaved

FORMAT_VERSION = 1
_MODEL_SECONDS, _CASE_SECONDS, _LAUNCH_SECONDS = 2, 0.2, 0.015
_COPIED_BYTES = 2**29


class Worker:
    def __init__(self, dry, out, turns):
        self.dry, self.out, self.turns, self.failures = dry, out, turns, 0
        self.device = torch.device("cpu" if dry else "cuda")
        self.graphed = (lambda run: run) if dry else graphed

    def folder(self, name):
        (self.out / name).mkdir(exist_ok=True)
        return self.out / name

    @contextmanager
    def alone(self):
        """No other job runs inside this block, and none holds on to memory that it is not using."""
        torch.cuda.empty_cache()
        with self.turns.alone():
            try:
                yield
            finally:
                gc.collect()  # CUDA graphs hold gigabytes
                torch.cuda.empty_cache()

    @contextmanager
    def attempt(self, what):
        try:
            yield
        except Exception:
            self.failures += 1
            print(f"FAILED {what}\n{traceback.format_exc()}", flush=True)

    def seconds(self, runs, budget):
        return time_interleaved(runs, self.device, 0 if self.dry else budget)

    @functools.cached_property
    def ceiling(self):
        """GB/s, read plus written, of a copy far larger than the caches. Use it only inside `alone`."""
        source = torch.rand(256 if self.dry else _COPIED_BYTES // 4, device=self.device)
        target = source.clone()
        seconds = self.seconds({"copy": lambda: target.copy_(source)}, _CASE_SECONDS)["copy"]
        return {0: 2 * source.nbytes / seconds / 1e9}

    def bench(self, name, dtype):
        group, results = groups.variants(name, self.dry)[dtype], {}
        settings, records = Settings(self.device, dtype, name in groups.TARGETS), {False: [], True: []}
        seconds = 0 if self.dry else _MODEL_SECONDS if name in models.NETWORKS else _CASE_SECONDS

        def record(case, graphs):
            """Saves after each case, as the time may run out."""
            if graphs:
                case = case._replace(runs={side: self.graphed(run) for side, run in case.runs.items()})
            records[graphs].append(measure.time_case(case, self.device, seconds, self.ceiling))
            conditions = measure.conditions(settings._replace(cuda_graphs=graphs), self.ceiling)
            results[graphs] = measure.group_result(group, conditions, records[graphs])
            measure.save(results[graphs], self.folder("results"))

        for benchmark in group.cases:
            with self.attempt(f"{name}, {dtype}, {benchmark.name}"):
                case = measure.prepare(benchmark, settings)
                with self.alone():
                    for graphs in (False, True) if case.work.capturable else (False,):
                        record(case, graphs)
                    del case
        for result in results.values():
            print(*measure.variant(result["conditions"]), f"\n{report.case_table(result)}")

    def sweep(self, index):
        tuner, changes = Tuner(index, self.device, self.dry), []
        for change in tuner.changes():  # compiles and checks each
            with self.attempt(f"{tuner.label}, {change}"):
                changes += [change] if tuner.launches(change) else []
        with self.alone():
            rows = [row for change in changes for row in self.time_launches(tuner, change)]
            conditions = measure.conditions(Settings(self.device, cuda_graphs=True), self.ceiling)
            text = json.dumps({"format_version": FORMAT_VERSION, "conditions": conditions, "launches": rows}, indent=1)
            (self.folder("sweep") / f"{index}.json").write_text(text, encoding="utf-8")

    def time_launches(self, tuner, change):
        rows = []
        for kernel, moved, call in tuner.launches(change):
            seconds = self.seconds({kernel: self.graphed(call)}, _LAUNCH_SECONDS)[kernel]
            names = {"case": tuner.label, "change": change, "kernel": kernel}
            share = moved / seconds / 1e9 / self.ceiling[0]
            rows.append(names | {"bytes": moved, "seconds": seconds, "share_of_copy": share})
        shares = " ".join(f"{row['share_of_copy']:.0%}" for row in rows)
        total = sum(row["seconds"] for row in rows) * 1e6
        print(f"{tuner.label}, {change or 'default'}: {total:.1f} us; of copy: {shares}", flush=True)
        return rows


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["bench", "sweep"])
    parser.add_argument("name", help="a group, or the index of a case to sweep")
    parser.add_argument("dtype", nargs="?", default="float32", help="the group's")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--dry-run", action="store_true")
    arguments = parser.parse_args(argv)
    with closing(Turns(arguments.out)) as turns:
        worker = Worker(arguments.dry_run, arguments.out, turns)
        if reason := route.for_device("triton", torch.empty(0, device=worker.device).device).reason:
            parser.exit(1, f'"auto" would time torch against itself: {reason}\n')
        torch.backends.cudnn.benchmark = True
        dry_backend = "torch" if arguments.name in groups.TOO_LARGE_TO_INTERPRET else "triton"
        with fastreg.backend(dry_backend if arguments.dry_run else "auto" if arguments.part == "bench" else "triton"):
            if arguments.part == "bench":
                worker.bench(arguments.name, getattr(torch, arguments.dtype))
            else:
                worker.sweep(int(arguments.name))
    return 1 if worker.failures else 0


if __name__ == "__main__":
    sys.exit(main())
