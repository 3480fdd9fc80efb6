"""What `convert` does to Hugging Face's models beyond their torch layers. Only such a model makes it load transformers.

A model's config stays as it is, as other models may share it and `save_pretrained` writes it. The model goes on making
masks for "sdpa", and its attention layers alone see another name, under which they look up their function.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.overrides import TorchFunctionMode

from fastreg.nn import functional as F
from fastreg.nn.standin import StandInType, is_stand_in, stock_class
from fastreg.ops.attention import Settings, attend

_NAME = "fastreg"


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """The output lies as the query does, so merging its heads copies nothing."""
    return attend(Settings(dropout_p, scale, is_causal, True, False), query, key, value, attn_mask, enable_gqa)


class _OnKernel(TorchFunctionMode):
    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        return (_attend if func is torch.nn.functional.scaled_dot_product_attention else func)(*args, **kwargs or {})


@functools.cache
def _register() -> None:
    from transformers import AttentionInterface

    functions = AttentionInterface()

    def attention(*args: Any, **kwargs: Any) -> Any:
        """The library's own function deals with masks, position biases and caches, and ends in fastreg's kernel."""
        with _OnKernel():
            return functions["sdpa"](*args, **kwargs)

    AttentionInterface.register(_NAME, attention)


class _ConfigView:
    """An attention layer's view of its model's config."""

    def __init__(self, config: Any) -> None:
        _register()
        vars(self)["_viewed"] = config

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._viewed, name)
        return _NAME if name == "_attn_implementation" and value == "sdpa" else value

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._viewed, name, value)

    def __reduce__(self) -> tuple:
        return _ConfigView, (self._viewed,)


@functools.cache
def _uses_interface(forward: Callable) -> bool:
    """Whether it looks up its attention function by name, and has no code of its own for "sdpa"."""
    code = getattr(inspect.unwrap(forward), "__code__", None)
    if code is None or "ALL_ATTENTION_FUNCTIONS" not in code.co_names:
        return False
    return not any("sdpa" in (each if isinstance(each, tuple | frozenset) else (each,)) for each in code.co_consts)


def _gelu(self: Any, input: Tensor) -> Tensor:
    return F.gelu(input, approximate="tanh")


def _rms_norm(self: Any, hidden_states: Tensor) -> Tensor:
    """The result has the weight's dtype. The input is not narrowed to it, as T5's overflows float16."""
    weight, wide = self.weight, torch.promote_types(hidden_states.dtype, self.weight.dtype)
    return F.rms_norm(hidden_states.to(wide), weight.shape, weight.to(wide), self.variance_epsilon).to(weight.dtype)


# Layers that spell out by hand what one kernel does.
_FORWARDS: dict[str, Callable] = {
    "transformers.activations.NewGELUActivation": _gelu,
    "transformers.models.t5.modeling_t5.T5LayerNorm": _rms_norm,
}


def _empty(stock: type) -> Module:
    return object.__new__(_stand_in(stock))


def _reduce(self: Module, protocol: int) -> Any:
    """A pickle cannot find a class that was made at run time."""
    if not is_stand_in(type(self)):
        return object.__reduce_ex__(self, protocol)
    return _empty, (stock_class(type(self)),), self.__getstate__()


def _path(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


@functools.cache
def _stand_in(stock: type) -> type:
    namespace = {"__module__": __name__, "forward": _FORWARDS[_path(stock)], "__reduce_ex__": _reduce}
    kind = StandInType(stock.__name__, (stock,), namespace)
    kind._stands_in_for = stock
    return kind


def attends(layer: Module) -> bool:
    return hasattr(vars(layer).get("config"), "_attn_implementation") and _uses_interface(type(layer).forward)


def has_view(layer: Module) -> bool:
    return isinstance(vars(layer).get("config"), _ConfigView)


def convert_layer(layer: Module) -> None:
    kind: type = type(layer)
    if _path(kind) in _FORWARDS:
        layer.__class__ = _stand_in(kind)
    elif attends(layer) and not has_view(layer):
        vars(layer)["config"] = _ConfigView(layer.config)


def revert_layer(layer: Module) -> None:
    """`revert` itself gives stand-ins their class back."""
    if has_view(layer):
        vars(layer)["config"] = vars(layer)["config"]._viewed
