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
        """What to run in place of `bind(call)`, for an op in a forward pass."""
        return bind(call)

    def joined(self, layers: Sequence[Module]) -> None:
        """The next op stands for these layers."""

    def left_alone(self, layers: Sequence[Module], reason: str) -> None:
        """These layers are about to be called one by one."""

    def bind(self, bind: "Binder", call: Call, inputs: Sequence[Any]) -> "BoundCall":
        # A backward pass or a draw is routed already, and a compiler's trace computes nothing.
        return bind(call) if call.shape is not None or route.is_traced(inputs[0]) else self.change(bind, call, inputs)

    @contextmanager
    def on(self) -> Iterator[Self]:
        thread = threading.get_ident()
        outer, watchers[thread] = watchers.get(thread), self
        try:
            with torch.autograd.set_multithreading_enabled(False):  # or a GPU would recompute in another thread
                yield self
        finally:
            if outer is None:
                del watchers[thread]
            else:
                watchers[thread] = outer


def current() -> Watcher | None:
    return None if torch.compiler.is_dynamo_compiling() else watchers.get(threading.get_ident())
