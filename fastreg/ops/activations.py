"""Each of the kernels' activations as torch spells it. Their formulas are in `fastreg_kernels.steps`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Spelling(NamedTuple):
    layer: type  # its attributes have the names of the function's arguments
    function: Callable[..., Tensor]
    arguments: dict[str, Any] = {}  # those between the input and `inplace`, with their defaults
    fixed: tuple = ()  # the values that they need. Without these, the one argument is the chain's slope
    aliases: tuple = ()  # functions and method names that take no such argument
    keeps_output: bool = False  # whether torch's backward reads the output, and so lets the input be overwritten


def _named(name: str) -> tuple:
    return getattr(torch, name), getattr(torch, f"{name}_"), name, f"{name}_"


ACTIVATIONS = {
    "relu": Spelling(nn.ReLU, F.relu, aliases=_named("relu"), keeps_output=True),
    "relu6": Spelling(nn.ReLU6, F.hardtanh, {"min_val": -1.0, "max_val": 1.0}, (0.0, 6.0), (F.relu6,)),
    "leaky_relu": Spelling(nn.LeakyReLU, F.leaky_relu, {"negative_slope": 0.01}),
    "elu": Spelling(nn.ELU, F.elu, {"alpha": 1.0}),
    "silu": Spelling(nn.SiLU, F.silu),
    "mish": Spelling(nn.Mish, F.mish),
    "gelu": Spelling(nn.GELU, F.gelu, {"approximate": "none"}, ("none",)),
    "gelu_tanh": Spelling(nn.GELU, F.gelu, {"approximate": "none"}, ("tanh",)),
    "hardswish": Spelling(nn.Hardswish, F.hardswish),
    "hardsigmoid": Spelling(nn.Hardsigmoid, F.hardsigmoid),
    "tanh": Spelling(nn.Tanh, F.tanh, aliases=_named("tanh"), keeps_output=True),
    "sigmoid": Spelling(nn.Sigmoid, F.sigmoid, aliases=_named("sigmoid"), keeps_output=True),
}


def activate(x: Tensor, kind: str, slope: float) -> Tensor:
    if not kind:
        return x
    row = ACTIVATIONS[kind]
    return row.function(x, **dict(zip(row.arguments, row.fixed or (slope,), strict=False)))
