"""GroupNorm, InstanceNorm and masked BatchNorm as layers: alone, fused, converted, compiled and exported."""

import collections
import copy
import re

import pytest
import torch
import torch.nn.functional as F
from torch import fx

import fastreg
from fastreg import nn
from tests.fusion.support import assert_like_stock, compiled, maps, scramble, step
from tests.ops.oracle import padded, random_mask
from tests.support import monai_networks

LAST = torch.channels_last


def tracking(**options):
    return scramble(nn.InstanceNorm2d(6, affine=True, track_running_stats=True, **options))


LAYERS = {
    "groups": lambda: scramble(nn.GroupNorm(2, 6)),
    "instances": lambda: nn.InstanceNorm2d(6),
    "tracking": lambda: tracking(momentum=0.3),
    "no momentum": lambda: tracking(momentum=None),
    "eval": lambda: tracking().eval(),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers_match_stock_alone_and_in_a_sequential(name, launched):
    x = maps((2, 6, 16, 16))
    assert_like_stock(LAYERS[name](), x)
    assert_like_stock(nn.Sequential(LAYERS[name](), nn.Identity(), nn.Dropout(0.3).eval()), x)
    assert launched == ["norm"] * 2


def test_a_sequential_fuses_them_and_a_hook_changes_nothing(matched):
    for name in ("groups", "tracking"):
        model = nn.Sequential(LAYERS[name](), nn.SiLU(), nn.Dropout(0.3))
        hooked, x = copy.deepcopy(model), maps((2, 6, 5, 5)).contiguous(memory_format=LAST)
        hooked[1].register_forward_hook(lambda *_: None)
        torch.testing.assert_close(step(model, [x]), step(hooked, [x]))
    assert matched == ["norm silu dropout", "norm"] * 2


@pytest.mark.parametrize("backend", ["numba", "torch"])
def test_instance_norm_has_torchs_layout_and_a_right_gradient_for_one_sample(backend):
    """Torch 2.14's own is wrong here, and right on contiguous tensors."""
    x, grad = maps((1, 6, 5, 5)).requires_grad_(), maps((1, 6, 5, 5))
    with fastreg.backend(backend):
        y = nn.functional.instance_norm(x.contiguous(memory_format=LAST))
    assert y.is_contiguous()
    found = torch.autograd.grad(y, x, grad.contiguous(memory_format=LAST))
    torch.testing.assert_close(found, torch.autograd.grad(F.instance_norm(x), x, grad))


def test_small_maps_go_to_torch_unless_it_would_lose_their_variance(launched):
    layer, x = nn.GroupNorm(2, 6), maps((2, 6, 4, 4))
    assert_like_stock(layer, x)
    assert not launched
    torch.testing.assert_close(layer(x.contiguous(memory_format=LAST) + 1e7), layer(x))
    assert launched == ["norm"]


def test_an_unbatched_input_and_other_channels_in_a_sequential():
    model = nn.Sequential(nn.InstanceNorm2d(6), nn.SiLU())
    assert_like_stock(model, maps((6, 6, 5)))
    with pytest.warns(UserWarning, match="does not match num_features"):
        model(maps((2, 4, 5, 5)))


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda nn: nn.GroupNorm(2, 6), (2, 4, 5)),
        (lambda nn: nn.GroupNorm(2, 6, affine=False), (2, 5, 5)),
        (lambda nn: nn.GroupNorm(6, 6), (1, 6)),
        (lambda nn: nn.GroupNorm(2, 6), (6,)),
        (lambda nn: nn.GroupNorm(2, 6).float(), (2, 6, 5)),
        (lambda nn: nn.InstanceNorm1d(6), (2, 6, 1)),
        (lambda nn: nn.InstanceNorm2d(6), (2, 6)),
        (lambda nn: nn.InstanceNorm2d(6, affine=True), (2, 4, 5, 5)),
        (lambda nn: lambda x: nn.functional.group_norm(x, 0), (2, 6)),
        (lambda nn: lambda x: nn.functional.instance_norm(x, use_input_stats=False), (2, 6, 5)),
    ],
)
def test_bad_input_raises_torchs_error(make, shape):
    with pytest.raises((ValueError, RuntimeError, ZeroDivisionError)) as stock:
        make(torch.nn)(maps(shape))
    ours = make(nn)
    for call in [ours, *[nn.Sequential(ours, nn.SiLU()) for _ in range(isinstance(ours, nn.Module))]]:
        with pytest.raises(stock.type, match=re.escape(str(stock.value))):
            call(maps(shape))


@pytest.mark.parametrize("name", ["groups", "tracking", "eval"])
def test_a_depthwise_convolution_leaves_them_to_the_chain(name, matched):
    model = nn.Sequential(LAYERS[name](), nn.SiLU(), nn.Conv2d(6, 6, 3, groups=6), LAYERS[name](), nn.SiLU())
    assert_like_stock(model, maps((2, 6, 10, 10)))
    assert matched == ["norm silu"] * 2
    assert_like_stock(model, maps((2, 6, 10, 10)), forward=compiled(model))


class Viewing(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = (fastreg.revert(LAYERS[name]()) for name in ("groups", "tracking"))

    def forward(self, x):
        return F.leaky_relu(self.second(F.silu(self.first(x) + x))).view(-1)


def test_the_backend_fuses_torchs_own_and_keeps_its_layout(matched):
    model = Viewing()
    assert_like_stock(model, maps((2, 6, 5, 5)).contiguous(memory_format=LAST), forward=compiled(model))
    assert matched == ["norm add silu", "norm leaky_relu"]


class Speech(torch.nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.norm, self.groups, self.instances = nn.BatchNorm1d(6, **options), nn.GroupNorm(2, 6), nn.InstanceNorm1d(6)
        scramble(self)

    def forward(self, x, mask):
        return self.instances(self.groups(self.norm(x, mask=mask).relu()))


def speech(samples=3):
    x = maps((samples, 6, 256))
    mask = random_mask(x)
    return padded(x, mask), mask


CAPTURES = {
    "backend": lambda model: compiled(model, dynamic=True),
    "aot": lambda model: compiled(model, backend="aot_eager"),
    "fx": fx.symbolic_trace,
    "export": lambda model: torch.export.export(model, speech()).module(),
}


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("way", CAPTURES)
def test_captured_models_follow_a_new_mask(way, training, matched):
    model = Speech(momentum=0.3).train(training)
    twin, (x, mask) = copy.deepcopy(model), speech()
    captured = CAPTURES[way](twin)
    found = step(twin, [x], lambda x: captured(x, mask))
    assert way != "backend" or matched == ["norm relu", "norm", "norm"]
    torch.testing.assert_close(found, step(model, [x], lambda x: model(x, mask)), equal_nan=True)
    assert all(tensor.isfinite().all() for tensor in (*found["outputs"], *found["grads"]))


def test_second_derivatives():
    model, (x, mask) = Speech(), speech(2)
    assert torch.autograd.gradgradcheck(lambda x: model(x, mask), x.nan_to_num().requires_grad_(), fast_mode=True)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    ("mask", "error", "message"),
    [
        (torch.ones(3, 9), TypeError, "boolean"),
        (torch.ones(3, 1, 9, dtype=torch.bool), ValueError, r"without the channels, \[3, 9\], but got \[3, 1, 9\]"),
        (torch.ones(1, 9, dtype=torch.bool), ValueError, "without the channels"),
        (torch.ones(3, 9, dtype=torch.bool, device="meta"), ValueError, "mask is on meta"),
        ([[True] * 9] * 3, TypeError, "expected a tensor, but got list"),
    ],
)
def test_a_bad_mask_is_refused_before_anything_changes(mask, error, message, training):
    layer = nn.BatchNorm1d(6).train(training)
    with pytest.raises(error, match=message):
        layer(maps((3, 6, 9)), mask)
    torch.testing.assert_close(layer.state_dict(), nn.BatchNorm1d(6).state_dict())


def test_an_expanded_mask_and_an_empty_batch():
    layer, x, mask = nn.BatchNorm1d(6), maps((3, 6, 9)), (torch.arange(9) < 4).expand(3, 9)
    torch.testing.assert_close(layer(x, mask)[..., :4], torch.nn.BatchNorm1d(6)(x[..., :4]))
    before = layer.running_var.clone()
    assert layer(x[:0], mask[:0]).shape == (0, 6, 9) and torch.equal(layer.running_var, before)


def dynunet():
    nets = monai_networks()
    return nets.DynUNet(3, 1, 2, [3] * 3, [1, 2, 2], [2, 2], filters=[4, 6, 8]), maps((2, 1, 8, 8, 8))


class Denoiser(torch.nn.Module):
    def __init__(self):
        super().__init__()
        blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
        unet = pytest.importorskip("diffusers").UNet2DModel
        self.unet = unet(**blocks, layers_per_block=1, norm_num_groups=2, add_attention=False, dropout=0.2)

    def forward(self, x):
        return self.unet(x, torch.tensor([3, 500])).sample


@pytest.mark.parametrize(
    ("build", "chains"),
    [
        (dynunet, {"norm leaky_relu": 10}),
        (lambda: (Denoiser(), maps((2, 3, 16, 16))), {"norm silu": 6, "norm silu dropout": 5}),
    ],
    ids=["monai", "diffusers"],
)
def test_real_networks_converted_and_compiled(build, chains, launched):
    model, x = build()
    assert_like_stock(scramble(model), x, forward=compiled(model))
    assert collections.Counter(launched) == chains
    launched.clear()
    keys = list(model.state_dict())
    assert_like_stock(fastreg.convert(model), x)
    assert launched == ["norm"] * sum(chains.values()) and list(model.state_dict()) == keys
