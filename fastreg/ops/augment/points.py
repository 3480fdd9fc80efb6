"""Moves boxes and keypoints with their images. It uses torch's ops, since there are too few points for a kernel.

Coordinates are (x, y) with the image's corner at (0, 0), so a pixel's centre lies half a unit past its index. A map is
[N, 2, 3], and takes each image's output coordinates (x, y, 1) back to its input's, as the kernels do.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fastreg.ops.augment import reference
from fastreg.ops.augment.image import Images, Stage
from fastreg.ops.augment.tables import uploaded
from fastreg_kernels import augment as spec


class Points(NamedTuple):
    """The boxes or the keypoints of a whole batch."""

    values: Tensor  # [n, 4] as (x1, y1, x2, y2), or [n, 2]
    owners: Tensor  # [n]: each row's image
    clipped: bool  # whether boxes are cut at the image's edges


def _probes(stage: Stage, values: Tensor) -> tuple[Tensor, Tensor]:
    """The x and y of the points (1, 0), (0, 1) and (0, 0), with the flips undone. An affine map is determined by where
    it takes these three.
    """
    x, y, _ = torch.eye(3, dtype=values.dtype, device=values.device)
    x, y = (
        torch.where(values[spec.FLIP_X] < 0, stage.width - x, x),
        torch.where(values[spec.FLIP_Y] < 0, stage.height - y, y),
    )
    return x, y


def _through(probes: Tensor) -> Tensor:
    return torch.cat((probes[..., :2] - probes[..., 2:], probes[..., 2:]), 2)


def _resize_map(stage: Stage, values: Tensor, boxes: Tensor) -> Tensor:
    start, length, resized, skip = boxes.flip(1).to(values.dtype)[..., None].unbind(2)
    return _through((torch.stack(_probes(stage, values), 1) + skip) * (length / resized) + start)


def _warp_map(stage: Stage, values: Tensor, height: int, width: int) -> Tensor:
    x, y = _probes(stage, values)
    x = x * (stage.plan.crop_width / stage.width) + (values[spec.CROP_X] - width / 2)
    y = y * (stage.plan.crop_height / stage.height) + (values[spec.CROP_Y] - height / 2)
    y, x = reference.about_centre(values, y, x)
    return _through(torch.stack((x + width / 2, y + height / 2), 1))


def _policy_map(operation: Tensor) -> Tensor:
    """The map of a policy's operation, whose own matrix is in pixel indices and in (row, column) order. Operations that
    move nothing hold the identity.
    """
    rows = operation[:, spec.SOURCE_ROW :].unflatten(1, (2, 3)).flip(1)
    linear = rows[..., :2].flip(2)
    return torch.cat((linear, rows[..., 2:] + 0.5 - linear.sum(2, keepdim=True) / 2), 2)


def maps(stage: Stage, t: Images, count: int, device: torch.device) -> list[Tensor]:
    """The map of each geometric step of a pass over `count` images, in order."""
    dtype = torch.float32 if device.type == "mps" else torch.float64  # subtracting probes loses digits
    uniforms = reference.uniforms(t.seed, count, device).to(dtype)
    values = reference.draw(uploaded(stage.table, dtype, device), uniforms).flatten(2)
    if t.boxes is None:
        found = [_warp_map(stage, values, *t.x.shape[2:])]
    elif stage.plan.steps & spec.WARP:
        found = [
            _resize_map(stage, torch.zeros_like(values), t.boxes),
            _warp_map(stage, values, stage.height, stage.width),
        ]
    else:
        found = [_resize_map(stage, values, t.boxes)]
    operations = () if t.operations is None else t.operations.to(dtype).unbind(1)
    return [*found, *map(_policy_map, operations)]


def _inverse(matrix: Tensor) -> Tensor:
    a, b, x, c, d, y = matrix.flatten(1).unbind(1)
    entries = torch.stack((d, -b, b * y - d * x, -c, a, c * x - a * y), 1)
    return (entries / (a * d - b * c)[:, None]).unflatten(1, (2, 3))


def _apply(matrix: Tensor, points: Tensor) -> Tensor:
    return (matrix[..., :2] * points[:, None]).sum(2) + matrix[..., 2]


def _hull(matrix: Tensor, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """The smallest axis-aligned boxes that contain the boxes from `low` to `high` after the map."""
    centre, reach = _apply(matrix, (low + high) / 2), (matrix[..., :2].abs() * (high - low)[:, None]).sum(2) / 2
    return centre - reach, centre + reach


def moved(points: Points, backward: Tensor, size: tuple[int, int]) -> Points:
    """The points after one step. `backward` is the step's map, and `size` its output's height and width."""
    forward, given = _inverse(backward)[points.owners], points.values.to(backward.dtype)
    if given.shape[1] == 2:
        return points._replace(values=_apply(forward, given))
    low, high = _hull(forward, given[:, :2], given[:, 2:])
    kept = given[:, 2:] > given[:, :2]  # an empty box has to stay empty, though a rotation would give its hull an area
    if points.clipped:
        corner = uploaded((size[1], size[0]), given.dtype, given.device).expand_as(low)
        low, high = (side.clamp(min=0).minimum(corner) for side in (low, high))
        # A rotated box can miss the image although its hull overlaps it. To find those, the image is mapped back, and
        # its hull is tested against the original box.
        seen_from, seen_to = _hull(backward[points.owners], torch.zeros_like(corner), corner)
        kept = kept & (seen_from < given[:, 2:]) & (seen_to > given[:, :2])
    return points._replace(values=torch.cat((low, torch.where(kept.all(1, keepdim=True), high, low)), 1))
