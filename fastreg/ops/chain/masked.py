"""BatchNorm over the positions that a mask keeps, in plain torch. No branch reads a value."""

import torch
import torch.nn.functional as F
from torch import Tensor


def along_channels(x: Tensor, mask: Tensor) -> Tensor:
    """The mask, checked, with an axis for x's channels."""
    if mask.dtype != torch.bool:
        raise TypeError(f"mask has to be a boolean tensor that is True at the positions to keep, but got {mask.dtype}")
    expected = list(x.shape[:1]) + list(x.shape[2:])
    if list(mask.shape) != expected:
        raise ValueError(f"mask needs the input's shape without the channels, {expected}, but got {list(mask.shape)}")
    if mask.device != x.device:
        raise ValueError(f"mask is on {mask.device}, but the input is on {x.device}")
    return mask.unsqueeze(1)


def check_vectors(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor | None, var: Tensor | None, eps: float
) -> None:
    """Raise what torch's BatchNorm raises in training for these sizes and dtypes."""
    mean, var = None if mean is None else mean.clone(), None if var is None else var.clone()
    F.batch_norm(x.new_zeros((2, x.size(1))), mean, var, weight, bias, True, 0.0, eps)


def update_running(
    running_mean: Tensor | None,
    running_var: Tensor | None,
    batches: Tensor | None,
    momentum: float | None,
    mean: Tensor,
    var: Tensor,
    count: Tensor,
) -> None:
    """Count the batch, and move towards the mean and biased variance of `count` values if there are two or more."""
    if batches is not None:
        batches.add_(1)
    if running_mean is not None and running_var is not None:
        share = mean.new_full((), 0.0 if momentum is None else momentum)
        if momentum is None and batches is not None:
            share = 1 / batches.to(mean.dtype)
        for running, value in ((running_mean, mean), (running_var, var * count / (count - 1))):
            old = running.to(value.dtype)
            running.copy_(torch.where(count > 1, (1 - share) * old + share * value, old))


def batch_norm(
    x: Tensor,
    mask: Tensor,
    mean: Tensor | None,
    var: Tensor | None,
    batches: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float | None,
    eps: float,
) -> Tensor:
    kept = along_channels(x, mask)
    x = torch.where(kept, x, 0)
    if not training:
        return torch.where(kept, F.batch_norm(x, mean, var, weight, bias, False, 0.0, eps), 0)
    check_vectors(x, weight, bias, mean, var, eps)
    axes, shape = [0] + list(range(2, x.dim())), [-1] + [1] * (x.dim() - 2)
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    count = mask.sum().to(wide.dtype)
    share = 1 / count.clamp(min=1)
    centre = (wide.sum(axes) * share).detach()
    centred = torch.where(kept, wide - centre.view(shape), 0)
    rest = centred.sum(axes) * share  # what the rounding of a large mean has left
    centred = torch.where(kept, centred - rest.view(shape), 0)
    variance = centred.square().sum(axes) * share
    scale = (variance + eps).rsqrt()
    y = centred * (scale if weight is None else scale * weight).view(shape)
    if bias is not None:
        y = y + bias.view(shape)
    update_running(mean, var, batches, momentum, (centre + rest).detach(), variance.detach(), count)
    return torch.where(kept, y, 0).to(x.dtype)
