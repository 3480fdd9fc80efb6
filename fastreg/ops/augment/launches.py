"""Launches the kernels of one pass, on tensors that have been checked."""

from collections.abc import Iterator

import torch
from torch import Tensor

from fastreg.ops import route
from fastreg.ops.augment.tables import resident
from fastreg.ops.call import Call
from fastreg.ops.layout import memory_format
from fastreg_kernels import augment as spec
from fastreg_kernels.augment import Batch, Plan

_PART_VALUES = 1 << 20
_UNCHANGED = tuple(spec.build_table({}, {}))


def _part(batch: Batch, start: int, stop: int) -> Batch:
    tables = {name: getattr(batch, name) for name in ("sources", "indices", "boxes", "operations")}
    x = batch.x[start:stop] if batch.sources is None and batch.indices is None else batch.x
    return batch._replace(x=x, first=start, **{name: t[start:stop] for name, t in tables.items() if t is not None})


def _launches(
    call: Call, plan: Plan, batch: Batch, y: Tensor, between: torch.dtype
) -> Iterator[tuple[Plan, Batch, Tensor, bool]]:
    """Yields each launch's plan, input and output, and whether it is the last step.

    A kernel either resizes or warps. Where a pass does both, a CPU takes a few images at a time, so that they are still
    in its cache when they are warped.
    """
    if not (plan.steps & spec.RESIZE and plan.steps & spec.WARP):
        yield plan, batch, y, True
        return
    count = len(y)
    if call.backend == "numba":
        count = min(max(_PART_VALUES // y[0].numel(), 1), count)
        route.kernels("numba", "memory").prefer_huge_pages(y)  # each part alone is too small to be given them
    scratch = torch.empty(count, *y.shape[1:], dtype=between, device=y.device, memory_format=memory_format(y))
    resize = plan._replace(steps=plan.steps & (spec.RESIZE | spec.BILINEAR | spec.ANTIALIAS))
    warp = plan._replace(steps=plan.steps & ~(spec.RESIZE | spec.ANTIALIAS))
    for start in range(0, len(y), count):
        part, resized = _part(batch, start, start + count), scratch[: len(y) - start]
        yield resize, part._replace(operations=None, seed=None), resized, False
        yield warp, Batch(resized, None, None, None, part.operations, part.seed, start), y[start : start + count], True


def launch(
    call: Call,
    images: Batch,
    masks: Batch | None,
    mean: Tensor | None,
    std: Tensor | None,
    y: Tensor,
    followed: Tensor | None,
) -> None:
    stage, kernels = call.settings, route.kernels(call.backend, "augment")

    def table(last: bool) -> Tensor:
        return resident(stage.table if last else _UNCHANGED, torch.float32, y.device)

    for plan, batch, out, last in _launches(call, stage.plan, images, y, torch.float32):
        kernels.augment(plan, table(last), batch, mean if last else None, std if last else None, out)
    if masks is not None and followed is not None:
        for plan, batch, out, last in _launches(call, stage.plan.nearest(), masks, followed, followed.dtype):
            kernels.follow(plan, table(last), batch, stage.mask_fill, out)
