"""Reports what runs fused, by watching the code that does the fusing."""

import contextlib
import operator
import re
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx
from torch.nn import Conv2d, Identity, Module
from torch.nn.utils.parametrize import ParametrizationList
from torch.overrides import TorchFunctionMode

from fastreg import nn
from fastreg.fusion import matcher, norm_act, table
from fastreg.fusion.convert import installed
from fastreg.fusion.stretches import is_fusing_sequential
from fastreg.nn.standin import stock_class
from fastreg.ops.depthwise import DepthwiseInputs, bind_depthwise, run_depthwise
from fastreg.tools import foreign, huggingface
from fastreg.tools.convert import convert, modules_of
from fastreg.tools.explanation import Entry, Explanation, mode_of
from fastreg.tools.sandbox import call_on_copies, compile_apart, is_compiled, sandbox
from fastreg.tools.shift import DROPOUTS, has_rate, noise_before_norms
from fastreg.tools.watchers import WEIGHT_NOISE, Seen, Watch, steps_of
from fastreg.torch_internals import CHILDREN, InstanceNormBase, wrap_calls
from fastreg.training.monte_carlo import is_noise_layer
from fastreg.training.wrappers import unwrapped

_LISTED = (*table.LAYERS, nn.SyncBatchNorm, nn.LayerNorm, nn.RMSNorm)
_ALONE = "nothing next to it fits the same chain"
_SUBCLASS = "it is a subclass, which keeps its own behaviour"
_OFF = "it is off, and returns its input"
_TORCHS_ATTENTION = Seen(("attention",), "torch", "torch's is as fast here, or fastreg's does not take the call")
_COMPILING = 'Compiling with backend="fastreg"'


def is_attention(layer: Module) -> bool:
    """Whether `convert` sends the layer to attention's kernel."""
    torchs = stock_class(type(layer)) is torch.nn.MultiheadAttention
    return torchs or huggingface.attends(layer) or foreign.is_timm_attention(layer)


def _is_listed(layer: Module) -> bool:
    """Whether it gets an entry even if it runs none of fastreg's ops."""
    if isinstance(layer, Conv2d):
        return table.is_depthwise(layer)
    if isinstance(layer, torch.nn.RNNBase):
        return layer.dropout > 0
    if isinstance(layer, _LISTED):
        return not isinstance(layer, Identity)
    return is_noise_layer(layer) or _looks_like_a_step(layer)


def _looks_like_a_step(layer: Module) -> bool:
    """Whether it seems to be some library's norm or activation. Only what is listed depends on this guess."""
    homes = [kind.__module__.rpartition(".")[2] for kind in type(layer).__mro__]
    seems = "Norm" in type(layer).__name__ or any(home.startswith("activation") for home in homes)
    return seems and all(isinstance(child, Identity) for child in layer.children())


@dataclass
class _Running:
    layer: Module
    has_entry: bool = False


class _LayerWatcher(Watch, TorchFunctionMode):
    """Sees every module call without a hook, which would itself stop the fusion."""

    def __init__(self, model: Module) -> None:
        Watch.__init__(self, self.add)
        self.entries: list[Entry] = []
        self.names = {layer: name or type(layer).__name__ for name, layer in model.named_modules()}
        self.stack: list[_Running] = []
        self.reasons: dict[Module, str] = {}
        self.members: Sequence[Module] = ()  # the layers that the next op stands for
        self.outside_sequentials = False  # whether some step is where only the compile backend can fuse it
        self.fusing = {each for each in self.names if is_fusing_sequential(each) or installed(each) is norm_act.forward}
        for layer in self.names:
            wrap_calls(layer, self.call)

    def joined(self, layers: Sequence[Module]) -> None:
        self.members = layers

    def left_alone(self, layers: Sequence[Module], reason: str) -> None:
        self.reasons.update(dict.fromkeys(layers, reason))

    def name(self, layer: Module) -> str:
        return self.names.get(layer, type(layer).__name__)

    def call(self, layer: Module, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.stack.append(running := _Running(layer))
        start = len(self.entries)
        try:
            result = original(*args, **kwargs)
            if not running.has_entry and (is_attention(layer) or _is_listed(layer)) and not self.on_weights():
                self.entries.insert(start, Entry((self.name(layer),), *self.without_op(layer)))
            return result
        finally:
            self.stack.pop()

    def on_weights(self) -> bool:
        return any(isinstance(running.layer, ParametrizationList) for running in self.stack)

    def add(self, seen: Seen) -> None:
        if seen.steps == WEIGHT_NOISE or self.on_weights():
            return
        running, joined, self.members = self.stack[-1], self.members, ()
        running.has_entry |= not is_attention(running.layer) or "attention" in seen.steps
        reason = seen.reason or (self.why_alone() if len(seen.steps) == 1 and seen.steps != ("attention",) else "")
        members, steps = joined or [running.layer], seen.steps
        if any(isinstance(layer, InstanceNormBase) for layer in members) and "depthwise" not in steps:
            steps = tuple(step.replace("batch", "instance") for step in steps)  # on running statistics they are one op
        self.entries.append(Entry(tuple(map(self.name, members)), steps, seen.backend, reason))

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        """Sees the calls of torch's attention and dropout in the model's own code."""
        kwargs, steps = kwargs or {}, tuple[str, ...]()
        if self.stack and not self.in_op:
            layer = self.stack[-1].layer
            if func is F.scaled_dot_product_attention and not is_attention(layer):
                p = args[4] if len(args) > 4 else kwargs.get("dropout_p")
                steps = ("attention", "dropout") if p else ("attention",)
            elif func in DROPOUTS and kwargs["p"] and kwargs["training"] and not _is_listed(layer):
                steps = (func.__name__,)
        if steps:
            self.outside_sequentials = True
            reason = f"{type(layer).__name__}.forward calls torch's function"
            self.entries.append(Entry((self.name(layer),), steps, "torch", reason))
        return func(*args, **kwargs)

    def why_alone(self, otherwise: str = _ALONE) -> str:
        """Of the layer that is running, or of a function that it calls."""
        layer = self.stack[-1].layer
        caller = self.stack[-2].layer if _is_listed(layer) and len(self.stack) > 1 else layer
        if caller in self.fusing or _is_listed(caller):
            return self.reasons.pop(layer, otherwise)
        self.outside_sequentials = True
        return f"{type(caller).__name__}.forward calls it, not a Sequential"

    def without_op(self, layer: Any) -> Seen:
        """What a layer that has run none of fastreg's ops did instead."""
        kind = type(layer)
        if is_attention(layer):
            chosen = huggingface.implementation(layer) if huggingface.attends(layer) else "sdpa"
            reason = f'its attention implementation is "{chosen}", not "sdpa"'
            return _TORCHS_ATTENTION if chosen == "sdpa" else _TORCHS_ATTENTION._replace(reason=reason)
        if isinstance(layer, Conv2d):
            run = table.depthwise_layer(layer) if kind is Conv2d else _SUBCLASS
            reason = run if isinstance(run, str) else self.why_alone("only a Sequential on the CPU runs it on a kernel")
            return Seen(("depthwise",), "torch", reason)
        steps, read = (kind.__name__,), table.reader(layer) or table.LAYERS.get(kind)
        if isinstance(layer, torch.nn.RNNBase):
            return Seen(("dropout",), "torch", f"it is inside torch's {kind.__name__}" if layer.training else _OFF)
        if is_noise_layer(layer) and not (layer.training and has_rate(layer)):
            return Seen(steps, "torch", _OFF)
        if read is None:
            self.why_alone()
            if installed(layer):
                return Seen(steps, "torch", "torch's own ops run it on such an input")
            if isinstance(layer, _LISTED):
                return Seen(steps, "", _SUBCLASS)
            return Seen(steps, "torch", f"no kernel has this layer of {kind.__module__.partition('.')[0]}'s")
        if isinstance(run := read(layer), str):
            return Seen(steps, "torch", run)
        return Seen(
            steps_of(matcher.chain_of(run.steps)) or steps,
            "torch" if table.acting_class(layer) else "",
            self.why_alone(),
        )


def _watch_layers(model: Module, args: tuple, kwargs: dict[str, Any]) -> tuple[str, _LayerWatcher]:
    before = list(map(installed, modules_of(model)))
    converted, watcher = before == list(map(installed, modules_of(convert(model)))), _LayerWatcher(model)
    # A function mode would keep these off torch's fast path.
    fast = any(isinstance(layer, nn.MultiheadAttention) and not layer.training for layer in model.modules())
    with watcher.on(), contextlib.nullcontext() if fast else watcher:
        call_on_copies(model, args, kwargs)
    return "As it is" if converted else "After fastreg.convert(model)", watcher


def _origin(node: fx.Node) -> str:
    """The path of the innermost module around the node, from Dynamo's `L['model']._modules['layer1'].0.bn1`."""
    path, kind = next(reversed(node.meta.get("nn_module_stack", {}).values()), ("", None))
    path = path.replace(".forward.__self__", "")  # Dynamo reaches a converted layer through its bound forward
    parts = [part for part in re.findall(r"\w+", path)[2:] if part != CHILDREN]
    return ".".join(parts) or (kind.__name__ if kind else node.name)


class _GraphWatcher(fx.Interpreter):
    # Not the instance's, since Dynamo reuses graphs from one `explain` in the next.
    entries: ContextVar[list[Entry]] = ContextVar("entries")

    def run_node(self, node: fx.Node) -> Any:
        from fastreg.fusion.compile import recompute

        args, _ = self.fetch_args_kwargs_from_env(node)
        if node.target is recompute:
            return _GraphWatcher(args[0]).run(*args[1:])
        note, seen = node.meta.get("fastreg"), list[Seen]()
        if node.target is run_depthwise:
            depthwise, *tensors, head, tail = args
            if obstacle := bind_depthwise(depthwise, DepthwiseInputs(*tensors, *head, *tail))[1]:  # type: ignore[arg-type, misc]
                seen.append(Seen(("depthwise",), "torch", obstacle))
        with Watch(seen.append).on():
            result = super().run_node(node)
        names = tuple(dict.fromkeys(map(_origin, note.origins if note else [node])))
        for steps, backend, obstacle in [each for each in seen if each.steps != WEIGHT_NOISE] or self.without_op(node):
            alone = len(steps) == 1 and steps != ("attention",)
            reason = obstacle or (note.reason if note else "") or _ALONE * alone
            self.entries.get().append(Entry(names, steps, backend, reason))
        return result

    def without_op(self, node: fx.Node) -> list[Seen]:
        from fastreg.fusion import drop_path, nodes, patterns

        if node.target in patterns.CALLS or node.target is F.scaled_dot_product_attention:
            return [_TORCHS_ATTENTION]
        if note := node.meta.get("fastreg"):  # a step's note is on the last of any dropouts after it that are off
            step = note.origins[0] if node.target in (*DROPOUTS, torch.dropout) else node
            listed = step is not node and "fastreg" in step.meta
            return [] if listed else [Seen((getattr(step.target, "__name__", str(step.target)),), "torch", "")]
        factors = [each for each in node.all_input_nodes if each.op == "call_method" and drop_path.makes_factors(each)]
        return [Seen(("drop_path",), "torch", "")] if factors and nodes.calls(node, {operator.mul}) else []


def _watching_backend(module: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    from fastreg.fusion.compile import compile_backend

    compile_backend(module, example_inputs)
    return lambda *inputs: _GraphWatcher(module).run(*inputs)


def _watch_graphs(model: Module, args: tuple, kwargs: dict[str, Any]) -> list[Entry]:
    _GraphWatcher.entries.set(entries := list[Entry]())
    call_on_copies(compile_apart(model, _watching_backend), args, kwargs)
    return entries


def _try_compiling(model: Module, args: tuple, kwargs: dict[str, Any], uncompiled: list[Entry]) -> str:
    try:
        with sandbox(model):
            compiled = _watch_graphs(convert(model), args, kwargs)
    except Exception as error:  # the model has just run, so this is the answer
        return f"{_COMPILING} fails with {type(error).__name__}, which compiled=True shows in full."
    now, then = (sum(len(entry.steps) for entry in each if entry.fused) for each in (uncompiled, compiled))
    if then <= now:
        return f"{_COMPILING} fuses nothing more."
    return f"{_COMPILING} fuses {then} steps, against {now} without it."


def explain(model: Module, /, *args: Any, compiled: bool | None = None, **kwargs: Any) -> Explanation:
    """What `model(*args, **kwargs)` runs fused, what it does not, and why. The model is left as it was.

    A model of torch's layers is explained as `convert` would leave it. With `compiled=True`, which is the default for
    a compiled model, the answer is for `torch.compile(model, backend="fastreg")`. Where that backend might fuse more
    it is tried, which takes seconds, unless `compiled` is False.
    """
    wanted = is_compiled(model) if compiled is None else compiled
    model, advice = unwrapped(model), ""
    with sandbox(model):
        if wanted:
            setup, entries = 'Compiled with backend="fastreg"', _watch_graphs(model, args, kwargs)
        else:
            setup, watcher = _watch_layers(model, args, kwargs)
            entries = watcher.entries
    if compiled is None and not wanted and watcher.outside_sequentials:
        advice = _try_compiling(model, args, kwargs, entries)
    warnings = [
        f"noise from {source} reaches the {norm}, whose running statistics will be wrong once it is off. "
        "Call fastreg.recalibrate(model, batches) before evaluating."
        for norm, source in noise_before_norms(model, args, kwargs).items()
    ]
    return Explanation(setup, entries, warnings, mode_of(model), advice)
