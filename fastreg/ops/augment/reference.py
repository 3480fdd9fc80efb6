"""The augmentation kernels' steps in batched plain torch. They compute in the dtype of the random numbers."""

import torch
from torch import Tensor

from fastreg_kernels import augment as spec
from fastreg_kernels.augment import Plan
from fastreg_kernels.noise import PHILOX_KEY_STEPS, PHILOX_MULTIPLIERS, PHILOX_ROUNDS

_WORD = 2**32 - 1


def philox(seed: Tensor, blocks: Tensor) -> Tensor:
    """The four words of each of these blocks of the kernels' random stream. Products wrap, and keep their 64 bits."""
    words = [blocks & _WORD, blocks >> 32, blocks * 0, blocks * 0]
    for step in range(PHILOX_ROUNDS):
        keys = seed + step * PHILOX_KEY_STEPS[0], (seed >> 32) + step * PHILOX_KEY_STEPS[1]
        first, second = words[0] * PHILOX_MULTIPLIERS[0], words[2] * PHILOX_MULTIPLIERS[1]
        words = [second >> 32 ^ words[1] ^ keys[0], second, first >> 32 ^ words[3] ^ keys[1], first]
        words = [word & _WORD for word in words]
    return torch.stack(words, 1)


def uniforms(seed: Tensor, count: int) -> Tensor:
    """The kernels' [count, DRAWS] uniform numbers."""
    words = philox(seed, torch.arange(count * spec.DRAW_BLOCKS, device=seed.device))
    return (words >> 8).view(count, spec.DRAWS).float() * 2.0**-24


def draw(table: Tensor, uniforms: Tensor) -> Tensor:
    """Each draw's value, as [DRAWS, N, 1, 1, 1], from [N, DRAWS] uniform numbers."""
    low, span, count = table[: 3 * spec.DRAWS].view(3, -1)
    listed = count > 0
    position = torch.where(listed, low, 0).long() + (count.float() * uniforms.float()).long()
    return torch.where(listed, table[position], low + span * uniforms).T[..., None, None, None]


def _axis(pixels: Tensor, crop: int, size: int, flip: Tensor, offset: Tensor) -> Tensor:
    """Where output pixels lie before the affine map, measured from the input's centre."""
    count = pixels.numel()
    pixels = torch.where(flip < 0, count - 1 - pixels, pixels)
    return ((pixels + 0.5) * (crop / count) - 0.5).clamp(0, crop - 1) + (offset - (size - 1) / 2)


def _fold(position: Tensor, size: int, fill: int, slack: Tensor) -> tuple[Tensor, Tensor]:
    """The position inside the image that the fill mode reads, and whether it lay outside."""
    outside = (position < -slack) | (position > size - 1 + slack)
    if fill == spec.FILL_REFLECT:
        position = size - 0.5 - ((position + 0.5).remainder(2 * size) - size).abs()
    elif fill == spec.FILL_WRAP:  # as in SciPy, and so in Keras, the first and the last pixel coincide
        period, nudge = max(size - 1, 1), torch.where(position < 0, -slack, slack)
        wrapped = position - ((position + nudge) / period).floor() * period
        position = torch.where(outside, wrapped, position)
    return position.clamp(0, size - 1), outside


def _source_positions(plan: Plan, values: Tensor, source: tuple[int, int], size: tuple[int, int]) -> tuple[Tensor, ...]:
    """The input row and column of each output pixel, each [N, 1, height, width], before the fill mode."""
    height, width = source
    rows, columns = (torch.arange(count, dtype=values.dtype, device=values.device) for count in size)
    x = _axis(columns, plan.crop_width, width, values[spec.FLIP_X], values[spec.CROP_X]) * values[spec.ZOOM_X]
    y = _axis(rows[:, None], plan.crop_height, height, values[spec.FLIP_Y], values[spec.CROP_Y]) * values[spec.ZOOM_Y]
    x = x - values[spec.SHEAR].sin() * y + values[spec.SHIFT_X]
    y = values[spec.SHEAR].cos() * y + values[spec.SHIFT_Y]
    sin, cos = values[spec.ANGLE].sin(), values[spec.ANGLE].cos()
    return sin * x + cos * y + (height - 1) / 2, cos * x - sin * y + (width - 1) / 2


def _warp(plan: Plan, table: Tensor, x: Tensor, values: Tensor, size: tuple[int, int]) -> Tensor:
    batch, channels, height, width = x.shape
    rows, columns = _source_positions(plan, values, (height, width), size)
    rows, beyond_rows = _fold(rows, height, plan.fill, table[spec.SLACK])
    columns, beyond_columns = _fold(columns, width, plan.fill, table[spec.SLACK])
    pixels = x.flatten(2)

    def tap(row: Tensor, column: Tensor) -> Tensor:
        position = row.long().clamp(0, height - 1) * width + column.long().clamp(0, width - 1)
        return pixels.gather(2, position.flatten(2).expand(-1, channels, -1)).view(batch, channels, *size)

    if plan.steps & spec.BILINEAR:
        top, left = rows.floor().clamp(max=max(height - 2, 0)), columns.floor().clamp(max=max(width - 2, 0))
        upper = tap(top, left).lerp(tap(top, left + 1), columns - left)
        lower = tap(top + 1, left).lerp(tap(top + 1, left + 1), columns - left)
        y = upper.lerp(lower, rows - top)
    else:
        y = tap(rows + (0.5 + table[spec.SLACK]), columns + (0.5 + table[spec.SLACK]))
    return torch.where(beyond_rows | beyond_columns, table[spec.CVAL], y) if plan.fill == spec.FILL_CONSTANT else y


def _gray(x: Tensor) -> Tensor:
    if x.shape[1] != 3:
        return x
    return spec.LUMA[0] * x[:, :1] + spec.LUMA[1] * x[:, 1:2] + spec.LUMA[2] * x[:, 2:]


def _recolour(steps: int, table: Tensor, x: Tensor, values: Tensor) -> Tensor:
    def blend(x: Tensor, pivot: Tensor, factor: Tensor) -> Tensor:
        return (pivot + factor * (x - pivot)).clamp(table[spec.LOWEST], table[spec.HIGHEST])

    if steps & spec.SHIFT_CHANNELS:
        x = (x + values[spec.CHANNEL_SHIFT]).clamp(x.amin((1, 2, 3), True), x.amax((1, 2, 3), True))
    if steps & spec.BRIGHTEN:
        x = blend(x, table[spec.BLACK], values[spec.BRIGHTNESS])
    if steps & spec.ADJUST_CONTRAST:
        x = blend(x, _gray(x).mean((1, 2, 3), True), values[spec.CONTRAST])
    if steps & spec.SATURATE:
        x = blend(x, _gray(x), torch.where(values[spec.GRAY] < 0, 0, values[spec.SATURATION]))
    if steps & spec.FILTER:
        others = torch.arange(x.shape[1], device=x.device)[:, None, None] != values[spec.KEPT_CHANNEL]
        x = torch.where((values[spec.FILTERED] < 0) & others, table[spec.BLACK], x)
    return x


def _erased(count: int, length: Tensor, place: Tensor) -> Tensor:
    """Which of `count` pixels a run of about this length covers."""
    length = (length + 0.5).floor().clamp(1, count)
    pixels = torch.arange(count, device=length.device) - (place * (count - length + 1)).floor()
    return (pixels >= 0) & (pixels < length)


def augment(
    plan: Plan,
    table: Tensor,
    x: Tensor,
    mean: Tensor | None,
    std: Tensor | None,
    uniforms: Tensor,
    size: tuple[int, int],
) -> Tensor:
    """The gathered batch x, transformed by [N, DRAWS] uniform numbers."""
    table, x = table.to(uniforms.dtype), x.to(uniforms.dtype)
    values = draw(table, uniforms)
    if plan.steps & spec.WARP:
        x = _warp(plan, table, x, values, size)
    x = _recolour(plan.steps, table, x, values) * table[spec.RESCALE]
    if plan.steps & spec.CENTER:
        x = x - x[:, :1, :1, :1]  # exact for a flat image, whose rounding errors SCALE would magnify
        x = x - x.mean((1, 2, 3), True)
    if plan.steps & spec.SCALE:
        x = x / (x.square().mean((1, 2, 3), True).sqrt() + spec.STD_EPSILON)
    if mean is not None:
        x = x - mean[:, None, None]
    if std is not None:
        x = x / std[:, None, None]
    if plan.steps & spec.ERASE:
        area, ratio = values[spec.ERASE_AREA] * (size[0] * size[1]), values[spec.ERASE_LOG_RATIO].exp()
        rows = _erased(size[0], (area * ratio).sqrt(), values[spec.ERASE_Y]).mT
        columns = _erased(size[1], (area / ratio).sqrt(), values[spec.ERASE_X])
        x = torch.where((values[spec.ERASED] < 0) & rows & columns, table[spec.ERASE_VALUE], x)
    return x


def mix(x: Tensor, shares: Tensor, centres: Tensor | None) -> tuple[Tensor, Tensor]:
    other, share = x.roll(1, 0), shares[:, None, None, None]
    if centres is None:
        return torch.where(share == 1, x, (x * share + other * (1 - share)).to(x.dtype)), shares

    def covered(centre: Tensor, count: int) -> Tensor:
        first, last = (((centre + side * (1 - share).sqrt()) * count + 0.5).floor() for side in (-0.5, 0.5))
        pixels = torch.arange(count, device=x.device)
        return (pixels >= first) & (pixels < last)

    row, column = centres.T[..., None, None, None]
    pasted = covered(row, x.shape[2]).mT & covered(column, x.shape[3])
    return torch.where(pasted, other, x), 1 - pasted.mean((1, 2, 3), dtype=shares.dtype)
