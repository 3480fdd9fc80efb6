"""One small module for each path through the op layer. They are float64 and share few kernel variants."""

import pytest
import torch

import fastreg
from fastreg import nn
from fastreg.ops.chain import Chain, NormState, run_chain

SHAPE = (2, 3, 4, 4)


def norm(kind=nn.BatchNorm2d, **options):
    layer = kind(3, **options)
    with torch.no_grad():
        for vector, values in [("weight", [1.5, -0.5, 2]), ("bias", [0.1, 0.3, -0.2]), ("running_var", [4, 0.5, 2])]:
            getattr(layer, vector).copy_(torch.tensor(values))
    return layer


class Residual(torch.nn.Module):
    """relu(norm(2x) + x) as the compile backend runs it."""

    def __init__(self):
        super().__init__()
        self.norm = norm()

    def forward(self, x):
        state = NormState(*self.norm.parameters(), *self.norm.buffers())
        return run_chain(Chain(norm="batch", residual=True, post="relu"), 2 * x, x, state)


class Penalised(torch.nn.Module):
    def forward(self, x):
        return x * fastreg.penalty(x, l1=0.1, l2=0.2)


STEADY = {
    "norm": norm,
    "frozen norm": lambda: norm().eval(),
    "norm relu": lambda: nn.Sequential(norm(), nn.ReLU()),
    "norm add relu": Residual,
    "penalty": Penalised,
}
RANDOM = {
    "dropout": lambda: nn.Dropout(0.3),
    "alpha dropout": lambda: nn.AlphaDropout(0.3),
    "gaussian noise": lambda: nn.GaussianNoise(0.5),
    "gaussian dropout": lambda: nn.GaussianDropout(0.3),
    "channel dropout": lambda: nn.Dropout2d(0.4),
    "drop block": lambda: nn.DropBlock2d(0.3, 2),
    "relu dropout pool": lambda: nn.Sequential(nn.ReLU(), nn.Dropout(0.3), nn.MaxPool2d(2)),
    "norm relu dropout pool": lambda: nn.Sequential(norm(), nn.ReLU(), nn.Dropout(0.3), nn.MaxPool2d(2)),
}
SUBJECTS = STEADY | RANDOM

every_subject = pytest.mark.parametrize("name", SUBJECTS)


def build(name, device="cpu"):
    return SUBJECTS[name]().to(device, torch.float64)


def maps(device="cpu", shape=SHAPE):
    return (3 * torch.randn(shape, dtype=torch.float64, device=device) + 1).requires_grad_()


def seeded(function):
    """With the same random numbers at every call."""

    def call(*arguments):
        torch.manual_seed(1)
        return function(*arguments)

    return call


def ramp(y):
    """A gradient for y that is the same at every call, and that a norm does not cancel."""
    return torch.arange(y.numel(), dtype=y.dtype, device=y.device).sin().reshape(y.shape)


def step(module, x, call=None):
    """The output and the gradients of the input and the parameters, from a fixed seed."""
    x = x.detach().requires_grad_()
    module.zero_grad()
    y = seeded(module if call is None else call)(x)
    y.backward(ramp(y))
    return [y.detach(), x.grad, *(parameter.grad for parameter in module.parameters())]


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-10)
