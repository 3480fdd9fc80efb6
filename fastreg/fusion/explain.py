"""Reports what runs fused, by watching the code that does the fusing."""

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, fx
from torch.nn import Identity, Module
from torch.utils._pytree import tree_leaves

from fastreg import nn
from fastreg.fusion import layers
from fastreg.fusion.convert import convert, modules_of
from fastreg.fusion.matcher import Step
from fastreg.fusion.sandbox import call_on_copies, compile_apart, is_compiled, sandbox, unwrapped
from fastreg.fusion.shift import noise_before_norms
from fastreg.ops import dispatch
from fastreg.ops.chain import Chain, route, run_chain
from fastreg.ops.dropout import perturb

_ALONE = "nothing next to it fits the same chain"


class Entry(NamedTuple):
    """One chain, or one operation that could have been part of one."""

    layers: tuple[str, ...]  # their names in the model
    steps: tuple[str, ...]
    backend: str  # "numba", "triton" or "torch"; empty for a forward that fastreg does not know
    reason: str = ""  # why it is not fused, or why the chain goes no further

    @property
    def fused(self) -> bool:
        return len(self.steps) > 1 and self.backend in ("numba", "triton")


@dataclass(frozen=True, repr=False)
class Explanation:
    """What `explain` found. Print it, or read its fields."""

    setup: str
    entries: list[Entry]  # in the order in which they ran
    warnings: list[str]

    def __repr__(self) -> str:
        rows = [
            ("fused" if e.fused else "alone", e.backend, " > ".join(e.steps), ", ".join(e.layers), e.reason)
            for e in self.entries
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        fused = sum(entry.fused for entry in self.entries)
        heading = f"{self.setup}: {fused} fused, {len(rows) - fused} alone"
        return "\n".join([heading, *table, *(f"Warning: {warning}" for warning in self.warnings)])


def _steps(chain: Chain) -> tuple[str, ...]:
    norm, residual, pool = "batch_norm" * bool(chain.norm), "add" * chain.residual, "max_pool" * bool(chain.window)
    return tuple(filter(None, (chain.pre, norm, residual, chain.post, chain.noise, pool)))


class _LayerWatcher:
    """Sees every module call without a hook, which would itself stop the fusion."""

    def __init__(self, model: Module) -> None:
        self.entries: list[Entry] = []
        self.names = {layer: name or type(layer).__name__ for name, layer in model.named_modules()}
        self.callers: list[Module] = []
        self.reasons: dict[Module, str] = {}
        for layer in self.names:
            vars(layer)["_call_impl"] = functools.partial(self.call, layer, layer._call_impl)

    def observe(self, run: Sequence[Module], chain: Chain | None, detail: str) -> None:
        if chain is None:
            self.reasons.update(dict.fromkeys(run, detail))
        else:
            self.entries.append(Entry(tuple(self.name(layer) for layer in run), _steps(chain), detail))

    def name(self, layer: Module) -> str:
        return self.names.get(layer, type(layer).__name__)

    def call(self, layer: Module, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(layer, tuple(layers.READERS)) and not isinstance(layer, Identity):
            self.entries.append(self.describe(layer, tree_leaves((args, kwargs))[0]))
        self.callers.append(layer)
        try:
            return original(*args, **kwargs)
        finally:
            self.callers.pop()

    def describe(self, layer: Module, x: Tensor) -> Entry:
        names, kind = (self.name(layer),), type(layer)
        reason = self.reasons.pop(layer, _ALONE)
        if kind not in layers.READERS:
            return Entry(names, (kind.__name__,), "", "it is a subclass, which keeps its own behaviour")
        if self.callers and type(self.callers[-1]).forward is not nn.Sequential.forward:
            reason = f'{type(self.callers[-1]).__name__}.forward calls it: compile with backend="fastreg" to fuse there'
        step = layers.read(layer)
        if not isinstance(step, Step):
            return Entry(names, (kind.__name__,), "torch", step)
        if step.chain is None:
            return Entry(names, (kind.__name__,), "torch", "it is off, and returns its input")
        backend, obstacle = "torch", None
        if step.chain.norm or step.chain.noise:
            backend, obstacle = route(step.chain, x, None, step.state) if step.chain.norm else dispatch.route(x)
        return Entry(names, _steps(step.chain), "" if "forward" in vars(layer) else backend, obstacle or reason)


def _watch_layers(model: Module, args: tuple, kwargs: dict[str, Any]) -> tuple[str, list[Entry]]:
    classes = [id(type(module)) for module in modules_of(model)]  # a stand-in equals its stock class
    converted = classes == [id(type(module)) for module in modules_of(convert(model))]
    watcher = _LayerWatcher(model)
    layers.observer = watcher.observe
    try:
        call_on_copies(model, args, kwargs)
    finally:
        layers.observer = None
    return "As it is" if converted else "After fastreg.convert(model)", watcher.entries


def _origin(node: fx.Node) -> str:
    """The path of the innermost module around the node, from Dynamo's `L['model']._modules['layer1'].0.bn1`."""
    path, kind = next(reversed(node.meta.get("nn_module_stack", {}).values()), ("", None))
    parts = [part for part in re.findall(r"\w+", path)[2:] if part != "_modules"]
    return ".".join(parts) or (kind.__name__ if kind else node.name)


class _GraphWatcher(fx.Interpreter):
    entries: list[Entry] = []  # shared, since Dynamo reuses graphs from one `explain` in the next

    def run_node(self, node: fx.Node) -> Any:
        from fastreg.fusion.compile import recompute

        args, _ = self.fetch_args_kwargs_from_env(node)
        if node.target is recompute:
            return _GraphWatcher(args[0]).run(*args[1:])
        if note := node.meta.get("fastreg"):
            steps, backend, obstacle = (getattr(node.target, "__name__", str(node.target)),), "torch", None
            if node.target is run_chain:
                steps, (backend, obstacle) = _steps(args[0]), route(*args)  # type: ignore[assignment]
            elif node.target is perturb:
                steps, (backend, obstacle) = (args[1],), dispatch.route(args[0])
            names = tuple(dict.fromkeys(map(_origin, note.origins)))
            self.entries.append(Entry(names, steps, backend, obstacle or note.reason or _ALONE * (len(steps) == 1)))
        return super().run_node(node)


def _watching_backend(module: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    from fastreg.fusion.compile import compile_backend

    compile_backend(module, example_inputs)
    return lambda *inputs: _GraphWatcher(module).run(*inputs)


def _watch_graphs(model: Module, args: tuple, kwargs: dict[str, Any]) -> tuple[str, list[Entry]]:
    import fastreg.fusion.compile  # noqa: F401  # it has to be loaded before Dynamo traces

    _GraphWatcher.entries = []
    call_on_copies(compile_apart(model, _watching_backend), args, kwargs)
    return 'Compiled with backend="fastreg"', _GraphWatcher.entries


def explain(model: Module, /, *args: Any, compiled: bool | None = None, **kwargs: Any) -> Explanation:
    """What `model(*args, **kwargs)` runs fused, what it does not, and why. The model is left as it was.

    A model of torch's layers is explained as `convert` would leave it. With `compiled`, which is the default for a
    compiled model, the answer is for `torch.compile(model, backend="fastreg")`.
    """
    compiled = is_compiled(model) if compiled is None else compiled
    model = unwrapped(model)
    with sandbox(model):
        setup, entries = (_watch_graphs if compiled else _watch_layers)(model, args, kwargs)
    warnings = [
        f"noise from {source} reaches the BatchNorm {norm}, whose running statistics will be wrong once it is off. "
        "Call fastreg.recalibrate(model, batches) before evaluating."
        for norm, source in noise_before_norms(model, args, kwargs).items()
    ]
    return Explanation(setup, entries, warnings)
