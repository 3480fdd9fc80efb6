"""The augmentation kernels' steps in batched plain torch. They compute in the dtype of the random numbers."""

from typing import Any

import torch
from torch import Tensor

from fastreg.ops.augment import reference_policy as policy
from fastreg.ops.augment.reference_policy import blend, gray, pick
from fastreg.ops.augment.tables import uploaded
from fastreg_kernels import augment as spec
from fastreg_kernels.augment import Plan
from fastreg_kernels.noise import PHILOX_KEY_STEPS, PHILOX_MULTIPLIERS, PHILOX_ROUNDS

_WORD = 2**32 - 1


def philox(seed: Tensor, blocks: Tensor) -> Tensor:
    """The four 32-bit words of each of these blocks of the kernels' random stream. Products overflow int64, but
    wrapping keeps all their 64 bits.
    """
    multipliers, steps = (
        uploaded(pair, torch.int64, seed.device)[:, None] for pair in (PHILOX_MULTIPLIERS, PHILOX_KEY_STEPS)
    )
    rounds = torch.arange(PHILOX_ROUNDS, device=seed.device)[:, None, None]
    even, odd = (
        torch.stack((blocks & _WORD, blocks * 0)),
        torch.stack((blocks >> 32, blocks * 0)),
    )  # `even` holds words 0 and 2, and `odd` words 1 and 3
    for keys in torch.stack((seed, seed >> 32)).view(2, 1) + rounds * steps:
        products = (even * multipliers).flip(0)
        even, odd = (products >> 32 ^ odd ^ keys) & _WORD, products
    return torch.stack((even, odd & _WORD), 1).flatten(0, 1).T.contiguous()


def uniforms(seed: Tensor | None, count: int, device: torch.device) -> Tensor:
    """The kernels' [count, DRAWS] uniform numbers, or zeros for a pass that has no seed."""
    if seed is None:
        return torch.zeros(count, spec.DRAWS, dtype=torch.float32, device=device)
    words = philox(seed, torch.arange(count * spec.DRAW_BLOCKS, device=device))
    return (words >> 8).view(count, spec.DRAWS).float() * 2.0**-24


def normals(seed: Tensor, count: int, dtype: torch.dtype) -> Tensor:
    """The first `count` standard normals of the kernels' random stream."""
    a, b = philox(seed, torch.arange(-(-count // 4), device=seed.device)).to(dtype).view(-1, 2).T
    radius, angle = (-2 * ((a + 0.5) / 2**32).log()).sqrt(), 2 * torch.pi * b / 2**32
    return torch.stack((radius * angle.cos(), radius * angle.sin()), 1).flatten()[:count]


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


def fold(position: Tensor, size: int, fill: int, slack: Tensor) -> tuple[Tensor, Tensor]:
    """The position inside the image that the fill mode reads, and whether it lay outside."""
    outside = (position < -slack) | (position > size - 1 + slack)
    if fill == spec.FILL_REFLECT:
        position = size - 0.5 - ((position + 0.5).remainder(2 * size) - size).abs()
    elif fill == spec.FILL_WRAP:  # as in SciPy, and so in Keras, the first and the last pixel coincide
        period, nudge = max(size - 1, 1), torch.where(position < 0, -slack, slack)
        wrapped = position - ((position + nudge) / period).floor() * period
        position = torch.where(outside, wrapped, position)
    return position.clamp(0, size - 1), outside


def about_centre(values: Tensor, y: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """Zooms, shears, shifts and rotates positions that are measured from the input's centre."""
    y, x = y * values[spec.ZOOM_Y], x * values[spec.ZOOM_X]
    x = x - values[spec.SHEAR].sin() * y + values[spec.SHIFT_X]
    y = values[spec.SHEAR].cos() * y + values[spec.SHIFT_Y]
    sin, cos = values[spec.ANGLE].sin(), values[spec.ANGLE].cos()
    return sin * x + cos * y, cos * x - sin * y


def _warp(plan: Plan, table: Tensor, x: Tensor, values: Tensor, size: tuple[int, int], fill: Tensor | int) -> Tensor:
    height, width = x.shape[2:]
    rows, columns = (torch.arange(count, dtype=values.dtype, device=values.device) for count in size)
    rows = _axis(rows[:, None], plan.crop_height, height, values[spec.FLIP_Y], values[spec.CROP_Y])
    columns = _axis(columns, plan.crop_width, width, values[spec.FLIP_X], values[spec.CROP_X])
    rows, columns = about_centre(values, rows, columns)
    rows, beyond_rows = fold(rows + (height - 1) / 2, height, plan.fill, table[spec.SLACK])
    columns, beyond_columns = fold(columns + (width - 1) / 2, width, plan.fill, table[spec.SLACK])
    if plan.steps & spec.BILINEAR:
        top, left = rows.floor().clamp(max=max(height - 2, 0)), columns.floor().clamp(max=max(width - 2, 0))
        upper, lower = (pick(x, row, left).lerp(pick(x, row, left + 1), columns - left) for row in (top, top + 1))
        y = upper.lerp(lower, rows - top)
    else:
        y = pick(x, rows + (0.5 + table[spec.SLACK]), columns + (0.5 + table[spec.SLACK]))
    return torch.where(beyond_rows | beyond_columns, fill, y) if plan.fill == spec.FILL_CONSTANT else y


def _resize_rows(steps: int, x: Tensor, box: Tensor, flip: Tensor, count: int) -> Tensor:
    """Resizes and flips x along its height, to `count` rows. `box` is [N, 4]: (start, length, resized, skip)."""
    start, length, resized, skip = box.T[..., None, None]
    outputs = torch.arange(count, device=x.device)[:, None]
    centre = ((torch.where(flip[:, 0] < 0, count - 1 - outputs, outputs) + skip) * 4 + 2) * length
    if not steps & spec.BILINEAR:
        centre, reach, most = centre + 1, resized * 2, 1
    elif steps & spec.ANTIALIAS:
        reach, most = length.maximum(resized) * 4, max(-(-2 * x.shape[2] // count), 2)
    else:
        reach, most = resized * 4, 2
    taps = (centre - reach + resized * 2).clamp(min=0) // (resized * 4) + torch.arange(most, device=x.device)
    weights = torch.where(taps < length, reach - ((taps * 4 + 2) * resized - centre).abs(), 0).clamp(min=0)
    taps = torch.where(weights > 0, taps, taps[..., :1]) + start  # weightless taps might hit a NaN: move them
    taken = x.gather(2, taps.flatten(1)[:, None, :, None].expand(-1, x.shape[1], -1, x.shape[3]))
    if most == 1:
        return taken
    taken, shares = taken.unflatten(2, (count, most)), weights.to(x.dtype) / weights.sum(2, keepdim=True)
    # Summing differences from the first tap keeps a flat image exact.
    return taken[:, :, :, 0] + ((taken - taken[:, :, :, :1]) * shares[:, None, :, :, None]).sum(3)


def _resize(steps: int, x: Tensor | list[Tensor], values: Tensor, boxes: Tensor, size: tuple[int, int]) -> Tensor:
    if isinstance(x, list):
        return torch.cat([_resize(steps, x[n][None], values[:, n, None], boxes[n, None], size) for n in range(len(x))])
    x = _resize_rows(steps, x, boxes[:, 0], values[spec.FLIP_Y], size[0])
    return _resize_rows(steps, x.mT, boxes[:, 1], values[spec.FLIP_X], size[1]).mT


def _moved(
    plan: Plan, table: Tensor, x: Any, values: Tensor, size: tuple[int, int], boxes: Tensor | None, fill: Tensor | int
) -> Tensor:
    warps = plan.steps & spec.WARP
    if boxes is not None:
        # If a warp follows, it does the flips, so the resize must not.
        x = _resize(plan.steps, x, torch.zeros_like(values) if warps else values, boxes, size)
    return _warp(plan, table, x, values, size, fill) if warps else x


def _turn_hue(x: Tensor, turns: Tensor) -> Tensor:
    (red, green, blue), top = x.split(1, 1), x.amax(1, True)
    chroma = top - x.amin(1, True)
    rise = torch.where(top == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    sixths = torch.where(top == red, green - blue, rise) / torch.where(chroma > 0, chroma, 1) + 6 * turns
    away = ((sixths - torch.arange(0, 6, 2, device=x.device)[:, None, None] + 3).remainder(6) - 3).abs()
    return top - chroma * (away - 1).clamp(0, 1)


def _recolour(steps: int, table: Tensor, x: Tensor, values: Tensor) -> Tensor:
    if steps & spec.SHIFT_CHANNELS:
        x = (x + values[spec.CHANNEL_SHIFT]).clamp(x.amin((1, 2, 3), True), x.amax((1, 2, 3), True))
    if steps & spec.BRIGHTEN:
        x = blend(table, x, table[spec.BLACK], values[spec.BRIGHTNESS])
    if steps & spec.ADJUST_CONTRAST:
        x = blend(table, x, gray(x).mean((1, 2, 3), True), values[spec.CONTRAST])
    if steps & spec.SATURATE:
        x = blend(table, x, gray(x), torch.where(values[spec.GRAY] < 0, 0, values[spec.SATURATION]))
    if steps & spec.TURN_HUE:
        x = _turn_hue(x, values[spec.HUE])
    if steps & spec.FILTER:
        others = torch.arange(x.shape[1], device=x.device)[:, None, None] != values[spec.KEPT_CHANNEL]
        x = torch.where((values[spec.FILTERED] < 0) & others, table[spec.BLACK], x)
    return x


def _erased(count: int, length: Tensor, place: Tensor) -> Tensor:
    """A mask over `count` pixels that is true for one run of about `length`. `place`, in [0, 1), positions the run."""
    length = (length + 0.5).floor().clamp(1, count)
    pixels = torch.arange(count, device=length.device) - (place * (count - length + 1)).floor()
    return (pixels >= 0) & (pixels < length)


def augment(
    plan: Plan,
    table: Tensor,
    x: Any,
    mean: Tensor | None,
    std: Tensor | None,
    uniforms: Tensor,
    size: tuple[int, int],
    boxes: Tensor | None = None,
    operations: Tensor | None = None,
) -> Tensor:
    """Transforms x, a batch or a list of images, as the [N, DRAWS] uniform numbers decide."""
    table = table.to(uniforms.dtype)
    x = [image.to(table.dtype) for image in x] if isinstance(x, list) else x.to(table.dtype)
    values = draw(table, uniforms)
    x = _moved(plan, table, x, values, size, boxes, table[spec.CVAL])
    for operation in () if operations is None else policy.each(operations, table.dtype):
        x = policy.apply(table, x, operation, bool(plan.steps & spec.BILINEAR))
    x = _recolour(plan.steps, table, x, values) * table[spec.RESCALE]
    if plan.steps & spec.CENTER:
        x = x - x[:, :1, :1, :1]  # makes a flat image exactly zero; SCALE would magnify any rounding error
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


def follow(
    plan: Plan,
    table: Tensor,
    masks: Any,
    fill: int,
    values: Tensor,
    size: tuple[int, int],
    boxes: Tensor | None,
    operations: Tensor | None,
) -> Tensor:
    """Gives masks the geometry that `augment` gives their images. `plan` has no BILINEAR, and `values` are `draw`'s."""
    masks = _moved(plan, table, masks, values, size, boxes, fill)
    for operation in () if operations is None else policy.each(operations, table.dtype):
        moved = policy.move(masks, operation, fill, table[spec.SLACK], smooth=False)
        masks = torch.where(operation[spec.KIND] == spec.MOVE, moved, masks)
    return masks.clone(memory_format=torch.contiguous_format)


def mix(x: Tensor, shares: Tensor, centres: Tensor | None) -> tuple[Tensor, Tensor]:
    other, share = x.roll(1, 0), shares[:, None, None, None]
    blended = torch.where(share == 1, x, (x * share + other * (1 - share)).to(x.dtype))
    if centres is None:
        return blended, shares

    def covered(centre: Tensor, count: int) -> Tensor:
        first, last = (((centre + side * (1 - share).sqrt()) * count + 0.5).floor() for side in (-0.5, 0.5))
        pixels = torch.arange(count, device=x.device)
        return (pixels >= first) & (pixels < last)

    row, column = centres.T[..., None, None, None]
    pasted = covered(row, x.shape[2]).mT & covered(column, x.shape[3])
    kept = torch.where(centres[:, 0] < 0, shares, 1 - pasted.mean((1, 2, 3), dtype=shares.dtype))
    return torch.where(row < 0, blended, torch.where(pasted, other, x)), kept
