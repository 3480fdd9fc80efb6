"""`fastreg bench`'s groups on a GPU: larger tensors, tiny ones, its own targets, and ATen beside cuDNN."""

import copy
import functools
from dataclasses import replace

import torch

import fastreg
from fastreg.bench.case import OURS, Benchmark, Target, Work, WrongResult, compiled
from fastreg.bench.groups import all_groups, augment
from fastreg.bench.groups.layers import layer_group
from fastreg.bench.groups.models import training_step
from fastreg.pipeline.models import build_model
from fastreg.tools.catalogue import CATALOGUE, MAPS

# 103 MB each in a half type, and twice that in float32.
SHAPES = {
    torch.bfloat16: [(256, 64, 56, 56), (256, 1024, 14, 14), (512, 2048, 7, 7)],
    torch.float32: [(256, 64, 56, 56), (512, 2048, 7, 7)],
    torch.float16: [(256, 64, 56, 56)],
}
SMALL_SHAPE, FEW_CHANNELS = (32, 32, 14, 14), (342, 3, 224, 224)
DRY_SHAPE = (4, 4, 10, 10)

_EAGER = ("eager", "eager, no cuDNN")
_NEVER_SLOWER = [Target(worst=1, peers=_EAGER, cases="large")]
_NORM_RELU = [Target(1.5, peers=_EAGER, cases="large"), Target(1.1, peers=("compile",), cases="large")]
_POOLED = [Target(3, peers=_EAGER, cases="large"), Target(1.5, peers=("compile",), cases="large")]
TARGETS = {
    "dropout": _NEVER_SLOWER,
    "batchnorm": _NEVER_SLOWER,
    "noise": [Target(2, peers=_EAGER, cases="large")],
    "bn_relu": _NORM_RELU,
    "bn_add_relu": _NORM_RELU,
    "relu_bn_pool": _POOLED,
    "bn_relu_pool3": _POOLED,
    "relu_dropout_pool": _POOLED,
}
_SMALL_TARGET = Target(worst=0.9, peers=_EAGER, cases="small")
# Each group's op. Those with no target on a GPU run in one dtype, and without torch.compile.
_OPS = {entry.bench.name or op: op for op, entry in CATALOGUE.items() if entry.bench and not entry.cpu_only}
OTHER_GROUPS = ("penalty", "augment_mixing")
COMPILED_GROUPS = (*TARGETS, "reference_cnn")
GROUPS = (*COMPILED_GROUPS, *(name for name in _OPS if name not in TARGETS), *OTHER_GROUPS)


def _without_cudnn(run):
    with torch.backends.cudnn.flags(enabled=False):
        return run()


def _with_aten(build, settings):
    work = build(settings)
    return replace(work, runs={**work.runs, _EAGER[1]: functools.partial(_without_cudnn, work.runs["eager"])})


def _layer_cases(name, dtype, dry):
    entry = CATALOGUE[_OPS[name]]
    sizes = {"large": SHAPES[dtype] if name in TARGETS and entry.shapes == MAPS else [entry.shapes.gpu]}
    if name == "batchnorm":
        sizes["large"] = [*sizes["large"], FEW_CHANNELS]
    if name in TARGETS and dtype == torch.float32:
        sizes["small"] = [SMALL_SHAPE if entry.shapes == MAPS else entry.shapes.sizes[1]]
    return [
        Benchmark(f"{size} {label}", functools.partial(_with_aten, build) if "BatchNorm" in entry.title else build)
        for size, shapes in sizes.items()
        for label, build in layer_group(_OPS[name], entry.bench, [DRY_SHAPE] if dry else shapes).cases
    ]


def _augmented_cnn(batch_size, autocast, settings):
    """Gather and augment a batch, then forward, backward and Adam. Each class has a brightness of its own."""
    device = settings.device
    classes = torch.arange(4 * batch_size, device=device) % 2
    data = (torch.randint(64, (len(classes), 1, 28, 28), device=device) + 128 * classes.view(-1, 1, 1, 1)).byte()
    indices = torch.arange(batch_size, device=device) * 3
    warp = augment.warp(rescale=1 / 255)
    stock = build_model(torch.nn).to(device, memory_format=torch.channels_last)
    ours, twin = fastreg.convert(copy.deepcopy(stock)), copy.deepcopy(stock)
    sample = augment.grid_sample
    rivals = {OURS: (ours, ours, warp, ()), "eager": (stock, stock, sample, (torch.float32,))}
    if settings.compile:
        rivals["compile"] = (twin, compiled(twin), compiled(sample), (torch.float32,))
    runs = {}
    for name, (model, forward, draw, more) in rivals.items():
        adam = torch.optim.Adam(model.parameters(), 1e-3, eps=1e-7, fused=True, capturable=device.type == "cuda")
        batch = functools.partial(draw, data, indices, *more)
        runs[name] = training_step(forward, batch, classes[indices], adam, autocast)

    def check():
        losses = [float(runs[OURS]()) for _ in range(3 if device.type == "cpu" else 30)]
        if not losses[-1] < losses[0] / 2:
            raise WrongResult(f"the loss went from {losses[0]:.3g} to {losses[-1]:.3g}")

    return Work(runs, check)


def variants(name, dry=False):
    """The group in each dtype that it runs in."""
    group = all_groups()[name]
    if name in TARGETS:
        targets = [*TARGETS[name], _SMALL_TARGET]
        return {dtype: group._replace(cases=_layer_cases(name, dtype, dry), targets=targets) for dtype in SHAPES}
    if name in _OPS:
        return {torch.bfloat16: group._replace(cases=_layer_cases(name, torch.bfloat16, dry), targets=[Target()])}
    if name in OTHER_GROUPS:
        return {torch.float32: group._replace(cases=group.cases[: 1 if dry else None], targets=[Target()])}
    cases = [
        Benchmark(f"with augmentation, {label}", functools.partial(_augmented_cnn, 4 if dry else 128, autocast))
        for label, autocast in (("no autocast", False), ("bfloat16 autocast", True))
    ]
    return {torch.float32: group._replace(cases=cases, targets=[Target(2)])}
