"""MultiheadAttention. The name `fastreg.nn.attention` is taken: it stands in for torch's module."""

import math
from typing import Any

import torch
from torch import Tensor

from fastreg.nn import functional as F
from fastreg.nn.capture import StandIn
from fastreg.ops import route
from fastreg.ops.attention import AttentionSettings, attend


def additive(mask: Any, dtype: torch.dtype) -> Any:
    """Turns a boolean mask, which is True where attention is barred, into 0 and -inf. Anything else is returned."""
    if isinstance(mask, Tensor) and mask.dtype == torch.bool:
        return torch.zeros_like(mask, dtype=dtype).masked_fill(mask, -math.inf)
    return mask


def _fits(mask: Any, *shapes: tuple[int, ...]) -> bool:
    if mask is None:
        return True
    typed = isinstance(mask, Tensor) and (mask.dtype == torch.bool or mask.is_floating_point())
    return typed and any(tuple(mask.shape) == shape for shape in shapes)


def _by_batch(layer: Any, x: Tensor) -> Tensor:
    """A view of x as (batch, length, features)."""
    return x[None] if x.dim() == 2 else x if layer.batch_first else x.transpose(0, 1)


def _suits(layer: Any, query: Any, key: Any, value: Any, padding: Any, mask: Any) -> bool:
    """Whether fastreg runs this call. Inference and bad input go to torch's forward, for its fast path and errors."""
    inputs = query, key, value
    if not layer.training or not all(isinstance(x, Tensor) and not x.is_nested for x in inputs):
        return False
    if not route.has_attention_kernel(query) or any(x.dim() not in (2, 3) or x.dim() != query.dim() for x in inputs):
        return False
    shapes = [tuple(_by_batch(layer, x).shape) for x in inputs]
    batches, queries, keys = shapes[0][0], shapes[0][1], shapes[1][1]
    expected = [(batches, queries, layer.embed_dim), (batches, keys, layer.kdim), (batches, keys, layer.vdim)]
    return (
        shapes == expected
        and batches * queries * keys > 0
        and _fits(padding, (batches, keys) if query.dim() == 3 else (keys,))
        and _fits(mask, (queries, keys), (batches * layer.num_heads, queries, keys))
    )


def _project(layer: Any, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    """The projected query, key and value, each viewed as (batch, heads, length, head size)."""
    packed, bias = layer.in_proj_weight, layer.in_proj_bias
    if packed is not None and query is key and key is value:
        projected = list(F.linear(query, packed, bias).chunk(3, -1))
    else:
        weights = (layer.q_proj_weight, layer.k_proj_weight, layer.v_proj_weight) if packed is None else packed.chunk(3)
        biases = (None,) * 3 if bias is None else bias.chunk(3)
        projected = [F.linear(*arguments) for arguments in zip((query, key, value), weights, biases, strict=True)]
    projected = [_by_batch(layer, x) for x in projected]
    for index, extra in ((1, layer.bias_k), (2, layer.bias_v)):
        x = projected[index]
        x = x if extra is None else torch.cat([x, extra.expand(x.shape[0], 1, -1)], 1)
        projected[index] = F.pad(x, (0, 0, 0, 1)) if layer.add_zero_attn else x
    return [x.unflatten(2, (layer.num_heads, -1)).transpose(1, 2) for x in projected]


def _attend(
    layer: Any, query: Tensor, key: Tensor, value: Tensor, padding: Any, need_weights: bool, mask: Any, causal: bool
) -> tuple[Tensor, Tensor | None]:
    q, k, v = _project(layer, query, key, value)
    causal = causal and padding is None and not need_weights  # `is_causal` is only a hint that `mask` is causal
    mask = None if causal else additive(mask, query.dtype)
    if mask is not None and mask.dim() == 3:
        mask = mask.unflatten(0, (-1, layer.num_heads))
    if padding is not None:
        padding = additive(padding, query.dtype)[..., None, None, :]
        mask = padding if mask is None else mask + padding
    if mask is not None and mask.shape[-1] != k.shape[2]:
        mask = F.pad(mask, (0, k.shape[2] - mask.shape[-1]))

    if need_weights:
        scores = q * q.shape[3] ** -0.5 @ k.mT
        weights = F.dropout((scores if mask is None else scores + mask.to(scores.dtype)).softmax(3), layer.dropout)
        out = weights @ v
    else:
        out, weights = attend(AttentionSettings(layer.dropout, None, causal, True, False), q, k, v, mask), None

    # Torch's result has the length axis outermost in memory even with `batch_first`. Callers' `view`s depend on that.
    out = F.linear(out.permute(2, 0, 1, 3).flatten(2).contiguous(), layer.out_proj.weight, layer.out_proj.bias)
    if query.dim() == 3:
        return out.transpose(0, 1) if layer.batch_first else out, weights
    return out.flatten(0, 1), None if weights is None else weights[0]


class MultiheadAttention(StandIn, torch.nn.MultiheadAttention):
    """torch.nn.MultiheadAttention, which trains on a CPU with fastreg's attention and dropout."""

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        if _suits(self, query, key, value, key_padding_mask, attn_mask) and not (is_causal and attn_mask is None):
            out, weights = _attend(self, query, key, value, key_padding_mask, need_weights, attn_mask, is_causal)
            return out, weights.mean(-3) if weights is not None and average_attn_weights else weights
        return torch.nn.MultiheadAttention.forward(
            self, query, key, value, key_padding_mask, need_weights, attn_mask, average_attn_weights, is_causal
        )
