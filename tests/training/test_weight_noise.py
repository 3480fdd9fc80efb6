import copy
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fastreg


def noise_of(layer, call=None):
    """The identity as input reads the weight that the layer computed with."""
    return (call or layer)(torch.eye(layer.in_features)).T - layer.bias[:, None] - layer.weight


def test_noise_in_training_only_and_never_on_the_stored_weights():
    layer = nn.Linear(100, 100)
    before, weight = copy.deepcopy(layer.state_dict()), layer.weight
    assert fastreg.weight_noise(layer, 0.5) is layer
    first, second = noise_of(layer).detach(), noise_of(layer).detach()
    assert float(first.std()) == pytest.approx(0.5, rel=0.05)
    assert float((first * second).mean()) == pytest.approx(0, abs=0.02)
    assert torch.equal(layer(torch.zeros(100)), layer.bias)
    layer(torch.ones(100)).sum().backward()
    assert torch.equal(weight.grad, torch.ones(100, 100))
    assert noise_of(layer.eval()).abs().max() < 1e-6
    assert layer.weight is weight
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)


def test_a_later_call_replaces_or_removes_it_also_on_copies():
    layer = fastreg.weight_noise(nn.Linear(100, 100), 0.5)
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert noise_of(fastreg.weight_noise(twin, 0.1)).std().item() == pytest.approx(0.1, rel=0.05)
        assert noise_of(fastreg.weight_noise(twin, 0)).abs().max() < 1e-6
        assert not twin._forward_hooks and not twin._forward_pre_hooks
    assert noise_of(layer).std() > 0.4
    assert noise_of(layer.requires_grad_(False)).abs().max() < 1e-6
    with pytest.raises(ValueError, match="non-negative"):
        fastreg.weight_noise(layer, -1)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_a_failed_call_leaves_no_noise(error):
    def fail(*_):
        raise error

    layer = fastreg.weight_noise(nn.Linear(4, 4), 1)
    before = layer.weight.clone()
    with layer.register_forward_pre_hook(fail), pytest.raises(error):
        layer(torch.ones(4))
    assert torch.equal(layer.state_dict()["weight"], before)
    assert noise_of(layer.eval()).abs().max() < 1e-6


@pytest.mark.parametrize("kind", ["lstm", "attention"])
def test_layers_that_read_their_weights_indirectly(kind):
    x = torch.randn(3, 2, 4)
    layer, inputs = (nn.LSTM(4, 4), [x]) if kind == "lstm" else (nn.MultiheadAttention(4, 2), [x, x, x])
    if kind == "attention":
        layer.in_proj_weight.requires_grad_(False)  # which leaves the output projection
    clean = layer(*inputs)[0]
    noisy = fastreg.weight_noise(layer, 0.5)(*inputs)[0]
    assert not torch.allclose(noisy, clean, atol=1e-3)
    assert all(grad.any() for grad in torch.autograd.grad(noisy.sum(), fastreg.weights(layer)))
    torch.testing.assert_close(copy.deepcopy(layer).eval()(*inputs)[0], clean)


def test_checkpointing_repeats_the_noise():
    model = fastreg.weight_noise(nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)), 0.5)
    x, grads = torch.randn(3, 4, requires_grad=True), []
    for call in (model, lambda x: checkpoint(model, x, use_reentrant=False)):
        torch.manual_seed(1)
        grads.append(torch.autograd.grad(call(x).sum(), x))
    torch.testing.assert_close(*grads)


def test_compiled():
    model = fastreg.weight_noise(nn.Sequential(nn.Linear(100, 100)), 0.5)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=torch.__version__ >= "2.14")
    assert noise_of(model[0], compiled).std().item() == pytest.approx(0.5, rel=0.05)
    assert isinstance(model[0].weight, nn.Parameter)
    assert noise_of(model[0], compiled.eval()).abs().max() < 1e-6
