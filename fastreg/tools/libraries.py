"""fastreg's layers and stock torch's under the same names, so that the catalogue describes each op once."""

import functools
import operator
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from fastreg import augment, nn, training
from fastreg.fusion.table import batch_norm_now
from fastreg.ops.chain import Chain, NormState, run_chain
from fastreg.ops.masking import path_factors

Library = SimpleNamespace


def library(base: Any, **changes: Any) -> Library:
    return Library(**{name: getattr(base, name) for name in dir(base) if not name.startswith("_")} | changes)


class Call(Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: Tensor) -> Any:
        return self.function(*inputs)


class NormAddRelu(Module):
    def __init__(self, norm: torch.nn.BatchNorm2d, path: Any = None) -> None:
        super().__init__()
        self.norm, self.path = norm, path

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        y = self.norm(x)
        return (y if self.path is None else self.path(y)).add_(residual).relu_()


def _as_chain(norm: Any, **steps: Any) -> tuple[Chain, NormState]:
    (statistics, momentum, eps), state = batch_norm_now(norm)
    return Chain(norm=statistics, momentum=momentum, eps=eps, **steps), NormState(*state)


class FusedNormAddRelu(NormAddRelu):
    """NormAddRelu as the one chain that the compile backend makes of it."""

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        chain, state = _as_chain(self.norm, residual=True, post="relu")
        if self.path is None or not self.training:
            return run_chain(chain, x, residual, state)
        return run_chain(chain._replace(drop_path=True), x, residual, state, factors=path_factors(x, self.path.p))


class MaskedNormRelu(Module):
    """Masked BatchNorm and ReLU in stock torch, by weighted sums that a compiler can fuse. Padding has to be finite."""

    mask: Tensor

    def __init__(self, norm: Any, mask: Tensor) -> None:
        super().__init__()
        self.norm = norm
        self.register_buffer("mask", mask)

    def forward(self, x: Tensor) -> Tensor:
        norm, weights = self.norm, self.mask.unsqueeze(1).to(self.norm.weight.dtype)
        if not norm.training:
            return (norm(x) * weights.to(x.dtype)).relu_()
        axes, shape, count = (0, *range(2, x.dim())), (-1, *[1] * (x.dim() - 2)), weights.sum()
        mean = (x * weights).sum(axes) / count
        centred = (x - mean.view(shape)) * weights
        var = centred.square().sum(axes) / count
        with torch.no_grad():
            norm.running_mean.lerp_(mean, norm.momentum)
            norm.running_var.lerp_(var * count / (count - 1), norm.momentum)
            norm.num_batches_tracked.add_(1)
        scale = norm.weight * (var + norm.eps).rsqrt()
        return torch.addcmul(norm.bias.view(shape) * weights, centred, scale.view(shape)).to(x.dtype).relu_()


class GatheredNormRelu(MaskedNormRelu):
    """Masked BatchNorm and ReLU in stock torch, by gathering the kept positions for torch's BatchNorm."""

    def forward(self, x: Tensor) -> Tensor:
        rows = x.movedim(1, -1)
        kept = self.norm(rows[self.mask].view(-1, x.shape[1], *[1] * (x.dim() - 2))).relu_()
        return rows.new_zeros(rows.shape).index_put_((self.mask,), kept.flatten(1)).movedim(-1, 1)


class FusedMaskedNormRelu(MaskedNormRelu):
    """The chain that the compile backend makes of `norm(x, mask).relu()`."""

    def forward(self, x: Tensor) -> Tensor:
        chain, state = _as_chain(self.norm, masked=True, post="relu")
        return run_chain(chain, x, None, state, mask=self.mask)


class DropoutAddNorm(Module):
    def __init__(self, dropout: Module, norm: torch.nn.LayerNorm) -> None:
        super().__init__()
        self.dropout, self.norm = dropout, norm

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        return self.norm(self.dropout(x) + residual)


class FusedDropoutAddNorm(DropoutAddNorm):
    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        norm, dropout = self.norm, self.dropout
        rate: Any = dropout.p
        return nn.functional.dropout_add_layer_norm(x, residual, norm.weight, norm.bias, rate, self.training, norm.eps)


class Attention(Module):
    def __init__(self, function: Callable[..., Tensor], p: float) -> None:
        super().__init__()
        self.function, self.p = function, p

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return self.function(query, key, value, dropout_p=self.p if self.training else 0.0)


def attention_with(factors: Tensor, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Attention whose weights are multiplied by `factors`. Their columns beyond the number of keys are ignored."""
    weights = (query @ key.mT / query.shape[-1] ** 0.5).softmax(-1)
    return (weights * factors[..., : key.shape[-2]]) @ value


class StockNoise(Module):
    def __init__(self, std: float) -> None:
        super().__init__()
        self.std = std

    def forward(self, x: Tensor) -> Tensor:
        return torch.add(x, torch.randn_like(x), alpha=self.std) if self.training else x


class StockGaussianDropout(StockNoise):
    def forward(self, x: Tensor) -> Tensor:
        return x * torch.randn_like(x).mul_(self.std).add_(1) if self.training else x


def _torchvision(name: str, *args: Any, **options: Any) -> Module:
    import torchvision

    return getattr(torchvision.ops, name)(*args, **options)


def _stock_penalty(params: Sequence[Tensor], l1: float, l2: float) -> Tensor:
    total = functools.partial(functools.reduce, operator.add)
    return l1 * total([w.abs().sum() for w in params]) + l2 * total([w.square().sum() for w in params])


def _shrunk(*weights: Tensor) -> Sequence[Tensor]:
    training.proximal_l1(weights, 0.5, 1)
    return weights


FASTREG = library(
    nn,
    NormAddRelu=FusedNormAddRelu,
    MaskedNormRelu=FusedMaskedNormRelu,
    DropoutAddNorm=FusedDropoutAddNorm,
    Attention=functools.partial(Attention, nn.functional.scaled_dot_product_attention),
    penalty=training.penalty,
    shrunk=_shrunk,
    ImageAugment=augment.ImageAugment,
    MixUp=augment.MixUp,
    CutMix=augment.CutMix,
)
STOCK = library(
    torch.nn,
    NormAddRelu=NormAddRelu,
    MaskedNormRelu=MaskedNormRelu,
    DropoutAddNorm=DropoutAddNorm,
    Attention=functools.partial(Attention, torch.nn.functional.scaled_dot_product_attention),
    penalty=_stock_penalty,
    shrunk=lambda *weights: tuple(torch.nn.functional.softshrink(weight, 0.5) for weight in weights),
    GaussianNoise=StockNoise,
    GaussianDropout=lambda p: StockGaussianDropout((p / (1 - p)) ** 0.5),
    DropPath=functools.partial(_torchvision, "StochasticDepth", mode="row"),
    DropBlock2d=functools.partial(_torchvision, "DropBlock2d"),
)
GATHERING = library(STOCK, MaskedNormRelu=GatheredNormRelu)
