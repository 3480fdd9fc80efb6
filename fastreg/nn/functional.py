"""Stands in for torch.nn.functional: every name that is not defined here is torch's."""

import math
from typing import Any

import torch
from torch import Tensor

from fastreg.ops.chain import Chain, NormState, run_chain
from fastreg.ops.dropout import perturb


def __getattr__(name: str) -> Any:
    return getattr(torch.nn.functional, name)


def check_probability(p: float) -> None:
    if not 0 <= p <= 1:
        raise ValueError(f"dropout probability has to be between 0 and 1, but got {p}")


def check_std(std: float) -> None:
    if not 0 <= std < math.inf:
        raise ValueError(f"the noise's std has to be finite and non-negative, but got {std}")


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Zero each element with probability p and scale the rest by 1 / (1 - p) (Srivastava et al. 2014)."""
    check_probability(p)
    return perturb(input, "dropout", float(p), inplace) if training and p else input


def gaussian_noise(input: Tensor, std: float, training: bool = True) -> Tensor:
    """Add independent N(0, std^2) noise to each element, in training only."""
    check_std(std)
    return perturb(input, "gaussian_noise", float(std)) if training and std else input


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalise each channel, by the batch's statistics in training (Ioffe and Szegedy 2015)."""
    chain = Chain(norm="batch" if training else "running", momentum=float(momentum), eps=float(eps))
    return run_chain(chain, input, None, NormState(weight, bias, running_mean, running_var))
