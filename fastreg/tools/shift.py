"""Finds dropout or noise that reaches a BatchNorm, whose running variance is then wrong in eval (Li et al. 2019)."""

import functools
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from fastreg.tools.sandbox import call_on_copies, sandbox
from fastreg.tools.watchers import in_torch
from fastreg.torch_internals import BatchNormBase, tree_leaves
from fastreg.training.monte_carlo import DROPOUTS, is_noise_layer
from fastreg.training.recalibration import tracks_statistics


def has_rate(layer: Module) -> bool:
    """Whether a noise layer does anything in training, as far as its attributes tell."""
    return all(getattr(layer, name, None) != 0 for name in ("p", "std", "drop_prob", "prob"))


class _Taint(TorchFunctionMode):
    """Marks every tensor that is computed from the output of dropout or noise, with the name of that source."""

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
        if func in DROPOUTS and kwargs and kwargs["p"]:
            return self.mark(result, f"a call of {func.__name__}")
        if func is not F.batch_norm and (source := self.source((args, kwargs))):
            self.sources.update({t: source for t in tree_leaves(result) if isinstance(t, Tensor)})
        return result


def noise_before_norms(model: Module, args: tuple, kwargs: dict[str, Any]) -> dict[str, str]:
    """Maps the first norm with running statistics on each path from noise to the name of the noise's source."""
    taint, found = _Taint(), {}

    def after_noise(name: str, layer: Module, _: tuple, output: Any) -> Any:
        return taint.mark(output, name) if isinstance(output, Tensor) else output

    def before_norm(name: str, layer: Module, *inputs: Any) -> None:
        if source := taint.source(inputs):
            found[f"{'BatchNorm' if isinstance(layer, BatchNormBase) else 'InstanceNorm'} {name}"] = source

    def after_norm(layer: Module, _: tuple, output: Tensor) -> None:
        if next(layer.children(), None) is None:  # a norm with children may contain a noise layer itself
            taint.sources.pop(output, None)

    with sandbox(model), in_torch():
        for name, layer in model.named_modules():
            if is_noise_layer(layer) and has_rate(layer):
                layer.register_forward_hook(functools.partial(after_noise, name))
            frozen = model.training and not layer.training
            if tracks_statistics(layer) and not frozen:
                layer.register_forward_pre_hook(functools.partial(before_norm, name), with_kwargs=True)
                layer.register_forward_hook(after_norm)
        with taint:
            call_on_copies(model, args, kwargs)
    return found
