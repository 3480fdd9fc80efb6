"""Lets an op take the layout that Inductor gives its input.

Inductor moves convolutions to channels last after a graph has been traced, and would transpose there and back around
an op that insists on the strides of the trace. So an op with `layout_inputs` follows its input into channels last, as
torch's own ops do, and Inductor is asked to lay out the op's other tensors alike.

A call with a seed keeps the strides of the trace. They are eager's, and the numbers drawn depend on them.
"""

import functools
from typing import Any

import torch
from torch import Tensor, fx

from fastreg import torch_internals as internals
from fastreg.ops.call import Call, flat
from fastreg.ops.layout import is_channels_last, memory_format, same_order, strides_for


def _followed_input(op: Any, call: Call, t: Any) -> str | None:
    """The name of the input whose layout this call takes, or None if the call keeps the strides of the trace."""
    if not op.layout_inputs or len(call.shape or ()) != 4 or getattr(t, "seed", None) is not None:
        return None
    return next((name for name in op.layout_inputs if getattr(t, name, None) is not None), None)


def _in_channels_last(call: Call) -> Call:
    return call._replace(strides=strides_for(call.shape or (), True))


def followed(op: Any, call: Call, t: Any) -> Call:
    """The call, with channels-last strides if the input whose layout it takes is channels last."""
    if (name := _followed_input(op, call, t)) is None or (x := getattr(t, name)).dim() != 4:
        return call
    if same_order(x.shape, strides_for(x.shape), x.stride()) or memory_format(x) != torch.channels_last:
        return call
    return _in_channels_last(call)


def _lay_out(op: Any, node: fx.Node, *args: Any) -> tuple[tuple, dict]:
    """Tells Inductor which layout the kernel needs for each argument, so that their producers write that layout."""
    call, t = op.parse(fx.node.map_arg(node.args, lambda argument: argument.meta["val"]))
    name = _followed_input(op, call, t)
    if name and internals.inductor_has_channels_last(args[t._fields.index(name)]):
        call = _in_channels_last(call)
        internals.inductor_keeps_channels_last(node.users)
    laid_out = list(args)
    for index, (tensor, spec) in enumerate(zip(t, flat(op.expects(call, t)), strict=True)):
        if isinstance(tensor, Tensor) and tensor.dim() > 1:
            last = spec.strides is not None and is_channels_last(spec.shape, spec.strides)
            strides = strides_for([2] * tensor.dim(), last)
            laid_out[index] = internals.inductor_orders(args[index], [sorted(strides).index(s) for s in strides])
    return tuple(laid_out), {}


@functools.cache
def _enrol(op: Any) -> None:
    internals.inductor_calls(op.registered, functools.partial(_lay_out, op))


def enrol(op: Any) -> None:
    """Registers `_lay_out` when the op is traced, but only if Inductor is loaded: importing it takes seconds."""
    if op.layout_inputs and internals.inductor_is_loaded():
        _enrol(op)
