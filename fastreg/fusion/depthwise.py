"""Joins each depthwise convolution in a graph with the chains before and after it, once those are single calls."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, fx

from fastreg.fusion import nodes, table
from fastreg.fusion.graph import Rewriter, leave_note
from fastreg.fusion.nodes import calls, example
from fastreg.ops.chain import NO_NORM, Chain, run_chain
from fastreg.ops.depthwise import Depthwise, between, depthwise_op, is_side, run_depthwise


def _read(node: fx.Node) -> tuple | str | None:
    """The arguments of `run_depthwise`, why a depthwise convolution has none, or None for any other node."""
    if calls(node, {depthwise_op.composite}):  # from a fusing Sequential
        call, t = nodes.parsed(node)
        return call.settings.depthwise, *t[:3], *t.states()
    if not calls(node, {F.conv2d}) or not (given := nodes.convolution_arguments(node)):
        return None
    filters, groups = given["weight"], given["groups"]
    value = example(filters)
    if type(groups) is not int or groups == 1 or not isinstance(value, Tensor) or not value.is_cpu:
        return None
    if value.dim() != 4 or value.shape[:2] != (groups, 1):
        return None
    run = table.convolution(tuple(map(int, value.shape[2:])), given["stride"], given["padding"], given["dilation"])
    if isinstance(run, str):
        return run
    return Depthwise(*run.steps[0]), given["input"], filters, given["bias"], NO_NORM, NO_NORM


def _side(node: fx.Node) -> tuple[Chain, Any, Any] | None:
    """The chain, its input and its state, if this node can be a head or a tail."""
    chain: Any = node.args[0] if calls(node, {run_chain}) else None
    return (chain, node.args[1], node.args[3]) if chain and is_side(chain) else None


def _fuse(
    rewriter: Rewriter, node: fx.Node, depthwise: Depthwise, x: Any, filters: Any, bias: Any, *states: Any
) -> None:
    members, head, tail, (head_state, tail_state) = [node], depthwise.head(), depthwise.tail(), states
    if not head.norm and (side := _side(x)) and not rewriter.obstacle([x, node], (filters, bias, tail_state)):
        members.insert(0, x)
        head, x, head_state = side
    user = next(iter(node.users), node)
    side = None if tail.norm else _side(user)
    if side and side[1] is node and not rewriter.obstacle([*members, user], side[2]):
        members.append(user)
        tail, _, tail_state = side
    whole = between(head, depthwise.size, depthwise.stride, depthwise.padding, tail)
    rewriter.replace(members, run_depthwise, whole, x, filters, bias, head_state, tail_state)


def fuse(rewriter: Rewriter) -> None:
    for node in list(rewriter.graph.nodes):
        if isinstance(reading := _read(node), tuple):
            _fuse(rewriter, node, *reading)
        elif reading:
            leave_note(node, [node], reading)
