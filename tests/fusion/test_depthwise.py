"""Depthwise convolutions in a fusing Sequential and in the compile backend."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import fastreg
from fastreg.ops.depthwise import depthwise_op
from fastreg.training import weight_noise
from tests.fusion.support import assert_like_stock, compiled, maps, scramble

WHOLE = ("batch_norm", "relu6", "depthwise", "batch_norm", "relu6")
SHAPE = (3, 16, 9, 8)


def depthwise(size=3, kind=nn.Conv2d, **options):
    return kind(16, 16, size, **{"padding": size // 2, "groups": 16, "bias": False, **options})


def side():
    return nn.BatchNorm2d(16), nn.ReLU6(True)


def nested(convolution=None):
    first = nn.Sequential(nn.Conv2d(16, 16, 1), *side())
    return scramble(nn.Sequential(first, nn.Sequential(convolution or depthwise(), *side()), nn.Conv2d(16, 4, 1)))


def entries(model, **options):
    return [entry for entry in fastreg.explain(model, maps(SHAPE), **options).entries if "depthwise" in entry.steps]


@pytest.fixture
def convolved(monkeypatch):
    """For each forward kernel that ran: its head's norm, its size and its tail's norm."""
    found, real = [], depthwise_op.prepare

    def prepare(call, *examples):
        launch, settings = real(call, *examples), call.settings.depthwise
        return lambda *tensors: (
            found.append((settings.head_norm, settings.size, settings.tail_norm)) or launch(*tensors)
        )

    monkeypatch.setattr(depthwise_op, "prepare", prepare)
    return found


@pytest.mark.parametrize("way", ["converted", "backend", "converted, backend", "converted, aot_eager"])
def test_nested_blocks_fuse(way, convolved):
    model = nested(depthwise(5, stride=2))
    if "converted" in way:
        fastreg.convert(model)
    options = {"backend": "aot_eager"} if "aot_eager" in way else {}
    assert_like_stock(model, maps(SHAPE), forward=model if way == "converted" else compiled(model, **options))
    assert convolved == [("batch", 5, "batch")]


@pytest.mark.parametrize("compiles", [False, True])
def test_explain_names_the_layers(compiles):
    (entry,) = entries(nested(), compiled=compiles)
    assert entry.fused
    assert (entry.layers, entry.steps) == (("0.1", "0.2", "1.0", "1.1", "1.2"), WHOLE)


def test_the_filters_layout_decides_the_outputs_as_in_torch(convolved):
    model = scramble(nn.Sequential(*side(), depthwise(), *side())).to(memory_format=torch.channels_last)
    assert_like_stock(fastreg.convert(model), maps(SHAPE))
    assert convolved == [("batch", 3, "batch")]


class Subclass(nn.Conv2d):
    pass


def hooked(model):
    model[1][0].register_forward_hook(lambda *_: None)


@pytest.mark.parametrize(
    ("convolution", "change", "reason"),
    [
        (depthwise, hooked, "hooks"),
        (depthwise, lambda model: weight_noise(model[1][0], 0.1), "hooks"),
        (depthwise, lambda model: parametrize.register_parametrization(model[1][0], "weight", nn.Tanh()), "subclass"),
        (lambda: depthwise(kind=Subclass), id, "subclass"),
        (lambda: depthwise(padding_mode="reflect"), id, "zeros"),
        (lambda: depthwise(dilation=2), id, "undilated"),
        (lambda: depthwise(padding=2), id, "padded"),
    ],
)
def test_what_stops_it(convolution, change, reason, convolved, matched):
    model = fastreg.convert(nested(convolution()))
    change(model)
    (entry,) = entries(model)
    assert reason in entry.reason
    assert not convolved
    assert set(matched) == {"norm relu6"}


def test_a_hooked_block_is_called(matched):
    model, seen = fastreg.convert(nested()), []
    model[0].register_forward_hook(lambda _, __, y: seen.append(y.shape))
    with fastreg.backend("torch"):
        model(maps(SHAPE))
    assert seen == [SHAPE]


@pytest.mark.parametrize("compiles", [False, True])
def test_a_longer_chain_stays_whole_beside_a_lone_convolution(compiles, convolved, matched):
    layers = nn.ReLU(), nn.BatchNorm2d(16), depthwise(7, padding="same"), *side(), nn.MaxPool2d(2)
    model = fastreg.convert(scramble(nn.Sequential(*layers)))
    assert_like_stock(model, maps(SHAPE), forward=compiled(model) if compiles else model)
    assert convolved == [("", 7, "")]
    assert matched == ["relu norm", "norm relu6 pool"]


def test_layers_that_are_off_do_not_interrupt():
    off = nn.Identity(), nn.Dropout(0)
    model = nn.Sequential(*side(), *off, depthwise(), *copy.deepcopy(off), *side())
    assert [entry.steps for entry in entries(model)] == [WHOLE]


@pytest.mark.parametrize("compiles", [False, True])
def test_one_norm_on_both_sides_is_updated_twice(compiles):
    norm = nn.BatchNorm2d(16)
    model = fastreg.convert(scramble(nn.Sequential(norm, nn.ReLU6(), depthwise(), norm, nn.ReLU6())))
    assert_like_stock(model, maps(SHAPE), forward=compiled(model) if compiles else model)


def test_the_backend_leaves_out_a_head_that_something_else_reads(convolved, matched):
    class Skip(nn.Module):
        def __init__(self):
            super().__init__()
            self.head, self.convolution = nn.Sequential(*side()), depthwise()

        def forward(self, x):
            x = self.head(x)
            return self.convolution(x) * x

    model = scramble(Skip())
    assert_like_stock(model, maps(SHAPE), forward=compiled(model))
    assert convolved == [("", 3, "")]


@pytest.mark.parametrize("default_dtype", [torch.float32], indirect=True)
def test_autocast_casts_and_nothing_else_does(convolved):
    model, x = fastreg.convert(nn.Sequential(depthwise())), maps(SHAPE)
    with torch.autocast("cpu", torch.bfloat16):
        y, expected = model(x), model[0](x)
    assert convolved == [("", 3, "")]
    torch.testing.assert_close(y, expected)
    with pytest.raises(RuntimeError, match="type"):
        model(x.bfloat16())


@pytest.mark.parametrize("default_dtype", [torch.float32], indirect=True)
@pytest.mark.parametrize("training", [False, True])
def test_few_channels_last_fuse_only_with_batch_statistics(convolved, training):
    model = fastreg.convert(nn.Sequential(nn.Conv2d(3, 3, 3, groups=3), nn.BatchNorm2d(3))).train(training)
    model.to(memory_format=torch.channels_last)
    assert_like_stock(model, torch.randn(2, 3, 9, 9))
    assert bool(convolved) == training


def test_a_norm_of_another_rank_raises_as_in_torch():
    with pytest.raises(ValueError, match="expected 2D or 3D input"):
        fastreg.convert(nn.Sequential(nn.BatchNorm1d(16), depthwise()))(maps(SHAPE))
