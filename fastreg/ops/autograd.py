"""An op's autograd Function. It saves and returns what the registered op does, so a checkpoint may mix the two."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastreg import torch_internals as internals
from fastreg.ops.call import Call, flat, grouped

_EXACT = ("seed", "stats")  # tiny, and ruined by rounding, so saved-tensor hooks do not get them


def wanted(inputs: Any) -> tuple[str, ...]:
    fields = zip(inputs._fields, inputs, strict=True)
    return tuple(name for name, value in fields if any(t is not None and t.requires_grad for t in flat([value])))


def _picker(indices: Sequence[int]) -> Callable[[tuple], tuple]:
    """As `itemgetter`, but the result is a tuple however many indices there are."""
    if len(indices) > 1:
        return operator.itemgetter(*indices)
    return operator.itemgetter(slice(indices[0], indices[0] + 1) if indices else slice(0))


class Saving:
    """Which of a call's inputs and outputs its backward pass gets."""

    def __init__(self, op: Any, call: Call) -> None:
        fields, saves = (*op.Inputs._fields, *op.Outputs._fields), op.saves(call)
        exact, hooked = [name for name in saves if name in _EXACT], [name for name in saves if name not in _EXACT]
        self.op, self.call, self.names, self.hooked_count = op, call, (*exact, *hooked), len(hooked)
        self.exact, self.hooked = (_picker([fields.index(name) for name in names]) for names in (exact, hooked))
        # Autograd is given the inputs up to the last that needs a gradient.
        self.tracked_count = max([fields.index(name) + 1 for name in call.wanted], default=0)


def forward(ctx: Any, *arguments: Any) -> Any:
    """The Function's forward. Its last argument says what to run; the others are there for autograd to track."""
    launch, saving, inputs, overwrite = arguments[-1]
    if overwrite:
        ctx.mark_dirty(inputs[0])
    outputs = launch(inputs, overwrite)
    op, values = saving.op, (*inputs, *outputs)
    ctx.saving, ctx.exact = saving, saving.exact(values)
    if saving.hooked_count:
        ctx.save_for_backward(*flat(saving.hooked(values)) if op.listed else saving.hooked(values))
    if op.results == 1:
        return outputs[0]
    ctx.set_materialize_grads(False)  # an unused result's gradient is None, not a tensor of zeros
    return outputs[: op.results]


@internals.uncompiled
def gradients(ctx: Any, *grads: Tensor | None) -> tuple:
    """Runs the op's backward pass. Returns a gradient for each input that autograd was given."""
    saving, saved = ctx.saving, ctx.exact
    if saving.hooked_count:
        saved += grouped(ctx.saved_tensors, saving.hooked_count) if saving.op.listed else ctx.saved_tensors
    found = saving.op.backward(saving.call, *grads, **dict(zip(saving.names, saved)))  # noqa: B905  # it would be slow
    return *found[: saving.tracked_count], None  # for the last argument of `forward`


@internals.uncompiled
def _listed_gradients(ctx: Any, *grads: Tensor | None) -> tuple:
    return *flat(gradients(ctx, *grads)[:-1]), None


def function(op: Any) -> Callable[..., Any]:
    """Makes the op's Function and returns its `apply`. It has no `setup_context`, which keeps each call cheapest."""
    methods = {
        "forward": staticmethod(forward),
        "backward": staticmethod(_listed_gradients if op.listed else gradients),
    }
    kind = type(f"{op.name.title().replace('_', '')}Function", (torch.autograd.Function,), methods)
    # This skips the Python `Function.apply`, which only adds support for torch.func. Its tensors never get here.
    return super(torch.autograd.Function, kind).apply  # type: ignore[misc, arg-type]
