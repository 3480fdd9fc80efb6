"""Monte Carlo dropout (Gal and Ghahramani 2016): sampling a trained model's predictions with its noise on.

Dropout and attention layers are put in training mode. Other modules keep their mode, because it may also switch on an
auxiliary head or skip layers. While those run, a function mode switches on the dropout functions that they call.
"""

import inspect
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, update_wrapper
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn import Module
from torch.overrides import TorchFunctionMode

from fastreg.nn.sampling import sampling
from fastreg.training.weight_noise import has_weight_noise, weight_noise_in_eval
from fastreg.training.wrappers import unwrapped

DROPOUTS: tuple = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, F.feature_alpha_dropout)
_BUILT_IN_DROPOUTS: tuple = (
    *(torch.dropout, torch.feature_dropout, torch.alpha_dropout, torch.feature_alpha_dropout),
    *(torch.dropout_, torch.feature_dropout_, torch.alpha_dropout_, torch.feature_alpha_dropout_),
)
# The position and name of the argument that switches each function's dropout on.
_SWITCHES: dict[Callable, tuple[int, str]] = {
    **dict.fromkeys(DROPOUTS, (2, "training")),
    **dict.fromkeys(_BUILT_IN_DROPOUTS, (2, "train")),
    F.multi_head_attention_forward: (13, "training"),
}
_PASS_ON_A_RATE = (
    torch.nn.MultiheadAttention,
    torch.nn.RNNBase,
    torch.nn.TransformerEncoderLayer,
    torch.nn.TransformerDecoderLayer,
)
# These layers have no common base class: libraries and models copy them, and keep the class's name.
_NOISE_CLASS = re.compile("Dropout|DropPath|DropBlock|DropConnect|ResidualDrop|StochasticDepth|GaussianNoise")
_ATTENTION_CLASS = re.compile(r"(Attention|Attn)([123][dD])?$")
_LIBRARY_CLASS = re.compile(
    r"(timm|transformers)\..*\.\w*(Attention|Attn|ScalingBlock|SHMA|MLA|LevitResidualLayer)\w*$|monai\..*\.MBConvBlock$"
)


def is_noise_layer(layer: Module) -> bool:
    """Whether it is a dropout or noise layer, of any library."""
    return next(layer.children(), None) is None and any(_NOISE_CLASS.search(k.__name__) for k in type(layer).__mro__)


def _hides_its_dropout(layer: Module) -> bool:
    """Whether the layer passes a rate of 0 in eval mode, as attention does. Only training mode switches it on."""
    return any(
        _ATTENTION_CLASS.search(kind.__name__) or _LIBRARY_CLASS.match(f"{kind.__module__}.{kind.__name__}")
        for kind in type(layer).__mro__
    )


def _has_to_train(layer: Module) -> bool:
    if hasattr(layer, "running_mean"):
        return False
    return isinstance(layer, _PASS_ON_A_RATE) or is_noise_layer(layer) or _hides_its_dropout(layer)


def _has_own_code(layer: Module) -> bool:
    """Whether the layer is from outside torch and fastreg, and so needs hooks. Those libraries' remaining layers call
    no dropout function, and hooks would keep them from fusing.
    """
    return not type(layer).__module__.startswith(("torch.", "fastreg."))


class _DropoutOn(TorchFunctionMode):
    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if func in _SWITCHES and sampling.switches_on():
            position, name = _SWITCHES[func]
            if position < len(args):
                args = (*args[:position], True, *args[position + 1 :])
            else:
                kwargs = {**kwargs, name: True}
        elif func is F.scaled_dot_product_attention and not torch.compiler.is_compiling():
            _warn_of_unknown_attention(args[4] if len(args) > 4 else kwargs.get("dropout_p"))
        return func(*args, **kwargs)


def _warn_of_unknown_attention(rate: float | None) -> None:
    state = sampling.of_thread()
    if rate == 0 and state.running and not state.running[-1].training:
        warnings.warn(
            f"mc_dropout does not know {type(state.running[-1]).__name__}, which gives attention a dropout rate of "
            "0. If it has another rate in training, set that module's `training` to True inside the block",
            stacklevel=3,
        )


def _enter(layer: Module, *_: Any) -> None:
    state = sampling.of_thread()
    if not (state.has_mode or state.running):  # another thread, such as one of DataParallel's
        _DropoutOn().__enter__()
    state.running = (*state.running, layer)


def _leave(*_: Any) -> None:
    state = sampling.of_thread()
    state.running = state.running[:-1]
    if not (state.has_mode or state.running):
        _DropoutOn().__exit__(None, None, None)


def _call_method(method: Callable[..., Any], layer: Module, /, *args: Any, **kwargs: Any) -> Any:
    _enter(layer)
    try:
        return method(*args, **kwargs)
    finally:
        _leave()


def _watch_methods(model: Module, undo: ExitStack) -> None:
    """Wraps the model's methods, since hooks do not see a call such as `model.predict(x)` or `model.forward(x)`."""
    for name in dir(type(model)):
        is_method = inspect.isfunction(inspect.getattr_static(model, name))
        if is_method and name not in vars(model) and (name == "forward" or not hasattr(Module, name)):
            method = getattr(model, name)
            vars(model)[name] = update_wrapper(partial(_call_method, method, model), method)
            undo.callback(vars(model).pop, name, None)


@contextmanager
def mc_dropout(model: Module) -> Iterator[None]:
    """Inside, the model's dropout and noise are on, and everything else is as it was. All modes are then restored."""
    if not isinstance(model, Module):
        raise TypeError(f"expected a torch.nn.Module, but got {type(model).__name__}")
    layers = list(model.modules())
    switched, noisy = list(filter(_has_to_train, layers)), list(filter(has_weight_noise, layers))
    watched = [layer for layer in layers if _has_own_code(layer) and not is_noise_layer(layer)]
    with ExitStack() as undo:
        for layer in layers:
            undo.callback(setattr, layer, "training", layer.training)
        for layer in switched:
            layer.training = True  # `train()` would reach its children
        for layer in noisy:
            undo.enter_context(weight_noise_in_eval(layer))
        for layer in watched:
            undo.enter_context(layer.register_forward_pre_hook(_enter, prepend=True))
            undo.enter_context(layer.register_forward_hook(_leave, always_call=True))
        # DataParallel's replicas would inherit methods that are bound to the original.
        if unwrapped(model) in watched and not isinstance(model, torch.nn.DataParallel):
            _watch_methods(unwrapped(model), undo)
        sampling.switched = False
        if watched:
            sampling.blocks.append(None)
            undo.callback(sampling.blocks.pop)
            state = sampling.of_thread()
            undo.callback(setattr, state, "running", state.running)  # Ctrl-C skips the `_leave` hook
            undo.callback(setattr, state, "has_mode", state.has_mode)
            state.has_mode = True
            undo.enter_context(_DropoutOn())
        yield
    if not (switched or noisy or sampling.switched):
        warnings.warn("mc_dropout changed nothing: it found no dropout or noise in the model", stacklevel=3)
