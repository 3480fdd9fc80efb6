"""python -m benchmarks.sweep [PATTERN]: check and time the cases, and list them from the slowest against stock."""

import argparse
import re

import torch
from rich.progress import track

from benchmarks.sweep import cases, summary
from fastreg.bench.layers import layer_work
from fastreg.tools.timing import time_interleaved

_DOUBTFUL = 1.15  # a ratio under this is timed again several times, and the median of those stands
_REPEATS = 9


def time_case(case, seconds):
    torch.compiler.reset()
    torch.manual_seed(0)
    work = layer_work(case, torch.device("cpu"), {"stock": "inductor" if case.way in cases.COMPILED else case.way})
    with torch.set_grad_enabled(case.tracked):
        work.check()
        work.runs["stock"]()
        times = time_interleaved(work.runs, torch.device("cpu"), seconds)
        if times["stock"] < _DOUBTFUL * times["fastreg"]:
            again = [time_interleaved(work.runs, torch.device("cpu"), seconds) for _ in range(_REPEATS)]
            times = sorted(again, key=lambda times: times["stock"] / times["fastreg"])[_REPEATS // 2]
    return summary.Timing(str(case), case.nbytes, times["fastreg"], times["stock"])


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="only the cases whose name matches this expression")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--seconds", type=float, default=0.004, help="the length of a turn (default: 0.004)")
    parser.add_argument("--worst", type=int, default=30, help="how many cases to list (default: 30)")
    arguments = parser.parse_args()
    chosen = [case for case in cases.all_cases() if re.search(arguments.pattern, str(case))]
    if not chosen:
        parser.error(f"no case matches {arguments.pattern!r}")
    torch.set_num_threads(arguments.threads)
    timings = [
        time_case(case, arguments.seconds) for case in track(chosen, "Timing", auto_refresh=False, transient=True)
    ]
    by_op = {case.op: [] for case in chosen}
    for case, timing in zip(chosen, timings, strict=True):
        by_op[case.op].append(timing)
    print(summary.worst_table(timings, arguments.worst), summary.table(by_op | {"All": timings}), sep="\n\n")


if __name__ == "__main__":
    main()
