"""What the nodes of a Dynamo graph mean: which are chain steps, and what the rest are known not to do."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import fx
from torch.fx.experimental.symbolic_shapes import guard_scalar, has_free_unbacked_symbols

from fastreg.fusion import matcher
from fastreg.fusion.matcher import Step
from fastreg.ops.chain import Chain, NormState, norm_chain, run_chain
from fastreg.ops.chain.library import call_registered
from fastreg.ops.dropout import perturb

_PERTURB = torch.ops.fastreg.perturb.default
_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)

INPLACE_ADDS = {operator.iadd, "add_"}
ADDS = {operator.add, torch.add, "add"} | INPLACE_ADDS
CONVOLUTIONS = {F.conv1d, F.conv2d, F.conv3d, F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d}
# These return a new tensor. They write nothing, draw nothing and change no mode.
_MAKERS = {
    *CONVOLUTIONS,
    *(ADDS - INPLACE_ADDS),
    *(operator.sub, operator.mul, operator.truediv, operator.neg, operator.matmul, torch.mul, torch.matmul, "mul"),
    *(F.linear, F.group_norm, F.layer_norm, F.interpolate, F.pad, torch._C._nn.pad, torch.cat, torch.stack),
    *(F.avg_pool1d, F.avg_pool2d, F.avg_pool3d, F.adaptive_avg_pool2d, torch.mean, "mean", "clone"),
    *(torch.sigmoid, "sigmoid", torch.tanh, "tanh"),
}
# So do these, except that the result may share the input's memory.
_VIEWS = {operator.getitem, torch.flatten, "flatten", "view", "reshape", "permute", "transpose", "contiguous", "to"}
_QUERIES = {getattr, "size", "stride", "numel", "dim", "is_contiguous", "item"}
_PYTHON_ONLY = {Chain, NormState, torch.sym_float, torch._C._are_functorch_transforms_active}


class Reading(NamedTuple):
    """A node as a step on its `source`."""

    source: fx.Node
    step: Step


def example(node: fx.Node) -> Any:
    """The fake tensor or symbol that stood for the node's value while Dynamo traced."""
    return node.meta.get("example_value")


def calls(node: fx.Node, targets: Any) -> bool:
    return node.op in ("call_function", "call_method") and node.target in targets and "out" not in node.kwargs


def makes_new_tensor(node: fx.Node) -> bool:
    return calls(node, _MAKERS) and isinstance(example(node), torch.Tensor)


def is_bookkeeping(node: fx.Node) -> bool:
    """Whether the node only works out a size, a flag or a setting."""
    if calls(node, {torch.empty_like}):
        return example(node).is_meta
    if getattr(node.target, "__module__", None) == "_operator":
        return all(isinstance(example(n), (*_SYMBOLS, bool, int, float, tuple)) for n in node.all_input_nodes)
    return calls(node, _PYTHON_ONLY) or (calls(node, _QUERIES) and not isinstance(example(node), torch.Tensor))


def has_no_effect(node: fx.Node) -> bool:
    return node.op in ("placeholder", "get_attr") or calls(node, _MAKERS) or calls(node, _VIEWS) or is_bookkeeping(node)


def _constant(node: fx.Node) -> Any:
    """A setting's value, with a guard on it, as torch's own ops take theirs. Tensors stay nodes."""
    if calls(node, {Chain, NormState}):
        return node.target(*_resolved(node.args), **_resolved(node.kwargs))  # type: ignore[operator]
    value = example(node)
    return guard_scalar(value) if isinstance(value, _SYMBOLS) and not has_free_unbacked_symbols(value) else node


def _resolved(arguments: Any) -> Any:
    return fx.map_arg(arguments, _constant)


def _batch_norm(
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Step:
    chain = norm_chain("batch" if training else "running", float(momentum), float(eps))
    return Step(chain, False, NormState(weight, bias, running_mean, running_var))


def _max_pool(
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Step | str:
    return matcher.max_pool(kernel_size, stride, padding, dilation, ceil_mode, return_indices)


# Each takes the arguments that follow the input, under torch's names.
_READERS: dict[Any, Callable[..., Step | str]] = {
    **dict.fromkeys((F.relu, torch.relu, "relu"), lambda inplace=False: matcher.activation("relu", inplace)),
    **dict.fromkeys((torch.relu_, "relu_"), lambda: matcher.activation("relu", True)),
    F.relu6: lambda inplace=False: matcher.activation("relu6", inplace),
    F.hardtanh: lambda min_val=-1.0, max_val=1.0, inplace=False: matcher.hardtanh(min_val, max_val, inplace),
    F.leaky_relu: lambda negative_slope=0.01, inplace=False: matcher.activation("leaky_relu", inplace, negative_slope),
    F.silu: lambda inplace=False: matcher.activation("silu", inplace),
    F.hardswish: lambda inplace=False: matcher.activation("hardswish", inplace),
    F.gelu: lambda approximate="none": matcher.gelu(approximate),
    F.batch_norm: _batch_norm,
    F.dropout: lambda p=0.5, training=True, inplace=False: matcher.noise("dropout", p, training, inplace),
    torch.dropout: lambda p, train: matcher.noise("dropout", p, train),
    F.alpha_dropout: lambda p=0.5, training=False, inplace=False: matcher.noise("alpha_dropout", p, training, inplace),
    F.max_pool2d: _max_pool,
    torch.max_pool2d: _max_pool,
}


def _read_torch(node: fx.Node) -> Reading | str:
    args, kwargs = list(_resolved(node.args)), dict(_resolved(node.kwargs))
    source = args.pop(0) if args else kwargs.pop("input")
    try:
        step = _READERS[node.target](*args, **kwargs)
    except TypeError:
        return "a setting is known only at run time"
    if isinstance(step, str):
        return step
    if step.chain and step.chain.norm == "batch" and (counter := _take_counter(node)):
        step = step._replace(state=step.state._replace(batches=counter))
    return Reading(source, step)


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


def _take_seed(node: fx.Node, seed: Any) -> None:
    """Remove the seed's draw. The call that replaces the node makes the same one."""
    node.replace_input_with(seed, None)  # type: ignore[arg-type]
    node.graph.erase_node(seed)


def _read_chain(node: fx.Node) -> Reading:
    chain, _, x, residual, state, seed = _resolved(node.args)
    if seed is not None:
        _take_seed(node, seed)
    node.target, node.args = run_chain, (chain, x, residual, state)
    return Reading(x, Step(chain, False, state, residual))


def _read_perturb(node: fx.Node) -> Reading:
    x, seed, kind, amount = _resolved((node.args[0], *node.args[2:5]))  # not the strides, which may stay dynamic
    _take_seed(node, seed)
    copy = node.next
    inplace = len(node.users) == 1 and calls(copy, {"copy_"}) and copy.args == (x, node)
    if inplace:
        copy.replace_all_uses_with(node)
        node.graph.erase_node(copy)
    node.target, node.args = perturb, (x, kind, amount, inplace)
    return Reading(x, Step(Chain(noise=kind, amount=amount), inplace))


def read(node: fx.Node) -> Reading | str | None:
    """The node as a step, why it cannot be one, or None if it is some other op.

    A step takes over the nodes that count its batch and draw its seed, so a torch norm has to be replaced afterwards.
    """
    if calls(node, _READERS):
        return _read_torch(node)
    if calls(node, {call_registered}):
        return _read_chain(node)
    # A backward pass reuses its forward's seed, which it does not draw just before.
    drawn = calls(node, {_PERTURB}) and not node.args[5]
    return _read_perturb(node) if drawn else None
