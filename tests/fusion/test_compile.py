import copy
import os
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import fastreg
from fastreg.fusion.compile import compile_backend
from fastreg.tools.masks import BorrowedMasks
from tests.fusion.support import also_in_float32, assert_like_stock, compiled, maps, scramble, step


class Net(nn.Module):
    def __init__(self, body, **options):
        super().__init__()
        self.body = body
        self.conv, self.bn, self.other = nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3, **options), nn.BatchNorm2d(3)
        self.drop = nn.Dropout(0.3, inplace=True)
        scramble(self)

    def forward(self, x, r):
        return self.body(self, x, r)


CASES = {}


def case(*chains):
    def register(body):
        CASES[body.__name__] = (body, list(chains))
        return body

    return register


@case("norm add relu")
def resnet_tail(m, x, r):
    y = m.bn(m.conv(x))
    y += r
    return F.relu(y, inplace=True)


@case("norm", "norm add relu")
def shortcut_computed_in_between(m, x, r):
    y = m.bn(x)
    y += m.other(m.conv(r))
    return y.relu_()


@case("norm add relu")
def functional_calls_with_keywords(m, x, r):
    m.other.num_batches_tracked.add_(1)
    y = F.batch_norm(
        input=x,
        running_mean=m.bn.running_mean,
        running_var=m.bn.running_var,
        weight=m.bn.weight,
        bias=m.bn.bias,
        training=True,
    )
    return torch.relu(torch.add(r, y))


@case("relu norm pool", "relu dropout pool")
def reference_cnn(m, x, r):
    y = F.max_pool2d(m.bn(m.conv(x).relu_()), 2)
    return torch.max_pool2d(F.dropout(m.conv(y).relu(), 0.3), [2, 2])


def factors(y, samples):
    return y.new_empty((samples, 1, 1, 1)).bernoulli_(0.6).div_(0.6)


@case("norm", "norm path add relu")
def drop_path_as_timm_has_it(m, x, r):
    y = m.bn(x)
    y = y * factors(y, y.shape[0])
    y += m.other(m.conv(r))
    return y.relu_()


@case("norm path add relu", "norm path add relu")
def drop_path_of_ours_and_of_a_whole_batch(m, x, r):
    y = (fastreg.nn.functional.drop_path(m.bn(x), 0.4) + r).relu()
    y = m.other(y)
    return (r + factors(y, 1) * y).relu()


@case("norm", "norm", "norm")
def products_that_are_not_drop_path(m, x, r):
    return m.bn(x) * r[:, :1, :1, :1], m.bn(x) * r.detach()[:1, :, :1, :1], m.bn(x) * r.detach()[0, 0, 0, 0]


@case("norm path", "norm path")
def drop_path_keeps_its_turn_and_its_factors(m, x, r):
    first, ones = fastreg.nn.functional.drop_path(m.bn(x), 0.4), factors(r, 2)
    first, second = first + r, m.other(x) * ones
    with torch.no_grad():
        seen = ones.clone()
    return first, second + r, seen


@case("norm")
def value_read_twice(m, x, r):
    y = m.bn(x)
    return y.relu(), y * 2


@case("norm relu")
def value_returned(m, x, r):
    y = m.bn(x).relu()
    return F.max_pool2d(y, 2), y


@case("norm")
def value_added_to_itself(m, x, r):
    y = m.bn(x)
    return (y + y).relu()


@case("norm")
def value_overwritten_through_a_view(m, x, r):
    y = m.bn(x)
    y[0].zero_()
    return y.relu()


@case("norm relu")
def in_place_on_the_input(m, x, r):
    return m.bn(x.relu_()).relu()


@case("norm")
def in_place_on_a_value_with_a_view(m, x, r):
    y = m.conv(x)
    view = y[0]
    return m.bn(F.relu(y, True)), view * 1


@case("norm")
def in_place_behind_dropout_that_is_off(m, x, r):
    return m.bn(F.dropout(x, training=False).relu_())


@case()
def in_place_dropout_on_the_input(m, x, r):
    return F.max_pool2d(m.drop(x), 2)


@case("relu norm pool")
def input_overwritten_afterwards(m, x, r):
    y = F.max_pool2d(m.bn(x.relu()), 2)
    x.neg_()
    return y


@case("norm add relu")
def residual_overwritten_afterwards(m, x, r):
    shortcut = m.conv(r)
    y = (m.bn(x) + shortcut).relu()
    shortcut += y
    return shortcut


@case("norm")
def input_overwritten_in_between(m, x, r):
    y = x.relu()
    x.neg_()
    return m.bn(y)


@case("norm")
def input_overwritten_in_between_by_a_step(m, x, r):
    y = x.relu()
    x += r
    return m.bn(y)


@case("norm")
def add_overwrites_the_residual(m, x, r):
    r += m.bn(x)
    return r.relu()


@case("norm")
def statistics_read_in_between(m, x, r):
    y = m.bn(x)
    return y + r * m.bn.running_mean.view(3, 1, 1).clone()


@case("norm", "norm add relu")
def one_norm_on_both_sides(m, x, r):
    return (m.bn(x) + m.bn(r)).relu()


@case("norm")
def grad_mode_changes_in_between(m, x, r):
    y = m.bn(x)
    with torch.no_grad():
        y = y.relu()
    return y + r


@case("norm", "norm", "norm")
def adds_that_are_not_residuals(m, x, r):
    return m.bn(x) + r[:1], torch.add(m.bn(x), r, alpha=2), m.bn(x) + 1


@case("norm")
def residual_of_another_dtype(m, x, r):
    return (m.bn(x) + r.bfloat16()).relu()


@case("norm")
def residual_that_decides_the_layout(m, x, r):
    return F.dropout(r.contiguous(memory_format=torch.channels_last) + m.bn(x))


@case("norm add relu")
def residual_of_another_layout(m, x, r):
    return (m.bn(x) + r.contiguous(memory_format=torch.channels_last)).relu()


@case("relu dropout", "relu dropout pool")
def draws_keep_their_order(m, x, r):
    first, second = F.dropout(x.relu(), 0.3), F.dropout(r.relu(), 0.3)
    second = F.max_pool2d(second, 2)
    return F.max_pool2d(first, 2), second


@case("relu dropout")
def torch_draws_in_between(m, x, r):
    y = torch.dropout(x.relu(), 0.3, True)
    noise = torch.rand(1)
    return F.max_pool2d(y, 2) * noise


@case("norm relu")
def ops_that_the_chain_lacks(m, x, r):
    return F.max_pool2d(m.bn(x).relu(), 3, 1), F.max_pool2d(F.hardtanh(r), 2)


@pytest.mark.parametrize("name", CASES)
@also_in_float32
def test_graphs_match_stock(name, launched):
    body, chains = CASES[name]
    model = Net(body)
    assert_like_stock(model, maps(), maps(), forward=compiled(model))
    assert launched == chains


OPS = [
    lambda m, a, b: m.bn(a),
    lambda m, a, b: m.other(a),
    lambda m, a, b: m.conv(a),
    lambda m, a, b: a.relu(),
    lambda m, a, b: F.silu(a, inplace=True),
    lambda m, a, b: F.dropout(a, 0.3),
    lambda m, a, b: m.drop(a),
    lambda m, a, b: F.dropout(a, training=False),
    lambda m, a, b: a + b,
    lambda m, a, b: b + a,
    lambda m, a, b: a.add_(b),
    lambda m, a, b: a.neg_(),
    lambda m, a, b: a[:],
    lambda m, a, b: a * torch.rand(1),
    lambda m, a, b: a * m.bn.running_var.view(3, 1, 1),
]


def test_random_programs_match_stock(matched):
    """Each op reads earlier values, mostly the latest. Torch could not differentiate most of these programs."""
    back = st.sampled_from([1, 1, 1, 2, 3])
    op = st.sampled_from([0, 1, 3, 5, 8, *range(len(OPS))])

    @settings(max_examples=30)
    @given(st.lists(st.tuples(op, back, st.integers(2, 4)), min_size=6, max_size=12), back)
    @torch.no_grad()
    def check(program, also):
        def body(m, x, r):
            values = [x, r, r, x]
            for op, first, second in program:
                values.append(OPS[op](m, values[-first], values[-second]))
            return values[-1], values[-also]

        model, inputs, seen = Net(body), (maps(), maps()), []
        stock = copy.deepcopy(model)
        for each, forward, masks in ((model, compiled(model), nullcontext()), (stock, stock, BorrowedMasks())):
            given = copy.deepcopy(inputs)
            torch.manual_seed(1)
            with masks:
                seen.append((forward(*given), given, each.state_dict(), torch.rand(1)))
        torch.testing.assert_close(*seen, rtol=1e-9, atol=1e-9)

    check()
    assert any(" " in chain for chain in matched)


def test_eval_uses_the_running_statistics_and_skips_dropout(matched):
    model = Net(lambda m, x, r: F.max_pool2d(m.drop(resnet_tail(m, x, r)), 2)).eval()
    assert_like_stock(model, maps(), maps(), forward=compiled(model))
    assert matched == ["norm add relu pool"]


def test_each_torch_spelling_is_read_with_its_settings(matched):
    def body(m, x, r):
        first = F.alpha_dropout(F.silu(m.bn(F.leaky_relu(x, 0.3))), 0.2, True)
        second = F.hardswish(m.other(F.gelu(r, approximate="tanh")).add_(x), inplace=True)
        return F.max_pool2d(first, 3, 2, 1, ceil_mode=True), second, F.max_pool2d(F.relu6(r), kernel_size=(2, 2))

    model = Net(body)
    assert_like_stock(model, maps(), maps(), forward=compiled(model))
    assert matched == ["gelu_tanh norm add hardswish", "leaky_relu norm silu alpha_dropout pool", "relu6 pool"]


@pytest.mark.parametrize(("side", "chains"), [(14, []), (210, ["gelu"])])
def test_a_lone_gelu_gets_a_kernel_if_it_is_large(side, chains, launched):
    model, x = Net(lambda m, x, r: F.gelu(x)), maps((2, 3, side, side))
    assert_like_stock(model, x, x, forward=compiled(model))
    assert launched == chains


def test_a_setting_that_is_computed_in_the_graph_stays_torchs(launched):
    model = Net(lambda m, x, r: F.leaky_relu(m.bn(x), r.mean().item()))
    assert_like_stock(model, maps(), maps(), forward=compiled(model))
    assert launched == ["norm"]


@also_in_float32
def test_checkpointing_recomputes_fused_and_with_the_same_mask(launched):
    def block(m, x, r):
        return F.dropout(m.conv(x).relu())

    stock = Net(block)
    model = copy.deepcopy(stock)
    model.body = lambda *args: checkpoint(block, *args, use_reentrant=False)
    assert_like_stock(model, maps(), maps(), forward=compiled(model), stock=stock)
    assert launched == ["relu dropout"] * 2


@pytest.mark.parametrize("converted", [False, True])
def test_one_dynamic_graph_serves_every_size(converted, launched):
    def body(m, x, r):
        y = m.drop(m.conv(shortcut_computed_in_between(m, x, r)))
        return F.max_pool2d(fastreg.nn.functional.dropout(m.conv(y).relu(), m.drop.p), 2)

    model = fastreg.convert(Net(body)) if converted else Net(body)
    forward = compiled(model, dynamic=True)
    for index, shape in enumerate([(2, 3, 6, 7), (5, 3, 10, 9)]):
        launched.clear()
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            assert_like_stock(model, maps(shape), maps(shape), forward=forward)
        assert launched == ["norm", "norm add relu", "relu dropout pool"]
    model.drop.p, model.bn.momentum, model.other.eps = 0.6, 0.5, 0.1
    assert_like_stock(model, maps(), maps(), forward=forward)


def test_a_converted_model_takes_new_rates_without_compiling_again():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.maps = nn.Sequential(nn.BatchNorm2d(3), nn.ReLU(), nn.Dropout(0.1))
            self.bn, self.paths = nn.BatchNorm2d(3), nn.ModuleList(fastreg.nn.DropPath(0.1) for _ in range(2))
            self.layer, self.drop = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), nn.Dropout(0.1)

        def forward(self, x):
            x = (self.paths[1](self.bn(self.maps(x))) + x).relu().flatten(1, 2)
            return self.drop((x @ x.mT).softmax(-1)) @ self.layer(x)

    model, x = fastreg.convert(Block()), maps((4, 3, 8, 8))
    forward = compiled(model)
    for index, rate in enumerate([0.1, 0.15, 0.2, 0.35, 0.6]):
        fastreg.set_rates(model, dropout=rate, attention_dropout=rate / 2, drop_path=rate)
        expected = step(copy.deepcopy(model), [x])
        with torch.compiler.set_stance("fail_on_recompile" if index > 1 else "default"):
            torch.testing.assert_close(step(model, [x], forward), expected)


@pytest.mark.parametrize("converted", [False, True])
def test_the_cumulative_average_counts_each_batch_once(converted):
    model = Net(resnet_tail, momentum=None)
    forward = compiled(fastreg.convert(model) if converted else model, fullgraph=converted)
    for _ in range(3):
        assert_like_stock(model, maps(), maps(), forward=forward)
    assert model.bn.num_batches_tracked == 3


def test_a_residual_that_a_convolution_keeps_is_not_copied():
    model = Net(lambda m, x, r: resnet_tail(m, x, x))
    x = maps().requires_grad_().clone()
    y = compiled(model)(x, x)
    assert y.grad_fn.next_functions[1][0] is x.grad_fn


def test_a_graph_break_inside_a_converted_sequential(launched):
    class Break(nn.Module):
        def forward(self, x):
            torch._dynamo.graph_break()
            return x * 2

    model = fastreg.convert(
        nn.Sequential(*[layer for _ in range(10) for layer in (Break(), nn.BatchNorm2d(3), nn.ReLU())])
    )
    assert_like_stock(model, maps(), forward=compiled(model, fullgraph=False))
    assert launched == ["norm relu"] * 10


def test_autocast_keeps_torchs_dtypes(matched):
    def body(m, x, r):
        half = m.conv(x)
        return (m.bn(half) + r).relu(), (m.other(half) + half).relu()

    model, inputs = Net(body).float(), [maps().float(), maps().float()]
    stock = copy.deepcopy(model)
    with torch.autocast("cpu"):
        found, expected = step(model, inputs, compiled(model)), step(stock, inputs)
    assert [y.dtype for y in found["outputs"]] == [torch.float32, torch.bfloat16]
    torch.testing.assert_close(found["outputs"], expected["outputs"], rtol=0, atol=0)
    assert matched == ["norm", "norm add relu"]


def test_second_derivatives_pass_through(launched):
    model, x, r = Net(resnet_tail), maps().requires_grad_(), maps()
    found = []
    for forward in (compiled(model), model):
        (grad,) = torch.autograd.grad(forward(x, r).square().sum(), x, create_graph=True)
        found.append(torch.autograd.grad(grad.square().sum(), x))
    torch.testing.assert_close(*found)
    assert launched == ["norm add relu"]


@pytest.mark.parametrize("reader", ["convolution", "caller"])
def test_instance_norm_keeps_channels_last_only_where_nobody_can_tell(reader):
    def body(m, x, r):
        y = F.leaky_relu(F.instance_norm(x))
        return m.conv(torch.cat([y, y])) if reader == "convolution" else y

    model, x = Net(body), maps().contiguous(memory_format=torch.channels_last)
    model.conv, graphs = nn.Conv2d(3, 3, 3).to(memory_format=torch.channels_last), []
    forward = compiled(model, backend=lambda graph, inputs: graphs.append(graph) or compile_backend(graph, inputs))
    assert_like_stock(model, x, x, forward=forward)
    assert ("contiguous" in graphs[0].code) == (reader == "caller")


def test_with_a_mode_inductor_compiles_the_rewritten_graph(launched):
    def block(m, x, r):
        return F.dropout(resnet_tail(m, x, r), 0.3)

    stock = Net(block, track_running_stats=False)
    model = copy.deepcopy(stock)
    model.body = lambda *args: checkpoint(block, *args, use_reentrant=False)
    forward = compiled(model, mode="max-autotune-no-cudagraphs")
    assert_like_stock(model, maps(), maps(), forward=forward, stock=stock)
    assert set(launched) == {"norm add relu dropout"}
    assert "CompiledFunction" in forward(maps(), maps()).grad_fn.name()


@pytest.mark.parametrize("options", [{"mode": "fastest"}, {"options": {"fastest": True}}])
def test_inductor_names_a_setting_that_it_lacks(options):
    with pytest.raises(RuntimeError, match="fastest"):
        compiled(Net(resnet_tail), **options)(maps(), maps())


def test_a_bare_checkout_compiles_by_name_without_a_cpp_compiler():
    script = """
import importlib.metadata, torch
importlib.metadata.entry_points = lambda **_: importlib.metadata.EntryPoints()
import fastreg.fusion.compile
model = torch.nn.Sequential(torch.nn.BatchNorm2d(3), torch.nn.ReLU()).double()
y = torch.compile(model, backend="fastreg")(torch.randn(2, 3, 4, 4).double())
print(y.grad_fn.name())
"""
    root = Path(fastreg.__file__).parents[1]
    environment = {**os.environ, "CXX": "/nonexistent", "PYTHONPATH": f"{root}{os.pathsep}{root / 'kernels'}"}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert done.stdout.startswith("ChainFunction"), done.stderr
