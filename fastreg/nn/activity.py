"""Penalties on a layer's output, for sparse codes.

torch tells a layer neither which model it is part of nor when a pass begins, so the layers number their calls with a
shared clock. A call is open until `activity_loss` reads it or a backward pass frees its graph.
"""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy
from torch.nn import Module

from fastreg import torch_internals as internals
from fastreg.fusion.convert import refuse_scripting
from fastreg.nn import functional as F
from fastreg.ops.penalty import check_coefficients
from fastreg.ops.route import captured

KEPT_CALLS = 16  # a layer keeps its last calls' graphs alive; older ones last only as long as their outputs' graphs

_clock = 0  # counts the calls of all layers


@dataclass(eq=False)
class _Call:
    value: Tensor


def _no_calls() -> dict[str, Any]:
    return {"_open": {}, "_kept": [], "_constant": None, "_observed": None, "_closed": [], "_closed_at": -1}


class ActivityPenalty(Module):
    """Passes its input on, and records (l1 * sum(|x|) + l2 * sum(x^2)) / batch size for `fastreg.activity_loss`."""

    _is_impure = True  # for FX, which would remove a call whose result is not used
    __prepare_scriptable__ = refuse_scripting

    _open: dict[int, weakref.ref[_Call]]  # the open training calls that have a graph, by their `_clock` time
    _kept: list[_Call]
    _constant: _Call | None  # the sum of the training calls that have no graph
    _observed: _Call | None  # the last call, if it was in eval or without gradients
    _closed: list[_Call]
    _closed_at: int

    def __init__(self, l1: float = 0, l2: float = 0) -> None:
        super().__init__()
        check_coefficients(l1=l1, l2=l2)
        self.l1, self.l2 = l1, l2
        vars(self).update(_no_calls())

    def forward(self, input: Tensor) -> Tensor:
        if isinstance(input, Proxy):
            if self.training:  # record a call of this layer, so that training the traced module keeps the penalty
                return input.tracer.create_proxy("call_module", input.tracer.path_of_module(self), (input,), {})  # type: ignore[attr-defined, return-value]
        elif not captured():
            return self._record_call(input, F.activity_penalty(input, self.l1, self.l2))
        return input

    @internals.outside_graph
    def _record_call(self, input: Tensor, value: Tensor) -> Tensor:
        global _clock
        if internals.in_backward():  # checkpointing is repeating a call that has been counted
            return input.view_as(input)
        if internals.replica_parameters(self) is not None:
            raise RuntimeError("DataParallel would lose this ActivityPenalty: use DistributedDataParallel")
        if self.training and not internals.forward_mode_is_enabled() and not torch.is_inference_mode_enabled():
            raise RuntimeError("an ActivityPenalty gets no gradient inside a reentrant checkpoint: use_reentrant=False")
        _clock = time = _clock + 1
        call, learning = _Call(value), self._learning()
        self._closed, self._observed = [], None if learning else call
        if not value.requires_grad:
            if learning:
                self._constant = _Call(_total([self._constant, call])) if self._constant else call
            return input

        output = input.view_as(input)
        spend = partial(_spend, weakref.ref(self), weakref.ref(call), time)
        value.register_hook(spend)
        (output if input.is_leaf else input).register_hook(spend)  # a leaf would collect a hook from every step
        if learning:
            if self._lost():  # one dead entry is enough for `_read` to report the loss
                self._open = dict([next(iter(self._open.items()))])
            self._open[time], self._kept = weakref.ref(call), [*self._kept[1 - KEPT_CALLS :], call]
            output.grad_fn.metadata["activity penalty"] = call  # type: ignore[union-attr, index]
        return output

    def _learning(self) -> bool:
        return self.training and torch.is_grad_enabled()

    def _lost(self) -> bool:
        """Whether the oldest open call has been freed."""
        return bool(self._open) and next(iter(self._open.values()))() is None

    def _sum_is_due(self) -> bool:
        """Whether a read should return the sum of the training calls, and not a later evaluation call."""
        return bool(self._open or self._constant) and (self._observed is None or self._learning())

    def _close(self, calls: list[_Call]) -> None:
        if self._closed_at != _clock:
            self._closed, self._closed_at = [], _clock
        self._closed.extend(calls)

    def _read(self, for_training: bool) -> bool:
        """Closes the calls that `activity_loss` is to sum. Returns False if any of them had already been freed."""
        calls = [self._observed] if self._observed and not (for_training and self.training) else []
        whole = True
        if self._sum_is_due():
            calls = [call for reference in self._open.values() if (call := reference())]
            whole = len(calls) == len(self._open)
            calls += [self._constant] if self._constant else []
            self._open, self._kept, self._constant = {}, [], None
        self._observed = None
        if calls:
            self._close(calls)
        return whole

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | _no_calls()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | _no_calls())

    def extra_repr(self) -> str:
        return f"l1={self.l1}, l2={self.l2}"


@internals.outside_graph
def _spend(layer_ref: weakref.ref[ActivityPenalty], call_ref: weakref.ref[_Call], time: int, _: Tensor) -> None:
    """A gradient hook. Once backward frees a call's graph, it closes the call and keeps only its detached value."""
    layer, call = layer_ref(), call_ref()
    if layer is None or call is None or internals.backward_keeps_graph():
        return
    call.value = call.value.detach()
    if layer._open.pop(time, None):
        layer._close([call])
    while layer._lost():  # backward ran before any read of these freed calls, so drop them without an error
        del layer._open[next(iter(layer._open))]


def _total(calls: Iterable[_Call]) -> Tensor:
    values = [call.value for call in calls]
    return sum((value.to(values[0].device) for value in values[1:]), values[0].clone()) if values else torch.zeros(())


@internals.outside_graph
def activity_loss(model: Module) -> Tensor:
    """The sum of what the model's ActivityPenalty layers have recorded since it was last read; zero if there is none.

    Calls in training add up. In eval or without gradients, a layer counts its last call. Until there is a new call, a
    further read gives the same sum.
    """
    if any(getattr(layer, "original_name", None) == ActivityPenalty.__name__ for layer in model.modules()):
        raise TypeError("an ActivityPenalty records nothing in a traced model: train it before tracing")
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, ActivityPenalty)}
    for_training = any(layer._sum_is_due() for layer in layers.values())
    if lost := [name or "the model" for name, layer in layers.items() if not layer._read(for_training)]:
        for layer in layers.values():
            layer._closed = []
        raise RuntimeError(
            f"the ActivityPenalty {lost[0]} ran more than {KEPT_CALLS} times in training since the last activity_loss, "
            "and the graphs of outputs that were thrown away are gone: compute on with the layer's output, and run "
            "passes that are not for training in eval mode or under no_grad"
        )
    latest = max((layer._closed_at for layer in layers.values()), default=-1)
    return _total(call for layer in layers.values() if layer._closed_at == latest for call in layer._closed)
