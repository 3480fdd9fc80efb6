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
from fastreg.ops.chain import NormState, norm_chain, run_chain
from fastreg.ops.chain.sync import GroupExchange

_STATE = ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")


def _tensors(layer: _BatchNorm) -> tuple:
    """Five misses of Module's `__getattr__` would cost as much as a small layer's kernel."""
    if getattr(type(layer), "_stands_in_for", None) and not torch.compiler.is_compiling():  # so it has no properties
        attributes = layer.__dict__
        parameters, buffers = attributes["_parameters"], attributes["_buffers"]
        if attributes.keys().isdisjoint(_STATE):
            try:
                weight, bias = parameters["weight"], parameters["bias"]
                return weight, bias, buffers["running_mean"], buffers["running_var"], buffers["num_batches_tracked"]
            except KeyError:
                pass
    return layer.weight, layer.bias, layer.running_mean, layer.running_var, layer.num_batches_tracked


def norm_step(layer: _BatchNorm) -> tuple[tuple[str, float | None, float], NormState]:
    """Whose statistics the layer uses now ("batch" or "running"), its momentum and its eps; then the tensors that it
    reads or updates."""
    weight, bias, mean, var, batches = _tensors(layer)
    if not layer.training:
        norm, batches = "batch" if mean is None and var is None else "running", None
    elif layer.track_running_stats:
        norm = "batch"
    else:
        norm, mean, var, batches = "batch", None, None, None
    momentum = layer.momentum
    settings = (norm, None if momentum is None else float(momentum), float(layer.eps))
    return settings, NormState(weight, bias, mean, var, batches)


class _KernelBatchNorm(StandIn, _BatchNorm):
    _torch_forward = renamed(_BatchNorm.forward, "_torch_forward")

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return self._torch_forward(input)
        self._check_input_dim(input)
        settings, state = norm_step(self)
        return run_chain(norm_chain(*settings), input, None, state)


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
        settings, state = norm_step(self)
        return run_chain(norm_chain(*settings), input, None, state, exchange)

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
