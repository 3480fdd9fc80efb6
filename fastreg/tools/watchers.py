"""The watchers that `explain` and `compare` use. Each acts on one thread's ops."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch

from fastreg.ops.attention import attention_op
from fastreg.ops.call import Call
from fastreg.ops.chain import Chain, chain_op
from fastreg.ops.depthwise import Depthwise, depthwise_op
from fastreg.ops.dropout import Noise
from fastreg.ops.masking import Blocks
from fastreg.ops.memo import BoundCall
from fastreg.ops.rows import rows_op
from fastreg.ops.watching import Watcher
from fastreg.torch_internals import uncompiled

Binder = Callable[[Call], BoundCall]

WEIGHT_NOISE = ("weight_noise",)


class _InTorch(Watcher):
    def change(self, bind: Binder, call: Call, inputs: Sequence[Any]) -> BoundCall:
        return bind(call._replace(backend="torch"))


class _TorchsArithmetic(Watcher):
    def change(self, bind: Binder, call: Call, inputs: Sequence[Any]) -> BoundCall:
        bound = bind(call)
        for op in (attention_op, chain_op):
            if isinstance(call.settings, op.Settings):
                return bound._replace(run=op.prepare_reference(call._replace(backend=bound.backend), inputs))
        return bound


def in_torch() -> AbstractContextManager[Watcher]:
    """`backend("torch")`, for this thread alone."""
    return _InTorch().on()


def with_torchs_arithmetic() -> AbstractContextManager[Watcher]:
    """Inside, attention and chains are torch's ops on the kernels' random numbers."""
    return _TorchsArithmetic().on()


class Seen(NamedTuple):
    steps: tuple[str, ...]
    backend: str  # what does the arithmetic
    reason: str  # why, if that is torch


def _norm_name(chain: Chain) -> str:
    if chain.norm == "group":
        return "group_norm" if chain.groups else "instance_norm"
    return "masked_batch_norm" if chain.masked else "batch_norm"


def steps_of(settings: Any) -> tuple[str, ...]:
    """The names of the steps in an op's settings, or () for an op that `explain` does not list."""
    steps: tuple[Any, ...] = ()
    if isinstance(settings, chain_op.Settings):
        return steps_of(settings.chain)
    if isinstance(settings, depthwise_op.Settings):
        return steps_of(settings.depthwise)
    if isinstance(settings, Depthwise):
        steps = *steps_of(settings.head()), "depthwise", *steps_of(settings.tail())
    elif isinstance(chain := settings, Chain):
        steps = chain.pre, chain.norm and _norm_name(chain), chain.drop_path and "drop_path", chain.residual and "add"
        steps += "prelu" if chain.prelu else chain.post, chain.noise, chain.window and "max_pool"
    elif isinstance(settings, attention_op.Settings):
        steps = "attention", settings.p and "dropout"
    elif isinstance(settings, rows_op.Settings):
        steps = settings.rows.noise, settings.residual and "add", f"{settings.rows.norm}_norm"
    elif isinstance(settings, Noise):
        steps = ((settings.kind, "drop_path", f"channel_{settings.kind}")[settings.axes],)
    elif isinstance(settings, Blocks):
        steps = ("drop_block",)
    return tuple(filter(None, steps))


class Watch(Watcher):
    """Calls `see` for each op that runs, but not for ops that run inside another op."""

    def __init__(self, see: Callable[[Seen], None]) -> None:
        self.see, self.in_op = see, False

    def change(self, bind: Binder, call: Call, inputs: Sequence[Any]) -> BoundCall:
        bound, steps = bind(call), steps_of(call.settings)
        if self.in_op or not steps:
            return bound

        @uncompiled
        def run(t: Any) -> Any:
            on_weights = steps == ("gaussian_noise",) and isinstance(t[0], torch.nn.Parameter)
            backend = "torch" if bound.reason else bound.backend
            self.see(Seen(WEIGHT_NOISE if on_weights else steps, backend, bound.reason or ""))
            self.in_op = True
            try:
                return bound.run(t)
            finally:
                self.in_op = False

        return bound._replace(run=run)
