"""Channel dropout, DropPath and DropBlock."""

import pickle

import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st

import fastreg
import fastreg.nn.functional as F
from fastreg import nn
from tests.support import DTYPES, LAYOUTS, assert_matches

LAYERS = {
    "Dropout1d": (lambda: nn.Dropout1d(0.4), (5, 6, 19)),
    "Dropout1d unbatched": (lambda: nn.Dropout1d(0.4), (30, 19)),
    "Dropout2d": (lambda: nn.Dropout2d(0.4), (5, 6, 3, 7)),
    "Dropout3d": (lambda: nn.Dropout3d(0.4), (5, 6, 2, 3, 4)),
    "Dropout3d unbatched": (lambda: nn.Dropout3d(0.4), (30, 2, 3, 4)),
    "FeatureAlphaDropout": (lambda: nn.FeatureAlphaDropout(0.4), (5, 6, 3, 7)),
    "DropPath": (lambda: nn.DropPath(0.4), (30, 3, 7)),
    "DropBlock2d": (lambda: nn.DropBlock2d(0.3, 3), (2, 3, 7, 8)),
    "AlphaDropout": (lambda: nn.AlphaDropout(0.4), (30, 21)),
    "GaussianDropout": (lambda: nn.GaussianDropout(0.4), (30, 21)),
}
each_layer = pytest.mark.parametrize(("make", "shape"), LAYERS.values(), ids=LAYERS)


def seeded(function, *arguments, **options):
    torch.manual_seed(1)
    return function(*arguments, **options)


def stream_mask(shape, p, device):
    """Elementwise dropout's decisions for the same seed."""
    return seeded(F.dropout, torch.ones(shape, device=device), p) != 0


def block_factors(shape, p, block, device):
    samples, channels, height, width = shape
    rows, columns = height - block + 1, width - block + 1
    corners = ~stream_mask((samples, channels, rows, columns), p * height * width / (block**2 * rows * columns), device)
    kept = torch.ones(shape, dtype=torch.float64, device=device)
    for n, c, row, column in corners.nonzero().tolist():
        kept[n, c, row : row + block, column : column + block] = 0
    return kept * kept.numel() / kept.sum().clamp(min=1)


def assert_scales(function, x, factors):
    x = x.detach().requires_grad_()
    y, grad = seeded(function, x), torch.randn(x.shape, dtype=x.dtype, device=x.device)
    assert y.stride() == (x * 1).stride()
    assert_matches(y, x.double() * factors)
    assert_matches(torch.autograd.grad(y, x, grad)[0], grad.double() * factors)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_channels_follow_the_stream(device, dtype, layout):
    x = torch.randn(7, 21, 5, 7, device=device).to(dtype, memory_format=layout)
    assert_scales(lambda x: F.dropout2d(x, 0.3), x, stream_mask((7, 21, 1, 1), 0.3, device).double() / 0.7)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_threads_and_tiles_meet(device, layout):
    x = torch.randn(3, 37, 25, 27, device=device).to(memory_format=layout)
    assert_scales(lambda x: F.dropout2d(x, 0.3), x, stream_mask((3, 37, 1, 1), 0.3, device).double() / 0.7)
    assert_scales(lambda x: F.drop_path(x, 0.5), x, stream_mask((3, 1, 1, 1), 0.5, device) * 2.0)
    assert_scales(lambda x: F.drop_block2d(x, 0.03, 9), x, block_factors(x.shape, 0.03, 9, device))


@given(
    shape=st.lists(st.integers(1, 5), min_size=4, max_size=4), order=st.permutations(range(4)), step=st.integers(1, 2)
)
def test_any_strides_give_a_decision_per_channel(device, shape, order, step):
    x = (torch.rand(shape, device=device) + 1).permute(order)[..., ::step]
    factors = (seeded(F.dropout2d, x, 0.5) / x)[:, :, :1, :1]
    assert factors.flatten().sort().values.tolist() == sorted((stream_mask(x.shape[:2], 0.5, device) * 2.0).flatten())
    x.requires_grad_()
    y = seeded(F.dropout2d, x, 0.5)
    assert y.stride() == torch.empty_like(x).stride() or 1 in x.shape
    assert torch.equal(y, x * factors)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], factors.expand_as(x))


@given(
    shape=st.tuples(st.integers(1, 2), st.integers(2, 3), st.integers(2, 7), st.integers(2, 7)),
    block=st.integers(1, 8),
    p=st.sampled_from([0.1, 0.4, 1.0]),
    layout=st.sampled_from(LAYOUTS),
)
def test_blocks_follow_the_stream(device, shape, block, p, layout):
    x = torch.randn(shape, device=device).to(memory_format=layout)
    assert_scales(lambda x: F.drop_block2d(x, p, block), x, block_factors(shape, p, min(block, *shape[2:]), device))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(1, 2, 9, 9000), (2, 3, 100, 300)])
def test_squares_that_cross_from_one_tasks_rows_into_anothers(shape, layout):
    with fastreg.backend("numba"):
        x = torch.randn(shape).to(memory_format=layout)
        assert_scales(lambda x: F.drop_block2d(x, 0.3, 4), x, block_factors(shape, 0.3, 4, "cpu"))


@pytest.mark.parametrize("name", ["numba", "torch"])
def test_blocks_cover_what_torchvisions_cover(name):
    x = torch.ones(64, 64, 9, 12)
    with fastreg.backend(name):
        y = F.drop_block2d(x, 0.3, 3)
    stock = torchvision.ops.drop_block2d(x, 0.3, 3)
    assert float(y.mean()) == pytest.approx(1, abs=1e-4)
    assert ((y == 0).float().mean((0, 1)) - (stock == 0).float().mean((0, 1))).abs().max() < 0.05


def test_the_reference_counts_blocks_beyond_float16():
    with fastreg.backend("torch"):
        y = F.drop_block2d(torch.ones(8, 16, 32, 32, dtype=torch.float16), 0.2, 4)
    assert y.dtype == torch.float16
    assert float(y.float().mean()) == pytest.approx(1, abs=2e-3)


@each_layer
def test_levels_and_sharing_match_the_reference(device, make, shape):
    x = torch.ones(shape, device=device)
    ours = make()(x)
    with fastreg.backend("torch"):
        stock = make()(x)

    def shared_axes(y):
        return [axis for axis in range(y.dim()) if (y == y.narrow(axis, 0, 1)).all()]

    assert shared_axes(ours) == shared_axes(stock)
    if isinstance(make(), nn.GaussianDropout):
        assert float(ours.var()) == pytest.approx(0.4 / 0.6, rel=0.2)
    elif not isinstance(make(), nn.DropBlock2d):
        torch.testing.assert_close(ours.unique(), stock.unique())


@each_layer
def test_eval_and_zero_p_do_nothing(make, shape):
    x, layer, state = torch.ones(shape), pickle.loads(pickle.dumps(make())), torch.get_rng_state()
    assert "p=0." in repr(layer)
    assert layer.eval()(x) is x
    layer.p = 0
    assert layer.train()(x) is x
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("name", ["FeatureAlphaDropout", "DropBlock2d"])
def test_second_derivatives_and_batched_gradients(name):
    make, shape = LAYERS[name]
    x, layer = torch.randn(shape, dtype=torch.float64, requires_grad=True), make()
    with fastreg.backend("numba"):
        assert torch.autograd.gradcheck(lambda x: seeded(layer, x), x, fast_mode=True, check_batched_grad=True)
        assert torch.autograd.gradgradcheck(lambda x: seeded(layer, x) ** 2, x, fast_mode=True)


def test_in_place(device):
    x = torch.randn(4, 5, 3, 3, device=device, requires_grad=True)
    expected = seeded(F.dropout2d, x, 0.5)
    for source in (x * 1, x.detach().clone(), torch.cat([x, x], 3)[..., :3]):
        version = source._version
        assert seeded(F.dropout2d, source, 0.5, inplace=True) is source
        assert torch.equal(source, expected)
        assert source._version > version
        if source.requires_grad:
            assert torch.equal(torch.autograd.grad(source.sum(), x)[0], (expected != 0) * 2.0)
    with pytest.raises(RuntimeError, match="leaf"):
        F.dropout2d(x, 0.5, inplace=True)


def test_the_reference_in_place():
    x = torch.ones(50, 3)
    with fastreg.backend("torch"):
        assert F.dropout1d(x, 0.5, inplace=True) is x
        assert x.unique(dim=0).tolist() == [[0] * 3, [2] * 3]
        assert not F.drop_path(x, 1).any()


@pytest.mark.parametrize("shape", [(64, 32, 2, 2), (8, 16, 128, 128)], ids=["many channels", "many bytes"])
@pytest.mark.parametrize("inplace", [False, True])
def test_auto_uses_the_stream_unless_the_input_is_small(shape, inplace):
    x = torch.ones(shape)
    with fastreg.backend("auto"):
        y = seeded(F.dropout2d, x, 0.5, inplace=inplace)
    assert (y is x) == inplace
    with fastreg.backend("numba"):
        assert torch.equal(y, seeded(F.dropout2d, torch.ones(shape), 0.5))


def test_an_output_large_enough_to_bypass_the_caches():
    x = torch.randn(5, 9, 271, 271)
    with fastreg.backend("numba"):
        assert torch.equal(seeded(F.dropout2d, x, 0.5), x * 2 * stream_mask((5, 9, 1, 1), 0.5, "cpu"))


def test_extremes(device):
    x = torch.tensor([[1.0, torch.inf]], device=device)
    assert_matches(F.drop_path(x, 1.0), torch.tensor([[0, torch.nan]]))
    for empty in (torch.ones(0, 3, 4, 4, device=device), torch.ones(2, 3, 0, 4, device=device)):
        assert F.dropout2d(empty).shape == F.drop_block2d(empty, 0.5, 3).shape == empty.shape


def test_compiled_layers_match_eager_ones():
    model = torch.nn.Sequential(nn.Dropout2d(0.3, inplace=True), nn.DropBlock2d(0.2, 3), nn.FeatureAlphaDropout(0.2))
    compiled = torch.compile(lambda x: model(x * 1), backend="aot_eager", fullgraph=True, dynamic=True)
    x = torch.randn(3, 5, 6, 7).to(memory_format=torch.channels_last).requires_grad_()
    with fastreg.backend("numba"):
        found, expected = seeded(compiled, x), seeded(model, x * 1)
        assert torch.equal(found, expected)
        assert torch.equal(*(torch.autograd.grad(y.sum(), x)[0] for y in (found, expected)))


def test_convert_reaches_torchs_layers():
    names = ["Dropout1d", "Dropout2d", "Dropout3d", "AlphaDropout", "FeatureAlphaDropout"]
    model = fastreg.convert(torch.nn.ModuleList(getattr(torch.nn, name)() for name in names))
    assert [layer.forward.__module__ for layer in model] == ["fastreg.nn.dropout"] * 5


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nn.DropPath(1.5), ValueError, "between 0 and 1"),
        (lambda: nn.GaussianDropout(1), ValueError, r"\[0, 1\)"),
        (lambda: nn.DropBlock2d(0.1, 0), ValueError, "positive integer"),
        (lambda: nn.DropBlock2d(0.1, 2.5), ValueError, "positive integer"),
        (lambda: F.dropout2d(torch.ones(1, 1, 1, 1), float("nan")), ValueError, "between 0 and 1"),
        (lambda: F.drop_block2d(torch.ones(3, 4, 4), 0.1, 3), ValueError, "4D input"),
        (lambda: F.drop_path(torch.ones(()), 0.1), ValueError, "batch dimension"),
        (lambda: F.dropout1d(torch.ones(1, 2, 3, 4)), RuntimeError, "Expected 2D or 3D"),
        (lambda: F.feature_alpha_dropout(torch.ones(3), training=True), RuntimeError, "at least 2 dimensions"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("function", [F.dropout2d, F.dropout3d])
def test_unusual_ranks_warn_as_in_torch(function):
    with pytest.warns(UserWarning, match="Received a 3"):
        assert function(torch.ones(8, 8, 3)).unique().tolist() == [0, 2]
