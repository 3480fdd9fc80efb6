import copy
import pickle
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

import fastreg
from fastreg import nn


def expected(*activations):
    return sum((0.1 * x.abs().sum() + 0.2 * x.square().sum()) / len(x) for x in activations)


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(3, 4), nn.ActivityPenalty(0.1, 0.2), nn.Linear(4, 2))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.shared, self.optional = nn.ActivityPenalty(0.1, 0.2), nn.ActivityPenalty(0.1, 0.2)

    def forward(self, x, both=False):
        x = self.shared(2 * self.shared(x))
        return self.optional(x) if both else x


def test_a_read_starts_a_new_sum_and_can_be_repeated(model):
    assert fastreg.activity_loss(model) == 0
    model(torch.randn(7, 3))
    fastreg.activity_loss(model)
    x = torch.randn(5, 3)
    assert torch.equal(model(x), model[2](model[0](x)))
    fastreg.activity_loss(model).add_(1)
    losses = fastreg.activity_loss(model), expected(model[0](x))
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(*(torch.autograd.grad(loss, model[0].weight) for loss in losses))


@pytest.mark.parametrize("compiled", [False, True])
def test_repeated_calls_add_up_and_skipped_layers_drop_out(compiled):
    model, x = Recurrent(), torch.randn(5, 3)
    call = torch.compile(model, backend="eager") if compiled else model
    call(x, both=True)
    torch.testing.assert_close(fastreg.activity_loss(model), expected(x, 2 * x, 2 * x))
    call(x)
    torch.testing.assert_close(fastreg.activity_loss(model), expected(x, 2 * x))


def test_parts_that_are_called_one_by_one():
    parts, x = nn.ModuleList([Recurrent(), nn.ActivityPenalty(0.1, 0.2)]), torch.randn(5, 3)
    parts[1].forward(parts[0](x))
    torch.testing.assert_close(fastreg.activity_loss(parts), expected(x, 2 * x, 2 * x))


def test_no_graph_or_activation_outlives_its_step(model):
    activations = []
    model[0].register_forward_hook(lambda *call: activations.append(weakref.ref(call[2].untyped_storage())))
    model(torch.randn(5, 3))
    fastreg.activity_loss(model)
    loss = model(torch.randn(5, 3)).sum() + fastreg.activity_loss(model)
    assert [activation() is None for activation in activations] == [True, False]
    loss.backward()
    assert activations[1]() is None
    assert fastreg.activity_loss(model) > 0
    assert fastreg.activity_loss(model).grad_fn is None


def test_copies_and_exports_carry_no_record(model):
    x = torch.randn(5, 3)
    y = model(x)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert fastreg.activity_loss(twin) == 0
    assert len(model.state_dict()) == 4
    assert "l1=0.1, l2=0.2" in repr(model)
    assert torch.equal(torch.export.export(model, (x,)).module()(x), y)


def test_checkpointing(model):
    x = torch.randn(5, 3, requires_grad=True)
    y = checkpoint(model, x, use_reentrant=False)
    found = torch.autograd.grad(y.sum() + fastreg.activity_loss(model), x)
    assert fastreg.activity_loss(model).grad_fn is None
    torch.testing.assert_close(found, torch.autograd.grad(model(x).sum() + expected(model[0](x)), x))
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        checkpoint(model, x, use_reentrant=True)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            model(x)
            torch.testing.assert_close(fastreg.activity_loss(model), expected(model[0](x)))


def test_bad_input(model):
    with pytest.raises(ValueError, match="l2 has to be"):
        nn.ActivityPenalty(l2=-1)
    with pytest.raises(ValueError, match="batch dimension"):
        model[1](torch.ones(()))
    with pytest.raises(RuntimeError, match="DistributedDataParallel"):
        model[1]._replicate_for_data_parallel()(torch.ones(2))


@pytest.mark.parametrize("tracked", [False, True])
def test_passes_before_one_loss_add_up(tracked):
    layer, x = nn.ActivityPenalty(l1=1), torch.ones(1, 1, requires_grad=tracked)
    layer(100 * x), layer(x)
    assert fastreg.activity_loss(layer) == 101
    if tracked:
        fastreg.activity_loss(layer).backward()
        assert x.grad == 101


EVENTS = ["train", "step without reading", "gradient penalty", "eval", "no_grad", "read"]


@settings(max_examples=60)
@given(st.lists(st.sampled_from(EVENTS), max_size=10))
def test_a_loss_holds_the_training_passes_that_nothing_has_used(events):
    layer, w, pending = nn.ActivityPenalty(l1=1), torch.ones(1, 1, requires_grad=True), 0
    for power, event in enumerate([*events, "train"]):
        if event == "read":
            fastreg.activity_loss(layer.train())
            pending = 0
            continue
        with torch.set_grad_enabled(event != "no_grad"):
            y = layer.train(event != "eval")(w * 2**power)
        if event in ("step without reading", "gradient penalty"):
            torch.autograd.grad(y, w, create_graph=event == "gradient penalty")
        pending += 2**power * (event in ("train", "gradient penalty"))
    with torch.no_grad():
        layer(w / 2)  # a teacher's pass
    loss = fastreg.activity_loss(layer)
    assert loss == torch.autograd.grad(loss, w)[0] == pending


@pytest.mark.parametrize("how", ["eval", "no_grad"])
def test_other_passes_do_not_pile_up(model, how):
    model(torch.randn(5, 3))
    with torch.set_grad_enabled(how == "eval"):
        for x in torch.randn(3, 5, 3):
            model.train(how != "eval")(x)
        torch.testing.assert_close(fastreg.activity_loss(model), expected(model[0](x)))


def test_validation_does_not_reach_the_next_training_loss():
    model, x = Recurrent(), torch.randn(5, 3)
    model.eval()(x, both=True)
    model.train()(x)
    torch.testing.assert_close(fastreg.activity_loss(model), expected(x, 2 * x))


def test_a_backward_pass_uses_up_only_its_own_pass():
    layer, w = nn.ActivityPenalty(l1=1), torch.ones(1, 1, requires_grad=True)
    first, _ = layer(100 * w), layer(1 * w)
    first.backward()
    assert torch.autograd.grad(fastreg.activity_loss(layer), w)[0] == 1


@pytest.mark.parametrize(("backward", "kept"), [(True, 0), (False, 16)])
def test_graphs_do_not_pile_up_when_the_loss_is_never_read(model, backward, kept):
    activations = []
    model[0].register_forward_hook(lambda *call: activations.append(weakref.ref(call[2].untyped_storage())))
    for x in torch.randn(40, 5, 3):
        model(x).sum().backward() if backward else model(x)
    assert sum(activation() is not None for activation in activations) == kept
    if not backward:
        with pytest.raises(RuntimeError, match="thrown away"):
            fastreg.activity_loss(model)
        model(x)
    torch.testing.assert_close(fastreg.activity_loss(model), expected(model[0](x)))


@pytest.mark.parametrize("traced", [False, True])
def test_any_number_of_passes_count_while_their_outputs_live(model, traced):
    xs, call = torch.randn(40, 5, 3), torch.fx.symbolic_trace(model) if traced else model
    loss = sum(call(x).sum() for x in xs) * 0 + fastreg.activity_loss(call)
    wanted = expected(*model[0](xs))
    torch.testing.assert_close(*(torch.autograd.grad(value, model[0].weight) for value in (loss, wanted)))


def test_explain_leaves_the_sum_as_it_was(model):
    model(x := torch.randn(5, 3))
    fastreg.explain(model, 2 * x)
    torch.testing.assert_close(fastreg.activity_loss(model), expected(model[0](x)))
