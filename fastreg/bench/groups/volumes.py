"""Patches of volumes with their masks, against batchgeneratorsv2 and MONAI. Labels take the nearest voxel on all sides.

A step is one patch on one thread, unless its name says otherwise. The whole recipe draws steps of very different cost,
so there a step is many patches, from the same seed every time.
"""

import copy
import math
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

import fastreg
from fastreg.augment import VolumeAugment
from fastreg.bench.case import OURS, Benchmark, Group, Run, Settings, Target, Work, WrongResult, require_close
from fastreg.bench.groups.recipe import on_threads

Size = tuple[int, int, int]
Side = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]  # from a volume and its mask to their patches

SOURCE, PATCH = (192, 192, 192), (128, 128, 128)
TURN, ZOOM, BLUR = math.radians(30), (0.7, 1.4), (0.5, 1.0)
DEVIATION, SMOOTHNESS = 4, 10


def _spatial(size: Size, **options: Any) -> Any:
    from batchgeneratorsv2.transforms.spatial.spatial import SpatialTransform

    turns = {"rotation": (-TURN, TURN), "scaling": ZOOM, "p_synchronize_scaling_across_axes": 1}
    return SpatialTransform(
        size, [side // 2 for side in size], random_crop=True, mode_seg="nearest", **turns, **options
    )


def nnunet_steps(size: Size) -> list[Any]:
    """batchgeneratorsv2's transforms as nnU-Net's trainer sets them, but for the faster, nearest labels."""
    from batchgeneratorsv2.transforms.intensity.brightness import MultiplicativeBrightnessTransform
    from batchgeneratorsv2.transforms.intensity.contrast import BGContrast, ContrastTransform
    from batchgeneratorsv2.transforms.intensity.gamma import GammaTransform
    from batchgeneratorsv2.transforms.intensity.gaussian_noise import GaussianNoiseTransform
    from batchgeneratorsv2.transforms.noise.gaussian_blur import GaussianBlurTransform
    from batchgeneratorsv2.transforms.spatial.low_resolution import SimulateLowResolutionTransform
    from batchgeneratorsv2.transforms.spatial.mirroring import MirrorTransform
    from batchgeneratorsv2.transforms.utils.random import RandomTransform

    factor, exponent = BGContrast((0.75, 1.25)), BGContrast((0.7, 1.5))
    return [
        _spatial(size, p_rotation=0.2, p_scaling=0.2),
        RandomTransform(GaussianNoiseTransform((0, 0.1), synchronize_channels=True), 0.1),
        RandomTransform(GaussianBlurTransform(BLUR, p_per_channel=0.5, benchmark=True), 0.2),
        RandomTransform(MultiplicativeBrightnessTransform(factor, False), 0.15),
        RandomTransform(ContrastTransform(factor, True, False), 0.15),
        RandomTransform(SimulateLowResolutionTransform((0.5, 1), False, True, None, p_per_channel=0.5), 0.25),
        RandomTransform(GammaTransform(exponent, 1, False, 1, 1), 0.1),
        RandomTransform(GammaTransform(exponent, 0, False, 1, 1), 0.3),
        MirrorTransform((0, 1, 2)),
    ]


def _batchgenerators(steps: list[Any], x: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    data = {"image": x, "segmentation": mask}
    for step in steps:
        data = step(**data)
    return data["image"], data["segmentation"]


def _monai(steps: list[Any], x: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    data = {"image": x, "mask": mask}
    for step in steps:
        data = step(data)
    return data["image"], data["mask"]


def _ours(module: VolumeAugment, x: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    y, followed = module([x], masks=[mask])
    return y[0], followed[0]


def _data(channels: int, source: Size) -> tuple[Tensor, Tensor]:
    coarse = torch.randn(1, channels, 12, 12, 12)
    x = torch.nn.functional.interpolate(coarse, source, mode="trilinear")[0]
    return x + 0.1 * torch.randn_like(x), x[:1].clamp(0, 3).mul(2).short()


def _check(module: VolumeAugment, sides: dict[str, Side], x: Tensor, mask: Tensor) -> None:
    """Against the float64 reference on the same draws, on a small patch and with every step that the module has."""
    module = copy.deepcopy(module)
    shapes = [(len(each), *module.output_size) for each in (x, mask)]
    for name, side in sides.items():
        if (found := [tuple(each.shape) for each in side(x, mask)]) != shapes:
            raise WrongResult(f"{name} gives the shapes {found}")
    module.output_size = (20, 30, 70)
    for name in [name for name in vars(module) if name.endswith("_p")]:
        setattr(module, name, 1)
    torch.manual_seed(1)
    results = _ours(module, x, mask)
    module.dtype = torch.float64
    torch.manual_seed(1)
    with fastreg.backend("auto"):
        expected = _ours(module, x, mask)
    require_close("the patch", results[0], expected[0], 2e-2)  # a voxel on the volume's edge may be filled
    require_close("the mask", results[1], expected[1], 2e-2)


def _patches(side: Side, x: Tensor, mask: Tensor, count: int, seeds: list[int]) -> None:
    torch.manual_seed(seeds[0])
    np.random.seed(seeds[0])  # noqa: NPY002  # batchgeneratorsv2 draws from it
    for _ in range(count):
        side(x, mask)


def _work(
    module: VolumeAugment, peers: dict[str, Side], x: Tensor, mask: Tensor, count: int = 0, workers: int = 0
) -> Work:
    """Workers send nothing back, so that the transfer, which costs all sides the same, hides nothing."""

    def run(side: Side) -> Run:
        if not count:
            return partial(on_threads, 1, partial(side, x, mask))
        if not workers:
            return partial(on_threads, 1, partial(_patches, side, x, mask, count, [0]))
        seeds: Any = list(range(workers))
        work = partial(_patches, side, x, mask, count // workers)
        return partial(list, DataLoader(seeds, num_workers=workers, collate_fn=work, persistent_workers=True))

    sides: dict[str, Side] = {OURS: partial(_ours, module), **peers}
    return Work(
        {name: run(side) for name, side in sides.items()}, partial(_check, module, sides, x, mask), capturable=False
    )


def one_step(name: str, settings: Settings) -> Work:
    from batchgeneratorsv2.transforms.noise.gaussian_blur import GaussianBlurTransform

    with mock.patch("torch.jit.interface", lambda cls: cls, create=True):  # MONAI 1.6 needs it, and torch 2.16 lacks it
        from monai import transforms

    keys, monai = ["image", "mask"], list[Any]()
    gather: Any = {"prob": 1, "spatial_size": PATCH, "mode": ("bilinear", "nearest"), "padding_mode": "zeros"}
    if name == "rotation and zoom":
        ours = VolumeAugment(PATCH, rotation_range=30, zoom_range=ZOOM, isotropic_zoom=True)
        theirs = [_spatial(PATCH, p_rotation=1, p_scaling=1)]
        monai = [
            transforms.RandAffined(
                keys, rotate_range=[TURN] * 3, scale_range=[(-0.3, 0.4)] * 3, cache_grid=True, **gather
            )
        ]
    elif name == "elastic":
        ours, scale = VolumeAugment(PATCH, elastic=(DEVIATION, SMOOTHNESS)), SMOOTHNESS / PATCH[0]
        theirs = [
            _spatial(PATCH, p_elastic_deform=1, elastic_deform_scale=scale, elastic_deform_magnitude=3 * DEVIATION)
        ]
        monai = [transforms.Rand3DElasticd(keys, (SMOOTHNESS, SMOOTHNESS), (1400, 1400), **gather)]
    else:
        ours, theirs = (
            VolumeAugment(PATCH, blur_range=BLUR),
            [_spatial(PATCH), GaussianBlurTransform(BLUR, benchmark=True)],
        )
        monai = [
            transforms.RandSpatialCropd(keys, PATCH),
            transforms.RandGaussianSmoothd("image", BLUR, BLUR, BLUR, prob=1),
        ]
    peers: dict[str, Side] = {"batchgeneratorsv2": partial(_batchgenerators, theirs), "MONAI": partial(_monai, monai)}
    return _work(ours, peers, *_data(1, SOURCE))


def recipe(count: int, channels: int, source: Size, size: Size, workers: int, settings: Settings) -> Work:
    peers: dict[str, Side] = {"batchgeneratorsv2": partial(_batchgenerators, nnunet_steps(size))}
    return _work(VolumeAugment.nnunet(size), peers, *_data(channels, source), count, workers)


def _name(count: int, channels: int, source: Size, size: Size, workers: int) -> str:
    patch, whole = "×".join(map(str, (channels, *size))), "×".join(map(str, source))
    return f"{count} patches of {patch} from {whole}" + f", in {workers} workers" * bool(workers)


_RECIPES = [
    (100, 1, SOURCE, PATCH, 0),
    (100, 1, SOURCE, PATCH, 2),
    (100, 4, (140, 170, 135), (80, 112, 72), 2),
    (100, 1, (60, 400, 400), (28, 224, 200), 2),
    (400, 1, (36, 50, 35), (40, 56, 40), 2),
]

GROUPS = [
    Group(
        "volume_steps",
        "One 128³ patch and its mask from 192³",
        [Benchmark(name, partial(one_step, name)) for name in ("rotation and zoom", "elastic", "blur")],
        [Target(worst=10)],
        ["batchgeneratorsv2", "monai"],
    ),
    Group(
        "volume_recipe",
        "nnU-Net's recipe for volumes",
        [Benchmark(_name(*case), partial(recipe, *case)) for case in _RECIPES],
        [Target(worst=8)],
        ["batchgeneratorsv2"],
    ),
]
