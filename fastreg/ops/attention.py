"""Attention with dropout on a CPU. Backward recomputes the weights and the mask, so no L x S matrix is stored."""

import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from fastreg import torch_internals as internals
from fastreg.ops import recomputation, route
from fastreg.ops.call import SEED, Call, Spec
from fastreg.ops.dropout import Noise, drawn
from fastreg.ops.layout import strides_for
from fastreg.ops.op import Launch, Op, run_from
from fastreg.ops.replay import replayed_gradients
from fastreg_kernels.attention import Attention, Backward, Forward, noise_shape, summed_dtype


class AttentionSettings(NamedTuple):
    p: float
    scale: float | None  # None means 1 / sqrt(head size)
    causal: bool
    follows_query: bool  # whether the output's axes have the query's order in memory. If not, it is contiguous
    copies_result: bool = True  # whether backward keeps a copy, so that the caller may overwrite the result

    def resolved(self, query: Tensor) -> Attention:
        return Attention(self.p, query.shape[3] ** -0.5 if self.scale is None else self.scale, self.causal)


class Operands(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None = None
    seed: Tensor | None = None


class Results(NamedTuple):
    result: Tensor
    out: Tensor | None  # backward's own copy of the result, before it is rounded
    stats: Tensor


class Saved(NamedTuple):
    """What backward reads."""

    grad_out: Tensor
    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    seed: Tensor | None
    out: Tensor
    stats: Tensor


class Gradients(NamedTuple):
    grad_query: Tensor
    grad_key: Tensor
    grad_value: Tensor
    grad_mask: Tensor | None


def _broadcasts(shape: Sequence[int], target: Sequence[int]) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all([size == full or size == 1 for size, full in pairs])  # noqa: C419


def _order(strides: Sequence[int]) -> list[int]:
    """The axes from the outermost in memory to the innermost. The head size's axis always comes last."""
    return [*sorted(range(3), key=lambda axis: -strides[axis]), 3]


def _dense(shape: Sequence[int], dtype: torch.dtype, like: Sequence[int]) -> Spec:
    """The Spec of a dense tensor whose axes have the order of the strides `like`, so that the caller can merge the
    heads again without a copy.
    """
    order = _order(like)
    strides = strides_for([shape[axis] for axis in order])
    return Spec(shape, dtype, [strides[order.index(axis)] for axis in range(4)])


def _in_place(tensor: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Spec:
    """A Spec with the tensor's own strides. The kernels read any strides, so the tensor is never copied."""
    return Spec(shape, dtype, tensor.stride())


def _weighted_values(call: Call, t: Any, seed: Tensor | None) -> Tensor:
    """Attention in torch's ops, with the kernel's dropout mask. It builds the whole L x S matrix."""
    p, scale, causal = call.settings.resolved(t.query)
    wide, group = summed_dtype(t.query.dtype), t.query.shape[1] // t.key.shape[1]
    key, value = (x.to(wide).repeat_interleave(group, 1) for x in (t.key, t.value))
    with torch.autocast(t.query.device.type, enabled=False):
        scores = t.query.to(wide) * scale @ key.mT
        if t.mask is not None:
            scores = scores + (t.mask if t.mask.is_floating_point() else t.mask.to(wide).log())
        if causal:
            scores = scores.masked_fill(scores.new_ones(scores.shape[2:], dtype=torch.bool).triu(1), -math.inf)
        blind = scores.isneginf().all(3, keepdim=True)
        weights = scores.masked_fill(blind, 0).softmax(3).masked_fill(blind, 0)
        if seed is not None:
            shape = noise_shape(t.query, key)
            factors = drawn(Noise("dropout", p), 1, call.backend, Spec(shape, wide, strides_for(shape)), seed)
            weights = weights * factors[..., : key.shape[2]]
        return (weights @ value).to(t.query.dtype)


class _Direction(Op):
    Settings = AttentionSettings

    def draws(self, settings: Any) -> bool:
        return bool(settings.p)

    def obstacle(self, call: Call, t: Any) -> str | None:
        if call.backend != "numba":
            return "attention has CPU kernels only"
        if any(x.dim() != 4 or 0 in x.shape for x in (t.query, t.key, t.value)) or t.query.shape[1] % t.key.shape[1]:
            return "the query, key and value are not batches of heads"
        if t.mask is not None and (t.mask.dim() != 4 or not _broadcasts(t.mask.shape, _scores(t))):
            return "the mask does not broadcast to the scores"
        return None if 0 <= call.settings.p <= 1 else "the rate is out of range"

    def inputs(self, call: Call, t: Any) -> tuple[Spec | None, ...]:
        (batches, _, _, size), dtype, keys = t.query.shape, t.query.dtype, t.key.shape[1:3]
        mask = t.mask
        if mask is not None:
            mask = _in_place(mask, mask.shape, mask.dtype if mask.dtype in (torch.bool, torch.float32) else dtype)
        return (
            _in_place(t.query, call.shape or (), dtype),
            _in_place(t.key, (batches, *keys, size), dtype),
            _in_place(t.value, (batches, *keys, t.value.shape[3]), dtype),
            mask,
            SEED if call.settings.p else None,
        )

    def forward_outputs(self, call: Call, t: Any) -> tuple[Spec, Spec]:
        (batches, heads, queries, _), dtype = t.query.shape, t.query.dtype
        shape = batches, heads, queries, t.value.shape[3]
        out = _dense(shape, dtype, call.strides or ()) if call.settings.follows_query else Spec(shape, dtype)
        return out, Spec((batches, heads, 2, queries), summed_dtype(dtype))


def _scores(t: Any) -> tuple[int, ...]:
    return (*t.query.shape[:3], t.key.shape[2])


class AttentionBackward(_Direction):
    name, Inputs, Outputs, results = "attention_backward", Saved, Gradients, 4

    def expects(self, call: Call, t: Saved) -> Any:
        out, stats = self.forward_outputs(call, t)
        grad_out = _in_place(t.grad_out, out.shape, out.dtype)
        return grad_out, *self.inputs(call, t), out._replace(dtype=stats.dtype), stats

    def outputs(self, call: Call, t: Saved) -> Any:
        mask = Spec(t.mask.shape, t.mask.dtype) if t.mask is not None and _learns_mask(call, t.mask) else None
        return *(_dense(x.shape, x.dtype, x.stride()) for x in (t.query, t.key, t.value)), mask

    def prepare(self, call: Call, like: Saved, out: Gradients) -> Launch:
        kernels = route.kernels(call.backend, "attention")
        launch = kernels.prepare_backward(call.settings.resolved(like.query), Backward(*like, *out))
        return lambda t, out: launch((*t, *out))

    def reference(self, call: Call, t: Saved) -> Any:
        """Recomputes attention in torch's ops and differentiates it, for second derivatives and batched gradients."""

        def attend(*inputs: Any) -> Tensor:
            return _weighted_values(call, Operands(*inputs), t.seed)

        return tuple(replayed_gradients(attend, (t.query, t.key, t.value, t.mask), t.grad_out))


def _learns_mask(call: Call, mask: Tensor) -> bool:
    return "mask" in call.wanted and mask.is_floating_point()


class AttentionForward(_Direction):
    name, Inputs, Outputs = "attention", Operands, Results

    def strides(self, settings: AttentionSettings, x: Tensor) -> tuple[int, ...]:
        return tuple(_dense(x.shape, x.dtype, x.stride()).strides or ())

    def expects(self, call: Call, t: Operands) -> Any:
        return self.inputs(call, t)

    def outputs(self, call: Call, t: Operands) -> Any:
        out, stats = self.forward_outputs(call, t)
        return out, out._replace(dtype=stats.dtype) if call.wanted and call.settings.copies_result else None, stats

    def prepare(self, call: Call, like: Operands, out: Results) -> Launch:
        kernels = route.kernels(call.backend, "attention")
        written = "result" if out.out is None else "out"
        examples = Forward(*like, getattr(out, written), out.stats)
        attend = kernels.prepare_forward(call.settings.resolved(like.query), examples)

        def launch(t: Operands, out: Results) -> None:
            attend((*t, getattr(out, written), out.stats))
            if out.out is not None:
                out.result.copy_(out.out)

        return launch

    def reference(self, call: Call, t: Operands) -> Tensor:
        p, scale, causal, follows_query, _ = call.settings
        if call.backend == "torch" or not p:
            grouped = t.query.shape[1] != t.key.shape[1]
            return F.scaled_dot_product_attention(
                t.query, t.key, t.value, t.mask, p, causal, scale=scale, enable_gqa=grouped
            )
        # The result gets the kernel's layout, because a dropout after it numbers the elements in memory order.
        order = _order(call.strides or t.query.stride()) if follows_query else [0, 1, 2, 3]
        out = _weighted_values(call, t, self.seed(t))
        return out.permute(order).contiguous().permute([order.index(axis) for axis in range(4)])

    def saves(self, call: Call) -> Sequence[str]:
        return *Operands._fields, "stats", "out" if call.settings.copies_result else "result"

    def backward(self, call: Call, grad_out: Tensor, **saved: Any) -> Operands:
        out = saved.pop("out" if call.settings.copies_result else "result")
        return Operands(*backward_op.run(call, Saved(grad_out, out=out, **saved)))


attention_op, backward_op = AttentionForward(), AttentionBackward()


def _is_ordinary(tensor: Any) -> bool:
    """Whether this is a strided tensor with real values. A CausalBias has none: only torch's function reads it."""
    bias = getattr(sys.modules.get("torch.nn.attention.bias"), "CausalBias", ())
    strided = isinstance(tensor, Tensor) and not tensor.is_nested and tensor.layout == torch.strided
    return strided and not isinstance(tensor, bias)


def _autocast(tensor: Any) -> Any:
    """Casts the tensor as autocast casts the arguments of `F.scaled_dot_product_attention`."""
    eligible = tensor is not None and tensor.is_floating_point() and tensor.dtype != torch.float64
    return tensor.to(torch.get_autocast_dtype(tensor.device.type)) if eligible else tensor


def _batch_shape(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, grouped: bool) -> list[int] | None:
    """The scores' shape without its last two axes, so ending in the heads. None if the shapes or dtypes do not fit."""
    if any(x.dim() < 2 + grouped or 0 in x.shape or x.dtype != query.dtype for x in (query, key, value)):
        return None
    if query.dtype not in route.FLOATS or query.shape[-1] != key.shape[-1] or key.shape[-2] != value.shape[-2]:
        return None
    rank = max(query.dim(), key.dim()) - 2
    shapes = [[1] * (rank + 2 - x.dim()) + list(x.shape[:-2]) for x in (query, key, value)]
    if grouped:
        if query.shape[-3] % key.shape[-3] or query.shape[-3] % value.shape[-3]:
            return None
        shapes = [[*shape[:-1], query.shape[-3]] for shape in shapes]
    batch = [other if size == 1 else size for size, other in zip(*shapes[:2], strict=True)]
    if not (_broadcasts(shapes[1], batch) and _broadcasts(shapes[2], batch)):
        return None
    if mask is not None and mask.dtype not in (torch.bool, torch.float32, query.dtype):
        return None
    return batch if mask is None or _broadcasts(mask.shape, (*batch, query.shape[-2], key.shape[-2])) else None


def _four_axes(x: Tensor, outer: Sequence[int], heads: int) -> Tensor:
    """x as [batch, heads, length, size]. Its leading axes are broadcast to `outer` and merged, and its heads are
    repeated until there are `heads` of them.
    """
    if x.dim() == 4 and len(outer) == 1 and x.shape[0] == outer[0] and x.shape[1] == heads:
        return x
    if x.dim() > 2 and 1 < x.shape[-3] < heads:
        x = x.repeat_interleave(heads // x.shape[-3], -3)
    return x.expand(*outer, heads, *x.shape[-2:]).reshape(-1, heads, *x.shape[-2:])


def attend(
    settings: AttentionSettings,
    query: Any,
    key: Any,
    value: Any,
    mask: Any,
    grouped: bool = False,
    generator: Generator | None = None,
) -> Tensor:
    """`scaled_dot_product_attention` on the kernels. Calls that they cannot take, bad input included, go to torch."""
    p, scale, causal, follows_query, copies_result = settings
    given, batch = (query, key, value, mask), None
    plain = isinstance(p, int | float) and (scale is None or isinstance(scale, int | float))
    plain = plain and isinstance(causal, bool) and isinstance(grouped, bool) and 0 <= p <= 1
    plain = plain and (mask is None or (_is_ordinary(mask) and not causal))
    plain = plain and all(_is_ordinary(x) for x in given[:3])
    plain = plain and all(x is None or x.device == query.device for x in given)
    if plain and p == 0:
        generator = None
    if plain and (generator is not None or route.has_attention_kernel(query)):
        if torch.is_autocast_enabled(query.device.type):
            query, key, value, mask = given = tuple(_autocast(x) for x in given)  # type: ignore[assignment]
        batch = _batch_shape(query, key, value, mask, grouped)
    if batch is None and generator is not None:  # torch's function takes no generator
        out = F.scaled_dot_product_attention(*given, 0, causal, scale=scale, enable_gqa=grouped)
        if p != 0 and (not plain or (out.numel() and key.numel())):
            raise ValueError("generator= needs plain strided tensors, and a dropout_p between 0 and 1")
        return out
    if batch is None or (p == 0 and route.torch_attends_faster(query)):
        if plain and p and not torch.compiler.is_dynamo_compiling() and internals.may_be_checkpointed():
            recomputation.check_draw("torch", query.device)
        return F.scaled_dot_product_attention(*given, p, causal, scale=scale, enable_gqa=grouped)

    *outer, heads = batch or [1]
    key_heads, value_heads = (x.shape[-3] if x.dim() > 2 else 1 for x in (key, value))
    key, value = (_four_axes(x, outer, key_heads if key_heads == value_heads else heads) for x in (key, value))
    if mask is not None:
        mask = mask[(None,) * (4 - mask.dim())] if mask.dim() < 4 else mask
        if len(outer) > 1:
            mask = _four_axes(mask, outer if math.prod(mask.shape[:-3]) != 1 else mask.shape[:-3], mask.shape[-3])
    # Backward subtracts sum(grad_out * out) for each query. Keys with a large mean would magnify the rounding error of
    # a half-precision `out`, so backward keeps a float32 copy.
    copies_result = copies_result or query.dtype in (torch.float16, torch.bfloat16)
    settings = AttentionSettings(
        float(p), None if scale is None else float(scale), causal, follows_query, copies_result
    )
    t = Operands(_four_axes(query, outer, heads), key, value, mask)
    if generator is None or route.has_attention_kernel(query):
        out = attention_op(settings, t, generator=generator)
    else:
        out = run_from(generator, attention_op, Call(settings, "torch"), t)
    return out if len(batch) == 2 else out.reshape(*batch, *out.shape[2:])
