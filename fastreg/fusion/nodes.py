"""What a node of a Dynamo graph means: which steps of a chain it takes, and what it does besides giving its result."""

import operator
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import guard_scalar, has_free_unbacked_symbols

from fastreg import torch_internals as internals
from fastreg.fusion import matcher, table
from fastreg.fusion.matcher import DropPath, Norm, Run
from fastreg.ops import route
from fastreg.ops.attention import attention_op
from fastreg.ops.chain import NormState, chain_op
from fastreg.ops.depthwise import depthwise_op
from fastreg.ops.dropout import Noise, perturb_op
from fastreg.ops.masking import features_op
from fastreg.ops.rows import rows_op


def named(*names: str) -> set[Any]:
    """Each as a method, as an operator and as one of torch's functions."""
    return {*names, *(getattr(space, name, name) for name in names for space in (operator, torch, F))}


INPLACE_ADDS, CASTS = {operator.iadd, "add_"}, {"to", "type_as", "type", "float"}
ADDS, MULTIPLIES, DIVIDES = named("add") | INPLACE_ADDS, named("mul"), named("truediv", "div")
CONVOLUTIONS = {F.conv1d, F.conv2d, F.conv3d, F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d}
# These write their first argument, and return it.
OVERWRITING = {*INPLACE_ADDS, operator.imul, operator.itruediv, "mul_", "div_", "masked_fill_", "bernoulli_"}
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
# These return a new tensor, and write no other.
_MAKERS = {
    *CONVOLUTIONS | MULTIPLIES | DIVIDES,
    *named(*_COMPARISONS, *(f"__{name}__" for name in _COMPARISONS), "invert", "and_", "or_", "logical_not"),
    *named("add", "sub", "neg", "pow", "sqrt", "tanh", "erf", "where", "masked_fill", "tril", "triu", "clone"),
    *named("empty", "ones", "zeros", "full", "arange", "tensor", "cat", "stack", "pad", "interpolate"),
    *named("linear", "matmul", "bmm", "softmax", "layer_norm", "rms_norm", "group_norm", "sum", "mean"),
    *(F.avg_pool1d, F.avg_pool2d, F.avg_pool3d, F.adaptive_avg_pool2d, torch.special.erf, internals.pad),
    F.scaled_dot_product_attention,
}
# These may return the memory of their first argument.
_VIEWS = {
    *(*CASTS, "bool", "contiguous", operator.getitem, getattr),
    *named("view", "view_as", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "permute", "transpose"),
    *named("expand", "expand_as", "chunk", "split", "unbind"),
}
_DRAWING = {"bernoulli_", F.scaled_dot_product_attention}
_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)
_QUERIES = {getattr, "size", "stride", "numel", "dim", "is_contiguous", "item"}
_OPS = {op.composite: op for op in (attention_op, chain_op, depthwise_op, features_op, perturb_op, rows_op)}
_OPS[perturb_op.composite_in_place] = perturb_op


class Reading(NamedTuple):
    """A node as steps on its `source`."""

    source: fx.Node
    run: Run


class Effects(NamedTuple):
    """All that a node does but read its inputs. The default is to make a new tensor."""

    shares: Any = None  # the input whose memory the result may have
    overwrites: bool = False  # whether it writes that input
    draws: bool = False
    updates: tuple[Any, ...] = ()  # running statistics, or None for those that a norm lacks


def example(node: Any) -> Any:
    """The fake tensor or symbol that stood for the node's value while Dynamo traced."""
    return node.meta.get("example_value")


def tensor_of(node: Any) -> Any:
    """The node's example if it is an ordinary tensor, which a subclass, or one inside vmap or jvp, is not."""
    value = example(node) if isinstance(node, fx.Node) else None
    ordinary = isinstance(value, Tensor) and route.is_traced(value) and value.layout == torch.strided
    return value if ordinary else None


def same_sizes(first: Any, second: Any) -> bool:
    return len(first) == len(second) and all(route.certainly(a == b) for a, b in zip(first, second, strict=True))


def calls(node: fx.Node, targets: Collection[Any]) -> bool:
    return node.op in ("call_function", "call_method") and node.target in targets and "out" not in node.kwargs


def arguments(node: fx.Node, *required: str, **defaults: Any) -> dict[str, Any] | None:
    """A call's arguments by name, or None if it has others than these."""
    names = [*required, *defaults]
    found = defaults | dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
    return found if len(node.args) <= len(names) and found.keys() == set(names) else None


def convolution_arguments(node: fx.Node) -> Any:
    return resolved(arguments(node, "input", "weight", bias=None, stride=1, padding=0, dilation=1, groups=1))


def operands(node: Any, targets: Collection[Any]) -> tuple[Any, ...]:
    """The two arguments of a plain call of one of these, or else none."""
    plain = isinstance(node, fx.Node) and calls(node, targets) and len(node.args) == 2 and not node.kwargs
    return node.args if plain else ()


def is_bookkeeping(node: fx.Node) -> bool:
    """Whether the node only works out a size, a flag or a setting, or picks from a tuple."""
    if getattr(node.target, "__module__", None) == "_operator":
        return all(isinstance(example(n), (*_SYMBOLS, bool, int, float, tuple)) for n in node.all_input_nodes)
    is_query = calls(node, _QUERIES) and not isinstance(example(node), Tensor)
    return is_query or calls(node, {torch.sym_float, torch.sym_sum})


def resolved(values: Any, kinds: Any = _SYMBOLS) -> Any:
    """With a constant, and a guard on it, for each symbol of these kinds. Torch's own ops take their settings so."""

    def constant(node: fx.Node) -> Any:
        value = example(node)
        return guard_scalar(value) if isinstance(value, kinds) and not has_free_unbacked_symbols(value) else node

    return fx.map_arg(values, constant)


def parsed(node: fx.Node) -> tuple[Any, Any]:
    """The Call and the inputs of one of fastreg's ops. A float that changes, such as a rate, stays a node."""
    return _OPS[node.target].parse(resolved(node.args, (torch.SymInt, torch.SymBool)))


def _updates_statistics(run: Run) -> bool:
    return any(isinstance(step, Norm) and step.statistics != "running" for step in run.steps)


def _take_counter(norm: fx.Node) -> Any:
    """If the norm comes straight after `counter.add_(1)`, remove that node, since the kernel can count."""
    before = norm.prev
    while calls(before, {"item"}) and isinstance(example(before), torch.SymFloat):  # momentum and eps, when dynamic
        before = before.prev
    if not calls(before, {"add_"}) or before.users or before.kwargs or before.args[1:] != (1,):
        return None
    counter, value = before.args[0], example(before)
    if value.dtype != torch.int64 or value.dim() or value.device != example(norm).device:
        return None
    norm.graph.erase_node(before)
    return counter


def _read_torch(node: fx.Node) -> Reading | str:
    args, kwargs = list(resolved(node.args)), dict(resolved(node.kwargs))
    source = args.pop(0) if args else kwargs.pop("input")
    try:
        run = table.FUNCTIONS[node.target](*args, **kwargs)
    except TypeError:
        return "a setting is known only at run time"
    if isinstance(run, str):
        return run
    if run.slopes is not None and not (example(node).is_cpu and example(node).dtype == example(source).dtype):
        return "PReLU is fused only on a CPU, and where autocast leaves its input as it is"
    if node.target is F.batch_norm and _updates_statistics(run) and (counter := _take_counter(node)):
        run = run._replace(state=run.state._replace(batches=counter))
    return Reading(source, run)


def read(node: fx.Node) -> Reading | str | None:
    """The node as steps, why it cannot be any, or None if it is some other op.

    A step takes over the node that counts its batch, so a torch norm has to be replaced afterwards.
    """
    if calls(node, table.FUNCTIONS):
        return _read_torch(node)
    if not calls(node, _OPS):
        return None
    op, (call, t) = _OPS[node.target], parsed(node)
    if call.shape is not None:  # part of a backward pass, which has its seed
        return None
    if op is chain_op:
        state = NormState(t.weight, t.bias, t.running_mean, t.running_var, t.batches)
        steps = matcher.steps_of(call.settings.chain)
        return Reading(t.x, Run(steps, False, state, t.residual, t.factors, t.mask, t.slopes))
    if op is features_op and call.settings == Noise("dropout", call.settings.amount, axes=1):
        return Reading(t.x, Run((DropPath(call.settings.amount),)))
    return Reading(t.x, Run((call.settings,), node.target is op.composite_in_place)) if op is perturb_op else None


def effects(node: fx.Node, reading: Reading | None) -> Effects | None:
    """None if they are unknown: such a node may write or keep any tensor, draw random numbers or change a mode."""
    if reading:
        source, run = reading
        draws = any(isinstance(step, Noise) or (isinstance(step, DropPath) and step.p) for step in run.steps)
        updates = run.state[2:] if _updates_statistics(run) else ()
        return Effects(source if run.inplace or not run.steps else None, run.inplace, draws, updates)
    if calls(node, _OPS):
        op, (call, t) = _OPS[node.target], parsed(node)
        draws = bool(call.settings.rows.noise) if op is rows_op else op is not depthwise_op
        return Effects(draws=draws, updates=tuple(getattr(t, name) for name in op.mutable))
    if (calls(node, _VIEWS) or calls(node, OVERWRITING)) and node.args and not isinstance(example(node), _SYMBOLS):
        return Effects(node.args[0], calls(node, OVERWRITING), calls(node, _DRAWING))
    is_product = calls(node, {torch.einsum}) and len(node.args) > 2  # of one tensor, it may be a view
    is_idle = node.op in ("placeholder", "get_attr") or node.target is internals.log_usage or is_bookkeeping(node)
    return Effects(draws=calls(node, _DRAWING)) if calls(node, _MAKERS) or is_product or is_idle else None
