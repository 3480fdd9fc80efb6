"""How time and memory grow at ten times the size, and what limits a large step: python -m benchmarks.scaling"""

import itertools
import json

import torch

from benchmarks.native import ROOT, probe_ceiling
from benchmarks.sweep import cases
from fastreg.bench import measure, report
from fastreg.bench.case import OURS, Settings
from fastreg.pipeline import allocator
from fastreg.tools.timing import time_interleaved

RESULTS = ROOT / "benchmarks" / "results" / "scaling.json"
BATCHES, SAMPLE = (2, 24, 240), (64, 80, 80)  # 3.3 MB, which stays in cache; 39 MB; 393 MB

_POOLED = 1 / 4 + 1 / 16  # the pooled values and their winners
# The bytes that the kernels read and write in a step, in units of the input's.
PASSES = {
    **dict.fromkeys(("batchnorm", "bn_relu", "bn_silu"), 8),
    **dict.fromkeys(("relu_bn_pool", "bn_relu_pool3"), 5 + 3 * _POOLED),
    "relu_dropout_pool": 2 + 2 * _POOLED,
    **dict.fromkeys(("dropout", "alpha_dropout", "gaussian_dropout", "channel_dropout"), 4),
    "noise": 2,
    "drop_block": 5,
    "penalty": 3,
}


def _allocated(run):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        run()
    return sum(max(event.nbytes(), 0) for event in profile.profiler.kineto_results.events())


def _measure(op, layout):
    steps = {}
    for batch in BATCHES:
        work, _ = cases.build(cases.Case(op, (batch, *SAMPLE), layout))
        work.check()
        steps[batch] = work.runs[OURS]
    nbytes = cases.Case(op, (BATCHES[-1], *SAMPLE)).nbytes
    # The ceiling moves with the machine's other guests, so each op is held against one taken beside it.
    seconds, (ceiling,) = time_interleaved(steps, torch.device("cpu"), 1), probe_ceiling([2**29]).values()
    return {
        "op": op,
        "layout": layout,
        "seconds": [seconds[batch] for batch in BATCHES],
        "allocated": [_allocated(steps[batch]) for batch in BATCHES],
        "traffic": PASSES[op] * nbytes,
        "ceiling": ceiling,
    }


def table(result):
    rows = []
    for case in result["cases"]:
        (cached, usual, large), allocated = case["seconds"], case["allocated"]
        share = case["traffic"] / large / 1e9 / case["ceiling"]
        rows.append(
            {"Op": case["op"], "Layout": case["layout"], "393 MB, ms": f"{large * 1e3:.1f}"}
            | {"Time": report.times(large / usual), "Memory": report.times(allocated[2] / allocated[1])}
            | {"Ceiling, GB/s": f"{case['ceiling']:.0f}", "Of ceiling": f"{share:.0%}"}
            | {"Time in cache": f"{cached / BATCHES[0] / (large / BATCHES[2]):.0%}"}
        )
    return report.markdown(rows)


def main():
    allocator.keep_freed_memory()
    measured = [_measure(*pair) for pair in itertools.product(PASSES, cases.LAYOUTS)]
    result = {"conditions": measure.conditions(Settings(), {}), "cases": measured}
    RESULTS.write_text(json.dumps(result, indent=1) + "\n", encoding="utf-8")
    print(table(result))


if __name__ == "__main__":
    main()
