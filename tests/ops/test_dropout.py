import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fastreg
import fastreg.nn.functional as F
from fastreg import nn
from tests.support import DTYPES, assert_matches

LAYERS = {"dropout": lambda: nn.Dropout(0.3), "noise": lambda: nn.GaussianNoise(0.7)}
each_layer = pytest.mark.parametrize("layer", [make() for make in LAYERS.values()], ids=LAYERS)


def seeded(layer, x, seed=1):
    torch.manual_seed(seed)
    return layer(x)


@pytest.mark.parametrize("dtype", DTYPES)
def test_dropout_scales_what_it_keeps_and_backward_uses_the_same_mask(device, dtype):
    x = (torch.rand(5, 611) + 1).to(device, dtype).requires_grad_()
    y = F.dropout(x, 0.3)
    grad = torch.randn_like(y)
    y.backward(grad)
    factor = (y != 0).double() / 0.7
    assert y.dtype == dtype
    assert 0.25 < (y == 0).double().mean() < 0.35
    assert_matches(y, x.double() * factor)
    assert_matches(x.grad, grad.double() * factor)


@pytest.mark.parametrize("dtype", DTYPES)
def test_noise_is_added_and_the_gradient_passes(device, dtype):
    x = torch.randn(5, 611).to(device, dtype).requires_grad_()
    noise = seeded(nn.GaussianNoise(1.0), torch.zeros_like(x, dtype=torch.float64))
    y = seeded(nn.GaussianNoise(0.7), x)
    grad = torch.randn_like(y)
    y.backward(grad)
    assert_matches(y, x.double() + 0.7 * noise)
    assert torch.equal(x.grad, grad)


def test_noise_is_normal_and_independent():
    with fastreg.backend("numba"):
        z = F.gaussian_noise(torch.zeros(2**21), 1.0).double()
    quantiles = torch.special.ndtr(z.sort().values)
    assert (quantiles - torch.linspace(0, 1, len(z))).abs().max() < 2 / len(z) ** 0.5  # Kolmogorov-Smirnov
    assert z.abs().max() > 4.4
    for lag in (1, 2, 4, 32):
        for values in (z, z * z - 1):
            assert abs((values[lag:] * values[:-lag]).mean()) < 10 / len(z) ** 0.5


def test_a_small_rate_is_exact_in_bfloat16(device):
    dropped = (F.dropout(torch.ones(10**6, dtype=torch.bfloat16, device=device), 0.001) == 0).sum()
    assert 880 < dropped < 1120


def test_a_rate_of_one_drops_everything(device):
    assert not F.dropout(torch.ones(100, device=device), 1.0).any()


def test_a_dropped_infinity_is_nan(device):
    y = F.dropout(torch.full((200,), torch.inf, device=device), 0.5)
    assert y.isnan().any()
    assert (y.isnan() | y.isinf()).all()


def test_no_mask_is_saved(device):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        F.dropout(torch.ones(1000, device=device, requires_grad=True))
    assert sum(tensor.nbytes for tensor in saved) <= 8


@each_layer
def test_seeding(device, layer):
    x = torch.ones(300, device=device)
    generator = torch.cuda if x.is_cuda else torch
    first = seeded(layer, x)
    state = generator.get_rng_state()
    with torch.random.fork_rng():
        forked = layer(x)
    second = layer(x)
    generator.set_rng_state(state)
    assert torch.equal(layer(x), second)
    assert torch.equal(forked, second)
    assert not torch.equal(first, second)
    assert torch.equal(seeded(layer, x), first)


def test_a_no_op_returns_its_input_and_draws_nothing(device):
    x, state = torch.ones(4, device=device), torch.get_rng_state()
    for layer in (nn.Dropout(0.0), nn.Dropout().eval(), nn.GaussianNoise(0.0), nn.GaussianNoise(1.0).eval()):
        assert layer(x) is x
    assert torch.equal(torch.get_rng_state(), state)


@each_layer
@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3), (1,)])
def test_degenerate_shapes(device, layer, shape):
    x = torch.ones(shape, device=device, requires_grad=True)
    layer(x).sum().backward()
    assert x.grad.shape == shape


@given(
    shape=st.lists(st.integers(1, 7), min_size=1, max_size=4),
    view=st.sampled_from(["dense", "sliced", "expanded"]),
    inplace=st.booleans(),
    random=st.randoms(use_true_random=False),
)
def test_any_strides(device, shape, view, inplace, random):
    leaf = (torch.rand(shape, device=device) + 1).requires_grad_()
    x = (leaf * 1).permute(random.sample(range(len(shape)), len(shape)))
    x = {"dense": x, "sliced": x[..., ::2], "expanded": x.expand(2, *x.shape)}[view]
    inplace, before, strides = inplace and view != "expanded", x.clone(), (x * 1).stride()
    y = F.dropout(x, 0.5, inplace=inplace)
    assert y is x if inplace else torch.equal(x, before)
    assert inplace or all(size == 1 or a == b for size, a, b in zip(y.shape, y.stride(), strides, strict=True))
    expected, grad = before * (y != 0) * 2, torch.randn(y.shape, device=device)
    assert torch.equal(y, expected)
    assert_matches(torch.autograd.grad(y, leaf, grad, retain_graph=True)[0], *torch.autograd.grad(expected, leaf, grad))


def test_in_place_without_a_copy_or_a_gradient(device):
    for x in (torch.ones(99, device=device), torch.ones(99, device=device, requires_grad=True) * 1):
        expected, version = seeded(nn.Dropout(), x), x._version
        assert seeded(nn.Dropout(inplace=True), x) is x
        assert torch.equal(x, expected)
        assert x._version > version


def test_in_place_refuses_a_leaf_before_writing(device):
    x = torch.ones(50, device=device, requires_grad=True)
    with pytest.raises(RuntimeError, match="leaf"):
        F.dropout(x, inplace=True)
    assert x.all()


@pytest.mark.parametrize("p", [-0.1, 1.1, float("nan")])
def test_a_bad_probability(p):
    with pytest.raises(ValueError, match="between 0 and 1"):
        F.dropout(torch.ones(2), p, training=False)


@pytest.mark.parametrize("std", [-1.0, float("inf"), float("nan")])
def test_a_bad_std(std):
    with pytest.raises(ValueError, match="std"):
        nn.GaussianNoise(std)


def test_integers_are_refused_as_by_torch():
    with pytest.raises(RuntimeError, match="can't be cast"):
        F.dropout(torch.ones(4, dtype=torch.int64))


@pytest.mark.parametrize("shape", [(4, 5, 3, 3), (3, 5, 500, 501)], ids=["multiplied by torch", "streamed"])
@pytest.mark.parametrize("layer", [nn.Dropout(0.3), nn.GaussianNoise(0.5), nn.GaussianDropout(0.3)], ids=repr)
def test_the_default_backend_draws_the_kernels_numbers_at_any_size(layer, shape):
    x, results = torch.randn(shape).to(memory_format=torch.channels_last).requires_grad_(), []
    for name, values in (("auto", x), ("numba", x.double())):
        torch.manual_seed(1)
        with fastreg.backend(name):
            y = layer(values)
        results.append((y.float(), *torch.autograd.grad(y.square().sum(), x)))
    torch.testing.assert_close(*results)
