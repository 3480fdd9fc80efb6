"""The way in which a program runs changes neither its random numbers nor its gradient."""

import contextlib
import copy
import functools

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fastreg.fusion.compile  # noqa: F401
from fastreg import nn


@pytest.fixture(autouse=True)
def _no_compiled_code():
    torch.compiler.reset()


def test_backward_inside_a_compiled_function_keeps_the_mask():
    def step(x):
        y = nn.Dropout()(x * 1)
        y.sum().backward()
        return y

    x = torch.ones(4096, requires_grad=True)
    y = torch.compile(step, backend="fastreg")(x)
    assert torch.equal(x.grad, y)


def _nothing():
    return contextlib.nullcontext()


WATCHERS = {"flops": lambda: FlopCounterMode(display=False), "dual": forward_ad.dual_level}


@pytest.mark.parametrize("watcher", WATCHERS)
@pytest.mark.parametrize("around", ["forward", "backward"])
@pytest.mark.parametrize(("reentrant", "size"), [(True, 100_000), (False, 1000)])
def test_a_mode_around_one_direction_of_a_checkpoint(watcher, around, reentrant, size):
    x = torch.ones(size, requires_grad=True)
    with (WATCHERS[watcher] if around == "forward" else _nothing)():
        y = checkpoint(nn.Dropout(), x, use_reentrant=reentrant)
    with (WATCHERS[watcher] if around == "backward" else _nothing)():
        y.sum().backward()
    assert torch.equal(x.grad, y)


def test_a_checkpoint_that_inductor_compiles_again_before_backward():
    layer = nn.Dropout()
    block = torch.compile(lambda x: layer(x * 1))
    inputs = [torch.ones(rows, 256, requires_grad=True) for rows in (8, 12)]
    outputs = [checkpoint(block, x, use_reentrant=True) for x in inputs]
    sum(y.sum() for y in outputs).backward()
    assert all(torch.equal(x.grad, y) for x, y in zip(inputs, outputs, strict=True))


def test_compiled_autograd_recomputes_an_eager_checkpoint():
    x = torch.ones(512, requires_grad=True)
    y = checkpoint(nn.Dropout(), x, use_reentrant=True)
    with torch._dynamo.compiled_autograd._enable(torch.compile):
        y.sum().backward()
    assert torch.equal(x.grad, y)


@pytest.mark.parametrize(("backend", "budget"), [("inductor", 1), ("aot_eager", 0.3)])
def test_a_compiler_draws_each_seed_once_and_in_order(backend, budget):
    layer = nn.Dropout()

    def branches(x):
        first, _unused = layer(x), layer(x)
        second = checkpoint(lambda x: layer(x.sin()).cos(), x, use_reentrant=False)
        return layer(x).square(), second + 1, first

    found = []
    with torch._functorch.config.patch(activation_memory_budget=budget):
        for run in (branches, torch.compile(branches, backend=backend, fullgraph=True)):
            torch.manual_seed(0)
            outputs = run(x := torch.ones(64, requires_grad=True))
            found.append((outputs, torch.autograd.grad(sum(outputs).sum(), x), torch.rand(1)))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("pooled", [True, False])
@pytest.mark.parametrize("hooked", ["forward", "backward"])
def test_a_hook_around_one_direction_of_a_checkpoint(pooled, hooked):
    stock = torch.nn.Sequential(
        torch.nn.Conv2d(3, 4, 1), torch.nn.BatchNorm2d(4), torch.nn.ReLU(), *[torch.nn.MaxPool2d(2)] * pooled
    ).double()
    x, grads = torch.randn(2, 3, 6, 6, dtype=torch.float64), []
    for model in (fastreg.convert(copy.deepcopy(stock)), stock):
        hook = functools.partial(model[1].register_forward_hook, lambda *_: None)
        with (hook if hooked == "forward" else _nothing)():
            y = checkpoint(model, x, use_reentrant=False)
        with (hook if hooked == "backward" else _nothing)():
            grads.append(torch.autograd.grad(y.square().sum(), model[0].weight))
    torch.testing.assert_close(*grads)


@pytest.mark.parametrize("change", ["subclass", "float64", "gradient"])
def test_a_mask_keeps_to_its_image(change):
    class Mask(torch.Tensor):
        pass

    augment, x = fastreg.augment.ImageAugment(rotation_range=30, interpolation_order=0), torch.rand(4, 1, 9, 9)
    other = {"subclass": x.as_subclass(Mask), "float64": x.double(), "gradient": x.clone().requires_grad_()}[change]
    found = []
    for images in (x, other):
        torch.manual_seed(0)
        found.append(augment(images).float().tolist())
    assert found[0] == found[1]


def test_a_checkpoint_of_a_subclass_that_backward_turns_plain():
    class Tagged(torch.Tensor):
        pass

    model, x = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout(inplace=True)).double(), torch.randn(8, 3)
    grads = []
    for run in (model, lambda x: checkpoint(model, x.as_subclass(Tagged), use_reentrant=False)):
        torch.manual_seed(0)
        y = run(x.double())
        grads.append(torch.autograd.grad(y.square().sum(), model[0].weight)[0].as_subclass(torch.Tensor))
    assert type(y) is Tagged
    torch.testing.assert_close(*grads)


def test_a_registered_op_inside_a_dual_level():
    x = torch.ones(100, requires_grad=True)
    with forward_ad.dual_level(), FlopCounterMode(display=False):
        y = nn.Dropout()(x)
        y.sum().backward()
    assert torch.equal(x.grad, y)


def test_a_subclass_through_an_op_of_two_results():
    class Tagged(torch.Tensor):
        pass

    x, found = torch.randn(4, 8, dtype=torch.float64, requires_grad=True), []
    for given in (x, x.as_subclass(Tagged)):
        torch.manual_seed(0)
        y = nn.functional.dropout_add_layer_norm(given, x, None, None, 0.5)
        found.append(torch.autograd.grad(y.sin().sum(), x)[0].tolist())
    assert type(y) is Tagged and found[0] == found[1]


@pytest.mark.parametrize("checkpointed", [False, True])
def test_attentions_result_may_be_overwritten_and_its_keys_frozen(checkpointed):
    query, key = torch.randn(2, 1, 2, 8, 4, dtype=torch.float64)
    grads = []
    for double in (torch.mul, torch.Tensor.mul_):

        def block(query, double=double):
            return double(nn.functional.scaled_dot_product_attention(query, key, key, dropout_p=0.3), 2).square()

        torch.manual_seed(0)
        y = (
            checkpoint(block, query.requires_grad_(), use_reentrant=False)
            if checkpointed
            else block(query.requires_grad_())
        )
        grads.append(torch.autograd.grad(y.sum(), query))
    torch.testing.assert_close(*grads)


def test_a_subclass_that_enters_a_compiled_function():
    class Tagged(torch.Tensor):
        pass

    layer, found = nn.Dropout(), []
    for run in (layer, torch.compile(lambda x: layer(x), backend="aot_eager")):
        torch.manual_seed(0)
        found.append(run(torch.ones(64).as_subclass(Tagged)))
    assert type(found[1]) is Tagged and torch.equal(*found)
