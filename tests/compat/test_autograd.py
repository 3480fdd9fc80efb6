"""Autograd's features, on the kernels."""

import copy

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import fastreg
from fastreg import nn
from tests.compat.subjects import RANDOM, assert_close, assert_equal, build, every_subject, maps, ramp, seeded, step

IN_PLACE = [nn.Dropout(0.3, inplace=True), nn.Dropout2d(0.3, inplace=True)]


@every_subject
def test_backward_overwrites_neither_its_gradient_nor_what_it_saved(device, name):
    module, x, other = build(name, device), maps(device), maps(device)
    before = x.detach().clone()
    y = module(x)
    other = other[..., : y.shape[2], : y.shape[3]]
    total, grad = y + other, ramp(y)
    first, second = (torch.autograd.grad(total, (x, other), grad, retain_graph=True) for _ in range(2))
    assert_equal([*first, first[1], grad, x], [*second, ramp(y), ramp(y), before])


@every_subject
def test_a_later_in_place_op(device, name):
    module, x = build(name, device), maps(device)
    actual = step(module, x, lambda x: module(x).add_(x.sum()).relu_())
    assert_equal(actual, step(module, x, lambda x: module(x).add(x.sum()).relu()))


@pytest.mark.parametrize("layer", IN_PLACE, ids=str)
@pytest.mark.parametrize("tracked", [True, False])
@pytest.mark.parametrize("part", [lambda y: y, lambda y: y[:1]], ids=["whole", "view"])
def test_overwriting_what_another_op_saved_is_noticed(device, layer, tracked, part):
    y = maps(device).sigmoid()
    with torch.set_grad_enabled(tracked):
        layer(part(y))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("name", ["norm", "norm relu", "norm relu dropout pool", "penalty"])
def test_overwriting_what_a_kernel_saved_is_noticed(device, name):
    x = maps(device) * 1
    y = build(name, device)(x)
    x.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@every_subject
def test_second_derivatives(device, name):
    module, x = build(name, device), maps(device)
    function = seeded(lambda x, *_: module(x))  # the check moves the parameters in place
    inputs = (x, *module.parameters())
    y = function(x)
    assert_close(list(torch.autograd.grad(y, inputs, ramp(y), create_graph=True)), step(module, x)[1:])
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True, check_undefined_grad=False)


@every_subject
@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_repeats_the_mask(device, name, reentrant):
    module, x = build(name, device), maps(device)

    def squared(x):
        return module(x).square()

    def layer_by_layer(x):
        return torch.nn.Sequential.forward(module, x).square()

    alike = layer_by_layer if isinstance(module, torch.nn.Sequential) and not reentrant else squared
    assert_equal(step(module, x, lambda x: checkpoint(squared, x, use_reentrant=reentrant)), step(module, x, alike))


@every_subject
def test_saved_tensor_hooks_may_change_the_strides(device, name):
    module, x = build(name, device), maps(device)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: torch.stack((t, t), -1), lambda t: t[..., 0]):
        actual = step(module, x)
    assert_equal(actual, step(module, x))


def test_a_lossy_hook_leaves_the_statistics_and_the_seed_exact(device):
    module = build("norm relu dropout pool", device)
    x = (maps(device) + 2**20).float().double()
    with torch.no_grad():
        module[0].bias.copy_(module[0].bias.float())
    with torch.autograd.graph.saved_tensors_hooks(lambda t: (t.float(), t.dtype), lambda t: t[0].to(t[1])):
        actual = step(module, x)
    assert_equal(actual, step(module, x))


@every_subject
def test_gradients_that_a_kernel_cannot_read(device, name):
    module, x = build(name, device), maps(device)
    module(x)  # so that the next call is remembered
    y = module(x)

    def pull(grad, **options):
        return torch.autograd.grad(y, x, grad, retain_graph=True, **options)[0]

    grads = torch.stack((ramp(y), torch.randn_like(y)))
    expected = torch.stack([pull(grad) for grad in grads])
    assert_close(pull(grads, is_grads_batched=True), expected)
    assert_close(torch.func.vmap(pull)(grads), expected)
    assert_close(pull(torch._neg_view(grads[0])), -expected[0])
    assert_close(make_fx(lambda grad: pull(grad))(grads[0])(grads[1]), expected[1])
    with forward_ad.dual_level():
        assert_close(torch.stack(forward_ad.unpack_dual(pull(forward_ad.make_dual(*grads)))), expected)
    assert not torch.autograd.grad(y.sgn().sum(), x)[0].any()  # autograd's zero tensor has no memory


@every_subject
def test_inference_mode_and_deterministic_mode(device, name):
    module, x = build(name, device), maps(device)
    expected = step(module, x)
    torch.use_deterministic_algorithms(True)  # this also fills each new buffer with NaN
    try:
        assert_equal(step(module, x), expected)
    finally:
        torch.use_deterministic_algorithms(False)
    if name in RANDOM and "pool" in name:  # without winners, these would be two more variants
        return
    with torch.inference_mode():
        assert_equal(seeded(module)(x.clone()), expected[0])


@pytest.mark.parametrize("layer", IN_PLACE, ids=str)
def test_an_inference_tensor_is_overwritten_only_in_inference_mode(device, layer):
    with torch.inference_mode():
        x = torch.ones(4, 8, 1, 2, dtype=torch.float64, device=device)
        assert layer(x) is x
    assert (x == 0).any()
    with pytest.raises(RuntimeError, match="[Ii]nference"):
        layer(x)


def test_autocast_and_loss_scaling(device):
    layers = [nn.Conv2d(3, 3, 1, bias=False), nn.BatchNorm2d(3), nn.ReLU(), nn.Flatten(), nn.Linear(48, 2)]
    model, x = nn.Sequential(*layers).to(device), maps(device).float().detach()
    outcomes = []
    for each in (fastreg.revert(copy.deepcopy(model)), model):
        optimizer, scaler = torch.optim.SGD(each.parameters(), 0.01), torch.amp.GradScaler(device, init_scale=2.0**17)
        for _ in range(6):  # the first steps overflow, and are skipped
            optimizer.zero_grad()
            with torch.autocast(device, torch.float16):
                hidden = each[:3](x)
                loss = (each[3:](hidden).float() - 1).square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        outcomes.append((each.state_dict(), scaler.get_scale()))
        assert hidden.dtype == torch.float16
    assert 2**11 < outcomes[0][1] == outcomes[1][1] < 2**17
    torch.testing.assert_close(outcomes[1][0], outcomes[0][0], rtol=2e-3, atol=1e-3)
