"""PReLU after a norm, whose slopes are a parameter."""

import copy

import pytest
import torch

import fastreg
from fastreg import nn
from tests.fusion.support import assert_like_stock, compiled, maps, scramble, step
from tests.support import monai_networks

NORMS = {
    "batch": lambda: nn.BatchNorm2d(3),
    "frozen": lambda: nn.BatchNorm2d(3, affine=False).eval(),
    "instance": lambda: nn.InstanceNorm2d(3),
}


def block(norm="batch", slopes=1):
    model = scramble(nn.Sequential(NORMS[norm](), nn.PReLU(slopes)))
    torch.nn.init.uniform_(model[1].weight, -1, 2)
    return model


@pytest.mark.parametrize("slopes", [1, 3])
@pytest.mark.parametrize("norm", NORMS)
def test_it_joins_the_norm_before_it(norm, slopes, launched):
    model = block(norm, slopes)
    stock = fastreg.revert(copy.deepcopy(model))
    assert_like_stock(model, maps())
    assert_like_stock(stock, maps(), forward=compiled(stock))
    assert_like_stock(model, maps(), forward=compiled(model))
    assert launched == ["norm prelu"] * 3


def test_monais_unet_fuses_by_convert(launched):
    stock = monai_networks().UNet(2, 3, 2, (4, 8), (2,))
    model = fastreg.convert(copy.deepcopy(stock))
    assert_like_stock(model, maps(), stock=stock)
    assert launched == ["norm prelu"] * 2
    assert [entry.steps for entry in fastreg.explain(model, maps(), compiled=False).entries if entry.fused] == [
        ("instance_norm", "prelu")
    ] * 2


def test_a_step_of_the_optimizer_reaches_the_kernel():
    model = block()
    for _ in range(3):
        assert_like_stock(model, maps())
        model[1].weight.data.add_(0.5)


def test_second_derivatives():
    model, x = block(slopes=3), maps((2, 3, 2, 2)).requires_grad_()

    def forward(x, slopes):
        return torch.func.functional_call(model, {"1.weight": slopes}, x)

    assert torch.autograd.gradgradcheck(forward, (x, model[1].weight))


@pytest.mark.parametrize("default_dtype", [torch.float32], indirect=True)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("way", [lambda model: model, compiled], ids=["eager", "compiled"])
def test_autocast_gives_stocks_dtypes(way, dtype, launched):
    model, x = block(), maps().to(dtype)
    with torch.autocast("cpu", torch.bfloat16):
        expected, found = step(fastreg.revert(copy.deepcopy(model)), [x]), step(model, [x], way(model))
    torch.testing.assert_close(found, expected, rtol=0.05, atol=0.3)
    assert launched == ["norm prelu" if dtype == torch.bfloat16 else "norm"]


@pytest.mark.parametrize("prelu", [nn.PReLU(2), nn.PReLU(dtype=torch.float16)], ids=["channels", "dtype"])
def test_slopes_that_do_not_fit_get_torchs_error(prelu):
    with pytest.raises(RuntimeError, match="channel size|Type promoting"):
        nn.Sequential(nn.BatchNorm2d(3), prelu)(maps())


def test_it_is_left_to_torch_without_a_norm_or_with_triton(device):
    model, x = nn.Sequential(nn.PReLU(), nn.BatchNorm2d(3), nn.PReLU()).to(device), maps().to(device)
    entries = fastreg.explain(model, x, compiled=False).entries
    assert (entries[0].steps, entries[0].backend) == (("PReLU",), "torch") and "PReLU" in entries[0].reason
    torch.testing.assert_close(model(x), fastreg.revert(copy.deepcopy(model))(x))
