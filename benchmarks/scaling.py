"""How time and memory grow at ten times the size, and what limits a large step: python -m benchmarks.scaling"""

import torch

from benchmarks.native import probe_ceiling
from fastreg.bench import report
from fastreg.bench.case import OURS
from fastreg.bench.layers import layer_work
from fastreg.pipeline import allocator
from fastreg.tools.catalogue import CATALOGUE, Case
from fastreg.tools.timing import time_interleaved

BATCHES = (2, 24, 240)  # 3.3 MB, which stays in cache; 39 MB; 393 MB


def _allocated(run):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        run()
    return sum(max(event.nbytes(), 0) for event in profile.profiler.kineto_results.events())


def _measure(op, layout):
    steps = {}
    for batch in BATCHES:
        case = Case(op, (batch, *CATALOGUE[op].shapes.sample), layout)
        work = layer_work(case, torch.device("cpu"), {})
        work.check()
        steps[batch] = work.runs[OURS]
    # The ceiling moves with the machine's other guests, so each op is held against one taken beside it.
    seconds, (ceiling,) = time_interleaved(steps, torch.device("cpu"), 1), probe_ceiling([2**29]).values()
    return {
        "op": op,
        "layout": layout,
        "seconds": [seconds[batch] for batch in BATCHES],
        "allocated": [_allocated(steps[batch]) for batch in BATCHES],
        "traffic": case.entry.moved * case.nbytes,
        "ceiling": ceiling,
    }


def table(cases):
    rows = []
    for case in cases:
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
    measured = [
        _measure(op, layout) for op, entry in CATALOGUE.items() if entry.moved for layout in entry.shapes.layouts
    ]
    print(table(measured))


if __name__ == "__main__":
    main()
