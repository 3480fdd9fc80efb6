"""The way in which a program runs changes neither its random numbers nor its gradient."""

import pytest
import torch

import fastreg.fusion.compile  # noqa: F401
from fastreg import nn


@pytest.fixture(autouse=True)
def _no_compiled_code():
    torch.compiler.reset()


def test_backward_inside_a_compiled_function_keeps_the_mask():
    def step(x):
        y = nn.Dropout()(x * 1)
        y.sum().backward()
        return y

    x = torch.ones(4096, requires_grad=True)
    y = torch.compile(step, backend="fastreg")(x)
    assert torch.equal(x.grad, y)
