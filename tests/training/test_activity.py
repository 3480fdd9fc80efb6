import copy
import pickle
import weakref

import pytest
import torch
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


def test_only_the_last_pass_counts_and_it_can_be_read_twice(model):
    assert fastreg.activity_loss(model) == 0
    model(torch.randn(7, 3))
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
