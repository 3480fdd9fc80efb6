"""Norms over the last axes."""

import torch
from torch import Tensor

from fastreg.nn import functional as F
from fastreg.nn.capture import StandIn


class LayerNorm(StandIn, torch.nn.LayerNorm):
    """torch.nn.LayerNorm on fastreg's kernels."""

    def forward(self, input: Tensor) -> Tensor:
        return F.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(StandIn, torch.nn.RMSNorm):
    """torch.nn.RMSNorm on fastreg's kernels."""

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.normalized_shape, self.weight, self.eps)
