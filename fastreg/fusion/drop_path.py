"""Drop path in a Dynamo graph: fastreg's op, or a multiplication by a factor for each sample.

timm's and torchvision's are the latter. They still draw their own factors, so fusion changes none of their decisions.
"""

import operator

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import guard_or_false, sym_eq

from fastreg.fusion.matcher import DropPath, Run
from fastreg.fusion.nodes import calls, example, resolved
from fastreg.ops.masking import features_op, path_factors

_PRODUCTS = {operator.mul, torch.mul, "mul"}
_FILLS = {"bernoulli_", "div_"}


def free_allocations(graph: fx.Graph) -> None:
    """`y.new_empty(shape)` would count as a reader of y, of which it takes only the dtype and the device."""
    for node in graph.nodes:
        if calls(node, {"new_empty"}) and not node.kwargs and any(calls(user, _FILLS) for user in node.users):
            node.op, node.target, node.args = "call_function", torch.empty, node.args[1:]
            node.kwargs = {"dtype": example(node).dtype, "device": example(node).device}


def makes_factors(node: fx.Node) -> bool:
    """Whether the node allocates a tensor, or fills one that was just allocated. It may draw random numbers."""
    return makes_factors(node.args[0]) if calls(node, _FILLS) else calls(node, {torch.empty})  # type: ignore[arg-type]


def read(value: fx.Node, user: fx.Node) -> Run | None:
    """The drop path that `user` applies to `value`, if it is one."""
    if calls(user, {features_op.composite}):
        call, _ = features_op.parse(resolved(user.args))
        kind, p, axes, _ = call.settings
        return Run((DropPath(p),)) if (kind, axes, call.shape) == ("dropout", 1, None) else None
    if not calls(user, _PRODUCTS) or user.kwargs or len(user.all_input_nodes) != 2:
        return None
    other = user.all_input_nodes[user.args[0] is value]
    y, factors, product = example(value), example(other), example(user)
    if type(factors) is not type(y) or factors.requires_grad or (factors.dtype, factors.device) != (y.dtype, y.device):
        return None
    shapes = [(samples, *[1] * (y.dim() - 1)) for samples in (y.shape[0], 1)]
    fits = factors.dim() == y.dim() and any(guard_or_false(sym_eq(tuple(factors.shape), shape)) for shape in shapes)
    return Run((DropPath(),), factors=other) if fits and guard_or_false(sym_eq(product.stride(), y.stride())) else None


def factors_for(x: Tensor, p: float | None, drawn: Tensor | None) -> Tensor:
    """The factors as a chain on x takes them: drawn now at the rate p, or else from the model's own."""
    if drawn is None:
        assert p is not None
        return path_factors(x, p)
    return drawn.to(torch.promote_types(x.dtype, torch.float32)).reshape(-1).expand(x.shape[0])
