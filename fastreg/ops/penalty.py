"""L1 and L2 penalties over many tensors, with one call for each dtype and device among them."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastreg.ops import route
from fastreg.ops.call import Call, Spec
from fastreg.ops.dropout import Output
from fastreg.ops.layout import dense_strides
from fastreg.ops.op import Launch, Op
from fastreg_kernels.penalty import padded


class Coefficients(NamedTuple):
    l1: float
    l2: float = 0.0


class Weights(NamedTuple):
    weights: list[Tensor]


class Upstream(NamedTuple):
    upstream: Tensor
    weights: list[Tensor]


class Nothing(NamedTuple):
    pass


def check_coefficients(**coefficients: float) -> None:
    for name, value in coefficients.items():
        if isinstance(value, Tensor):
            raise TypeError(f"{name} has to be a number; to scale a penalty by a tensor, multiply the result")
        if not 0 <= value < math.inf:
            raise ValueError(f"{name} has to be finite and non-negative, but got {value}")


def _wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype to sum in: at least float32, since float16 would overflow."""
    return torch.promote_types(dtype, torch.float32)


def _added(terms: Sequence[Tensor]) -> Tensor:
    return sum((term.to(terms[0].device) for term in terms[1:]), terms[0])


class _OverWeights(Op):
    Settings = Coefficients
    Inputs: Any = Weights

    def obstacle(self, call: Call, t: Any) -> str | None:
        return None if all(route.certainly(w.numel() > 0) for w in t.weights) else "a tensor is empty"

    def expects(self, call: Call, t: Any) -> Any:
        return ([Spec(w.shape, t.weights[0].dtype, dense_strides(w)) for w in t.weights],)


class PenaltyGradient(_OverWeights):
    """Writes the gradients of all the weights into one flat tensor."""

    name, Inputs, Outputs = "penalty_gradient", Upstream, Output

    def expects(self, call: Call, t: Upstream) -> Any:
        return Spec((), _wide(t.weights[0].dtype)), *super().expects(call, t)

    def outputs(self, call: Call, t: Upstream) -> Any:
        return (Spec((sum(padded(w.numel()) for w in t.weights),), t.weights[0].dtype),)

    def prepare(self, call: Call, like: Upstream, out: Output) -> Launch:
        gradient = route.kernels(call.backend, "penalty").gradient
        return lambda t, out: gradient(t.weights, *call.settings, t.upstream, out.y)


class Penalty(_OverWeights):
    name, Outputs = "penalty", Output

    def outputs(self, call: Call, t: Weights) -> Any:
        return (Spec((), _wide(t.weights[0].dtype)),)

    def prepare(self, call: Call, like: Weights, out: Output) -> Launch:
        total = route.kernels(call.backend, "penalty").total
        return lambda t, out: out.y.copy_(total(t.weights, *call.settings))

    def reference(self, call: Call, t: Weights) -> Tensor:
        (l1, l2), terms = call.settings, []
        for tensor in t.weights:
            w = tensor.abs() if tensor.is_complex() else tensor
            w = w.to(_wide(w.dtype))
            terms.append(l1 * w.abs().sum() + l2 * w.square().sum() if l2 else l1 * w.abs().sum())
        return _added(terms)

    def saves(self, call: Call) -> Sequence[str]:
        return ("weights",)

    def backward(self, call: Call, upstream: Tensor, weights: list[Tensor]) -> Weights:
        (l1, l2), inputs = call.settings, Upstream(upstream, weights)
        bound = gradient_op.bound_call(call, inputs)
        if bound.reason or torch.is_grad_enabled():  # unlike the kernel, torch's ops can be differentiated and batched
            slopes = (l1 * w.sign() + 2 * l2 * w if l2 else l1 * w.sign() for w in weights)
            return Weights([(upstream * slope).to(slope.dtype) for slope in slopes])
        together, grads, position = bound.run(inputs), [], 0
        for w in weights:
            grads.append(together.as_strided(w.shape, dense_strides(w), position))
            position += padded(w.numel())
        return Weights(grads)


class Shrink(_OverWeights):
    """Soft-thresholds by `l1`."""

    name, Outputs, results, mutable = "shrink", Nothing, 0, ("weights",)

    def outputs(self, call: Call, t: Weights) -> Any:
        return ()

    def prepare(self, call: Call, like: Weights, out: Nothing) -> Launch:
        shrink = route.kernels(call.backend, "penalty").shrink
        return lambda t, _: shrink(t.weights, call.settings.l1)

    def reference(self, call: Call, t: Weights) -> None:
        for tensor in t.weights:
            w = tensor.to(_wide(tensor.dtype))
            tensor.copy_(w.sgn() * (w.abs() - call.settings.l1).clamp(min=0))


gradient_op, penalty_op, shrink_op = PenaltyGradient(), Penalty(), Shrink()


def _groups(tensors: Iterable[Tensor]) -> list[Weights]:
    """Groups the tensors by dtype and device. Frozen tensors get their own groups, so that they are not saved for
    backward, and so do empty ones, which the kernel does not take.
    """
    groups: dict[tuple, list[Tensor]] = {}
    for tensor in tensors:
        groups.setdefault((tensor.dtype, tensor.device, tensor.requires_grad, tensor.numel() == 0), []).append(tensor)
    for dtype, _, _, _ in groups:
        if not (dtype.is_floating_point or dtype.is_complex):
            raise TypeError(f"a penalty needs floating-point tensors, but got {dtype}")
    return [Weights(group) for group in groups.values()]


def penalty(tensors: Sequence[Tensor], l1: float, l2: float) -> Tensor:
    """l1 * sum(|w|) + l2 * sum(w^2) over at least one tensor. The caller has checked the coefficients."""
    return _added([penalty_op(Coefficients(l1, l2), group) for group in _groups(tensors)])


def shrink(tensors: Sequence[Tensor], threshold: float) -> None:
    """Soft-threshold distinct tensors in place, outside autograd."""
    with torch.no_grad():
        for group in _groups(tensors):
            shrink_op(Coefficients(threshold), group)
