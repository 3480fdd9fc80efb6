"""Joins each depthwise convolution in a graph with the chains before and after it, once those are single calls."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, fx

from fastreg.fusion import nodes, table
from fastreg.fusion.nodes import Note, calls, example
from fastreg.ops.chain import NO_NORM, Chain, NormState, run_chain
from fastreg.ops.depthwise import Depthwise, between, depthwise_op, is_side, run_depthwise

_ARGUMENTS = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")


def _read(node: fx.Node) -> tuple | str | None:
    """The arguments of `run_depthwise`, why a depthwise convolution has none, or None for any other node."""
    if calls(node, {depthwise_op.composite}):  # from a fusing Sequential
        call, t = depthwise_op.parse(nodes.resolved(node.args))
        return call.settings.depthwise, *t[:3], *t.states()
    if not calls(node, {F.conv2d}):
        return None
    given: dict[str, Any] = dict(
        zip(_ARGUMENTS, nodes.resolved(node.args), strict=False), **nodes.resolved(node.kwargs)
    )
    x, filters, bias, groups = given.pop("input"), given.pop("weight"), given.pop("bias", None), given.pop("groups", 1)
    value = example(filters)
    if type(groups) is not int or groups == 1 or not isinstance(value, Tensor) or not value.is_cpu:
        return None
    if value.dim() != 4 or value.shape[:2] != (groups, 1):
        return None
    run = table.convolution(tuple(map(int, value.shape[2:])), **given)
    return run if isinstance(run, str) else (Depthwise(*run.steps[0]), x, filters, bias, NO_NORM, NO_NORM)


def _feeds_only(first: fx.Node, second: fx.Node) -> bool:
    """Whether `first` can wait for `second`, with nothing between them that could tell."""
    if list(first.users) != [second] or second.all_input_nodes[0] is not first:
        return False
    node = first.next
    while node is not second and (node.op in ("placeholder", "get_attr") or nodes.is_bookkeeping(node)):
        node = node.next
    return node is second


def _side(node: Any) -> tuple[Chain, fx.Node, NormState] | None:
    """The chain, its input and its state, if this node can be a head or a tail."""
    if not (calls(node, {run_chain}) and is_side(node.args[0])):
        return None
    return node.args[0], node.args[1], node.args[3]


def _origins(node: fx.Node) -> list[fx.Node]:
    return node.meta["fastreg"].origins if "fastreg" in node.meta else [node]


def fuse(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        reading = _read(node)
        if not isinstance(reading, tuple):
            if reading:
                node.meta["fastreg"] = Note([node], reading)
            continue
        depthwise, x, filters, bias, head_state, tail_state = reading
        head, tail, members = depthwise.head(), depthwise.tail(), [node]
        if not head.norm and x not in (filters, bias) and (side := _side(x)) and _feeds_only(x, node):
            members.insert(0, x)
            head, x, head_state = side
        user = next(iter(node.users), node)
        if not tail.norm and (side := _side(user)) and node not in side[2] and _feeds_only(node, user):
            members.append(user)
            tail, _, tail_state = side
        *earlier, last = members
        last.meta["fastreg"] = Note([origin for member in members for origin in _origins(member)], "")
        whole = between(head, depthwise.size, depthwise.stride, depthwise.padding, tail)
        arguments = whole, x, filters, bias, head_state, tail_state
        last.op, last.target, last.args, last.kwargs = "call_function", run_depthwise, arguments, {}
        for member in reversed(earlier):
            graph.erase_node(member)
