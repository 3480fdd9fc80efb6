"""The table of activations, on both backends, against torch in float64."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from fastreg.ops.chain import Chain, NormState, run_chain
from fastreg_kernels import noise
from fastreg_kernels.chain import ACTIVATIONS
from tests.support import TOLERANCE, assert_matches

SLOPE = 0.7
INF, NAN = float("inf"), float("nan")
TORCH = {
    "leaky_relu": lambda x: F.leaky_relu(x, SLOPE),
    "elu": lambda x: F.elu(x, SLOPE),
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
}
RELATIVE = ["tanh", "sigmoid", "elu", "mish", "hardsigmoid"]  # checked element by element, and in float64 too


def stock(kind):
    return TORCH.get(kind) or getattr(F, kind)


def with_gradient(function, x):
    x = x.detach().requires_grad_()
    y = function(x)
    return y.detach(), torch.autograd.grad(y, x, torch.full_like(y, 1.5))[0]


def both_sides(kind, x):
    """Pairs of ours and torch's: the output, then the gradient."""
    ours = with_gradient(lambda x: run_chain(Chain(pre=kind, pre_slope=SLOPE), x[None])[0], x)
    return zip((t.cpu() for t in ours), with_gradient(stock(kind), x.double().cpu()), strict=True)


@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_values_and_gradients_with_the_kinks(device, kind):
    x = torch.cat([torch.arange(-12, 12.1, 0.25), 3 * torch.randn(500)]).to(device)
    for ours, theirs in both_sides(kind, x):
        assert_matches(ours, theirs)


@pytest.mark.parametrize("kind", RELATIVE)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_relative_accuracy_from_near_zero_upwards(device, kind, dtype):
    sizes = torch.cat([torch.logspace(-30, 0, 200), torch.linspace(0.1, 1, 200)])
    for ours, theirs in both_sides(kind, torch.cat([sizes, -sizes]).to(device, dtype)):
        # Torch's hardsigmoid takes the sixth in its gradient from float32.
        rtol = TOLERANCE[torch.float32 if kind == "hardsigmoid" and theirs.std() < 1e-9 else dtype]
        torch.testing.assert_close(ours.double(), theirs, rtol=rtol, atol=0)


@pytest.mark.parametrize("kind", RELATIVE)
def test_extremes(device, kind):
    # At NaN, torch's code for vectors and for single values differ. Since 2.16 ELU's both do what its vectors did.
    count = 64 if kind == "elu" else 1
    for value in (NAN, INF, -INF, 3e38, -3e38, 100, -100, 20, -20):
        for ours, theirs in both_sides(kind, torch.full((count,), float(value), device=device)):
            torch.testing.assert_close(ours, theirs.float(), rtol=1e-6, atol=1e-7, equal_nan=True)


def check_around_a_norm(pre, post, x, window=0):
    def fused(x, weight):
        chain = Chain(pre, "batch", post=post, window=window, pre_slope=SLOPE, post_slope=SLOPE)
        return run_chain(chain, x, None, NormState(weight))

    def apart(x, weight):
        y = stock(post)(F.batch_norm(stock(pre)(x), None, None, weight, None, True))
        return F.max_pool2d(y, window) if window else y

    weight, found = torch.rand(x.shape[1], device=x.device) + 0.5, []
    for function, dtype in ((fused, x.dtype), (apart, torch.float64)):
        leaves = [t.detach().to(dtype).requires_grad_() for t in (x, weight)]
        y = function(*leaves)
        grad = torch.arange(y.numel(), device=x.device).sin().view(y.shape)
        found.append((y, *torch.autograd.grad(y, leaves, grad.to(dtype))))
    for ours, theirs in zip(*found, strict=True):
        assert_matches(ours, theirs)


@pytest.mark.parametrize(
    ("pre", "post", "layout", "window"),
    [("sigmoid", "mish", torch.contiguous_format, 0), ("hardsigmoid", "sigmoid", torch.channels_last, 2)],
)
def test_lanes_beyond_the_tensor_count_for_nothing(device, pre, post, layout, window):
    """These activations turn a masked lane's zero into a half."""
    check_around_a_norm(pre, post, torch.randn(3, 5, 9, 11, device=device).contiguous(memory_format=layout), window)


def test_a_masked_lane_may_overflow(device):
    """Its zero lies 1e20 deviations from this channel's mean."""
    x = torch.full((3, 1, 5), 1e18, device=device, requires_grad=True)
    bias = torch.ones(1, device=device, requires_grad=True)
    run_chain(Chain(norm="batch", post="gelu_tanh"), x, None, NormState(bias.detach(), bias)).sum().backward()
    assert_matches(bias.grad, 10 * with_gradient(stock("gelu_tanh"), torch.ones(1, dtype=torch.float64))[1])


@pytest.mark.parametrize("chain", [Chain(pre="swish"), Chain(post="swish"), Chain(noise="swish")])
def test_an_unknown_step_raises(device, chain):
    with pytest.raises(ValueError, match="unknown .* 'swish'"):
        run_chain(chain, torch.ones(2, 3, device=device))


def test_properties_follow_from_the_tables():
    assert [kind for kind in ACTIVATIONS if Chain(pre=kind, window=2).winners_suffice()] == ["relu", "relu6"]
    kinds = (*noise.MASKED, *noise.GAUSSIAN)
    assert [kind for kind in kinds if not Chain(noise=kind, window=2).winners_suffice()] == ["gaussian_dropout"]


def test_the_tables_import_no_compiler():
    script = "import sys, fastreg_kernels.chain, fastreg_kernels.noise; print({'numba', 'triton'} & set(sys.modules))"
    kernels = Path(__file__).parents[2] / "kernels"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=kernels, text=True).strip() == "set()"
