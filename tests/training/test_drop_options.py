"""timm's and torchvision's arguments of DropPath and DropBlock2d."""

import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fastreg
from fastreg import nn


def seeded(layer, x, seed=1):
    torch.manual_seed(seed)
    return layer(x)


def maps():
    return torch.rand(16, 3, 9, 9) + 1


@given(st.floats(0, 1), st.booleans(), st.sampled_from(["row", "batch"]), st.integers(1, 4), st.integers(0, 99))
def test_drop_path_gives_timms_and_torchvisions_results_on_torchs_numbers(p, scale, mode, rank, seed):
    timm, torchvision = pytest.importorskip("timm.layers"), pytest.importorskip("torchvision.ops")
    x = torch.randn((5, 3, 2, 4)[:rank])
    cases = [
        (timm.DropPath, {"drop_prob": p, "scale_by_keep": scale}),
        (torchvision.StochasticDepth, {"p": p, "mode": mode}),
    ]
    for theirs, options in cases:
        for ours in (nn.DropPath(**options), nn.DropPath(*options.values())):
            with fastreg.backend("torch"):
                torch.testing.assert_close(seeded(ours, x, seed), seeded(theirs(**options), x, seed))
            assert ours.eval()(x) is x


def test_drop_path_on_the_kernels_numbers():
    x = maps().contiguous(memory_format=torch.channels_last)
    unscaled = seeded(nn.DropPath(0.3, False), x)
    assert torch.equal(unscaled, x * (seeded(nn.DropPath(0.3), x) != 0)) and unscaled.stride() == x.stride()
    factors = torch.stack([nn.DropPath(0.5, "batch")(x) / x for _ in range(20)]).flatten(1)
    assert factors.unique(dim=1).shape == (20, 1) and factors.unique().tolist() == [0, 2]


def test_drop_block_options():
    x = maps()
    kept = seeded(nn.DropBlock2d(0.2, 3), x) != 0
    assert torch.equal(seeded(nn.DropBlock2d(0.4, 3, gamma_scale=0.5, scale_by_keep=False), x), x * kept)
    torch.testing.assert_close(seeded(nn.DropBlock2d(0.2, 3, False, 500), x), x * kept * x.numel() / (kept.sum() + 500))
    noisy = seeded(nn.DropBlock2d(0.2, 3, with_noise=True), x)
    assert torch.equal(noisy == x, kept)
    assert (noisy[~kept].mean(), noisy[~kept].std()) == pytest.approx((0, 1), abs=0.15)


@pytest.mark.parametrize(
    ("options", "coupled"),
    [
        ({"p": 0.2}, False),
        ({"p": 0.2, "couple_channels": True}, True),
        ({"drop_prob": 0.2}, True),
        ({"drop_prob": 0.2, "couple_channels": False}, False),
    ],
)
def test_channels_share_their_blocks_by_each_librarys_default(options, coupled):
    y = nn.DropBlock2d(block_size=3, **options)(torch.ones(16, 3, 9, 9))
    assert torch.equal(y[:, 0], y[:, 1]) == coupled and y.mean() == pytest.approx(1, rel=1e-5)


@pytest.mark.parametrize("options", [{}, {"couple_channels": True}, {"with_noise": True}])
def test_drop_block_in_place_with_its_gradient(options):
    x = maps().requires_grad_()
    given, apart = x.clone(), seeded(nn.DropBlock2d(0.2, 3, **options), x)
    assert seeded(nn.DropBlock2d(0.2, 3, True, **options), given) is given and torch.equal(given, apart)
    assert torch.equal(*(torch.autograd.grad(y.sum(), x)[0] for y in (given, apart)))


@pytest.mark.parametrize(
    "layer",
    [
        nn.DropPath(0.5, False),
        nn.DropPath(1, "batch"),
        nn.DropBlock2d(drop_prob=0.2, block_size=3, inplace=True),
        nn.DropBlock2d(0.2, 3, with_noise=True),
    ],
    ids=str,
)
def test_the_options_are_traced(layer):
    x, captured = maps(), torch.fx.symbolic_trace(torch.nn.Sequential(layer).train())
    with fastreg.backend("torch"):
        torch.testing.assert_close(seeded(captured, x.clone()), seeded(layer, x.clone()))
    assert torch.equal(captured.eval()(x.clone()), x)


def test_a_schedule_may_set_timms_attribute():
    layer = nn.DropPath()
    layer.drop_prob = 1.0
    assert layer.p == 1 and not layer(maps()).any()


def test_a_pickle_from_before_the_options():
    x = maps()
    for layer in (nn.DropPath(0.5), nn.DropBlock2d(0.2, 3)):
        expected, shown = seeded(layer, x), repr(layer)
        for name in layer._defaults.keys() - {"block_size"}:
            delattr(layer, name)
        loaded = pickle.loads(pickle.dumps(layer))
        assert torch.equal(seeded(loaded, x), expected) and repr(loaded) == shown
    assert shown == "DropBlock2d(p=0.2, block_size=3)"


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: nn.DropPath(0.1, drop_prob=0.1), TypeError, "the same argument"),
        (lambda: nn.DropPath(0.1, "rows"), ValueError, "'row' or 'batch'"),
        (lambda: nn.DropPath(drop_prob=2), ValueError, "between 0 and 1"),
        (lambda: nn.DropBlock2d(0.1, 3, 0.25), TypeError, "gamma_scale by keyword"),
        (lambda: nn.DropBlock2d(0.6, 3, gamma_scale=2), ValueError, "gamma_scale times p"),
        (lambda: nn.DropBlock2d(0.1, 3, eps=-1), ValueError, "eps"),
        (lambda: nn.DropBlock2d(drop_prob=0.1)(torch.ones(2, 3, 4)), ValueError, "4D"),
    ],
)
def test_bad_arguments(make, error, message):
    with pytest.raises(error, match=message):
        make()
