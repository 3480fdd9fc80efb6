"""Calls of the public API that between them reach every Triton kernel and tiling, at 64 MB or more."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.nn import GELU, MaxPool2d, Module, ReLU, SiLU

import fastreg
from fastreg import augment, nn
from fastreg.bench.groups.chains import FusedResidual
from fastreg.bench.layers import forward_backward

NCHW, NHWC = torch.contiguous_format, torch.channels_last
BF16, F16, F32, F64 = torch.bfloat16, torch.float16, torch.float32, torch.float64


class Penalty(Module):
    def __init__(self, rate):
        super().__init__()
        self.rate = rate

    def forward(self, x):
        return fastreg.penalty([x], self.rate, self.rate)


class Mixed(Module):
    def __init__(self, rate):
        super().__init__()
        self.mix = augment.CutMix(10, alpha=rate)

    def forward(self, x):
        return self.mix(x, torch.zeros(len(x), dtype=torch.int64, device=x.device))[0]


def _norm(channels, rate):
    return nn.BatchNorm2d(channels, momentum=rate, eps=rate / 1e4)


# From the number of channels and a rate to a layer, and its launches forward and backward.
LAYERS: dict[str, tuple[Callable[[int, float], Module], int]] = {
    "Dropout": (lambda c, rate: nn.Dropout(rate), 2),
    "GaussianNoise": (lambda c, rate: nn.GaussianNoise(rate), 1),
    "BatchNorm": (_norm, 4),
    "BatchNorm → ReLU": (lambda c, rate: nn.Sequential(_norm(c, rate), ReLU()), 4),
    "BatchNorm → SiLU": (lambda c, rate: nn.Sequential(_norm(c, rate), SiLU()), 4),
    "eval BatchNorm → ReLU": (lambda c, rate: nn.Sequential(_norm(c, rate), ReLU()).eval(), 3),
    "BatchNorm → + → ReLU": (lambda c, rate: FusedResidual(_norm(c, rate)), 4),
    "BatchNorm → ReLU → Dropout": (lambda c, rate: nn.Sequential(_norm(c, rate), ReLU(), nn.Dropout(rate)), 4),
    "GELU → Dropout": (lambda c, rate: nn.Sequential(GELU(), nn.Dropout(rate)), 2),
    "ReLU → BatchNorm → pool 2": (lambda c, rate: nn.Sequential(ReLU(), _norm(c, rate), MaxPool2d(2)), 4),
    "BatchNorm → ReLU → pool 3": (lambda c, rate: nn.Sequential(_norm(c, rate), ReLU(), MaxPool2d(3, 2, 1)), 4),
    "ReLU → Dropout → pool 2": (lambda c, rate: nn.Sequential(ReLU(), nn.Dropout(rate), MaxPool2d(2)), 2),
    "Dropout2d": (lambda c, rate: nn.Dropout2d(rate), 3),
    "DropBlock2d": (lambda c, rate: nn.DropBlock2d(rate, 3), 4),
    "penalty": (lambda c, rate: Penalty(rate), 2),
    "ImageAugment": (lambda c, rate: augment.ImageAugment(rate * 100, zoom_range=rate, horizontal_flip=True), 1),
    "CutMix": (lambda c, rate: Mixed(rate), 1),
}
_FORWARD_ONLY = ("ImageAugment", "CutMix")


class Probe(NamedTuple):
    layer: str
    shape: tuple[int, ...]
    layout: torch.memory_format
    dtype: torch.dtype
    portable: bool = False  # compiled for every target, not only for sm_90

    def __str__(self):
        layout, dtype = "NHWC" if self.layout == NHWC else "NCHW", str(self.dtype).removeprefix("torch.")
        return f"{self.layer}, {'×'.join(map(str, self.shape))} {layout} {dtype}"

    def step(self, device, fill=torch.empty_like, rate=0.2):
        """A function that runs forward and backward, and returns the output and the gradients."""
        layer = LAYERS[self.layer][0](self.shape[1], rate).to(device, torch.promote_types(self.dtype, F32))
        like = torch.empty(self.shape, dtype=self.dtype, device=device, memory_format=self.layout)
        inputs = [fill(like) for _ in range(1 + isinstance(layer, FusedResidual))]
        if self.layer in _FORWARD_ONLY:
            return lambda: (layer(*inputs),)
        inputs = [x.requires_grad_() for x in inputs]
        return forward_backward(layer, inputs, fill(layer(*inputs)))


_MAPS, _STEM = (256, 64, 56, 56), (64, 64, 112, 112)
PROBES = [
    Probe("Dropout", (999, 97, 27, 27), NCHW, BF16, True),
    Probe("Dropout", _MAPS, NCHW, F32),
    Probe("GaussianNoise", (999, 97, 27, 27), NCHW, BF16, True),
    Probe("GaussianNoise", _MAPS, NCHW, F32),
    Probe("BatchNorm", (256, 3, 224, 224), NHWC, F16),
    Probe("BatchNorm", (255, 131, 35, 35), NCHW, BF16),
    Probe("BatchNorm → ReLU", _MAPS, NHWC, BF16, True),
    Probe("BatchNorm → ReLU", _MAPS, NCHW, F32),
    Probe("BatchNorm → ReLU", (512, 2048, 7, 7), NCHW, BF16),
    Probe("BatchNorm → SiLU", _MAPS, NHWC, BF16),
    Probe("eval BatchNorm → ReLU", _MAPS, NHWC, BF16),
    Probe("BatchNorm → + → ReLU", (256, 1024, 14, 14), NCHW, BF16, True),
    Probe("BatchNorm → ReLU → Dropout", _MAPS, NHWC, BF16),
    Probe("GELU → Dropout", _MAPS, NCHW, BF16),
    Probe("ReLU → BatchNorm → pool 2", _MAPS, NCHW, F32),
    Probe("BatchNorm → ReLU → pool 3", _STEM, NHWC, BF16, True),
    Probe("ReLU → Dropout → pool 2", (4096, 64, 14, 14), NHWC, BF16, True),
    Probe("ReLU → Dropout → pool 2", (4096, 64, 14, 14), NCHW, BF16),
    Probe("Dropout2d", (512, 2048, 7, 7), NCHW, BF16, True),
    Probe("Dropout2d", _MAPS, NHWC, BF16),
    Probe("DropBlock2d", (256, 1024, 14, 14), NHWC, BF16, True),
    Probe("penalty", _MAPS, NCHW, F32, True),
    Probe("ImageAugment", (256, 3, 224, 224), NCHW, F32, True),
    Probe("CutMix", (256, 3, 224, 224), NCHW, F32, True),
]
