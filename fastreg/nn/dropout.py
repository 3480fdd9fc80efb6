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
