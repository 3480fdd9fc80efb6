"""Converted layers give their own class's values, dtypes and strides."""

import copy
import pkgutil

import pytest
import torch

import fastreg
from fastreg.tools.watchers import Watch
from tests.support import assert_matches

MODELS = ["Llama", "Mistral", "Mixtral", "Qwen2", "Qwen3", "Gemma", "Gemma2", "Gemma3"]
NORMS = [f"transformers.models.{name.lower()}.modeling_{name.lower()}:{name}RMSNorm" for name in MODELS]
NORMS += [f"timm.layers:{name}" for name in ("LayerNorm", "LayerNorm2d", "RmsNorm", "RmsNorm2d")]
NORMS += ["torchvision.ops:FrozenBatchNorm2d", "torch.nn:InstanceNorm2d"]
DTYPES = [(torch.float32, torch.float32), (torch.bfloat16, torch.bfloat16), (torch.float32, torch.bfloat16)]


def build(name, *arguments):
    pytest.importorskip(name.partition(":")[0].partition(".")[0])
    return pkgutil.resolve_name(name)(*arguments)


def same_strides(a, b):
    return all(first == second for first, second, size in zip(a.stride(), b.stride(), a.shape, strict=True) if size > 1)


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize(("weights", "inputs"), DTYPES)
def test_a_norm(name, weights, inputs):
    stock, backends = build(name, 8).to(weights), []
    for tensor in stock.state_dict().values():
        tensor.uniform_(0.5, 1.5)
    layer = fastreg.convert(copy.deepcopy(stock))
    for layout in (torch.contiguous_format, torch.channels_last):
        x = (3 * torch.randn(2, 8, 4, 8) + 1).to(inputs, memory_format=layout).requires_grad_()
        with Watch(lambda seen: backends.append(seen.backend)).on():
            y, expected = layer(x), stock(x)
        assert y.dtype == expected.dtype and same_strides(y, expected)
        gradient = torch.randn_like(y)
        found = [
            torch.autograd.grad(out, [x, *each.parameters()], gradient) for out, each in ((y, layer), (expected, stock))
        ]
        for ours, theirs in zip((y, *found[0]), (expected, *found[1]), strict=True):
            scale = 4 * float(theirs.detach().abs().max())  # stock rounds at each step
            assert_matches(ours, theirs, inputs, scale)
    assert "numba" in backends  # some layouts are left to the layer, or to torch


@pytest.mark.parametrize("name", [NORMS[0], NORMS[5]])
def test_the_casts_are_in_their_places(name):
    """Llama rounds before it scales, and Gemma after. The other order would change a fifth of the values."""
    stock, x = build(name, 64).bfloat16(), torch.randn(64, 64).bfloat16()
    torch.nn.init.uniform_(stock.weight, 0.5, 1.5)
    assert (fastreg.convert(copy.deepcopy(stock))(x) != stock(x)).float().mean() < 0.01


@pytest.mark.parametrize(
    ("arguments", "kept"),
    [
        (("timm.layers:DropPath", 0.75), 4),
        (("timm.layers:DropPath", 0.75, False), 1),
        (("torchvision.ops:StochasticDepth", 0.75, "row"), 4),
    ],
)
def test_drop_path(arguments, kept):
    layer, x = fastreg.convert(build(*arguments)), torch.ones(2000, 3)
    y = layer(x)
    assert y.unique().tolist() == [0, kept] and torch.equal(y[:, 0], y[:, 2]) and 400 < y[:, 0].count_nonzero() < 600
    assert layer.eval()(x) is x


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("batch_first", [False, True])
def test_attention_has_stocks_strides(batch_first, need_weights):
    stock, x = torch.nn.MultiheadAttention(8, 2, 0.1, batch_first=batch_first), torch.randn(3, 5, 8)
    layers = stock, fastreg.convert(copy.deepcopy(stock))
    assert len({layer(x, x, x, need_weights=need_weights)[0].stride() for layer in layers}) == 1


@pytest.mark.parametrize("training", [True, False])
def test_a_fused_instance_norm_has_stocks_strides(training):
    norm = torch.nn.InstanceNorm2d(3, track_running_stats=True)
    stock, x = torch.nn.Sequential(norm, torch.nn.ReLU()).train(training), torch.randn(2, 5, 5, 3).permute(0, 3, 1, 2)
    y, expected = fastreg.convert(copy.deepcopy(stock))(x), stock(x)
    torch.testing.assert_close(y, expected, check_stride=True)


def test_timms_attention_dropout_runs_on_the_kernel_and_agrees():
    layer, x = build("timm.layers:Attention", 16, 2), torch.randn(2, 8, 16)
    layer.attn_drop.p = 0.3
    result = fastreg.compare(layer, x, compiled=False, seconds=0)
    assert result.agrees and result.calls == {"numba": 1}
