"""The depthwise op against float64. Sizes, strides and shapes compile nothing, so they vary; the sides do not."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st

import fastreg
from fastreg.ops.chain import NO_NORM, Chain, NormState, reference
from fastreg.ops.depthwise import DepthwiseInputs, DepthwiseSettings, between, depthwise_op
from tests.ops.oracle import exact, norm_state
from tests.support import LAYOUTS, assert_matches

NONE, RELU6, SILU = Chain(), Chain(norm="batch", post="relu6"), Chain(norm="batch", post="silu")
FROZEN = Chain(norm="running", post="leaky_relu", post_slope=0.2, eps=1e-3)
LAST = torch.channels_last


@pytest.fixture(autouse=True)
def _forced():
    with fastreg.backend("numba"):
        yield


def make(settings, shape, layout=LAST, dtype=torch.float32, bias=False):
    channels, wide = shape[1], torch.promote_types(dtype, torch.float32)
    x = torch.randn(shape).to(dtype).contiguous(memory_format=layout).requires_grad_()
    filters = (torch.randn(channels, 1, settings.size, settings.size) / settings.size).to(dtype).to(wide)
    bias = torch.randn(channels).to(dtype).to(wide).requires_grad_() if bias else None
    head, tail = (norm_state(channels, wide) if norm else NO_NORM for norm in (settings.head_norm, settings.tail_norm))
    return DepthwiseInputs(x, filters.requires_grad_(), bias, *head, *tail)


def in_torch(settings, t, dtype=torch.float64):
    """z is stored, so it is rounded to `dtype` here too."""
    head, tail = t.states()
    z = reference.run(settings.head(), t.x, None, head)
    z = F.conv2d(z, t.filters, t.bias, settings.stride, settings.padding, groups=z.shape[1])
    if dtype.itemsize == 2:
        z = z + (z.to(dtype).double() - z).detach()
    return reference.run(settings.tail(), z, None, tail)


def leaves(t):
    return [tensor for tensor in t if tensor is not None and tensor.requires_grad]


def check(settings, t):
    dtype, expected = t.x.dtype, DepthwiseInputs(*map(exact, t))
    y, wanted = depthwise_op(DepthwiseSettings(settings), t), in_torch(settings, expected, dtype)
    assert y.dtype == dtype
    assert y.is_contiguous(memory_format=torch.contiguous_format if t.x.is_contiguous() else LAST)
    assert_matches(y, wanted)
    for name in depthwise_op.mutable:
        if getattr(t, name) is not None:
            assert_matches(getattr(t, name), getattr(expected, name), dtype)
    grad = torch.randn_like(y)
    grads = torch.autograd.grad(y, leaves(t), grad)
    for ours, theirs in zip(grads, torch.autograd.grad(wanted, leaves(expected), grad.double()), strict=True):
        # A gradient may cancel to nothing, so errors are measured against the terms that make it up.
        terms = float(grad.abs().max()) * (1 if ours.shape == t.x.shape else (t.x.numel() / t.x.shape[1]) ** 0.5)
        assert_matches(ours, theirs, dtype, max(terms, float(theirs.abs().max())))
    return y, *grads


@pytest.mark.parametrize("layout", LAYOUTS)
@given(
    size=st.sampled_from([3, 5, 7]),
    stride=st.sampled_from([1, 2]),
    padding=st.integers(0, 3),
    shape=st.tuples(st.integers(8, 10), st.integers(1, 70), st.integers(1, 24), st.integers(1, 24)),
)
@example(size=3, stride=1, padding=1, shape=(1, 17, 70, 50))  # several pieces of a map, each of several bands
@example(size=7, stride=2, padding=3, shape=(2, 16, 101, 75))
@example(size=5, stride=2, padding=0, shape=(2, 3, 90, 70))  # a last row and column that no window covers
@example(size=5, stride=1, padding=2, shape=(70, 200, 4, 4))  # several groups and splits
def test_any_shape(layout, size, stride, padding, shape):
    torch.manual_seed(0)
    settings = between(RELU6, size, stride, min(padding, size // 2), RELU6)
    shape = (*shape[:2], *(max(side, size - 2 * settings.padding) for side in shape[2:]))
    check(settings, make(settings, shape, layout, torch.float64))  # where no gate flips by rounding


@pytest.mark.parametrize(
    ("head", "tail", "dtype", "layout", "bias"),
    [
        (SILU, SILU, torch.bfloat16, torch.contiguous_format, False),
        (NONE, NONE, torch.float16, LAST, True),
        (FROZEN, FROZEN, torch.float32, LAST, True),
        (NONE, RELU6, torch.float64, LAST, True),
        (RELU6, NONE, torch.float32, LAST, True),
    ],
)
def test_parts_and_dtypes(head, tail, dtype, layout, bias):
    for size, stride, shape in ((3, 2, (3, 24, 9, 12)), (5, 1, (1, 20, 64, 33))):
        settings = between(head, size, stride, size // 2, tail)
        check(settings, make(settings, shape, layout, dtype, bias))


def test_inference_stores_nothing_between_and_gives_the_same_bits():
    settings = between(FROZEN, 5, 2, 2, FROZEN)
    t = make(settings, (2, 24, 11, 9), bias=True)
    with torch.no_grad():
        y = depthwise_op(DepthwiseSettings(settings), t)
    assert torch.equal(y, depthwise_op(DepthwiseSettings(settings), t))


def test_cumulative_averages():
    settings = between(RELU6._replace(momentum=None), 3, 1, 1, RELU6._replace(momentum=None))
    t = make(settings, (4, 16, 6, 6))._replace(tail_batches=torch.tensor(7))
    for _ in range(3):
        check(settings, t)
    assert (t.head_batches, t.tail_batches) == (6, 10)


def test_a_large_mean_does_not_cancel_in_the_statistics():
    settings = between(NONE, 3, 1, 0, RELU6._replace(momentum=1.0))
    t = make(settings, (8, 16, 30, 30), dtype=torch.float64, bias=True)
    t.bias.data += 1e7
    expected = DepthwiseInputs(*map(exact, t))
    depthwise_op(DepthwiseSettings(settings), t), in_torch(settings, expected)
    torch.testing.assert_close(t.tail_var, expected.tail_var, rtol=1e-8, atol=0)


def test_a_nan_stays_in_its_channel():
    settings = between(RELU6, 3, 2, 1, RELU6)
    t = make(settings, (2, 20, 7, 7))
    t.x.data[1, 5, 3, 3] = torch.nan
    y = depthwise_op(DepthwiseSettings(settings), t)
    (grad,) = torch.autograd.grad(y.sum(), t.x)
    for tensor in (y, grad):
        assert tensor.isnan().any((0, 2, 3)).tolist() == [channel == 5 for channel in range(20)]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_same_bits_at_any_thread_count(layout):
    settings, results, threads = between(RELU6, 3, 1, 1, RELU6), [], torch.get_num_threads()
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            torch.manual_seed(0)
            results.append(check(settings, make(settings, (5, 40, 24, 24), layout, torch.float64)))
    finally:
        torch.set_num_threads(threads)
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize(("side", "dtype"), [(RELU6, torch.float64), (FROZEN, torch.float32)])
def test_second_derivatives(side, dtype):
    settings = between(side, 3, 2, 1, side)
    t = make(settings, (3, 16, 6, 5), LAST, dtype, bias=side is FROZEN)
    found = []
    for inputs, run in (
        (DepthwiseInputs(*map(exact, t)), in_torch),
        (t, lambda s, t: depthwise_op(DepthwiseSettings(s), t)),
    ):
        (grad,) = torch.autograd.grad(run(settings, inputs).square().sum(), inputs.x, create_graph=True)
        found.append(torch.autograd.grad(grad.square().sum(), [inputs.x, inputs.filters, inputs.tail_weight]))
    for theirs, ours in zip(*found, strict=True):
        assert_matches(ours, theirs)


def test_backward_keeps_only_the_two_maps():
    settings, sizes = between(RELU6, 3, 2, 1, RELU6), []
    t = make(settings, (4, 16, 8, 8))
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: sizes.append(tensor.numel()), lambda _: None):
        y = depthwise_op(DepthwiseSettings(settings), t)
    assert [size for size in sizes if size > t.filters.numel()] == [t.x.numel(), y.numel()]


def test_refusals_change_nothing():
    settings = between(RELU6, 3, 1, 0, RELU6)
    t = make(settings, (1, 16, 3, 3))
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        depthwise_op(DepthwiseSettings(settings), t)
    assert t.head_batches == 3
    t = make(settings, (2, 16, 5, 5))
    with pytest.raises(fastreg.BackendError, match="share their running statistics"):
        depthwise_op(DepthwiseSettings(settings), DepthwiseInputs(*t[:8], *NormState(*t[3:8])))
