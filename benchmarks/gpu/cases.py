"""The benchmark table as a GPU runs it: larger tensors, tiny ones, its own targets, and ATen beside cuDNN."""

import copy
import functools
from dataclasses import replace

import torch
import torch.nn.functional as F

import fastreg
from fastreg.augment import ImageAugment
from fastreg.bench.case import OURS, Case, Target, Work, WrongResult, compiled
from fastreg.bench.groups import all_groups, augment
from fastreg.bench.layers import LAYOUTS
from fastreg.pipeline.models import build_model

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
# With no target of their own on a GPU, these run in one dtype, and without torch.compile.
MAP_GROUPS = ("alpha_dropout", "gaussian_dropout", "drop_block", "dropout2d", "drop_path")
OTHER_GROUPS = ("penalty", "augment_mixing")
COMPILED_GROUPS = (*TARGETS, "reference_cnn")
GROUPS = (*COMPILED_GROUPS, *MAP_GROUPS, *OTHER_GROUPS)


def _without_cudnn(run):
    with torch.backends.cudnn.flags(enabled=False):
        return run()


def _map_work(group, shape, layout, settings):
    build = group.cases[0].build.func  # `map_cases` makes each case a partial of one function of shape and layout
    work = build(shape, layout, settings)
    if "BatchNorm" in group.title:
        work = replace(work, runs={**work.runs, _EAGER[1]: functools.partial(_without_cudnn, work.runs["eager"])})
    return work


def _map_cases(group, dtype, dry):
    shapes = [("large", shape) for shape in SHAPES[dtype][: None if group.name in TARGETS else 1]]
    if group.name == "batchnorm":
        shapes.append(("large", FEW_CHANNELS))
    if group.name in TARGETS and dtype == torch.float32:
        shapes.append(("small", SMALL_SHAPE))
    if dry:
        shapes = dict.fromkeys((size, DRY_SHAPE) for size, _ in shapes)
    return [
        Case(f"{size} {'x'.join(map(str, shape))} {name}", functools.partial(_map_work, group, shape, layout))
        for size, shape in shapes
        for name, layout in LAYOUTS.items()
    ]


def _training_step(model, forward, batch, labels, autocast):
    device = labels.device
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, eps=1e-7, fused=True, capturable=device.type == "cuda")

    def step():
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.bfloat16, enabled=autocast, cache_enabled=False):
            loss = F.cross_entropy(forward(batch()), labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def _augmented_cnn(batch_size, autocast, settings):
    """Gather and augment a batch, then forward, backward and Adam. Each class has a brightness of its own."""
    device = settings.device
    classes = torch.arange(4 * batch_size, device=device) % 2
    data = (torch.randint(64, (len(classes), 1, 28, 28), device=device) + 128 * classes.view(-1, 1, 1, 1)).byte()
    indices = torch.arange(batch_size, device=device) * 3
    shifts = {"width_shift_range": augment.SHIFT, "height_shift_range": augment.SHIFT}
    warp = ImageAugment(augment.DEGREES, **shifts, zoom_range=augment.ZOOM, horizontal_flip=True, rescale=1 / 255)
    stock = build_model(torch.nn).to(device, memory_format=torch.channels_last)
    ours, twin = fastreg.convert(copy.deepcopy(stock)), copy.deepcopy(stock)
    sample = augment._grid_sample
    rivals = {OURS: (ours, ours, warp, ()), "eager": (stock, stock, sample, (torch.float32,))}
    if settings.compile:
        rivals["compile"] = (twin, compiled(twin), compiled(sample), (torch.float32,))
    runs = {
        name: _training_step(model, forward, functools.partial(batch, data, indices, *more), classes[indices], autocast)
        for name, (model, forward, batch, more) in rivals.items()
    }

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
        return {dtype: group._replace(cases=_map_cases(group, dtype, dry), targets=targets) for dtype in SHAPES}
    if name in MAP_GROUPS:
        return {torch.bfloat16: group._replace(cases=_map_cases(group, torch.bfloat16, dry), targets=[Target()])}
    if name in OTHER_GROUPS:
        return {torch.float32: group._replace(cases=group.cases[: 1 if dry else None], targets=[Target()])}
    cases = [
        Case(f"with augmentation, {label}", functools.partial(_augmented_cnn, 4 if dry else 128, autocast))
        for label, autocast in (("no autocast", False), ("bfloat16 autocast", True))
    ]
    return {torch.float32: group._replace(cases=cases, targets=[Target(2)])}
