"""One page from whatever a folder's runs have measured: each figure beside the one that fastreg aims for."""

import json
from collections import defaultdict

from benchmarks.gpu import groups, models, sides
from fastreg.bench import report
from fastreg.bench.case import OURS

BANDWIDTH_SHARE = 0.9


def _load(path):
    return json.loads(path.read_text(encoding="utf-8"))


def _mode(result):
    return "CUDA graphs" if result["conditions"]["cuda_graphs"] else "eager"


def _gain(case, side):
    """Over eager torch; empty if the case has no such side."""
    seconds = case["seconds"]
    return report.times(seconds["eager"] / seconds[side]) if side in seconds else ""


def _verdict(met):
    return "yes" if met else "no"


def _launch_rows(launches):
    """Each case's launches together, in the default configuration and in the fastest."""
    totals = defaultdict(lambda: defaultdict(lambda: [0, 0]))
    for launch in launches:
        total = totals[launch["case"]][json.dumps(launch["change"])]
        total[0] += launch["share_of_copy"] * launch["seconds"]
        total[1] += launch["seconds"]
    for case, changes in totals.items():
        if "{}" in changes:
            ideal, seconds = changes["{}"]
            best = min(changes, key=lambda change: changes[change][1])
            yield {
                "Work": case,
                "Of copy": f"{ideal / seconds:.0%}",
                "Met": _verdict(ideal >= BANDWIDTH_SHARE * seconds),
                "Best change": "" if best == "{}" else f"{best}: {report.times(seconds / changes[best][1])}",
            }


def _step_rows(results):
    for result in results:
        shares = [
            case["ceiling_share"] for case in result["cases"] if "large" in case["name"] and case["ceiling_share"]
        ]
        if shares:
            work = {"Work": result["title"], "Dtype": result["conditions"]["dtype"], "Mode": _mode(result)}
            yield work | {"Of copy": f"{min(shares):.0%} to {max(shares):.0%}"}


def _target_rows(results):
    for result in results:
        if result["group"] in groups.TARGETS or result["group"] in models.NETWORKS:
            dtype = "autocast" if result["group"] in models.NETWORKS else result["conditions"]["dtype"]
            yield from report.summary_rows(result | {"title": f"{result['title']}, {dtype}, {_mode(result)}"})


def _model_rows(results):
    for result in results:
        for case in result["cases"] if result["group"] in models.NETWORKS else ():
            yield {
                "Work": f"{result['title']}, {case['name']}, {_mode(result)}",
                "Stock, ms": f"{case['seconds']['eager'] * 1e3:.2f}",
                "Auto": _gain(case, OURS),
                "Forced": _gain(case, sides.FORCED),
                "Inductor alone": _gain(case, "compile"),
            }


def page(folder):
    results = [_load(path) for path in sorted((folder / "results").glob("*.json"))]
    launches = [launch for path in sorted((folder / "sweep").glob("*.json")) for launch in _load(path)["launches"]]
    sections = {
        "Whole models against eager torch": _model_rows(results),
        "Targets": _target_rows(results),
        "Steps on the fewest bytes that any kernel could move": _step_rows(results),
        f"Launches on their own tensors' bytes, against {BANDWIDTH_SHARE:.0%} of a copy's rate": _launch_rows(launches),
    }
    tables = ((title, list(rows)) for title, rows in sections.items())
    check = folder / "logs" / "check.log"
    last = f"## fastreg check\n\n```\n{check.read_text('utf-8', 'replace')}```\n\n" if check.exists() else ""
    return "".join(f"## {title}\n\n{report.markdown(rows)}\n\n" for title, rows in tables if rows) + last
