"""explain and compare."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fastreg
from fastreg.fusion import layers
from tests.fusion.support import compiled, maps, scramble


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 3, 1), nn.ReLU(), nn.Dropout(0.3), nn.MaxPool2d(2))
        self.bn, self.relu = scramble(nn.BatchNorm2d(3)), nn.ReLU(True)

    def forward(self, x, scale=1):
        x = self.stem(x.mul_(scale))
        return {"y": self.relu(self.bn(x) + x)}


def rows(report):
    return [(entry.layers, " ".join(entry.steps), entry.backend, entry.fused) for entry in report.entries]


STEM = (("stem.1", "stem.2", "stem.3"), "relu dropout max_pool", "numba", True)


def test_explain_lists_what_runs(launched):
    model = Block()
    report = fastreg.explain(model, maps(), scale=2)
    assert rows(report) == [STEM, (("bn",), "batch_norm", "numba", False), (("relu",), "relu", "torch", False)]
    assert launched == ["relu dropout pool", "norm"]
    assert 'Block.forward calls it: compile with backend="fastreg"' in report.entries[1].reason
    assert str(report).startswith("After fastreg.convert(model): 1 fused, 2 alone\n  fused  numba  relu > dropout")
    assert fastreg.explain(fastreg.convert(model), maps()).setup == "As it is"


@pytest.mark.parametrize("wrapped", [True, False])
def test_explain_follows_the_backend_for_a_compiled_model(wrapped, launched):
    model = Block()
    if wrapped:
        model = compiled(model)
    else:
        fastreg.convert(model).compile(backend=lambda *_: pytest.fail("the model's own backend ran"))
    stem, tail = fastreg.explain(model, maps()).entries
    assert (stem.steps, tail.steps) == (("relu", "dropout", "max_pool"), ("batch_norm", "add", "relu"))
    assert stem.layers[0].startswith("stem") and tail.layers[0] == "bn"
    assert launched == ["relu dropout pool", "norm add relu"]


def test_explain_gives_the_reasons_in_a_sequential():
    class Gate(nn.ReLU):
        pass

    hooked = nn.ReLU()
    hooked.register_forward_hook(lambda *_: None)
    reasons = {
        nn.ReLU(True): "overwrites a tensor",
        nn.BatchNorm2d(3): "nothing next to it",
        hooked: "hooks",
        Gate(): "subclass",
        nn.Dropout(0): "it is off",
        nn.MaxPool2d(3, 1): "stride 2",
        nn.Flatten(0, 1): None,
        nn.SiLU(): "not a batch of maps",
        nn.MaxPool2d(2): "not a batch of maps",
    }
    entries = fastreg.explain(nn.Sequential(*reasons), maps()).entries
    for entry, reason in zip(entries, filter(None, reasons.values()), strict=True):
        assert reason in entry.reason and not entry.fused
    with fastreg.backend("torch"):
        entries = fastreg.explain(nn.Sequential(nn.BatchNorm2d(3), nn.ReLU()), maps()).entries
    assert [(entry.backend, entry.reason) for entry in entries] == [("torch", "the torch backend is selected")] * 2


def test_explain_gives_the_reasons_in_a_graph():
    class Awkward(Block):
        def forward(self, x):
            y = self.bn(x)
            kept = checkpoint(lambda x: F.max_pool2d(F.dropout(x), 3), y, use_reentrant=False)
            return y.relu() + x[:1], kept, self.bn(x) + x[:1]

    entries = fastreg.explain(Awkward(), maps(), compiled=True).entries
    reasons = ["something else reads", "nothing next", "stride 2", "nothing next", "broadcasts"]
    for entry, reason in zip(entries, reasons, strict=True):
        assert reason in entry.reason and not entry.fused


class Branches(nn.Module):
    def __init__(self, noise):
        super().__init__()
        self.noise, self.conv = noise, nn.Conv2d(3, 3, 1)
        self.beside, self.first, self.second = (nn.BatchNorm2d(3) for _ in range(3))

    def forward(self, x):
        noisy = self.noise(x)
        return self.beside(x) + self.second(self.first(self.conv(noisy)))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    ("noise", "source"),
    [(nn.Dropout2d(), "noise"), (fastreg.nn.GaussianNoise(1), "noise"), (lambda x: F.dropout(x), "a call of dropout")],
)
def test_explain_warns_of_noise_ahead_of_a_norm(noise, source, training):
    with fastreg.backend("torch"):
        (warning,) = fastreg.explain(Branches(noise).train(training), maps()).warnings
    assert f"from {source} reaches the BatchNorm first," in warning and "fastreg.recalibrate" in warning


def test_explain_does_not_warn_where_no_statistic_is_affected():
    frozen = Branches(nn.Dropout())
    frozen.first.eval()
    for model in (frozen, Branches(nn.Dropout(0)), nn.Sequential(nn.BatchNorm2d(3), nn.Dropout())):
        with fastreg.backend("torch"):
            assert fastreg.explain(model, maps()).warnings == []


class Stateful(Block):
    def __init__(self):
        super().__init__()
        self.calls, self.log, self.fail = 0, [], False
        self.register_buffer("last", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        self.log.append(1)
        self.last = x.mean()
        self.stem[0].weight.data.mul_(0.5)
        y = super().forward(x, 2)
        if self.fail:
            raise KeyError("midway")
        return y


@pytest.mark.parametrize("fail", [False, True])
@pytest.mark.parametrize("report", [fastreg.explain, lambda *args: fastreg.compare(*args, seconds=0)])
def test_reports_change_nothing(report, fail):
    model, x = Stateful(), maps()
    model.fail = fail
    pending = model.bn(maps()).square().sum()
    before = copy.deepcopy((model.state_dict(), x, torch.get_rng_state()))
    modules = [(id(type(module)), set(vars(module)), len(module._forward_hooks)) for module in model.modules()]
    if fail:
        with pytest.raises(KeyError, match="midway"):
            report(model, x)
    else:
        report(model, x)
    torch.testing.assert_close((model.state_dict(), x, torch.get_rng_state()), before, rtol=0, atol=0)
    assert [(id(type(module)), set(vars(module)), len(module._forward_hooks)) for module in model.modules()] == modules
    assert (model.calls, model.log) == (0, [])
    assert all(parameter.grad is None for parameter in model.parameters())
    pending.backward()


@pytest.mark.parametrize("seconds", [-1, torch.inf, torch.nan])
def test_compare_refuses_a_duration_that_it_cannot_keep(seconds):
    with pytest.raises(ValueError, match="seconds has to be"):
        fastreg.compare(nn.ReLU(), maps(), seconds=seconds)


def test_lazy_layers_are_refused():
    with pytest.raises(ValueError, match="lazy layers"):
        fastreg.explain(nn.LazyBatchNorm2d(), maps())


@pytest.mark.parametrize("compile", [False, True])
def test_compare_reports_agreement_time_and_memory(compile, launched):
    result = fastreg.compare(Block(), maps(), compiled=compile, seconds=0, scale=2)
    assert set(result.difference) == {"outputs", "gradients", "buffers"}
    assert max(result.difference.values()) < 1e-12
    assert result.saved_bytes["fastreg"] < result.saved_bytes["torch"]
    assert result.speedup == result.seconds["torch"] / result.seconds["fastreg"]
    assert set(launched) == {"relu dropout pool", "norm add relu" if compile else "norm"}
    assert "relative difference: outputs" in str(result)


def test_compare_shows_a_disagreement(monkeypatch):
    real = layers._run_chain
    monkeypatch.setattr(layers, "_run_chain", lambda *args: 1.5 * real(*args))
    with torch.no_grad():
        result = fastreg.compare(Block().stem, maps(), seconds=0)
    assert result.difference == {"outputs": pytest.approx(0.5)}
    assert "saved for backward, MB        0.00      0.00\n" in str(result)


def test_compare_lends_its_masks_to_checkpointed_layers_too():
    class Checkpointed(nn.Conv2d):
        def forward(self, x):
            return checkpoint(lambda x: F.dropout(F.conv2d(x, self.weight)), x, use_reentrant=False)

    result = fastreg.compare(Checkpointed(3, 3, 1), maps(), compiled=True, seconds=0)
    assert result.difference["gradients"] < 1e-12
