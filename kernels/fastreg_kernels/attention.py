"""What attention with dropout computes, and the tensors that its launches take. It has CPU kernels only.

    out = dropout(softmax(scale * query @ key^T + mask)) @ value

`prepare_forward` and `prepare_backward` take the settings and example tensors, which may be on the meta device, and
return a `Launch` for tensors of the same shapes, strides and dtypes. They keep no example.

Launches check nothing and allocate only scratch space, which is linear in the lengths. No tensor is empty. Inputs may
have any strides; outputs any that do not overlap and end in 1. Query head h reads key and value head h // (H / G).
Sums are in `summed_dtype`, and round once at the end. The bits do not depend on the number of threads.

A query that sees no key gives zeros and passes no gradient. A key that is hidden from a whole tile of queries is not
read for it, so an infinity or NaN there need not spread as it would through a product with zero.

Dropout keeps the weights that `noise` keeps, for the same seed and p, of a contiguous tensor of `noise_shape`.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

KEYS_PER_DRAW = 8  # the decisions in one Philox block


class Attention(NamedTuple):
    """Attention's settings. They are run-time arguments, so changing one compiles nothing."""

    p: float
    scale: float
    causal: bool = False  # query i sees keys 0 to i, whatever the lengths, and of those what the mask allows


def noise_shape(query: Tensor, key: Tensor) -> tuple[int, ...]:
    """The shape of the dropout mask: [B, H, L, S], with S rounded up so that each query starts a Philox block."""
    return (*query.shape[:-1], (key.shape[-2] + KEYS_PER_DRAW - 1) // KEYS_PER_DRAW * KEYS_PER_DRAW)


def summed_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


class Forward(NamedTuple):
    """The tensors of a forward pass. The query, key and value have one dtype."""

    query: Tensor  # [B, H, L, E]
    key: Tensor  # [B, G, S, E], where G divides H
    value: Tensor  # [B, G, S, V]
    mask: Tensor | None  # 4-D, broadcasts to [B, H, L, S]: floats to add, or booleans that are true where visible
    seed: Tensor | None  # None if p is 0
    out: Tensor  # written: [B, H, L, V], in the query's dtype or, to give backward an unrounded one, `summed_dtype`
    # Written: [B, H, 2, L] of `summed_dtype`, each row's largest score m and 1 / sum(exp(score - m)), or 0 if that sum
    # is 0. A single log-sum-exp, m + log(sum), would round the sum away where a mask makes m about -1e38.
    stats: Tensor


class Backward(NamedTuple):
    """The tensors of a backward pass. The last four are written, each with the shape and dtype of its input."""

    grad_out: Tensor
    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    seed: Tensor | None
    out: Tensor
    stats: Tensor
    grad_query: Tensor
    grad_key: Tensor
    grad_value: Tensor
    grad_mask: Tensor | None  # contiguous, if it is wanted


Launch = Callable[[tuple[Tensor | None, ...]], None]  # takes a Forward's or a Backward's fields
