"""BatchNorm in training."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastreg import nn
from fastreg.bench.case import Group, Settings, Target, Work
from fastreg.bench.layers import layer_work, map_cases


def trained(kind: type[torch.nn.BatchNorm2d], x: Tensor) -> torch.nn.BatchNorm2d:
    """A layer for x whose channels each have their own weight and bias."""
    layer = kind(x.shape[1])
    with torch.no_grad():
        layer.weight.copy_(torch.linspace(0.5, 1.5, x.shape[1]))
        layer.bias.copy_(torch.linspace(0.3, -0.3, x.shape[1]))
    return layer


def normalised(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.batch_norm(x, None, None, weight, bias, training=True)


def batchnorm(settings: Settings, x: Tensor) -> Work:
    return layer_work(settings, trained(nn.BatchNorm2d, x), trained(torch.nn.BatchNorm2d, x), [x], normalised, (3, 2))


GROUPS = [Group("batchnorm", "BatchNorm", map_cases(batchnorm), [Target(2, worst=1)])]
