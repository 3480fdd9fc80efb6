import re

import pytest

from benchmarks import chart


def texts(path):
    return re.findall(r"<text[^>]*>([^<]*)</text>", path.read_text(encoding="utf-8"))


def test_the_committed_chart_has_the_committed_figures(tmp_path):
    chart.save(tmp_path / "chart.svg")
    assert len(texts(chart.CHART)) > 50
    assert texts(chart.CHART) == texts(tmp_path / "chart.svg"), "run python -m benchmarks.chart"


def test_a_row_is_against_the_best_peer_and_keeps_its_losses():
    seconds = [{"fastreg": 2, "eager": 1, "compile": 3}, {"fastreg": 1, "eager": 9, "compile": 8}]
    cases = [
        {"name": name, "seconds": times} for name, times in zip(("default heap", "heap kept"), seconds, strict=True)
    ]
    layer, model = (chart.row_of("Net", [{"cases": cases}], whole) for whole in (False, True))
    assert layer.speedups == [0.5, 8] and layer.mean == pytest.approx(2)
    assert model.cells() == ["Net", "0.50×", "8.0×"]
