"""batch norm -> activation -> depthwise convolution -> batch norm -> activation, or a part of it, on the CPU."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastreg.ops import route
from fastreg.ops.call import Call, Spec, if_given
from fastreg.ops.chain import NO_NORM, NormState, reference, run_chain
from fastreg.ops.layout import is_channels_last, standard_strides, strides_for
from fastreg.ops.op import Launch, Op
from fastreg.ops.parameters import parameter_dtype
from fastreg.ops.replay import replayed_gradients
from fastreg_kernels.depthwise import SIZES, STRIDES, Backward, Depthwise, Forward, between, is_side

__all__ = [
    "Depthwise",
    "DepthwiseInputs",
    "between",
    "depthwise_op",
    "fits",
    "is_side",
    "bind_depthwise",
    "run_depthwise",
]

_CPU_ONLY = "only the CPU has a kernel for depthwise convolutions"


class DepthwiseSettings(NamedTuple):
    depthwise: Depthwise
    channels_last: bool = False  # whatever x's layout is, as torch's result is for filters in that layout


class DepthwiseInputs(NamedTuple):
    x: Tensor
    filters: Tensor
    bias: Tensor | None = None
    head_weight: Tensor | None = None
    head_bias: Tensor | None = None
    head_mean: Tensor | None = None
    head_var: Tensor | None = None
    head_batches: Tensor | None = None
    tail_weight: Tensor | None = None
    tail_bias: Tensor | None = None
    tail_mean: Tensor | None = None
    tail_var: Tensor | None = None
    tail_batches: Tensor | None = None

    def states(self) -> tuple[NormState, NormState]:
        return NormState(*self[3:8]), NormState(*self[8:])


class DepthwiseOutputs(NamedTuple):
    y: Tensor
    z: Tensor | None
    stats: Tensor | None


class Saved(NamedTuple):
    """What backward reads. Only the torch reference needs the bias."""

    grad_y: Tensor
    x: Tensor
    filters: Tensor
    head_weight: Tensor | None
    head_bias: Tensor | None
    tail_weight: Tensor | None
    tail_bias: Tensor | None
    z: Tensor | None
    stats: Tensor | None
    bias: Tensor | None


class Gradients(NamedTuple):
    x: Tensor
    filters: Tensor | None
    bias: Tensor | None
    head_weight: Tensor | None
    head_bias: Tensor | None
    tail_weight: Tensor | None
    tail_bias: Tensor | None


def fits(size: int, stride: int, padding: int) -> bool:
    return size in SIZES and stride in STRIDES and 0 <= padding <= size // 2


def _output(call: Call, dtype: torch.dtype) -> Spec:
    depthwise, shape = call.settings.depthwise, call.shape or ()
    convolved = (*shape[:2], depthwise.convolved(shape[2]), depthwise.convolved(shape[3]))
    return Spec(convolved, dtype, strides_for(convolved, is_channels_last(shape, call.strides or ())))


def _convolution(call: Call, t: Any) -> tuple[Spec, Spec | None]:
    channels, size = (call.shape or ())[1], call.settings.depthwise.size
    filters = Spec((channels, 1, size, size), parameter_dtype(t.x.dtype, [t.filters]))
    return filters, if_given(t.bias, Spec((channels,), filters.dtype))


def _norm(call: Call, norm: str, dtype: torch.dtype, state: NormState) -> tuple[Spec | None, ...]:
    if not norm:
        return (None,) * len(state)
    vector = Spec((call.shape or ())[1:2], parameter_dtype(dtype, state[:4]))
    running = vector if norm == "running" else if_given(state.running_mean, vector)
    counter = if_given(state.batches, Spec((), torch.int64))
    return if_given(state.weight, vector), if_given(state.bias, vector), running, running, counter


def _stats(call: Call) -> Spec | None:
    depthwise = call.settings.depthwise
    return Spec((2, 2, (call.shape or ())[1]), torch.float64) if depthwise.head_norm or depthwise.tail_norm else None


def _in_steps(depthwise: Depthwise, t: DepthwiseInputs, side: Callable[..., Tensor], cast: bool) -> Tensor:
    """`side(chain, x, None, state)` runs a head or a tail. With `cast`, the filters take the dtype of halves."""
    x, filters, bias = t[:3]
    head, tail = t.states()
    if depthwise.head_norm:
        x = side(depthwise.head(), x, None, head)
    if cast and x.dtype.itemsize == 2:
        filters, bias = filters.to(x.dtype), None if bias is None else bias.to(x.dtype)
    z = F.conv2d(x, filters, bias, depthwise.stride, depthwise.padding, 1, filters.shape[0])
    return side(depthwise.tail(), z, None, tail) if depthwise.tail_norm else z


class _Direction(Op):
    Settings, layout_inputs = DepthwiseSettings, ("x",)

    def obstacle(self, call: Call, t: Any) -> str | None:
        depthwise, shape = call.settings.depthwise, call.shape or ()
        if call.backend != "numba":
            return _CPU_ONLY
        sides = (depthwise.head_norm, depthwise.head_activation), (depthwise.tail_norm, depthwise.tail_activation)
        if not fits(*depthwise[:3]) or any(side != ("", "") and side[0] not in ("batch", "running") for side in sides):
            return "it has a step that no kernel has"
        if len(shape) != 4 or not all(route.certainly(size > 0) for size in (*shape, *_output(call, t.x.dtype).shape)):
            return "the input is not a batch of maps that the filters fit"
        if not is_channels_last(shape, call.strides or ()) and call.strides != strides_for(shape):
            return "the input is neither contiguous nor channels last"
        return None


class DepthwiseBackward(_Direction):
    name, Inputs, Outputs, results = "depthwise_backward", Saved, Gradients, len(Gradients._fields)

    def _parameters(self, call: Call, t: Saved) -> dict[str, Spec | None]:
        depthwise, dtype = call.settings.depthwise, t.x.dtype
        head = _norm(call, depthwise.head_norm, dtype, NormState(t.head_weight, t.head_bias))
        tail = _norm(call, depthwise.tail_norm, dtype, NormState(t.tail_weight, t.tail_bias))
        return dict(zip(Gradients._fields[1:], (*_convolution(call, t), *head[:2], *tail[:2]), strict=True))

    def expects(self, call: Call, t: Saved) -> Any:
        output = _output(call, t.x.dtype)
        z = output if call.settings.depthwise.tail_norm else None
        specs = {"grad_y": output, "x": call.like(t.x.dtype), "z": z, "stats": _stats(call)} | self._parameters(call, t)
        return [specs[name] for name in Saved._fields]

    def outputs(self, call: Call, t: Saved) -> Any:
        parameters = self._parameters(call, t).items()
        return call.like(t.x.dtype), *(spec if name in call.wanted else None for name, spec in parameters)

    def prepare(self, call: Call, like: Saved, out: Gradients) -> Launch:
        kernels = route.kernels(call.backend, "depthwise")
        launch = kernels.prepare_backward(call.settings.depthwise, Backward(*like[:-1], *out))
        return lambda t, out: launch((*t[:-1], *out))

    def reference(self, call: Call, t: Saved) -> Any:
        """Forward again, in torch's ops: for second derivatives and batched gradients."""
        depthwise = call.settings.depthwise

        def forward(*inputs: Any) -> Tensor:
            found = dict(zip(Gradients._fields, inputs, strict=True))
            for index, (side, norm) in enumerate((("head", depthwise.head_norm), ("tail", depthwise.tail_norm))):
                if norm == "running" and t.stats is not None:
                    state = reference.frozen(t.x, found[f"{side}_weight"], found[f"{side}_bias"], t.stats[index])
                    found |= {f"{side}_mean": state.running_mean, f"{side}_var": state.running_var}
            return _in_steps(depthwise, DepthwiseInputs(**found), reference.run, cast=True)

        return tuple(replayed_gradients(forward, [getattr(t, name) for name in Gradients._fields], t.grad_y))


class DepthwiseForward(_Direction):
    name, Inputs, Outputs = "depthwise", DepthwiseInputs, DepthwiseOutputs
    mutable = ("head_mean", "head_var", "head_batches", "tail_mean", "tail_var", "tail_batches")

    def strides(self, settings: DepthwiseSettings, x: Tensor) -> tuple[int, ...]:
        return strides_for(x.shape, True) if settings.channels_last and x.dim() == 4 else standard_strides(x)

    def obstacle(self, call: Call, t: DepthwiseInputs) -> str | None:
        if reason := super().obstacle(call, t):
            return reason
        depthwise, statistics = call.settings.depthwise, [getattr(t, name) for name in self.mutable]
        statistics = [tensor for tensor in statistics if tensor is not None]
        if any(tensor.requires_grad for tensor in statistics):
            return "the running statistics require gradients"
        if len(set(map(id, statistics))) < len(statistics):
            return "the norms share their running statistics"
        for side, shape in ((depthwise.head(), t.x.shape), (depthwise.tail(), _output(call, t.x.dtype).shape)):
            if side.norm == "batch" and all(route.certainly(shape[axis] == 1) for axis in (0, 2, 3)):
                return "there is one value per channel"
            if not side.eps > 0:
                return "eps is not positive"
        return None

    def expects(self, call: Call, t: DepthwiseInputs) -> Any:
        depthwise, dtype, (head, tail) = call.settings.depthwise, t.x.dtype, t.states()
        norms = *_norm(call, depthwise.head_norm, dtype, head), *_norm(call, depthwise.tail_norm, dtype, tail)
        return call.like(dtype), *_convolution(call, t), *norms

    def outputs(self, call: Call, t: DepthwiseInputs) -> Any:
        y, norm = _output(call, t.x.dtype), call.settings.depthwise.tail_norm
        return y, y if norm == "batch" or (norm and call.wanted) else None, _stats(call)

    def updates(self, call: Call) -> Sequence[str]:
        head, tail = call.settings.depthwise.head_norm, call.settings.depthwise.tail_norm
        return (*self.mutable[:3],) * (head == "batch") + (*self.mutable[3:],) * (tail == "batch")

    def prepare(self, call: Call, like: DepthwiseInputs, out: DepthwiseOutputs) -> Launch:
        kernels = route.kernels(call.backend, "depthwise")
        launch = kernels.prepare_forward(call.settings.depthwise, Forward(*like, *out))
        return lambda t, out: launch((*t, *out))

    def preferred(self, call: Call, t: DepthwiseInputs) -> route.Route | None:
        return route.for_depthwise(t.x, call.settings.depthwise, is_channels_last(call.shape or (), call.strides or ()))

    def reference(self, call: Call, t: DepthwiseInputs) -> Tensor:
        """Step by step. Each side goes to the chain."""
        return _in_steps(call.settings.depthwise, t, reference.run if call.backend == "torch" else run_chain, cast=True)

    def saves(self, call: Call) -> Sequence[str]:
        return Saved._fields[1:]

    def backward(self, call: Call, grad_y: Tensor, **saved: Any) -> Any:
        grads = backward_op.run(call, Saved(grad_y, **saved))
        return DepthwiseInputs._make((*grads[:5], None, None, None, *grads[5:], None, None, None))


depthwise_op, backward_op = DepthwiseForward(), DepthwiseBackward()


def bind_depthwise(depthwise: Depthwise, t: DepthwiseInputs) -> tuple[Callable[[], Tensor], str | None]:
    """What gives the result of torch's layers on these tensors, and why if that is not the kernel."""
    x, dtype, reason = t.x, t.filters.dtype, None
    if torch.is_autocast_enabled("cpu") and dtype != torch.float64:
        dtype = torch.get_autocast_dtype("cpu")
        if x.dtype == torch.float32 and not depthwise.head_norm:
            t = t._replace(x=x.to(dtype))
    if not x.is_cpu or route.requested == "triton":
        reason = _CPU_ONLY
    elif t.x.dtype != dtype:
        reason = f"the convolution computes in {dtype}, but its input is {x.dtype}"
    else:
        bound = depthwise_op.bound_call(
            Call(DepthwiseSettings(depthwise, t.filters.stride(1) == 1), route.requested), t
        )
        if not (reason := bound.reason):
            return lambda: bound.run(t), None
    return lambda: _in_steps(depthwise, t, run_chain, cast=False), reason


def run_depthwise(
    depthwise: Depthwise,
    x: Tensor,
    filters: Tensor,
    bias: Tensor | None = None,
    head: NormState = NO_NORM,
    tail: NormState = NO_NORM,
) -> Tensor:
    """In one op where a kernel can, otherwise step by step, raising what torch raises."""
    return bind_depthwise(depthwise, DepthwiseInputs(x, filters, bias, *head, *tail))[0]()
