"""`fastreg bench`'s groups, with a GPU's sizes and targets. BatchNorm gains a peer: torch without cuDNN."""

import functools

import torch

from benchmarks.gpu import models, sides
from fastreg.bench.case import Benchmark, Group, Target
from fastreg.bench.groups import all_groups, augment
from fastreg.bench.groups.layers import layer_group
from fastreg.tools.catalogue import CATALOGUE, MAPS, Bench

# 103 MB each in a half type, and twice that in float32.
SHAPES = {
    torch.bfloat16: [(256, 64, 56, 56), (256, 1024, 14, 14), (512, 2048, 7, 7)],
    torch.float32: [(256, 64, 56, 56), (512, 2048, 7, 7)],
    torch.float16: [(256, 64, 56, 56)],
}
SMALL_SHAPE, FEW_CHANNELS, IMAGES = (32, 32, 14, 14), (342, 3, 224, 224), (256, 3, 224, 224)
DRY_SHAPE = (4, 8, 10, 10)

_NEVER_SLOWER = [Target(worst=1, peers=sides.EAGER, cases="large")]
FUSED = [Target(1.5, peers=sides.EAGER, cases="large"), Target(worst=1, peers=("compile",), cases="large")]
POOLED = [Target(3, peers=sides.EAGER, cases="large"), Target(1.5, peers=("compile",), cases="large")]
TARGETS = {
    "bn_relu": FUSED,
    "dropout_add_layer_norm": FUSED,
    "relu_bn_pool": POOLED,
    "bn_relu_pool3": POOLED,
    "relu_dropout_pool": POOLED,
    "bn_add_relu": FUSED,
    "batchnorm": _NEVER_SLOWER,
    "dropout": _NEVER_SLOWER,
    "noise": [Target(2, peers=sides.EAGER, cases="large")],
}
_SMALL_TARGET = Target(worst=0.9, peers=sides.EAGER, cases="small")
# Each group's op. Those with no target on a GPU run in one dtype, and without torch.compile.
_OPS = {
    (entry.bench and entry.bench.name) or op: op
    for op, entry in CATALOGUE.items()
    if (entry.bench or op == "bn_path_add_relu") and not entry.cpu_only
    if len(entry.shapes.bench[0]) <= len(entry.shapes.gpu)  # a group of volumes would only repeat that of maps
}
OP_GROUPS = (*dict.fromkeys((*TARGETS, *_OPS)), "augment_batched", "augment_mixing", "penalty")
GROUPS = (*models.NETWORKS, *OP_GROUPS)
TOO_LARGE_TO_INTERPRET = ("penalty", *models.NETWORKS)


def _layer_group(op, shapes):
    return layer_group(op, CATALOGUE[op].bench or Bench((0, 0)), shapes)


def _layer_cases(name, dtype, dry):
    entry = CATALOGUE[_OPS[name]]
    sizes = {"large": SHAPES[dtype] if name in TARGETS and entry.shapes == MAPS else [entry.shapes.gpu]}
    if name == "batchnorm":
        sizes["large"] = [*sizes["large"], FEW_CHANNELS]
    if name in TARGETS and dtype == torch.float32:
        sizes["small"] = [SMALL_SHAPE if entry.shapes == MAPS else entry.shapes.sizes[1]]
    return [
        Benchmark(f"{size} {label}", functools.partial(sides.with_aten, build) if "BatchNorm" in entry.title else build)
        for size, shapes in sizes.items()
        for label, build in _layer_group(_OPS[name], [DRY_SHAPE] if dry else shapes).cases
    ]


def _augmentation(name, dry):
    layers = ["ImageAugment"] if name == "augment_batched" else ["MixUp", "CutMix"]
    batch, *shape = DRY_SHAPE if dry else IMAGES
    cases = [Benchmark(f"large {layer}", functools.partial(augment.untuned, layer, batch, shape)) for layer in layers]
    return Group(name, " and ".join(layers), cases, requires=["torchvision"])


def variants(name, dry=False):
    """The group in each dtype that it runs in."""
    if name in _OPS:
        group = _layer_group(_OPS[name], [])
        targets = [*TARGETS[name], _SMALL_TARGET] if name in TARGETS else [Target()]
        dtypes = SHAPES if name in TARGETS else [torch.bfloat16]
        return {dtype: group._replace(cases=_layer_cases(name, dtype, dry), targets=targets) for dtype in dtypes}
    if name in models.NETWORKS:
        return {torch.float32: models.group(name, dry)}
    group = _augmentation(name, dry) if name.startswith("augment") else all_groups()[name]
    return {torch.float32: group._replace(targets=[Target()])}
