"""BatchNorm layers."""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Module

from fastreg.fusion import table
from fastreg.fusion.matcher import Step, chain_of
from fastreg.nn.capture import StandIn, renamed
from fastreg.ops import route
from fastreg.ops.call import Call
from fastreg.ops.chain import Chain, Operands, Settings, chain_op, sync
from fastreg.torch_internals import BatchNormBase, check_sync_input


def _call(steps: tuple[Step, ...], group: int, backend: str) -> Call:
    return Call(Settings(chain_of(steps) or Chain(), group), backend)


_remembered_call = functools.lru_cache(maxsize=256)(_call)


class _KernelBatchNorm(StandIn, BatchNormBase):
    _torch_forward = renamed(BatchNormBase.forward, "_torch_forward")
    _run = table.norm_layer
    _check_input_dim: Any

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return self._torch_forward(input)
        self._check_input_dim(input)
        run = table.norm_layer(self)
        settings = (run.steps, self._group(input), route.requested)
        call = _call(*settings) if torch.compiler.is_dynamo_compiling() else _remembered_call(*settings)
        return chain_op.run(call, Operands(input, None, *run.state))

    def _group(self, input: Tensor) -> int:
        """The processes that share the batch's statistics, or 0 for this one alone."""
        return 0


class BatchNorm1d(_KernelBatchNorm, torch.nn.BatchNorm1d):
    """torch.nn.BatchNorm1d on fastreg's kernels."""


class BatchNorm2d(_KernelBatchNorm, torch.nn.BatchNorm2d):
    """torch.nn.BatchNorm2d on fastreg's kernels."""


class BatchNorm3d(_KernelBatchNorm, torch.nn.BatchNorm3d):
    """torch.nn.BatchNorm3d on fastreg's kernels."""


class SyncBatchNorm(_KernelBatchNorm):
    """torch.nn.SyncBatchNorm on fastreg's kernels, with one collective in each direction.

    It works on CPUs too. DistributedDataParallel refuses torch's class there, so this is not a subclass of it.
    """

    _check_input_dim = check_sync_input
    process_group: Any

    @functools.wraps(torch.nn.SyncBatchNorm.__init__, assigned=())  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.__dict__.update(vars(torch.nn.SyncBatchNorm(*args, **kwargs)))

    def __prepare_scriptable__(self) -> None:
        raise RuntimeError("SyncBatchNorm cannot be scripted")

    def _group(self, input: Tensor) -> int:
        if input.size(1) == 0:
            raise ValueError("SyncBatchNorm number of input channels should be non-zero")
        group = self.process_group
        if self.training and dist.is_available() and dist.is_initialized() and dist.get_world_size(group) > 1:
            return sync.key(group)
        return 0

    @classmethod
    def convert_sync_batchnorm(cls, module: Module, process_group: Any = None) -> Module:
        """As torch's, with this class in place of each BatchNorm."""
        converted = torch.nn.SyncBatchNorm.convert_sync_batchnorm(module, process_group)
        for layer in converted.modules():
            if type(layer) is torch.nn.SyncBatchNorm:
                layer.__class__ = SyncBatchNorm
        return converted
