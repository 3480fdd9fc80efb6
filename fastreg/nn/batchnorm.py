"""BatchNorm layers."""

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from fastreg.ops.chain import Chain, NormState, run_chain


def norm_step(layer: _BatchNorm) -> tuple[str, NormState]:
    """Whose statistics the layer uses now ("batch" or "running"), and the tensors that it reads or updates."""
    if layer.training and not layer.track_running_stats:
        return "batch", NormState(layer.weight, layer.bias)
    mean, var = layer.running_mean, layer.running_var
    if layer.training:
        return "batch", NormState(layer.weight, layer.bias, mean, var, layer.num_batches_tracked)
    return "batch" if mean is None and var is None else "running", NormState(layer.weight, layer.bias, mean, var)


class _KernelBatchNorm(_BatchNorm):
    def forward(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        norm, state = norm_step(self)
        return run_chain(Chain(norm=norm, momentum=self.momentum, eps=self.eps), input, None, state)


class BatchNorm1d(_KernelBatchNorm, torch.nn.BatchNorm1d):
    """torch.nn.BatchNorm1d on fastreg's kernels."""


class BatchNorm2d(_KernelBatchNorm, torch.nn.BatchNorm2d):
    """torch.nn.BatchNorm2d on fastreg's kernels."""


class BatchNorm3d(_KernelBatchNorm, torch.nn.BatchNorm3d):
    """torch.nn.BatchNorm3d on fastreg's kernels."""
