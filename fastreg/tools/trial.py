"""Runs a case of the catalogue: its inputs, one library's step on them, and that step in float64."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from fastreg.tools.catalogue import Case, Shape
from fastreg.tools.libraries import Library
from fastreg.tools.timing import Run

Fill = Callable[[Tensor], Tensor]  # new values in the layout of a dense tensor
ALL = slice(None)


def normal_like(x: Tensor) -> Tensor:
    """Standard normal values in x's layout. Large tensors repeat a block whose length is prime, to save time."""
    block = torch.randn(min(x.numel(), 1_000_003), dtype=x.dtype, device=x.device)
    values = torch.cat([*[block] * (x.numel() // len(block)), block[: x.numel() % len(block)]])
    return values.as_strided(x.shape, x.stride())


def make_inputs(case: Case, device: torch.device | str, fill: Fill = normal_like) -> list[Tensor]:
    empty = partial(torch.empty, dtype=getattr(torch, case.dtype), device=device)

    def make(shape: Shape) -> Tensor:
        match case.layout:
            case "contiguous":
                return fill(empty(shape))
            case "channels_last":
                return fill(empty(shape[0], *shape[2:], shape[1]).movedim(-1, 1))
            case "channel slice":
                return fill(empty(shape[0], 2 * shape[1], *shape[2:]))[:, : shape[1]]
            case "every other column":
                return fill(empty(*shape[:-1], 2 * shape[-1]))[..., ::2]
        raise ValueError(f"there is no layout {case.layout!r}")

    return [make(shape).detach().requires_grad_(case.tracked) for shape in case.entry.inputs(case)]


def make_module(case: Case, nn: Library, device: torch.device | str) -> Module:
    layers = case.entry.layers(nn, case)
    module = layers[0] if len(layers) == 1 and case.way != "converted" else nn.Sequential(*layers)
    for layer in module.train(case.mode != "eval").modules():
        if case.mode == "frozen" and hasattr(layer, "running_mean"):
            layer.eval()
    return module.to(device)


def _tensors(y: Tensor | Sequence[Tensor]) -> list[Tensor]:
    return [y] if isinstance(y, Tensor) else list(y)


def _part(tensor: Tensor, channels: slice) -> Tensor:
    return tensor[(ALL, channels)[-tensor.dim() :]] if tensor.dim() else tensor


class Trial:
    """A step of the module, or of `forward` made from it: forward, and backward from `grads` if the case is tracked."""

    def __init__(
        self,
        case: Case,
        module: Module,
        inputs: Sequence[Tensor],
        forward: Callable[..., Any] | None = None,
        grads: Sequence[Tensor] | Fill = normal_like,
    ) -> None:
        self.case, self.module, self.inputs = case, module, inputs
        self.forward = forward = module if forward is None else forward
        if callable(grads):
            grads = [grads(torch.empty_like(y)) for y in _tensors(forward(*inputs))] if case.tracked else []
        self.grads = grads
        leaves = [*inputs, *(module.parameters() if case.way != "function" else ())]

        def step() -> Any:
            return (y := forward(*inputs)), torch.autograd.grad(y, leaves, grads)

        # The caller sets the gradient mode, so that a timing does not include switching it.
        self.run: Run = step if case.tracked else partial(forward, *inputs)

    def results(self, channels: slice = ALL) -> dict[str, list[Tensor]]:
        """Takes a step, and gives these channels of its outputs, gradients and buffers."""
        with torch.set_grad_enabled(self.case.tracked):
            y, grads = self.run() if self.case.tracked else (self.run(), ())
        buffers = self.module.buffers() if self.case.way != "function" else ()
        found = {"an output": _tensors(y), "a gradient": grads, "a buffer": buffers}
        return {what: [_part(tensor.detach(), channels) for tensor in tensors] for what, tensors in found.items()}

    def exact(self, nn: Library, device: torch.device | str, channels: slice = ALL) -> dict[str, list[Tensor]]:
        """The expected results of the next step for these channels, from `nn`'s layers in float64 and the same
        state.
        """

        def widened(tensor: Tensor) -> Tensor:
            dtype = torch.float64 if tensor.is_floating_point() else tensor.dtype
            return _part(tensor.detach(), channels).to(device, dtype, copy=True)

        module = make_module(self.case, nn, device)
        states = ([*each.parameters(), *each.buffers()] for each in (module, self.module))
        for target, source in zip(*states, strict=True):
            target.data = widened(source)
        inputs = [widened(x).requires_grad_(self.case.tracked) for x in self.inputs]
        grads = [widened(grad).contiguous() for grad in self.grads]  # torch's InstanceNorm misreads channels last
        return Trial(self.case, module, inputs, grads=grads).results()
