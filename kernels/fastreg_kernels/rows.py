"""What a norm over rows computes, and the tensors that both backends' launches take.

`prepare_forward` and `prepare_backward` take the settings and example tensors, which may be on the meta device, and
return a `Launch` for tensors of the same shapes and dtypes. They keep no example.

Launches check nothing and allocate only scratch space. Every tensor is contiguous, none is empty, and no output shares
memory with another tensor. Either all are float64, or each is float32 or a half type, in any mixture. Steps compute in
float32, or float64 for float64. The sum is rounded to y's dtype before the norm reads it, whether or not it is stored.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastreg_kernels.noise import Terms, terms
from fastreg_kernels.steps import look_up

_CENTRES = {"layer": True, "rms": False}
_PERTURBATIONS = {"": "", "dropout": "dropout", "drop_path": "dropout"}


class Rows(NamedTuple):
    """noise -> + residual -> norm over the last axes.

    "dropout" counts its decisions by position in x, as `fastreg_kernels.noise` says. "drop_path" takes decision i for
    all of x[i], so x has more than `axes` axes.
    """

    norm: str = "layer"  # or "rms"
    noise: str = ""  # "dropout" or "drop_path"
    # The remaining fields are run-time arguments, so changing them compiles nothing.
    axes: int = 1
    amount: float = 0.0  # the probability of dropping
    eps: float = 1e-5

    def centres(self) -> bool:
        """Whether the norm subtracts the mean."""
        return look_up(_CENTRES, "norm", self.norm)

    def perturbation(self) -> str:
        """The row of `steps.perturbations` that applies the decisions."""
        return look_up(_PERTURBATIONS, "kind of noise", self.noise)

    def terms(self) -> Terms:
        return terms(self.perturbation(), self.amount)

    def matrix(self, shape: Sequence[int]) -> tuple[int, int]:
        """The number of rows in a tensor of this shape, and their width."""
        return math.prod(shape[: -self.axes]), math.prod(shape[-self.axes :])

    def stats_shape(self, shape: Sequence[int]) -> tuple[int, int]:
        """The shape of the saved statistics: each row's scale and, for LayerNorm, its centre and shift
        (`steps.norm`).
        """
        return self.matrix(shape)[0], 3 if self.centres() else 1


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


class Forward(NamedTuple):
    """The tensors of a forward pass. All but x and y are optional; the seed is given exactly if there is noise."""

    x: Tensor
    residual: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    seed: Tensor | None
    y: Tensor  # written
    summed: Tensor | None  # written, like y: the norm's input. Only with noise or a residual
    stats: Tensor | None  # written: of `Rows.stats_shape` and `working_dtype`


class Backward(NamedTuple):
    """The tensors of a backward pass. Each gradient is written if given; the rest are only read."""

    grad_y: Tensor
    grad_summed: Tensor | None  # the gradient that reaches the sum from its uses other than the norm
    summed: Tensor  # or x, where there is neither noise nor a residual
    weight: Tensor | None
    stats: Tensor
    seed: Tensor | None
    grad_x: Tensor | None
    grad_residual: Tensor | None
    grad_weight: Tensor | None
    grad_bias: Tensor | None


Launch = Callable[[tuple[Tensor | None, ...]], None]  # takes a Forward's or a Backward's fields
