"""The networks whose training steps are timed on a GPU, under bfloat16 autocast and in channels last."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.gpu import sides
from fastreg.bench.case import Benchmark, Group, Target
from fastreg.bench.groups.models import training_work
from fastreg.pipeline.models import build_model

_CLASSES, _TOKENS, _DRY_BATCH = 10, 128, 4


def _images(side):
    return lambda batch: torch.randn(batch, 3, side, side)


def _resnet50(dry):
    from torchvision.models import resnet

    model = resnet.ResNet(resnet.Bottleneck, [1] * 4, width_per_group=8) if dry else resnet.resnet50()
    return model, _images(32 if dry else 224)


def _mobilenet_v2(dry):
    from torchvision.models import MobileNetV2

    model = MobileNetV2(inverted_residual_setting=[[1, 8, 1, 1], [2, 8, 1, 1]] if dry else None)
    return model, _images(32 if dry else 224)


class _ResidualBlock(nn.Module):
    """That of diffusion models' U-Nets, without the embedding of time."""

    def __init__(self, inputs, outputs):
        super().__init__()
        first = nn.GroupNorm(32, inputs), nn.SiLU(), nn.Conv2d(inputs, outputs, 3, padding=1)
        second = nn.GroupNorm(32, outputs), nn.SiLU(), nn.Dropout(0.1), nn.Conv2d(outputs, outputs, 3, padding=1)
        self.body = nn.Sequential(*first, *second)
        self.skip = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)

    def forward(self, x):
        return self.body(x) + self.skip(x)


class _UNet(nn.Module):
    """Gives each pixel's logits along the last axis."""

    def __init__(self, widths):
        super().__init__()
        pairs = list(zip((widths[0], *widths), widths, strict=False))
        self.stem, self.middle = nn.Conv2d(3, widths[0], 3, padding=1), _ResidualBlock(widths[-1], widths[-1])
        self.down = nn.ModuleList(_ResidualBlock(narrow, wide) for narrow, wide in pairs)
        self.up = nn.ModuleList(_ResidualBlock(2 * wide, narrow) for narrow, wide in reversed(pairs))
        self.head = nn.Sequential(nn.GroupNorm(32, widths[0]), nn.SiLU(), nn.Conv2d(widths[0], _CLASSES, 1))

    def forward(self, x):
        x, skips = self.stem(x), []
        for block in self.down:
            skips.append(block(x))
            x = F.avg_pool2d(skips[-1], 2)
        x = self.middle(x)
        for block in self.up:
            x = block(torch.cat((F.interpolate(x, scale_factor=2), skips.pop()), 1))
        return self.head(x).movedim(1, -1)


def _unet(dry):
    return _UNet([64] if dry else [128, 256, 256]), _images(8 if dry else 64)


class _Logits(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens):
        return self.model(tokens).logits


def _bert(dry):
    from transformers import BertConfig, BertForSequenceClassification

    tiny = {"vocab_size": 64, "hidden_size": 24, "num_hidden_layers": 1, "intermediate_size": 32}
    config = BertConfig(num_labels=_CLASSES, **tiny if dry else {})
    model = _Logits(BertForSequenceClassification(config))
    return model, lambda batch: torch.randint(config.vocab_size, (batch, 8 if dry else _TOKENS))


def _reference_cnn(dry):
    return build_model(nn), lambda batch: torch.rand(batch, 1, 28, 28)


class Network(NamedTuple):
    title: str
    build: Callable  # takes whether the run is dry; gives the stock model, and a function that makes a batch
    batches: tuple[int, int]  # one that leaves a large GPU waiting for the host, and one that keeps it busy
    gain: float = 1  # the target against eager torch, for the compile backend at the larger batch
    requires: tuple[str, ...] = ()


NETWORKS = {
    "resnet50": Network("ResNet-50", _resnet50, (32, 256), 1.3, ("torchvision",)),
    "unet": Network("GroupNorm U-Net", _unet, (8, 64), 1.5),
    "mobilenet_v2": Network("MobileNetV2", _mobilenet_v2, (32, 256), requires=("torchvision",)),
    "bert": Network(f"BERT-base, {_TOKENS} tokens", _bert, (16, 128), requires=("transformers",)),
    "reference_cnn": Network("Reference CNN", _reference_cnn, (128, 1024)),
}


class Variant(NamedTuple):
    name: str
    large: bool  # the batch. Only the small one is also timed as a CUDA graph, which keeps its memory
    backend: str | None = None
    mode: str | None = None  # with one, Inductor compiles the rest of fastreg's model, and all of a peer


# Those that take longest to compile come last.
VARIANTS = (
    Variant("converted", False),
    Variant("converted", True),
    Variant("compile backend", True, "fastreg"),
    Variant("with Inductor", True, "fastreg", "default"),
)


def _work(network, variant, batch, dry, settings):
    stock, draw = network.build(dry)
    # Inductor draws its own masks for the small dropouts that fastreg leaves to torch, so no check could repeat them.
    # A rate near zero keeps the result the same for any mask, and costs a GPU the same work.
    for layer in stock.modules() if variant.mode else ():
        if isinstance(layer, nn.Dropout) and layer.p:
            layer.p = 1e-8
    adam = functools.partial(torch.optim.Adam, lr=1e-5, capturable=settings.device.type == "cuda")
    settings = settings._replace(compile=bool(variant.mode))
    work = training_work(settings, stock.train(), draw(batch), adam, variant.backend, autocast=True, mode=variant.mode)
    return replace(work, capturable=not variant.large)


def group(name, dry):
    network, cases = NETWORKS[name], []
    for variant in VARIANTS:
        batch = _DRY_BATCH * (1 + variant.large) if dry else network.batches[variant.large]
        build = functools.partial(_work, network, variant, batch, dry)
        if not variant.backend:  # a compiled model would compile again. The interpreter is too slow for a model
            build = functools.partial(sides.with_forced, build, backend="torch" if dry else "triton")
        cases.append(Benchmark(f"batch {batch}, {variant.name}", build))
    targets = [
        Target(worst=1, peers=("eager",)),
        Target(network.gain, peers=("eager",), cases="compile backend"),
        Target(worst=1, peers=("compile",)),
    ]
    return Group(name, f"{network.title} training step", cases, targets, network.requires)
