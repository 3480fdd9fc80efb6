"""The convolutional networks of `benchmarks.models`."""

from functools import partial
from typing import NamedTuple

import torch

from fastreg.bench.groups.models import training_step
from fastreg.pipeline.models import build_model


class Network(NamedTuple):
    title: str
    source: str  # "torchvision", "timm" or "reference"
    batch: int
    side: int
    target: float  # in float32
    backend: str | None = None


TUNED = {
    "reference_cnn": Network("Reference CNN", "reference", 128, 28, 2.2),
    "mobilenet_v2": Network("MobileNetV2", "torchvision", 24, 128, 1.6),
    "mobilenet_v3_large": Network("MobileNetV3-Large", "torchvision", 24, 128, 1.6),
    "efficientnet_b0": Network("EfficientNet-B0", "torchvision", 24, 128, 1.6),
    "resnet18": Network("ResNet-18", "torchvision", 16, 128, 1.15, "fastreg"),
    "resnet50": Network("ResNet-50", "torchvision", 8, 128, 1.25, "fastreg"),
    "densenet121": Network("DenseNet-121", "torchvision", 8, 128, 1.15, "fastreg"),
}
_TIMM = ("efficientnet_b0", "mobilenetv2_100", "mobilenetv3_large_100", "regnety_004", "resnet50", "convnext_atto")
TUNED |= {f"timm_{name}": Network(f"timm {name}", "timm", 16, 128, 1.6, "fastreg") for name in _TIMM}
_OTHERS = {
    "torchvision": (
        *("mnasnet0_5", "mobilenet_v3_small", "shufflenet_v2_x1_0", "regnet_x_400mf", "regnet_y_400mf"),
        *("squeezenet1_1", "resnet34", "efficientnet_v2_s"),
    ),
    "timm": (
        *("mobilenetv2_050", "mobilenetv4_conv_small", "efficientnet_lite0", "tinynet_d", "lcnet_050", "spnasnet_100"),
        *("ghostnet_050", "regnetx_002", "resnet10t", "dla46_c", "hardcorenas_a", "resnet26"),
    ),
}
UNTUNED = {
    name: Network(f"{source} {name}", source, 16, 96, 1, "fastreg")
    for source, names in _OTHERS.items()
    for name in names
}


def _stock(name, source):
    if source == "timm":
        import timm

        return timm.create_model(name.removeprefix("timm_"))
    if source == "torchvision":
        import torchvision

        return torchvision.models.get_model(name)
    model = build_model(torch.nn)
    for layer in model:
        if isinstance(layer, torch.nn.ReLU):
            layer.inplace = True
    return model


def build(name, network, layout):
    x = torch.randn(network.batch, 1 if network.source == "reference" else 3, network.side, network.side)
    return _stock(name, network.source).to(memory_format=layout), (x.to(memory_format=layout),)


def step(network, model, forward, inputs, dtype):
    """Forward, cross-entropy, backward and a fused optimizer."""
    (x,) = inputs
    optimizer = torch.optim.Adam if network.source == "reference" else partial(torch.optim.SGD, momentum=0.9)
    optimizer = optimizer(model.parameters(), lr=1e-4, fused=True)
    return training_step(forward, lambda: x, torch.randint(10, (len(x),)), optimizer, dtype == torch.bfloat16)
