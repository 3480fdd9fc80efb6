"""Dropout and noise layers."""

import torch
from torch import Tensor

from fastreg.nn import functional as F


class Dropout(torch.nn.Dropout):
    """torch.nn.Dropout, with no stored mask."""

    def forward(self, input: Tensor) -> Tensor:
        return F.dropout(input, self.p, self.training, self.inplace)


class GaussianNoise(torch.nn.Module):
    """Adds N(0, std^2) noise in training."""

    def __init__(self, std: float) -> None:
        super().__init__()
        F.check_std(std)
        self.std = std

    def forward(self, input: Tensor) -> Tensor:
        return F.gaussian_noise(input, self.std, self.training)

    def extra_repr(self) -> str:
        return f"std={self.std}"


class AlphaDropout(torch.nn.AlphaDropout):
    """torch.nn.AlphaDropout, with no stored mask. Like torch's, it ignores `inplace`."""

    def forward(self, input: Tensor) -> Tensor:
        return F.alpha_dropout(input, self.p, self.training)


class FeatureAlphaDropout(torch.nn.FeatureAlphaDropout):
    """torch.nn.FeatureAlphaDropout on fastreg's kernels. Like torch's, it ignores `inplace`."""

    def forward(self, input: Tensor) -> Tensor:
        return F.feature_alpha_dropout(input, self.p, self.training)


class Dropout1d(torch.nn.Dropout1d):
    """torch.nn.Dropout1d on fastreg's kernels."""

    def forward(self, input: Tensor) -> Tensor:
        return F.dropout1d(input, self.p, self.training, self.inplace)


class Dropout2d(torch.nn.Dropout2d):
    """torch.nn.Dropout2d on fastreg's kernels."""

    def forward(self, input: Tensor) -> Tensor:
        return F.dropout2d(input, self.p, self.training, self.inplace)


class Dropout3d(torch.nn.Dropout3d):
    """torch.nn.Dropout3d on fastreg's kernels."""

    def forward(self, input: Tensor) -> Tensor:
        return F.dropout3d(input, self.p, self.training, self.inplace)


class GaussianDropout(torch.nn.Module):
    """Multiplies by N(1, p / (1 - p)) noise in training."""

    def __init__(self, p: float) -> None:
        super().__init__()
        F.check_gaussian_probability(p)
        self.p = p

    def forward(self, input: Tensor) -> Tensor:
        return F.gaussian_dropout(input, self.p, self.training)

    def extra_repr(self) -> str:
        return f"p={self.p}"


class DropPath(torch.nn.Module):
    """Drops whole samples of a residual branch in training."""

    def __init__(self, p: float) -> None:
        super().__init__()
        F.check_probability(p)
        self.p = p

    def forward(self, input: Tensor) -> Tensor:
        return F.drop_path(input, self.p, self.training)

    def extra_repr(self) -> str:
        return f"p={self.p}"


class DropBlock2d(torch.nn.Module):
    """Drops squares of each feature map in training."""

    def __init__(self, p: float, block_size: int) -> None:
        super().__init__()
        F.check_probability(p)
        F.check_block_size(block_size)
        self.p, self.block_size = p, block_size

    def forward(self, input: Tensor) -> Tensor:
        return F.drop_block2d(input, self.p, self.block_size, self.training)

    def extra_repr(self) -> str:
        return f"p={self.p}, block_size={self.block_size}"
