"""Fused chains, against the same layers of torch's with their ReLUs in place where they can be."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import MaxPool2d, Module, ReLU

from fastreg import nn
from fastreg.bench.case import Group, Settings, Target, Work
from fastreg.bench.groups.batchnorm import normalised, trained
from fastreg.bench.layers import layer_work, map_cases, noise_oracle, normal_like
from fastreg.ops.chain import Chain, NormState, run_chain

_POOL_2X2 = MaxPool2d(2, ceil_mode=True)
_POOL_3X3 = MaxPool2d(3, 2, 1)


class StockResidual(Module):
    def __init__(self, norm: torch.nn.BatchNorm2d) -> None:
        super().__init__()
        self.norm = norm

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        return self.norm(x).add_(residual).relu_()


class FusedResidual(StockResidual):
    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        norm = self.norm
        state = NormState(norm.weight, norm.bias, norm.running_mean, norm.running_var, norm.num_batches_tracked)
        return run_chain(Chain(norm="batch", residual=True, post="relu"), x, residual, state)


def around_norm(before: list[Module], after: list[Module], settings: Settings, x: Tensor) -> Work:
    ours = nn.Sequential(*before, trained(nn.BatchNorm2d, x), *after)
    stock = torch.nn.Sequential(*before, trained(torch.nn.BatchNorm2d, x), *after)

    def oracle(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return torch.nn.Sequential(*after)(normalised(torch.nn.Sequential(*before)(x), weight, bias))

    return layer_work(settings, ours, stock, [x], oracle, (3, 2))


def with_residual(settings: Settings, x: Tensor) -> Work:
    def oracle(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return (normalised(x, weight, bias) + residual).relu()

    ours, stock = FusedResidual(trained(nn.BatchNorm2d, x)), StockResidual(trained(torch.nn.BatchNorm2d, x))
    return layer_work(settings, ours, stock, [x, normal_like(x).detach().requires_grad_()], oracle, (5, 2))


def relu_dropout_pool(settings: Settings, x: Tensor) -> Work:
    ours = nn.Sequential(ReLU(), nn.Dropout(0.5), _POOL_2X2)
    stock = torch.nn.Sequential(ReLU(), torch.nn.Dropout(0.5), _POOL_2X2)
    drop = noise_oracle(nn.Dropout(0.5), x, 1, 1)
    return layer_work(settings, ours, stock, [x], lambda x: _POOL_2X2(drop(x.relu())), (2, 2))


def _norm_group(name: str, title: str, before: list[Module], after: list[Module], target: float) -> Group:
    return Group(name, title, map_cases(partial(around_norm, before, after)), [Target(target)])


GROUPS = [
    _norm_group("bn_relu", "BatchNorm → ReLU", [], [ReLU(True)], 2.5),
    Group("bn_add_relu", "BatchNorm → + residual → ReLU", map_cases(with_residual), [Target(2.5)]),
    _norm_group("relu_bn_pool", "ReLU → BatchNorm → 2×2 pool", [ReLU()], [_POOL_2X2], 4),
    _norm_group("bn_relu_pool", "BatchNorm → ReLU → 2×2 pool", [], [ReLU(True), _POOL_2X2], 4),
    _norm_group("bn_relu_pool3", "BatchNorm → ReLU → 3×3 pool", [], [ReLU(True), _POOL_3X3], 4),
    Group("relu_dropout_pool", "ReLU → Dropout → 2×2 pool", map_cases(relu_dropout_pool), [Target(15)]),
]
