"""Every private name of torch's that fastreg uses. Importing survives the loss of any of them.

A lost name gives way to its fallback, which is right but may be slower. Without one, using it raises an error that
names it. tests/test_internals.py fails for each name that the installed torch lacks.
"""

import pkgutil
import sys
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import Module

Function = TypeVar("Function", bound=Callable[..., Any])

NAMES: list[str] = []


def _find(name: str, fallback: Any = None) -> Any:
    """`name` is "module:attribute"."""

    def lost(*_: Any, **__: Any) -> Any:
        raise RuntimeError(f"this needs {name.replace(':', '.')}, which torch {torch.__version__} lacks")

    if name not in NAMES:
        NAMES.append(name)
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return lost if fallback is None else fallback


def _later(name: str) -> Callable[..., Any]:
    """For a function whose module is slow to import."""
    NAMES.append(name)
    return lambda *args, **kwargs: _find(name)(*args, **kwargs)


# What is watching torch's ops

transforms_are_active = _find("torch._C:_are_functorch_transforms_active", lambda: False)  # their tensors show them
_transforms = _find("torch._C._functorch:get_interpreter_stack")
_dispatch_modes = _find("torch._C:_len_torch_dispatch_stack", lambda: 1)
_function_modes = _find("torch._C:_len_torch_function_stack", lambda: 1)
_early_modes = _find("torch._ops:_len_torch_dispatch_stack_pre_dispatch", lambda: 1)
_is_tracing = _find("torch._C:_is_tracing", torch.jit.is_tracing)
_saved_tensor_hooks = _find("torch._C._autograd:_top_saved_tensors_default_hooks", False)
_HAS_DUAL_LEVEL = _find("torch.autograd.forward_ad:_current_level", "lost") != "lost"
_HAS_EXPORT_FLAG = hasattr(torch.compiler, "_is_exporting_flag")

_graph_task = _find("torch._C:_current_graph_task_id")
backward_keeps_graph = _find("torch._C._autograd:_get_current_graph_task_keep_graph")
forward_mode_is_enabled = _find("torch._C:_is_fwd_grad_enabled")  # it is not inside an autograd Function's forward


def in_backward() -> bool:
    return _graph_task() != -1


def vmap_is_active() -> bool:
    return transforms_are_active() and any(level.key().name == "Vmap" for level in _transforms())


def modes_are_active() -> bool:
    """Whether a dispatch mode sees each op: a compiler's tracer, `FlopCounterMode` or the like."""
    return bool(_dispatch_modes() or (_function_modes() and _early_modes()))


def duals_may_exist() -> bool:
    return not _HAS_DUAL_LEVEL or forward_ad._current_level >= 0


def exporting() -> bool:
    # Torch 2.11 answers is_exporting() with True under any torch.compile, so its flag is read where it exists.
    return torch.compiler._is_exporting_flag if _HAS_EXPORT_FLAG else torch.compiler.is_exporting()  # type: ignore[attr-defined]


def torch_is_watched() -> bool:
    """Any of the above, or a trace. Every eager call asks, so it makes no call in Python."""
    return bool(
        _dispatch_modes()
        or transforms_are_active()
        or _is_tracing()
        or not _HAS_DUAL_LEVEL
        or forward_ad._current_level >= 0
        or (_function_modes() and _early_modes())
    )


def saves_may_be_recomputed() -> bool:
    """Whether this is either pass of a non-reentrant checkpoint, which pairs their saved tensors by position."""
    if not _saved_tensor_hooks:
        return True
    hooks = _saved_tensor_hooks(True)
    return hooks is not None and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint"


# Tensors

TRACED_TENSORS = (
    _find("torch._subclasses.fake_tensor:FakeTensor", type(None)),
    _find("torch._subclasses.functional_tensor:FunctionalTensor", type(None)),
)
is_view = _find("torch:Tensor._is_view", lambda tensor: True)
is_zero_tensor = _find("torch:Tensor._is_zerotensor", lambda tensor: False)  # then refused for its storage
assert_on_device = _find("torch:_assert_async")
standard_gamma = _find("torch:_standard_gamma", lambda shape: torch.distributions.Gamma(shape, 1).sample())
FOREACH = {name: _find(f"torch:_foreach_{name}") for name in ("norm", "sign", "mul_", "add_")}
cpu_has_bfloat16 = _find("torch.cpu:_is_avx512_bf16_supported", lambda: False)
tree_leaves = _find("torch.utils._pytree:tree_leaves")
tree_map_only = _find("torch.utils._pytree:tree_map_only")
_has_storage = _find("torch._C:_has_storage", lambda tensor: False)
_TensorGuards = _find("torch._C._dynamo.guards:TensorGuards", False)


def memory_of(tensor: Tensor) -> int:
    """A number that tensors share if they share a storage, fake ones included."""
    return tensor.untyped_storage()._cdata if _has_storage(tensor) else id(tensor)


def is_view_of_parameter(value: Any) -> bool:
    return isinstance(value, Tensor) and isinstance(value._base, torch.nn.Parameter)


def alike(*tensors: Tensor) -> Callable[..., bool]:
    """Tests in one call for distinct tensors of these types, dtypes, devices, shapes, strides, needs of a gradient
    and dispatch keys, which tell sparse, batched and lazily negated tensors apart."""
    if not _TensorGuards:
        return lambda *_: False
    return _TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


# Modules

BatchNormBase: Any = torch.nn.BatchNorm1d.__base__
check_sync_input = _find("torch.nn:SyncBatchNorm._check_input_dim")
DropoutBase: Any = torch.nn.Dropout.__base__
_GLOBAL_HOOKS = tuple(
    _find(f"torch.nn.modules.module:_global_{kind}_hooks", "lost")
    for kind in ("forward", "forward_pre", "backward", "backward_pre")
)
_MODULE_CALL = _find("torch.nn:Module._wrapped_call_impl", Module.__call__)


def all_module_calls_are_watched() -> bool:
    forward, before_forward, backward, before_backward = _GLOBAL_HOOKS
    # FX replaces `__call__` while it traces.
    return bool(forward or before_forward or backward or before_backward or Module.__call__ is not _MODULE_CALL)


def has_hooks(layer: Module) -> bool:
    return bool(layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks or layer._backward_pre_hooks)


def is_compiled_in_place(layer: Module) -> bool:
    return layer._compiled_call_impl is not None


def forget_compiled_call(layer: Module) -> None:
    """Undo `layer.compile()`."""
    vars(layer).pop("_compiled_call_impl", None)


COMPILED_CHILD = "_orig_mod"  # the name under which the wrapper from `torch.compile(model)` holds the model


def remove_forward_hooks(layer: Module, chosen: Callable[[Any], bool]) -> None:
    """Hooks and pre-hooks. A copied or unpickled layer has no handles for them."""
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
    """If the layer is a replica of DataParallel's, the plain tensors that stand for its parameters."""
    return getattr(layer, "_former_parameters", {}) if layer.__dict__.get("_is_replica") else None


def fsdp_keeps_parameters(layer: Module) -> bool | None:
    """FullyShardedDataParallel's `use_orig_params`, or None outside one. Without it, weights are plain attributes."""
    return layer.__dict__.get("_fsdp_use_orig_params")


# Dynamo and the tracers

_set_strategy = _find("torch._C._dynamo.eval_frame:set_code_exec_strategy", False)
_Strategy = _find("torch._C._dynamo.eval_frame:_FrameExecStrategy", False)
_skip = _find("torch._C._dynamo.eval_frame:_FrameAction.SKIP", "lost")
outside_graph = _find("torch:_disable_dynamo", False) or torch.compiler.disable  # the public one imports Dynamo at once
pad = _find("torch._C._nn:pad")  # as Dynamo records F.pad
log_usage = _find("torch._C:_log_api_usage_once")  # torchvision's ops leave it in Dynamo's graphs
register_backend = _later("torch._dynamo:register_backend")
inductor_compile = _later("torch._inductor.compile_fx:compile_fx")
inductor_mode_options = _later("torch._inductor:list_mode_options")


def uncompiled(function: Function) -> Function:
    """Keep Dynamo from compiling a function that runs eagerly, or anything that it calls. It costs nothing a call."""
    if not (_set_strategy and _Strategy) or _skip == "lost":
        return torch.compiler.disable(function)
    _set_strategy(function.__code__, _Strategy(_skip, _skip))
    return function


# Inductor's layouts. Without these it gives an op the strides of the trace, through copies.

inductor_calls = _later("torch._inductor.lowering:make_fallback")  # takes an op, and what lays out its arguments
inductor_orders = _later("torch._inductor.ir:ExternKernel.require_stride_order")
_V, _FLEXIBLE = "torch._inductor.virtualized:V", "torch._inductor.ir:FlexibleLayout"
NAMES += [_V, _FLEXIBLE]


def inductor_is_loaded() -> bool:
    names = [name for name in NAMES if name.startswith("torch._inductor")]
    return "torch._inductor.lowering" in sys.modules and all(_find(name, False) for name in names)


def inductor_has_channels_last(maps: Any) -> bool:
    """Whether a value that Inductor is lowering lies so or, if that is still open, whether its convolutions do."""
    strides = maps.maybe_get_stride()
    if strides is None or isinstance(maps.maybe_get_layout(), _find(_FLEXIBLE)):
        return _find(_V).graph.layout_opt
    return strides[1] == 1 and strides[3] != 1


def inductor_keeps_channels_last(nodes: Iterable[torch.fx.Node]) -> None:
    """What is saved for backward would otherwise go back to the strides of the trace."""
    _find(_V).graph.nodes_prefer_channels_last.update(nodes)
