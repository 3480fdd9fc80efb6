"""Runs a Sequential's layers, fusing those that share a kernel. Settings, modes and hooks are read at each call."""

# mypy: allow-untyped-defs

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastreg import torch_internals as internals
from fastreg.fusion import matcher, table
from fastreg.fusion.matcher import Norm, Run
from fastreg.ops import route
from fastreg.ops.call import Call
from fastreg.ops.chain import NO_NORM, Chain, Inputs, NormState, Settings, chain_op

# For `explain`. It is told of each chain that runs, with its backend, and of each reason to call layers unfused.
Observer = Callable[[Sequence[nn.Module], Chain | None, str], None] | None

# These return a new tensor and keep no reference to it.
_PRODUCERS = {nn.Conv2d, nn.Linear, nn.Conv1d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d}


def interception(layer: nn.Module) -> str | None:
    """Why calling the layer may do more than its class's forward."""
    if internals.has_hooks(layer):
        return "it has hooks"
    if "forward" in layer.__dict__ or internals.is_compiled_in_place(layer):
        return "its forward is replaced"
    return None


def _call_each(layers: Iterable[nn.Module], x: Any, reason: str | None, observer: Observer) -> Any:
    for layer in layers:
        if observer is not None and reason:
            observer([layer], None, reason)
        x = layer(x)
    return x


class _Part(NamedTuple):
    """Consecutive layers that share a kernel or, without a chain, are called."""

    start: int
    stop: int
    chain: Chain | None = None
    norm: int | None = None  # which layer that is
    exposed: bool = False  # whether backward keeps an input that other code holds
    reason: str | None = None  # why they are called, if it is worth telling
    active: bool = True  # False for layers that are off, and would return their input


def _divide(private: bool, *readings: tuple | str) -> list[_Part]:
    """`private` says whether only the Sequential holds the input of the first layer."""
    runs: list[Any] = [reading if isinstance(reading, str) else Run(*reading) for reading in readings]
    parts, start = [], 0
    while start < len(runs):
        joined, stop = runs[start], start + 1
        if isinstance(joined, str) or not matcher.may_lead(joined, private):
            refused = isinstance(joined, str)
            reason = joined if refused else matcher.SHARED_INPUT
            parts.append(_Part(start, stop, None, None, False, reason, refused or len(joined.steps) > 0))
            start, private = stop, private and not refused
            continue
        while stop < len(runs) and not isinstance(runs[stop], str):
            longer = matcher.join(joined, runs[stop])
            if longer is None:
                break
            joined, stop = longer, stop + 1
        chain = matcher.chain_of(joined.steps)
        if chain is None or len(joined.steps) < 2:
            parts += [_Part(start, start + 1), _Part(start + 1, stop, active=False)]
        else:
            norms = [i for i in range(start, stop) if runs[i].steps and isinstance(runs[i].steps[0], Norm)]
            exposed = not private and matcher.keeps_input(chain)
            parts.append(_Part(start, stop, chain, norms[0] if norms else None, exposed))
        start, private = stop, True
    return parts


_divide_remembered = functools.lru_cache(maxsize=1024)(_divide)


def _run_chain(layers: list[Any], part: _Part, state: NormState, x: Tensor, observer: Observer) -> Any:
    start, stop, chain, norm, exposed, _, _ = part
    assert chain is not None
    group = 0
    if norm is not None:
        layers[norm]._check_input_dim(x)
        group = layers[norm]._group(x) if table.is_ours(type(layers[norm])) else 0
    call, inputs = Call(Settings(chain, group), route.requested), Inputs(x, None, *state)
    plan = chain_op.plan(call, inputs)
    if plan.reason:
        return _call_each(layers[start:stop], x, plan.reason, observer)
    if observer is not None:
        observer(layers[start:stop], chain, plan.backend)
    if exposed and (x.requires_grad or chain.norm) and (kept := matcher.insulate(x)) is not x:
        return chain_op.run(call, Inputs(kept, None, *state))
    return plan.run(inputs)


def _run_known(layers: list[nn.Module], readers: list[table.Reader], x: Any, private: bool, observer: Observer) -> Any:
    """Run layers that all have a reader and are not intercepted, so that no other code runs between them."""
    if len(layers) == 1 and observer is None:
        return layers[0](x)
    if not torch.compiler.is_dynamo_compiling() and internals.saves_may_be_recomputed():
        # A hook that came or went in between would divide the layers otherwise, and change what they save.
        return _call_each(layers, x, "it is inside a non-reentrant checkpoint", observer)
    runs: list[Any] = [read(layer) for read, layer in zip(readers, layers)]  # noqa: B905  # the keyword is slow
    readings = [run if isinstance(run, str) else (run.steps, run.inplace) for run in runs]
    for part in (_divide if torch.compiler.is_dynamo_compiling() else _divide_remembered)(private, *readings):
        if part.chain is not None and isinstance(x, Tensor):
            x = _run_chain(layers, part, NO_NORM if part.norm is None else runs[part.norm].state, x, observer)
        elif part.active or observer is not None:
            x = _call_each(layers[part.start : part.stop], x, part.reason, observer)
    return x


def run_layers(layers: Iterable[nn.Module], x: Any, observer: Observer = None) -> Any:
    """What calling each layer in turn gives."""
    if internals.all_module_calls_are_watched():
        return _call_each(layers, x, "a global module hook is registered", observer)
    known: list[nn.Module] = []  # layers that have yet to run on x
    readers: list[table.Reader] = []
    private = False  # whether only this loop holds x
    for layer in layers:
        reader = table.reader(type(layer))
        reason = interception(layer) if reader is not None else None
        if reader is not None and reason is None:
            known.append(layer)
            readers.append(reader)
            continue
        if known:
            x = _run_known(known, readers, x, private, observer)
            known, readers = [], []
        if observer is not None and reason:
            observer([layer], None, reason)
        # Called from this frame: after a graph break, Dynamo would compile a helper anew for each layer, and give up.
        private = type(layer) in _PRODUCERS and not interception(layer)
        x = layer(x)
    return _run_known(known, readers, x, private, observer) if known else x


# A fusing Sequential's. Unannotated like torch's, so that TorchScript infers the same types.
def forward(self, input):  # noqa: ANN001, ANN201
    if not torch.jit.is_scripting():
        return run_layers(self, input)
    for layer in self:
        input = layer(input)
    return input
