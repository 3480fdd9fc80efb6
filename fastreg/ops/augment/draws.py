"""The draws that are made before a kernel runs: the boxes of a random resized crop, and a policy's operations."""

import math

import torch
from torch import Tensor

from fastreg.ops.draws import ordered

_ATTEMPTS = 10


def _draw_boxes(whole: Tensor, scale: list[float], ratio: list[float]) -> Tensor:
    sides = whole[:, :, 1].float()
    uniforms = torch.rand(len(whole), _ATTEMPTS + 1, 2, dtype=torch.float32, device=whole.device)
    areas = (uniforms[:, 1:, 0] * (scale[1] - scale[0]) + scale[0]) * sides.prod(1, keepdim=True)
    ratios = (uniforms[:, 1:, 1] * math.log(ratio[1] / ratio[0]) + math.log(ratio[0])).exp_()
    tried = torch.stack((areas / ratios, areas * ratios), 2).sqrt_().round_()
    found, first = ((tried > 0) & (tried <= sides[:, None])).all(2).max(1, keepdim=True)
    # Where no attempt fits, the box is the largest centred one whose ratio is allowed.
    largest = torch.stack((sides[:, 1] / ratio[0], sides[:, 0] * ratio[1]), 1).round_().clamp(min=1).minimum(sides)
    lengths = torch.where(found, tried.take_along_dim(first[..., None], 1)[:, 0], largest)
    starts = torch.where(found, uniforms[:, 0] * (sides - lengths + 1), (sides - lengths) / 2)
    return torch.cat((torch.stack((starts, lengths), 2).long(), whole[:, :, 2:]), 2)


# Takes the [N, 2, 4] boxes of whole images, and returns a random crop of each, distributed as in torchvision's
# RandomResizedCrop (after Szegedy et al. 2015). `ratio` is width over height.
draw_boxes = ordered(
    "draw_boxes",
    "Tensor whole, float[] scale, float[] ratio",
    _draw_boxes,
    lambda whole, scale, ratio: whole.new_empty(whole.shape),
)

# Draws [count, each] rows of a table, uniformly and with replacement.
draw_rows = ordered(
    "draw_rows",
    "Tensor table, SymInt count, int each",
    lambda table, count, each: table[torch.randint(len(table), (count, each), device=table.device)],
    lambda table, count, each: table.new_empty(count, each, table.shape[1]),
)
