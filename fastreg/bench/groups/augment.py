"""Image augmentation: 128 images are gathered from a uint8 data set, transformed, and returned as floats in [0, 1]."""

import dataclasses
import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastreg.augment import CutMix, ImageAugment, MixUp
from fastreg.bench.case import OURS, Benchmark, Group, Run, Settings, Target, Work, WrongResult, compiled, require_close

BATCH, CLASSES = 128, 10
DEGREES, SHIFT, ZOOM = 40, 0.1, 0.2
LAYOUTS = {"NCHW": torch.contiguous_format, "channels_last": torch.channels_last}
Shape = tuple[int, int, int]


def warp(**options: Any) -> ImageAugment:
    shifts = {"width_shift_range": SHIFT, "height_shift_range": SHIFT}
    return ImageAugment(DEGREES, **shifts, zoom_range=ZOOM, horizontal_flip=True, **options)  # type: ignore[arg-type]


def _data(settings: Settings, shape: Shape, layout: str, batch: int = BATCH) -> tuple[Tensor, Tensor]:
    data = torch.randint(256, (4 * batch, *shape), dtype=torch.uint8, device=settings.device)
    return data.contiguous(memory_format=LAYOUTS[layout]), torch.randperm(len(data), device=data.device)[:batch]


def _check_warp(ours: ImageAugment, data: Tensor, indices: Tensor) -> None:
    """Warping the coordinates themselves, from the same seed, shows where grid_sample has to read."""
    sides = [torch.linspace(-1, 1, side, device=data.device) for side in data.shape[2:]]
    coordinates = torch.stack(torch.meshgrid(*sides, indexing="ij")[::-1]).expand(len(indices), -1, -1, -1)
    torch.manual_seed(1)
    grid = warp()(coordinates).permute(0, 2, 3, 1)
    if len(grid[:, grid.shape[1] // 2, grid.shape[2] // 2, 0].unique()) < len(indices) // 2:
        raise WrongResult("the images share their transforms")
    torch.manual_seed(1)
    actual = ours(data, indices)
    warped = F.grid_sample(data[indices].double() / 255, grid.double(), padding_mode="border", align_corners=True)
    require_close("the batch", actual, warped)


def _work(settings: Settings, ours: ImageAugment, data: Tensor, indices: Tensor, peers: dict[str, Run]) -> Work:
    traffic = len(indices) * data[0].numel() * (1 + settings.dtype.itemsize)
    check = partial(_check_warp, ours, data, indices)
    return Work({OURS: partial(ours, data, indices), **peers}, check, traffic, capturable=False)


def per_image(shape: Shape, settings: Settings) -> Work:
    from torchvision.transforms import v2

    data, indices = _data(settings, shape, "NCHW")
    affine = v2.RandomAffine(DEGREES, (SHIFT, SHIFT), (1 - ZOOM, 1 + ZOOM), interpolation=v2.InterpolationMode.BILINEAR)
    transform = v2.Compose([v2.ToDtype(settings.dtype, scale=True), affine, v2.RandomHorizontalFlip()])
    peers: dict[str, Run] = {"torchvision": lambda: torch.stack([transform(data[i]) for i in indices.tolist()])}
    return _work(settings, warp(rescale=1 / 255, dtype=settings.dtype), data, indices, peers)


def grid_sample(data: Tensor, indices: Tensor, dtype: torch.dtype) -> Tensor:
    x = data.index_select(0, indices).to(dtype).div_(255)
    angle, shift_x, shift_y, zoom_x, zoom_y, flip = torch.empty(6, len(x), device=x.device).uniform_(-1, 1)
    angle, zoom_x, zoom_y = angle * math.radians(DEGREES), (1 + ZOOM * zoom_x) * flip.sign(), 1 + ZOOM * zoom_y
    cos, sin = angle.cos(), angle.sin()
    rows = (cos * zoom_x, -sin * zoom_y, 2 * SHIFT * shift_x, sin * zoom_x, cos * zoom_y, 2 * SHIFT * shift_y)
    grid = F.affine_grid(torch.stack(rows, 1).view(-1, 2, 3).to(dtype), list(x.shape), align_corners=False)
    return F.grid_sample(x, grid, padding_mode="border", align_corners=False)


def batched(shape: Shape, layout: str, settings: Settings) -> Work:
    from kornia import augmentation

    data, indices = _data(settings, shape, layout)
    affine = augmentation.RandomAffine(DEGREES, (SHIFT, SHIFT), (1 - ZOOM, 1 + ZOOM) * 2, padding_mode="border", p=1)
    kornia = torch.nn.Sequential(affine, augmentation.RandomHorizontalFlip())
    peers: dict[str, Run] = {
        "kornia": lambda: kornia(data.index_select(0, indices).to(settings.dtype).div_(255)),
        "grid_sample": partial(grid_sample, data, indices, settings.dtype),
    }
    if settings.compile:
        peers["grid_sample, compiled"] = partial(compiled(grid_sample), data, indices, settings.dtype)
    return _work(settings, warp(rescale=1 / 255, dtype=settings.dtype), data, indices, peers)


def _check_mix(ours: torch.nn.Module, x: Tensor) -> None:
    """An image's mean has to be the mean of the sources, weighted by its label."""
    labels = torch.arange(len(x), device=x.device) % CLASSES
    x = x + (100 * labels).view(-1, 1, 1, 1).to(x) - x.mean((1, 2, 3), keepdim=True) + 0.5
    mixed, targets = ours(x, labels)
    if len(x) >= BATCH and targets.amax(1).mean() > 0.9:
        raise WrongResult("the images are not mixed")
    means = torch.arange(CLASSES, device=x.device) * 100.0 + 0.5
    require_close("the means", mixed.double().mean((1, 2, 3)).to(x.dtype), targets @ means)


def mixing(name: str, shape: Shape, settings: Settings, batch: int = BATCH) -> Work:
    from torchvision.transforms import v2

    x = torch.rand(batch, *shape, dtype=settings.dtype, device=settings.device)
    labels = torch.randint(CLASSES, (batch,), device=x.device)
    ours, peer = {"MixUp": MixUp, "CutMix": CutMix}[name](CLASSES), getattr(v2, name)(num_classes=CLASSES)
    runs: dict[str, Run] = {OURS: partial(ours, x, labels), "torchvision": partial(peer, x, labels)}
    return Work(runs, partial(_check_mix, ours, x), 2 * x.nbytes, capturable=False)


def untuned(name: str, batch: int, shape: Shape, settings: Settings) -> Work:
    if name != "ImageAugment":
        work = mixing(name, shape, settings, batch)
        return dataclasses.replace(work, runs={OURS: work.runs[OURS], "stock": work.runs["torchvision"]})
    data, indices = _data(settings, shape, "NCHW", batch)
    peers: dict[str, Run] = {"stock": partial(grid_sample, data, indices, settings.dtype)}
    return _work(settings, warp(rescale=1 / 255, dtype=settings.dtype), data, indices, peers)


def _name(shape: Shape, batch: int = BATCH) -> str:
    return "×".join(map(str, (batch, *shape)))


_SMALL = [(1, 28, 28), (3, 32, 32)]
_BATCHED = [*((shape, "NCHW") for shape in _SMALL), ((3, 224, 224), "NCHW"), ((3, 224, 224), "channels_last")]
_UNTUNED = [(2, (4096, 7, 7)), (24, (17, 99, 101))]

GROUPS = [
    Group(
        "augment_per_image",
        "ImageAugment against a transform per image",
        [Benchmark(_name(shape), partial(per_image, shape)) for shape in _SMALL],
        [Target(worst=30)],
        ["torchvision"],
    ),
    Group(
        "augment_batched",
        "ImageAugment against batched transforms",
        [Benchmark(f"{_name(shape)} {layout}", partial(batched, shape, layout)) for shape, layout in _BATCHED],
        [Target(worst=2)],
        ["kornia"],
    ),
    Group(
        "augment_mixing",
        "MixUp and CutMix",
        [
            Benchmark(f"{name} {_name(shape)}", partial(mixing, name, shape))
            for name in ("MixUp", "CutMix")
            for shape in [(3, 32, 32), (3, 224, 224)]
        ],
        requires=["torchvision"],
    ),
    Group(
        "augment_untuned",
        "Augmentation of unusual batches",
        [
            Benchmark(f"{name} {_name(shape, batch)}", partial(untuned, name, batch, shape))
            for name in ("ImageAugment", "MixUp", "CutMix")
            for batch, shape in _UNTUNED
        ],
        requires=["torchvision"],
    ),
]
