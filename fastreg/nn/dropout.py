"""Dropout and noise layers."""

import abc

import torch
from torch import Tensor
from torch.fx import Proxy

from fastreg.fusion import table
from fastreg.fusion.matcher import Run
from fastreg.nn import functional as F
from fastreg.nn.capture import StandIn, while_training


class _Noise(torch.nn.Module):
    """A layer that torch lacks. FX records its ops, and they follow the traced module's mode."""

    @abc.abstractmethod
    def _perturb(self, input: Tensor, training: bool) -> Tensor: ...

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102  # TorchScript skips a block only under this bare test
            if isinstance(input, Proxy):
                return while_training(self, input, self._perturb)
        return self._perturb(input, self.training)


class Dropout(StandIn, torch.nn.Dropout):
    """torch.nn.Dropout, with no stored mask."""

    def forward(self, input: Tensor) -> Tensor:
        return F.dropout(input, self.p, self.training, self.inplace)

    def _run(self) -> Run | str:
        return table.noise("dropout", self.p, self.training, self.inplace)


class GaussianNoise(_Noise):
    """Adds N(0, std^2) noise in training."""

    def __init__(self, std: float) -> None:
        super().__init__()
        F.check_std(std)
        self.std = std

    def _perturb(self, input: Tensor, training: bool) -> Tensor:
        return F.gaussian_noise(input, float(self.std), training)

    def _run(self) -> Run | str:
        return table.noise("gaussian_noise", self.std, self.training)

    def extra_repr(self) -> str:
        return f"std={self.std}"


class AlphaDropout(StandIn, torch.nn.AlphaDropout):
    """torch.nn.AlphaDropout, with no stored mask. Like torch's, it ignores `inplace`."""

    def forward(self, input: Tensor) -> Tensor:
        return F.alpha_dropout(input, self.p, self.training)

    def _run(self) -> Run | str:
        return table.noise("alpha_dropout", self.p, self.training)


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

    def _run(self) -> Run | str:
        return table.noise("gaussian_dropout", self.p, self.training)

    def extra_repr(self) -> str:
        return f"p={self.p}"


class DropPath(_Noise):
    """Drops whole samples of a residual branch in training."""

    def __init__(self, p: float) -> None:
        super().__init__()
        F.check_probability(p)
        self.p = p

    def _perturb(self, input: Tensor, training: bool) -> Tensor:
        return F.drop_path(input, float(self.p), training)

    def extra_repr(self) -> str:
        return f"p={self.p}"


class DropBlock2d(_Noise):
    """Drops squares of each feature map in training."""

    def __init__(self, p: float, block_size: int) -> None:
        super().__init__()
        F.check_probability(p)
        F.check_block_size(block_size)
        self.p, self.block_size = p, block_size

    def _perturb(self, input: Tensor, training: bool) -> Tensor:
        return F.drop_block2d(input, float(self.p), self.block_size, training)

    def extra_repr(self) -> str:
        return f"p={self.p}, block_size={self.block_size}"
