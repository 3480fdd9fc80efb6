from itertools import product

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fastreg
from fastreg.ops.activations import ACTIVATIONS as SPELLINGS
from fastreg.ops.chain import Chain, NormState, run_chain
from fastreg_kernels.chain import ACTIVATIONS
from fastreg_kernels.noise import GAUSSIAN, MASKED
from tests.ops.oracle import check_chain, norm_state
from tests.support import DTYPES, LAYOUTS

COMMON = {
    "norm": Chain(norm="batch"),
    "residual": Chain(norm="batch", residual=True, post="relu"),
    "relu norm pool": Chain(pre="relu", norm="batch", window=2),
    "norm relu pool3": Chain(norm="batch", post="relu", window=3, padding=1),
    "relu dropout pool": Chain(pre="relu", noise="dropout", amount=0.4, window=2),
}

shapes = st.tuples(st.integers(2, 4), st.sampled_from([1, 3, 16, 21]), st.integers(3, 9), st.integers(3, 36))
activations = st.sampled_from(["", *ACTIVATIONS])


@st.composite
def chains(draw):
    window, padding = draw(st.sampled_from([(0, 0), (2, 0), (3, 0), (3, 1)]))
    return Chain(
        pre=draw(activations),
        norm=(norm := draw(st.sampled_from(["running", "batch", ""]))),
        drop_path=bool(norm) and draw(st.booleans()),
        residual=draw(st.booleans()),
        post=draw(activations),
        noise=draw(st.sampled_from(["", *MASKED, *GAUSSIAN])),
        window=window,
        padding=padding,
        ceil_mode=draw(st.booleans()),
        pre_slope=0.1,
        post_slope=-0.2,
        amount=0.3,
    )


def maps(shape, layout, device, dtype=torch.float32):
    return (2 * torch.randn(shape) + 1).to(device, dtype, memory_format=layout)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", COMMON)
@settings(max_examples=6)
@given(shape=shapes, ceil_mode=st.booleans())
def test_common_chains_on_any_shape(device, name, layout, shape, ceil_mode):
    check_chain(COMMON[name]._replace(ceil_mode=ceil_mode), maps(shape, layout, device))


@settings(max_examples=12)
@given(chain=chains(), shape=shapes, layout=st.sampled_from(LAYOUTS))
def test_random_chains(device, chain, shape, layout):
    torch.manual_seed(0)
    check_chain(chain, maps(shape, layout, device))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_every_step_in_each_dtype(device, dtype, layout):
    chain = Chain("leaky_relu", "batch", True, "relu", "dropout", 2, ceil_mode=True, pre_slope=0.1, amount=0.3)
    check_chain(chain, maps((3, 5, 7, 7), layout, device, dtype))


@pytest.mark.parametrize("layout", LAYOUTS)
@settings(max_examples=8)
@given(shape=st.tuples(st.integers(2, 40), st.sampled_from([1, 3, 16]), st.integers(1, 9), st.sampled_from([2, 3, 11])))
def test_drop_path_where_vectors_straddle_samples(device, layout, shape):
    torch.manual_seed(0)
    check_chain(COMMON["residual"]._replace(drop_path=True), maps(shape, layout, device))


@settings(max_examples=16)
@given(
    chain=chains(),
    norm=st.sampled_from(["group", "batch", "running"]),
    shape=shapes | st.sampled_from([(40, 21, 5, 5), (4, 16, 70, 70)]),  # short planes, and several splits
    layout=st.sampled_from(LAYOUTS),
    dtype=st.sampled_from(DTYPES),
)
def test_prelu_and_the_gradient_of_its_slopes(chain, norm, shape, layout, dtype):
    torch.manual_seed(0)
    chain = chain._replace(norm=norm, post="leaky_relu", prelu=True, window=chain.window * (dtype.itemsize >= 4))
    with fastreg.backend("numba"):
        check_chain(chain._replace(padding=chain.padding * bool(chain.window)), maps(shape, layout, "cpu", dtype))


def test_drop_path_under_a_pool_whose_vectors_hang_over_both_ends(device):
    chain = Chain(norm="running", drop_path=True, window=3, padding=1)
    check_chain(chain, maps((5, 1, 3, 17), LAYOUTS[0], device, torch.bfloat16))


def test_parameters_in_half_precision(device):
    x = maps((3, 5, 7, 7), LAYOUTS[1], device, torch.bfloat16)
    check_chain(COMMON["norm"], x, state=norm_state(5, torch.bfloat16, device))


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_activations_at_their_kinks_and_far_out(device, kind, dtype, monkeypatch):
    # Torch's hardsigmoid takes the sixth in its gradient from float32, which would make a poor oracle.
    exact = SPELLINGS["hardsigmoid"]._replace(function=lambda x: torch.nn.functional.relu6(x + 3) / 6)
    monkeypatch.setitem(SPELLINGS, "hardsigmoid", exact)
    x = torch.cat([torch.linspace(-12, 12, 961), torch.tensor([-3.0, 0, 3, 6])]).to(device, dtype)[None]
    chain = Chain(pre=kind, pre_slope=0.1)
    check_chain(chain, x)
    check_chain(chain, torch.tensor([[-1e12, -800, -90, 90]], device=device, dtype=dtype))
    assert run_chain(chain, torch.full_like(x, torch.nan).requires_grad_()).isnan().all()


@pytest.mark.parametrize("trainable", [True, False])
def test_frozen_statistics(device, trainable):
    state = norm_state(5, device=device)
    state.weight.requires_grad_(trainable)
    state.bias.requires_grad_(trainable)
    check_chain(Chain(norm="running", residual=True, post="relu"), maps((3, 5, 7, 7), LAYOUTS[1], device), state=state)


def test_a_residual_in_another_layout(device):
    residual = maps((3, 5, 7, 7), LAYOUTS[1], device).requires_grad_()
    check_chain(COMMON["residual"], maps((3, 5, 7, 7), LAYOUTS[0], device), residual)


def test_a_pool_without_a_backward_pass(device):
    x = maps((2, 3, 5, 5), LAYOUTS[0], device)
    assert torch.equal(run_chain(Chain(pre="relu", window=2), x), torch.max_pool2d(x.relu(), 2))


def test_relu_dropout_pool_saves_one_byte_per_output(device):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        y = run_chain(COMMON["relu dropout pool"], maps((2, 3, 8, 8), LAYOUTS[0], device).requires_grad_())
    assert sum(tensor.nbytes for tensor in saved) == y.numel()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_pools_at_every_small_size(layout):
    with fastreg.backend("numba"):
        for name, height, width in product(list(COMMON)[2:], (2, 3, 4), (2, 3, 14, 15, 16, 17, 30, 31, 32, 33)):
            for ceil_mode in (False, True):
                check_chain(COMMON[name]._replace(ceil_mode=ceil_mode), maps((2, 3, height, width), layout, "cpu"))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("name", "shape"),
    [("residual", (33, 16, 63, 64)), ("relu norm pool", (33, 16, 63, 64)), ("residual", (31, 17, 61, 63))],
)
def test_outputs_that_are_written_past_the_caches(name, shape, layout):
    with fastreg.backend("numba"):
        check_chain(COMMON[name], maps(shape, layout, "cpu"))


@settings(max_examples=40)
@given(
    channels=st.sampled_from([1, 2, 3, 7, 16, 17, 100, 1023, 1025, 2100]),
    inner=st.sampled_from([1, 2, 3, 15, 17, 49, 63]),
    rows=st.integers(2, 70),
    norm=st.sampled_from(["batch", "running"]),
)
def test_planes_that_are_spread_over_the_lanes_and_rows_that_are_folded(channels, inner, rows, norm):
    torch.manual_seed(0)
    x = 2 * torch.randn(rows + 20_000 // (channels * inner), channels, inner, dtype=torch.float64) + 1
    with fastreg.backend("numba"):
        check_chain(Chain(norm=norm, post="relu", noise="dropout", amount=0.3), x)


# Large enough that the Numba plan has several groups, splits of a batch, pieces of a plane, or folded rows.
@pytest.mark.parametrize(
    "shape", [(1, 3, 301, 300), (70, 19, 12, 20), (9, 1100, 5, 4), (5, 700, 3, 3), (2, 2, 3, 9001)]
)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", COMMON)
def test_divided_work(name, layout, shape):
    with fastreg.backend("numba"):
        check_chain(COMMON[name], maps(shape, layout, "cpu"))


def test_what_one_kernel_cannot_run_goes_step_by_step_unless_forced():
    x, broadcast = torch.randn(4, 3, 5, 5), torch.randn(3, 1, 1)
    expected = (torch.nn.functional.batch_norm(x, None, None, training=True) + broadcast).relu()
    with fastreg.backend("auto"):
        torch.testing.assert_close(run_chain(COMMON["residual"], x, broadcast, NormState()), expected)
    with fastreg.backend("numba"), pytest.raises(fastreg.BackendError, match="residual"):
        run_chain(COMMON["residual"], x, broadcast, NormState())


def test_noise_under_a_pool_whose_first_vector_starts_in_the_padding(device):
    chain = Chain(norm="running", noise="gaussian_noise", amount=0.3, window=3, padding=1)
    check_chain(chain, maps((2, 1, 3, 3), LAYOUTS[0], device))
