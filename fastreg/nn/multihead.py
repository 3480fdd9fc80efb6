"""MultiheadAttention. The name `fastreg.nn.attention` is taken: it stands in for torch's module."""

import math
from typing import Any

import torch
from torch import Tensor

from fastreg.nn import functional as F
from fastreg.nn.capture import StandIn, renamed
from fastreg.ops import route
from fastreg.ops.attention import Settings, attend


def additive(mask: Any, dtype: torch.dtype) -> Any:
    """A boolean mask, which in these layers is true where attention is barred, as floats. Anything else stays."""
    if isinstance(mask, Tensor) and mask.dtype == torch.bool:
        return torch.zeros_like(mask, dtype=dtype).masked_fill(mask, -math.inf)
    return mask


def _fits(mask: Any, *shapes: tuple[int, ...]) -> bool:
    if mask is None:
        return True
    typed = isinstance(mask, Tensor) and (mask.dtype == torch.bool or mask.is_floating_point())
    return typed and any(tuple(mask.shape) == shape for shape in shapes)


class MultiheadAttention(StandIn, torch.nn.MultiheadAttention):
    """torch.nn.MultiheadAttention, which trains on a CPU with fastreg's attention and dropout."""

    _torch_forward = renamed(torch.nn.MultiheadAttention.forward, "_torch_forward")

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
        if not torch.jit.is_scripting():  # noqa: SIM102  # TorchScript skips a block only under this bare test
            if self._suits(query, key, value, key_padding_mask, attn_mask) and not (is_causal and attn_mask is None):
                out, weights = self._attend(query, key, value, key_padding_mask, need_weights, attn_mask, is_causal)
                return out, weights.mean(-3) if weights is not None and average_attn_weights else weights
        return self._torch_forward(
            query, key, value, key_padding_mask, need_weights, attn_mask, average_attn_weights, is_causal
        )

    def _by_batch(self, x: Tensor) -> Tensor:
        """A view as (batch, length, features)."""
        return x[None] if x.dim() == 2 else x if self.batch_first else x.transpose(0, 1)

    def _suits(self, query: Any, key: Any, value: Any, padding: Any, mask: Any) -> bool:
        """Torch's forward has the fast path for inference, and the errors for bad input."""
        inputs = query, key, value
        if not self.training or not all(isinstance(x, Tensor) and not x.is_nested for x in inputs):
            return False
        if not route.has_attention_kernel(query) or any(
            x.dim() not in (2, 3) or x.dim() != query.dim() for x in inputs
        ):
            return False
        shapes = [tuple(self._by_batch(x).shape) for x in inputs]
        batches, queries, keys = shapes[0][0], shapes[0][1], shapes[1][1]
        expected = [(batches, queries, self.embed_dim), (batches, keys, self.kdim), (batches, keys, self.vdim)]
        return (
            shapes == expected
            and batches * queries * keys > 0
            and _fits(padding, (batches, keys) if query.dim() == 3 else (keys,))
            and _fits(mask, (queries, keys), (batches * self.num_heads, queries, keys))
        )

    def _project(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        """Each as a view of (batch, heads, length, head size)."""
        packed, bias = self.in_proj_weight, self.in_proj_bias
        if packed is not None and query is key and key is value:
            projected = list(F.linear(query, packed, bias).chunk(3, -1))
        else:
            weights = (
                (self.q_proj_weight, self.k_proj_weight, self.v_proj_weight) if packed is None else packed.chunk(3)
            )
            biases = (None,) * 3 if bias is None else bias.chunk(3)
            projected = [F.linear(*arguments) for arguments in zip((query, key, value), weights, biases, strict=True)]
        projected = [self._by_batch(x) for x in projected]
        for index, extra in ((1, self.bias_k), (2, self.bias_v)):
            x = projected[index]
            x = x if extra is None else torch.cat([x, extra.expand(x.shape[0], 1, -1)], 1)
            projected[index] = F.pad(x, (0, 0, 0, 1)) if self.add_zero_attn else x
        return [x.unflatten(2, (self.num_heads, -1)).transpose(1, 2) for x in projected]

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, padding: Any, need_weights: bool, mask: Any, causal: bool
    ) -> tuple[Tensor, Tensor | None]:
        q, k, v = self._project(query, key, value)
        causal = causal and padding is None and not need_weights  # it is only a hint about the mask
        mask = None if causal else additive(mask, query.dtype)
        if mask is not None and mask.dim() == 3:
            mask = mask.unflatten(0, (-1, self.num_heads))
        if padding is not None:
            padding = additive(padding, query.dtype)[..., None, None, :]
            mask = padding if mask is None else mask + padding
        if mask is not None and mask.shape[-1] != k.shape[2]:
            mask = F.pad(mask, (0, k.shape[2] - mask.shape[-1]))

        if need_weights:
            scores = q * q.shape[3] ** -0.5 @ k.mT
            weights = F.dropout((scores if mask is None else scores + mask.to(scores.dtype)).softmax(3), self.dropout)
            out = weights @ v
        else:
            out, weights = attend(Settings(self.dropout, None, causal, True, False), q, k, v, mask), None

        out = out.transpose(1, 2).flatten(2) if self.batch_first else out.permute(2, 0, 1, 3).flatten(2)
        out = F.linear(out, self.out_proj.weight, self.out_proj.bias)
        if query.dim() == 3:
            return out, weights
        return out.flatten(0, 1), None if weights is None else weights[0]
