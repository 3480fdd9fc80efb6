"""Watches or changes the plans of one thread's ops, for `explain` and `compare`. Other threads run as ever."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch

from fastreg.ops import op, route
from fastreg.ops.attention import attention_op
from fastreg.ops.call import Call
from fastreg.ops.chain import Chain, chain_op
from fastreg.ops.depthwise import Depthwise, depthwise_op
from fastreg.ops.dropout import Noise
from fastreg.ops.masking import Blocks
from fastreg.ops.op import Plan
from fastreg.ops.rows import rows_op
from fastreg.torch_internals import uncompiled

Change = Callable[[Callable[[Call], Plan], Call], Plan]  # from what would plan a call, and the call

WEIGHT_NOISE = ("weight_noise",)

_recall = op._recall  # every eager call of an op gets its plan from here
_changes: dict[int, Change] = {}  # by thread
_lock = threading.Lock()


@uncompiled
def _recall_changed(decide: Any, call: Call, t: Any) -> Plan:
    change = _changes.get(threading.get_ident())
    # A backward pass or a draw is routed already, and a compiler's trace computes nothing.
    if change is None or call.shape is not None or route.is_traced(t[0]):
        return _recall(decide, call, t)
    return change(lambda call: _recall(decide, call, t), call)


def _install(change: Change | None) -> None:
    with _lock:
        if change is None:
            del _changes[threading.get_ident()]
        else:
            _changes[threading.get_ident()] = change
        op._recall = _recall_changed if _changes else _recall  # type: ignore[assignment]
        route.plans_are_watched = bool(_changes)


@contextmanager
def _replanned(change: Change) -> Iterator[None]:
    outer = _changes.get(threading.get_ident())
    _install(change)
    try:
        with torch.autograd.set_multithreading_enabled(False):  # or a GPU would recompute checkpoints in another thread
            yield
    finally:
        _install(outer)


def in_torch() -> AbstractContextManager[None]:
    """`backend("torch")`, for this thread alone."""
    return _replanned(lambda plan, call: plan(call._replace(backend="torch")))


def with_torchs_arithmetic() -> AbstractContextManager[None]:
    """Inside, attention and chains are torch's ops on the kernels' random numbers."""

    def change(plan_for: Callable[[Call], Plan], call: Call) -> Plan:
        plan = plan_for(call)
        for each in (attention_op, chain_op):
            if isinstance(call.settings, each.Settings):
                return plan._replace(run=partial(each.reference, call._replace(backend=plan.backend)))
        return plan

    return _replanned(change)


class Seen(NamedTuple):
    steps: tuple[str, ...]
    backend: str  # what does the arithmetic
    reason: str  # why, if that is torch


def _norm_name(chain: Chain) -> str:
    if chain.norm == "group":
        return "group_norm" if chain.groups else "instance_norm"
    return "masked_batch_norm" if chain.masked else "batch_norm"


def steps_of(settings: Any) -> tuple[str, ...]:
    """The names of an op's steps, or none if it is no part of a model."""
    steps: tuple[Any, ...] = ()
    if isinstance(settings, chain_op.Settings):
        return steps_of(settings.chain)
    if isinstance(settings, depthwise_op.Settings):
        return steps_of(settings.depthwise)
    if isinstance(settings, Depthwise):
        steps = *steps_of(settings.head()), "depthwise", *steps_of(settings.tail())
    elif isinstance(chain := settings, Chain):
        steps = chain.pre, chain.norm and _norm_name(chain), chain.drop_path and "drop_path", chain.residual and "add"
        steps += chain.post, chain.noise, chain.window and "max_pool"
    elif isinstance(settings, attention_op.Settings):
        steps = "attention", settings.p and "dropout"
    elif isinstance(settings, rows_op.Settings):
        steps = settings.rows.noise, settings.residual and "add", f"{settings.rows.norm}_norm"
    elif isinstance(settings, Noise):
        steps = ((settings.kind, "drop_path", f"channel_{settings.kind}")[settings.axes],)
    elif isinstance(settings, Blocks):
        steps = ("drop_block",)
    return tuple(filter(None, steps))


class Watch:
    """Tells `see` of each op that runs, but not of those that it calls in turn."""

    def __init__(self, see: Callable[[Seen], None]) -> None:
        self.see, self.in_op = see, False

    def on(self) -> AbstractContextManager[None]:
        return _replanned(self._change)

    def _change(self, plan_for: Callable[[Call], Plan], call: Call) -> Plan:
        plan, steps = plan_for(call), steps_of(call.settings)
        if self.in_op or not steps:
            return plan

        @uncompiled
        def run(t: Any) -> Any:
            on_weights = steps == ("gaussian_noise",) and isinstance(t[0], torch.nn.Parameter)
            backend = "torch" if plan.reason else plan.backend
            self.see(Seen(WEIGHT_NOISE if on_weights else steps, backend, plan.reason or ""))
            self.in_op = True
            try:
                return plan.run(t)
            finally:
                self.in_op = False

        return plan._replace(run=run)
