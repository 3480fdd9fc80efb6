"""The one way to see or change what runs, which `explain` and `compare` use. A watcher acts on its own thread."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Self

import torch
from torch.nn import Module

from fastreg.ops import route
from fastreg.ops.call import Call

if TYPE_CHECKING:
    from fastreg.ops.memo import BoundCall

    Binder = Callable[[Call], BoundCall]

watchers: dict[int, "Watcher"] = {}  # by thread


class Watcher:
    """Subclass it, and run the model inside `on()`. Only the innermost watcher is told."""

    def change(self, bind: "Binder", call: Call, inputs: Sequence[Any]) -> "BoundCall":
        """Returns what to run for an op in a forward pass. Override it to observe or replace `bind(call)`."""
        return bind(call)

    def joined(self, layers: Sequence[Module]) -> None:
        """Called before an op that runs these layers fused."""

    def left_alone(self, layers: Sequence[Module], reason: str) -> None:
        """Called before these layers run one by one."""

    def bind(self, bind: "Binder", call: Call, inputs: Sequence[Any]) -> "BoundCall":
        # Only new forward calls are watched. Backward passes and draws are routed already, and a trace runs nothing.
        return bind(call) if call.shape is not None or route.is_traced(inputs[0]) else self.change(bind, call, inputs)

    @contextmanager
    def on(self) -> Iterator[Self]:
        thread = threading.get_ident()
        outer, watchers[thread] = watchers.get(thread), self
        try:
            with torch.autograd.set_multithreading_enabled(False):  # or a GPU's backward would run in another thread
                yield self
        finally:
            if outer is None:
                del watchers[thread]
            else:
                watchers[thread] = outer


def current() -> Watcher | None:
    return None if torch.compiler.is_dynamo_compiling() else watchers.get(threading.get_ident())
