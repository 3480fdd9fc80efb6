"""Every private name of torch's that fastreg uses. `import fastreg` still works if torch drops any of them.

A name is lost if torch lacks it, or if it fails a trial call, as it does when its signature has changed. A fallback
gives correct results, and warns once if it is slow. Without a fallback, using the name raises an error that says which
one it is. tests/test_internals.py takes each away in turn.
"""

import functools
import operator
import pkgutil
import sys
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import Module

Function = TypeVar("Function", bound=Callable[..., Any])

NAMES: list[str] = []
_losses: dict[str, str] = {}
_SLOW_CALLS, _NO_FUSION = "every call is planned anew, which is slow", "a Sequential does not fuse"
_EXAMPLE = torch.empty(1, device="cpu")


def _find(name: str, fallback: Any = None, trial: Callable[[Any], Any] | None = None, cost: str = "") -> Any:
    """Resolves `name`, which is "module:attribute", or returns the fallback if it is lost. `cost` says what users lose
    with the fallback, if they would notice.
    """
    missing = f"torch {torch.__version__} has removed or changed {name.replace(':', '.')}"

    def refuse(*_: Any, **__: Any) -> Any:
        raise RuntimeError(f"fastreg cannot do this, because {missing}")

    if name not in NAMES:
        NAMES.append(name)
    try:
        found = pkgutil.resolve_name(name)
        if trial:
            trial(found)
        return found
    except (ImportError, AttributeError, TypeError):
        if cost:
            _losses[name] = f"{missing}, so in fastreg {cost}"
            warnings.warn(_losses[name], RuntimeWarning, stacklevel=2)
        return refuse if fallback is None else fallback


def _later(name: str) -> Callable[..., Any]:
    """Like `_find`, but looks the function up only when it is called, because its module is slow to import."""
    NAMES.append(name)
    return lambda *args, **kwargs: _find(name)(*args, **kwargs)


def _query(name: str, fallback: Any = None, cost: str = "") -> Any:
    """`_find` for a function that has no arguments and no side effects, so that calling it can be the trial."""
    return _find(name, fallback, operator.call, cost)


def _tensor_query(name: str, fallback: Any) -> Any:
    return _find(name, fallback, lambda query: query(_EXAMPLE))


def lost() -> list[str]:
    """A sentence for each lost name whose fallback users would notice."""
    return list(_losses.values())


# What is watching torch's ops

# If this is lost, torch.func's tensors are still recognised by their missing storage.
transforms_are_active = _query("torch._C:_are_functorch_transforms_active", bool)
_transforms = _query("torch._C._functorch:get_interpreter_stack")
_dispatch_modes = _query("torch._C:_len_torch_dispatch_stack", lambda: 1, _SLOW_CALLS)
_function_modes = _query("torch._C:_len_torch_function_stack", lambda: 1)
_early_modes = _query("torch._ops:_len_torch_dispatch_stack_pre_dispatch", lambda: 1, "function modes are slow")
# Whether torch.jit.trace is running, as it is in the older ONNX exporter.
is_tracing = _query("torch._C:_is_tracing", getattr(torch.jit, "is_tracing", bool))
_HAS_DUAL_LEVEL = _find("torch.autograd.forward_ad:_current_level", "lost", operator.index, _SLOW_CALLS) != "lost"
# The nesting level of forward-mode AD, which is -1 outside it.
_dual_level = functools.partial(getattr, forward_ad, "_current_level") if _HAS_DUAL_LEVEL else int
_HAS_EXPORT_FLAG = hasattr(torch.compiler, "_is_exporting_flag")

# If the queries return UNWATCHED, no mode, transform or trace is active. Every eager op runs them, so they avoid Python
# frames.
WATCH_QUERIES = _dispatch_modes, _function_modes, transforms_are_active, is_tracing, _dual_level
UNWATCHED = 0, 0, False, False, -1


def vmap_is_active() -> bool:
    return transforms_are_active() and any(level.key().name == "Vmap" for level in _transforms())


def modes_are_active() -> bool:
    """Whether a dispatch mode sees each op: a compiler's tracer, `FlopCounterMode` or the like."""
    return bool(_dispatch_modes() or (_function_modes() and _early_modes()))


def duals_may_exist() -> bool:
    return _dual_level() >= 0


def torch_is_watched() -> bool:
    """Whether a dispatch mode, torch.func, forward-mode AD or a JIT trace is active. Function modes do not count."""
    if tuple(map(operator.call, WATCH_QUERIES)) == UNWATCHED:
        return False
    return modes_are_active() or transforms_are_active() or is_tracing() or _dual_level() >= 0


def exporting() -> bool:
    # Torch 2.11 answers is_exporting() with True under any torch.compile, so its flag is read where it exists.
    return torch.compiler._is_exporting_flag if _HAS_EXPORT_FLAG else torch.compiler.is_exporting()  # type: ignore[attr-defined]


# Autograd and checkpoints

_UNCHECKED = "a checkpoint that is recomputed on another backend is not refused"
_saved_tensor_hooks = _find(
    "torch._C._autograd:_top_saved_tensors_default_hooks", False, lambda query: query(True), _NO_FUSION
)
_graph_task = _query("torch._C:_current_graph_task_id", cost=_UNCHECKED)
backward_keeps_graph = _query("torch._C._autograd:_get_current_graph_task_keep_graph")
# This is False inside a Function's forward, which is where a reentrant checkpoint runs.
forward_mode_is_enabled = _query("torch._C:_is_fwd_grad_enabled", cost=_UNCHECKED)
_SEES_CHECKPOINTS = bool(_saved_tensor_hooks) and not any(loss.endswith(_UNCHECKED) for loss in lost())


def in_backward() -> bool:
    return _graph_task() != -1


def saves_may_be_recomputed() -> bool:
    """Whether a non-reentrant checkpoint is running or recomputing. It matches both passes' saved tensors by
    position.
    """
    if not _saved_tensor_hooks:
        return True
    hooks = _saved_tensor_hooks(True)
    return hooks is not None and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint"


def may_be_checkpointed() -> bool:
    """Whether a checkpoint, reentrant or not, may be running or recomputing."""
    return _SEES_CHECKPOINTS and (
        _graph_task() != -1
        or _saved_tensor_hooks(True) is not None
        or not (forward_mode_is_enabled() or torch.is_inference_mode_enabled())
    )


# Tensors

TRACED_TENSORS = (
    _find("torch._subclasses.fake_tensor:FakeTensor", type(None)),
    _find("torch._subclasses.functional_tensor:FunctionalTensor", type(None)),
)
is_view = _tensor_query("torch:Tensor._is_view", lambda tensor: True)
# If this is lost, the storage check still refuses such a tensor.
is_zero_tensor = _tensor_query("torch:Tensor._is_zerotensor", lambda tensor: False)
assert_on_device = _find("torch:_assert_async")
standard_gamma = _find("torch:_standard_gamma", lambda shape: torch.distributions.Gamma(shape, 1).sample())
FOREACH = {name: _find(f"torch:_foreach_{name}") for name in ("norm", "sign", "mul_", "add_")}
cpu_has_bfloat16 = _find("torch.cpu:_is_avx512_bf16_supported", bool)
tree_leaves = _find("torch.utils._pytree:tree_leaves")
tree_map_only = _find("torch.utils._pytree:tree_map_only")
_has_storage = _tensor_query("torch._C:_has_storage", lambda tensor: False)


def memory_of(tensor: Tensor) -> int:
    """A number that tensors share if they share a storage, fake ones included."""
    return tensor.untyped_storage()._cdata if _has_storage(tensor) else id(tensor)


def is_view_of_parameter(value: Any) -> bool:
    return isinstance(value, Tensor) and isinstance(value._base, torch.nn.Parameter)


def _dynamo_guard(guards: Any, tensors: Sequence[Tensor]) -> Callable[..., bool]:
    return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


_TensorGuards = _find("torch._C._dynamo.guards:TensorGuards", False, lambda kind: _dynamo_guard(kind, [_EXAMPLE]))
_TRAITS = (
    operator.attrgetter("dtype", "device", "layout", "is_nested", "requires_grad"),
    *(Tensor.size, Tensor.stride, Tensor.is_neg, Tensor.is_inference, Tensor.untyped_storage),
)


def _traits(*tensors: Tensor) -> list[Any]:
    found: list[Any] = [torch.is_inference_mode_enabled()]
    try:
        for trait in _TRAITS:
            found += map(trait, tensors)
    except RuntimeError:  # sparse, nested and batched tensors lack a size, strides or a storage
        return []
    return found[: -len(tensors)]  # without the storages, which only have to exist


def alike(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Returns a fast test of whether other tensors match these in dtype, device, shape, strides, `requires_grad` and
    dispatch keys. The keys tell sparse, batched and lazily negated tensors apart.
    """
    if _TensorGuards and len(set(map(id, tensors))) == len(tensors):  # Dynamo's test refuses a tensor that repeats
        return _dynamo_guard(_TensorGuards, tensors)
    expected = _traits(*tensors)
    return lambda *others: _traits(*others) == expected


# Modules

BatchNormBase: Any = torch.nn.BatchNorm1d.__base__
InstanceNormBase: Any = torch.nn.InstanceNorm1d.__base__
DropoutBase: Any = torch.nn.Dropout.__base__
check_sync_input = _find("torch.nn:SyncBatchNorm._check_input_dim")
PARAMETERS, BUFFERS, CHILDREN = "_parameters", "_buffers", "_modules"  # keys of a module's __dict__
REPLICATE = "_replicate_for_data_parallel"  # the method that copies a module for DataParallel
TRANSFORMER_BLOCKS = "_sa_block", "_mha_block", "_ff_block"  # methods that users patch
_GLOBAL_HOOKS = tuple(
    _find(f"torch.nn.modules.module:_global_{kind}_hooks", "lost", len, _NO_FUSION)
    for kind in ("forward", "forward_pre", "backward", "backward_pre")
)
_MODULE_CALL = _find("torch.nn:Module._wrapped_call_impl", Module.__call__)


def all_module_calls_are_watched() -> bool:
    forward, before_forward, backward, before_backward = _GLOBAL_HOOKS
    # FX replaces `__call__` while it traces.
    return bool(forward or before_forward or backward or before_backward or Module.__call__ is not _MODULE_CALL)


def hook_tables(layer: Module) -> tuple[dict[int, Any], ...]:
    return layer._forward_hooks, layer._forward_pre_hooks, layer._backward_hooks, layer._backward_pre_hooks


def has_hooks(layer: Module) -> bool:
    return bool(layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks or layer._backward_pre_hooks)


def is_compiled_in_place(layer: Module) -> bool:
    return layer._compiled_call_impl is not None


def forget_compiled_call(layer: Module) -> None:
    """Undo `layer.compile()`."""
    vars(layer).pop("_compiled_call_impl", None)


COMPILED_CHILD = "_orig_mod"  # the name under which the wrapper from `torch.compile(model)` holds the model


def remove_forward_hooks(layer: Module, chosen: Callable[[Any], bool]) -> None:
    """Removes the forward hooks and pre-hooks that `chosen` picks. A copied or unpickled layer has no hook handles."""
    for hooks in (layer._forward_pre_hooks, layer._forward_hooks):
        for key in [key for key, hook in hooks.items() if chosen(hook)]:
            del hooks[key]
            layer._forward_hooks_always_called.pop(key, None)


def parameter_table(layer: Module) -> dict[str, Any]:
    """The dict in which attribute access finds the layer's own parameters."""
    return layer._parameters


def set_parameter_table(layer: Module, table: dict[str, Any]) -> None:
    vars(layer)["_parameters"] = table


def replica_parameters(layer: Module) -> dict[str, Tensor] | None:
    """For a DataParallel replica, the plain tensors that replace its parameters. None for any other layer."""
    return getattr(layer, "_former_parameters", {}) if layer.__dict__.get("_is_replica") else None


def fsdp_keeps_parameters(layer: Module) -> bool | None:
    """FullyShardedDataParallel's `use_orig_params`, or None outside FSDP. If False, weights are plain attributes."""
    return layer.__dict__.get("_fsdp_use_orig_params")


def wrap_calls(layer: Module, wrapper: Callable[..., Any]) -> None:
    """Each call of the layer becomes `wrapper(layer, call, *args, **kwargs)`. Unlike a hook, this stops no fusion."""
    vars(layer)["_call_impl"] = functools.partial(wrapper, layer, layer._call_impl)


# Dynamo and the tracers

_Strategy = _find("torch._C._dynamo.eval_frame:_FrameExecStrategy", False)
_skip = _find("torch._C._dynamo.eval_frame:_FrameAction.SKIP", "lost")
_set_strategy = _find(
    "torch._C._dynamo.eval_frame:set_code_exec_strategy",
    False,
    lambda set_strategy: set_strategy((lambda: None).__code__, _Strategy(_skip, _skip)),
    "importing takes seconds, and small layers are slow",
)
outside_graph = _find("torch:_disable_dynamo", torch.compiler.disable, lambda disable: disable(lambda: None))
pad = _find("torch._C._nn:pad")  # what Dynamo records for F.pad
log_usage = _find("torch._C:_log_api_usage_once")  # torchvision's ops leave it in Dynamo's graphs
# Its result is truthy while Dynamo is compiling.
dynamo_context = _query("torch._guards:TracingContext.try_get", torch.compiler.is_compiling)
register_backend = _later("torch._dynamo:register_backend")
inductor_compile = _later("torch._inductor.compile_fx:compile_fx")
inductor_mode_options = _later("torch._inductor:list_mode_options")
_INDUCTOR_CONFIG = "torch._inductor:config"
NAMES.append(_INDUCTOR_CONFIG)


def uncompiled(function: Function) -> Function:
    """Keeps Dynamo from compiling a function that runs eagerly, or anything that it calls. Unlike
    `torch.compiler.disable`, this neither imports Dynamo nor adds a wrapper to each call.
    """
    if not _set_strategy:
        return torch.compiler.disable(function)
    _set_strategy(function.__code__, _Strategy(_skip, _skip))
    return function


# A Sequential calls it from a frame that Dynamo has left to run eagerly.
torch_is_watched = uncompiled(torch_is_watched)


def symbol_value(symbol: Any) -> float:
    """The value of a symbolic number in this trace, without adding a guard on it."""
    return symbol.node.hint


def inductor_captures_cuda_graphs() -> bool:
    config = "torch._inductor.config" in sys.modules and _find(_INDUCTOR_CONFIG, False)
    return bool(config and config.triton.cudagraphs)


# Inductor's layouts. If these are lost, Inductor copies an op's inputs into the strides of the trace.

# This takes an op, and a function that lays out the op's arguments.
inductor_calls = _later("torch._inductor.lowering:make_fallback")
inductor_orders = _later("torch._inductor.ir:ExternKernel.require_stride_order")
_V, _FLEXIBLE = "torch._inductor.virtualized:V", "torch._inductor.ir:FlexibleLayout"
NAMES += [_V, _FLEXIBLE]


def inductor_is_loaded() -> bool:
    names = [name for name in NAMES if name.startswith("torch._inductor")]
    return "torch._inductor.lowering" in sys.modules and all(_find(name, False) for name in names)


def inductor_has_channels_last(maps: Any) -> bool:
    """Whether a value that Inductor is lowering is channels last. If its layout is not yet fixed, the answer is whether
    Inductor makes this graph's convolutions channels last.
    """
    strides = maps.maybe_get_stride()
    if strides is None or isinstance(maps.maybe_get_layout(), _find(_FLEXIBLE)):
        return _find(_V).graph.layout_opt
    return strides[1] == 1 and strides[3] != 1


def inductor_keeps_channels_last(nodes: Iterable[torch.fx.Node]) -> None:
    """Asks Inductor to keep these nodes channels last, or those saved for backward would get the traced strides."""
    _find(_V).graph.nodes_prefer_channels_last.update(nodes)
