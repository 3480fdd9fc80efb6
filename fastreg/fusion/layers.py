"""Runs a Sequential's layers, fusing those that share a kernel. Settings, modes and hooks are read at each call."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.nn.modules.batchnorm import _BatchNorm

from fastreg.fusion import matcher
from fastreg.fusion.matcher import Step
from fastreg.nn import batchnorm, dropout
from fastreg.nn.standin import is_stand_in, stock_class
from fastreg.ops.chain import NO_NORM, Chain, NormState, prepare, run_prepared

# Set by `explain`. It is told of each chain that runs, with its backend, and of each reason to call layers unfused.
observer: Callable[[Sequence[nn.Module], Chain | None, str], None] | None = None

# One of the matcher's readers with its arguments, and the layer's tensors. The first part can be remembered.
Reading = tuple[tuple, NormState]


def _given(step: Step | str) -> Step | str:
    return step


def _norm(layer: _BatchNorm) -> Reading:
    settings, state = batchnorm.norm_step(layer)
    return (matcher.norm, *settings), state


def _noise(kind: str, amount: float, *flags: bool) -> Reading:
    return (matcher.noise, kind, float(amount), *flags), NO_NORM


def _pool(layer: nn.MaxPool2d) -> Reading:
    sizes = (layer.kernel_size, layer.stride, layer.padding, layer.dilation)
    return (matcher.max_pool, *sizes, layer.ceil_mode, layer.return_indices), NO_NORM


def _ours(reader: Callable[[Any], Reading]) -> Callable[[Any], Reading]:
    """For layers whose stock class has other masks or other collectives than the chain's."""
    return lambda layer: reader(layer) if is_stand_in(type(layer)) else ((_given, "it is torch's own layer"), NO_NORM)


# By exact `stock_class`, since a subclass may do anything.
READERS: dict[type, Callable[[Any], Reading]] = {
    nn.Identity: lambda _: ((_given, matcher.PASS), NO_NORM),
    nn.ReLU: lambda layer: ((matcher.activation, "relu", layer.inplace), NO_NORM),
    nn.ReLU6: lambda layer: ((matcher.hardtanh, layer.min_val, layer.max_val, layer.inplace), NO_NORM),
    nn.LeakyReLU: lambda layer: (
        (matcher.activation, "leaky_relu", layer.inplace, float(layer.negative_slope)),
        NO_NORM,
    ),
    nn.SiLU: lambda layer: ((matcher.activation, "silu", layer.inplace), NO_NORM),
    nn.Hardswish: lambda layer: ((matcher.activation, "hardswish", layer.inplace), NO_NORM),
    nn.GELU: lambda layer: ((matcher.gelu, layer.approximate), NO_NORM),
    nn.BatchNorm1d: _norm,
    nn.BatchNorm2d: _norm,
    nn.BatchNorm3d: _norm,
    nn.SyncBatchNorm: _ours(_norm),
    nn.Dropout: _ours(lambda layer: _noise("dropout", layer.p, layer.training, layer.inplace)),
    nn.AlphaDropout: _ours(lambda layer: _noise("alpha_dropout", layer.p, layer.training)),
    dropout.GaussianDropout: lambda layer: _noise("gaussian_dropout", layer.p, layer.training),
    dropout.GaussianNoise: lambda layer: _noise("gaussian_noise", layer.std, layer.training),
    nn.MaxPool2d: _pool,
}

# These return a new tensor and keep no reference to it.
_PRODUCERS = {nn.Conv2d, nn.Linear, nn.Conv1d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d}


def read(layer: nn.Module) -> Step | str:
    """The step that a layer of one of the READERS' classes takes, or why it is none."""
    (reader, *arguments), state = READERS[type(layer)](layer)
    step = reader(*arguments)
    return step if isinstance(step, str) else step._replace(state=state)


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


class _Part(NamedTuple):
    """Consecutive layers that share a kernel or, without a chain, are called."""

    start: int
    stop: int
    chain: Chain | None = None
    norm: int | None = None  # which layer that is
    exposed: bool = False  # whether backward keeps an input that other code holds
    reason: str | None = None  # why they are called, if it is worth telling
    active: bool = True  # False for layers that are off, and would return their input


def _divide(private: bool, *settings: tuple) -> list[_Part]:
    """`private` says whether only the Sequential holds the input of the first layer."""
    steps = [reader(*arguments) for reader, *arguments in settings]
    parts, start = [], 0
    while start < len(steps):
        joined, stop = steps[start], start + 1
        if isinstance(joined, str) or not matcher.may_lead(joined, private):
            reason = joined if isinstance(joined, str) else matcher.SHARED_INPUT
            parts.append(_Part(start, stop, None, None, False, reason, joined is not matcher.PASS))
            start, private = stop, private and not isinstance(joined, str)
            continue
        while stop < len(steps) and not isinstance(steps[stop], str):
            longer = matcher.join(joined, steps[stop])
            if longer is None:
                break
            joined, stop = longer, stop + 1
        active = [i for i in range(start, stop) if steps[i].chain is not None]
        if len(active) < 2:
            parts += [_Part(start, start + 1), _Part(start + 1, stop, active=False)]
        else:
            norms = [i for i in active if steps[i].chain.norm]
            exposed = not private and matcher.keeps_input(joined.chain)
            parts.append(_Part(start, stop, joined.chain, norms[0] if norms else None, exposed))
        start, private = stop, True
    return parts


_divide_remembered = functools.lru_cache(maxsize=1024)(_divide)


def _run_chain(layers: list[Any], part: _Part, state: NormState, x: Any) -> Any:
    start, stop, chain, norm, exposed, _, _ = part
    assert chain is not None
    prepared = prepare(chain, x, None, state)
    if prepared[1]:
        return _call_each(layers[start:stop], x, prepared[1])
    exchange = None
    if norm is not None:
        layers[norm]._check_input_dim(x)
        if type(layers[norm]) is batchnorm.SyncBatchNorm:
            exchange = layers[norm]._exchange(x)
    if observer is not None:
        observer(layers[start:stop], chain, prepared[0])
    if exposed and (x.requires_grad or chain.norm) and (kept := matcher.insulate(x)) is not x:
        x, prepared = kept, prepare(chain, kept, None, state)
    return run_prepared(chain, prepared, x, None, state, exchange)


def _run_known(layers: list[nn.Module], readers: list[Callable[[Any], Reading]], x: Any, private: bool) -> Any:
    """Run layers that are all among the READERS and not intercepted, so that no other code runs between them."""
    if len(layers) == 1 and observer is None:
        return layers[0](x)
    settings, states = [], []
    for layer, reader in zip(layers, readers):  # noqa: B905  # the keyword would double its cost
        setting, state = reader(layer)
        settings.append(setting)
        states.append(state)
    if torch.compiler.is_compiling():
        parts = _divide(private, *settings)
    else:
        try:
            parts = _divide_remembered(private, *settings)
        except TypeError:  # a pool's size is a list
            parts = _divide(private, *settings)
    for part in parts:
        if part.chain is not None and isinstance(x, Tensor):
            x = _run_chain(layers, part, NO_NORM if part.norm is None else states[part.norm], x)
        elif part.active or observer is not None:
            x = _call_each(layers[part.start : part.stop], x, part.reason)
    return x


def run_layers(layers: Iterable[nn.Module], x: Any) -> Any:
    """What calling each layer in turn gives."""
    if _all_calls_watched():
        return _call_each(layers, x, "a global module hook is registered")
    known: list[nn.Module] = []  # layers that have yet to run on x
    readers: list[Callable[[Any], Reading]] = []
    private = False  # whether only this loop holds x
    for layer in layers:
        kind = stock_class(type(layer))
        reader = READERS.get(kind)
        reason = _interception(layer) if reader is not None else None
        if reader is not None and reason is None:
            known.append(layer)
            readers.append(reader)
            continue
        if known:
            x = _run_known(known, readers, x, private)
            known, readers = [], []
        if observer is not None and reason:
            observer([layer], None, reason)
        # Called from this frame: after a graph break, Dynamo would compile a helper anew for each layer, and give up.
        private = kind in _PRODUCERS and not _interception(layer)
        x = layer(x)
    return _run_known(known, readers, x, private) if known else x
