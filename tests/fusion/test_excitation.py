"""Squeeze-and-excitation in the compile backend, and its kernel."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from fastreg.fusion.compile import compile_backend
from fastreg.ops.excitation import average_maps, gate_maps
from tests.fusion.support import assert_like_stock, compiled, maps
from tests.support import assert_matches

FORMS = {
    "timm": (lambda m, x: x * m.gate(x.mean((2, 3), keepdim=True)), True),
    "torchvision": (lambda m, x: m.gate(F.adaptive_avg_pool2d(x, 1)) * x, True),
    "gate returned": (lambda m, x: (x * (gate := m.gate(x.mean((2, 3), keepdim=True))), gate), False),
    "mean over the batch too": (lambda m, x: x * m.gate(x.mean((0, 2, 3), keepdim=True)), False),
    "mean of other maps": (lambda m, x: x * m.gate(x.sin().mean((2, 3), keepdim=True)), False),
    "contiguous": (lambda m, x: (y := x.contiguous()) * m.gate(y.mean((2, 3), keepdim=True)), False),
}


class Excite(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body = body
        self.gate = nn.Sequential(nn.Conv2d(3, 2, 1), nn.SiLU(True), nn.Conv2d(2, 3, 1, bias=False), nn.Hardsigmoid())

    def forward(self, x):
        return self.body(self, x)


@pytest.mark.parametrize("form", FORMS)
def test_the_backend_finds_it_and_gives_stocks_result(form):
    (body, is_found), graphs = FORMS[form], []
    model, x = Excite(body), maps().contiguous(memory_format=torch.channels_last)
    forward = compiled(model, backend=lambda graph, inputs: graphs.append(graph) or compile_backend(graph, inputs))
    assert_like_stock(model, x, forward=forward)
    assert {name in graphs[0].code for name in ("average_maps", "convolve_points", "gate_maps")} == {is_found}


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@settings(max_examples=20, deadline=None)
@given(st.tuples(st.integers(1, 3), st.integers(2, 70), st.integers(2, 9), st.integers(2, 9)))
def test_the_kernel_matches_float64(dtype, shape):
    x = torch.randn(shape).to(dtype, memory_format=torch.channels_last).requires_grad_()
    gate, grad = torch.randn(*shape[:2], 1, 1).to(dtype).requires_grad_(), torch.randn(shape).to(dtype)
    y, mean = gate_maps(x, gate), average_maps(x)
    assert (y.grad_fn.name(), mean.grad_fn.name()) == ("GateMapsFunctionBackward", "AverageMapsFunctionBackward")
    found = y, mean, *torch.autograd.grad(y, (x, gate), grad), *torch.autograd.grad(mean, x, gate)
    x, gate, grad = (each.detach().double() for each in (x, gate, grad))
    spread = gate.expand(shape) / (shape[2] * shape[3])
    exact = x * gate, x.mean((2, 3), keepdim=True), grad * gate, (grad * x).sum((2, 3), keepdim=True), spread
    for ours, expected in zip(found, exact, strict=True):
        assert_matches(ours, expected)


def test_second_derivatives():
    x = torch.randn(2, 3, 2, 2).contiguous(memory_format=torch.channels_last).requires_grad_()
    assert torch.autograd.gradgradcheck(lambda x: gate_maps(x, average_maps(x).sin()), x)
