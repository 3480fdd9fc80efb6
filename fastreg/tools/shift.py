"""Finds dropout or noise that reaches a BatchNorm, whose running variance is then wrong in eval (Li et al. 2019)."""

import functools
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from fastreg import nn
from fastreg.ops.route import backend
from fastreg.tools.sandbox import call_on_copies, sandbox
from fastreg.torch_internals import BatchNormBase, DropoutBase, tree_leaves

_NOISE_LAYERS = (DropoutBase, nn.GaussianNoise, nn.GaussianDropout, nn.DropPath, nn.DropBlock2d)
_DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, F.feature_alpha_dropout)


class _Taint(TorchFunctionMode):
    """Follows noise from tensor to tensor."""

    def __init__(self) -> None:
        super().__init__()
        self.sources = WeakIdKeyDictionary()

    def source(self, values: Any) -> str | None:
        return next((self.sources[t] for t in tree_leaves(values) if isinstance(t, Tensor) and t in self.sources), None)

    def mark(self, tensor: Tensor, source: str) -> Tensor:
        alias = tensor.view_as(tensor)  # in eval dropout returns its input, which other branches may read
        self.sources[alias] = source
        return alias

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        result = func(*args, **kwargs or {})
        if func in _DROPOUTS and kwargs and kwargs["p"]:
            return self.mark(result, f"a call of {func.__name__}")
        if func is not F.batch_norm and (source := self.source((args, kwargs))):
            self.sources.update({t: source for t in tree_leaves(result) if isinstance(t, Tensor)})
        return result


def noise_before_norms(model: Module, args: tuple, kwargs: dict[str, Any]) -> dict[str, str]:
    """For each BatchNorm that is the first on a path from dropout or noise, its name and that of the source."""
    taint, found = _Taint(), {}

    def after_noise(name: str, layer: Module, _: tuple, output: Tensor) -> Tensor:
        return taint.mark(output, name)

    def before_norm(name: str, layer: Module, *inputs: Any) -> None:
        if source := taint.source(inputs):
            found[name] = source

    with sandbox(model), backend("torch"):
        for name, layer in model.named_modules():
            if isinstance(layer, _NOISE_LAYERS) and (getattr(layer, "p", None) or getattr(layer, "std", None)):
                layer.register_forward_hook(functools.partial(after_noise, name))
            frozen = model.training and not layer.training
            if isinstance(layer, BatchNormBase) and layer.track_running_stats and not frozen:
                layer.register_forward_pre_hook(functools.partial(before_norm, name), with_kwargs=True)
        with taint:
            call_on_copies(model, args, kwargs)
    return found
