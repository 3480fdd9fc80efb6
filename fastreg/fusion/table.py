"""Reads torch's layers and functions as steps. A reader returns a Run, or why the chain has no such step.

fastreg's own layers add their readers to `LAYERS` where they are defined.
"""

import functools
import math
import operator
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from fastreg.fusion.matcher import PASS, Activation, Convolution, Norm, Pool, Run
from fastreg.ops import route
from fastreg.ops.activations import ACTIVATIONS
from fastreg.ops.chain import POOLS, NormState, sync
from fastreg.ops.depthwise import fits
from fastreg.ops.dropout import Noise
from fastreg.torch_internals import BUFFERS, PARAMETERS, InstanceNormBase
from fastreg_kernels.chain import POOL_STRIDE
from fastreg_kernels.noise import MASKED

Reader = Callable[..., Run | str]

_INSTANCE_NORMS = {3: nn.InstanceNorm1d, 4: nn.InstanceNorm2d, 5: nn.InstanceNorm3d}  # by the rank of a batch
_BATCH_NORMS = {2: nn.BatchNorm1d, 3: nn.BatchNorm1d, 4: nn.BatchNorm2d, 5: nn.BatchNorm3d}
_STATE = ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")

STAND_INS: dict[type, Any] = {}  # from each of torch's layer classes to fastreg's of that name, which adds itself


def noise(kind: str, amount: float, training: bool = True, inplace: bool = False) -> Run | str:
    limit = math.inf if kind == "gaussian_noise" else 1
    if not (0 <= amount <= limit if kind in MASKED else 0 <= amount < limit):
        return "its rate is out of range"
    return Run((Noise(kind, float(amount)),), inplace) if training and amount else PASS


def batch_norm_now(layer: Any, by_attribute: bool = True) -> tuple[tuple[str, float | None, float], tuple]:
    """The fields of a BatchNorm's `Norm` step in its present mode, and of the `NormState` that it reads or updates.

    Module's `__getattr__` is slow. Unless `by_attribute`, the tensors come straight from the layer's tables.
    """
    attributes = layer.__dict__
    if not by_attribute and attributes.keys().isdisjoint(_STATE):
        parameters, buffers = attributes[PARAMETERS], attributes[BUFFERS]
        try:
            weight, bias = parameters["weight"], parameters["bias"]
            mean, var, batches = buffers["running_mean"], buffers["running_var"], buffers["num_batches_tracked"]
        except KeyError:  # as under a parametrization
            return batch_norm_now(layer)
    else:
        weight, bias, mean, var, batches = [getattr(layer, name) for name in _STATE]
    statistics, momentum = "batch", layer.momentum
    if not layer.training:
        statistics, batches = "batch" if mean is None and var is None else "running", None
    elif not layer.track_running_stats:
        mean, var, batches = None, None, None
    step = statistics, None if momentum is None else float(momentum), float(layer.eps)
    return step, (weight, bias, mean, var, batches)


def norm_layer(layer: Any) -> Run:
    step, state = batch_norm_now(layer)
    return Run((Norm(*step),), False, NormState(*state))


def _batch_norm(
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Run:
    step = Norm("batch" if training else "running", float(momentum), float(eps))
    return Run((step,), False, NormState(weight, bias, running_mean, running_var))


def _group_norm(num_groups: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Run | str:
    if (groups := operator.index(num_groups)) < 1:
        return "it has no groups"
    return Run((Norm("group", 0.0, float(eps), groups),), False, NormState(weight, bias))


def group_norm_layer(layer: Any) -> Run | str:
    return _group_norm(layer.num_groups, layer.weight, layer.bias, layer.eps)


def is_widened_for_group_norm(x: Tensor) -> bool:
    """Whether autocast would run torch's GroupNorm in float32."""
    return torch.is_autocast_enabled("cuda") and x.is_cuda and x.dtype in (torch.float16, torch.bfloat16)


def has_statistics(state: NormState) -> bool:
    return state.running_mean is not None and state.running_var is not None


def _instance_norm(
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Run | str:
    state = NormState(weight, bias, running_mean, running_var)
    if not (use_input_stats or has_statistics(state)):
        return "it has no running statistics"
    return Run((Norm("group" if use_input_stats else "running", float(momentum), float(eps)),), False, state)


def instance_norm_arguments(layer: Any) -> tuple:
    """Those of `F.instance_norm` after the input."""
    measures = layer.training or not layer.track_running_stats
    return layer.running_mean, layer.running_var, layer.weight, layer.bias, measures, layer.momentum or 0.0, layer.eps


def instance_norm_layer(layer: Any) -> Run | str:
    return _instance_norm(*instance_norm_arguments(layer))


def norm_input(norm: Any, x: Tensor) -> Tensor | None:
    """x as a chain with this norm layer takes it, or None if the layer would refuse it or do more than its step."""
    if isinstance(norm, _BATCH_NORMS.get(x.dim(), ())):
        return x
    if isinstance(norm, InstanceNormBase):  # torch's result is contiguous
        channels = norm.num_features
        fits = isinstance(norm, _INSTANCE_NORMS.get(x.dim(), ())) and x.shape[1] == channels
        return x.contiguous() if fits else None
    if isinstance(norm, nn.GroupNorm):
        return None if is_widened_for_group_norm(x) else x
    return x if is_synchronised(norm) and x.dim() > 1 else None


def is_synchronised(norm: Any) -> bool:
    return "process_group" in norm.__dict__


def process_group(norm: Any, x: Tensor) -> int:
    """The processes that share a SyncBatchNorm's statistics just now, or 0 for this one alone."""
    if x.size(1) == 0:
        raise ValueError("SyncBatchNorm number of input channels should be non-zero")
    joined = norm.training and dist.is_available() and dist.is_initialized()
    return sync.key(norm.process_group) if joined and dist.get_world_size(norm.process_group) > 1 else 0


def _side(size: Any) -> int | None:
    """The one number that a square size stands for."""
    if isinstance(size, tuple | list):
        size = size[0] if len(size) in (1, 2) and size[0] == size[-1] else None
    return size if type(size) is int else None


def _max_pool(
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Run | str:
    if return_indices:
        return "it returns indices"
    window, padding = _side(kernel_size), _side(padding)
    if (window, padding) not in POOLS or _side(stride or kernel_size) != POOL_STRIDE or _side(dilation) != 1:
        return "only undilated 2x2 and 3x3 pools of stride 2 are fused"
    return Run((Pool(window or 0, padding, bool(ceil_mode)),))


def convolution(kernel_size: Any, stride: Any = 1, padding: Any = 0, dilation: Any = 1) -> Run | str:
    """A depthwise one."""
    size, stride = _side(kernel_size) or 0, _side(stride) or 0
    if isinstance(padding, str):
        padding = {"valid": 0, "same": size // 2 if stride == 1 else None}.get(padding)
    if (padding := _side(padding)) is None or _side(dilation) != 1 or not fits(size, stride, padding):
        return "only undilated 3x3, 5x5 and 7x7 filters of stride 1 or 2, padded by under half their size, are fused"
    return Run((Convolution(size, stride, padding),))


def is_depthwise(layer: Any) -> bool:
    """Of a Conv2d: whether it has one filter for each channel."""
    return 1 < layer.groups == layer.in_channels == layer.out_channels


def depthwise_layer(layer: Any) -> Run | str:
    if layer.padding_mode != "zeros":
        return "it does not pad with zeros"
    return convolution(layer.kernel_size, layer.stride, layer.padding, layer.dilation)


def _activation(kinds: tuple[str, ...], values: tuple, inplace: bool) -> Run | str:
    """The one of these kinds that has these values for its arguments."""
    for kind in kinds:
        fixed = ACTIVATIONS[kind].fixed
        if not fixed or values == fixed:
            return Run((Activation(kind, float(values[0]) if values and not fixed else 0.0),), inplace)
    return f"no kernel has it with {', '.join([str(value) for value in values])}"


def _activation_layer(kinds: tuple[str, ...], layer: nn.Module) -> Run | str:
    values = tuple([getattr(layer, name) for name in ACTIVATIONS[kinds[0]].arguments])
    return _activation(kinds, values, layer.__dict__.get("inplace", False))


def _activation_call(kinds: tuple[str, ...], *args: Any, **kwargs: Any) -> Run | str:
    defaults = ACTIVATIONS[kinds[0]].arguments | {"inplace": False}
    *values, inplace = (defaults | dict(zip(defaults, args, strict=False)) | kwargs).values()
    return _activation(kinds, tuple(values), inplace)


def _alias(kind: str, overwrites: bool, inplace: bool = False) -> Run:
    return Run((Activation(kind),), overwrites or inplace)


def _prelu(weight: Any) -> Run | str:
    if route.requested == "triton":
        return "Triton has no kernel for PReLU"
    return Run((Activation("leaky_relu", learned=True),), slopes=weight)


def takes_slopes(x: Tensor, weight: Tensor) -> bool:
    """Whether torch's PReLU would accept this weight for x, and keep x's dtype."""
    if not (x.is_cpu and weight.is_cpu) or weight.dim() > 1 or weight.numel() not in (1, x.shape[1]):
        return False
    if torch.is_autocast_enabled("cpu"):
        return x.dtype == torch.get_autocast_dtype("cpu") and weight.dtype in (x.dtype, torch.float32)
    return weight.dtype == x.dtype


# By exact class, since a subclass may do anything. The last of these keep their own masks, collectives or layouts.
LAYERS: dict[type, Reader] = {
    nn.Identity: lambda _: PASS,
    nn.PReLU: lambda m: _prelu(m.weight),
    nn.MaxPool2d: lambda m: _max_pool(m.kernel_size, m.stride, m.padding, m.dilation, m.ceil_mode, m.return_indices),
    **dict.fromkeys((nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d), norm_layer),
    **dict.fromkeys(
        (nn.Dropout, nn.AlphaDropout, nn.SyncBatchNorm, nn.GroupNorm, *_INSTANCE_NORMS.values()),
        lambda _: "it is torch's own layer",
    ),
}
# Each takes the arguments that follow the input, under torch's names.
FUNCTIONS: dict[Any, Reader] = {
    F.batch_norm: _batch_norm,
    F.group_norm: _group_norm,
    F.instance_norm: _instance_norm,
    F.dropout: lambda p=0.5, training=True, inplace=False: noise("dropout", p, training, inplace),
    torch.dropout: lambda p, train: noise("dropout", p, train),
    F.alpha_dropout: lambda p=0.5, training=False, inplace=False: noise("alpha_dropout", p, training, inplace),
    F.prelu: _prelu,
    F.max_pool2d: _max_pool,
    torch.max_pool2d: _max_pool,
}
for _kind, _row in ACTIVATIONS.items():
    _kinds = tuple(kind for kind, row in ACTIVATIONS.items() if row.function is _row.function)
    LAYERS[_row.layer] = functools.partial(_activation_layer, _kinds)
    FUNCTIONS[_row.function] = functools.partial(_activation_call, _kinds)
    for _name in _row.aliases:
        FUNCTIONS[_name] = functools.partial(_alias, _kind, getattr(_name, "__name__", _name).endswith("_"))


def forward_of(layer: nn.Module) -> Callable[..., Any] | None:
    """The function that a call of the layer runs on it, or None if its forward is no method of this very layer."""
    if "forward" not in layer.__dict__:
        return type(layer).forward
    method = layer.forward
    return method.__func__ if isinstance(method, MethodType) and method.__self__ is layer else None


def acting_class(layer: nn.Module) -> type | None:
    """The class whose forward the layer runs: fastreg's for a converted one, and None if other code has replaced it."""
    kind, function = type(layer), forward_of(layer)
    if function is kind.forward:
        return kind
    return STAND_INS[kind] if kind in STAND_INS and function is STAND_INS[kind].forward else None


def reader(layer: nn.Module) -> Reader | None:
    kind = acting_class(layer)
    return None if kind is None else LAYERS.get(kind)
