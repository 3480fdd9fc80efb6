"""Reports what runs fused, by watching the code that does the fusing."""

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, fx
from torch.nn import Conv2d, Identity, Module, Sequential

from fastreg import nn
from fastreg.fusion import layers, matcher, norm_act, table
from fastreg.fusion.convert import is_fusing
from fastreg.ops import route
from fastreg.ops.call import Call
from fastreg.ops.chain import NO_NORM, Chain, NormState, Operands, Settings, chain_op, run_chain
from fastreg.ops.depthwise import Depthwise, DepthwiseInputs, plan_depthwise, run_depthwise
from fastreg.ops.dropout import Noise, Noised, perturb, perturb_op
from fastreg.tools import blocks, huggingface
from fastreg.tools.convert import convert, modules_of
from fastreg.tools.sandbox import call_on_copies, compile_apart, is_compiled, sandbox
from fastreg.tools.shift import noise_before_norms
from fastreg.torch_internals import tree_leaves
from fastreg.training.wrappers import unwrapped

_KNOWN = (*table.LAYERS, nn.SyncBatchNorm, nn.GaussianNoise, nn.GaussianDropout)
_ALONE = "nothing next to it fits the same chain"
_SUBCLASS = "it is a subclass, which keeps its own behaviour"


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


def _steps(chain: Chain | Depthwise) -> tuple[str, ...]:
    if isinstance(chain, Depthwise):
        return *_steps(chain.head()), "depthwise", *_steps(chain.tail())
    norm, residual, pool = "batch_norm" * bool(chain.norm), "add" * chain.residual, "max_pool" * bool(chain.window)
    return tuple(
        filter(None, (chain.pre, norm, "drop_path" * chain.drop_path, residual, chain.post, chain.noise, pool))
    )


def _route(
    chain: Chain,
    x: Tensor,
    residual: Tensor | None = None,
    state: NormState = NO_NORM,
    group: int = 0,
    factors: Tensor | None = None,
) -> tuple[str, str | None]:
    """What does the arithmetic, and why if that is torch."""
    if chain == Chain(noise=chain.noise, amount=chain.amount):
        plan = perturb_op.plan(Call(Noise(chain.noise, chain.amount), route.requested), Noised(x))
    else:
        plan = chain_op.plan(Call(Settings(chain, group), route.requested), Operands(x, residual, *state, factors))
    return "torch" if plan.reason else plan.backend, plan.reason


class _LayerWatcher:
    """Sees every module call without a hook, which would itself stop the fusion."""

    def __init__(self, model: Module) -> None:
        self.entries: list[Entry] = []
        self.names = {layer: name or type(layer).__name__ for name, layer in model.named_modules()}
        self.callers: list[Module] = []
        self.reasons: dict[Module, str] = {}
        self.fusing = set(filter(is_fusing, self.names))
        for layer in self.fusing:
            watched: Any = functools.partial(self.forward, layer)
            watched.__func__ = layer.forward.__func__  # so that it still counts as fusing
            vars(layer)["forward"] = watched
        for layer in self.names:
            vars(layer)["_call_impl"] = functools.partial(self.call, layer, layer._call_impl)

    def forward(self, layer: Any, input: Any) -> Any:
        return (layers.run_layers if isinstance(layer, Sequential) else norm_act.run)(layer, input, self.observe)

    def observe(self, run: Sequence[Module], chain: Chain | Depthwise | None, detail: str) -> None:
        if chain is None:
            self.reasons.update(dict.fromkeys(run, detail))
        else:
            self.entries.append(Entry(tuple(self.name(layer) for layer in run), _steps(chain), detail))

    def name(self, layer: Module) -> str:
        return self.names.get(layer, type(layer).__name__)

    def call(self, layer: Module, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(layer, _KNOWN) and not isinstance(layer, Identity) and layer not in self.fusing:
            self.entries.append(self.describe(layer, tree_leaves((args, kwargs))[0]))
        elif isinstance(layer, Conv2d) and table.is_depthwise(layer):
            self.entries.append(self.describe_depthwise(layer))
        self.callers.append(layer)
        before = len(self.entries)
        try:
            return original(*args, **kwargs)
        finally:
            if blocks.is_attention(layer) and not any("attention" in entry.steps for entry in self.entries[before:]):
                self.see(blocks.TORCHS_ATTENTION)
            self.callers.pop()

    def see(self, seen: blocks.Seen) -> None:
        self.entries.append(Entry(tuple(map(self.name, self.callers[-1:])), *seen))

    def outside(self) -> str | None:
        if not self.callers or self.callers[-1] in self.fusing:
            return None
        return f'{type(self.callers[-1]).__name__}.forward calls it: compile with backend="fastreg" to fuse there'

    def describe_depthwise(self, layer: Conv2d) -> Entry:
        reason = self.outside() or self.reasons.pop(layer, "only a Sequential on the CPU runs it on a kernel")
        if type(layer) is not Conv2d:
            reason = _SUBCLASS
        elif isinstance(run := table.depthwise_layer(layer), str):
            reason = run
        return Entry((self.name(layer),), ("depthwise",), "torch", reason)

    def describe(self, layer: Module, x: Tensor) -> Entry:
        names, kind = (self.name(layer),), type(layer)
        reason = self.reasons.pop(layer, _ALONE)
        if (read := table.reader(kind)) is None:
            return Entry(names, (kind.__name__,), "", _SUBCLASS)
        reason = self.outside() or reason
        if isinstance(run := read(layer), str):
            return Entry(names, (kind.__name__,), "torch", run)
        if (chain := matcher.chain_of(run.steps)) is None:
            return Entry(names, (kind.__name__,), "torch", "it is off, and returns its input")
        backend, obstacle = _route(chain, x, None, run.state) if chain.norm or chain.noise else ("torch", None)
        return Entry(names, _steps(chain), "" if "forward" in vars(layer) else backend, obstacle or reason)


def _watch_layers(model: Module, args: tuple, kwargs: dict[str, Any]) -> tuple[str, list[Entry]]:
    def forms() -> list[tuple[int, bool, bool]]:  # by `id`, as stand-ins equal stock
        return [(id(type(layer)), is_fusing(layer), huggingface.has_view(layer)) for layer in modules_of(model)]

    before = forms()
    convert(model)
    converted, watcher = before == forms(), _LayerWatcher(model)
    with blocks.watched(watcher.see):
        call_on_copies(model, args, kwargs)
    return "As it is" if converted else "After fastreg.convert(model)", watcher.entries


def _origin(node: fx.Node) -> str:
    """The path of the innermost module around the node, from Dynamo's `L['model']._modules['layer1'].0.bn1`."""
    path, kind = next(reversed(node.meta.get("nn_module_stack", {}).values()), ("", None))
    parts = [part for part in re.findall(r"\w+", path)[2:] if part != "_modules"]
    return ".".join(parts) or (kind.__name__ if kind else node.name)


class _GraphWatcher(fx.Interpreter):
    entries: list[Entry] = []  # shared, since Dynamo reuses graphs from one `explain` in the next

    def run_node(self, node: fx.Node) -> Any:
        from fastreg.fusion import patterns
        from fastreg.fusion.compile import recompute

        args, _ = self.fetch_args_kwargs_from_env(node)
        if node.target is recompute:
            return _GraphWatcher(args[0]).run(*args[1:])
        note, seen = node.meta.get("fastreg"), list[blocks.Seen]()
        names = tuple(dict.fromkeys(map(_origin, note.origins if note else [node])))
        if node.target in patterns.CALLS:
            with blocks.watched(seen.append):
                result = super().run_node(node)
            self.entries += [Entry(names, *each) for each in seen or [blocks.TORCHS_ATTENTION]]
            return result
        if note:
            steps, backend, obstacle = (getattr(node.target, "__name__", str(node.target)),), "torch", None
            if node.target is run_chain:
                steps, (backend, obstacle) = _steps(args[0]), _route(*args)  # type: ignore[assignment]
            elif node.target is run_depthwise:
                depthwise, *tensors, head, tail = args
                _, obstacle = plan_depthwise(depthwise, DepthwiseInputs(*tensors, *head, *tail))  # type: ignore[arg-type, misc]
                steps, backend = _steps(depthwise), "torch" if obstacle else "numba"  # type: ignore[arg-type, assignment]
            elif node.target is perturb:
                steps, (backend, obstacle) = (args[1],), _route(Chain(noise=args[1], amount=args[2]), args[0])
            self.entries.append(Entry(names, steps, backend, obstacle or note.reason or _ALONE * (len(steps) == 1)))
        return super().run_node(node)


def _watching_backend(module: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    from fastreg.fusion.compile import compile_backend

    compile_backend(module, example_inputs)
    return lambda *inputs: _GraphWatcher(module).run(*inputs)


def _watch_graphs(model: Module, args: tuple, kwargs: dict[str, Any]) -> tuple[str, list[Entry]]:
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
