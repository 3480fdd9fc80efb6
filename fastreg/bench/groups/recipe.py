"""The standard ImageNet recipe: a list of 128 decoded photos of about 375×500 becomes a normalised batch.

Every step gets a new selection of the photos. On two threads a peer has two worker processes, which take half of the
photos each and send nothing back, so it pays for no transfer.
"""

import copy
import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import DataLoader

import fastreg
from fastreg.augment import ImageAugment, MixUpOrCutMix
from fastreg.bench.case import OURS, Benchmark, Group, Run, Settings, Target, Work, WrongResult, require_close

BATCH, CLASSES = 128, 1000
MEAN, STD, ERASED, JITTER, HUE = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225), 0.1, (0.6, 1.4), 0.1
Recipe = Callable[[Sequence[Any]], Tensor]  # from photos to a batch


def _photos(batch: int = BATCH, scale: float = 1) -> list[Tensor]:
    """Smooth shapes with grain, a quarter of them upright, and [H, W, C] in memory as decoders leave them."""
    count, short, long = batch * 3 // 2, round(350 * scale), round(500 * scale)
    side = max(short + 50, long) + count
    scene = F.interpolate(torch.rand(1, 3, 24, 24), side, mode="bicubic")[0] * 200 + 20 * torch.rand(3, side, side)
    pixels, photos = scene.clamp(0, 255).byte().permute(1, 2, 0), []
    for k in range(count):
        height, width = (long, short + k % 51) if k % 4 == 0 else (short + k % 51, long)
        photos.append(pixels[k : k + height, k : k + width].contiguous().permute(2, 0, 1))
    return photos


def _batch(photos: Sequence[Any]) -> int:
    return len(photos) * 2 // 3


def _step(recipe: Recipe, photos: Sequence[Any], count: int) -> Tensor:
    return recipe([photos[i] for i in torch.randperm(len(photos))[:count].tolist()])


def _in_worker(recipe: Recipe, photos: Sequence[Any], counts: list[int]) -> None:
    _step(recipe, photos, counts[0])


def on_threads(threads: int, run: Run) -> Any:
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        return run()
    finally:
        torch.set_num_threads(before)


def _peer(recipe: Recipe, photos: Sequence[Any], threads: int, size: int) -> Run:
    if (shape := tuple(_step(recipe, photos, 2).shape)) != (2, 3, size, size):
        raise WrongResult(f"a peer gives the shape {shape}")
    if threads == 1:
        return partial(on_threads, 1, partial(_step, recipe, photos, _batch(photos)))
    shares: Any = [_batch(photos) // threads] * threads
    work = partial(_in_worker, recipe, photos)
    return partial(list, DataLoader(shares, num_workers=threads, collate_fn=work, persistent_workers=True))


def _check(ours: ImageAugment, photos: list[Tensor]) -> None:
    """Eval against torch's own resize, and training against the float64 reference on the same draws."""
    wide, size = copy.deepcopy(ours), ours.output_size
    wide.dtype = torch.float64
    torch.manual_seed(1)
    with fastreg.backend("auto"):
        expected = wide(photos[:6])
    torch.manual_seed(1)
    require_close("the batch", ours(photos[:6]), expected, 2e-2)  # a value may round to another level
    wide.dtype, wide.resized_crop_scale = ours.dtype, None
    resized = F.interpolate(photos[0][None].double().cpu() / 255, size, mode="bilinear", antialias=True)
    mean, std = (torch.tensor(values).view(3, 1, 1) for values in (MEAN, STD))
    require_close("the resized photo", wide.eval()(photos[:1]).cpu(), (resized - mean) / std)


def _work(
    settings: Settings, size: int, threads: int, photos: list[Tensor], peers: dict[str, Run], **options: Any
) -> Work:
    crop = {"output_size": size, "resized_crop_scale": (0.08, 1), "horizontal_flip": True}
    options = {**crop, "rescale": 1 / 255, "mean": MEAN, "std": STD, "erase_p": ERASED, **options}
    ours, mix = ImageAugment(**options, dtype=settings.dtype), MixUpOrCutMix(CLASSES)
    photos = [photo.to(settings.device) for photo in photos]
    labels = torch.arange(_batch(photos), device=settings.device)
    recipe: Recipe = (lambda chosen: mix(ours(chosen), labels)[0]) if ours.policy else ours
    run = partial(on_threads, threads, partial(_step, recipe, photos, _batch(photos)))
    return Work({OURS: run, **peers}, partial(_check, ours, photos), capturable=False)


def _torchvision(transform: Any, mix: Any, photos: Sequence[Any]) -> Tensor:
    return mix(torch.stack([transform(photo) for photo in photos]), torch.arange(len(photos)))[0]


def whole(
    size: int, threads: int, settings: Settings, batch: int = BATCH, scale: float = 1, policy: str = "trivial"
) -> Work:
    from torchvision.transforms import v2

    photos, operations = _photos(batch, scale), {"trivial": v2.TrivialAugmentWide, "rand": v2.RandAugment}[policy]
    early = [v2.RandomResizedCrop(size), v2.RandomHorizontalFlip()]
    early += [operations(interpolation=v2.InterpolationMode.BILINEAR)]
    late = [v2.ToDtype(settings.dtype, scale=True), v2.Normalize(MEAN, STD, inplace=True)]
    late += [v2.RandomErasing(ERASED, inplace=True)]
    mix = v2.RandomChoice([v2.MixUp(alpha=0.2, num_classes=CLASSES), v2.CutMix(num_classes=CLASSES)])
    # Tensors resize fastest with their channels last, and the later steps are fastest on planes.
    sides = {
        "torchvision, PIL": (
            [*early, v2.PILToTensor(), Tensor.contiguous, *late],
            map(v2.functional.to_pil_image, photos),
        ),
        "torchvision, tensors": ([*early, Tensor.contiguous, *late], photos),
    }
    peers = {
        name: _peer(partial(_torchvision, v2.Compose(steps), mix), list(given), threads, size)
        for name, (steps, given) in sides.items()
    }
    return _work(settings, size, threads, photos, peers, policy=policy)


def _each_pair(transform: Any, pairs: Sequence[Any]) -> Tensor:
    images, masks = zip(*[transform(*pair) for pair in pairs], strict=True)
    torch.stack(masks)  # as a loader would
    return torch.stack(images)


def _check_targets(ours: ImageAugment, photos: list[Tensor], name: str, targets: list[Tensor]) -> None:
    """Against the float64 reference on the same draws. A position on a pixel's edge may round to its neighbour."""
    wide, given = copy.deepcopy(ours), {name: targets[:6]}
    wide.dtype = torch.float64
    torch.manual_seed(1)
    with fastreg.backend("auto"):
        expected = wide(photos[:6], **given)
    torch.manual_seed(1)
    for what, found, wanted in zip(("batch", name), ours(photos[:6], **given), expected, strict=True):
        require_close(f"the {what}", torch.cat(list(found)), torch.cat(list(wanted)), 2e-2)


def _paired(ours: ImageAugment, name: str, pairs: Sequence[Any]) -> Tensor:
    return ours([photo for photo, _ in pairs], **{name: [target for _, target in pairs]})[0]


def segmented(size: int, batch: int, scale: float, settings: Settings) -> Work:
    """A resized crop, a flip and a change of hue, with a mask for each photo."""
    from torchvision import tv_tensors
    from torchvision.transforms import v2

    photos = _photos(batch, scale)
    masks = [photo[0] // 32 for photo in photos]
    steps = [v2.RandomResizedCrop(size), v2.RandomHorizontalFlip(), v2.ColorJitter(hue=HUE)]
    recipe = partial(_each_pair, v2.Compose([*steps, v2.ToImage(), v2.ToDtype(settings.dtype, scale=True)]))
    peers = {
        f"torchvision, {name}": _peer(recipe, list(zip(given, map(tv_tensors.Mask, masks), strict=True)), 2, size)
        for name, given in (("PIL", map(v2.functional.to_pil_image, photos)), ("tensors", photos))
    }
    crop: Any = {"output_size": size, "resized_crop_scale": (0.08, 1), "horizontal_flip": True}
    ours = ImageAugment(**crop, hue_range=HUE, rescale=1 / 255, dtype=settings.dtype)
    photos, masks = ([each.to(settings.device) for each in tensors] for tensors in (photos, masks))
    run = partial(
        on_threads, 2, partial(_step, partial(_paired, ours, "masks"), list(zip(photos, masks, strict=True)), batch)
    )
    return Work({OURS: run, **peers}, partial(_check_targets, ours, photos, "masks", masks), capturable=False)


def _import_albumentations() -> Any:
    os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")  # or importing it asks PyPI for a newer release
    import albumentations

    return albumentations


def _albumentations(transform: Any, samples: Sequence[dict[str, np.ndarray]]) -> Tensor:
    import cv2

    cv2.setNumThreads(0)
    results = [transform(**sample) for sample in samples]
    if "mask" in results[0]:
        np.stack([result["mask"] for result in results])  # as a loader would
    return torch.from_numpy(np.stack([result["image"] for result in results])).permute(0, 3, 1, 2)


def shared(size: int, threads: int, jitters: bool, settings: Settings) -> Work:
    """Albumentations keeps its default resize, which does not antialias."""
    A = _import_albumentations()  # noqa: N806
    steps = [A.RandomResizedCrop((size, size)), A.HorizontalFlip()]
    steps += [A.ColorJitter(JITTER, JITTER, JITTER, (-HUE, HUE), p=1)] if jitters else []
    transform, photos = A.Compose([*steps, A.Normalize(MEAN, STD), A.Erasing(p=ERASED)]), _photos()
    arrays = [{"image": photo.permute(1, 2, 0).numpy()} for photo in photos]
    peers = {"Albumentations": _peer(partial(_albumentations, transform), arrays, threads, size)}
    colours = {"brightness_range": JITTER, "contrast_range": JITTER, "saturation_range": JITTER, "hue_range": HUE}
    return _work(settings, size, threads, photos, peers, **(colours if jitters else {}))


def followed(name: str, threads: int, settings: Settings, batch: int = 32, size: int = 320) -> Work:
    """A resized crop, a flip and normalisation with 8 boxes or a depth map, or also a rotation with 17 keypoints."""
    A = _import_albumentations()  # noqa: N806
    photos, options = _photos(batch), dict[str, Any]()
    steps = [A.RandomResizedCrop((size, size), scale=(0.3, 1)), A.HorizontalFlip(), A.Normalize(MEAN, STD)]
    if name == "boxes":
        corners = [torch.rand(8, 2) * 200 for _ in photos]
        targets = [torch.cat((low, low + 20 + torch.rand(8, 2) * 120), 1) for low in corners]
        transform, theirs = A.Compose(steps, bbox_params=A.BboxParams("pascal_voc")), "bboxes"
    elif name == "keypoints":
        targets, options = [torch.rand(17, 2) * 340 for _ in photos], {"rotation_range": 30, "fill_mode": "constant"}
        steps.insert(1, A.Rotate(30, p=1))
        transform, theirs = A.Compose(steps, keypoint_params=A.KeypointParams("xy", remove_invisible=False)), name
    else:
        targets = [photo[0] / 25 for photo in photos]
        transform, theirs = A.Compose(steps, mask_interpolation=1), "mask"
    arrays = [{"image": x.permute(1, 2, 0).numpy(), theirs: y.numpy()} for x, y in zip(photos, targets, strict=True)]
    peer = _peer(partial(_albumentations, transform), arrays, threads, size)
    options |= {"output_size": size, "resized_crop_scale": (0.3, 1), "horizontal_flip": True}
    ours = ImageAugment(**options, rescale=1 / 255, mean=MEAN, std=STD, dtype=settings.dtype)
    photos, targets = ([each.to(settings.device) for each in tensors] for tensors in (photos, targets))
    run = partial(
        on_threads,
        threads,
        partial(_step, partial(_paired, ours, name), list(zip(photos, targets, strict=True)), batch),
    )
    return Work(
        {OURS: run, "Albumentations": peer}, partial(_check_targets, ours, photos, name, targets), capturable=False
    )


# The batch, the photos' scale, the side that they go to, and the steps: thumbnails, a camera's files, and enlarging.
_UNUSUAL = [
    (256, 0.1, 32, "RandAugment"),
    (8, 6, 224, "TrivialAugment"),
    (16, 0.3, 417, "TrivialAugment"),
    (8, 6, 224, "hue and masks"),
]
_TARGETS = {"boxes": "8 boxes", "keypoints": "17 keypoints and a rotation", "masks": "a depth map"}
_THREADS = {1: "one thread", 2: "two threads"}


def _unusual_name(batch: int, scale: float, size: int, steps: str) -> str:
    return f"{batch} of about {round(350 * scale) + 25}×{round(500 * scale)} to {size}, {steps}"


def _unusual(batch: int, scale: float, size: int, steps: str, settings: Settings) -> Work:
    if steps == "hue and masks":
        return segmented(size, batch, scale, settings)
    return whole(size, 2, settings, batch, scale, {"TrivialAugment": "trivial", "RandAugment": "rand"}[steps])


GROUPS = [
    Group(
        "augment_recipe",
        "The standard recipe for photos",
        [Benchmark(f"to 176, {name}", partial(whole, 176, threads)) for threads, name in _THREADS.items()],
        [Target(worst=4)],
        ["torchvision"],
    ),
    Group(
        "augment_crop",
        "Resized crop, flip, normalisation and erasing",
        [
            Benchmark(f"to 176, {name}" + ", with colour jitter" * jitters, partial(shared, 176, threads, jitters))
            for jitters in (False, True)
            for threads, name in _THREADS.items()
        ],
        [Target(worst=2)],
        ["albumentations"],
    ),
    Group(
        "augment_targets",
        "32 photos with boxes, keypoints or depth",
        [
            Benchmark(f"{title}, {name}", partial(followed, kind, threads))
            for kind, title in _TARGETS.items()
            for threads, name in _THREADS.items()
        ],
        [Target(worst=2)],
        ["albumentations"],
    ),
    Group(
        "augment_sizes",
        "Policies and masks on photos of unusual sizes",
        [Benchmark(_unusual_name(*case), partial(_unusual, *case)) for case in _UNUSUAL],
        requires=["torchvision"],
    ),
]
