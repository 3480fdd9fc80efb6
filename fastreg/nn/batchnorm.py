"""BatchNorm layers."""

import sys
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Module
from torch.nn.modules.batchnorm import _BatchNorm

from fastreg.nn.capture import StandIn, renamed
from fastreg.ops.chain import Chain, NormState, run_chain
from fastreg.ops.chain.sync import GroupExchange


def norm_step(layer: _BatchNorm) -> tuple[str, NormState]:
    """Whose statistics the layer uses now ("batch" or "running"), and the tensors that it reads or updates."""
    if layer.training and not layer.track_running_stats:
        return "batch", NormState(layer.weight, layer.bias)
    mean, var = layer.running_mean, layer.running_var
    if layer.training:
        return "batch", NormState(layer.weight, layer.bias, mean, var, layer.num_batches_tracked)
    return "batch" if mean is None and var is None else "running", NormState(layer.weight, layer.bias, mean, var)


class _KernelBatchNorm(StandIn, _BatchNorm):
    _torch_forward = renamed(_BatchNorm.forward, "_torch_forward")

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return self._torch_forward(input)
        self._check_input_dim(input)
        norm, state = norm_step(self)
        return run_chain(Chain(norm=norm, momentum=self.momentum, eps=self.eps), input, None, state)


class BatchNorm1d(_KernelBatchNorm, torch.nn.BatchNorm1d):
    """torch.nn.BatchNorm1d on fastreg's kernels."""


class BatchNorm2d(_KernelBatchNorm, torch.nn.BatchNorm2d):
    """torch.nn.BatchNorm2d on fastreg's kernels."""


class BatchNorm3d(_KernelBatchNorm, torch.nn.BatchNorm3d):
    """torch.nn.BatchNorm3d on fastreg's kernels."""


class SyncBatchNorm(StandIn, torch.nn.SyncBatchNorm):
    """torch.nn.SyncBatchNorm on fastreg's kernels, for CPUs too, with one collective in each direction."""

    def forward(self, input: Tensor) -> Tensor:
        exchange = self._exchange(input)
        norm, state = norm_step(self)
        return run_chain(Chain(norm=norm, momentum=self.momentum, eps=self.eps), input, None, state, exchange)

    def _exchange(self, input: Tensor) -> GroupExchange | None:
        """Check the input, and give what joins its statistics to those of other processes, if there are any."""
        self._check_input_dim(input)
        self._check_non_zero_input_channels(input)
        group = self.process_group
        if self.training and dist.is_available() and dist.is_initialized() and dist.get_world_size(group) > 1:
            return GroupExchange(group, input.numel() // input.shape[1])
        return None

    @classmethod
    def convert_sync_batchnorm(cls, module: Module, process_group: Any = None) -> Module:
        """As torch's, with this class in place of each BatchNorm."""
        converted = super().convert_sync_batchnorm(module, process_group)  # comes back here for each child
        if type(converted) is torch.nn.SyncBatchNorm:
            converted.__class__ = SyncBatchNorm
        return converted

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, Module]]:
        """DistributedDataParallel refuses a CPU model with a SyncBatchNorm in it. That check does not get this one."""
        if not torch.compiler.is_compiling():
            caller: Any = sys._getframe()
            while caller and caller.f_code.co_name in ("named_modules", "modules"):
                caller = caller.f_back
            if caller and caller.f_code.co_name == "_passing_sync_batchnorm_handle":
                return iter(())
        return super().named_modules(*args, **kwargs)
