"""Checks lists of boxes and keypoints, and gives results the form and the `tv_tensors` class that their inputs had."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastreg.ops.augment.points import Points

_FORMATS = ("XYXY", "XYWH", "CXCYWH")


def is_tv(value: Any, kind: str = "TVTensor") -> bool:
    """Whether the value has this `tv_tensors` class. If torchvision is not loaded it cannot, so nothing is imported."""
    return type(value) is not Tensor and isinstance(value, getattr(sys.modules.get("torchvision.tv_tensors"), kind, ()))


def plain(value: Any) -> Any:
    return value.as_subclass(Tensor) if is_tv(value) else value


def wrapped(result: Tensor, like: Any, **changes: Any) -> Tensor:
    return sys.modules["torchvision.tv_tensors"].wrap(result, like=like, **changes) if is_tv(like) else result


def _form(item: Tensor) -> tuple[str, bool]:
    """The boxes' format, and whether they are clipped to the image."""
    if is_tv(item, "BoundingBoxes"):
        return item.format.name, getattr(item, "clamping_mode", "hard") is not None  # type: ignore[attr-defined]
    return "XYXY", True


def _rows(name: str, item: Any, width: int, size: Sequence[int], device: torch.device) -> Tensor:
    values = plain(item)
    if not isinstance(values, Tensor) or values.is_complex() or values.dtype == torch.bool:
        found = values.dtype if isinstance(values, Tensor) else type(item).__name__
        raise TypeError(f"{name} has to be a tensor of real numbers, but got {found}")
    if _form(item)[0] not in _FORMATS:
        raise ValueError(f"{name} is {_form(item)[0]}, but a box has to be upright. Pass its corners as keypoints")
    if values.shape != (0,) and (values.dim() < 2 or values.shape[-1] != width):
        raise ValueError(f"{name} has to have shape [n, {width}], but has {list(values.shape)}")
    if values.device != device:
        raise ValueError(f"{name} is on {values.device}, but the images are on {device}")
    if is_tv(item) and (canvas := tuple(getattr(item, "canvas_size", size))) != tuple(size):
        raise ValueError(f"{name} has the canvas_size {canvas}, but its image is {tuple(size)}")
    return values.reshape(-1, width)


def joined(
    name: str, items: Sequence[Any], positions: Sequence[int], sizes: Sequence[Any], device: torch.device
) -> Points:
    """Concatenates the boxes or keypoints of the images at `positions`. `sizes` are those images' sizes."""
    width = 4 if name == "boxes" else 2
    rows = [_rows(f"{name}[{i}]", items[i], width, size, device) for i, size in zip(positions, sizes, strict=False)]
    forms = {_form(items[i]) for i, each in zip(positions, rows, strict=True) if len(each)}
    if len(forms) > 1:
        raise ValueError(f"{name} have to share one format and clamping_mode")
    box_format, clipped = forms.pop() if forms else ("XYXY", True)
    values = torch.cat(rows) if rows else torch.empty(0, width, device=device)
    values = values.to(torch.promote_types(values.dtype, torch.float32))
    if box_format != "XYXY":
        low = values[:, :2] - values[:, 2:] / 2 if box_format == "CXCYWH" else values[:, :2]
        values = torch.cat((low, low + values[:, 2:]), 1)
    counts = torch.tensor([len(each) for each in rows], dtype=torch.int64, device=device)
    return Points(values, torch.repeat_interleave(counts, output_size=len(values)), clipped)


def separated(points: Points, items: Sequence[Tensor], size: Sequence[int]) -> list[Tensor]:
    """Undoes `joined`, for images of this size. Plain integers become float32, and `tv_tensors` keep their dtype."""
    values, found = points.values, []
    givens = [plain(item) for item in items]
    for item, given, rows in zip(
        items, givens, values.split([x.numel() // values.shape[1] for x in givens]), strict=False
    ):
        if (box_format := _form(item)[0]) != "XYXY":
            low, high = rows[:, :2], rows[:, 2:]
            rows = torch.cat(((low + high) / 2 if box_format == "CXCYWH" else low, high - low), 1)
        if given.is_floating_point():
            rows = rows.to(given.dtype)
        else:
            rows = rows.round().to(given.dtype) if is_tv(item) else rows.float()
        found.append(wrapped(rows.view(given.shape) if given.dim() > 2 else rows, item, canvas_size=tuple(size)))
    return found
