"""Agreement, step time and memory against stock torch, on the user's own model."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.nn import Module
from torch.overrides import TorchFunctionMode

from fastreg.nn import functional
from fastreg.ops.route import backend
from fastreg.tools.blocks import attention_in_torch, is_attention
from fastreg.tools.convert import convert, revert
from fastreg.tools.sandbox import call_on_copies, compile_apart, is_compiled, sandbox
from fastreg.tools.timing import saved_bytes, time_interleaved
from fastreg.torch_internals import DropoutBase, tree_leaves
from fastreg.training.wrappers import unwrapped

Tensors = Sequence[Tensor]


@dataclass(frozen=True, repr=False)
class Comparison:
    """What `compare` measured. Print it, or read its fields."""

    difference: dict[str, float]  # of "outputs", "gradients" and "buffers": the norm, relative to that of stock's
    seconds: dict[str, float]  # for a step of "torch" and of "fastreg"
    saved_bytes: dict[str, int]  # what that step keeps for backward, parameters aside

    @property
    def speedup(self) -> float:
        return self.seconds["torch"] / self.seconds["fastreg"]

    def __repr__(self) -> str:
        lines = [f"{'':24}{'torch':>10}{'fastreg':>10}"]
        for label, figures, scale in (
            ("step, ms", self.seconds, 1e3),
            ("saved for backward, MB", self.saved_bytes, 1e-6),
        ):
            stock, ours = figures["torch"] * scale, figures["fastreg"] * scale
            lines.append(f"{label:24}{stock:10.2f}{ours:10.2f}" + (f"{stock / ours:8.2f}x" if ours else ""))
        gaps = ", ".join(f"{what} {value:.1e}" for what, value in self.difference.items())
        return "\n".join([*lines, f"relative difference: {gaps}"])


class BorrowedMasks(TorchFunctionMode):
    """Gives torch's dropout functions the masks that the compile backend gives them, so that two runs can agree."""

    _OURS: dict[Callable, Callable] = {
        torch.nn.functional.dropout: functional.dropout,
        torch.nn.functional.alpha_dropout: functional.alpha_dropout,
        torch.nn.functional.scaled_dot_product_attention: functional.scaled_dot_product_attention,
        torch.dropout: lambda input, p, train: functional.dropout(input, p, train),
    }

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        return self._OURS.get(func, func)(*args, **kwargs or {})


def _floats(values: Any) -> list[Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, Tensor) and value.is_floating_point()]


def _norm(tensors: Tensors) -> float:
    return math.hypot(*(float(torch.linalg.vector_norm(t.detach().cpu().double())) for t in tensors))


def _difference(ours: Tensors, stock: Tensors) -> float:
    # Equal infinities, as in masked logits, agree and have no size.
    gaps = [torch.where(a == b, 0, a - b) for a, b in zip(ours, stock, strict=True)]
    return _norm(gaps) / (_norm([t.nan_to_num(0, 0, 0) for t in stock]) or 1)


class _Step:
    """Forward, then backward from fixed random gradients where there is something to differentiate."""

    def __init__(self, model: Module, args: tuple, kwargs: dict[str, Any]) -> None:
        self.model, self.args, self.kwargs = model, args, kwargs
        self.leaves = [t for t in _floats((args, kwargs, list(model.parameters()))) if t.requires_grad]
        self.incoming: list[Tensor] = []

    def __call__(self, forward: Callable[..., Any]) -> tuple[Tensors, Tensors]:
        outputs = _floats(call_on_copies(forward, self.args, self.kwargs))
        tracked = [y for y in outputs if y.requires_grad]
        if not tracked:
            return outputs, []
        if [t.shape for t in self.incoming] != [y.shape for y in tracked]:
            self.incoming = [torch.randn_like(y) for y in tracked]
        # Given edges in place of tensors, backward keeps BorrowedMasks on, which checkpointed layers need.
        ends, starts = ([get_gradient_edge(t) for t in tensors] for tensors in (tracked, self.leaves))
        grads = torch.autograd.grad(ends, starts, self.incoming, allow_unused=True)
        return outputs, [grad for grad in grads if grad is not None]

    def results(self, forward: Callable[..., Any]) -> dict[str, Tensors]:
        outputs, gradients = self(forward)
        buffers = [buffer.detach().clone() for buffer in _floats(list(self.model.buffers()))]
        return {"outputs": outputs, "gradients": [grad.to_dense() for grad in gradients], "buffers": buffers}


def differences(model: Module, forward: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> dict[str, float]:
    """How far one step on fastreg is from one on stock torch. `forward` is the model, or its compiled form."""
    step = _Step(model, args, kwargs)
    with sandbox(model):
        convert(model)
        ours = step.results(forward)
    with sandbox(model), attention_in_torch(), contextlib.nullcontext() if forward is model else BorrowedMasks():
        for layer in revert(model).modules():
            if isinstance(layer, DropoutBase) or is_attention(layer):
                convert(layer)
        stock = step.results(model)
    return {what: _difference(ours[what], stock[what]) for what in stock if stock[what]}


def compare(
    model: Module, /, *args: Any, compiled: bool | None = None, seconds: float = 2.0, **kwargs: Any
) -> Comparison:
    """Run `model(*args, **kwargs)` forward and backward on stock torch and on fastreg. The model is left as it was.

    The two take turns for about `seconds`. For their agreement, stock's run borrows fastreg's dropout masks. With
    `compiled`, which is the default for a compiled model, fastreg's run uses `torch.compile(backend="fastreg")`.
    """
    if not 0 <= seconds < math.inf:
        raise ValueError(f"seconds has to be finite and non-negative, but got {seconds}")
    compiled = is_compiled(model) if compiled is None else compiled
    model = unwrapped(model)
    forward: Callable[..., Any] = model
    if compiled:
        from fastreg.fusion.compile import compile_backend

        forward = compile_apart(model, compile_backend)
    difference = differences(model, forward, args, kwargs)
    step = _Step(model, args, kwargs)

    @functools.lru_cache(maxsize=1)  # so that only the first step of a turn pays for the swap
    def swap(direction: Callable[[Module], Module]) -> None:
        direction(model)

    def run_stock() -> None:
        swap(revert)
        with backend("torch"):
            step(model)

    def run_ours() -> None:
        swap(convert)
        step(forward)

    runs = {"torch": run_stock, "fastreg": run_ours}
    devices = [t.device for t in tree_leaves((args, kwargs, list(model.parameters()))) if isinstance(t, Tensor)]
    with sandbox(model):
        saved = {name: saved_bytes(run) for name, run in runs.items()}
        times = time_interleaved(runs, next((d for d in devices if d.type != "cpu"), torch.device("cpu")), seconds)
    return Comparison(difference, times, saved)
