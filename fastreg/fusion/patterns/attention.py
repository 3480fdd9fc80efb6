"""Attention on a CPU: torch's function, and matmul -> scales and masks -> softmax -> dropout -> matmul by hand."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from fastreg.fusion import nodes
from fastreg.fusion.graph import Note
from fastreg.fusion.nodes import calls, example
from fastreg.fusion.patterns import surgery
from fastreg.fusion.patterns.surgery import Surgeon, arguments, dropout_at, named, operands, same_shape, tensor_of
from fastreg.ops import route
from fastreg.ops.attention import Operands, Settings, attend, attention_op
from fastreg_kernels.attention import KEYS_PER_DRAW, summed_dtype

_HIDING = -1e4  # a score of this or less gets no weight beside ordinary ones
_NUMBERS = (int, float, torch.SymInt, torch.SymFloat)
_MATMULS = named("matmul", "bmm")
_SCALES = dict.fromkeys({*surgery.MULTIPLIES, *named("imul"), "mul_"}, "multiply")
_SCALES |= dict.fromkeys({*surgery.DIVIDES, *named("itruediv"), "div_"}, "divide")


def attend_as_torch(settings: Settings, query: Any, key: Any, value: Any, mask: Any, grouped: bool, copy: bool) -> Any:
    """The kernel keeps its output for backward, so other code that may overwrite it gets a copy."""
    out = attend(settings, query, key, value, mask, grouped)
    return out.clone() if copy else out


def find_call(surgeon: Surgeon, node: fx.Node) -> None:
    if not calls(node, {F.scaled_dot_product_attention}) or tensor_of(node) is None or not example(node).is_cpu:
        return
    options = {"attn_mask": None, "dropout_p": 0.0, "is_causal": False, "scale": None, "enable_gqa": False}
    given = arguments(node, "query", "key", "value", **options)
    if given is None or not isinstance(p := nodes.resolved(given["dropout_p"]), int | float):
        return
    tensors = [given[name] for name in ("query", "key", "value", "attn_mask")]
    exposed = surgeon.exposed([node], *tensors, node)
    settings = Settings(p, given["scale"], given["is_causal"], not example(node).is_contiguous())
    args = settings, *tensors, given["enable_gqa"], node in exposed
    surgeon.replace([node], [node], attend_as_torch, args, exposed=[each for each in exposed if each is not node])


class Change(NamedTuple):
    """What is done to the scores before the softmax."""

    kind: str  # "multiply", "divide", "add", "fill" where the operand is true, or "keep" there and fill the rest
    operand: Any
    fill: float = 0.0


def _folded(changes: Sequence[Change], query: Tensor) -> tuple[Tensor, float, Tensor | None]:
    """The query, scale and additive mask that give the same weights."""
    scale, bias, filled, wide = 1.0, None, None, summed_dtype(query.dtype)
    for kind, operand, fill in changes:
        if kind == "add":
            bias = operand.to(wide) if bias is None else bias + operand
        elif kind in ("fill", "keep"):
            where = operand if kind == "fill" else ~operand
            bias = torch.where(where, fill, query.new_zeros((), dtype=wide) if bias is None else bias)
            if math.isfinite(fill):
                filled = where if filled is None else filled | where
        else:  # they come before the masks
            factor = operand if kind == "multiply" else 1 / operand
            query, scale = (query * factor, scale) if isinstance(factor, Tensor) else (query, scale * factor)
    if bias is None:
        return query, scale, None
    # In a row that is masked throughout, a finite fill replaces the query's scores, and minus infinity gives NaN.
    levels = torch.atleast_1d(bias.detach())
    peak = levels.amax(-1, keepdim=True)
    factors = torch.where(peak.isneginf(), math.nan, 1)
    if filled is not None:
        factors = factors * ((levels < peak) | ~filled).all(-1, keepdim=True)
    return query * factors.to(query.dtype), scale, bias


def attend_as_spelled(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    transposed: bool,
    changes: Sequence[Change],
    p: float,
    dtype: Any,
    copy: bool,
) -> Tensor:
    with torch.autocast("cpu", enabled=False):  # which would round the mask
        query, key, value = (x.to(dtype) for x in (query, key.mT if transposed else key, value))
        shape = (*query.shape[:-1], value.shape[-1])
        query, scale, bias = _folded(changes, query)
        t = [None if x is None else x[(None,) * (4 - x.dim())] for x in (query, key, value, bias)]
        settings = Settings(p, float(scale), False, False)
        if not p and torch.is_grad_enabled() and route.has_attention_kernel(query):
            out = attention_op(settings, Operands(*t))  # type: ignore[arg-type]  # torch's has no second derivative
        else:
            out = attend(settings, t[0], t[1], t[2], t[3])
    out = out.reshape(shape).contiguous()
    return out.clone() if copy else out


def _product_at(node: Any) -> tuple[Any, Any, bool] | None:
    """The factors of a batched matrix product, and whether the second one's rows are summed over, as in `@`."""
    if factors := operands(node, _MATMULS):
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
    source, result = tensor_of(node.args[0]) if calls(node, surgery.CASTS) else None, tensor_of(node)
    return source is not None and result is not None and result.is_floating_point() and result.device == source.device


def _value(operand: Any) -> Any:
    return example(operand) if isinstance(operand, fx.Node) else operand


def _change_at(node: fx.Node) -> list[tuple[Any, Change | None]]:
    """Each way to read the node as a change of scores: their node, and the change."""
    if _is_cast(node):
        return [(node.args[0], None)]
    if terms := operands(node, {*_SCALES, *nodes.ADDS}):
        kind = _SCALES.get(node.target, "add")
        pairs = [terms] if kind == "divide" or _overwrites(node) else [terms, terms[::-1]]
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


def _overwrites(node: fx.Node) -> bool:
    return calls(node, {*nodes.INPLACE_ADDS, *named("imul", "itruediv"), "mul_", "div_"})


def _scores_at(node: Any, masked: bool = True) -> tuple[list[fx.Node], list[Change]] | None:
    """The nodes from a product to this one, and what they do. `masked` is whether a mask may still come before."""
    if tensor_of(node) is None or len(node.users) != 1:
        return None
    if _product_at(node):
        return [node], []
    for scores, change in _change_at(node):
        scales = change is not None and change.kind in _SCALES.values()
        if (masked or scales or change is None) and (found := _scores_at(scores, masked and not scales)):
            return [*found[0], node], found[1] + ([change] if change else [])
    return None


def _weights_from(softmax: fx.Node) -> tuple[list[fx.Node], float] | None:
    """The nodes from the softmax to the product with the values, and the rate of dropout on the way."""
    path, p = [softmax], 0.0
    while len(path[-1].users) == 1:
        weights, (node,) = path[-1], path[-1].users
        path.append(node)
        if product := _product_at(node):
            return (path, p) if product[0] is weights and product[1] is not weights and product[2] else None
        dropout = dropout_at(node)
        if dropout and not (dropout.p and (p or dropout.by_sample or not example(weights).is_contiguous())):
            p += dropout.p
        elif not (_is_cast(node) and node.args[0] is weights):
            return None
    return None


def _fits(query: Any, key: Any, value: Any, matrices: list[Tensor], out: Tensor) -> bool:
    """Whether the kernel's shapes and precision are those of the code."""
    if any(x is None or x.dim() not in (2, 3, 4) or x.dim() != out.dim() for x in (query, key, value)):
        return False
    scores, wide = matrices[0], summed_dtype(out.dtype)
    shaped = all(same_shape(x.shape[:-2], out.shape[:-2]) for x in (query, key, value))
    shaped = shaped and all(same_shape(x.shape, scores.shape) for x in matrices)
    shaped = shaped and same_shape(query.shape[-1:], key.shape[-1:])  # einsum broadcasts any axis
    shaped = shaped and same_shape(key.shape[-2:-1], value.shape[-2:-1])
    typed = scores.dtype == out.dtype and all(x.dtype in (out.dtype, wide) for x in matrices)
    filled = all(route.certainly(size > 0) for size in (*query.shape, *value.shape))
    return shaped and typed and filled and out.is_cpu and out.is_contiguous()


def find_spelled_out(surgeon: Surgeon, softmax: fx.Node) -> None:
    if not calls(softmax, named("softmax")) or tensor_of(softmax) is None:
        return
    given = arguments(softmax, "input", dim=None, _stacklevel=3, dtype=None)
    if given is None or given["dim"] not in (-1, example(softmax).dim() - 1):
        return
    if not (before := _scores_at(given["input"])):
        return
    if not (after := _weights_from(softmax)):
        softmax.meta["fastreg"] = Note([softmax], "its weights go elsewhere than to one product with the values")
        return
    members, changes, p = before[0] + after[0], before[1], after[1]
    out = members[-1]
    (query, key, transposed), (_, value, _) = _product_at(members[0]), _product_at(out)  # type: ignore[misc]
    keys = tensor_of(key)
    keys = keys.mT if transposed and keys is not None and keys.dim() > 1 else keys
    if not _fits(tensor_of(query), keys, tensor_of(value), [example(node) for node in members[:-1]], example(out)):
        reason = "the kernel takes CPU tensors of one dtype and batch shape, with up to four axes"
    elif p and not route.certainly(keys.shape[-2] % KEYS_PER_DRAW == 0):
        reason = f"the kernel draws the same mask as this dropout only for a multiple of {KEYS_PER_DRAW} keys"
    elif not surgeon.may_merge(members, out, [out]):
        reason = "something else has to run between the steps of this attention"
    else:
        # A mask that is added may reach the kernel as it is, and a query where there is no mask.
        kept = [change.operand for change in changes if change.kind == "add"]
        exposed = surgeon.exposed(members, query, key, value, *kept, out)
        args = query, key, value, transposed, changes, p, example(out).dtype, out in exposed
        surgeon.replace(members, [out], attend_as_spelled, args, exposed=[each for each in exposed if each is not out])
        return
    softmax.meta["fastreg"] = Note([softmax], reason)
