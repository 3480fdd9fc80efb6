"""Rewrites the tables of docs/benchmarks.md from benchmarks/results: python -m benchmarks.tables"""

import json

from benchmarks.native import ROOT
from fastreg.bench import report
from fastreg.bench.groups import all_groups
from fastreg.bench.measure import variant

PAGE = ROOT / "docs" / "benchmarks.md"
MARKER = "<!-- `python -m benchmarks.tables` writes the rest of this page. -->"


def load(folder):
    """The results of the table's groups in its order, with the default conditions first."""
    results = [json.loads(path.read_text(encoding="utf-8")) for path in sorted(folder.glob("*.json"))]
    results.sort(key=lambda result: variant(result["conditions"]))
    return [result for name in all_groups() for result in results if result.get("group") == name]


def _titled(result):
    settings = [word.replace("_", " ") for word in variant(result["conditions"] | {"torch_huge_pages": False})]
    return result | {"title": f"{result['title']} ({', '.join(settings)})" if settings else result["title"]}


def _machine(conditions):
    cpu = f"{conditions['cpu']} ({conditions['cpu_capability']}), {conditions['threads']} threads"
    return conditions["gpu"] or cpu


def _summary(results, with_huge_pages):
    means = {
        (row["Work"], row["Against the best of"]): {"Mean with huge pages": row["Mean"]}
        for result in with_huge_pages
        for row in report.summary_rows(result)
    }
    rows = [row for result in results for row in report.summary_rows(result)]
    return report.markdown([row | means.get((row["Work"], row["Against the best of"]), {}) for row in rows])


def _machines(results):
    versions = {}
    for result in results:
        conditions = result["conditions"]
        versions.setdefault(_machine(conditions), {}).update(dict.fromkeys(conditions["versions"].items()))
    return "\n".join(f"- {machine}: {', '.join(map(' '.join, found))}." for machine, found in versions.items())


def tables(results):
    results = [_titled(result) for result in results]
    with_huge_pages = [result for result in results if result["conditions"]["torch_huge_pages"]]
    results = [result for result in results if not result["conditions"]["torch_huge_pages"]]
    parts = ["## Results", _machines(results), _summary(results, with_huge_pages)]
    for result in results:
        parts += [f"### {result['title']}", report.case_table(result)]
    return "\n\n".join(parts) + "\n"


def page():
    introduction = PAGE.read_text(encoding="utf-8").partition(MARKER)[0]
    return f"{introduction}{MARKER}\n\n{tables(load(ROOT / 'benchmarks' / 'results'))}"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
