"""BatchNorm layers."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from fastreg.fusion import table
from fastreg.nn.capture import StandIn
from fastreg.ops import memo, route
from fastreg.ops.chain import chain_op, kept_norm_call, norm_call
from fastreg.torch_internals import BatchNormBase, check_sync_input


class _KernelBatchNorm(StandIn, BatchNormBase):
    _check_input_dim: Any

    def forward(self, input: Tensor, mask: Tensor | None = None) -> Tensor:
        """`mask` is boolean, of the input's shape without the channels. Positions where it is False are left out of the
        statistics, and their output and gradient are zero.
        """
        self._check_input_dim(input)
        tracing = is_dynamo_compiling()
        step, state = table.batch_norm_now(self, tracing)
        group = table.process_group(self, input) if "process_group" in self.__dict__ else 0
        call = (norm_call if tracing else kept_norm_call)(step, 0, mask is not None, group, route.requested)
        inputs = input, None, None, *state, None, mask, None
        return (chain_op.bound_call(call, inputs) if tracing else memo.find(chain_op.bind, call, inputs)).run(inputs)

    def _traced(self, tracer: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Torch's class takes no mask, so a call with a mask is recorded by FX as a call of fastreg's layer."""
        given = dict(zip(("input", "mask"), args, strict=False), **kwargs)
        if given.get("mask") is None:
            return super()._traced(tracer, (given["input"],), {})
        return tracer.create_proxy("call_module", tracer.path_of_module(self), args, kwargs)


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

    @classmethod
    def convert_sync_batchnorm(cls, module: Module, process_group: Any = None) -> Module:
        """As torch's, with this class in place of each BatchNorm."""
        converted = torch.nn.SyncBatchNorm.convert_sync_batchnorm(module, process_group)
        for layer in converted.modules():
            if type(layer) is torch.nn.SyncBatchNorm:
                layer.__class__ = SyncBatchNorm
        return converted


table.LAYERS.update(dict.fromkeys((BatchNorm1d, BatchNorm2d, BatchNorm3d, SyncBatchNorm), table.norm_layer))
