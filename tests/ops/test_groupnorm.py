"""GroupNorm and InstanceNorm on the kernels, against float64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fastreg
from fastreg.ops.chain import Chain, NormState, run_chain
from tests.ops.oracle import check_chain, norm_state
from tests.support import assert_matches

SILU = Chain(norm="group", post="silu")
EVERY_STEP = Chain("elu", "group", True, "relu", "dropout", 3, 1, True, pre_slope=1.0, amount=0.3, groups=2)


def batch(shape, last, device="cpu", dtype=torch.float32, mean=1.0):
    """Each sample and channel has a mean and a spread of its own."""
    planes = (*shape[:2], *[1] * (len(shape) - 2))
    x = (torch.randn(shape) * (torch.rand(planes) + 1) + torch.randn(planes) + mean).to(device, dtype)
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if last and len(shape) > 3 else x


@pytest.mark.parametrize("last", [False, True])
@settings(max_examples=12)
@given(
    samples=st.integers(2, 3),
    groups=st.sampled_from([0, 1, 2, 5]),
    width=st.sampled_from([3, 4, 7]),
    sides=st.lists(st.sampled_from([3, 4, 9]), max_size=3),
)
def test_any_groups_in_any_rank(device, last, samples, groups, width, sides):
    torch.manual_seed(0)
    shape = (samples, width * (groups or 1), *(sides if sides or groups else [19]))
    check_chain(SILU._replace(groups=groups), batch(shape, last, device))


@pytest.mark.parametrize(("last", "dtype"), [(False, torch.bfloat16), (True, torch.float64)])
def test_with_every_other_step(device, last, dtype):
    check_chain(EVERY_STEP, batch((3, 6, 7, 9), last, device, dtype))


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("groups", [0, 2])
def test_a_large_mean_and_an_outlier_do_not_cancel(device, groups, last):
    x = batch((2, 6, 12, 12), last, device, mean=1e4)
    check_chain(SILU._replace(groups=groups), x)
    x[:, :, 0, 0] = 0
    check_chain(SILU._replace(groups=groups), x)


def test_without_parameters(device):
    check_chain(SILU._replace(groups=2), batch((2, 6, 5, 5), False, device), state=NormState())


@pytest.mark.parametrize("last", [False, True])
def test_a_nan_stays_in_its_sample_and_group(device, last):
    x = batch((2, 6, 5, 5), last, device)
    x[1, 4, 2, 3] = torch.nan
    y = run_chain(SILU._replace(groups=2), x, None, NormState(*norm_state(6, device=device)[:2]))
    assert y[1, 3:].isnan().all() and y.isnan().sum() == 75


# Several splits of a sample, groups that straddle tasks or outgrow their tables, and rows that are folded or not.
DIVIDED = [
    ((1, 3, 301, 300), 1),
    ((1, 4, 40, 41, 42), 0),
    ((3, 8, 97, 101), 2),
    ((2, 6, 128, 128), 3),
    ((5, 96, 20, 20), 32),
    ((2, 1300, 5, 4), 20),
    ((3, 2100, 9, 9), 2),
    ((70, 1100, 2, 1), 100),
]


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize(("shape", "groups"), DIVIDED)
def test_divided_work_gives_the_same_bits_on_any_threads(shape, groups, last):
    found, threads = [], torch.get_num_threads()
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            torch.manual_seed(0)
            with fastreg.backend("numba"):
                y, grads = check_chain(SILU._replace(groups=groups), batch(shape, last))
            found.append([y, *grads])
    finally:
        torch.set_num_threads(threads)
    assert all(map(torch.equal, *found))


@pytest.mark.parametrize("last", [False, True])
def test_one_large_volume_is_divided_for_many_cores(last):
    from fastreg_kernels.cpu.chain.plan import PLANES, ROWS, make_plan

    for shared in (1, 4, 32):
        plan = make_plan((1, 32, 96, 96, 96), ROWS if last else PLANES, None, 4, 2, shared)
        assert plan.groups * plan.splits >= 56


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_differentiable_gradient_is_as_accurate_at_a_large_mean(layout, device):
    x = (torch.randn(2, 8, 16, 16, device=device) + 1000).contiguous(memory_format=layout).requires_grad_()
    y, gradient = fastreg.nn.GroupNorm(2, 8, device=device)(x), torch.randn_like(x)
    (found,) = torch.autograd.grad(y, x, gradient, create_graph=True)
    (expected,) = torch.autograd.grad(torch.nn.functional.group_norm(x.double(), 2), x, gradient.double())
    assert_matches(found, expected)
