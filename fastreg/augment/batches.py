"""Checks ImageAugment's inputs, converts them to the form that the passes take, and converts the results back."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastreg.augment import checks, targets
from fastreg.ops.augment.image import IMAGE_DTYPES, MASK_DTYPES
from fastreg.ops.augment.points import Points

_MASK_DTYPES = (*MASK_DTYPES, torch.bool, torch.int8, torch.uint16, torch.uint32, torch.uint64, *IMAGE_DTYPES)
_STORED_AS = {dtype.itemsize: dtype for dtype in MASK_DTYPES}


class Batch(NamedTuple):
    """Either [M, C, H, W] tensors, or lists of [C, H, W] ones without indices."""

    x: Any
    indices: Tensor | None = None
    masks: Any = None  # integer masks are sampled by nearest neighbour, and float masks are interpolated
    mask_fill: float = 0  # the fill value, in the dtype that `masks` has here
    points: tuple[Points, ...] = ()  # the boxes and then the keypoints, if given

    def device(self) -> torch.device:
        return (self.x[0] if isinstance(self.x, list) else self.x).device

    def length(self) -> int:
        if isinstance(self.x, list):
            return len(self.x)
        return (self.x if self.indices is None else self.indices).shape[0]


class Given(NamedTuple):
    """The caller's original inputs, whose class, dtype and axes the results are given."""

    images: Tensor  # the batch, or one image
    masks: Tensor | None  # likewise
    masks_have_channels: bool = False
    points: tuple[list[Tensor], ...] = ()


def are_alike(name: str, positions: Sequence[int], items: list[Tensor]) -> None:
    kinds = [(item.shape[0], item.dtype, item.device) for item in items]
    for position, kind in zip(positions, kinds, strict=True):
        if kind != kinds[0]:
            found, wanted = ("{} channels of {} on {}".format(*each) for each in (kind, kinds[0]))
            raise ValueError(f"{name}[{position}] has {found}, but the first has {wanted}")


def _image(images: Sequence[Any], position: int, data_format: str) -> Tensor:
    image = targets.plain(images[position])
    if not isinstance(image, Tensor) or image.dtype not in IMAGE_DTYPES:
        found = image.dtype if isinstance(image, Tensor) else type(image).__name__
        raise TypeError(f"images[{position}] has to be a uint8 or floating-point tensor, but got {found}")
    if image.dim() != 3:
        axes = "C, H, W" if data_format == "channels_first" else "H, W, C"
        raise ValueError(f"images[{position}] has to be [{axes}], but has shape {list(image.shape)}")
    image = image if data_format == "channels_first" else image.permute(2, 0, 1)
    channels, height, width = image.shape
    checks.image_shape(channels, height, width, f"images[{position}]")
    return image


def checked_mask(name: str, mask: Any, image: Tensor, data_format: str = "channels_first", axes: int = 2) -> Tensor:
    """Checks a mask or a batch of masks against its image, and returns it with its channel axis where the image has its
    own. `axes` is the number of spatial axes.
    """
    if not isinstance(mask, Tensor) or mask.dtype not in _MASK_DTYPES:
        found = mask.dtype if isinstance(mask, Tensor) else type(mask).__name__
        raise TypeError(f"{name} has to be a tensor of integers, booleans or floats, but got {found}")
    shape, wanted = list(mask.shape), [*image.shape[: -axes - 1], *image.shape[-axes:]]
    if mask.dim() == image.dim() - 1:
        mask = mask.unsqueeze(-axes - 1)
    elif mask.dim() == image.dim() and data_format == "channels_last":
        mask = mask.movedim(-1, -axes - 1)
    if (
        mask.dim() != image.dim()
        or [*mask.shape[: -axes - 1], *mask.shape[-axes:]] != wanted
        or not mask.shape[-axes - 1]
    ):
        raise ValueError(f"{name} has to have shape {wanted}, with or without channels, but has {shape}")
    if mask.device != image.device:
        raise ValueError(f"{name} is on {mask.device}, but the images are on {image.device}")
    if axes == 2:
        checks.image_shape(mask.shape[-3], mask.shape[-2], mask.shape[-1], name)
    return mask


def stored(mask: Tensor) -> Tensor:
    """A view of the mask's bits in an integer dtype that the kernels and all of torch's ops take."""
    return mask if mask.dtype in MASK_DTYPES else mask.view(_STORED_AS[mask.dtype.itemsize])


def stored_label(label: float, dtype: torch.dtype) -> int:
    """The integer that stands for `label` once a mask of this dtype has gone through `stored`."""
    if dtype.is_floating_point:
        fits = abs(label) <= torch.finfo(dtype).max
    else:
        lowest, highest = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        fits = lowest <= label <= highest and label == int(label)
    if not fits:
        raise ValueError(f"mask_fill is {label}, which masks of {dtype} cannot hold")
    if dtype.is_floating_point and label:
        return int(stored(torch.tensor(label, dtype=dtype, device="cpu")))
    least = torch.iinfo(_STORED_AS[dtype.itemsize]).min
    return (int(label) - least) % 256**dtype.itemsize + least


def _takes_nearest(mask: Tensor) -> bool:
    return not mask.is_floating_point() or targets.is_tv(mask, "Mask")


def _mask_fill(fill: float, mask: Tensor) -> float:
    label = stored_label(fill, mask.dtype)
    return label if _takes_nearest(mask) else fill


def _batched(options: Any, images: Any, indices: Tensor | None, masks: Any) -> tuple[Batch, Given]:
    x = checks.channels_first(targets.plain(images), options.data_format)
    chosen = None if indices is None else checks.positions("indices", indices, x.shape[0])
    batch = Batch(x, None if chosen is None else chosen.to(x.device))
    if masks is None:
        return batch, Given(images, None)
    labels = checked_mask("masks", targets.plain(masks), x, options.data_format)
    labels, fill = stored(labels) if _takes_nearest(masks) else labels, _mask_fill(options.mask_fill, masks)
    return batch._replace(masks=labels, mask_fill=fill), Given(images, masks, masks.dim() == 4)


def _listed(options: Any, images: Sequence[Any], positions: list[int], masks: Any) -> tuple[Batch, Given]:
    x = [_image(images, i, options.data_format) for i in positions]
    are_alike("images", positions, x)
    if masks is None:
        return Batch(x), Given(images[positions[0]], None)
    labels = [
        checked_mask(f"masks[{i}]", targets.plain(masks[i]), x[k], options.data_format) for k, i in enumerate(positions)
    ]
    are_alike("masks", positions, labels)
    first = masks[positions[0]]
    labels = [stored(mask) for mask in labels] if _takes_nearest(first) else labels
    return Batch(x, None, labels, _mask_fill(options.mask_fill, first)), Given(
        images[positions[0]], first, first.dim() == 3
    )


def _stacked(batch: Batch, count: int) -> Batch:
    if any(image.shape != batch.x[0].shape for image in batch.x):
        raise ValueError("images whose sizes differ need an output_size")
    return batch._replace(x=torch.stack(batch.x)[:count], masks=batch.masks and torch.stack(batch.masks)[:count])


def _require_list(name: str, values: Any, count: int) -> None:
    if values is not None and not (isinstance(values, (list, tuple)) and len(values) == count):
        raise ValueError(f"{name} has to be a list of {count}, with a tensor for each image")


def _chosen(indices: Any, count: int) -> list[int]:
    return list(range(count)) if indices is None else checks.positions("indices", indices, count).tolist()


def checked(
    options: Any, images: Any, indices: Any = None, masks: Any = None, boxes: Any = None, keypoints: Any = None
) -> tuple[Batch, Given]:
    if not isinstance(images, (list, tuple)):
        batch, given = _batched(options, images, indices, masks)
    elif not images:
        raise ValueError("images is an empty list")
    else:
        _require_list("masks", masks, len(images))
        chosen = _chosen(indices, len(images))
        batch, given = _listed(options, images, chosen or [0], masks)  # an empty result takes its form from image 0
        if not chosen or options.output_size is None:
            batch = _stacked(batch, len(chosen))
    for name, items in (("boxes", boxes), ("keypoints", keypoints)):
        if items is not None:
            _require_list(name, items, len(images))
            chosen = _chosen(indices, len(images))
            sizes = [x.shape[1:] for x in batch.x] if isinstance(batch.x, list) else [batch.x.shape[2:]] * len(chosen)
            batch = batch._replace(points=(*batch.points, targets.joined(name, items, chosen, sizes, batch.device())))
            given = given._replace(points=(*given.points, [items[i] for i in chosen]))
    return batch, given


def as_given(batch: Batch, given: Given, data_format: str) -> Any:
    """The results in the form of the inputs: the images alone, or a tuple with their masks, boxes and keypoints."""
    results: list[Any] = [targets.wrapped(checks.as_given(batch.x, data_format), given.images)]
    if given.masks is not None:
        masks = batch.masks if batch.masks.dtype == given.masks.dtype else batch.masks.view(given.masks.dtype)
        masks = checks.as_given(masks, data_format) if given.masks_have_channels else masks.squeeze(1)
        results.append(targets.wrapped(masks, given.masks))
    for points, items in zip(batch.points, given.points, strict=True):
        results.append(targets.separated(points, items, batch.x.shape[2:]))
    return tuple(results) if len(results) > 1 else results[0]
