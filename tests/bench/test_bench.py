import argparse
import json
from functools import partial

import pytest
import torch

import fastreg
from benchmarks import native, tables
from fastreg.bench import command, measure, report
from fastreg.bench.case import Benchmark, Group, Settings, Target, Work, WrongResult, require_close
from fastreg.bench.groups import all_groups
from fastreg.bench.groups.models import check_step
from fastreg.tools import timing
from tests.support import needs_gpu


def bench(*words):
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    return command.run(parser.parse_args([str(word) for word in words]))


def test_a_run_is_printed_stored_and_tabulated(tmp_path, capsys, monkeypatch):
    words = [
        "dropout",
        "--cases",
        "163",
        "--no-compile",
        "--seconds",
        0,
        "--ceiling",
        50,
        "9000000:20",
        "--out",
        tmp_path,
    ]
    monkeypatch.delenv("THP_MEM_ALLOC_ENABLE", raising=False)
    monkeypatch.delenv("FASTREG_BACKEND", raising=False)
    assert bench(*words) == 0
    *tables_shown, legend = capsys.readouterr().out.split("\n\n")
    assert "32x163x7x7 channels_last" in tables_shown[1]
    headings = {cell.strip() for table in tables_shown[1::2] for cell in table.splitlines()[0].split("|")}
    assert {heading for heading in headings if heading not in legend} == {"Case", "Work", "Against the best of"}
    case = json.loads((tmp_path / "dropout.json").read_text())["cases"][0]
    size = 32 * 163 * 7 * 7 * 4
    assert case["saved_bytes"] == {"fastreg": 0, "eager": size}
    assert case["ceiling_share"] == pytest.approx(4 * size / case["seconds"]["fastreg"] / 50e9)

    monkeypatch.setenv("THP_MEM_ALLOC_ENABLE", "1")
    assert bench(*words) == 0
    assert (tmp_path / "dropout.torch_huge_pages.json").exists()
    page = tables.tables(tables.load(tmp_path))
    assert "Mean with huge pages" in page
    assert page.count("### Dropout") == 1


@needs_gpu
@pytest.mark.parametrize("options", [[], ["--cuda-graphs"]])
def test_on_a_gpu(options):
    assert bench("dropout", "bn_relu", "--cases", "163", "--no-compile", "--device", "cuda", *options) == 0


@pytest.mark.parametrize("name", ["noise", "batchnorm", "bn_add_relu", "bn_relu_pool3", "relu_dropout_pool"])
def test_the_checks_accept_torchs_own_results(name):
    with fastreg.backend("torch"):
        assert bench(name, "--cases", "163x7x7 channels_last", "--no-compile", "--check-only") == 0


@pytest.mark.parametrize(
    "wrong",
    [
        lambda x, *_: x * 1,
        lambda x, *_: torch.nn.functional.dropout(x, 0.3),
        lambda x, *_: torch.nn.functional.dropout(x.detach(), 0.2) + (x - x.detach()),
    ],
    ids=["no mask", "wrong rate", "wrong gradient"],
)
def test_a_wrong_result_is_neither_timed_nor_stored(wrong, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(fastreg.nn.Dropout, "forward", lambda _, x: wrong(x))
    assert bench("dropout", "--cases", "163", "--no-compile", "--out", tmp_path) == 1
    assert "dropout, 32x163x7x7 contiguous" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("actual", [torch.ones(3), torch.tensor([1, torch.nan]), torch.tensor([1, 1.01])])
def test_require_close_refuses(actual):
    with pytest.raises(WrongResult):
        require_close("y", actual, torch.ones(2))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["dropuot"], "no group 'dropuot'"),
        (["--cases", "nothing"], "no case's name"),
        (["--device", "cuda:99"], "no device"),
        (["--cuda-graphs"], "needs --device cuda"),
    ],
)
def test_bad_arguments(words, message, capsys):
    assert bench(*words) == 2
    assert message in capsys.readouterr().err


def test_a_group_without_its_peer_is_skipped_unless_named(monkeypatch, capsys):
    cases = [Benchmark("only", lambda _: Work({"fastreg": list, "peer": list}, list))]
    groups = {"a": Group("a", "A", cases, requires=["not_installed"]), "b": Group("b", "B", cases)}
    monkeypatch.setattr(command, "all_groups", lambda: groups)
    assert bench("--seconds", 0) == 0
    assert "Skipped: the group a needs not_installed" in capsys.readouterr().err
    assert bench("a") == 2


def test_the_help_has_each_default_and_an_example_that_parses():
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    assert all("(default: " in action.help for action in parser._actions if action.nargs != 0)
    assert command._selected(parser.parse_args(parser.epilog.partition("fastreg bench")[2].split()))


def test_every_group_is_listed(capsys):
    assert bench("--list") == 0
    assert len(capsys.readouterr().out.splitlines()) == len(all_groups()) + 2


@pytest.mark.parametrize("backend", ["numba"], indirect=True)
def test_a_whole_step_is_refused_for_wrong_outputs_or_gradients(backend):
    layers = torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4), torch.nn.ReLU(), torch.nn.Dropout(0.3)
    model, inputs = fastreg.convert(torch.nn.Sequential(*layers)), (torch.randn(4, 3, 8, 8),)

    def with_doubled_gradients(x):
        y = model(x)
        return 2 * y - y.detach()

    assert max(check_step(model, model, inputs, autocast=False).values()) < 1e-4
    with pytest.raises(WrongResult, match="outputs differ"):
        check_step(model, lambda x: 1.1 * model(x), inputs, autocast=False)
    with pytest.raises(WrongResult, match="gradients differ"):
        check_step(model, with_doubled_gradients, inputs, autocast=False)


def test_float64_clears_a_step_where_stock_is_the_inexact_side():
    model = torch.nn.Linear(8, 4)
    model.register_forward_hook(lambda _, args, y: 1.1 * y if y.dtype == torch.float32 else y)
    exact = model.forward  # this skips the hook
    assert max(check_step(model, exact, (torch.randn(4, 8),), autocast=False).values()) < 1e-4


def test_summary_takes_the_best_peer_of_each_case():
    cases = [
        {"name": "small", "seconds": {"fastreg": 2, "a": 1, "b": 8}},
        {"name": "large", "seconds": {"fastreg": 1, "a": 16, "b": 8}},
    ]
    targets = [Target(1.5), Target(1.5, worst=1), Target(6, peers=("b",)), Target(cases="large"), Target(peers=("c",))]
    rows = report.summary_rows(measure.group_result(Group("g", "G", [], targets), {"versions": {}}, cases))
    assert [(row["Mean"], row["Worst"], row["Met"]) for row in rows] == [
        ("2.00×", "0.500×", "yes"),
        ("2.00×", "0.500×", "no"),
        ("5.66×", "4.00×", "no"),
        ("8.00×", "8.00×", ""),
    ]


def test_the_timer_takes_turns_and_reports_time_per_call(monkeypatch):
    clock, calls = [0.0], []

    def costing(seconds):
        return lambda: (clock.append(clock[-1] + seconds), calls.append(seconds))

    monkeypatch.setattr(timing, "perf_counter", lambda: clock[-1])
    times = timing.time_interleaved({"quick": costing(1e-4), "slow": costing(1.0)}, torch.device("cpu"))
    assert times == pytest.approx({"quick": 1e-4, "slow": 1.0})
    assert calls.count(1.0) == 6  # three turns, each with an untimed call first
    assert calls.count(1e-4) > 500


def test_saved_bytes_counts_each_storage_once_and_no_parameters():
    x, layer = torch.ones(10, 20, requires_grad=True), torch.nn.Linear(20, 30)
    assert timing.saved_bytes(lambda: (layer(x).sum() + (x * x).sum()).backward()) == x.nbytes


def test_each_shape_is_compiled_past_dynamos_limit():
    graphs = []

    def build(size, _):
        x = torch.ones(size)
        peer = torch.compile(torch.nn.ReLU(), backend=lambda graph, _: graphs.append(graph) or graph, dynamic=False)
        return Work({"fastreg": list, "compile": lambda: peer(x)}, list)

    with torch._dynamo.config.patch(recompile_limit=1):
        for size in (2, 3):
            measure.prepare(Benchmark("", partial(build, size)), Settings())
    assert len(graphs) == 2


def test_the_probe_gives_a_rate_for_each_size():
    ceiling = native.probe_ceiling([2**16])
    assert list(ceiling) == [2**16]
    assert ceiling[2**16] > 0


def test_the_page_shows_the_committed_results():
    assert tables.PAGE.read_text(encoding="utf-8") == tables.page(), "run python -m benchmarks.tables"
