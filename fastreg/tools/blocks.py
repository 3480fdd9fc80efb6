"""How `explain` and `compare` follow attention and the norms over rows, which layers call from deep in their code."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch.nn import Module

from fastreg.ops.attention import attention_op
from fastreg.ops.call import Call
from fastreg.ops.op import Op, Plan
from fastreg.ops.rows import rows_op
from fastreg.tools import huggingface

Seen = tuple[tuple[str, ...], str, str]  # a call's steps, what does its arithmetic, and why if that is torch

TORCHS_ATTENTION = (("attention",), "torch", "torch's function is as fast here, or the call is not for the kernel")


def is_attention(layer: Module) -> bool:
    """Whether `convert` sends the layer to attention's kernel."""
    return type(layer) == torch.nn.MultiheadAttention or huggingface.attends(layer)  # noqa: E721


@contextmanager
def _replanned(op: Op, change: Callable[[Call, Plan], Plan]) -> Iterator[None]:
    """In this thread, the plans of the op's eager calls pass through `change`."""
    thread, attributes, original = threading.get_ident(), vars(op), op.run
    outer = {"run": original} if "run" in attributes else {}

    def run(call: Call, t: Any, inplace: bool = False) -> Any:
        if torch.compiler.is_compiling() or threading.get_ident() != thread or call.shape is not None:
            return original(call, t, inplace)
        return change(call, op.plan(call, t, inplace)).run(t)

    attributes["run"] = run
    try:
        yield
    finally:
        attributes.pop("run", None)
        attributes.update(outer)


def _steps(settings: Any) -> tuple[str, ...]:
    if isinstance(settings, attention_op.Settings):
        return ("attention", "dropout") if settings.p else ("attention",)
    return tuple(filter(None, (settings.rows.noise, "add" * settings.residual, f"{settings.rows.norm}_norm")))


@contextmanager
def watched(see: Callable[[Seen], None]) -> Iterator[None]:
    def tell(call: Call, plan: Plan) -> Plan:
        see((_steps(call.settings), "torch" if plan.reason else plan.backend, plan.reason or ""))
        return plan

    with _replanned(attention_op, tell), _replanned(rows_op, tell):
        yield


def attention_in_torch() -> AbstractContextManager[None]:
    """Inside, attention is the whole matrix in torch's ops, with the kernel's mask."""

    def in_torch(call: Call, plan: Plan) -> Plan:
        return plan._replace(run=partial(attention_op.reference, call._replace(backend=plan.backend)))

    return _replanned(attention_op, in_torch)
