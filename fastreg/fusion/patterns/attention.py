"""Attention on a CPU: torch's function, and matmul -> scales and masks -> softmax -> dropout -> matmul by hand.

The kernel adds a mask to the scores, and skips the tiles that the mask hides. That gives torch's result only for finite
inputs. So each call first checks its values, and runs the original code if they fail.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from fastreg.fusion import nodes
from fastreg.fusion.graph import Rewriter, leave_note
from fastreg.fusion.nodes import arguments, calls, example, named, operands, same_sizes, tensor_of
from fastreg.fusion.patterns.original import original
from fastreg.ops import route
from fastreg.ops.attention import AttentionSettings, Operands, attend, attention_op
from fastreg.ops.dropout import Noise
from fastreg_kernels.attention import KEYS_PER_DRAW, summed_dtype

_HIDING = -1e4  # a fill or a mask of this or less is meant to hide a key
_UNDERFLOW = 750  # exp(-750) is zero in every dtype
_NUMBERS = (int, float, torch.SymInt, torch.SymFloat)
_SCALES = dict.fromkeys({*nodes.MULTIPLIES, operator.imul, "mul_"}, "multiply")
_SCALES |= dict.fromkeys({*nodes.DIVIDES, operator.itruediv, "div_"}, "divide")


def _longest_row(x: Tensor) -> float:
    """The largest Euclidean norm of a row. It is NaN or infinite unless every value, and its square, is finite."""
    return float(torch.linalg.vector_norm(x.detach(), dim=-1, dtype=summed_dtype(x.dtype)).max())


def attend_as_torch(settings: AttentionSettings, query: Any, key: Any, value: Any, mask: Any, grouped: bool) -> Tensor:
    p, scale, causal, *_ = settings
    hides = (causal or mask is not None) and not route.is_traced(query) and query.numel() and value.numel()
    if hides and not all(math.isfinite(_longest_row(x)) for x in (query, key, value)):
        return F.scaled_dot_product_attention(query, key, value, mask, p, causal, scale=scale, enable_gqa=grouped)
    return attend(settings, query, key, value, mask, grouped)


def find_call(rewriter: Rewriter, node: fx.Node) -> None:
    if not calls(node, {F.scaled_dot_product_attention}) or tensor_of(node) is None or not example(node).is_cpu:
        return
    options = {"attn_mask": None, "dropout_p": 0.0, "is_causal": False, "scale": None, "enable_gqa": False}
    if given := arguments(node, "query", "key", "value", **options):
        follows_query, copies_result = not example(node).is_contiguous(), not rewriter.is_safe_to_keep(node, [node])
        settings = AttentionSettings(
            given["dropout_p"], given["scale"], given["is_causal"], follows_query, copies_result
        )
        tensors = [rewriter.kept(given[name], [node]) for name in ("query", "key", "value", "attn_mask")]
        rewriter.replace([node], attend_as_torch, settings, *tensors, given["enable_gqa"])


class Change(NamedTuple):
    """What is done to the scores before the softmax."""

    kind: str  # "multiply", "divide", "add", "fill" (where the operand is true) or "keep" (fill where it is false)
    operand: Any
    fill: float = 0.0


def _for_kernel(changes: Sequence[Change], query: Tensor, key: Tensor, value: Tensor) -> tuple[Any, Any] | None:
    """Folds the changes into one scale and one additive mask. None if the kernel would not give the same weights."""
    wide, filled = summed_dtype(query.dtype), None
    scale, mask = torch.ones((), dtype=torch.float64, device="cpu"), query.new_zeros((), dtype=wide)
    for kind, operand, fill in changes:
        if kind in ("multiply", "divide"):  # `_scores_at` accepts scales only before the masks
            scale = scale * operand if kind == "multiply" else scale / operand
        elif kind == "add":
            mask = mask + operand.to(wide)
        else:
            where = operand if kind == "fill" else ~operand
            mask, filled = torch.where(where, fill, mask), where if filled is None else filled | where
    bound = _longest_row(query) * max(abs(float(scale.detach())), 1) * (_longest_row(key) + 1)  # no |score| exceeds it
    # A fill replaces a score. The kernel hides it instead, which is the same if its weight would underflow to zero.
    hidden = mask if filled is None else mask.masked_fill(filled, -math.inf)
    peaks = hidden.detach().amax(-1, keepdim=True)
    is_same = bound < torch.finfo(query.dtype).max / 2 and math.isfinite(_longest_row(value))
    is_same = is_same and bool((peaks.abs() < -_HIDING / 2).all())  # each query sees some key
    if not is_same or (filled is not None and not ((mask < peaks - bound - _UNDERFLOW) | ~filled).all()):
        return None
    return scale, hidden if hidden.dim() else None


def attend_as_spelled(
    tensors: Sequence[Tensor],
    transposed: bool,
    changes: Sequence[Change],
    settings: AttentionSettings,
    dtype: torch.dtype,
    spelled: Callable[..., Tensor],
    inputs: Sequence[Any],
) -> Tensor:
    query, key, value = (x.to(dtype) for x in tensors)
    key, has_kernel = key.mT if transposed else key, route.has_attention_kernel(query) and not route.is_traced(query)
    if not (found := has_kernel and _for_kernel(changes, query, key, value)):
        return spelled(*inputs)
    (scale, mask), shape = found, (*query.shape[:-1], value.shape[-1])
    query, scale = (query * scale, 1.0) if scale.requires_grad else (query, float(scale))
    t: Any = [None if x is None else x[(None,) * (4 - x.dim())] for x in (query, key, value, mask)]
    settings = settings._replace(scale=scale)
    with torch.autocast("cpu", enabled=False):  # which would round the mask
        # Without dropout `attend` may pick torch's function, which has no second derivative.
        out = attention_op(settings, Operands(*t)) if torch.is_grad_enabled() else attend(settings, *t)
    return out.reshape(shape).contiguous()


def _product_at(node: Any) -> tuple[Any, Any, bool] | None:
    """Reads a node as a batched matrix product. Returns its factors, and whether it is `a @ b` (not `a @ b.mT`)."""
    if factors := operands(node, named("matmul", "bmm")):
        return factors[0], factors[1], True
    if not calls(node, {torch.einsum}) or len(node.args) != 3 or not isinstance(node.args[0], str):
        return None
    inputs, _, out = node.args[0].replace(" ", "").partition("->")
    first, _, second = inputs.partition(",")
    letters = (first + out[-1:]).replace("...", "")
    if len(first) < 2 or "." in first[-2:] + out[-1:] or len(set(letters)) != len(letters) or out[:-1] != first[:-1]:
        return None
    forms = {first[:-2] + first[-1] + out[-1]: True, first[:-2] + out[-1] + first[-1]: False}
    return (node.args[1], node.args[2], forms[second]) if second in forms else None


def _is_cast(node: fx.Node) -> bool:
    source, result = tensor_of(node.args[0]) if calls(node, nodes.CASTS) else None, tensor_of(node)
    return source is not None and result is not None and result.is_floating_point() and result.device == source.device


def _value(operand: Any) -> Any:
    return example(operand) if isinstance(operand, fx.Node) else operand


def _change_at(node: fx.Node) -> list[tuple[Any, Change | None]]:
    """Each way to read the node as a change of the scores: the scores' node, and the Change, or None for a cast."""
    if _is_cast(node):
        return [(node.args[0], None)]
    if terms := operands(node, {*_SCALES, *nodes.ADDS}):
        kind = _SCALES.get(node.target, "add")
        pairs = [terms] if kind == "divide" or calls(node, nodes.OVERWRITING) else [terms, terms[::-1]]
        if kind == "add":
            return [(scores, Change(kind, other)) for scores, other in pairs if tensor_of(other) is not None]
        scalars = [pair for pair in pairs if isinstance(x := _value(pair[1]), _NUMBERS) or getattr(x, "ndim", 1) == 0]
        return [(scores, Change(kind, other)) for scores, other in scalars]
    if calls(node, named("masked_fill", "masked_fill_")) and (given := arguments(node, "input", "mask", "value")):
        choices = [(given["input"], "fill", given["mask"], given["value"])]
    elif calls(node, {torch.where}) and (given := arguments(node, "condition", "input", "other")):
        mask, chosen, other = given["condition"], given["input"], given["other"]
        choices = [(chosen, "keep", mask, other), (other, "fill", mask, chosen)]
    else:
        return []
    changes = [(scores, Change(kind, mask, nodes.resolved(fill))) for scores, kind, mask, fill in choices]
    return [(scores, each) for scores, each in changes if isinstance(each.fill, int | float) and each.fill <= _HIDING]


def _scores_at(node: Any, masked: bool = True) -> tuple[list[fx.Node], list[Change]] | None:
    """Walks back from this node to the product of queries and keys. Returns the nodes on the way and their Changes.
    `masked` turns false once a scale is passed, because no mask may come before a scale.
    """
    if tensor_of(node) is None or len(node.users) != 1:
        return None
    if _product_at(node):
        return [node], []
    for scores, change in _change_at(node):
        scales = change is not None and change.kind in _SCALES.values()
        if (masked or scales or change is None) and (found := _scores_at(scores, masked and not scales)):
            return [*found[0], node], found[1] + ([change] if change else [])
    return None


def _weights_from(rewriter: Rewriter, softmax: fx.Node) -> tuple[list[fx.Node], Any] | None:
    """The nodes from the softmax to the product with the values, and the rate of dropout on the way."""
    path, p = [softmax], 0.0
    while len(path[-1].users) == 1:
        weights, (node,) = path[-1], path[-1].users
        path.append(node)
        if product := _product_at(node):
            return (path, p) if product[0] is weights and product[2] else None
        match rewriter.readings[node].run.steps if node in rewriter.readings else None:
            case (Noise("dropout", amount),) if not p and example(weights).is_contiguous():
                p = amount
            case steps if steps != () and not (_is_cast(node) and node.args[0] is weights):
                return None
    return None


def _fits(query: Any, key: Any, value: Any, matrices: list[Tensor], out: Tensor) -> bool:
    """Whether the kernel takes these tensors, and gives the same shapes and precision as the original code."""
    if any(x is None or x.dim() not in (2, 3, 4) or x.dim() != out.dim() for x in (query, key, value)):
        return False
    scores, wide = matrices[0], summed_dtype(out.dtype)
    shaped = all(same_sizes(x.shape[:-2], out.shape[:-2]) for x in (query, key, value))
    shaped = shaped and all(same_sizes(x.shape, scores.shape) for x in matrices)
    shaped = shaped and same_sizes(query.shape[-1:], key.shape[-1:])  # einsum broadcasts any axis
    shaped = shaped and same_sizes(key.shape[-2:-1], value.shape[-2:-1])
    typed = scores.dtype == out.dtype and all(x.dtype in (out.dtype, wide) for x in matrices)
    filled = all(route.certainly(size > 0) for size in (*query.shape, *value.shape))
    return shaped and typed and filled and out.is_cpu and out.is_contiguous()


def find_spelled_out(rewriter: Rewriter, softmax: fx.Node) -> None:
    if not calls(softmax, named("softmax")) or tensor_of(softmax) is None:
        return
    given = arguments(softmax, "input", dim=None, _stacklevel=3, dtype=None)
    if not given or given["dim"] not in (-1, example(softmax).dim() - 1) or not (before := _scores_at(given["input"])):
        return
    if not (after := _weights_from(rewriter, softmax)):
        return leave_note(softmax, [softmax], "its weights go elsewhere than to one product with the values")
    members, changes, p = before[0] + after[0], before[1], after[1]
    out = members[-1]
    (query, key, transposed), (_, value, _) = _product_at(members[0]), _product_at(out)  # type: ignore[misc]
    keys = tensor_of(key)
    keys = keys.mT if transposed and keys is not None and keys.dim() > 1 else keys
    if not _fits(tensor_of(query), keys, tensor_of(value), [example(node) for node in members[:-1]], example(out)):
        reason = "the kernel takes CPU tensors of one dtype and batch shape, with up to four axes"
    elif p and not route.certainly(keys.shape[-2] % KEYS_PER_DRAW == 0):
        reason = f"the kernel draws the same mask as this dropout only for a multiple of {KEYS_PER_DRAW} keys"
    else:
        reason = rewriter.obstacle(members, (query, key, value, changes))
    if reason:
        return leave_note(softmax, [softmax], reason)
    tensors = [rewriter.kept(node, members) for node in (query, key, value)]
    copies_result = example(out).dtype.itemsize == 2 or not rewriter.is_safe_to_keep(out, members)
    settings = AttentionSettings(p, None, False, False, copies_result)
    args = tensors, transposed, changes, settings, example(out).dtype, *original(members)
    rewriter.replace(members, attend_as_spelled, *args)
