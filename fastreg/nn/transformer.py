"""Torch's transformer layers, built from fastreg's."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from fastreg.fusion.layers import run_layers
from fastreg.nn.capture import StandIn
from fastreg.nn.dropout import Dropout
from fastreg.nn.multihead import MultiheadAttention
from fastreg.nn.standin import stock_class
from fastreg.torch_internals import all_module_calls_are_watched

_RELU, _GELU = torch.nn.ReLU(), torch.nn.GELU()


def _adopt(parent: Module, given: list[Any]) -> None:
    """Give fastreg's classes to the layers that torch's constructor made, and not to those that it was given."""
    for layer in parent.children():
        if not any(layer is argument for argument in given):
            layer.__class__ = _OURS.get(type(layer), type(layer))
            _adopt(layer, given)


def _adopting(stock: Any) -> Any:
    """The constructor of a stand-in for this class."""

    @functools.wraps(stock.__init__, assigned=())
    def initialise(self: Module, *args: Any, **kwargs: Any) -> None:
        stock.__init__(self, *args, **kwargs)
        _adopt(self, [*args, *kwargs.values()])

    return initialise


def _hidden(layer: Any, x: Tensor) -> Tensor:
    """The feed-forward block's wide activations, whose activation and dropout share a kernel."""
    activation = layer.activation
    if not all_module_calls_are_watched():  # or else a layer that the model lacks would be seen
        activation = _RELU if activation is torch.nn.functional.relu else activation
        activation = _GELU if activation is torch.nn.functional.gelu else activation
    if isinstance(activation, Module):
        return run_layers([layer.linear1, activation, layer.dropout], x)
    return layer.dropout(activation(layer.linear1(x)))


class TransformerEncoderLayer(StandIn, torch.nn.TransformerEncoderLayer):
    """torch.nn.TransformerEncoderLayer on fastreg's kernels."""

    __init__ = _adopting(torch.nn.TransformerEncoderLayer)

    def _ff_block(self, x: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            return self.dropout2(self.linear2(_hidden(self, x)))
        return self.dropout2(self.linear2(self.dropout(self.activation(self.linear1(x)))))


class TransformerDecoderLayer(StandIn, torch.nn.TransformerDecoderLayer):
    """torch.nn.TransformerDecoderLayer on fastreg's kernels."""

    __init__ = _adopting(torch.nn.TransformerDecoderLayer)

    def _ff_block(self, x: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            return self.dropout3(self.linear2(_hidden(self, x)))
        return self.dropout3(self.linear2(self.dropout(self.activation(self.linear1(x)))))


class Transformer(StandIn, torch.nn.Transformer):
    """torch.nn.Transformer, of fastreg's layers. A custom encoder or decoder stays as it is."""

    __init__ = _adopting(torch.nn.Transformer)


_OURS = {
    stock_class(ours): ours for ours in (Dropout, MultiheadAttention, TransformerEncoderLayer, TransformerDecoderLayer)
}
