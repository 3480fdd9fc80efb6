"""Runs a Sequential's layers, fusing those that share a kernel. Settings, modes and hooks are read at each call."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.nn.modules.batchnorm import _BatchNorm

from fastreg.fusion import matcher
from fastreg.fusion.matcher import Step
from fastreg.nn import batchnorm, dropout
from fastreg.nn.standin import is_stand_in, stock_class
from fastreg.ops.chain import Chain, route, run_routed

# Set by `explain`. It is told of each chain that runs, with its backend, and of each reason to call layers unfused.
observer: Callable[[Sequence[nn.Module], Chain | None, str], None] | None = None


def _norm(layer: _BatchNorm) -> Step:
    norm, state = batchnorm.norm_step(layer)
    return Step(Chain(norm=norm, momentum=layer.momentum, eps=layer.eps), False, state)


def _ours(reader: Callable[[Any], Step | str]) -> Callable[[Any], Step | str]:
    """For layers whose stock class has other masks or other collectives than the chain's."""
    return lambda layer: reader(layer) if is_stand_in(type(layer)) else "it is torch's own layer"


# By exact `stock_class`, since a subclass may do anything.
READERS: dict[type, Callable[[Any], Step | str]] = {
    nn.Identity: lambda _: matcher.PASS,
    nn.ReLU: lambda layer: matcher.activation("relu", layer.inplace),
    nn.ReLU6: lambda layer: matcher.hardtanh(layer.min_val, layer.max_val, layer.inplace),
    nn.LeakyReLU: lambda layer: matcher.activation("leaky_relu", layer.inplace, layer.negative_slope),
    nn.SiLU: lambda layer: matcher.activation("silu", layer.inplace),
    nn.Hardswish: lambda layer: matcher.activation("hardswish", layer.inplace),
    nn.GELU: lambda layer: matcher.gelu(layer.approximate),
    nn.BatchNorm1d: _norm,
    nn.BatchNorm2d: _norm,
    nn.BatchNorm3d: _norm,
    nn.SyncBatchNorm: _ours(_norm),
    nn.Dropout: _ours(lambda layer: matcher.noise("dropout", layer.p, layer.training, layer.inplace)),
    nn.AlphaDropout: _ours(lambda layer: matcher.noise("alpha_dropout", layer.p, layer.training)),
    dropout.GaussianDropout: lambda layer: matcher.noise("gaussian_dropout", layer.p, layer.training),
    dropout.GaussianNoise: lambda layer: matcher.noise("gaussian_noise", layer.std, layer.training),
    nn.MaxPool2d: lambda layer: matcher.max_pool(
        layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.ceil_mode, layer.return_indices
    ),
}

# These return a new tensor and keep no reference to it.
_PRODUCERS = (nn.Conv2d, nn.Linear, nn.Conv1d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def _interception(layer: nn.Module) -> str | None:
    """Why calling the layer may do more than its class's forward."""
    if layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks or layer._backward_pre_hooks:
        return "it has hooks"
    if "forward" in layer.__dict__ or layer._compiled_call_impl is not None:
        return "its forward is replaced"
    return None


def _all_calls_watched() -> bool:
    return bool(
        torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
        or nn.Module.__call__ is not nn.Module._wrapped_call_impl  # FX replaces it while it traces
    )


def _call_each(layers: Iterable[nn.Module], x: Any, reason: str | None) -> Any:
    for layer in layers:
        if observer is not None and reason:
            observer([layer], None, reason)
        x = layer(x)
    return x


def _run(layers: list[nn.Module], joined: Step, steps: int, x: Any, private: bool) -> Any:
    if steps < 2 or not isinstance(x, Tensor):
        return _call_each(layers, x, None)
    chain, _, state, _ = joined
    assert chain is not None
    backend, reason = route(chain, x, None, state)
    if reason:
        return _call_each(layers, x, reason)
    exchange = None
    for layer in layers:
        if isinstance(layer, _BatchNorm):
            layer._check_input_dim(x)
            if type(layer) is batchnorm.SyncBatchNorm:
                exchange = layer._exchange(x)
    if observer is not None:
        observer(layers, chain, backend)
    if not private and matcher.keeps_input(chain) and (x.requires_grad or chain.norm):
        x = matcher.insulate(x)
    return run_routed(chain, backend, x, None, state, exchange)


def run_layers(layers: Iterable[nn.Module], x: Any) -> Any:
    """What calling each layer in turn gives."""
    if _all_calls_watched():
        return _call_each(layers, x, "a global module hook is registered")
    private = False  # whether only this loop holds x
    waiting: list[nn.Module] = []  # layers that have yet to run on x
    joined, steps = matcher.PASS, 0  # their chain, and how many of them do something
    for layer in layers:
        kind = stock_class(type(layer))
        step = _interception(layer) or READERS[kind](layer) if kind in READERS else None
        if waiting:
            if isinstance(step, Step) and (longer := matcher.join(joined, step)) is not None:
                waiting.append(layer)
                joined, steps = longer, steps + (step.chain is not None)
                continue
            x = _run(waiting, joined, steps, x, private)
            waiting, steps, private = [], 0, True
        if isinstance(step, Step) and matcher.may_lead(step, private):
            waiting, joined, steps = [layer], step, 1
            continue
        if not isinstance(step, Step):
            private = kind in _PRODUCERS and not _interception(layer)
        if observer is not None and step:
            observer([layer], None, step if isinstance(step, str) else matcher.SHARED_INPUT)
        # Called from this frame: after a graph break, Dynamo would compile a helper anew for each layer, and give up.
        x = layer(x)
    return _run(waiting, joined, steps, x, private) if waiting else x
