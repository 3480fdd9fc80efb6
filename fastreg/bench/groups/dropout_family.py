"""The rest of the dropout family, against torch's and torchvision's layers."""

import torch
from torch import Tensor

from fastreg import nn
from fastreg.bench.case import Group, Settings, Target, Work
from fastreg.bench.layers import layer_work, map_cases, noise_oracle, sampled_channels
from fastreg_kernels.noise import terms

_SHAPES = ((32, 163, 7, 7), (128, 32, 28, 28), (32, 131, 56, 56))  # 1, 13 and 53 MB in float32
_P = 0.2
_STD = 0.5  # of what dropout makes of ones: sqrt(p / (1 - p))


class StockGaussianDropout(torch.nn.Module):
    def forward(self, input: Tensor) -> Tensor:
        return input * torch.randn_like(input).mul_(_STD).add_(1)


def _work(
    settings: Settings, ours: torch.nn.Module, stock: torch.nn.Module, x: Tensor, mean: float, std: float, shared: int
) -> Work:
    """`shared` elements of a channel go together."""
    draws = x[:, sampled_channels(x)].numel() // shared
    return layer_work(settings, ours, stock, [x], noise_oracle(ours, x, mean, std, draws), (2, 2))


def alpha_dropout(settings: Settings, x: Tensor) -> Work:
    scale, _, kept_shift, dropped_shift = terms("alpha_dropout", _P)
    std = (scale + kept_shift - dropped_shift) * (_P * (1 - _P)) ** 0.5
    return _work(settings, nn.AlphaDropout(_P), torch.nn.AlphaDropout(_P), x, scale * (1 - _P), std, 1)


def gaussian_dropout(settings: Settings, x: Tensor) -> Work:
    return _work(settings, nn.GaussianDropout(_P), StockGaussianDropout(), x, 1, _STD, 1)


def drop_block(settings: Settings, x: Tensor) -> Work:
    from torchvision.ops import DropBlock2d

    # Squares overlap, so about 9.5% are dropped.
    return _work(settings, nn.DropBlock2d(0.1, 5), DropBlock2d(0.1, 5), x, 1, (0.095 / 0.905) ** 0.5, 25)


def dropout2d(settings: Settings, x: Tensor) -> Work:
    return _work(settings, nn.Dropout2d(_P), torch.nn.Dropout2d(_P), x, 1, _STD, x[0, 0].numel())


def drop_path(settings: Settings, x: Tensor) -> Work:
    from torchvision.ops import StochasticDepth

    ours = nn.DropPath(_P)
    return layer_work(settings, ours, StochasticDepth(_P, "row"), [x], noise_oracle(ours, x, 1, _STD, len(x)), (2, 2))


GROUPS = [
    Group("alpha_dropout", "AlphaDropout", map_cases(alpha_dropout, _SHAPES), [Target(5)]),
    Group("gaussian_dropout", "GaussianDropout", map_cases(gaussian_dropout, _SHAPES), [Target(5)]),
    Group("drop_block", "DropBlock2d, 5×5", map_cases(drop_block, _SHAPES), [Target(5)], ["torchvision"]),
    Group("dropout2d", "Dropout2d", map_cases(dropout2d, _SHAPES), [Target(worst=1)]),
    Group("drop_path", "DropPath", map_cases(drop_path, _SHAPES), [Target(worst=1)], ["torchvision"]),
]
