"""Lends the random numbers of fastreg's kernels to a run in plain torch, so that the two can be compared.

`fastreg check` has to verify those numbers too, so it computes them itself, with `stream`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fastreg.nn import functional


class BorrowedMasks(TorchFunctionMode):
    """Gives torch's dropout functions the masks that the compile backend gives them."""

    _OURS: dict[Callable, Callable] = {
        torch.nn.functional.dropout: functional.dropout,
        torch.nn.functional.alpha_dropout: functional.alpha_dropout,
        torch.nn.functional.scaled_dot_product_attention: functional.scaled_dot_product_attention,
        torch.dropout: lambda input, p, train: functional.dropout(input, p, train),
    }

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        return self._OURS.get(func, func)(*args, **kwargs or {})


def borrowed_noise(layer: Callable[[Tensor], Tensor], like: Tensor, seed: int) -> Callable[[Tensor], Tensor]:
    """A plain function that applies the noise that `layer` draws under `seed` for an input laid out as `like`. This
    reseeds torch.

    Dropout and noise map each element x to x * factor + term, so the results for zeros and for ones give both.
    """

    def result(value: float) -> Tensor:
        torch.manual_seed(seed)
        return layer(torch.full_like(like, value)).double()

    term = result(0)
    factor = result(1) - term
    return lambda x: x * factor + term
