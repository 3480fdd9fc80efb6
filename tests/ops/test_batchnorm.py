import copy

import pytest
import torch

import fastreg.nn.functional as F
from fastreg import nn
from tests.support import LAYOUTS, assert_matches


def twins(rank, channels, device, **options):
    """Our layer in float32 and torch's in float64, with the same random state."""
    name = f"BatchNorm{max(rank - 2, 1)}d"
    ours, stock = getattr(nn, name)(channels, **options), getattr(torch.nn, name)(channels, **options).double()
    for tensor in ours.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 2)
    stock.load_state_dict(ours.state_dict())
    return ours.to(device), stock.to(device)


def check_step(ours, stock, x, grad=None):
    before = x.clone()
    x, exact = x.detach().requires_grad_(), x.double().requires_grad_()
    y, expected = ours(x), stock(exact)
    grad = torch.randn_like(y) if grad is None else grad
    assert_matches(y, expected)
    found = torch.autograd.grad(y, [x, *ours.parameters()], grad)
    wanted = torch.autograd.grad(expected, [exact, *stock.parameters()], grad.double())
    for actual, oracle in zip(found, wanted, strict=True):
        assert_matches(actual, oracle, scale=max(float(oracle.abs().max()), 1))
    for key, value in stock.state_dict().items():
        assert_matches(ours.state_dict()[key], value, torch.float32)
    assert torch.equal(x, before)
    return y


@pytest.mark.parametrize("shape", [(9, 5), (4, 3, 21), (3, 19, 7, 7), (2, 3, 4, 3, 5), (1, 2, 3, 3), (5, 1, 1, 1)])
@pytest.mark.parametrize("training", [True, False])
def test_each_rank(device, shape, training):
    ours, stock = (layer.train(training) for layer in twins(len(shape), shape[1], device))
    x = 3 * torch.randn(shape, device=device) + 5
    check_step(ours, stock, x)
    if len(shape) == 5:
        y = check_step(ours, stock, x.contiguous(memory_format=torch.channels_last_3d))
        assert y.is_contiguous(memory_format=torch.channels_last_3d)


@pytest.mark.parametrize(
    "options", [{"affine": False}, {"track_running_stats": False}, {"momentum": None}, {"momentum": 1, "eps": 0.3}]
)
def test_options(device, options):
    ours, stock = twins(4, 3, device, **options)
    for training in (True, True, False):
        check_step(ours.train(training), stock.train(training), 3 * torch.randn(4, 3, 5, 5, device=device) + 5)


def test_no_bias(device):
    ours, stock = twins(4, 3, device)
    ours.bias = stock.bias = None
    check_step(ours, stock, torch.randn(4, 3, 5, 5, device=device))


def test_tracking_switched_off_later_leaves_the_buffers(device):
    ours, stock = twins(4, 3, device)
    ours.track_running_stats = stock.track_running_stats = False
    for training in (True, False):
        check_step(ours.train(training), stock.train(training), torch.randn(4, 3, 5, 5, device=device))


def test_the_function_updates_its_arguments(device):
    mean, var, x = (
        torch.zeros(1, device=device),
        torch.ones(1, device=device),
        torch.tensor([[0.0], [2]], device=device),
    )
    y = F.batch_norm(x, mean, var, training=True, momentum=0.5)
    assert y.flatten().tolist() == pytest.approx([-1, 1], abs=1e-4)
    assert (mean.item(), var.item()) == (0.5, 1.5)


VIEWS = {
    "sliced": lambda x: x[::2, :, 1:, ::2],
    "transposed": lambda x: x.transpose(2, 3),
    "permuted": lambda x: x.transpose(0, 2),
    "expanded": lambda x: x[:1].expand(3, -1, -1, -1),
    "offset": lambda x: x[1:],
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("view", VIEWS)
def test_any_strides_give_the_layout_that_torch_gives(device, layout, view):
    x = VIEWS[view](torch.randn(4, 3, 5, 7, device=device).contiguous(memory_format=layout))
    ours, stock = twins(4, 3, device)
    y = check_step(ours, stock, x)
    assert y.stride() == stock.float()(x).stride()


def test_a_transposed_sequence_comes_out_contiguous(device):
    assert check_step(*twins(3, 4, device), torch.randn(2, 9, 4, device=device).transpose(1, 2)).is_contiguous()


def test_an_empty_batch(device):
    layer = nn.BatchNorm2d(2).to(device)
    y = layer(torch.empty(0, 2, 3, 3, device=device))
    y.sum().backward()
    assert y.shape == (0, 2, 3, 3)
    assert (layer.running_mean.tolist(), layer.running_var.tolist()) == ([0, 0], [1, 1])
    assert layer.num_batches_tracked == 1
    assert layer.weight.grad.tolist() == layer.bias.grad.tolist() == [0, 0]


def test_one_value_per_channel_works_in_eval(device):
    check_step(*(layer.eval() for layer in twins(2, 2, device)), torch.randn(1, 2, device=device))


def short_weight(layer):
    layer.weight = torch.nn.Parameter(layer.weight[:2].clone())


BAD = {
    "rank": (lambda x: x[0], None),
    "channels": (lambda x: x[:, :2], None),
    "one value": (lambda x: x[:1, :, :1, :1], None),
    "float64": (lambda x: x.double(), None),
    "integers": (lambda x: x.long(), None),
    "short weight": (lambda x: x, short_weight),
    "half layer": (lambda x: x, lambda layer: layer.half()),
    "no variance": (lambda x: x, lambda layer: setattr(layer.eval(), "running_var", None)),
}


@pytest.mark.parametrize("case", BAD)
def test_bad_input_raises_what_torch_raises_and_changes_nothing(device, case):
    spoil_input, spoil_layer = BAD[case]
    x = spoil_input(torch.randn(4, 3, 2, 2, device=device))
    ours, stock = nn.BatchNorm2d(3).to(device), torch.nn.BatchNorm2d(3).to(device)
    for layer in (ours, stock) if spoil_layer else ():
        spoil_layer(layer)
    before = copy.deepcopy(ours.state_dict())
    with pytest.raises((ValueError, RuntimeError)) as expected:
        stock(x)
    with pytest.raises(expected.type) as raised:
        ours(x)
    assert str(raised.value) == str(expected.value)
    torch.testing.assert_close(ours.state_dict(), before, rtol=0, atol=0)
