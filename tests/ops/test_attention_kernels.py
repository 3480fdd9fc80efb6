"""The attention launches, against float64 with the mask that the elementwise dropout kernel draws."""

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from fastreg_kernels.attention import Attention, Backward, Forward, noise_shape, summed_dtype
from fastreg_kernels.cpu import dropout
from fastreg_kernels.cpu.attention import prepare_backward, prepare_forward
from fastreg_kernels.cpu.attention.plan import BackwardPlan, ForwardPlan, Problem
from fastreg_kernels.noise import terms

SEED = torch.tensor([0x1234_5678_9ABC_DEF1])
TOLERANCE = {torch.float64: 1e-13, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


@pytest.fixture(autouse=True)
def _dirty_scratch(monkeypatch):
    def allocator(like):
        return lambda: torch.full(like.shape, torch.nan if like.is_floating_point() else -1, dtype=like.dtype)

    monkeypatch.setattr("fastreg_kernels.cpu.attention.allocator", allocator)


def unwritten(like, shape=None, dtype=None):
    return torch.full(shape or like.shape, torch.nan, dtype=dtype or like.dtype)


def on_meta(tensors):
    def meta(x):
        return None if x is None else torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")

    return type(tensors)(*map(meta, tensors))


def forward(options, query, key, value, mask=None, seed=SEED):
    out = unwritten(query, (*query.shape[:3], value.shape[3]))
    stats = unwritten(query, (*query.shape[:2], 2, query.shape[2]), summed_dtype(query.dtype))
    tensors = Forward(query, key, value, mask, seed, out, stats)
    prepare_forward(options, on_meta(tensors))(tensors)
    return tensors


def both(options, grad_out, query, key, value, mask=None, seed=SEED):
    """The output, then the gradients. A mask of floats gets one."""
    done = forward(options, query, key, value, mask, seed)
    grad_mask = unwritten(mask) if mask is not None and mask.is_floating_point() else None
    tensors = Backward(grad_out, *done, *map(unwritten, (query, key, value)), grad_mask)
    prepare_backward(options, on_meta(tensors))(tensors)
    return [done.out, *(gradient for gradient in tensors[-4:] if gradient is not None)]


def kept_weights(p, query, key, seed=SEED):
    ones = torch.ones(noise_shape(query, key))
    dropout.prepare("dropout", terms("dropout", p), ones)(ones, ones, seed)
    return ones[..., : key.shape[2]] != 0


def oracle(options, grad_out, query, key, value, mask=None):
    inputs = [x.double().requires_grad_() for x in (query, key, value, mask) if x is not None and x.is_floating_point()]
    q, k, v = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (x.clone() for x in inputs[:3]))
    scores = q @ k.mT * options.scale
    if mask is not None:
        scores = scores + inputs[3] if mask.is_floating_point() else scores.masked_fill(~mask, -torch.inf)
    if options.causal:
        scores = scores.masked_fill(torch.ones(scores.shape[2:], dtype=torch.bool).triu(1), -torch.inf)
    blind = scores.isneginf().all(-1, keepdim=True)
    weights = scores.masked_fill(blind, 0).softmax(-1) * ~blind
    out = weights * kept_weights(options.p, query, key) * terms("dropout", options.p).scale @ v
    return [out.detach(), *torch.autograd.grad(out, inputs, grad_out.double())]


def assert_right(options, *tensors):
    results = both(options, *tensors)
    for result, expected in zip(results, oracle(options, *(x.clone() for x in tensors)), strict=True):
        bound = TOLERANCE[tensors[0].dtype] * max(1.0, float(expected.abs().max()))
        torch.testing.assert_close(result.double(), expected, rtol=0, atol=bound)
    return results


LAYOUTS = {
    "contiguous": lambda x: x,
    "heads inside": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "packed": lambda x: torch.cat((x * torch.nan, x, x * torch.nan), 3).chunk(3, 3)[1],
    "transposed": lambda x: x.mT.contiguous().mT,
    "expanded": lambda x: x[:1, :, :, :1].expand_as(x),
}


def inputs(batches, key_heads, group, queries, keys, key_size, value_size, dtype=torch.float32):
    """grad_out, query, key and value. The weights' gradients, which cancel in the scores', are of size 1."""
    heads = key_heads * group
    shapes = (heads, queries, value_size), (heads, queries, key_size), (key_heads, keys, key_size)
    grad_out, *others = (torch.randn(batches, *shape) for shape in (*shapes, (key_heads, keys, value_size)))
    return [x.to(dtype) for x in (grad_out * value_size**-0.5, *others)]


few, lengths, sizes = st.integers(1, 3), st.integers(1, 300), st.integers(1, 100)
shapes = st.tuples(few, few, few, lengths, lengths, sizes, sizes)


@settings(max_examples=30)
@given(shapes, st.booleans(), st.sampled_from([0.1, 0.5, 0.0, 1.0]), st.permutations(list(LAYOUTS)))
@example((1, 1, 2, 600, 530, 16, 24), True, 0.1, list(LAYOUTS))
@example((8, 8, 1, 270, 40, 8, 8), False, 0.1, list(LAYOUTS))
@example((1, 1, 1, 67, 140, 16, 16), True, 0.1, list(LAYOUTS))
@example((1, 1, 1, 1, 1, 1, 1), False, 0.1, list(LAYOUTS))
def test_any_shape_and_strides(shape, causal, p, layouts):
    torch.manual_seed(0)
    tensors = [LAYOUTS[name](x) for name, x in zip(layouts, inputs(*shape), strict=False)]
    assert_right(Attention(p, shape[5] ** -0.5, causal), *tensors)


@pytest.mark.parametrize("boolean", [True, False])
@given(shapes, st.booleans(), st.tuples(*[st.booleans()] * 4), st.booleans())
@example((2, 2, 2, 280, 270, 16, 16), False, (False, True, True, True), True)
@example((2, 2, 2, 280, 270, 16, 16), False, (True, False, False, True), False)
def test_masks_broadcast(boolean, shape, causal, varies, transposed):
    torch.manual_seed(0)
    full = shape[0], shape[1] * shape[2], shape[3], shape[4]
    mask = torch.randn([size if vary else 1 for size, vary in zip(full, varies, strict=True)])
    mask = mask > -0.5 if boolean else mask.masked_fill(mask < -0.5, -torch.inf)
    assert_right(
        Attention(0.2, shape[5] ** -0.5, causal), *inputs(*shape), mask.mT.contiguous().mT if transposed else mask
    )


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_dtypes(dtype):
    for shape in ((2, 1, 2, 70, 45, 20, 33), (1, 2, 1, 390, 400, 32, 16)):
        mask = torch.randn(1, 1, *shape[3:5]).to(dtype)
        assert_right(Attention(0.1, 0.2, True), *inputs(*shape, dtype), mask)


def test_hidden_tiles_and_rows():
    visible = torch.ones(2, 1, 300, 400, dtype=torch.bool).tril()
    visible[0, :, :, :130] = visible[1, :, 200] = False
    out, grad_query, *_ = assert_right(Attention(0.1, 0.25), *inputs(2, 2, 1, 300, 400, 16, 16), visible)
    for result in (out, grad_query):
        assert not result[0, :, :130].any() and not result[1, :, 200].any()


def test_a_row_masked_with_the_lowest_float_is_uniform():
    mask = torch.zeros(1, 1, 20, 150)
    mask[..., 3, :] = mask[..., 140:] = torch.finfo(torch.float32).min
    assert_right(Attention(0.1, 0.25), *inputs(1, 2, 1, 20, 150, 16, 16), mask)


def test_large_scores_do_not_overflow():
    grad_out, query, key, value = inputs(1, 1, 1, 40, 300, 4, 8, torch.float64)
    out = both(Attention(0.1, 1e3), grad_out, query, key, value, torch.zeros(1, 1, 1, 1, dtype=torch.float64))[0]
    torch.testing.assert_close(out, oracle(Attention(0.1, 1e3), grad_out, query, key, value)[0])


def test_nan_stays_in_its_row():
    _, query, key, value = inputs(1, 2, 1, 40, 200, 16, 16)
    query[0, 1, 7, 3] = torch.nan
    assert forward(Attention(0.9, 0.25), query, key, value).out.isnan().sum(3).nonzero().tolist() == [[0, 1, 7]]


def drawn(seed, p, shape=(2, 4, 256, 250)):
    """With equal scores and the identity for values, the output is the mask."""
    query, key = torch.zeros(*shape[:3], 1), torch.zeros(*shape[:2], shape[3], 1)
    identity = torch.eye(shape[3]).expand(*shape[:2], -1, -1)
    mask = forward(Attention(p, 1.0), query, key, identity, seed=seed).out != 0
    assert torch.equal(mask, kept_weights(p, query, key, seed))
    return mask.double()


@pytest.mark.parametrize("p", [0.01, 0.1, 0.5])
def test_the_mask_has_the_rate_and_no_correlations(p):
    mask, other = ((drawn(seed, p) - (1 - p)) / (p * (1 - p)) ** 0.5 for seed in (SEED, SEED + 1))
    neighbours = [mask.roll(shift, axis) for axis in range(4) for shift in (1, 8, 16, 64) if shift < mask.shape[axis]]
    for product in (mask, mask * other, *(mask * neighbour for neighbour in neighbours)):
        assert abs(product.mean()) < 5 * mask.numel() ** -0.5


def test_the_bits_do_not_depend_on_the_threads():
    tensors, before, results = (
        (*inputs(2, 1, 2, 520, 520, 16, 16), torch.randn(1, 2, 1, 520)),
        torch.get_num_threads(),
        [],
    )
    try:
        for threads in (1, 2, 7):
            torch.set_num_threads(threads)
            results.append(both(Attention(0.1, 0.25, True), *tensors))
    finally:
        torch.set_num_threads(before)
    assert all(torch.equal(a, b) for other in results[1:] for a, b in zip(results[0], other, strict=True))


def test_one_long_head_fills_64_cores():
    x = torch.empty(1, 1, 8192, 64, device="meta")
    problem = Problem.of(Attention(0.1, 1.0), Forward(x, x, x, None, None, x, x))
    assert ForwardPlan.of(problem).tasks >= 64 and BackwardPlan.of(problem, None).tasks >= 64
