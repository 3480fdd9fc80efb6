"""Finds the chains in a Dynamo graph. Norms and dropout go to their kernels even where nothing joins them."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fastreg.fusion import drop_path, matcher, nodes
from fastreg.fusion.graph import Rewriter, leave_note
from fastreg.fusion.matcher import Add, DropPath, Run
from fastreg.fusion.nodes import calls, example, same_sizes
from fastreg.ops.chain import Chain, run_chain
from fastreg.ops.dropout import perturb
from fastreg.ops.layout import memory_format

_LARGE_GELU = 1 << 18  # elements


def _residual_at(value: fx.Node, add: fx.Node) -> tuple[Run | None, str]:
    """The step in which `add` adds a residual to the value, if it does, and why a chain cannot take that step."""
    terms = nodes.operands(add, nodes.ADDS)
    if not terms or len(add.all_input_nodes) != 2:
        return None, ""
    is_second = terms[1] is value
    run = Run((Add(),), residual=terms[not is_second])
    ours, theirs = example(value), example(run.residual)
    if not isinstance(theirs, Tensor) or not same_sizes(ours.shape, theirs.shape):
        return run, "the add after it broadcasts"
    if ours.dtype != theirs.dtype:
        return run, f"the add after it mixes {ours.dtype} and {theirs.dtype}"
    if is_second and calls(add, nodes.INPLACE_ADDS):
        return run, "the add after it overwrites the residual"
    if is_second and not same_sizes(ours.stride(), theirs.stride()):
        return run, "the add after it takes the residual's layout"
    return run, ""


def _longest(rewriter: Rewriter, first: fx.Node) -> tuple[list[fx.Node], Run, str]:
    """The nodes and the steps of the chain that starts here, and why it ends if that is worth telling."""
    members, (source, run) = [first], rewriter.readings[first]
    if not matcher.may_lead(run, rewriter.is_private(source)):
        return members, run, matcher.SHARED_INPUT
    while True:
        for user in members[-1].users:
            if reading := rewriter.readings.get(user):
                step, reason = reading.run if reading.source is members[-1] else None, ""
            elif step := drop_path.read(members[-1], user):
                reason = ""
            else:
                step, reason = _residual_at(members[-1], user)
            if step and (longer := matcher.join(run, step)):
                break
        else:
            return members, run, ""
        if reason := rewriter.obstacle([*members, user], (source, *longer.tensors())) or reason:
            return members, run, reason
        members, run = [*members, user], longer


def _hides_layout(node: fx.Node) -> bool:
    """Whether nothing depends on this tensor's layout, as convolutions with channels-last filters alone read it."""

    def is_blind(user: fx.Node) -> bool:
        if calls(user, nodes.CONVOLUTIONS) and len(user.args) > 1 and user.args[1] is not node:
            return memory_format(example(user.args[1])) != torch.contiguous_format
        return calls(user, {torch.cat}) and _hides_layout(user)

    return example(node).is_cpu and all(map(is_blind, node.users))


def _input_of(rewriter: Rewriter, members: list[fx.Node], source: Any, chain: Chain) -> Any:
    """A chain keeps its input's dtype and layout, where torch's InstanceNorm, or GroupNorm on a GPU, changes them."""
    if chain.norm and not chain.noise and _hides_layout(members[-1]):
        is_copy = calls(source, {"contiguous"}) and len(source.args) == 1 and not source.kwargs
        if is_copy and not rewriter.obstacle([source, *members], source.args):
            members.insert(0, source)
            return rewriter.kept(source.args[0], members)
        if any(calls(node, {F.instance_norm}) for node in members):
            return rewriter.kept(source, members)
    source = rewriter.kept(source, members) if matcher.keeps_input(chain) else source
    for norm in (node for node in members if calls(node, {F.group_norm, F.instance_norm})):
        with norm.graph.inserting_before(members[-1]):
            if norm.target is F.instance_norm or not example(norm).is_cpu:
                source = norm.graph.call_method("contiguous", (source,))
            if example(norm).is_cuda:  # autocast may widen it
                source = norm.graph.call_method("to", (source, example(norm).dtype))
    return source


def _is_large_gelu(chain: Chain, x: Tensor) -> bool:
    """The one activation whose kernel is faster than torch's even alone, once that pays for the call."""
    return chain.pre in ("gelu", "gelu_tanh") and x.is_cpu and statically_known_true(x.numel() >= _LARGE_GELU)


def _replace(rewriter: Rewriter, members: list[fx.Node], source: fx.Node, run: Run) -> None:
    chain = matcher.chain_of(run.steps)
    assert chain is not None
    if chain.noise and len(run.steps) == 1:
        rewriter.replace(members, perturb, source, chain.noise, chain.amount, run.inplace)
    elif chain.norm or chain.noise or (chain.pre and chain.window) or _is_large_gelu(chain, example(source)):
        x = _input_of(rewriter, members, source, chain)
        residual, factors = rewriter.kept(run.residual, members) if chain.post else run.residual, None
        for step in (step for step in run.steps if isinstance(step, DropPath)):
            factors = rewriter.insert(members[-1], drop_path.factors_for, x, step.p, run.factors, draws=bool(step.p))
        rewriter.replace(members, run_chain, chain, x, residual, run.state, 0, factors, run.mask, run.slopes)
    else:
        leave_note(members[-1], members)


def fuse(rewriter: Rewriter) -> None:
    for first, (source, run) in list(rewriter.readings.items()):
        if first in rewriter.readings and matcher.chain_of(run.steps):
            members, run, reason = _longest(rewriter, first)
            _replace(rewriter, members, source, run)
            members[-1].meta["fastreg"] = members[-1].meta["fastreg"]._replace(reason=reason)
