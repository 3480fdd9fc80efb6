"""timm's and torchvision's drop path in a Dynamo graph. They still draw their own factors when they are fused."""

import torch
from torch import Tensor, fx

from fastreg.fusion.matcher import DropPath, Run
from fastreg.fusion.nodes import MULTIPLIES, calls, example, operands, same_sizes
from fastreg.ops.masking import path_factors

_FILLS = {"bernoulli_", "div_"}


def free_allocations(graph: fx.Graph) -> None:
    """Rewrites the `y.new_empty(shape)` that holds the factors as `torch.empty`. It needs only y's dtype and device,
    but would count as a reader of y and so prevent fusion.
    """
    for node in graph.nodes:
        if calls(node, {"new_empty"}) and not node.kwargs and any(calls(user, _FILLS) for user in node.users):
            node.op, node.target, node.args = "call_function", torch.empty, node.args[1:]
            node.kwargs = {"dtype": example(node).dtype, "device": example(node).device}


def makes_factors(node: fx.Node) -> bool:
    """Whether the node allocates a tensor, or fills one that was just allocated."""
    return makes_factors(node.args[0]) if calls(node, _FILLS) else calls(node, {torch.empty})  # type: ignore[arg-type]


def read(value: fx.Node, user: fx.Node) -> Run | None:
    """The drop path that `user` applies to `value`, if it multiplies by a factor for each sample, or by one for all."""
    if not operands(user, MULTIPLIES) or len(user.all_input_nodes) != 2:
        return None
    other = user.all_input_nodes[user.args[0] is value]
    y, factors = example(value), example(other)
    if type(factors) is not type(y) or factors.requires_grad or (factors.dtype, factors.device) != (y.dtype, y.device):
        return None
    fits = y.dim() and any(same_sizes(factors.shape, (samples, *[1] * (y.dim() - 1))) for samples in (y.shape[0], 1))
    return Run((DropPath(),), factors=other) if fits and same_sizes(example(user).stride(), y.stride()) else None


def factors_for(x: Tensor, p: float | None, drawn: Tensor | None) -> Tensor:
    """One factor per sample, as the chain's kernel takes them: the model's own (`drawn`), or new ones at the rate p."""
    if drawn is None:
        assert p is not None
        return path_factors(x, p)
    return drawn.to(torch.promote_types(x.dtype, torch.float32)).reshape(-1).expand(x.shape[0])
