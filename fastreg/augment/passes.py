"""Runs one pass of ImageAugment on the images, and on all that follows their geometry."""

from typing import Any

import torch
from torch import Tensor

from fastreg.augment.batches import Batch
from fastreg.ops import augment as ops
from fastreg.ops.augment import points
from fastreg_kernels import augment as spec

_GEOMETRY = spec.WARP | spec.RESIZE | spec.BILINEAR | spec.ANTIALIAS | spec.POLICY


def _run(stage: ops.Stage, t: ops.Images) -> tuple[Tensor, Tensor | None]:
    return ops.augment_list(stage, t) if isinstance(t.x, list) else ops.augment(stage, t)


def _interpolated(stage: ops.Stage, batch: Batch, t: ops.Images) -> Tensor:
    """Transforms float masks as if they were images, with the same draws but only the geometric steps."""
    listed = isinstance(batch.masks, list)
    like, table = batch.masks[0] if listed else batch.masks, list(stage.table)
    table[spec.CVAL], table[spec.RESCALE] = float(batch.mask_fill), 1.0
    plan, working = (
        stage.plan._replace(steps=stage.plan.steps & _GEOMETRY),
        torch.promote_types(like.dtype, stage.working),
    )
    stage = stage._replace(plan=plan, table=tuple(table), dtype=like.dtype, working=working)
    t = t._replace(x=batch.masks, mean=None, std=None)
    if t.operations is None:
        return _run(stage, t)[0]
    moves = t.operations * (t.operations[..., spec.KIND, None] == spec.MOVE)  # zeroes other operations into KEEP
    channels: list[Any] = [[x[c, None] for x in t.x] if listed else t.x[:, c, None] for c in range(like.shape[-3])]
    # A policy takes only 1 or 3 channels, so each channel runs by itself.
    return torch.cat([_run(stage, t._replace(x=x, operations=moves))[0] for x in channels], 1)


def run_pass(stage: ops.Stage, batch: Batch, t: ops.Images) -> Batch:
    """Runs one pass on the batch's images, masks and points. `t` holds the images and all that was drawn for them."""
    if batch.masks is None:
        y, masks = _run(stage, t)
    elif (batch.masks[0] if isinstance(batch.masks, list) else batch.masks).is_floating_point():
        y, masks = _run(stage, t)[0], _interpolated(stage, batch, t)
    else:
        y, masks = _run(stage._replace(mask_fill=int(batch.mask_fill)), t._replace(masks=batch.masks))
    moved = batch.points
    for backward in points.maps(stage, t, batch.length(), y.device) if moved else ():
        moved = tuple([points.moved(each, backward, (stage.height, stage.width)) for each in moved])
    return Batch(y, None, masks, batch.mask_fill, moved)
