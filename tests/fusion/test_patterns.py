"""The compile backend on the parts of transformers. It gives what the converted eager model gives, seed for seed."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fastreg
from fastreg.fusion.compile import compile_backend
from tests.fusion.support import compiled, step

WIDTH, LENGTH, INF = 12, 8, math.inf
CASES = {}


class Net(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body = body
        self.linear, self.qkv = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.norm, self.rms, self.wide = nn.LayerNorm(WIDTH), nn.RMSNorm(WIDTH), nn.LayerNorm((LENGTH, WIDTH))
        self.drop, self.drop_, self.path = nn.Dropout(0.3), nn.Dropout(0.3, True), fastreg.nn.DropPath(0.5)
        self.bias, self.temperature = nn.Parameter(torch.empty(3, LENGTH, LENGTH)), nn.Parameter(torch.empty(()))
        self.register_buffer("causal", torch.ones(1, 1, 32, 32).tril())
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -1, 1)

    def heads(self, x):
        return [part.view(*x.shape[:2], 3, -1).transpose(1, 2) for part in self.qkv(x).split(WIDTH, 2)]

    def forward(self, x, r):
        return self.body(self, x, r)


def case(*found):
    def register(body):
        CASES[body.__name__] = (body, list(found))
        return body

    return register


def inputs(length=LENGTH, batch=4):
    return torch.randn(batch, length, WIDTH), torch.randn(batch, length, WIDTH)


def rewritten(model, *args):
    """The steps of what the graph calls in place of the code."""
    entries = fastreg.explain(model, *args, compiled=True).entries
    return [" ".join(entry.steps) for entry in entries if entry.backend == "numba" or entry.steps == ("gelu",)]


def assert_like_eager(model, *args, forward=None, tolerance=1e-9):
    expected = step(fastreg.convert(copy.deepcopy(model)), args)
    found = step(model, args, compiled(model) if forward is None else forward)
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)
    assert [y.stride() for y in found["outputs"]] == [y.stride() for y in expected["outputs"]]


@case("dropout add layer_norm", "dropout add layer_norm")
def norm_after_the_add(m, x, r):
    x = m.norm(m.drop(m.linear(x)) + r)
    return m.norm(x + m.drop(m.linear(x)))


@case("layer_norm", "dropout add rms_norm", "drop_path add layer_norm")
def norm_before_the_next_block(m, x, r):
    x = x + m.drop(m.linear(m.norm(x)))
    x = x + m.path(m.linear(m.rms(x)))
    return m.norm(x), x


@case("dropout add layer_norm")
def sum_read_before_the_norm(m, x, r):
    total = m.drop(x) + r
    return total.mean(), m.wide(total)


@case("dropout add layer_norm", "gelu", "add rms_norm")
def sum_read_first_by_other_patterns(m, x, r):
    total = m.drop(x) + r
    y = total * 0.5 * (1 + torch.erf(total / math.sqrt(2)))
    second = total + x
    return y, m.rms(second), m.norm(total), second


@case("dropout add layer_norm")
def in_place_on_its_own_tensors(m, x, r):
    y = m.drop_(m.linear(x))
    return m.norm(r + y)


@case("dropout", "add layer_norm")
def dropout_overwrites_an_input(m, x, r):
    return m.norm(m.drop_(x) + r)


@case("dropout", "layer_norm")
def add_overwrites_an_input(m, x, r):
    r += m.drop(x)
    return m.norm(r)


@case("dropout", "add layer_norm")
def dropped_values_read_again(m, x, r):
    y = m.drop(x)
    return m.norm(y + r), y


@case("dropout", "add layer_norm")
def another_draw_in_between(m, x, r):
    y = m.drop(x)
    noise = torch.rand_like(r)
    return m.norm(y + r), noise


@case("dropout", "dropout add layer_norm")
def both_terms_dropped(m, x, r):
    y = m.drop(x)
    return m.norm(m.drop(r) + y)


@case("dropout", "layer_norm")
def a_term_overwritten_in_between(m, x, r):
    total = m.drop(x) + r
    r.mul_(2)
    return m.norm(total)


@case("dropout", "add layer_norm")
def dropout_in_another_layout(m, x, r):
    return m.norm(r + m.drop(x.mT.contiguous().mT))


@case("dropout", "layer_norm")
def broadcasting_add(m, x, r):
    return m.norm(m.drop(x) + r[0])


@case("layer_norm")
def sum_that_needs_no_gradient(m, x, r):
    total = x.detach() + r.detach()
    return m.norm(total), total


@case("add layer_norm", "dropout", "add layer_norm")
def an_earlier_norms_result_overwritten_in_between(m, x, r):
    total = x + r
    y = m.norm(total)
    dropped = m.drop(y)
    y.add_(1)
    return m.norm(dropped + r), total * 2


@case("layer_norm")
def sum_that_is_the_norms_weight_too(m, x, r):
    total = x[0, 0] + r[0, 0]
    return F.layer_norm(total, (WIDTH,), total)


@case("gelu", "gelu", "gelu", "gelu")
def gelus(m, x, r):
    y = m.linear(x) + r
    first = 0.5 * x * (1.0 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))
    second = y * 0.5 * (1 + (y * 0.7978845608028654 * (1 + 0.044715 * y * y)).tanh())
    return first, second, x * 0.5 * (1.0 + torch.erf(x / math.sqrt(2.0))), (torch.erf(r * 0.5**0.5) + 1) * r / 2


@case()
def nearly_gelus(m, x, r):
    t = torch.erf(x / math.sqrt(2))
    other_constant = 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.0447 * x**3)))
    return other_constant, 0.5 * r * (1 + torch.erf(x / math.sqrt(2))), 0.5 * x * (1 + t), t


@case("gelu")
def gelu_of_a_tensor_that_is_overwritten(m, x, r):
    y = x * 0.5 * (1.0 + torch.erf(x / math.sqrt(2.0)))
    x.add_(1)
    return y


@case("attention dropout")
def nanogpt(m, x, r):
    q, k, v = m.heads(x)
    att = (q @ k.transpose(-2, -1)) * (1.0 / math.sqrt(k.size(-1)))
    att = att.masked_fill(m.causal[:, :, : x.size(1), : x.size(1)] == 0, -INF)
    return (m.drop(F.softmax(att, dim=-1)) @ v).transpose(1, 2).contiguous().view(x.shape)


@case("dropout")
def finite_fill_of_whole_rows(m, x, r):
    q, k, v = m.heads(x)
    return m.drop((q @ k.mT).masked_fill(r[:, None, :, :1] > 0, -1e9).softmax(3)) @ v


@case("attention dropout")
def fill_as_a_statement(m, x, r):
    q, k, v = m.heads(x)
    hidden = r[:, None, :, :LENGTH] > r[:, None, :, :1]
    scores = torch.matmul(q, k.mT) / 2 + m.bias
    scores.masked_fill_(hidden, -1e9)
    return torch.matmul(m.drop(scores.softmax(3)), v)


@case("attention dropout")
def einsum_with_a_learned_scale(m, x, r):
    q, k, v = m.heads(x)
    scores = torch.einsum("b h i d, b h j d -> b h i j", q, k) * m.temperature
    scores = torch.where(m.causal[0, 0, :LENGTH, :LENGTH] > 0, scores, torch.finfo(scores.dtype).min)
    return torch.einsum("bhij,bhjd->bhid", m.drop(torch.softmax(scores, -1)), v)


@case("attention")
def one_head_without_dropout(m, x, r):
    return torch.bmm(torch.bmm(x, r.transpose(1, 2)).softmax(-1), r)


@case("attention dropout")
def everything_overwritten_afterwards(m, x, r):
    q, k, v = m.heads(x)
    bias = r[:, None, :, :LENGTH]
    y = m.drop((q @ k.mT + bias).softmax(-1)) @ v
    for tensor in (y, r):
        tensor.add_(1)
    return y


@case("dropout")
def weights_returned(m, x, r):
    weights = m.drop((x @ r.mT).softmax(-1))
    return weights @ r, weights


@case("dropout")
def keys_that_the_kernel_counts_otherwise(m, x, r):
    return m.drop((x @ r[:, :5].mT).softmax(-1)) @ r[:, :5]


@case("dropout", "dropout")
def values_dropped_after_the_weights(m, x, r):
    weights = m.drop((x @ r.mT).softmax(-1))
    return weights @ m.drop(r)


@case()
def nearly_attention(m, x, r):
    mild = (x @ r.mT).masked_fill(r[..., :LENGTH] > 0, -1).softmax(-1) @ r
    return mild, (x @ r.mT).softmax(1) @ r, ((x @ r.mT + m.bias[0]) * 2).softmax(-1) @ r, (x @ r[0].mT).softmax(2) @ r


@pytest.mark.parametrize("converted", [False, True], ids=["stock", "converted"])
@pytest.mark.parametrize("name", CASES)
def test_a_forward(name, converted):
    body, found = CASES[name]
    model = fastreg.convert(Net(body)) if converted else Net(body)
    assert_like_eager(model, *inputs())
    assert rewritten(model, *(x.requires_grad_().clone() for x in inputs())) == found


@pytest.mark.parametrize("p", [0, 0.3])
@pytest.mark.parametrize("length", [5, 8])
def test_torchs_attention_becomes_fastregs(p, length):
    def body(functional, m, x, r):
        mask = r[:, None, :, :length]
        y = functional.scaled_dot_product_attention(*m.heads(x), mask, dropout_p=p, scale=0.7)
        r.add_(1), y.add_(1)  # for a mask that needs a gradient, torch keeps neither
        return y

    model, args = Net(lambda *args: body(F, *args)), inputs(length)
    found = step(model, args, compiled(model))

    def ours(*args, **kwargs):
        return fastreg.nn.functional.scaled_dot_product_attention(*(x.clone() for x in args), **kwargs).clone()

    model.body = lambda *args: body(type("F", (), {"scaled_dot_product_attention": ours}), *args)
    torch.testing.assert_close(found, step(model, args))


@pytest.mark.parametrize("value", [INF, -INF, math.nan, 1e200, -1e308])
def test_a_gelu_keeps_the_infinities_of_its_spelling(value):
    model, (x, r) = Net(gelus), inputs()
    x[0, 0, 0] = r[1, 1, 1] = value
    torch.testing.assert_close(step(model, (x, r), compiled(model)), step(model, (x, r)), equal_nan=True)


def test_a_row_with_no_visible_key_stays_nan():
    def body(m, x, r):
        return (x @ r.mT).masked_fill(m.causal[0, 0, :LENGTH, :LENGTH] > 0, -INF).softmax(-1) @ r

    model, args = Net(body), inputs()
    assert (expected := model(*args))[:, -1].isnan().all()
    torch.testing.assert_close(compiled(model)(*args), expected, equal_nan=True)


@pytest.mark.parametrize("body", [one_head_without_dropout, nanogpt, norm_before_the_next_block])
def test_second_derivatives(body):
    model, (x, r) = fastreg.convert(Net(body)), inputs()

    def second(forward):
        torch.manual_seed(1)
        y = forward(x.requires_grad_(), r.requires_grad_())
        (grad,) = torch.autograd.grad(y[0].sin().sum(), x, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), x)

    torch.testing.assert_close(second(compiled(model)), second(model))


def block(m, x, r):
    x = x + m.drop(nanogpt(m, m.norm(x), r))
    y = m.linear(m.rms(x))
    return m.norm(x + m.drop(0.5 * y * (1 + torch.erf(y / math.sqrt(2)))))


IN_BLOCK = ["layer_norm", "attention dropout", "dropout add rms_norm", "gelu", "dropout add layer_norm"]


def test_dynamic_shapes_need_a_graph_for_each_way_to_count_keys():
    model, graphs = Net(block), []
    forward = compiled(model, dynamic=True, backend=lambda *args: graphs.append(args) or compile_backend(*args))
    for length, batch in ((8, 5), (16, 7), (24, 2), (7, 5), (9, 2)):
        assert_like_eager(model, *inputs(length, batch), forward=forward)
    assert ["attend_as_spelled" in graph.code for graph, _ in graphs] == [True, False]


def test_inside_a_checkpoint():
    model = Net(lambda m, x, r: checkpoint(block, m, x, r, use_reentrant=False))
    assert_like_eager(model, *inputs())
    assert rewritten(model, *inputs()) == IN_BLOCK


def test_in_eval():
    model = Net(block).eval()
    assert_like_eager(model, *inputs())
    assert rewritten(model, *inputs()) == [steps.replace("dropout", "").strip() for steps in IN_BLOCK]


def test_under_autocast():
    model, args = fastreg.convert(Net(block).float()), [x.float() for x in inputs()]
    with torch.autocast("cpu", torch.bfloat16):
        assert rewritten(model, *args) == IN_BLOCK
        expected, found = step(model, args)["outputs"][0], step(model, args, compiled(model))["outputs"][0]
    assert found.dtype == expected.dtype
    assert (found - expected).norm() < 0.03 * expected.norm()
