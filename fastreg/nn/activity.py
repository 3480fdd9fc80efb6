"""Penalties on a layer's output, for sparse codes."""

import itertools
import sys
import weakref
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy
from torch.nn import Module

from fastreg.nn import functional as F
from fastreg.ops.penalty import check_coefficients
from fastreg.torch_internals import exporting

_MODULE_CALL = Module.__call__.__code__
_serial_numbers = itertools.count()


@dataclass
class _Record:
    """A layer's penalty, summed over its calls in one forward pass."""

    root: int  # the id of the outermost module of that pass
    serial: int  # of the pass: later ones are higher
    value: Tensor


def _current_pass() -> tuple[int, int]:
    """The root and the serial number of the forward pass in progress.

    torch tells a layer neither which model it is part of nor when a pass begins. The outermost module call on the stack
    is both, so its frame is given a number that lasts as long as the call.
    """
    frame: FrameType | None = sys._getframe()
    outermost = None
    while frame:
        if frame.f_code is _MODULE_CALL:
            outermost = frame
        frame = frame.f_back
    variables: dict[str, Any] = outermost.f_locals if outermost else {"self": None}
    return id(variables["self"]), variables.setdefault("<fastreg pass>", next(_serial_numbers))


class ActivityPenalty(Module):
    """Passes its input on, and records (l1 * sum(|x|) + l2 * sum(x^2)) / batch size for `fastreg.activity_loss`."""

    _is_impure = True  # for FX, which would remove a call whose result is not used

    def __init__(self, l1: float = 0, l2: float = 0) -> None:
        super().__init__()
        check_coefficients(l1=l1, l2=l2)
        self.l1, self.l2 = l1, l2
        self._record: _Record | None = None

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            self._measure(input)
        return input

    def _measure(self, input: Tensor) -> None:
        if isinstance(input, Proxy):
            if self.training:  # the traced module keeps this layer, so that training it keeps its penalty
                input.tracer.create_proxy("call_module", input.tracer.path_of_module(self), (input,), {})  # type: ignore[attr-defined]
        elif not exporting() and not torch.jit.is_tracing():
            self._keep(F.activity_penalty(input, self.l1, self.l2))

    @torch._disable_dynamo
    def _keep(self, value: Tensor) -> None:
        if torch._C._current_graph_task_id() != -1:  # checkpointing is repeating a call that has been counted
            return
        if getattr(self, "_is_replica", False):
            raise RuntimeError("DataParallel would lose this ActivityPenalty: use DistributedDataParallel")
        if self.training and not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled():
            raise RuntimeError("an ActivityPenalty gets no gradient inside a reentrant checkpoint: use_reentrant=False")
        root, serial = _current_pass()
        if self._record and self._record.serial == serial:
            value = value + self._record.value
        self._record = _Record(root, serial, value)
        if value.requires_grad:
            value.register_hook(_Release(self._record))

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_record": None}

    def extra_repr(self) -> str:
        return f"l1={self.l1}, l2={self.l2}"


class _Release:
    """A gradient hook: once backward has used a record's graph, only its number is kept."""

    def __init__(self, record: _Record) -> None:
        self.record = weakref.ref(record)

    def __call__(self, _: Tensor) -> None:
        if record := self.record():
            record.value = record.value.detach()


@torch._disable_dynamo
def activity_loss(model: Module) -> Tensor:
    """The sum of what the model's ActivityPenalty layers recorded in the last forward pass; zero if there is none."""
    if any(getattr(layer, "original_name", None) == ActivityPenalty.__name__ for layer in model.modules()):
        raise TypeError("an ActivityPenalty records nothing in TorchScript: train the model before scripting it")
    records = [layer._record for layer in model.modules() if isinstance(layer, ActivityPenalty) and layer._record]
    # Parts of a model may be called one by one. Each such root counts with its own last pass.
    last = {record.root: record.serial for record in sorted(records, key=lambda record: record.serial)}
    values = [record.value for record in records if record.serial == last[record.root]]
    return sum((value.to(values[0].device) for value in values[1:]), values[0].clone()) if values else torch.zeros(())
