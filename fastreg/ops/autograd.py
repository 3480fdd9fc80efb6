"""An op's autograd Function. It keeps and returns what the registered op does, so a checkpoint may mix the two."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastreg import torch_internals as internals
from fastreg.ops.call import Call, flat, grouped

_EXACT = ("seed", "stats")  # tiny, and ruined by rounding, so saved-tensor hooks do not get them


def wanted(inputs: Any) -> tuple[str, ...]:
    fields = zip(inputs._fields, inputs, strict=True)
    return tuple(name for name, value in fields if any(t is not None and t.requires_grad for t in flat([value])))


class Keeper:
    """Saves what the op names for this call, and hands it to the op's backward."""

    def __init__(self, op: Any, call: Call) -> None:
        fields, saves = (*op.Inputs._fields, *op.Outputs._fields), op.saves(call)
        self.op, self.call, self.names = op, call, tuple(name for name in saves if name not in _EXACT)
        self._exact = [(name, fields.index(name)) for name in saves if name in _EXACT]
        self._saved = [fields.index(name) for name in self.names]
        self.reach = max([fields.index(name) + 1 for name in call.wanted], default=0)  # the inputs that autograd needs

    def keep(self, ctx: Any, inputs: tuple, outputs: tuple) -> None:
        values = (*inputs, *outputs)
        ctx.kept = (self.op, self.call, self.names, {name: values[index] for name, index in self._exact})
        if self.op.results > 1:  # an unused result's gradient is None, not a tensor of zeros
            ctx.set_materialize_grads(False)
        if self._saved:
            saved = [values[index] for index in self._saved]
            ctx.save_for_backward(*flat(saved) if self.op.listed else saved)


@internals.uncompiled
def gradients(ctx: Any, grads: Sequence[Tensor | None]) -> Any:
    """The op's Inputs of gradients."""
    op, call, names, exact = ctx.kept
    if not names:
        return op.backward(call, *grads, **exact)
    saved = grouped(ctx.saved_tensors, len(names)) if op.listed else ctx.saved_tensors
    return op.backward(call, *grads, **dict(zip(names, saved)), **exact)  # noqa: B905  # the keyword would double its cost


def function(op: Any) -> Any:
    """The `apply` of an old-style Function, which costs the least per call."""
    results = op.results

    def forward(ctx: Any, job: tuple, *_: Tensor | None) -> Any:
        launcher, keeper, inputs, overwrite = job
        if overwrite:
            ctx.mark_dirty(inputs[0])
        outputs = launcher(inputs, overwrite)
        keeper.keep(ctx, inputs, outputs)
        return outputs[0] if results == 1 else outputs[:results]

    @internals.uncompiled
    def backward(ctx: Any, *grads: Tensor | None) -> tuple:
        found = gradients(ctx, grads)
        return None, *(flat(found) if op.listed else found[: len(ctx.needs_input_grad) - 1])

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    kind = type(f"{op.name.title().replace('_', '')}Function", (torch.autograd.Function,), methods)
    # Function.apply adds only what torch.func needs, whose tensors never get here.
    return super(torch.autograd.Function, kind).apply  # type: ignore[misc, arg-type]
