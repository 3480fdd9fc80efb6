import re

import pytest

from benchmarks import chart


def texts(path):
    return re.findall(r"<text[^>]*>([^<]*)</text>", path.read_text(encoding="utf-8"))


def test_the_committed_chart_has_the_committed_figures(tmp_path):
    chart.save(chart.default_results(), tmp_path / "chart.svg")
    assert len(texts(chart.CHART)) > 2 * len(chart.default_results())
    assert texts(chart.CHART) == texts(tmp_path / "chart.svg"), "run python -m benchmarks.chart"


def test_a_row_is_against_the_best_peer_and_keeps_its_losses():
    seconds = [{"fastreg": 2, "eager": 1, "compile": 3}, {"fastreg": 1, "eager": 9, "compile": 8}]
    cases = [{"name": name, "seconds": times} for name, times in zip("ab", seconds, strict=True)]
    results = [{"title": title, "cases": cases} for title in ("Norm", "Net training step")]
    (layer,), models = chart.sections(results).values()
    assert layer.mean == pytest.approx(2)
    assert layer.cells() == ["Norm", "2.00×", "0.50 – 8.0"]
    assert [row.cells() for row in models] == [["Net, b", "8.0×", ""], ["Net, a", "0.50×", ""]]
