"""Inputs on which BatchNorm kernels have been known to go wrong, alone and in a fused chain."""

import pytest
import torch

from fastreg.ops.chain import Chain, NormState, run_chain
from tests.ops.oracle import check_chain, norm_state
from tests.support import LAYOUTS, assert_matches

ALONE = Chain(norm="batch")
POOLED = Chain(pre="relu", norm="batch", window=2, ceil_mode=True)
NAN = float("nan")

chains = pytest.mark.parametrize("chain", [ALONE, POOLED], ids=["alone", "fused"])
layouts = pytest.mark.parametrize("layout", LAYOUTS)


def fresh_state(channels, device):
    ones, zeros = torch.ones(channels, device=device), torch.zeros(channels, device=device)
    parameters = (ones.clone().requires_grad_(), zeros.clone().requires_grad_())
    return NormState(*parameters, zeros, ones, torch.tensor(0, device=device))


def samples(values, device, dtype=torch.float32):
    """A batch with one value in each sample, which a pool leaves as it is."""
    return torch.tensor(values, device=device, dtype=dtype).view(-1, 1, 1, 1)


@chains
def test_the_variance_does_not_cancel(device, chain):
    state = fresh_state(1, device)
    y = run_chain(chain, samples([9999, 10001], device), None, state)
    assert y.flatten().tolist() == pytest.approx([-1, 1], abs=1e-5)
    assert state.running_var.item() == pytest.approx(1.1)


@chains
@layouts
@pytest.mark.parametrize("mean", [5, 1e4, 1e6])
def test_any_mean(device, chain, layout, mean):
    check_chain(chain, (3 * torch.randn(6, 3, 9, 9, device=device) + mean).contiguous(memory_format=layout))


@layouts
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("position", [0, 5])
def test_an_outlier(device, layout, dtype, position):
    x = torch.randn(8, 2, 40, 40, device=device, dtype=dtype)
    x[position, :, 0, 0] = 1e7
    check_chain(ALONE, x.contiguous(memory_format=layout))


@chains
def test_a_long_reduction(backend, device, chain):
    length = 2**15 if (backend, device) == ("triton", "cpu") else 2**20  # the interpreter is slow
    check_chain(chain, torch.rand(length, 2, 1, 1, device=device) + 100)


def test_a_batch_of_65536(backend, device):
    check_chain(ALONE, torch.randn(65536, 1, 1, 2, device=device))


@pytest.mark.parametrize("chain", [ALONE, POOLED._replace(pre="")], ids=["alone", "fused"])
def test_float16_does_not_overflow(device, chain):
    state = fresh_state(1, device)
    y = run_chain(chain, samples([-6e4, 6e4], device, torch.float16), None, state)
    assert y.flatten().tolist() == [-1, 1]
    assert state.running_var.item() == pytest.approx(7.2e8)


@chains
def test_the_first_call_updates_once(device, chain):
    state = fresh_state(1, device)
    run_chain(chain, samples([0, 2], device), None, state)
    assert (state.running_mean.item(), state.batches.item()) == (pytest.approx(0.1), 1)


@chains
def test_the_cumulative_average(device, chain):
    state = fresh_state(1, device)
    for values in ([0, 2], [4, 8]):
        run_chain(chain._replace(momentum=None), samples(values, device), None, state)
    assert (state.running_mean.item(), state.running_var.item()) == (3.5, 5)


def test_absent_parts_in_a_chain(device):
    check_chain(POOLED, torch.randn(3, 2, 5, 5, device=device), state=NormState())


def test_an_empty_batch_in_a_chain(device):
    state = fresh_state(2, device)
    y = run_chain(POOLED, torch.empty(0, 2, 3, 3, device=device), None, state)
    y.sum().backward()
    assert y.shape == (0, 2, 2, 2)
    assert (state.running_var.tolist(), state.batches.item(), state.weight.grad.tolist()) == ([1, 1], 1, [0, 0])


def test_one_value_per_channel_in_a_chain(device):
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        run_chain(POOLED, samples([1], device), None, fresh_state(1, device))


@chains
@layouts
def test_a_gradient_in_the_other_layout(device, chain, layout):
    x = torch.randn(3, 5, 6, 6, device=device).contiguous(memory_format=layout)
    side = 3 if chain.window else 6
    grad = torch.randn(3, 5, side, side, device=device).contiguous(memory_format=LAYOUTS[layout == LAYOUTS[0]])
    y, grads = check_chain(chain, x, grad=grad)
    assert y.is_contiguous(memory_format=layout)
    assert grads[0].is_contiguous(memory_format=layout)


@chains
def test_a_stride_zero_gradient(device, chain):
    side = 3 if chain.window else 6
    grad = torch.ones((), device=device).expand(3, 2, side, side)
    _, grads = check_chain(chain, torch.randn(3, 2, 6, 6, device=device), grad=grad)
    assert chain.window or grads[0].abs().max() < 1e-5


@chains
@layouts
def test_negative_and_zero_weights(device, chain, layout):
    state = norm_state(2, device=device)._replace(weight=torch.tensor([-1.0, 0], device=device, requires_grad=True))
    _, grads = check_chain(chain, torch.randn(4, 2, 6, 6, device=device).contiguous(memory_format=layout), state=state)
    assert grads[1][1] != 0


@chains
def test_eval_backward_uses_the_statistics_of_its_forward(device, chain):
    state = fresh_state(1, device)
    state.running_var.fill_(4)
    x = samples([1, 3], device).requires_grad_()
    y = run_chain(chain._replace(norm="running"), x, None, state)
    run_chain(chain, samples([0, 100], device), None, state)
    y.sum().backward()
    assert x.grad.flatten().tolist() == pytest.approx([0.5, 0.5], abs=1e-5)


@layouts
@pytest.mark.parametrize("chain", [Chain(pre="relu", window=2), Chain(pre="relu", window=3, padding=1)])
def test_a_pool_shows_nan_and_gives_ties_to_the_first(device, chain, layout):
    maps = [[1, NAN, 5, 6], [NAN, 1, NAN, 2], [3, 3, 3, 3], [1, 2, 2, 0], [-1, -2, 0, 0]]
    x = torch.tensor(maps, device=device).view(1, -1, 2, 2).contiguous(memory_format=layout)
    y, grads = check_chain(chain, x, grad=torch.ones(1, 5, 1, 1, device=device))
    assert y[0, :2].isnan().all()
    assert grads[0][0, 2].flatten().tolist() == [1, 0, 0, 0]


@layouts
def test_padding_never_wins_against_minus_infinity(device, layout):
    x = torch.full((1, 2, 5, 5), -torch.inf, device=device).contiguous(memory_format=layout)
    check_chain(Chain(window=3, padding=1), x)


@chains
@layouts
def test_nan_stays_in_its_channel(device, chain, layout):
    x = torch.randn(2, 3, 5, 5, device=device)
    x[1, 1, 2, 2] = NAN
    y, _ = check_chain(chain, x.contiguous(memory_format=layout))
    assert y.isnan().any(dim=(0, 2, 3)).tolist() == [False, True, False]


def test_a_dropped_infinity_shows_through_a_pool(device):
    chain = Chain(pre="relu", noise="dropout", amount=1.0, window=2)
    x = torch.tensor([1, torch.inf, 5, 6], device=device).view(1, 1, 2, 2)
    assert_matches(run_chain(chain, x), torch.full((1, 1, 1, 1), NAN))
