"""Norms over each sample's groups of channels."""

import torch
from torch import Tensor

from fastreg.fusion import table
from fastreg.nn import functional as F
from fastreg.nn.capture import StandIn
from fastreg.torch_internals import InstanceNormBase


class GroupNorm(StandIn, torch.nn.GroupNorm):
    """torch.nn.GroupNorm on fastreg's kernels."""

    def forward(self, input: Tensor) -> Tensor:
        return F.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)


class _KernelInstanceNorm(StandIn, InstanceNormBase):
    def forward(self, input: Tensor) -> Tensor:
        batch = table.norm_input(self, input) if isinstance(input, Tensor) else None
        if batch is None:  # torch's forward raises the errors and warnings, and handles an unbatched input
            return InstanceNormBase.forward(self, input)
        y = F.instance_norm(batch, *table.instance_norm_arguments(self))
        # Torch's result is a view. An in-place activation on one gets its gradient in the view's layout, and would
        # otherwise be ten times slower on a channels-last gradient. The compile backend fuses that activation instead.
        return y if batch is input or torch.compiler.is_dynamo_compiling() else y.view_as(y)


class InstanceNorm1d(_KernelInstanceNorm, torch.nn.InstanceNorm1d):
    """torch.nn.InstanceNorm1d on fastreg's kernels."""


class InstanceNorm2d(_KernelInstanceNorm, torch.nn.InstanceNorm2d):
    """torch.nn.InstanceNorm2d on fastreg's kernels."""


class InstanceNorm3d(_KernelInstanceNorm, torch.nn.InstanceNorm3d):
    """torch.nn.InstanceNorm3d on fastreg's kernels."""


table.LAYERS[GroupNorm] = table.group_norm_layer
table.LAYERS.update(dict.fromkeys((InstanceNorm1d, InstanceNorm2d, InstanceNorm3d), table.instance_norm_layer))
