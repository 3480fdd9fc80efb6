"""Torch's transformer layers, built from fastreg's."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from fastreg import torch_internals as internals
from fastreg.fusion.layers import general_interception, run_layers
from fastreg.fusion.stretches import interception
from fastreg.fusion.table import acting_class
from fastreg.nn import functional as F
from fastreg.nn.capture import StandIn
from fastreg.nn.dropout import Dropout
from fastreg.nn.multihead import MultiheadAttention, additive
from fastreg.nn.rownorm import LayerNorm
from fastreg.nn.standin import stock_class
from fastreg.ops import route

Branch = Callable[[Tensor], Tensor]

_RELU, _GELU = torch.nn.ReLU(), torch.nn.GELU()


def _adopt(parent: Module, given: list[Any]) -> None:
    """Give fastreg's classes to the layers that torch's constructor made, and not to those that it was given."""
    for layer in parent.children():
        if not any(layer is argument for argument in given):
            layer.__class__ = _OURS.get(type(layer), type(layer))
            _adopt(layer, given)


def _adopting(stock: Any) -> Any:
    """Makes an `__init__` that runs that of torch's class `stock`, and then gives the sublayers fastreg's classes."""

    @functools.wraps(stock.__init__, assigned=())
    def initialise(self: Module, *args: Any, **kwargs: Any) -> None:
        stock.__init__(self, *args, **kwargs)
        _adopt(self, [*args, *kwargs.values()])

    return initialise


def _fuses(layer: Module, x: Any) -> bool:
    """Whether to run the fused forward. Torch's forward runs instead in inference, for its fast path, and wherever a
    subclass or a patch may have replaced the blocks that it calls.
    """
    if not (layer.training and stock_class(type(layer)) in _OURS and isinstance(x, Tensor) and not x.is_nested):
        return False
    patched = any(name in layer.__dict__ for name in internals.TRANSFORMER_BLOCKS)
    return not (patched or route.requested == "torch" or route.captured())


def _feed_forward(layer: Any, x: Tensor) -> Tensor:
    """The feed-forward block without its final dropout. The activation and the inner dropout share a kernel."""
    activation = layer.activation
    if not internals.all_module_calls_are_watched():  # a global hook would see a layer that the model does not have
        activation = _RELU if activation is torch.nn.functional.relu else activation
        activation = _GELU if activation is torch.nn.functional.gelu else activation
    if isinstance(activation, Module):
        return run_layers(layer, [layer.linear1, activation, layer.dropout, layer.linear2], x)
    return layer.linear2(layer.dropout(activation(layer.linear1(x))))


def _add_and_norm(branch: Tensor, x: Tensor, dropout: Any, norm: Any, returns_sum: bool) -> Any:
    """The norm of `x + dropout(branch)`. It is one kernel, unless a hook or the like has to see either layer's call."""
    plain = acting_class(dropout) is Dropout and acting_class(norm) is LayerNorm and not dropout.inplace
    plain = plain and tuple(norm.normalized_shape) == tuple(x.shape[-1:])
    if plain and not (
        general_interception(torch.compiler.is_dynamo_compiling()) or interception(dropout) or interception(norm)
    ):
        return F.dropout_add_layer_norm(
            branch, x, norm.weight, norm.bias, dropout.p, dropout.training, norm.eps, returns_sum
        )
    summed = x + dropout(branch.contiguous())  # contiguous, so that it gets the same mask as in the fused kernel
    return (norm(summed), summed) if returns_sum else norm(summed)


def _residual_blocks(
    x: Tensor, norm_first: bool, branches: Sequence[Branch], dropouts: Sequence[Module], norms: Sequence[Module]
) -> Tensor:
    if not norm_first:
        for branch, dropout, norm in zip(branches, dropouts, norms, strict=True):
            x = _add_and_norm(branch(x), x, dropout, norm, False)
        return x
    normed = norms[0](x)
    for branch, dropout, norm in zip(branches[:-1], dropouts[:-1], norms[1:], strict=True):
        normed, x = _add_and_norm(branch(normed), x, dropout, norm, True)
    return x + dropouts[-1](branches[-1](normed))


def _attending(heads: Module, memory: Tensor | None, mask: Any, padding: Any, causal: bool) -> Branch:
    """A branch that attends to `memory` or, if that is None, to its own input."""

    def branch(x: Tensor) -> Tensor:
        source = x if memory is None else memory
        return heads(x, source, source, attn_mask=mask, key_padding_mask=padding, need_weights=False, is_causal=causal)[
            0
        ]

    return branch


class TransformerEncoderLayer(StandIn, torch.nn.TransformerEncoderLayer):
    """torch.nn.TransformerEncoderLayer on fastreg's kernels."""

    __init__ = _adopting(torch.nn.TransformerEncoderLayer)

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        if _fuses(self, src):
            # Torch's forward also turns boolean masks into floats first.
            masks = additive(src_mask, src.dtype), additive(src_key_padding_mask, src.dtype)
            attend = _attending(self.self_attn, None, *masks, is_causal)
            branches: list[Branch] = [attend, functools.partial(_feed_forward, self)]
            return _residual_blocks(
                src, self.norm_first, branches, [self.dropout1, self.dropout2], [self.norm1, self.norm2]
            )
        return torch.nn.TransformerEncoderLayer.forward(self, src, src_mask, src_key_padding_mask, is_causal)


class TransformerDecoderLayer(StandIn, torch.nn.TransformerDecoderLayer):
    """torch.nn.TransformerDecoderLayer on fastreg's kernels."""

    __init__ = _adopting(torch.nn.TransformerDecoderLayer)

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Tensor:
        if _fuses(self, tgt) and memory is not None:
            branches: list[Branch] = [
                _attending(self.self_attn, None, tgt_mask, tgt_key_padding_mask, tgt_is_causal),
                _attending(self.multihead_attn, memory, memory_mask, memory_key_padding_mask, memory_is_causal),
                functools.partial(_feed_forward, self),
            ]
            dropouts, norms = [self.dropout1, self.dropout2, self.dropout3], [self.norm1, self.norm2, self.norm3]
            return _residual_blocks(tgt, self.norm_first, branches, dropouts, norms)
        return torch.nn.TransformerDecoderLayer.forward(
            self,
            tgt,
            memory,
            tgt_mask,
            memory_mask,
            tgt_key_padding_mask,
            memory_key_padding_mask,
            tgt_is_causal,
            memory_is_causal,
        )


class Transformer(StandIn, torch.nn.Transformer):
    """torch.nn.Transformer, of fastreg's layers. A custom encoder or decoder stays as it is."""

    __init__ = _adopting(torch.nn.Transformer)


_INNER = (Dropout, LayerNorm, MultiheadAttention, TransformerEncoderLayer, TransformerDecoderLayer)
_OURS = {stock_class(ours): ours for ours in _INNER}
