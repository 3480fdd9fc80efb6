"""The ops of the sweep, each written once for both libraries."""

import math
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import torch
import torchvision

import fastreg
from fastreg.bench.groups.dropout import StockNoise
from fastreg.bench.groups.dropout_family import StockGaussianDropout

P = 0.2

OURS = SimpleNamespace(**{name: getattr(fastreg.nn, name) for name in dir(fastreg.nn)}, penalty=fastreg.penalty)
STOCK = SimpleNamespace(
    **vars(torch.nn),
    GaussianNoise=StockNoise,
    GaussianDropout=lambda _: StockGaussianDropout(),
    DropPath=partial(torchvision.ops.StochasticDepth, mode="row"),
    DropBlock2d=torchvision.ops.DropBlock2d,
    penalty=lambda x, l1, l2: l1 * x.abs().sum() + l2 * x.square().sum(),
)


class Op(NamedTuple):
    layers: Callable  # from a library and an input to a list of layers
    function: Callable | None = None  # likewise to a function of the input, given whether it trains
    noise: int | None = None  # which layer is random
    fits: Callable = lambda shape: True
    by_channel: bool = True  # whether each channel can be checked alone


class Call(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Residual(torch.nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.norm = norm

    def forward(self, x):
        return self.norm(x).add_(x).relu_()


def norm(nn, x):
    layer = getattr(nn, f"BatchNorm{max(x.dim() - 2, 1)}d")(x.shape[1])
    torch.nn.init.constant_(layer.weight, 1.3)
    torch.nn.init.constant_(layer.bias, 0.1)
    return layer.to(torch.promote_types(x.dtype, torch.float32))


def norm_function(nn, x, training):
    layer = norm(nn, x)
    tensors = {name: getattr(layer, name) for name in ("running_mean", "running_var", "weight", "bias")}
    return partial(nn.functional.batch_norm, **tensors, training=training)


def random_op(layer, function=None, **options):
    """`layer` and `function` are names, in which {} stands for the number of spatial dimensions."""

    def call(nn, x, training):
        return partial(getattr(nn.functional, function.format(x.dim() - 2)), p=P, training=training)

    return Op(lambda nn, x: [getattr(nn, layer.format(x.dim() - 2))(P)], function and call, 0, **options)


def is_map(shape):
    return len(shape) == 4 and min(shape[2:]) > 1


OPS = {
    "batchnorm": Op(lambda nn, x: [norm(nn, x)], norm_function),
    "bn_relu": Op(lambda nn, x: [norm(nn, x), nn.ReLU(True)]),
    "bn_silu": Op(lambda nn, x: [norm(nn, x), nn.SiLU(True)]),
    "bn_add_relu": Op(lambda nn, x: [Residual(norm(nn, x))]),
    "relu_bn_pool": Op(lambda nn, x: [nn.ReLU(), norm(nn, x), nn.MaxPool2d(2)], fits=is_map),
    "bn_relu_pool3": Op(lambda nn, x: [norm(nn, x), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)], fits=is_map),
    "relu_dropout": Op(lambda nn, x: [nn.ReLU(), nn.Dropout(P)], noise=1),
    "relu_dropout_pool": Op(lambda nn, x: [nn.ReLU(), nn.Dropout(P), nn.MaxPool2d(2)], noise=1, fits=is_map),
    "dropout": random_op("Dropout", "dropout"),
    "alpha_dropout": random_op("AlphaDropout", "alpha_dropout"),
    "noise": random_op("GaussianNoise"),
    "gaussian_dropout": random_op("GaussianDropout"),
    "channel_dropout": random_op("Dropout{}d", "dropout{}d", fits=lambda shape: len(shape) > 2),
    "feature_alpha_dropout": random_op("FeatureAlphaDropout", "feature_alpha_dropout"),
    "drop_path": random_op("DropPath"),
    "drop_block": Op(lambda nn, x: [nn.DropBlock2d(0.1, 3)], noise=0, fits=lambda s: is_map(s) and min(s[2:]) > 2),
    "penalty": Op(
        lambda nn, x: [Call(partial(nn.penalty, l1=1e-6, l2=1e-6))],
        fits=lambda shape: math.prod(shape) < 2**26,
        by_channel=False,
    ),
}
