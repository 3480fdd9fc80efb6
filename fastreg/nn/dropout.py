"""Dropout and noise layers."""

import abc
import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy

from fastreg.fusion import table
from fastreg.fusion.convert import refuse_scripting
from fastreg.nn import functional as F
from fastreg.nn.capture import StandIn, while_training
from fastreg.ops.dropout import perturb


class _Noise(torch.nn.Module):
    """A layer that torch lacks. FX records its ops, and they follow the traced module's mode."""

    __prepare_scriptable__ = refuse_scripting

    @abc.abstractmethod
    def _perturb(self, input: Tensor, training: bool) -> Tensor: ...

    def forward(self, input: Tensor) -> Tensor:
        if isinstance(input, Proxy):
            return while_training(self, input, self._perturb)
        return self._perturb(input, self.training)


class Dropout(StandIn, torch.nn.Dropout):
    """torch.nn.Dropout, with no stored mask."""

    def forward(self, input: Tensor) -> Tensor:
        if type(input) is Tensor and self.training and 0 < self.p <= 1:  # a fast path for the usual call
            return perturb(input, "dropout", float(self.p), self.inplace)
        return F.dropout(input, self.p, self.training, self.inplace)


class GaussianNoise(_Noise):
    """Adds N(0, std^2) noise in training."""

    def __init__(self, std: float) -> None:
        super().__init__()
        F.check_std(std)
        self.std = std

    def _perturb(self, input: Tensor, training: bool) -> Tensor:
        return F.gaussian_noise(input, float(self.std), training)

    def extra_repr(self) -> str:
        return f"std={self.std}"


class AlphaDropout(StandIn, torch.nn.AlphaDropout):
    """torch.nn.AlphaDropout, with no stored mask. Like torch's, it ignores `inplace`."""

    def forward(self, input: Tensor) -> Tensor:
        return F.alpha_dropout(input, self.p, self.training)


class FeatureAlphaDropout(StandIn, torch.nn.FeatureAlphaDropout):
    """torch.nn.FeatureAlphaDropout on fastreg's kernels. Like torch's, it ignores `inplace`."""

    def forward(self, input: Tensor) -> Tensor:
        return F.feature_alpha_dropout(input, self.p, self.training)


class Dropout1d(StandIn, torch.nn.Dropout1d):
    """torch.nn.Dropout1d on fastreg's kernels."""

    def forward(self, input: Tensor) -> Tensor:
        return F.dropout1d(input, self.p, self.training, self.inplace)


class Dropout2d(StandIn, torch.nn.Dropout2d):
    """torch.nn.Dropout2d on fastreg's kernels."""

    def forward(self, input: Tensor) -> Tensor:
        return F.dropout2d(input, self.p, self.training, self.inplace)


class Dropout3d(StandIn, torch.nn.Dropout3d):
    """torch.nn.Dropout3d on fastreg's kernels."""

    def forward(self, input: Tensor) -> Tensor:
        return F.dropout3d(input, self.p, self.training, self.inplace)


class GaussianDropout(_Noise):
    """Multiplies by N(1, p / (1 - p)) noise in training."""

    def __init__(self, p: float) -> None:
        super().__init__()
        F.check_gaussian_probability(p)
        self.p = p

    def _perturb(self, input: Tensor, training: bool) -> Tensor:
        return F.gaussian_dropout(input, float(self.p), training)

    def extra_repr(self) -> str:
        return f"p={self.p}"


class _Dropping(_Noise):
    """A layer whose rate `p` can also be given and set as `drop_prob`, which is timm's name for it."""

    _defaults: Any  # the options' defaults, which fill in what an older pickle lacks

    def __init__(self, p: float | None, drop_prob: float | None, default: float) -> None:
        super().__init__()
        if p is not None and drop_prob is not None:
            raise TypeError("p and drop_prob are the same argument: give one of them")
        self.p = p if p is not None else default if drop_prob is None else drop_prob
        F.check_probability(self.p)

    @property
    def drop_prob(self) -> float:
        return self.p

    @drop_prob.setter
    def drop_prob(self, p: float) -> None:
        self.p = p

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(self._defaults | state)

    def extra_repr(self) -> str:
        changed = [name for name, default in self._defaults.items() if getattr(self, name) != default]
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in ("p", *changed))


class DropPath(_Dropping):
    """Drops whole samples of a residual branch in training, or with `mode="batch"` all of them or none.

    It takes the arguments of timm's DropPath, and those of torchvision's StochasticDepth, whose second argument is the
    mode.
    """

    _defaults = {"scale_by_keep": True, "mode": "row"}

    def __init__(
        self,
        p: float | None = None,
        scale_by_keep: bool | str = True,
        *,
        mode: str = "row",
        drop_prob: float | None = None,
    ) -> None:
        super().__init__(p, drop_prob, 0.0)
        if isinstance(scale_by_keep, str):
            mode = scale_by_keep
        if mode not in ("row", "batch"):
            raise ValueError(f"mode has to be 'row' or 'batch', but got {mode!r}")
        self.scale_by_keep, self.mode = bool(scale_by_keep), mode  # True if it was given a mode

    def _perturb(self, input: Tensor, training: bool) -> Tensor:
        return drop_samples(input, self.p, training, self.scale_by_keep, self.mode)


def drop_samples(input: Tensor, p: float, training: bool, scale_by_keep: bool, mode: str) -> Tensor:
    """The forward pass of `DropPath`, and of timm's and torchvision's layers once they are converted."""
    if mode == "batch" and training and p > 0:
        return drop_samples(input.unsqueeze(0), p, training, scale_by_keep, "row").squeeze(0)
    if scale_by_keep or not training or p == 0:
        return F.drop_path(input, float(p), training)
    kept = F.drop_path(input.new_ones(input.shape[:1]), float(p)) != 0
    return (input.transpose(0, -1) * kept).transpose(0, -1)


class DropBlock2d(_Dropping):
    """Drops squares of each feature map in training.

    It takes torchvision's arguments, and timm's by keyword. Channels share their squares if `couple_channels` says so,
    or by default, as in timm, if the rate is given as `drop_prob`.
    """

    _defaults = {
        "block_size": None,
        "inplace": False,
        "eps": 1e-6,
        "gamma_scale": 1.0,
        "with_noise": False,
        "couple_channels": False,
        "scale_by_keep": True,
    }

    def __init__(
        self,
        p: float | None = None,
        block_size: int = 7,
        inplace: bool = False,
        eps: float = 1e-6,
        *,
        drop_prob: float | None = None,
        gamma_scale: float = 1.0,
        with_noise: bool = False,
        couple_channels: bool | None = None,
        scale_by_keep: bool = True,
    ) -> None:
        super().__init__(p, drop_prob, 0.1)
        F.check_block_size(block_size)
        if not isinstance(inplace, bool):
            raise TypeError(f"inplace has to be a bool, but got {inplace!r}: give timm's gamma_scale by keyword")
        if not 0 <= eps < math.inf:
            raise ValueError(f"eps has to be finite and non-negative, but got {eps}")
        if not (gamma_scale >= 0 and gamma_scale * self.p <= 1):
            raise ValueError(f"gamma_scale times p has to be between 0 and 1, but got {gamma_scale} times {self.p}")
        self.block_size, self.inplace, self.eps, self.gamma_scale = block_size, inplace, float(eps), float(gamma_scale)
        self.with_noise, self.scale_by_keep = bool(with_noise), bool(scale_by_keep)
        self.couple_channels = drop_prob is not None if couple_channels is None else bool(couple_channels)

    def _perturb(self, input: Tensor, training: bool) -> Tensor:
        p = float(self.p) * self.gamma_scale
        if not training or p == 0:
            return F.drop_block2d(input, p, self.block_size, False)
        # The kernel has no eps, and the default one changes its scale by a millionth at most.
        if self.scale_by_keep and self.eps <= 1e-6 and not (self.with_noise or self.couple_channels):
            output = F.drop_block2d(input, p, self.block_size)
        else:
            output = self._mask_and_fill(input, p)
        return input.copy_(output) if self.inplace else output

    def _mask_and_fill(self, input: Tensor, p: float) -> Tensor:
        ones = torch.ones_like(input[:, :1] if self.couple_channels else input, dtype=torch.float32)
        kept = F.drop_block2d(ones, p, self.block_size) != 0
        if self.with_noise:
            return torch.where(kept, input, F.gaussian_noise(torch.zeros_like(ones), 1.0).to(input.dtype))
        if not self.scale_by_keep:
            return input * kept
        survivors = kept.sum().clamp(min=1).to(torch.promote_types(input.dtype, torch.float32))
        return (input * (kept * (kept.numel() / (survivors + self.eps)))).to(input.dtype)


table.LAYERS[Dropout] = lambda layer: table.noise("dropout", layer.p, layer.training, layer.inplace)
table.LAYERS[AlphaDropout] = lambda layer: table.noise("alpha_dropout", layer.p, layer.training)
table.LAYERS[GaussianNoise] = lambda layer: table.noise("gaussian_noise", layer.std, layer.training)
table.LAYERS[GaussianDropout] = lambda layer: table.noise("gaussian_dropout", layer.p, layer.training)
