"""The norms over rows: dropout or drop path -> + residual -> LayerNorm or RMSNorm.

Backward keeps the norm's input, a few numbers for each row and the seed. That input is an output of the op even where
the caller does not see it, so that second derivatives reach x and the residual through it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Generator, Tensor
from torch.compiler import is_dynamo_compiling

from fastreg.ops import memo, route
from fastreg.ops.call import SEED, Call, Spec, if_given
from fastreg.ops.dropout import Noise, Noised, applied, perturb_op
from fastreg.ops.layout import memory_format, strides_for
from fastreg.ops.masking import features_op
from fastreg.ops.op import Launch, Op
from fastreg.ops.parameters import first_dtype, parameter_dtype
from fastreg_kernels.chain import Chain
from fastreg_kernels.rows import Backward, Forward, Rows, working_dtype

__all__ = ["Rows", "RowsSettings", "Operands", "default_rms_eps", "rows_op", "run_norm", "run_rows"]


class RowsSettings(NamedTuple):
    rows: Rows
    normalized_shape: tuple[int, ...] | None  # None is the last axis, whatever its length
    x_dtype: torch.dtype
    y_dtype: torch.dtype
    residual: bool
    returns_sum: bool

    def combines(self) -> bool:
        """Whether dropout or a residual comes before the norm, so that its input is not x itself."""
        return self.residual or bool(self.rows.noise)


class Operands(NamedTuple):
    x: Tensor
    residual: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None
    seed: Tensor | None = None


class Normalised(NamedTuple):
    y: Tensor
    summed: Tensor | None
    stats: Tensor | None


class Saved(NamedTuple):
    grad_y: Tensor
    grad_summed: Tensor | None
    summed: Tensor
    seed: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    stats: Tensor


class Gradients(NamedTuple):
    grad_x: Tensor | None
    grad_residual: Tensor | None
    grad_weight: Tensor | None
    grad_bias: Tensor | None


def _mixable(first: torch.dtype, second: torch.dtype) -> bool:
    """Whether one kernel can take tensors of both dtypes."""
    return first in route.FLOATS and second in route.FLOATS and working_dtype(first) == working_dtype(second)


def _parameters(call: Call, device: torch.device, *given: Tensor | None) -> list[Spec | None]:
    """The Specs of the weight and bias, in the dtypes that torch accepts. RMSNorm takes any. LayerNorm takes y's or, on
    a CPU, float32 beside a half-precision y.
    """
    rows, dtype = call.settings.rows, call.settings.y_dtype
    if rows.centres():
        dtype = parameter_dtype(dtype, given, device.type == "cpu")
    elif _mixable(first := first_dtype(given, dtype), dtype):
        dtype = first
    return [if_given(tensor, Spec((call.shape or ())[-rows.axes :], dtype)) for tensor in given]


def _stats(call: Call) -> Spec:
    return Spec(call.settings.rows.stats_shape(call.shape), working_dtype(call.settings.y_dtype))


def _seed(call: Call) -> Spec | None:
    return SEED if call.settings.rows.noise else None


def _dropped(call: Call, x: Tensor, seed: Tensor) -> Tensor:
    """Applies the kernel's dropout or drop path mask to x in torch's ops, in the kernel's working precision."""
    rows, shape = call.settings.rows, call.shape or ()
    shape = (shape[0], *[1] * (len(shape) - 1)) if rows.noise == "drop_path" else shape
    like = Spec(shape, working_dtype(x.dtype), strides_for(shape))
    return applied(Noise("dropout", rows.amount), x, call.backend, like, seed)


def _torch_norm(rows: Rows, x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None) -> Tensor:
    if rows.centres():
        return F.layer_norm(x, shape, weight, bias, rows.eps)
    y = F.rms_norm(x, shape, weight, rows.eps)  # type: ignore[arg-type]
    return y if bias is None else (y + bias).to(y.dtype)


class _Direction(Op):
    Settings = RowsSettings

    def strides(self, settings: Any, x: Tensor) -> tuple[int, ...]:
        return strides_for(x.shape)

    def draws(self, settings: Any) -> bool:
        return bool(settings.rows.noise)

    def obstacle(self, call: Call, t: Any) -> str | None:
        settings, shape = call.settings, call.shape or ()
        if not all(route.certainly(size > 0) for size in shape):
            return "the input is empty"
        if not 0 < settings.rows.axes <= len(shape) - (settings.rows.noise == "drop_path"):
            return "the input has too few axes"
        if call.strides != strides_for(shape):
            return "the strides are not contiguous"
        return None if _mixable(settings.x_dtype, settings.y_dtype) else "no kernel mixes these dtypes"


class RowsBackward(_Direction):
    """The backward pass. In its Call, `wanted` names the gradients to compute, such as "grad_x"."""

    name, Inputs, Outputs, results = "rows_backward", Saved, Gradients, 4

    def expects(self, call: Call, t: Saved) -> Any:
        settings, like = call.settings, call.like(call.settings.y_dtype)
        summed = like if settings.combines() else call.like(settings.x_dtype)
        parameters = _parameters(call, t.grad_y.device, t.weight, t.bias)
        return like, if_given(t.grad_summed, like), summed, _seed(call), *parameters, _stats(call)

    def outputs(self, call: Call, t: Saved) -> Any:
        settings = call.settings
        residual = call.like(settings.y_dtype) if settings.residual else None
        specs = call.like(settings.x_dtype), residual, *_parameters(call, t.grad_y.device, t.weight, t.bias)
        return [spec if name in call.wanted else None for name, spec in zip(Gradients._fields, specs, strict=True)]

    def prepare(self, call: Call, like: Saved, out: Gradients) -> Launch:
        def tensors(t: Saved, out: Gradients) -> Backward:
            return Backward(t.grad_y, t.grad_summed, t.summed, t.weight, t.stats, t.seed, *out)

        launch = route.kernels(call.backend, "rows").prepare_backward(call.settings.rows, tensors(like, out))
        return lambda t, out: launch(tensors(t, out))

    def reference(self, call: Call, t: Saved) -> Any:
        """The gradients in torch's ops, for second derivatives and batched gradients."""
        rows, wide = call.settings.rows, working_dtype(t.summed.dtype)
        axes, centred, grad = tuple(range(-rows.axes, 0)), t.summed.to(wide), t.grad_y.to(wide)
        for _ in range(2 * rows.centres()):  # centring twice removes the rounding error of a large mean
            centred = centred - centred.mean(axes, keepdim=True)
        scale = (centred.square().mean(axes, keepdim=True) + rows.eps).rsqrt()
        unit, weighted = centred * scale, grad if t.weight is None else grad * t.weight
        level = weighted.mean(axes, keepdim=True) if rows.centres() else 0
        for_sum = scale * (weighted - level - unit * (weighted * unit).mean(axes, keepdim=True))
        for_sum = for_sum if t.grad_summed is None else for_sum + t.grad_summed
        terms = for_sum if t.seed is None else _dropped(call, for_sum, t.seed), for_sum, grad * unit, grad
        pairs = zip(terms, self.outputs(call, t), strict=True)
        return tuple(None if spec is None else term.sum_to_size(spec.shape).to(spec.dtype) for term, spec in pairs)


class RowsForward(_Direction):
    name, Inputs, Outputs, results = "rows", Operands, Normalised, 2

    def obstacle(self, call: Call, t: Operands) -> str | None:
        settings = call.settings
        if reason := super().obstacle(call, t):
            return reason
        sizes = zip(settings.normalized_shape or (), t.x.shape[-settings.rows.axes :], strict=False)
        if not all(route.certainly(stated == size) for stated, size in sizes):
            return "the input does not end in the normalized shape"
        if settings.combines():
            return None if _sum_dtype(t.x, t.residual) == settings.y_dtype else "autocast widens y, but not the sum"
        if not settings.rows.centres() and memory_format(t.x) != torch.contiguous_format:
            return "torch's RMSNorm keeps the channels last"
        return None

    def expects(self, call: Call, t: Operands) -> Any:
        settings = call.settings
        narrower = t.residual is not None and _mixable(t.residual.dtype, settings.y_dtype)
        residual = call.like(t.residual.dtype if narrower else settings.y_dtype)  # type: ignore[union-attr]
        parameters = _parameters(call, t.x.device, t.weight, t.bias)
        return call.like(settings.x_dtype), residual if settings.residual else None, *parameters, _seed(call)

    def outputs(self, call: Call, t: Operands) -> Any:
        settings, like = call.settings, call.like(call.settings.y_dtype)
        summed = like if settings.combines() and (settings.returns_sum or call.wanted) else None
        return like, summed, _stats(call) if call.wanted else None

    def prepare(self, call: Call, like: Operands, out: Normalised) -> Launch:
        launch = route.kernels(call.backend, "rows").prepare_forward(call.settings.rows, Forward(*like, *out))
        return lambda t, out: launch((*t, *out))

    def preferred(self, call: Call, t: Operands) -> route.Route | None:
        rows = call.settings.rows
        if rows.noise == "drop_path" and not t.x.is_cpu:
            # This is the rule for an unfused drop path, so that fusing does not change the random numbers.
            return route.for_shared_mask(t.x, 1, "dropout")
        # Route it like a chain that would cost torch as many passes over memory.
        alike = Chain(norm="batch", residual=call.settings.residual, noise=rows.perturbation())
        return route.for_chain(t.x, alike, False)

    def prepare_reference(self, call: Call, t: Operands) -> Callable[[Any], Any]:
        """Small norms often run in torch, so a norm with no other step calls torch's function directly."""
        rows, shape = call.settings[:2]
        if call.settings.combines() or shape is None:
            return super().prepare_reference(call, t)
        return lambda t: (_torch_norm(rows, t[0], shape, t[2], t[3]), None)

    def reference(self, call: Call, t: Operands) -> Any:
        settings, rows, summed = call.settings, call.settings.rows, t.x
        if rows.noise and call.backend == "torch":
            op, axes = (features_op, 1) if rows.noise == "drop_path" else (perturb_op, 0)
            summed = op.reference(call.but(Noise("dropout", rows.amount, axes)), Noised(summed))
        elif rows.noise:
            summed = _dropped(call, summed, self.seed(t))
        if t.residual is not None:
            summed = summed + t.residual
        if settings.combines() and call.backend != "torch":  # give the sum the kernel's dtype and layout
            summed = summed.to(_sum_dtype(t.x, t.residual)).contiguous()
        shape = (summed.size(-1),) if settings.normalized_shape is None else settings.normalized_shape
        return _torch_norm(rows, summed, shape, t.weight, t.bias), summed if settings.combines() else None

    def saves(self, call: Call) -> Sequence[str]:
        return "summed" if call.settings.combines() else "x", "weight", "bias", "seed", "stats"

    def backward(self, call: Call, grad_y: Tensor | None, grad_summed: Tensor | None, **saved: Any) -> Operands:
        settings, summed = call.settings, saved.pop("summed" if call.settings.combines() else "x")
        if grad_y is None:
            grad_y = torch.zeros_like(summed, dtype=settings.y_dtype)
        # Without noise, x and the residual have the same gradient, so it is computed once.
        shared = "x" in call.wanted and not settings.rows.noise and settings.x_dtype == settings.y_dtype
        wanted = tuple(f"grad_{name}" for name in call.wanted if not (shared and name == "residual"))
        grads = Operands(*backward_op.run(call._replace(wanted=wanted), Saved(grad_y, grad_summed, summed, **saved)))
        return grads._replace(residual=grads.x) if shared and "residual" in call.wanted else grads


rows_op, backward_op = RowsForward(), RowsBackward()


def _sum_dtype(x: Tensor, residual: Tensor | None) -> torch.dtype:
    return x.dtype if residual is None or residual.dim() == 0 else torch.promote_types(x.dtype, residual.dtype)


def default_rms_eps(x: Tensor, residual: Tensor | None = None) -> float:
    """Torch's default eps for RMSNorm: the machine epsilon of the dtype that it computes in."""
    wide = _sum_dtype(x, residual) in (torch.float64, torch.complex128)
    return torch.finfo(torch.float64 if wide else torch.float32).eps


def _under_autocast(norm: str, dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """The norm's dtype under CUDA autocast. Torch's versions differ in which norms they widen, so this tries it."""
    return _torch_norm(Rows(norm), torch.empty(0, 1, dtype=dtype, device=device), (1,), None, None).dtype


@functools.lru_cache(maxsize=256)
def _norm_call(norm: str, shape: tuple[int, ...], eps: float, x: torch.dtype, gpu: Any, backend: str) -> Call:
    """The cached Call for a norm with no other step. `gpu` is the device if CUDA autocast is on, or else False."""
    y = _under_autocast(norm, x, gpu) if gpu else x
    return Call(RowsSettings(Rows(norm, axes=len(shape), eps=eps), shape, x, y, False, False), backend)


def run_norm(norm: str, x: Tensor, shape: tuple[int, ...], weight: Any, bias: Any, eps: float) -> Tensor:
    """LayerNorm or RMSNorm with no other step."""
    if is_dynamo_compiling() or torch.SymInt in map(type, shape):  # a symbol cannot be hashed
        return run_rows(Rows(norm, axes=len(shape), eps=eps), Operands(x, None, weight, bias), shape)[0]
    gpu = x.is_cuda and torch.is_autocast_enabled("cuda") and x.device
    call, inputs = _norm_call(norm, shape, eps, x.dtype, gpu, route.requested), (x, None, weight, bias, None)
    return memo.find(rows_op.bind, call, inputs).run(inputs)[0]


def run_rows(
    rows: Rows,
    t: Operands,
    normalized_shape: tuple[int, ...] | None = None,
    returns_sum: bool = False,
    generator: Generator | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Returns the norm's output and, with `returns_sum`, its input. The caller has checked `rows.amount`. Bad input
    raises torch's error.
    """
    dtype = _sum_dtype(t.x, t.residual)
    if t.x.is_cuda and torch.is_autocast_enabled("cuda"):
        dtype = _under_autocast(rows.norm, dtype, t.x.device)
    settings = RowsSettings(rows, normalized_shape, t.x.dtype, dtype, t.residual is not None, returns_sum)
    y, summed = rows_op(settings, t, generator=generator if rows.noise else None)
    return y, (summed if settings.combines() else t.x) if returns_sum else None
