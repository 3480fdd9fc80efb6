"""The table of cases under pytest-benchmark, which keeps fastreg's own times for comparison between commits."""

import pytest

from fastreg.bench import measure, report
from fastreg.bench.case import OURS
from fastreg.bench.groups import all_groups
from fastreg.tools.timing import finish

CASES = [
    pytest.param(group, case, id=f"{group.name}-{case.name}") for group in all_groups().values() for case in group.cases
]


@pytest.mark.benchmark(max_time=0.2, min_rounds=3)
@pytest.mark.parametrize(("group", "case"), CASES)
def test_case(benchmark, record_property, settings, ceiling, group, case):
    for package in group.requires:
        pytest.importorskip(package)
    prepared = measure.prepare(case, settings)
    record = measure.time_case(prepared, settings.device, 0.5, ceiling)
    record_property("row", {"Group": group.name, **report.case_row(record)})
    benchmark.group, benchmark.extra_info = group.name, record

    def step():
        prepared.runs[OURS]()
        finish(settings.device)

    benchmark(step)
