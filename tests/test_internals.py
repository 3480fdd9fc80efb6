"""Torch's private names."""

import pkgutil

import pytest

from fastreg import torch_internals
from tests.compat.processes import finish, start

WITHOUT_ANY = """
import pkgutil, pytest, torch

def lost(name):
    raise AttributeError(name)

found, pkgutil.resolve_name = pkgutil.resolve_name, lost
import fastreg
from fastreg import nn
pkgutil.resolve_name = found

x = torch.randn(8, 3, 4, 4, dtype=torch.float64, requires_grad=True)
y = nn.Sequential(nn.BatchNorm2d(3), nn.ReLU(), nn.Dropout()).double()(x)
expected = torch.nn.BatchNorm2d(3).double()(x).relu() * 2 * (y != 0)
torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), x) for each in (y, expected)))
with pytest.raises(RuntimeError, match="this needs torch._assert_async"):
    fastreg.torch_internals.assert_on_device(x)
"""


@pytest.mark.parametrize("name", torch_internals.NAMES)
def test_torch_has(name):
    assert pkgutil.resolve_name(name) is not None


def test_importing_and_training_survive_the_loss_of_all():
    finish(start("-c", WITHOUT_ANY))
