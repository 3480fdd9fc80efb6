import copy
import importlib
import pickle
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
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


def is_noisy(call):
    return not torch.equal(call(), call())


REPARAMETRIZATIONS = {
    "prune": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    "weight_norm": nn.utils.weight_norm,
    "spectral_norm": lambda layer: nn.utils.spectral_norm(layer, n_power_iterations=500),
    "parametrize": lambda layer: parametrize.register_parametrization(layer, "weight", nn.Tanh()),
    "parametrized weight_norm": parametrizations.weight_norm,
}


@pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")
@pytest.mark.parametrize("noise_first", [True, False])
@pytest.mark.parametrize("kind", REPARAMETRIZATIONS)
def test_a_reparametrized_weight(kind, noise_first):
    model, x = nn.Sequential(nn.Linear(6, 6, bias=False)), torch.eye(6)
    steps = [lambda: fastreg.weight_noise(model, 0.3), lambda: REPARAMETRIZATIONS[kind](model[0])]
    for step in steps if noise_first else reversed(steps):
        step()
    first, second = model(x), model(x)
    assert (first - second).std() > 0.02
    assert int((first == 0).sum()) == (18 if kind == "prune" else 0)
    assert all(grad.any() for grad in torch.autograd.grad(second.sum(), list(model.parameters())))
    if parametrize.is_parametrized(model[0]):
        assert not is_noisy(lambda: model[0].weight)
    assert not is_noisy(lambda: model.eval()(x))


def test_a_layer_that_is_unfrozen_later():
    layer = fastreg.weight_noise(nn.Linear(100, 100).requires_grad_(False), 0.5)
    assert noise_of(layer.requires_grad_()).std().item() == pytest.approx(0.5, rel=0.05)


class Reader(nn.Module):
    """Reads weights at three depths, and calls no layer."""

    def __init__(self, width=60):
        super().__init__()
        self.child = nn.Linear(width, width, bias=False)
        self.deep = nn.Sequential(nn.Sequential(nn.Linear(width, width, bias=False)))
        self.listed = nn.ParameterList([torch.randn(width, width)])

    def forward(self, x):
        return torch.stack([x @ self.child.weight, x @ self.deep[0][0].weight, x @ self.listed[0]])


def deviations(reader, call=None):
    return ((call or reader)(torch.eye(60)) - torch.stack(fastreg.weights(reader))).std((1, 2)).tolist()


@pytest.mark.parametrize("compiled", [False, True])
def test_weights_that_are_read_from_above(compiled):
    model = fastreg.weight_noise(nn.Sequential(Reader()), 0.5)
    call = torch.compile(model, backend="aot_eager", fullgraph=torch.__version__ >= "2.14") if compiled else model
    assert deviations(model, call) == pytest.approx([0.5] * 3, rel=0.05)
    assert isinstance(model[0].child.weight, nn.Parameter)
    assert deviations(model, call.eval()) == [0] * 3


def test_a_graph_break_in_the_middle_of_a_pass():
    class Broken(Reader):
        def forward(self, x):
            self.child(x)
            torch._dynamo.graph_break()
            return super().forward(x)

    model = fastreg.weight_noise(nn.Sequential(Broken()), 0.5)
    compiled = torch.compile(model, backend="eager")
    for _ in range(2):
        assert deviations(model, compiled) == pytest.approx([0.5] * 3, rel=0.05)
        assert isinstance(model[0].child.weight, nn.Parameter)


def test_parts_keep_a_strength_and_a_mode_of_their_own():
    model = fastreg.weight_noise(Reader(), 0.5)
    fastreg.weight_noise(model.child, 0)
    fastreg.weight_noise(model.deep, 0.1)
    assert deviations(model) == pytest.approx([0, 0.1, 0.5], rel=0.05)
    model.deep.eval()
    assert deviations(model) == pytest.approx([0, 0, 0.5], rel=0.05)


def test_ctrl_c_leaves_no_noise_below():
    model = fastreg.weight_noise(Reader(), 0.5)
    with model.register_forward_pre_hook(mock.Mock(side_effect=KeyboardInterrupt)), pytest.raises(KeyboardInterrupt):
        model(torch.eye(60))
    assert deviations(model) == pytest.approx([0.5] * 3, rel=0.05)
    assert isinstance(model.child.weight, nn.Parameter)


def test_a_part_that_is_never_called_is_refused_unless_its_reader_draws():
    attention, x = nn.MultiheadAttention(4, 2), torch.randn(3, 2, 4)
    for part in (attention.out_proj, Reader().listed):
        with pytest.raises(ValueError, match="never calls it"):
            fastreg.weight_noise(part, 0.1)
    attention.in_proj_weight.requires_grad_(False)
    fastreg.weight_noise(fastreg.weight_noise(attention, 1e-30).out_proj, 0.1)
    assert is_noisy(lambda: attention(x, x, x)[0])
    with pytest.raises(ValueError, match="never calls it"):
        fastreg.weight_noise(fastreg.weight_noise(attention, 0).out_proj, 0.1)


@pytest.mark.parametrize(
    "copied", [lambda model: model, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))]
)
@pytest.mark.parametrize("part", ["child", "deep", ""])
def test_a_weight_that_is_only_read_is_not_trained_without_its_noise(part, copied):
    model = Reader(4)
    fastreg.weight_noise(model.get_submodule(part), 0.1)
    model = copied(model)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="weight of a Linear was trained without|of a ParameterList was"):
            model.forward(torch.eye(4)).sum().backward()
    fastreg.weight_noise(model, 0.1)(torch.eye(4)).sum().backward()
    assert all(weight.grad.any() for weight in model.parameters())


def test_initialising_or_penalising_a_weight_is_no_error():
    model = fastreg.weight_noise(nn.Linear(4, 4), 0.1)
    spare = fastreg.weight_noise(nn.Linear(4, 4), 0.1)
    nn.init.ones_(model.weight)
    (model(torch.ones(4)).sum() + model.weight.sum() + fastreg.penalty(fastreg.weights(spare), l2=1)).backward()
    assert (model.weight.grad == 2).all() and spare.weight.grad.any()


def test_swin_attention():
    swin = pytest.importorskip("torchvision.models.swin_transformer")
    attention, x = swin.ShiftedWindowAttention(8, [2, 2], [0, 0], 2), torch.randn(1, 4, 4, 8)
    attention.proj.requires_grad_(False)
    assert is_noisy(lambda: fastreg.weight_noise(attention, 0.1)(x))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("part", ["reader", "layer"])
def test_a_checkpointed_part_repeats_its_noise(part, reentrant):
    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.part = Reader(4) if part == "reader" else nn.Linear(4, 4, bias=False)

        def forward(self, x):
            return checkpoint(self.part, x, use_reentrant=reentrant)

    x = torch.randn(3, 4, requires_grad=True)
    y = fastreg.weight_noise(Outer(), 0.5)(x).sum()
    y.backward()
    torch.testing.assert_close((x.grad * x).sum(), y)  # true of a linear map, if both passes use the same one


def test_layers_that_it_cannot_know_are_named():
    model = fastreg.weight_noise(nn.Sequential(nn.Linear(2, 2)), 0.5)
    model.add_module("head", nn.Linear(2, 2))
    with pytest.raises(RuntimeError, match="Linear.* was added after weight_noise"):
        model(torch.ones(2))
    assert is_noisy(lambda: fastreg.weight_noise(model, 0.5).head(torch.ones(2)))
    with pytest.raises(ValueError, match="lazy"):
        fastreg.weight_noise(nn.LazyLinear(2), 0.5)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_the_padding_row_stays_as_it_is(kind, sparse):
    layer, seen = fastreg.weight_noise(kind(4, 500, padding_idx=-2, sparse=sparse), 0.5), []
    layer.register_forward_pre_hook(lambda *_: seen.append(layer.weight))
    layer(torch.arange(4)[:, None]).sum().backward()
    assert (seen[0] - layer.weight).std(1).tolist() == pytest.approx([0.5, 0.5, 0, 0.5], rel=0.15)
    assert layer.weight.grad.to_dense().mean(1).tolist() == [1, 1, 0, 1]


def replica_of(model):
    """torch's own `replicate`, with copies on the CPU in place of a broadcast to GPUs."""
    module = importlib.import_module("torch.nn.parallel.replicate")
    copies = {"_broadcast_coalesced_reshape": lambda tensors, *_, **__: [[tensor.clone() for tensor in tensors]]}
    with mock.patch.multiple(module, _get_device_index=lambda *_: 0, **copies):
        return module.replicate(model, [0])[0]


def test_a_replica_of_data_parallel():
    model = fastreg.weight_noise(nn.Sequential(Reader()), 0.5)
    replica = replica_of(model)
    for _ in range(2):
        assert deviations(model, replica) == pytest.approx([0.5] * 3, rel=0.05)
    assert all(grad.any() for grad in torch.autograd.grad(replica(torch.eye(60)).sum(), fastreg.weights(model)))
    with torch.no_grad(), pytest.raises(RuntimeError, match="DistributedDataParallel"):
        replica_of(model)(torch.eye(60))


@pytest.mark.filterwarnings("ignore:FSDP is switching")
@pytest.mark.parametrize("noise_first", [True, False])
@pytest.mark.parametrize("kind", ["flat", "original parameters", "fully_shard"])
def test_a_sharded_model(process_group, kind, noise_first):
    from torch.distributed import fsdp, init_device_mesh

    def shard(module):
        if kind == "fully_shard":
            return fsdp.fully_shard(module, mesh=init_device_mesh("cpu", (1,)))
        return fsdp.FullyShardedDataParallel(module, device_id=torch.device("cpu"), use_orig_params=kind != "flat")

    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner, self.own = Reader(), nn.Linear(60, 60, bias=False)

        def forward(self, x):
            return torch.cat([self.inner(x), self.own(x).T[None]])

    model = Outer()
    clean = torch.stack(fastreg.weights(model)).detach()
    fastreg.weight_noise(model, 0.5 * noise_first)
    model.inner = shard(model.inner)
    model = shard(model)
    if not noise_first:
        fastreg.weight_noise(model, 0.5)
    for _ in range(2):
        y = model(torch.eye(60))
        assert (y - clean).std((1, 2)).tolist() == pytest.approx([0.5] * 4, rel=0.05)
        y.sum().backward()
    assert all((parameter.grad == 2).all() for parameter in model.parameters())
    assert torch.equal(model.eval()(torch.eye(60)), clean)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_function_never_gets_a_clean_weight(reentrant):
    class Reader(torch.nn.Linear):
        passes = False

        def forward(self, x):
            if self.passes:
                return checkpoint(lambda x, weight: x @ weight, x, self.weight, use_reentrant=reentrant)
            return checkpoint(lambda x: x @ self.weight, x, use_reentrant=reentrant)

    layer, x = fastreg.weight_noise(Reader(3, 3), 1.0), torch.eye(3, requires_grad=True)
    with pytest.raises(RuntimeError, match="reads the weight of a Reader"):
        layer(x).sum().backward()
    layer.passes = True
    (noisy := layer(x)).backward(torch.eye(3))
    assert not torch.equal(noisy, layer.weight)
    torch.testing.assert_close(x.grad, noisy.T)
