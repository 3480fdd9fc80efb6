import copy
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fastreg
from fastreg.fusion import compile as compiling
from fastreg.pipeline import data
from fastreg.tools import agreement, compare, timing
from fastreg.tools.timing import Speedup
from tests.fusion.support import maps, scramble
from tests.fusion.test_reports import Block


def converted(*args, **options):
    return fastreg.compare(*args, **{"compiled": False, "seconds": 0, **options})


def distort(monkeypatch, what, change):
    """Changes one of fastreg's results, as a faulty kernel would."""
    real = agreement.Step.on_fastreg

    def on_fastreg(step, forward):
        results = real(step, forward)
        return results | {what: [change(tensor) for tensor in results[what]]}

    monkeypatch.setattr(agreement.Step, "on_fastreg", on_fastreg)


@pytest.mark.parametrize("seconds", [-1, torch.inf, torch.nan])
def test_it_refuses_a_duration_that_it_cannot_keep(seconds):
    with pytest.raises(ValueError, match="seconds has to be"):
        converted(nn.ReLU(), maps(), seconds=seconds)


@pytest.mark.parametrize("compile", [False, True])
def test_it_reports_agreement_time_and_memory(compile, launched):
    result = converted(Block(), maps(), compiled=compile, scale=2)
    assert set(result.difference) == {"outputs", "gradients", "buffers"}
    assert max(result.difference.values()) < 1e-12
    assert result.saved_bytes["fastreg"] < result.saved_bytes["torch"]
    assert result.speedup == result.seconds["torch"] / result.seconds["fastreg"]
    assert set(launched) == {"relu dropout pool", "norm add relu" if compile else "norm"}
    assert "Relative difference: outputs" in " ".join(str(result).split())
    assert str(result).startswith("Forward and backward, in training mode")
    assert ("not compiled" in result.setup) != compile and result.calls == {"numba": 2}
    assert result.agrees and result.verdict == "The results agree, within the rounding of float64."


def test_it_shows_a_disagreement(monkeypatch):
    distort(monkeypatch, "outputs", lambda y: 1.5 * y)
    with torch.no_grad():
        result = converted(Block().stem, maps())
    assert result.difference == {"outputs": pytest.approx(0.5)}
    assert result.saved_bytes == {"torch": 0, "fastreg": 0}
    assert not result.agrees and "Forward only" in str(result) and result.verdict.startswith("The outputs DISAGREE")


def test_it_allows_for_a_model_that_magnifies_rounding():
    class Chaotic(nn.Module):
        def forward(self, x):
            return (1e12 * x).sin()

    model = nn.Sequential(scramble(nn.BatchNorm2d(3)), Chaotic())
    before = copy.deepcopy(model.state_dict())
    result = converted(model, maps())
    assert result.difference["outputs"] > 1e-6 and result.agrees and "as closely as this model allows" in result.verdict
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_it_holds_a_masked_norm_against_torchs_arithmetic(launched):
    result = converted(fastreg.nn.BatchNorm2d(3), maps(), maps()[:, 0] > 0)
    assert 0 < result.difference["outputs"] < 1e-12 and result.agrees and set(launched) == {"norm"}


@pytest.mark.parametrize("samples", [1, 2])
def test_it_lends_its_masks_behind_a_channels_last_instance_norm(samples, matched):
    x = maps((samples, 3, 6, 6)).contiguous(memory_format=torch.channels_last).requires_grad_()
    result = converted(nn.Sequential(nn.InstanceNorm2d(3), nn.Dropout()), x)
    assert max(result.difference.values()) < 1e-12 and set(matched) == {"norm dropout"}


def test_it_gives_no_verdict_on_nan():
    result = converted(nn.Tanh().eval(), maps() * torch.nan)
    assert not result.agrees and "NaN is in torch's own outputs" in result.verdict
    assert "in eval mode" in str(result) and result.calls == {}


def test_it_lends_its_masks_to_checkpointed_layers_too():
    class Checkpointed(nn.Conv2d):
        def forward(self, x):
            return checkpoint(lambda x: F.dropout(F.conv2d(x, self.weight)), x, use_reentrant=False)

    result = converted(Checkpointed(3, 3, 1), maps(), compiled=True)
    assert result.difference["gradients"] < 1e-12


def test_nan_on_our_side_alone_is_a_disagreement(monkeypatch):
    distort(monkeypatch, "gradients", lambda grad: grad * torch.nan)
    assert converted(Block(), maps()).verdict.startswith("The gradients DISAGREE")


class Calling(nn.Linear):
    def __init__(self, function):
        super().__init__(14, 14)
        self.function, self.norm = function, nn.BatchNorm2d(3)

    def forward(self, x):
        return self.function(self, super().forward(self.norm(x)))


@pytest.mark.parametrize("source", ["numpy", "python", "own numpy", "own python", "own torch"])
def test_both_sides_get_the_same_draws_from_every_generator(source):
    draws = {
        "numpy": lambda _: np.random.rand(),
        "python": lambda _: random.random(),
        "own numpy": lambda layer: layer.numpy.random(),
        "own python": lambda layer: layer.python.random(),
        "own torch": lambda layer: float(torch.rand((), generator=layer.torch)),
    }

    def seeded():
        np.random.seed(0), random.seed(0)
        layer = Calling(lambda self, x: x * draws[source](self))
        layer.numpy, layer.python, layer.torch = np.random.default_rng(0), random.Random(0), torch.Generator()
        return layer

    first, model = draws[source](seeded()), seeded()
    result = converted(model, maps())
    assert result.agrees and max(result.difference.values()) < 1e-12 and draws[source](model) == first


def test_there_is_no_verdict_if_stock_does_not_repeat_itself():
    hidden = random.Random(0)
    result = converted(Calling(lambda _, x: x * hidden.random()), maps())
    assert not result.agrees and result.ways["convert"].agrees is None and "from run to run" in result.verdict


in_float32 = pytest.mark.parametrize("default_dtype", [torch.float32], indirect=True)


@in_float32
def test_real_images_on_which_stocks_batch_norm_loses_digits():
    model = nn.Sequential(nn.Conv2d(1, 32, 3), nn.ReLU(), nn.BatchNorm2d(32), nn.MaxPool2d(2), nn.Conv2d(32, 4, 3))
    images = data.load("sample").train[0][:128] / 255
    step = agreement.Step(model.to(memory_format=torch.channels_last), (images,), {})
    assert agreement.judge(step, model, step.on_fastreg(model), step.on_torch(model)).agrees


@in_float32
def test_float64_shows_that_stock_is_the_one_that_is_off(monkeypatch):
    real = agreement.Step.on_torch

    def on_torch(step, forward):  # as if it had lost digits in float32
        results = real(step, forward)
        return {what: [t if t.dtype == torch.float64 else 1.03 * t for t in results[what]] for what in results}

    monkeypatch.setattr(agreement.Step, "on_torch", on_torch)
    model = fastreg.weight_noise(Block(), 0.01)
    before = list(model.parameters()), torch.autograd.graph.get_gradient_edge(model.bn.weight).node
    result = converted(model, maps())
    assert result.agrees and "from float64, and torch's 3.0e-02" in result.verdict
    assert list(map(id, model.parameters())) == list(map(id, before[0]))
    assert torch.autograd.graph.get_gradient_edge(model.bn.weight).node is before[1]  # which DDP's hooks are on


@in_float32
@pytest.mark.parametrize(
    ("factor", "in_float64_too", "agrees"), [(1.002, False, True), (1.002, True, False), (1.1, False, False)]
)
def test_a_small_error_in_our_gradients_passes_only_if_float64_lacks_it(monkeypatch, factor, in_float64_too, agrees):
    distort(monkeypatch, "gradients", lambda g: g * factor if in_float64_too or g.dtype == torch.float32 else g)
    result = converted(Block(), maps())
    assert result.agrees == agrees and f"gradients are {factor - 1:.1e} from float64" in result.verdict


@in_float32
@pytest.mark.parametrize("function", [lambda _, x: x * torch.rand_like(x), lambda _, x: x @ torch.ones(14, 2)])
def test_a_model_that_is_another_in_float64_does_not_hide_an_error(monkeypatch, function):
    distort(monkeypatch, "gradients", lambda grad: 1.1 * grad)
    assert converted(Calling(function), maps()).verdict.startswith("The gradients DISAGREE: a float32 rounding")


def test_the_interval_holds_the_true_ratio_and_decides_the_outcome():
    noise = random.Random(0)

    def speedup(ratio, rounds):
        return Speedup.of(*([scale * noise.lognormvariate(0, 0.3) for _ in range(rounds)] for scale in (ratio, 1)))

    for rounds in (6, 30):
        assert (
            0.95 <= np.mean([each.low <= 1 <= each.high for each in (speedup(1, rounds) for _ in range(2000))]) < 0.99
        )
    assert [speedup(ratio, 30).outcome for ratio in (2, 1, 0.5)] == ["faster", "a tie", "slower"]
    assert str(Speedup.of([1.01] * 6, [1] * 6)) == "1.01x (1.01 to 1.01): a tie"


def with_times(monkeypatch, **seconds):
    """Every way runs as it would, but its time is given."""

    def rounds(runs, *arguments):
        for _ in timing.rounds(runs, *arguments):
            yield {name: [seconds[name]] for name in runs}

    monkeypatch.setattr(compare, "rounds", rounds)


@pytest.mark.parametrize(
    ("convert", "backend", "line"),
    [
        (2, 2, "Keep stock torch"),
        (1, 0.99, "Use: model = fastreg.convert(model)"),
        (3, 1, "Use: model = torch.compile(f"),
    ],
)
def test_it_names_the_simplest_of_the_fastest_ways(monkeypatch, convert, backend, line):
    with_times(monkeypatch, torch=2, convert=convert, backend=backend)
    graphs, real = [], compiling.compile_backend
    monkeypatch.setattr(compiling, "compile_backend", lambda *args: graphs.append(args) or real(*args))
    result = fastreg.compare(Block(), maps(), seconds=0)
    assert str(result).splitlines()[-1].startswith(line) and result.speedup == 2 / convert
    assert [way.agrees for way in result.ways.values()] == [True, True] and len(graphs) == 1


@pytest.mark.parametrize(("stalled", "count"), [(False, 6), (True, 9)])
def test_one_stalled_round_costs_more_rounds_and_not_the_outcome(monkeypatch, stalled, count):
    times = iter([{"torch": [2], "convert": [10 if stalled and index == 3 else 1]} for index in range(12)])
    monkeypatch.setattr(compare, "rounds", lambda *_: times)
    assert converted(nn.Tanh(), maps()).best == "convert" and len(list(times)) == 12 - count


def test_a_way_that_fails_or_disagrees_is_not_recommended(monkeypatch):
    with_times(monkeypatch, torch=2, convert=1)
    monkeypatch.setattr(compiling, "compile_backend", lambda *_: 1 / 0)
    distort(monkeypatch, "outputs", lambda y: 1.5 * y)
    result = fastreg.compare(Block(), maps(), seconds=0)
    assert (result.best, result.line) == ("torch", "") and "backend: It failed with BackendCompilerFailed" in str(
        result
    )


def test_inductor_gets_the_stock_model_on_request(monkeypatch):
    def backend(module, _):
        targets.extend(str(node.target) for node in module.graph.nodes)
        return module

    targets, real = [], compare.compile_apart
    with_times(monkeypatch, torch=3, convert=2, inductor=1)
    monkeypatch.setattr(compare, "compile_apart", lambda model, name: real(model, {"inductor": backend}[name]))
    result = converted(fastreg.convert(Block()), maps(), inductor=True)
    assert result.line == "model = torch.compile(model)" and targets and "fastreg" not in " ".join(targets)


def test_progress_shows_only_once_the_user_has_waited(monkeypatch, capsys):
    monkeypatch.setattr(compare, "perf_counter", lambda: 0)
    converted(nn.Tanh(), maps())
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr(compare, "perf_counter", iter(range(0, 1000, 10)).__next__)
    converted(nn.Tanh(), maps())
    assert "fastreg.compare: timed 6 of at least 6 rounds\n" in capsys.readouterr().err
