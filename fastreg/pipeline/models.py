"""The recipes' networks, built from either torch.nn or fastreg.nn.

Layers have names, so the state_dict keys depend neither on the namespace nor on dropout, noise or penalty layers.
"""

import math
from collections import OrderedDict
from collections.abc import Iterator
from types import ModuleType

import torch
from torch import Tensor

import fastreg
from fastreg.pipeline import pretrained
from fastreg.pipeline.errors import PipelineError
from fastreg.pipeline.recipes import RECIPES, Recipe

MAX_DENSE_WEIGHTS = 2**28  # 4 GiB with their gradients and Adam's moments
_PATCH = 4  # the side of the whitened network's first filters

# A network's layers with their names. A layer that the recipe leaves out is 0 or False. In every network, "features" is
# the last hidden activation.
Layers = Iterator[tuple[str, torch.nn.Module | float]]


class WideLinear(torch.nn.Linear):
    """torch.nn.Linear, routed through oneDNN in float32 on the CPU, where MKL runs at half speed on AMD processors.

    The product is a 1x1 convolution with the roles swapped. The weight is the image, which oneDNN reads where it
    lies, and the batch is the filter bank, which is small enough to repack at every step.
    """

    def forward(self, input: Tensor) -> Tensor:
        plain = not input.is_cpu or input.dtype != torch.float32 or torch.is_autocast_enabled("cpu")
        if plain or torch.compiler.is_exporting():
            return super().forward(input)
        image = self.weight.view(1, self.out_features, 1, self.in_features).permute(0, 3, 1, 2)
        filters = input.reshape(-1, 1, 1, self.in_features).permute(0, 3, 1, 2)
        return torch.nn.functional.conv2d(image, filters)[0, :, :, 0].contiguous() + self.bias


def _reference(nn: ModuleType, recipe: Recipe, shape: tuple[int, ...], classes: int) -> Layers:
    channels, height, width = shape
    first, second, hidden = recipe.width, 2 * recipe.width, 32 * recipe.width
    flat = second * math.ceil(height / 4) * math.ceil(width / 4)
    if flat * hidden > MAX_DENSE_WEIGHTS:
        raise PipelineError(
            f"on {height}x{width} images the reference network's dense layer has {flat * hidden:,} weights, over the "
            f"limit of {MAX_DENSE_WEIGHTS:,}: lower --width, or use --recipe best"
        )
    norm = {"eps": 1e-3, "momentum": recipe.norm_momentum}

    yield "pad1", nn.ZeroPad2d((0, 1, 0, 1))  # Keras's "same" for a 2x2 kernel
    yield "conv1", nn.Conv2d(channels, first, 2)
    yield "relu1", nn.ReLU()
    yield "norm1", recipe.batch_norm and nn.BatchNorm2d(first, **norm)
    yield "noise1", recipe.hidden_noise and fastreg.nn.GaussianNoise(recipe.hidden_noise)
    yield "pool1", nn.MaxPool2d(2, ceil_mode=True)
    yield "pad2", nn.ZeroPad2d((0, 1, 0, 1))
    yield "conv2", nn.Conv2d(first, second, 2)
    yield "relu2", nn.ReLU()
    yield "dropout", recipe.dropout and nn.Dropout(recipe.dropout)
    yield "pool2", nn.MaxPool2d(2, ceil_mode=True)
    yield "flatten", nn.Flatten()
    yield "dense", WideLinear(flat, hidden)
    yield "features", nn.ReLU()
    yield "activity", recipe.activity and fastreg.nn.ActivityPenalty(l1=recipe.activity)
    yield "norm2", recipe.batch_norm and nn.BatchNorm1d(hidden, **norm)
    yield "noise2", recipe.hidden_noise and fastreg.nn.GaussianNoise(recipe.hidden_noise)
    yield "logits", nn.Linear(hidden, classes)


def _blocks(nn: ModuleType, recipe: Recipe, channels: int, plan: list[tuple[int, bool]], ceil: bool = True) -> Layers:
    """A 3x3 convolution, BatchNorm and ReLU for each entry of the plan, which is (channels, whether to pool)."""
    for index, (outputs, pooled) in enumerate(plan, 1):
        inputs, channels = channels, outputs
        yield f"conv{index}", nn.Conv2d(inputs, channels, 3, padding=1, bias=not recipe.batch_norm)
        yield f"norm{index}", recipe.batch_norm and nn.BatchNorm2d(channels, momentum=recipe.norm_momentum)
        yield f"relu{index}" if index < len(plan) else "features", nn.ReLU()
        if pooled:
            yield f"noise{index}", recipe.hidden_noise and fastreg.nn.GaussianNoise(recipe.hidden_noise)
            yield f"pool{index}", nn.MaxPool2d(2, ceil_mode=ceil)


def _head(nn: ModuleType, recipe: Recipe, features: int, classes: int) -> Layers:
    yield "flatten", nn.Flatten()
    yield "activity", recipe.activity and fastreg.nn.ActivityPenalty(l1=recipe.activity)
    yield "dropout", recipe.dropout and nn.Dropout(recipe.dropout)
    yield "logits", nn.Linear(features, classes)


def _vgg(nn: ModuleType, recipe: Recipe, shape: tuple[int, ...], classes: int) -> Layers:
    plan = [(1, False), (1, True), (2, False), (2, True), (4, False), (4, True), (8, False)]
    yield from _blocks(nn, recipe, shape[0], [(widths * recipe.width, pooled) for widths, pooled in plan])
    yield "average", nn.AdaptiveAvgPool2d(1)
    yield from _head(nn, recipe, 8 * recipe.width, classes)


def _whitened(nn: ModuleType, recipe: Recipe, shape: tuple[int, ...], classes: int) -> Layers:
    """The first layer is frozen, so the second, which is the costliest, need not compute its input's gradient."""
    channels, height, width = shape
    if min(height, width) < 16:
        raise PipelineError(
            f"the whitened network needs images of 16x16 or more, not {height}x{width}: set --image-size"
        )
    yield "whiten", nn.Conv2d(channels, 2 * _PATCH**2, _PATCH, stride=2, padding=1).requires_grad_(False)
    yield "relu0", nn.ReLU(inplace=True)
    plan = [(halves * recipe.width // 2, pooled) for halves, pooled in [(3, True), (4, False), (6, True), (8, False)]]
    yield from _blocks(nn, recipe, 2 * _PATCH**2, plan, ceil=False)
    yield from _head(nn, recipe, 4 * recipe.width * (height // 8) * (width // 8), classes)


@torch.no_grad()
def fit_whitening(model: torch.nn.Module, images: Tensor) -> None:
    """Sets the first layer to give the patches' principal components at unit variance (Jordan 2024, arXiv:2404.00498).

    Each comes with both signs, so the ReLU after it loses nothing.
    """
    layer = model.get_submodule("whiten")
    weight, bias = layer.parameters()
    patches = torch.nn.functional.unfold(images.cpu().double(), _PATCH, stride=2).transpose(0, 1).flatten(1)
    variances, directions = (part[..., -len(weight) // 2 :] for part in torch.linalg.eigh(patches.cov()))
    filters = (directions / (variances + 5e-4).sqrt()).T
    filters = torch.cat([filters, -filters])
    weight.copy_(filters.view(weight.shape))
    bias.copy_(-filters @ patches.mean(1))


def build_model(
    nn: ModuleType,
    recipe: Recipe = RECIPES["reference"],
    shape: tuple[int, ...] = (1, 28, 28),
    classes: int = 10,
    download: bool = False,
) -> torch.nn.Module:
    """The recipe's network for (channels, height, width) images, in channels_last, with Keras's initial weights.

    `nn` is torch.nn or fastreg.nn. With no other argument this is the reference CNN for Fashion-MNIST. A network of
    timm's has its pretrained weights only with `download`.
    """
    if recipe.pretrained:
        network = pretrained.build(recipe, shape, classes, download).to(memory_format=torch.channels_last)
        return fastreg.convert(network) if nn is fastreg.nn else network
    layers = [
        ("input_noise", recipe.input_noise and fastreg.nn.GaussianNoise(recipe.input_noise)),
        *{"reference": _reference, "vgg": _vgg, "whitened": _whitened}[recipe.model](nn, recipe, shape, classes),
    ]
    model = nn.Sequential(OrderedDict((name, layer) for name, layer in layers if layer))
    for layer in model:
        if isinstance(layer, torch.nn.Conv2d | torch.nn.Linear):
            torch.nn.init.xavier_uniform_(layer.weight)
            if layer.bias is not None:
                torch.nn.init.zeros_(layer.bias)
    return model.to(memory_format=torch.channels_last)
