"""What is remembered of one call must not leak into the next."""

import gc
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import fastreg
from fastreg import nn, torch_internals
from fastreg.ops.memo import find
from tests.compat.subjects import assert_close
from tests.support import python_frames


class Subclass(torch.Tensor):
    pass


def _freed(x):
    x.untyped_storage().resize_(0)
    return x


CHANGES = {
    "shape": lambda x: x[:2],
    "strides": lambda x: x.t(),
    "dtype": torch.Tensor.double,
    "device": lambda x: x.to("meta"),
    "gradient": torch.Tensor.requires_grad_,
    "negation": torch._neg_view,
    "sparsity": torch.Tensor.to_sparse,
    "type": lambda x: x.as_subclass(Subclass),
    "no memory": _freed,
    "absence": lambda x: None,
    "a number": lambda x: 1.0,
}


def decide(*_):
    return object()


def learnt(settings, tensors):
    find(decide, settings, tensors)
    return find(decide, settings, tensors)


@pytest.mark.parametrize("dynamos_guards", [True, False])
@pytest.mark.parametrize("change", CHANGES)
def test_a_decision_serves_like_tensors_only(change, dynamos_guards, monkeypatch):
    if not dynamos_guards:
        monkeypatch.setattr(torch_internals, "_TensorGuards", False)
    first = learnt((), (torch.ones(3), torch.ones(3, 3)))
    assert find(decide, (), (torch.ones(3), torch.zeros(3, 3))) is first
    assert find(decide, (), (torch.ones(3), CHANGES[change](torch.ones(3, 3)))) is not first
    assert find(decide, (), (torch.ones(3), torch.ones(3, 3))) is first


def test_settings_and_modes_count():
    x = (torch.ones(3),)
    decisions = [learnt((), x), learnt((1,), x)]
    for mode in (torch.no_grad(), FlopCounterMode(display=False), torch.autograd.forward_ad.dual_level()):
        with mode:
            decisions.append(learnt((), x))
    assert len(set(decisions)) == 5


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "trace",
    [
        lambda layer, x: make_fx(layer)(x),
        lambda layer, x: make_fx(layer, pre_dispatch=True)(x),
    ],
)
def test_a_tracer_sees_a_layer_that_has_run_before(trace):
    layer, (x, other) = nn.BatchNorm1d(3).double().eval(), torch.randn(2, 4, 3, dtype=torch.float64)
    expected, _ = layer(other), layer(other)
    assert_close(trace(layer, x)(other), expected)


def test_one_tensor_in_two_places():
    x, other = torch.ones(3), torch.ones(3)
    for attempt, (first, second) in enumerate([((x, x), (x, other)), ((x, other), (x, x))]):
        learnt((attempt,), first)
        assert find(decide, (attempt,), second) is find(decide, (attempt,), second)


def test_no_tensor_is_kept():
    layers, x = (
        nn.Sequential(nn.BatchNorm1d(3), nn.Dropout(), nn.Tanh(), nn.Dropout(), nn.FeatureAlphaDropout()),
        torch.ones(999, 3),
    )
    for _ in range(3):  # until both directions are remembered
        y = layers(x.requires_grad_())
        y.sum().backward()
    references = [weakref.ref(tensor) for tensor in (x, y, layers[0].weight, layers[0].running_mean)]
    del layers, x, y
    gc.collect()
    assert [reference() for reference in references] == [None] * 4


EDITS = [
    lambda layer: layer.train(not layer.training),
    lambda layer: setattr(layer, "eps", 2 * layer.eps),
    lambda layer: setattr(layer, "momentum", None if layer.momentum else 0.3),
    lambda layer: setattr(layer, "weight", torch.nn.Parameter(layer.weight.detach() + 1)),
    lambda layer: setattr(layer.bias, "data", (layer.bias.data + 1).repeat_interleave(2)[::2]),
    lambda layer: layer.weight.requires_grad_(not layer.weight.requires_grad),
    lambda layer: setattr(layer, "track_running_stats", not layer.track_running_stats),
]


@given(st.lists(st.sampled_from(EDITS), max_size=6))
def test_a_layer_follows_each_edit(edits):
    layers = [library.BatchNorm1d(3).double() for library in (nn, torch.nn)]
    x, grad = torch.randn(2, 5, 3, dtype=torch.float64)
    for edit in (*[lambda layer: None] * 3, *edits):
        results = []
        for layer in layers:
            edit(layer)
            y = layer(x.requires_grad_())
            leaves = [x, *(p for p in layer.parameters() if p.requires_grad)]
            results.append((y, torch.autograd.grad(y, leaves, grad), layer.state_dict()))
        assert_close(*results)


@pytest.mark.parametrize("converted", [False, True])
@pytest.mark.parametrize(
    ("build", "limit"),
    [
        (lambda names: names.BatchNorm2d(3), 25),
        (lambda names: names.Dropout(), 25),
        (lambda names: names.Sequential(names.BatchNorm2d(3), names.ReLU()), 35),
    ],
    ids=["norm", "dropout", "fused"],
)
def test_a_warm_step_enters_few_frames(build, limit, converted):
    layer = fastreg.convert(build(torch.nn)) if converted else build(nn)
    with fastreg.backend("numba"):
        assert python_frames(layer, torch.randn(4, 3, 4, 4)) <= limit


@pytest.mark.parametrize("name", ["BatchNorm2d", "LayerNorm", "GroupNorm", "Dropout"])
def test_handing_a_layer_to_torch_costs_a_few_frames(name):
    arguments, x = {"GroupNorm": (1, 4), "Dropout": ()}.get(name, (4,)), torch.randn(4, 4, 4, 4)
    stock = getattr(torch.nn, name)(*arguments)
    before = python_frames(stock, x)
    with fastreg.backend("torch"):
        assert python_frames(fastreg.convert(stock), x) <= before + 10
