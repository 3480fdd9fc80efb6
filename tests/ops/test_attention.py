"""Attention and the transformer layers through their public names. test_attention_kernels.py has the launches."""

import copy
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention.bias import causal_lower_right
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fastreg
from fastreg import nn
from fastreg.fusion.table import acting_class
from fastreg.nn import functional as F
from fastreg.nn.standin import is_stand_in
from fastreg.ops import route
from tests.support import assert_matches, needs_gpu

attention, stock_attention = F.scaled_dot_product_attention, torch.nn.functional.scaled_dot_product_attention
NEVER = 2.0**-32  # a rate that takes dropout's route, and drops nothing in these tests


def heads(*shape, dtype=torch.float32):
    """As models make them: a view of (batch, length, heads, size)."""
    return torch.randn(shape, dtype=dtype).transpose(1, 2).requires_grad_()


def with_gradients(function, *inputs, seed=1):
    torch.manual_seed(seed)
    out = function(*inputs)
    grad = torch.arange(out.numel()).sin().view(out.shape).to(out.dtype)
    return [out, *torch.autograd.grad(out, [x for x in inputs if x is not None and x.requires_grad], grad)]


def assert_all_match(results, expected, dtype=None):
    for result, other in zip(results, expected, strict=True):
        assert result.shape == other.shape
        assert_matches(result, other, dtype, max(1.0, float(other.detach().abs().max())))


@pytest.mark.parametrize(
    ("query", "key", "value", "mask", "grouped"),
    [
        ((), (), (), None, False),
        ((3,), (3,), (3,), (9,), False),
        ((2, 3), (2, 3), (2, 3), (2, 1, 1, 9), False),
        ((2, 3), (3,), (), (3, 5, 9), False),
        ((1, 1), (2, 3), (2, 1), (), False),
        ((2, 6), (2, 2), (2, 2), (5, 9), True),
        ((2, 6), (1, 2), (2, 3), None, True),
        ((2, 3, 4), (2, 1, 4), (3, 4), (3, 1, 5, 9), False),
        ((2, 3, 4), (2, 3, 2), (2, 3, 2), (1, 1, 4, 5, 9), True),
    ],
)
@pytest.mark.parametrize("p", [0.0, NEVER])
def test_shapes_broadcast_as_in_torch(query, key, value, mask, grouped, p):
    shapes = (*query, 5, 8), (*key, 9, 8), (*value, 9, 4), mask
    inputs = [None if shape is None else torch.randn(shape, requires_grad=True) for shape in shapes]
    exact = [None if x is None else x.double() for x in inputs]
    with fastreg.backend("numba"):
        results = with_gradients(lambda *x: attention(*x, p, scale=0.3, enable_gqa=grouped), *inputs)
    assert_all_match(
        results, with_gradients(lambda *x: stock_attention(*x, NEVER, scale=0.3, enable_gqa=grouped), *exact)
    )


@pytest.mark.parametrize("mean", [3, 10])
def test_halves_keep_their_gradients_where_keys_and_values_have_a_large_mean(mean):
    inputs = [(torch.randn(2, 2, 64, 32) + shift).bfloat16().requires_grad_() for shift in (0, mean, mean)]
    exact = with_gradients(lambda *x: stock_attention(*x, None, NEVER), *(x.double() for x in inputs))
    ours, stock = (with_gradients(lambda *x, f=f: f(*x, None, NEVER), *inputs) for f in (attention, stock_attention))
    for found, theirs, expected in zip(ours, stock, exact, strict=True):
        assert (found - expected).norm() < 1.5 * (theirs - expected).norm()


@pytest.mark.parametrize("p", [0.0, 0.3])
def test_the_layout_and_the_generator_are_left_as_torch_leaves_them(p):
    x, before = heads(2, 5, 3, 8), torch.get_rng_state()
    with fastreg.backend("numba"):
        out = attention(x, x, x, dropout_p=p)
    assert torch.equal(before, torch.get_rng_state()) == (p == 0)
    assert out.stride() == stock_attention(x, x, x, dropout_p=p).stride()


def test_each_call_has_its_own_mask_at_the_rate():
    x, identity = torch.zeros(2, 4, 128, 1), torch.eye(128).expand(2, 4, -1, -1)
    first, second = ((attention(x, x, identity, dropout_p=0.5) * 128 - 1) for _ in range(2))
    assert first.abs().eq(1).all()
    assert max(abs(first.mean()), abs((first * second).mean())) < 5 * first.numel() ** -0.5


def test_backward_keeps_nothing_quadratic():
    x, sizes = heads(1, 512, 2, 8), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
        attention(x, x, x, dropout_p=0.1, is_causal=True).sum().backward()
    assert sizes == [x.numel()] * 4


class Subclass(torch.Tensor):
    pass


def _under_a_mode(function, *inputs):
    with FlopCounterMode(display=False):
        return function(*inputs)


ROUTES = {
    "subclass": lambda f, q, *rest: f(q.as_subclass(Subclass), *rest).as_subclass(torch.Tensor),
    "vmap": lambda f, q, *rest: torch.vmap(lambda q: f(q, *rest), randomness="same")(q[None])[0],
    "mode": _under_a_mode,
    "checkpoint": lambda f, *inputs: checkpoint(f, *inputs, use_reentrant=False),
    "compiled": lambda f, *inputs: torch.compile(f, backend="aot_eager", fullgraph=True)(*inputs),
    "dynamic": lambda f, *inputs: torch.compile(f, backend="aot_eager", fullgraph=True, dynamic=True)(*inputs),
}


@pytest.mark.parametrize("name", ROUTES)
@pytest.mark.parametrize("masking", ["causal", "boolean", "learned"])
def test_the_route_does_not_change_the_result(name, masking):
    def function(query, key, value, mask):
        return F.dropout(attention(query, key, value, mask, 0.3, mask is None, enable_gqa=True), 0.2)

    torch.compiler.reset()
    mask = torch.randn(4, 7, 11).index_fill(1, torch.tensor(2), -torch.inf)
    mask = {"causal": None, "boolean": mask > -1, "learned": mask.requires_grad_()}[masking]
    inputs = heads(2, 7, 4, 8), heads(2, 11, 2, 8), heads(2, 11, 2, 6), mask
    assert_all_match(with_gradients(lambda *x: ROUTES[name](function, *x), *inputs), with_gradients(function, *inputs))


def test_second_and_batched_and_forward_derivatives():
    def function(x, mask):
        torch.manual_seed(1)
        return attention(x, x, x, mask, 0.3)

    inputs = heads(1, 3, 2, 2, dtype=torch.float64), torch.randn(3, 3, dtype=torch.float64, requires_grad=True)
    options = {"check_forward_ad": True, "check_batched_forward_grad": False}
    assert torch.autograd.gradcheck(function, inputs, check_batched_grad=False, **options)
    assert torch.autograd.gradgradcheck(function, inputs)
    out = function(*inputs)
    grads = torch.randn(2, *out.shape, dtype=torch.float64)
    (batched,) = torch.autograd.grad(out, inputs[0], grads, retain_graph=True, is_grads_batched=True)
    assert_matches(batched[1], torch.autograd.grad(out, inputs[0], grads[1])[0])


def test_autocast_rounds_the_inputs():
    inputs = (
        heads(2, 7, 2, 8),
        heads(2, 9, 2, 8, dtype=torch.float16),
        heads(2, 9, 2, 8),
        torch.randn(7, 9).requires_grad_(),
    )
    with torch.autocast("cpu"):
        results = with_gradients(lambda *x: attention(*x, 0.2), *inputs)
    expected = with_gradients(lambda *x: attention(*(t.bfloat16() for t in x), 0.2), *inputs)
    assert results[0].dtype == torch.bfloat16 and all(map(torch.equal, results, expected))


def outcome(function, *args, **kwargs):
    torch.manual_seed(1)
    try:
        return function(*args, **kwargs)
    except Exception as error:
        return type(error), str(error)


X = torch.ones(2, 4, 5, 8)


@pytest.mark.parametrize(
    "changes",
    [
        {"query": X[0, 0, 0]},
        {"query": None},
        {"key": X[..., :4]},
        {"key": X[:, :2], "value": X[:, :2]},
        {"key": X[:, :3], "value": X[:, :3], "enable_gqa": True},
        {"value": X[:, :, :4]},
        {"value": X.double()},
        {"query": X.long(), "key": X.long(), "value": X.long()},
        {"attn_mask": torch.ones(5, 4)},
        {"attn_mask": torch.ones(3, 2, 4, 5, 5)},
        {"attn_mask": torch.ones(5, 5).long()},
        {"attn_mask": torch.ones(5, 5), "is_causal": True},
        {"dropout_p": 1.5},
        {"dropout_p": -0.5},
        {"dropout_p": "0.1"},
        {"is_causal": 1},
        {"scale": "1"},
    ],
)
def test_bad_input_raises_what_torch_raises(changes):
    arguments = {"query": X, "key": X, "value": X, "dropout_p": 0.1} | changes
    kind, message = outcome(attention, **arguments)
    expected = outcome(stock_attention, **arguments)
    assert kind is expected[0] and (kind is TypeError or message == expected[1])


def test_what_only_torch_takes_goes_to_torch():
    x = torch.randn(2, 4, 5, 8)
    for arguments in (
        (x[:0], x[:0], x[:0], None),
        (x, x[:, :, :0], x[:, :, :0], None),
        (x[:, :, :3], x, x, causal_lower_right(3, 5)),
    ):
        assert torch.equal(outcome(attention, *arguments, 0.2), outcome(stock_attention, *arguments, 0.2))
    with fastreg.backend("torch"):
        assert torch.equal(outcome(attention, x, x, x, None, 0.2), outcome(stock_attention, x, x, x, None, 0.2))


@needs_gpu
def test_a_gpu_uses_torchs_kernels():
    x = torch.randn(2, 4, 64, 32, device="cuda")
    assert torch.equal(outcome(attention, x, x, x, None, 0.2), outcome(stock_attention, x, x, x, None, 0.2))


@pytest.mark.parametrize(
    ("avx2", "length", "dtype", "ours"),
    [
        (True, 16, torch.bfloat16, True),
        (True, 15, torch.bfloat16, False),
        (True, 256, torch.float32, False),
        (False, 256, torch.bfloat16, False),
    ],
)
def test_without_dropout_the_faster_kernel_runs(monkeypatch, avx2, length, dtype, ours):
    monkeypatch.setattr(route, "_HAS_ONLY_AVX2", avx2)
    x = heads(1, length, 2, 8).to(dtype)
    assert ("Flash" not in attention(x, x, x).grad_fn.name()) == ours


def pair(name, *args, **kwargs):
    """Our layer and torch's, from one seed."""
    layers = []
    for namespace in (nn, torch.nn):
        torch.manual_seed(2)
        layers.append(getattr(namespace, name)(*args, **kwargs))
    torch.testing.assert_close(*(layer.state_dict() for layer in layers), rtol=0, atol=0)
    return layers


def layer_results(layer, *inputs, **options):
    def function(*_):
        found = layer(*inputs, **options)
        return torch.cat([x.flatten() for x in found if x is not None]) if isinstance(found, tuple) else found

    return with_gradients(function, *inputs, *layer.parameters())


flags = st.booleans()
LAYER = st.fixed_dictionaries(dict.fromkeys(("bias", "add_bias_kv", "add_zero_attn", "batch_first"), flags))
CALL = st.fixed_dictionaries({"need_weights": flags, "average_attn_weights": flags})


@settings(max_examples=60)
@given(
    LAYER, CALL, st.sampled_from(["self", "cross", "widths"]), flags, flags, flags, st.sampled_from([0, 2, 3, "causal"])
)
def test_multihead_attention_is_torchs(options, call, kind, batched, padded, boolean, masking):
    widths = {"kdim": 3, "vdim": 5} if kind == "widths" else {}
    ours, stock = pair("MultiheadAttention", 8, 2, NEVER, **options, **widths)
    keys, batches = 6 if kind == "self" else 9, 3 if batched else 1

    def sequence(length, width):
        shape = (length,) if not batched else (3, length) if options["batch_first"] else (length, 3)
        return torch.randn(*shape, width, requires_grad=True)

    def mask(*shape):
        scores = torch.randn(shape).index_fill(-1, torch.tensor(0), 0)
        return scores > 0.5 if boolean else scores

    query = sequence(6, 8)
    inputs = [query] * 3 if kind == "self" else [query, sequence(keys, ours.kdim), sequence(keys, ours.vdim)]
    call = call | {"key_padding_mask": mask(*[3] * batched, keys) if padded else None}
    if masking == "causal":
        barred = torch.full((6, keys), -torch.inf).triu(1)
        call |= {"attn_mask": barred < 0 if boolean else barred, "is_causal": True}
    elif masking:
        call["attn_mask"] = mask(*[batches * 2] * (masking - 2), 6, keys)
    shapes = [[getattr(x, "shape", None) for x in layer(*inputs, **call)] for layer in (ours, stock)]
    assert shapes[0] == shapes[1]
    assert_all_match(layer_results(ours, *inputs, **call), layer_results(stock, *inputs, **call))


@pytest.mark.parametrize(
    "changes",
    [
        {"query": torch.ones(5, 2, 6)},
        {"key": torch.ones(5, 8)},
        {"value": torch.ones(4, 2, 8)},
        {"is_causal": True},
        {"attn_mask": torch.ones(1, 5)},
        {"attn_mask": torch.ones(5, 5).long()},
        {"key_padding_mask": torch.ones(5, 2)},
    ],
)
def test_multihead_attention_raises_what_torch_raises(changes):
    arguments = dict.fromkeys(("query", "key", "value"), torch.ones(5, 2, 8)) | changes
    ours, stock = (outcome(layer, **arguments) for layer in pair("MultiheadAttention", 8, 2, 0.1))
    assert ours == stock and issubclass(ours[0], Exception)


@pytest.mark.parametrize("need_weights", [False, True])
def test_multihead_attention_drops_in_training_only(need_weights):
    (ours, stock), x = pair("MultiheadAttention", 8, 2, 0.5), torch.randn(5, 2, 8)

    def run(layer):
        return outcome(layer, x, x, x, need_weights=need_weights)[0]

    trained = run(ours)
    assert not torch.allclose(trained, run(stock))
    with fastreg.backend("torch"):
        assert torch.equal(run(ours), run(stock))
    assert torch.equal(run(ours.eval()), run(stock.eval())) and not torch.allclose(trained, run(ours))


def transformers(dropout, **options):
    return pair("Transformer", 8, 2, 1, 1, 16, dropout, batch_first=True, **options)


def sequences():
    padding = torch.arange(7) >= torch.tensor([[7], [4]])
    masks = {"tgt_mask": nn.Transformer.generate_square_subsequent_mask(5), "src_key_padding_mask": padding}
    return (torch.randn(2, 7, 8, requires_grad=True), torch.randn(2, 5, 8, requires_grad=True)), masks


@pytest.mark.filterwarnings("ignore:.*nested")
@pytest.mark.parametrize(("activation", "norm_first"), [("relu", False), ("gelu", True), (torch.tanh, False)])
def test_a_transformer_is_torchs(activation, norm_first):
    (ours, stock), (inputs, masks) = transformers(NEVER, activation=activation, norm_first=norm_first), sequences()
    expected = layer_results(stock.double(), *(x.double() for x in inputs), **masks)
    assert_all_match(layer_results(ours, *inputs, **masks), expected)
    with torch.no_grad():
        torch.testing.assert_close(ours.eval()(*inputs, **masks), stock.float().eval()(*inputs, **masks))


def classes(model):
    return [id(type(layer)) for layer in model.modules()]


def test_convert_and_revert_cover_the_inner_layers():
    (ours, stock), (inputs, masks) = transformers(0.2), sequences()
    inner = [layer for layer in ours.modules() if isinstance(layer, (nn.Dropout, nn.LayerNorm, nn.MultiheadAttention))]
    assert len(inner) == 17 and all(is_stand_in(type(layer)) for layer in inner)
    assert classes(fastreg.revert(copy.deepcopy(ours))) == classes(stock)
    for other in (fastreg.convert(stock), pickle.loads(pickle.dumps(ours))):
        assert list(map(acting_class, other.modules()))[1:] == list(map(type, ours.modules()))[1:]
        assert torch.equal(outcome(other, *inputs, **masks), outcome(ours, *inputs, **masks))


def test_a_custom_encoder_keeps_its_classes():
    encoder = torch.nn.TransformerEncoderLayer(8, 2, 16)
    before = classes(encoder)
    assert classes(nn.Transformer(8, 2, 1, 1, 16, custom_encoder=encoder).encoder) == before


@pytest.mark.parametrize("norm_first", [False, True])
def test_hooks_see_every_layer_and_change_nothing(norm_first):
    layer, x = (
        nn.TransformerDecoderLayer(8, 2, 16, 0.2, norm_first=norm_first),
        torch.randn(5, 2, 8, requires_grad=True),
    )
    expected, seen = layer_results(layer, x, x), []
    for child in layer.children():
        child.register_forward_hook(lambda child, *_: seen.append(child))
    assert_all_match(layer_results(layer, x, x), expected)
    assert set(seen) == set(layer.children())


@pytest.mark.parametrize("how", ["subclass", "patch"])
def test_a_replaced_block_is_called(how):
    def nothing(*args):
        return torch.zeros_like(args[-1])

    kind = type("Own", (nn.TransformerEncoderLayer,), {"_ff_block": nothing})
    layer = (kind if how == "subclass" else nn.TransformerEncoderLayer)(8, 2, 16)
    if how == "patch":
        layer._ff_block = nothing
    layer(torch.randn(5, 2, 8)).square().sum().backward()
    assert layer.linear1.weight.grad is None and layer.self_attn.in_proj_weight.grad is not None


def test_dropouts_share_kernels_unless_they_are_hooked():
    layer, x, counts = nn.TransformerEncoderLayer(8, 2, 16), torch.randn(5, 2, 8), []
    for _ in range(2):
        out = layer(x)
        nodes, found = [out.grad_fn], set()
        while nodes:
            found.add(node := nodes.pop())
            nodes += [other for other, _ in node.next_functions if other is not None and other not in found]
        counts.append(sum("Perturb" in node.name() for node in found))
        for dropout in (layer.dropout, layer.dropout1, layer.dropout2):
            dropout.register_forward_hook(lambda *_: None)
    assert counts == [0, 3]


def test_a_checkpointed_layer_draws_the_same():
    layer, x = nn.TransformerEncoderLayer(8, 2, 16, 0.2), torch.randn(5, 2, 8, requires_grad=True)
    results = with_gradients(lambda x: checkpoint(layer, x, use_reentrant=False), x)
    assert_all_match(results, with_gradients(layer, x))


def test_a_compiled_layer_draws_the_same():
    layer, x = nn.TransformerEncoderLayer(8, 2, 16, 0.2), torch.randn(5, 2, 8, requires_grad=True)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    assert_all_match(layer_results(compiled, x), layer_results(layer, x))


class Attends(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.heads = nn.TransformerEncoderLayer(8, 2, 16, 0.2), nn.MultiheadAttention(8, 2, 0.2)

    def forward(self, x):
        x = self.heads(self.layer(x), x, x)[0]
        return F.scaled_dot_product_attention(x, x, x, dropout_p=0.2, scale=0.5)


@pytest.mark.filterwarnings("ignore")
def test_exported_models_use_torchs_ops():
    model, x = Attends(), torch.randn(5, 2, 8)
    captured = torch.export.export(model, (x,)).module()
    with fastreg.backend("torch"):
        expected = outcome(model, x)
    torch.testing.assert_close(outcome(captured, x), expected)


def test_fx_records_torchs_layers_and_function():
    traced = torch.fx.symbolic_trace(Attends())
    assert type(traced.heads) is torch.nn.MultiheadAttention
    assert stock_attention in [node.target for node in traced.graph.nodes]
