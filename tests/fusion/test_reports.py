"""explain and compare."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fastreg
from fastreg.tools import explain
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
    report = fastreg.explain(model, maps(), scale=2, compiled=False)
    assert rows(report) == [STEM, (("bn",), "batch_norm", "numba", False), (("relu",), "relu", "torch", False)]
    assert launched == ["relu dropout pool", "norm"]
    assert report.entries[1].reason == "Block.forward calls it, not a Sequential"
    assert str(report).startswith("After fastreg.convert(model), in training mode: 1 fused, 2 alone\n  1 fused  numba ")
    assert "ompil" not in str(report) and "eval mode" not in str(report)
    report = fastreg.explain(fastreg.convert(model).eval(), maps(), compiled=False)
    assert (report.setup, report.mode) == ("As it is", "eval") and "off in eval mode" in str(report)


def test_explain_advises_compiling_only_where_that_fuses_more(monkeypatch):
    class Apart(Block):
        def forward(self, x):
            return self.relu(self.stem[0](self.bn(x)))

    assert "fuses 6 steps, against 3 without it" in fastreg.explain(Block(), maps()).advice
    assert "fuses nothing more" in str(fastreg.explain(Apart(), maps()))
    assert fastreg.explain(Block().stem, maps()).advice == ""
    monkeypatch.setattr(explain, "_watching_backend", lambda *_: 1 / 0)
    assert "fails with BackendCompilerFailed" in fastreg.explain(Apart(), maps()).advice


@pytest.mark.parametrize("columns", [40, 80])
def test_explain_groups_like_rows_and_fits_the_terminal(columns, monkeypatch):
    monkeypatch.setenv("COLUMNS", str(columns))
    model = nn.Sequential(*(Branches(nn.Dropout()) for _ in range(12)))
    with fastreg.backend("torch"):
        report = fastreg.explain(model, maps(), compiled=False)
    lines = str(report).splitlines()
    assert len(report.entries) == 48 and len(lines) < 1200 / columns and max(map(len, lines)) <= columns
    assert "36 alone torch batch_norm 0.beside and 35 more" in " ".join(str(report).split())
    assert len(report.warnings) == 12 and str(report).count("Warning") == 1 and "12 norms in all" in str(report)


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.ours, self.theirs = fastreg.nn.DropPath(0.5), pytest.importorskip("timm.layers").DropPath(0.5)

    def forward(self, x):
        y = F.scaled_dot_product_attention(x, x, x, dropout_p=0.1)
        return self.ours(y) * 2, self.theirs(x), F.dropout(x), F.dropout(F.gelu(x), 0.0)


def test_explain_lists_attention_drop_path_and_dropout_in_a_models_own_code():
    entries = fastreg.explain(Attending(), maps(), compiled=False).entries
    assert [(entry.layers, entry.steps, entry.reason) for entry in entries] == [
        (("Attending",), ("attention", "dropout"), "Attending.forward calls torch's function"),
        (("ours",), ("drop_path",), "torch multiplies as fast"),
        (("theirs",), ("drop_path",), "torch multiplies as fast"),
        (("Attending",), ("dropout",), "Attending.forward calls torch's function"),
    ]
    entries = fastreg.explain(Attending(), maps(), compiled=True).entries
    assert [" ".join(e.steps) for e in entries] == ["attention dropout", "drop_path", "drop_path", "dropout", "gelu"]


def test_explain_lists_every_norm_activation_and_dropout_that_stays_stock():
    llama = pytest.importorskip("transformers.models.llama.modeling_llama")
    ops, layers = pytest.importorskip("torchvision.ops"), pytest.importorskip("timm.layers")
    steps = [ops.FrozenBatchNorm2d(3), nn.PReLU(), layers.EvoNorm2dS0(3, 1), nn.Softsign(), nn.Flatten(2)]
    steps += [llama.LlamaRMSNorm(196), nn.LSTM(196, 2, 2, dropout=0.5)]
    entries = fastreg.explain(nn.Sequential(*steps), maps(), compiled=False).entries
    assert [(*entry.layers, *entry.steps, entry.backend) for entry in entries] == [
        ("0", "batch_norm", "numba"),
        ("1", "PReLU", "torch"),
        ("2", "EvoNorm2dS0", "torch"),
        ("3", "Softsign", "torch"),
        ("5", "rms_norm", "numba"),
        ("6", "dropout", "torch"),
    ]
    assert all(entry.reason for entry in entries)


def test_the_reports_on_a_transformer_layer():
    model, x = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), maps((2, 5, 8))
    report = fastreg.explain(model, x)
    residual = "dropout add layer_norm"
    assert [row[1] for row in rows(report) if row[3]] == ["attention dropout", residual, "relu dropout", residual]
    result = fastreg.compare(model, x, compiled=False, seconds=0)
    assert result.agrees and result.calls == {"numba": 4}
    with torch.no_grad():
        assert fastreg.explain(model.eval(), x).entries == []  # torch's fast path calls no layer


def test_explain_names_the_layers_of_a_converted_and_compiled_model():
    model = nn.Sequential(nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3)), nn.Conv2d(3, 3, 1))
    (entry,) = fastreg.explain(fastreg.convert(model), maps(), compiled=True).entries
    assert entry.layers == ("0.1",)


def test_explain_names_group_instance_and_masked_norms(matched):
    model = nn.Sequential(nn.GroupNorm(1, 3), nn.SiLU(), nn.Dropout(), nn.InstanceNorm2d(3, track_running_stats=True))
    report = fastreg.explain(model.append(nn.BatchNorm2d(3)), maps())
    assert [row[1:3] for row in rows(report)] == [
        (steps, "numba") for steps in ("group_norm silu dropout", "instance_norm", "batch_norm")
    ]
    assert [warning.split(",")[0] for warning in report.warnings] == ["noise from 2 reaches the InstanceNorm 3"]
    assert fastreg.explain(model[3].eval(), maps()).entries[0].steps == ("instance_norm",)
    (entry,) = fastreg.explain(fastreg.nn.BatchNorm2d(3), maps(), mask=maps()[:, 0] > 0).entries
    assert entry[1:3] == (("masked_batch_norm",), "numba")


@pytest.mark.parametrize("report", [fastreg.explain, lambda *args: fastreg.compare(*args, compiled=False, seconds=0)])
def test_another_thread_keeps_its_kernels_and_stays_out_of_the_report(report):
    def mask():
        torch.manual_seed(0)
        return tuple(fastreg.nn.functional.dropout(torch.ones(64)).tolist())

    class Waiting(nn.Module):
        def forward(self, x):
            others.add(pool.submit(mask).result())
            torch.manual_seed(0)
            own.add(tuple(fastreg.nn.functional.dropout(x).tolist()))
            return x

    others, own = set(), set()
    with ThreadPoolExecutor(1) as pool:
        result = report(nn.Sequential(Waiting()), torch.ones(64))
    with fastreg.backend("torch"):
        torchs = mask()
    assert others == {mask()} and own == {mask(), torchs}
    assert len(result.entries) == 1 if hasattr(result, "entries") else result.calls == {"numba": 1}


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
        (warning,) = fastreg.explain(Branches(noise).train(training), maps(), compiled=False).warnings
    assert f"from {source} reaches the BatchNorm first," in warning and "fastreg.recalibrate" in warning


def test_explain_does_not_warn_where_no_statistic_is_affected():
    frozen = Branches(nn.Dropout())
    frozen.first.eval()
    for model in (frozen, Branches(nn.Dropout(0)), nn.Sequential(nn.BatchNorm2d(3), nn.Dropout())):
        with fastreg.backend("torch"):
            assert fastreg.explain(model, maps(), compiled=False).warnings == []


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
@pytest.mark.parametrize("report", [fastreg.explain, lambda *args: fastreg.compare(*args, compiled=False, seconds=0)])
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


def test_lazy_layers_are_refused():
    with pytest.raises(ValueError, match="lazy layers"):
        fastreg.explain(nn.LazyBatchNorm2d(), maps())
