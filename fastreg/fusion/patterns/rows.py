"""Dropout or drop path -> + residual -> LayerNorm or RMSNorm, and those norms alone."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from fastreg.fusion import nodes
from fastreg.fusion.nodes import calls, example
from fastreg.fusion.patterns.surgery import Surgeon, arguments, dropout_at, operands, same_shape, tensor_of
from fastreg.ops.rows import Operands, Rows, default_rms_eps, rows_op, run_rows


def normalise(rows: Rows, t: Operands, shape: Any, returns_sum: bool) -> Any:
    y, summed = run_rows(rows, t, None if shape is None else tuple(shape), returns_sum)
    return (y, summed) if returns_sum else y


def _norm_at(node: fx.Node) -> tuple[Rows, Operands, Any, list[fx.Node]] | None:
    """A norm of one tensor, the shape that it states, and its nodes, of which the last is its result."""
    if node.target is rows_op.composite:
        call, t = rows_op.parse(nodes.resolved(node.args))
        results = [user for user in node.users if user.users]
        if call.shape is not None or call.settings.combines() or [user.args[1:] for user in results] != [(0,)]:
            return None
        return call.settings.rows, t, call.settings.normalized_shape, [node, *node.users.keys() - results, *results]
    if calls(node, {F.layer_norm, torch.layer_norm}):
        given = arguments(node, "input", "normalized_shape", weight=None, bias=None, eps=1e-5, cudnn_enable=True)
    elif calls(node, {F.rms_norm, torch.rms_norm}):
        given = arguments(node, "input", "normalized_shape", weight=None, eps=None)
    else:
        return None
    if given is None or tensor_of(given["input"]) is None:
        return None
    shape, eps = given["normalized_shape"], nodes.resolved(given["eps"])
    axes = example(shape) if isinstance(shape, fx.Node) else shape
    eps = default_rms_eps(example(given["input"])) if eps is None else eps
    if not (isinstance(eps, int | float) and isinstance(axes, tuple | list)):
        return None
    rows = Rows("layer" if "bias" in given else "rms", axes=len(axes), eps=float(eps))
    return rows, Operands(given["input"], None, given["weight"], given.get("bias")), shape, [node]


def _may_add(surgeon: Surgeon, add: fx.Node, y: fx.Node) -> bool:
    terms = [tensor_of(term) for term in operands(add, nodes.ADDS)]
    if not terms or any(term is None for term in terms):
        return False
    total, result = example(add), example(y)
    if not all(same_shape(term.shape, total.shape) and term.is_floating_point() for term in terms):
        return False
    if calls(add, nodes.INPLACE_ADDS):
        target: Any = add.args[0]
        dropout = dropout_at(target)
        made = surgeon.is_private(target) or (dropout and dropout.p and not dropout.inplace and len(target.users) == 1)
        if not made or total.dtype != torch.promote_types(terms[0].dtype, terms[1].dtype):
            return False
    # The kernel's sum is contiguous and, like its norm, needs a gradient if the weight does.
    alike = len(add.users) == 1 or total.requires_grad == result.requires_grad
    return total.is_contiguous() and total.dtype == result.dtype and alike


def _fuse_add(surgeon: Surgeon, rows: Rows, t: Any, shape: Any, norm: list[fx.Node]) -> bool:
    add, y = t.x, norm[-1]
    if not _may_add(surgeon, add, y):
        return False
    readers = add.users.keys() - norm
    results, place = [y, add][: 1 + bool(readers)], min([y, *readers], key=surgeon.places.__getitem__)
    if place is not y and any(each is not None and calls(each, nodes.ADDS) for each in (t.weight, t.bias)):
        return False  # another call may make that sum later
    # The best first: with the later of the terms' dropouts, with the earlier, and without either.
    terms = sorted(add.args, key=surgeon.places.__getitem__)
    choices = []
    for term, residual in (terms[::-1], terms):
        dropout = dropout_at(term)
        if not dropout or not dropout.p or term is residual:
            continue
        source = example(dropout.source)  # dropout counts elements in memory, and the kernel by position
        fits = source.dim() > rows.axes if dropout.by_sample else source.is_contiguous()
        if fits and (not dropout.inplace or surgeon.is_private(dropout.source)):
            noisy = rows._replace(noise="drop_path" if dropout.by_sample else "dropout", amount=dropout.p)
            choices.append((noisy, t._replace(x=dropout.source, residual=residual), [term, add, *norm]))
    for settings, tensors, members in [*choices, (rows, t._replace(x=terms[1], residual=terms[0]), [add, *norm])]:
        if surgeon.may_merge(members, place, results):
            surgeon.replace(members, results, normalise, (settings, tensors, shape, bool(readers)), place)
            return True
    return False


def find(surgeon: Surgeon, node: fx.Node) -> None:
    if found := _norm_at(node):
        rows, t, shape, norm = found
        if not _fuse_add(surgeon, *found):
            surgeon.replace(norm, norm[-1:], normalise, (rows, t, shape, False))
