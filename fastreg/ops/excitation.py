"""Squeeze-and-excitation's mean of each map, and its product of each map with a gate, on the CPU in channels last.

Torch takes three passes for the product's two gradients, and widens halves in a copy before it averages them.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from fastreg.ops import route
from fastreg.ops.call import Call, Spec
from fastreg.ops.layout import is_channels_last
from fastreg.ops.op import Launch, Op


class ExcitationSettings(NamedTuple):
    """These ops have no settings."""


class Maps(NamedTuple):
    x: Tensor


class Gated(NamedTuple):
    x: Tensor
    gate: Tensor  # [N, C, 1, 1]


class Saved(NamedTuple):
    grad_y: Tensor
    x: Tensor
    gate: Tensor


def _specs(call: Call, x: Tensor) -> tuple[Spec, Spec]:
    """The Specs of the [N, C, H, W] maps, and of an [N, C, 1, 1] tensor with one number for each map."""
    return call.like(x.dtype), Spec((*(call.shape or ())[:2], 1, 1), x.dtype)


class _OverMaps(Op):
    Settings = ExcitationSettings

    def obstacle(self, call: Call, t: Any) -> str | None:
        shape = call.shape or ()
        fits = call.backend == "numba" and len(shape) == 4 and all(route.certainly(size > 0) for size in shape)
        return None if fits and is_channels_last(shape, call.strides or ()) else "it takes channels-last maps on a CPU"


class Average(_OverMaps):
    name, Inputs, Outputs = "average_maps", Maps, Maps

    def expects(self, call: Call, t: Maps) -> Any:
        return _specs(call, t.x)[:1]

    def outputs(self, call: Call, t: Maps) -> Any:
        return _specs(call, t.x)[1:]

    def prepare(self, call: Call, like: Maps, out: Maps) -> Launch:
        share = out.x.numel() / like.x.numel()
        launch = route.kernels(call.backend, "excitation").prepare(like.x, None, None, None, out.x, share)
        return lambda t, out: launch(t[0], None, None, None, out[0])

    def reference(self, call: Call, t: Maps) -> Tensor:
        return t.x.mean((2, 3), keepdim=True)

    def backward(self, call: Call, grad: Tensor) -> Maps:
        shape: Any = call.shape
        return Maps((grad / (shape[2] * shape[3])).expand(shape))


class GateBackward(_OverMaps):
    name, Inputs, Outputs, results = "gate_maps_backward", Saved, Gated, 2

    def expects(self, call: Call, t: Saved) -> Any:
        return call.like(t.x.dtype), *_specs(call, t.x)

    def outputs(self, call: Call, t: Saved) -> Any:
        return _specs(call, t.x)

    def prepare(self, call: Call, like: Saved, out: Gated) -> Launch:
        launch = route.kernels(call.backend, "excitation").prepare(*like, *out)
        return lambda t, out: launch(*t, *out)

    def reference(self, call: Call, t: Saved) -> Any:
        return t.grad_y * t.gate, (t.grad_y * t.x).sum((2, 3), keepdim=True)


class Gate(_OverMaps):
    name, Inputs, Outputs = "gate_maps", Gated, Maps

    def expects(self, call: Call, t: Gated) -> Any:
        return _specs(call, t.x)

    def outputs(self, call: Call, t: Gated) -> Any:
        return _specs(call, t.x)[:1]

    def prepare(self, call: Call, like: Gated, out: Maps) -> Launch:
        launch = route.kernels(call.backend, "excitation").prepare(like.x, None, like.gate, out.x, None)
        return lambda t, out: launch(t[0], None, t[1], out[0], None)

    def reference(self, call: Call, t: Gated) -> Tensor:
        return t.x * t.gate

    def saves(self, call: Call) -> Sequence[str]:
        return Gated._fields

    def backward(self, call: Call, grad_y: Tensor, x: Tensor, gate: Tensor) -> Gated:
        return Gated(*backward_op.run(call, Saved(grad_y, x, gate)))


average_op, gate_op, backward_op = Average(), Gate(), GateBackward()


def _call() -> Call:
    """The Call for these ops. They replace torch's own, so a forced backend with no kernel falls back without error."""
    return Call(ExcitationSettings(), "auto" if route.requested in ("auto", "numba") else "torch")


def average_maps(x: Tensor) -> Tensor:
    return average_op.run(_call(), Maps(x))


def gate_maps(x: Tensor, gate: Tensor) -> Tensor:
    return gate_op.run(_call(), Gated(x, gate))
