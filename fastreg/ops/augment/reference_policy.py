"""A policy's operations in batched plain torch. Every kind is computed for all images, and each image selects one."""

import torch
from torch import Tensor

from fastreg_kernels import augment as spec

_TOP_LEVEL = spec.LEVELS - 1


def gray(x: Tensor) -> Tensor:
    if x.shape[1] != 3:
        return x
    return spec.LUMA[0] * x[:, :1] + spec.LUMA[1] * x[:, 1:2] + spec.LUMA[2] * x[:, 2:]


def blend(table: Tensor, x: Tensor, pivot: Tensor, factor: Tensor) -> Tensor:
    return (pivot + factor * (x - pivot)).clamp(table[spec.LOWEST], table[spec.HIGHEST])


def pick(x: Tensor, row: Tensor, column: Tensor) -> Tensor:
    """The pixels at these [N, 1, height, width] positions, which are clamped to the image."""
    height, width = x.shape[2:]
    position = row.long().clamp(0, height - 1) * width + column.long().clamp(0, width - 1)
    picked = x.flatten(2).gather(2, position.flatten(2).expand(-1, x.shape[1], -1))
    return picked.unflatten(2, position.shape[2:])


def move(x: Tensor, operation: Tensor, fill: Tensor | int, slack: Tensor, smooth: bool) -> Tensor:
    height, width = x.shape[2:]
    rows, columns = (torch.arange(count, dtype=operation.dtype, device=x.device) for count in (height, width))
    row, column = (
        operation[first] * rows[:, None] + (operation[first + 1] * columns + operation[first + 2])
        for first in (spec.SOURCE_ROW, spec.SOURCE_COLUMN)
    )

    def tap(row: Tensor, column: Tensor) -> Tensor:
        return torch.where((row >= 0) & (row < height) & (column >= 0) & (column < width), pick(x, row, column), fill)

    if not smooth:
        return tap((row + (slack + 0.5)).floor(), (column + (slack + 0.5)).floor())
    top, left = row.floor(), column.floor()
    upper, lower = (tap(line, left).lerp(tap(line, left + 1), column - left) for line in (top, top + 1))
    return upper.lerp(lower, row - top)


def _sharpen(table: Tensor, x: Tensor, factor: Tensor) -> Tensor:
    height, width = x.shape[2:]
    if min(height, width) < 3:
        return x
    inner, y = x[..., 1:-1, 1:-1], x.clone()
    around = [x[..., i : height - 2 + i, j : width - 2 + j] - inner for i in range(3) for j in range(3)]
    y[..., 1:-1, 1:-1] = blend(table, inner, inner + sum(around) / 13, factor)
    return y


def _equalized(levels: Tensor) -> Tensor:
    flat = levels.long().flatten(2)
    counts = flat.new_zeros(*flat.shape[:2], spec.LEVELS).scatter_add(2, flat, torch.ones_like(flat))
    below = counts.cumsum(2) - counts
    step = below.gather(2, flat.amax(2, keepdim=True)) // _TOP_LEVEL
    new = ((below + step // 2) // step.clamp(min=1)).clamp(max=_TOP_LEVEL)
    return torch.where(step > 0, new.gather(2, flat), flat).view(levels.shape).to(levels.dtype)


def each(operations: Tensor, dtype: torch.dtype) -> tuple[Tensor, ...]:
    """Splits [N, K, OPERATION] operations into K tensors of [OPERATION, N, 1, 1, 1]."""
    return operations.to(dtype).permute(1, 2, 0)[..., None, None, None].unbind()


def apply(table: Tensor, x: Tensor, operation: Tensor, smooth: bool) -> Tensor:
    low, high, amount = table[spec.LOWEST], table[spec.HIGHEST], operation[spec.AMOUNT]
    levels = ((x.detach() - low) * (_TOP_LEVEL / (high - low)) + 0.5).floor().nan_to_num(0).clamp(0, _TOP_LEVEL)
    least = x.amin((2, 3), True)
    spread = x.amax((2, 3), True) - least
    stretched = (x - least) * ((high - low) / torch.where(spread == 0, 1, spread)) + low

    def at(new_levels: Tensor) -> Tensor:
        return torch.where(x.isnan(), x, new_levels * ((high - low) / _TOP_LEVEL) + low)

    results = {
        spec.MOVE: move(x, operation, table[spec.CVAL], table[spec.SLACK], smooth),
        spec.BLEND_BLACK: blend(table, x, low, amount),
        spec.BLEND_GRAY: blend(table, x, gray(x), amount) if x.shape[1] == 3 else x,
        spec.BLEND_MEAN: blend(table, x, gray(x).mean((1, 2, 3), True), amount),
        spec.BLEND_BLURRED: _sharpen(table, x, amount),
        spec.POSTERIZE: at((levels / amount).floor() * amount),
        spec.SOLARIZE: torch.where(levels >= amount, low + high - x, x),
        spec.AUTOCONTRAST: torch.where(spread == 0, x, stretched.clamp(low, high)),
        spec.EQUALIZE: at(_equalized(levels)),
    }
    for kind, result in results.items():
        x = torch.where(operation[spec.KIND] == kind, result, x)
    return x
