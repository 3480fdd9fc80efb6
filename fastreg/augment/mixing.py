"""MixUp and CutMix: each image of a batch is mixed with the one before it, and so is its label."""

from typing import Any

import torch
from torch import Tensor

from fastreg.augment import checks
from fastreg.ops.augment import draw_mixes, mix

_OPTIONS = {
    "num_classes": checks.number(1, whole=True),
    "alpha": checks.number(1e-6),
    "p": checks.probability,
    "data_format": checks.data_format,
}


class _Mixer(torch.nn.Module):
    _cuts: bool

    def __init__(
        self, num_classes: int, alpha: float = 1.0, p: float = 1.0, *, data_format: str = "channels_first"
    ) -> None:
        super().__init__()
        self.num_classes, self.alpha, self.p, self.data_format = num_classes, alpha, p, data_format

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, _OPTIONS[name](name, value) if name in _OPTIONS else value)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in _OPTIONS)

    def forward(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """The mixed images and their [N, num_classes] class probabilities. In eval mode nothing is mixed.

        `labels` are N class indices, or [N, num_classes] probabilities. uint8 images come back as float32.
        """
        x = checks.channels_first(images, self.data_format)
        checks.image_shape(*x.shape[1:])
        dtype = torch.float64 if x.dtype == torch.float64 else torch.float32
        targets = self._probabilities(labels, x, dtype)
        x = x.float() if x.dtype == torch.uint8 else x
        if self.training and self.p:
            draws = draw_mixes(x.shape[0], self.alpha, self.p, x.device).to(dtype)
            x, kept = mix(x, draws[:, 0].clone(), draws[:, 1:].clone() if self._cuts else None)
            targets = targets.roll(1, 0).lerp(targets, kept[:, None])
        return checks.as_given(x, self.data_format), targets

    def _probabilities(self, labels: Tensor, x: Tensor, dtype: torch.dtype) -> Tensor:
        if not isinstance(labels, Tensor):
            raise TypeError(f"labels has to be a tensor, but got {type(labels).__name__}")
        if labels.shape == (x.shape[0], self.num_classes):
            return labels.to(x.device, dtype)
        if labels.shape != x.shape[:1]:
            shapes = f"[{x.shape[0]}] or [{x.shape[0]}, {self.num_classes}]"
            raise ValueError(f"labels has to have shape {shapes}, but has {list(labels.shape)}")
        classes = checks.positions("labels", labels, self.num_classes, x.device)
        return x.new_zeros(x.shape[0], self.num_classes, dtype=dtype).scatter_(1, classes[:, None], 1)


class MixUp(_Mixer):
    """With probability p, blends an image with another, by a weight from Beta(alpha, alpha) (Zhang et al. 2018)."""

    _cuts = False


class CutMix(_Mixer):
    """With probability p, pastes a box of another image on an image (Yun et al. 2019).

    The box's share of the area is drawn from Beta(alpha, alpha) and its centre is uniform. The labels are mixed by the
    area that remains of it inside the image.
    """

    _cuts = True
