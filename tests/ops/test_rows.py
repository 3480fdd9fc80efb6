"""LayerNorm, RMSNorm and dropout-add-norm through their public names."""

import contextlib
import copy
import re

import pytest
import torch
import torch.nn.functional as TF
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fastreg
import fastreg.nn.functional as F
from fastreg import nn
from fastreg.ops.rows import Operands, Rows, backward_op, run_rows
from tests.support import assert_matches, needs_gpu

F32, F64, BF16, F16 = torch.float32, torch.float64, torch.bfloat16, torch.float16
P = 0.3


def leaves(shape=(3, 5, 40), dtypes=(F32,) * 4, device="cpu"):
    shapes = (shape, shape, shape[-1:], shape[-1:])
    return [torch.randn(s).to(device, dtype).requires_grad_() for s, dtype in zip(shapes, dtypes, strict=True)]


def fused(x, residual, weight, bias):
    return F.dropout_add_layer_norm(x, residual, weight, bias, P, return_sum=True)


def apart(x, residual, weight, bias, drop=F.dropout):
    summed = drop(x, P) + residual
    return TF.layer_norm(summed, summed.shape[-1:], weight, bias), summed


def results(function, tensors, between=contextlib.nullcontext):
    """The outputs and the gradients, for one seed. Only the forward pass runs within `between`."""
    torch.manual_seed(5)
    with between():
        outputs = function(*tensors)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    grads = [torch.arange(y.numel(), device=y.device).sin().bfloat16().view(y.shape).to(y.dtype) for y in outputs]
    return *outputs, *torch.autograd.grad(outputs, [t for t in tensors if t.requires_grad], grads)


def compare(ours, theirs, tensors, dtype=None, **options):
    exact = [t.detach().double().requires_grad_(t.requires_grad) for t in tensors]
    found = results(ours, tensors, **options)
    for actual, expected in zip(found, results(theirs, exact), strict=True):
        assert_matches(actual, expected, dtype)
    return found


@pytest.mark.parametrize("name", ["LayerNorm", "RMSNorm"])
@pytest.mark.parametrize(("shape", "affine"), [((5, 40), True), (40, False)])
def test_layers_match_torchs(device, name, shape, affine):
    layer = getattr(nn, name)(shape, eps=1e-3, elementwise_affine=affine).to(device)
    for parameter in layer.parameters():
        parameter.detach().normal_()
    stock, x = fastreg.revert(copy.deepcopy(layer)).double(), leaves(device=device)[0]
    assert type(stock) is getattr(torch.nn, name)
    assert fastreg.convert(copy.deepcopy(stock)).forward.__func__ is type(layer).forward
    found, expected = (
        results(lambda x, *_, m=m: m(x), [t, *m.parameters()]) for m, t in ((layer, x), (stock, x.double()))
    )
    for ours, theirs in zip(found, expected, strict=True):
        assert_matches(ours, theirs)


def test_it_equals_the_steps_apart_with_the_same_mask(device):
    compare(fused, apart, leaves(device=device))


@pytest.mark.parametrize("used", [0, 1], ids=["norm", "sum"])
def test_only_one_output_has_a_gradient(used):
    weight, bias = (t.detach() for t in leaves()[2:])
    tensors = [*leaves()[:2], weight, bias]
    compare(lambda *t: fused(*t)[used], lambda *t: apart(*t)[used], tensors)


def test_an_unused_sum_costs_no_zeros(monkeypatch):
    seen, run = [], backward_op.run
    monkeypatch.setattr(backward_op, "run", lambda call, t: seen.append(t.grad_summed) or run(call, t))
    for mode in (contextlib.nullcontext, lambda: FlopCounterMode(display=False)):
        results(lambda *t: F.dropout_add_layer_norm(*t, P), leaves(), mode)
    assert seen == [None, None]


def test_rms_and_drop_path(device):
    def theirs(x, residual, weight, drop):
        return TF.rms_norm(drop(x, P) + residual, (40,), weight, 1e-5)

    tensors, rows = leaves((9, 2, 40), device=device)[:3], Rows("rms", "drop_path", amount=P)
    compare(lambda *t: F.dropout_add_rms_norm(*t, P), lambda *t: theirs(*t, F.dropout), tensors)
    compare(lambda *t: run_rows(rows, Operands(*t))[0], lambda *t: theirs(*t, F.drop_path), tensors)


def test_in_eval_it_draws_nothing_and_both_terms_get_a_gradient_of_their_own(device):
    def evaluate(*tensors):
        state, y = torch.get_rng_state(), F.dropout_add_layer_norm(*tensors, P, training=False)
        assert torch.equal(state, torch.get_rng_state())
        return y

    x, residual, *_ = tensors = leaves(device=device)
    compare(evaluate, lambda *t: apart(*t, drop=lambda x, p: x)[0], tensors)
    evaluate(*tensors).square().sum().backward()
    assert x.grad.data_ptr() != residual.grad.data_ptr()
    assert F.dropout_add_rms_norm(x, None, None, 0, return_sum=True)[1] is x


@pytest.mark.parametrize("dtypes", [(BF16, F32, F32, F32), (F32, F16, F32, F32), (BF16, BF16, F32, F32)])
def test_mixed_dtypes_under_autocast(dtypes):
    tensors = leaves(dtypes=dtypes)
    with fastreg.backend("numba"):
        y, summed, *grads = compare(fused, apart, tensors, BF16, between=lambda: torch.autocast("cpu"))
    assert y.dtype == summed.dtype == torch.promote_types(*dtypes[:2])
    assert tuple(grad.dtype for grad in grads) == dtypes


@needs_gpu
@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
def test_cuda_autocast(name):
    x, _, weight, _ = leaves((1024, 1024), (F16, F16, F32, F32), "cuda")
    with torch.autocast("cuda"):
        torch.testing.assert_close(getattr(F, name)(x, (1024,), weight), getattr(TF, name)(x, (1024,), weight))


@pytest.mark.parametrize("dtype", [F32, F64, BF16])
def test_the_default_eps_of_rms_norm(dtype):
    x = torch.full((2, 3), 1e-12, dtype=dtype)
    assert_matches(F.rms_norm(x, (3,)), TF.rms_norm(x, (3,)))


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
def test_strided_and_empty_inputs(name):
    maps = torch.randn(2, 3, 4, 5)
    views = [maps.transpose(0, 2), maps[..., ::2], maps[:1].expand(3, 3, 4, 5), maps[:0], maps[0, 0, 0]]
    for x in (*views, maps.contiguous(memory_format=torch.channels_last)):
        ours, theirs = (lambda x, m=m: getattr(m, name)(x, x.shape[-1:], eps=0.1) for m in (F, TF))
        assert compare(ours, theirs, [x.detach().requires_grad_()])[0].stride() == theirs(x).stride()


def test_a_residual_that_broadcasts():
    x, residual, weight, bias = leaves()
    compare(fused, apart, [x, residual[0].detach().requires_grad_(), weight, bias])


BAD = {
    "wrong shape": lambda x: (x, (4,)),
    "too many axes": lambda x: (x, (1, 2, 3)),
    "no axes": lambda x: (x, ()),
    "a scalar": lambda x: (x[0, 0], (1,)),
    "short weight": lambda x: (x, (3,), torch.ones(2)),
    "weight of another rank": lambda x: (x, (3,), torch.ones(1, 3)),
    "integers": lambda x: (x.long(), (3,)),
    "not a tensor": lambda x: ([1.0], (1,)),
}


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
@pytest.mark.parametrize("case", BAD)
def test_bad_input_raises_torchs_error(name, case):
    arguments = BAD[case](torch.ones(2, 3))
    with pytest.raises(Exception) as expected:  # noqa: B017
        getattr(TF, name)(*arguments)
    with pytest.raises(expected.type, match=re.escape(str(expected.value)[:40])):
        getattr(F, name)(*arguments)


def test_bad_input_to_the_fused_functions():
    x, residual, weight, bias = leaves()
    with pytest.raises(ValueError, match="between 0 and 1"):
        F.dropout_add_layer_norm(x, residual, weight, bias, 1.5)
    with pytest.raises(TypeError, match="must be tensors"):
        F.dropout_add_rms_norm(x, 1.0, weight, P)
    with pytest.raises(RuntimeError, match="must match"):
        fused(x, residual[:2], weight, bias)
    with pytest.raises(RuntimeError, match="mixed dtype"):
        fused(x, residual, weight.bfloat16(), bias.bfloat16())
    y = fused(x, residual, weight, bias)[0]
    weight.data = torch.ones(1)
    with pytest.raises(RuntimeError, match="has changed"):
        y.sum().backward()


@pytest.mark.parametrize(
    "function",
    [
        lambda *t: F.dropout_add_layer_norm(*t, P),
        lambda x, r, w, b: run_rows(Rows("rms", "drop_path", amount=P), Operands(x, r, w, b), None, True),
        lambda x, r, w, b: F.layer_norm(x, (4,), w, b),
    ],
)
def test_second_derivatives(function):
    def seeded(*tensors):
        torch.manual_seed(1)
        return function(*tensors)

    assert torch.autograd.gradcheck(seeded, leaves((3, 4), (F64,) * 4))
    assert torch.autograd.gradgradcheck(seeded, leaves((3, 4), (F64,) * 4))


def by_vjp(*tensors):
    return torch.func.vjp(fused, *tensors)[0]


ROUTES = {
    "a dispatch mode": (fused, lambda: FlopCounterMode(display=False)),
    "a checkpoint": (lambda *t: checkpoint(fused, *t, use_reentrant=False), lambda: FlopCounterMode(display=False)),
    "torch.func": (by_vjp, contextlib.nullcontext),
    "compiled": (torch.compile(fused, backend="aot_eager", fullgraph=True, dynamic=True), contextlib.nullcontext),
}


@pytest.mark.parametrize("route", ROUTES)
def test_the_route_never_changes_the_result(route):
    for shape in ((3, 5, 40), (4, 6, 64)):
        compare(ROUTES[route][0], apart, leaves(shape), between=ROUTES[route][1])


def test_backward_keeps_one_tensor_of_the_inputs_size():
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()) or t, lambda t: t):
        F.dropout_add_layer_norm(*leaves(), P)
    assert sorted(saved) == [40, 40, 600]


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.LayerNorm(40), nn.RMSNorm(40)

    def forward(self, x):
        return self.second(self.first(x))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_captured_programs_need_no_fastreg():
    block, (x, residual, weight, bias) = Block(), leaves()
    programs = [torch.fx.symbolic_trace(block)]
    for program in (*programs, torch.export.export(block, (x,)).module()):
        assert_matches(program(x), block(x))
        assert "fastreg::" not in str(getattr(program, "inlined_graph", "")) and "ops.fastreg" not in program.code

    def both(x, residual, weight, bias):
        pair = F.dropout_add_layer_norm(x, residual, weight, bias, 0.3, False, 1e-5, True)
        return pair, F.dropout_add_rms_norm(x, residual, weight, 0.3, False)

    program = torch.fx.symbolic_trace(both)
    torch.testing.assert_close(program(x, residual, weight, bias), both(x, residual, weight, bias))
