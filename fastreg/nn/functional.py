"""Stands in for torch.nn.functional: every name that is not defined here is torch's."""

# mypy: disable-error-code="no-redef"

import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Generator, Tensor
from torch.nn.functional import *  # noqa: F403

from fastreg.fusion import table
from fastreg.fusion.convert import refuse_scripting
from fastreg.nn import plain
from fastreg.nn.capture import captured_as
from fastreg.nn.sampling import sampling
from fastreg.ops import attention, chain
from fastreg.ops.dropout import perturb
from fastreg.ops.masking import drop_blocks, drop_features
from fastreg.ops.penalty import check_coefficients, penalty
from fastreg.ops.rows import Operands, Rows, default_rms_eps, run_norm, run_rows

__all__ = ["activity_penalty", "drop_block2d", "drop_path", "gaussian_dropout", "gaussian_noise"]
__all__ += ["dropout_add_layer_norm", "dropout_add_rms_norm"]
__all__ += [name for name in dir(torch.nn.functional) if not name.startswith("_")]


def __getattr__(name: str) -> Any:
    return getattr(torch.nn.functional, name)


def check_probability(p: float) -> None:
    if not 0 <= p <= 1:
        raise ValueError(f"dropout probability has to be between 0 and 1, but got {p}")


def check_gaussian_probability(p: float) -> None:
    if not 0 <= p < 1:
        raise ValueError(f"Gaussian dropout's variance is p / (1 - p), so p has to be in [0, 1), but got {p}")


def check_block_size(block_size: int) -> None:
    if not isinstance(block_size, Integral) or block_size < 1:
        raise ValueError(f"block_size has to be a positive integer, but got {block_size!r}")


def check_std(std: float) -> None:
    if not 0 <= std < math.inf:
        raise ValueError(f"the noise's std has to be finite and non-negative, but got {std}")


@captured_as(torch.nn.functional.dropout)
def dropout(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False, *, generator: Generator | None = None
) -> Tensor:
    """Zero each element with probability p and scale the rest by 1 / (1 - p) (Srivastava et al. 2014)."""
    check_probability(p)
    training = training or sampling.switches_on()
    return perturb(input, "dropout", float(p), inplace, generator) if training and p else input


@captured_as(torch.nn.functional.alpha_dropout)
def alpha_dropout(
    input: Tensor, p: float = 0.5, training: bool = False, inplace: bool = False, *, generator: Generator | None = None
) -> Tensor:
    """Dropout that keeps the zero mean and unit variance of SELU networks (Klambauer et al. 2017)."""
    check_probability(p)
    training = training or sampling.switches_on()
    return perturb(input, "alpha_dropout", float(p), inplace, generator) if training and p else input


@captured_as(plain.gaussian_dropout)
def gaussian_dropout(input: Tensor, p: float, training: bool = True, *, generator: Generator | None = None) -> Tensor:
    """Multiply each element by N(1, p / (1 - p)), which has dropout's mean and variance (Srivastava et al. 2014)."""
    check_gaussian_probability(p)
    training = training or sampling.switches_on()
    return perturb(input, "gaussian_dropout", float(p), generator=generator) if training and p else input


def _drop_features(
    input: Tensor, axes: int, kind: str, p: float, training: bool, inplace: bool, generator: Generator | None
) -> Tensor:
    check_probability(p)
    training = training or sampling.switches_on()
    if not (training and p):
        return input
    if input.dim() < axes:
        raise RuntimeError(f"Feature dropout requires at least {axes} dimensions in the input, but got {input.dim()}")
    return drop_features(input, axes, kind, float(p), inplace, generator)


@captured_as(torch.nn.functional.dropout1d)
def dropout1d(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False, *, generator: Generator | None = None
) -> Tensor:
    """Drop whole channels of an (N, C, L) or (C, L) input (Tompson et al. 2015)."""
    if input.dim() not in (2, 3):
        torch.nn.functional.dropout1d(input, p, False)  # for torch's error
    return _drop_features(input, input.dim() - 1, "dropout", p, training, inplace, generator)


@captured_as(torch.nn.functional.dropout2d)
def dropout2d(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False, *, generator: Generator | None = None
) -> Tensor:
    """Drop whole channels of an (N, C, H, W) input (Tompson et al. 2015)."""
    if input.dim() != 4:
        torch.nn.functional.dropout2d(input, p, False)  # for torch's warning
    return _drop_features(input, 2, "dropout", p, training, inplace, generator)


@captured_as(torch.nn.functional.dropout3d)
def dropout3d(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False, *, generator: Generator | None = None
) -> Tensor:
    """Drop whole channels of an (N, C, D, H, W) or (C, D, H, W) input (Tompson et al. 2015)."""
    if input.dim() not in (4, 5):
        torch.nn.functional.dropout3d(input, p, False)  # for torch's warning
    return _drop_features(input, 2 if input.dim() == 5 else 1, "dropout", p, training, inplace, generator)


@captured_as(torch.nn.functional.feature_alpha_dropout)
def feature_alpha_dropout(
    input: Tensor, p: float = 0.5, training: bool = False, inplace: bool = False, *, generator: Generator | None = None
) -> Tensor:
    """Alpha dropout of whole channels of an (N, C, ...) input."""
    return _drop_features(input, 2, "alpha_dropout", p, training, inplace, generator)


@captured_as(plain.drop_path)
def drop_path(input: Tensor, p: float, training: bool = True, *, generator: Generator | None = None) -> Tensor:
    """Zero each sample with probability p and scale the rest by 1 / (1 - p): stochastic depth (Huang et al. 2016)."""
    if input.dim() == 0:
        raise ValueError("drop_path expects an input with a batch dimension, but got a scalar")
    return _drop_features(input, 1, "dropout", p, training, False, generator)


@captured_as(plain.drop_block2d)
def drop_block2d(
    input: Tensor, p: float, block_size: int, training: bool = True, *, generator: Generator | None = None
) -> Tensor:
    """Zero random squares of each map, about the share p of it, and scale by size / kept (Ghiasi et al. 2018)."""
    check_probability(p)
    check_block_size(block_size)
    if input.dim() != 4:
        raise ValueError(f"drop_block2d expects a 4D input (N, C, H, W), but got a {input.dim()}D one")
    training = training or sampling.switches_on()
    if not (training and p and input.numel()):
        return input
    return drop_blocks(input, float(p), int(block_size), generator)


@captured_as(plain.activity_penalty)
def activity_penalty(input: Tensor, l1: float = 0, l2: float = 0) -> Tensor:
    """The scalar (l1 * sum(|x|) + l2 * sum(x^2)) / batch size, as Keras's activity regularizers give it."""
    check_coefficients(l1=l1, l2=l2)
    if input.dim() == 0:
        raise ValueError("activity_penalty expects an input with a batch dimension, but got a scalar")
    return penalty([input], float(l1), float(l2)) / max(input.shape[0], 1)


@captured_as(plain.gaussian_noise)
def gaussian_noise(input: Tensor, std: float, training: bool = True, *, generator: Generator | None = None) -> Tensor:
    """Add independent N(0, std^2) noise to each element, in training only."""
    check_std(std)
    training = training or sampling.switches_on()
    return perturb(input, "gaussian_noise", float(std), generator=generator) if training and std else input


@captured_as(torch.nn.functional.layer_norm)
def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Normalise over the last axes to zero mean and unit variance (Ba et al. 2016)."""
    if not isinstance(input, Tensor):
        return torch.nn.functional.layer_norm(input, normalized_shape, weight, bias, eps)
    return run_norm("layer", input, tuple(normalized_shape), weight, bias, float(eps))


@captured_as(torch.nn.functional.rms_norm)
def rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """Divide by the root mean square over the last axes (Zhang and Sennrich 2019)."""
    if not isinstance(input, Tensor):
        return torch.nn.functional.rms_norm(input, normalized_shape, weight, eps)
    eps = default_rms_eps(input) if eps is None else float(eps)
    return run_norm("rms", input, tuple(normalized_shape), weight, None, eps)


def _dropout_add_norm(
    norm: str, t: Operands, p: float, training: bool, eps: float | None, return_sum: bool, generator: Generator | None
) -> Any:
    check_probability(p)
    if not isinstance(t.x, Tensor) or not isinstance(t.residual, Tensor | None):
        raise TypeError(f"input and residual must be tensors, not {type(t.x).__name__} and {type(t.residual).__name__}")
    eps = default_rms_eps(t.x, t.residual) if eps is None and norm == "rms" else float(eps)  # type: ignore[arg-type]
    training = training or sampling.switches_on()
    rows = Rows(norm, "dropout", amount=float(p), eps=eps) if training and p else Rows(norm, eps=eps)
    y, summed = run_rows(rows, t, None, bool(return_sum), generator)
    return (y, summed) if return_sum else y


@captured_as(plain.dropout_add_layer_norm)  # type: ignore[arg-type]
def dropout_add_layer_norm(
    input: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    p: float,
    training: bool = True,
    eps: float = 1e-5,
    return_sum: bool = False,
    *,
    generator: Generator | None = None,
) -> Any:
    """The LayerNorm of `dropout(input) + residual` over the last axis; with `return_sum`, the pair (norm, sum)."""
    return _dropout_add_norm("layer", Operands(input, residual, weight, bias), p, training, eps, return_sum, generator)


@captured_as(plain.dropout_add_rms_norm)  # type: ignore[arg-type]
def dropout_add_rms_norm(
    input: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    p: float,
    training: bool = True,
    eps: float | None = 1e-5,
    return_sum: bool = False,
    *,
    generator: Generator | None = None,
) -> Any:
    """The RMSNorm of `dropout(input) + residual` over the last axis; with `return_sum`, the pair (norm, sum)."""
    return _dropout_add_norm("rms", Operands(input, residual, weight), p, training, eps, return_sum, generator)


@captured_as(torch.nn.functional.batch_norm)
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
    step = "batch" if training else "running", float(momentum), float(eps)
    return chain.run_norm(step, 0, input, weight, bias, running_mean, running_var, None)


@captured_as(torch.nn.functional.group_norm)
def group_norm(
    input: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """Normalise each sample's groups of neighbouring channels (Wu and He 2018)."""
    if not isinstance(input, Tensor) or not isinstance(num_groups, (int, Integral)) or num_groups < 1:
        return torch.nn.functional.group_norm(input, num_groups, weight, bias, eps)
    x = input.float() if table.is_widened_for_group_norm(input) else input
    return chain.run_norm(("group", 0.0, float(eps)), int(num_groups), x, weight, bias, None, None, None)


@captured_as(torch.nn.functional.instance_norm)
def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalise each channel of each sample (Ulyanov et al. 2016)."""
    state = chain.NormState(weight, bias, running_mean, running_var)
    if not isinstance(input, Tensor) or not (use_input_stats or table.has_statistics(state)):
        return torch.nn.functional.instance_norm(
            input, running_mean, running_var, weight, bias, use_input_stats, momentum, eps
        )
    step = "group" if use_input_stats else "running", float(momentum), float(eps)
    return chain.run_norm(step, 0, input.contiguous(), *state)  # torch's result is contiguous


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    generator: Generator | None = None,
) -> Tensor:
    """Attention (Vaswani et al. 2017) that stores no L x S matrix, even with dropout on a CPU (Dao et al. 2022)."""
    # Torch's output is contiguous with dropout, and laid out like the query without.
    settings = attention.AttentionSettings(
        dropout_p, scale, is_causal, isinstance(dropout_p, int | float) and dropout_p == 0
    )
    return attention.attend(settings, query, key, value, attn_mask, enable_gqa, generator)


scaled_dot_product_attention.__prepare_scriptable__ = refuse_scripting  # type: ignore[attr-defined]
