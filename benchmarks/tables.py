"""Writes the tables of benchmarks/results beside their records: python -m benchmarks.tables"""

import json

from benchmarks import cnns, models
from benchmarks.native import ROOT
from fastreg.bench import report
from fastreg.bench.case import OURS
from fastreg.bench.groups import all_groups
from fastreg.bench.measure import variant

RESULTS = ROOT / "benchmarks" / "results"
PAGE = RESULTS / "README.md"
_WRITTEN = "`python -m benchmarks.tables` writes this page. [Benchmarks](../../docs/benchmarks.md) has the method."
_COLUMNS = {"torch_huge_pages": "Mean with huge pages", "bfloat16": "bfloat16", "float16": "float16"}
_UNTUNED = "Twenty CNNs that nothing was tuned on, in float32"


def load(folder):
    """The results of the table's groups in its order, with the default conditions first."""
    results = [json.loads(path.read_text(encoding="utf-8")) for path in sorted(folder.glob("*.json"))]
    results = [result for result in results if "group" in result]
    results.sort(key=lambda result: variant(result["conditions"]))
    return [result for name in all_groups() for result in results if result["group"] == name]


def _titled(result):
    settings = [word.replace("_", " ") for word in variant(result["conditions"])]
    return result | {"title": f"{result['title']} ({', '.join(settings)})" if settings else result["title"]}


def _machine(conditions):
    cpu = f"{conditions['cpu']} ({conditions['cpu_capability']}), {conditions['threads']} threads"
    return conditions["gpu"] or cpu


def _column(result):
    """The summary's column for a run on the CPU that differs from the default one in a single way, or None."""
    return _COLUMNS.get(" ".join(variant(result["conditions"])))


def _summary(results, others):
    rows = {
        (result["group"], *variant(result["conditions"])): [
            {heading: row[heading] for heading in report.SUMMARY}
            | {"Machine": result["conditions"]["gpu"] or result["conditions"]["cpu_capability"]}
            for row in report.summary_rows(_titled(result))
        ]
        for result in results
    }
    for result in others:
        for row, other in zip(rows[result["group"],], report.summary_rows(result), strict=True):
            row[_column(result)] = other["Mean"]
    return report.markdown([row for group in rows.values() for row in group])


def _machines(results):
    versions = {}
    for result in results:
        conditions = result["conditions"]
        versions.setdefault(_machine(conditions), {}).update(dict.fromkeys(conditions["versions"].items()))
    return "\n".join(f"- {machine}: {', '.join(map(' '.join, found))}." for machine, found in versions.items())


def tables(results):
    defaults = {result["group"] for result in results if not variant(result["conditions"])}
    others = [result for result in results if result["group"] in defaults and _column(result)]
    results = [result for result in results if result not in others]
    parts = ["## Layers, augmentation and penalties", _machines(results), _summary(results, others)]
    for result in map(_titled, results):
        parts += [f"### {result['title']}", report.case_table(result)]
    return "\n\n".join(parts) + "\n"


def load_models():
    paths = [models.RESULTS / f"{name}.json" for name in models.MODELS]
    return [json.loads(path.read_text(encoding="utf-8")) for path in paths if path.exists()]


def is_untuned(result):
    return result["group"].removesuffix("_contiguous") in cnns.UNTUNED


def _model_row(result):
    row = {"Model": result["title"], "Way": "backend" if models.MODELS[result["group"]].backend else "convert"}
    for case, suffix in zip(result["cases"], ("", ", heap kept"), strict=True):
        seconds = case["seconds"]
        row[f"fastreg, ms{suffix}"] = f"{seconds[OURS] * 1e3:,.0f}"
        for heading, side in (("eager", "eager"), ("Inductor", "compile")):
            row[heading + suffix] = report.times(seconds[side] / seconds[OURS])
    return row | {"Saved, MB": " / ".join(f"{saved / 1e6:,.0f}" for saved in case["saved_bytes"].values())}


def model_tables(results):
    parts = {"float32": [], "bfloat16": [], _UNTUNED: []}
    for result in results:
        parts[_UNTUNED if is_untuned(result) else result["conditions"]["dtype"]].append(_model_row(result))
    tables = [f"### {title}\n\n{report.markdown(rows)}" for title, rows in parts.items()]
    return "\n\n".join(["## Whole training steps", _machines(results), *tables]) + "\n"


def page():
    return f"# Results\n\n{_WRITTEN}\n\n{model_tables(load_models())}\n{tables(load(RESULTS))}"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
