"""Runs consecutive layers, fusing those that share a kernel."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from fastreg import torch_internals as internals
from fastreg.fusion import matcher, table
from fastreg.fusion.parts import ChainPart, DepthwisePart, Part
from fastreg.fusion.stretches import interception, kept_stretch, read_stretch
from fastreg.ops import memo, route, watching
from fastreg.ops.chain import ChainSettings, chain_op, channel_slopes
from fastreg.ops.depthwise import DepthwiseInputs, bind_depthwise
from fastreg.ops.watching import Watcher


@internals.uncompiled
def general_interception(tracing: bool) -> str | None:
    """Why every layer has to be called just now. `tracing` is whether Dynamo is."""
    if internals.all_module_calls_are_watched():
        return "a global module hook is registered"
    # A hook that came or went before the recomputation would divide the layers otherwise, and change what they save.
    if not tracing and internals.saves_may_be_recomputed():
        return "it is inside a non-reentrant checkpoint"
    return None


def _call_each(layers: Iterable[nn.Module], x: Any, reason: str, watcher: Watcher | None) -> Any:
    for layer in layers:
        if watcher is not None and reason:
            watcher.left_alone([layer], reason)
        x = layer(x)
    return x


def _run_chain(part: ChainPart, x: Tensor, watcher: Watcher | None) -> Any:
    layers, _, call, chain, norm, state, synchronised, exposed, slopes = part
    assert call is not None
    if (taken := x if norm is None else table.norm_input(norm, x)) is None:
        return _call_each(layers, x, "its norm does more with such an input than the kernel does", watcher)
    if synchronised:
        call = call.but(ChainSettings(chain, table.process_group(norm, x)))
    if slopes is not None:
        if x.dim() < 2 or not table.takes_slopes(x, slopes):
            return _call_each(layers, x, "PReLU is fused only on a CPU, with slopes that fit its input", watcher)
        slopes = channel_slopes(x, slopes)
    inputs = taken, None, slopes, *state, None, None, None
    bound = chain_op.bound_call(call, inputs) if is_dynamo_compiling() else memo.find(chain_op.bind, call, inputs)
    if bound.reason:
        return _call_each(layers, x, bound.reason, watcher)
    if watcher is not None:
        watcher.joined(layers)
    if exposed and (x.requires_grad or chain.norm) and (kept := matcher.insulate(taken)) is not taken:
        return chain_op.run(call, (kept, *inputs[1:]))
    return bound.run(inputs)


def _run_depthwise(part: DepthwisePart, x: Tensor, watcher: Watcher | None) -> Any:
    layers, convolution, depthwise, head, tail, apart = part
    reason: str | None
    if not x.is_cpu or x.dim() != 4:
        reason = "only batches of maps on a CPU have a kernel"
    elif (head.synchronised and table.process_group(head.norm, x)) or (
        tail.synchronised and table.process_group(tail.norm, x)
    ):
        reason = "its norms share their statistics with other processes"
    else:
        inputs = DepthwiseInputs(x, convolution.weight, convolution.bias, *head.state, *tail.state)
        run, reason = bind_depthwise(depthwise, inputs)
    if reason:
        if watcher is not None:
            watcher.left_alone([convolution], reason)
        return _run_parts(apart, x, watcher)
    if watcher is not None:
        watcher.joined(layers)
    return run()


def _run_parts(parts: Sequence[Part], x: Any, watcher: Watcher | None) -> Any:
    for part in parts:
        if isinstance(part, DepthwisePart) and isinstance(x, Tensor):
            x = _run_depthwise(part, x, watcher)
        elif isinstance(part, ChainPart) and part.call is not None and isinstance(x, Tensor):
            x = _run_chain(part, x, watcher)
        else:
            x = _call_each(part.layers, x, part.reason if isinstance(part, ChainPart) else "", watcher)
    return x


def run_layers(owner: nn.Module, layers: Sequence[nn.Module], x: Any) -> Any:
    """What calling each layer in turn gives. The owner keeps what is read from them."""
    tracing = is_dynamo_compiling()
    watcher = watching.current() if not tracing and watching.watchers else None
    keeps = not (tracing or internals.torch_is_watched())  # under a tracer the layers may hold fake tensors
    reason = "the model is being exported" if not keeps and route.captured() else general_interception(tracing)
    if reason:
        return _call_each(layers, x, reason, watcher)
    start = 0
    while start < len(layers):
        parts, stop, _ = kept_stretch(owner, layers, start) if keeps else read_stretch(layers, start)
        if parts:
            x = _run_parts(parts, x, watcher)
        if stop < len(layers):
            if watcher is not None and (reason := interception(layers[stop])):
                watcher.left_alone([layers[stop]], reason)
            # Called from this frame: after a graph break, Dynamo would compile a helper anew for each layer.
            x = layers[stop](x)
        start = stop + 1
    return x


def forward(self: nn.Sequential, input: Any) -> Any:
    """A fusing Sequential's."""
    return run_layers(self, [*iter(self)], input)
