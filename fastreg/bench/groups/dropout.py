"""Dropout and Gaussian noise."""

import torch
from torch import Tensor

from fastreg import nn
from fastreg.bench.case import Group, Settings, Target, Work
from fastreg.bench.layers import layer_work, map_cases, noise_oracle


class StockNoise(nn.GaussianNoise):
    def forward(self, input: Tensor) -> Tensor:
        return torch.add(input, torch.randn_like(input), alpha=self.std)


def dropout(settings: Settings, x: Tensor) -> Work:
    ours = nn.Dropout(0.2)
    return layer_work(settings, ours, torch.nn.Dropout(0.2), [x], noise_oracle(ours, x, 1, 0.5), (2, 2))


def noise(settings: Settings, x: Tensor) -> Work:
    ours = nn.GaussianNoise(0.5)
    return layer_work(settings, ours, StockNoise(0.5), [x], noise_oracle(ours, x, 1, 0.5), (1, 1))


GROUPS = [
    Group("dropout", "Dropout", map_cases(dropout), [Target(10)]),
    Group("noise", "GaussianNoise", map_cases(noise), [Target(8)]),
]
