"""Dropout or drop path -> + residual -> LayerNorm or RMSNorm, and those norms alone."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from fastreg.fusion import nodes
from fastreg.fusion.graph import Rewriter
from fastreg.fusion.matcher import PASS, DropPath
from fastreg.fusion.nodes import arguments, calls, example, operands, same_sizes, tensor_of
from fastreg.ops.dropout import Noise
from fastreg.ops.rows import Operands, Rows, default_rms_eps, rows_op, run_rows


def normalise(rows: Rows, t: Operands, shape: Any, returns_sum: bool) -> Any:
    y, summed = run_rows(rows, t, None if shape is None else tuple(shape), returns_sum)
    return (y, summed) if returns_sum else y


def _norm_at(node: fx.Node) -> tuple[Rows, Operands, Any, list[fx.Node]] | None:
    """Reads the node as a plain LayerNorm or RMSNorm. Returns its settings, operands, normalized shape and nodes. The
    last of the nodes is its result.
    """
    if node.target is rows_op.composite:
        call, t = nodes.parsed(node)
        if call.shape is not None or call.settings.combines() or [user.args[1:] for user in node.users] != [(0,)]:
            return None
        return call.settings.rows, t, call.settings.normalized_shape, [node, *node.users]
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


def _may_add(rewriter: Rewriter, add: fx.Node, y: fx.Node) -> bool:
    terms, total, result = [tensor_of(term) for term in operands(add, nodes.ADDS)], example(add), example(y)
    if not terms or not all(
        t is not None and same_sizes(t.shape, total.shape) and t.is_floating_point() for t in terms
    ):
        return False
    if calls(add, nodes.INPLACE_ADDS) and not rewriter.is_private(add.all_input_nodes[0]):
        return False
    # The kernel's sum is always contiguous, and needs a gradient whenever the norm does. If other nodes read the sum,
    # the original has to agree in that.
    alike = len(add.users) == 1 or total.requires_grad == result.requires_grad
    return total.is_contiguous() and total.dtype == result.dtype == torch.result_type(*terms) and alike


def _sums(rewriter: Rewriter, rows: Rows, add: Any) -> Iterator[tuple[Rows, Any, Any, list[fx.Node]]]:
    """Each way to fuse the addition, as (settings, x, residual, members). It tries a dropout on the later term, then
    one on the earlier term, then none.
    """
    earlier, later = sorted(add.args)
    for term, residual in ((later, earlier), (earlier, later)):
        source, run = rewriter.readings.get(term, (term, PASS))
        if len(run.steps) != 1 or (run.inplace and not rewriter.is_private(source)):
            continue
        (step,), x = run.steps, example(source)
        if isinstance(step, DropPath) and step.p and x.dim() > rows.axes:
            yield rows._replace(noise="drop_path", amount=step.p), source, residual, [term, add]
        elif isinstance(step, Noise) and step.kind == "dropout" and x.is_contiguous():  # the mask follows memory order
            yield rows._replace(noise="dropout", amount=step.amount), source, residual, [term, add]
    yield rows, later, earlier, [add]


def find(rewriter: Rewriter, node: fx.Node) -> None:
    if not (found := _norm_at(node)):
        return
    rows, t, shape, norm = found
    add: Any = t.x
    if _may_add(rewriter, add, norm[-1]):
        results = [norm[-1], add] if len(add.users) > 1 else norm[-1:]
        for settings, x, residual, members in _sums(rewriter, rows, add):
            args = settings, t._replace(x=x, residual=residual), shape, len(results) > 1
            if not rewriter.obstacle(members + norm, args, results):
                rewriter.replace(members + norm, normalise, *args, results=results)
                return
    rewriter.replace(norm, normalise, rows, t, shape, False)
