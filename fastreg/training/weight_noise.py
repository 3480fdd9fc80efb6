"""Gaussian noise on weights (Jim, Giles and Horne 1996; Graves 2011)."""

from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch.nn import Module

from fastreg.nn import functional as F
from fastreg.training.penalties import own_weights

Model = TypeVar("Model", bound=Module)


class _NoiseHooks:
    """While a layer runs, noisy copies in its `__dict__` shadow its parameters, which stay registered as they are."""

    def __init__(self, std: float, paths: list[str]) -> None:
        self.std, self.paths = std, paths

    def _places(self, layer: Module) -> Iterator[tuple[Module, str]]:
        for path in self.paths:
            owner, _, name = path.rpartition(".")
            yield layer.get_submodule(owner), name

    def shadow(self, layer: Module, _: Any) -> None:
        for owner, name in self._places(layer):
            weight = owner._parameters.get(name)
            if weight is not None and layer.training and weight.requires_grad:
                owner.__dict__[name] = F.gaussian_noise(weight, self.std)
            elif weight is not None:
                owner.__dict__.pop(name, None)  # left behind if Ctrl-C cut a call short

    def reveal(self, layer: Module, *_: Any) -> None:
        for owner, name in self._places(layer):
            if name in owner._parameters:
                owner.__dict__.pop(name, None)


def _remove_hooks(layer: Module) -> None:
    for hooks in (layer._forward_pre_hooks, layer._forward_hooks):
        for key, hook in list(hooks.items()):
            if isinstance(noise := getattr(hook, "__self__", None), _NoiseHooks):
                noise.reveal(layer)
                del hooks[key]
                layer._forward_hooks_always_called.pop(key, None)


def weight_noise(model: Model, std: float) -> Model:
    """From now on, each layer in training computes with fresh N(0, std^2) noise on its share of `weights(model)`.

    Gradients reach the stored weights, which the noise never alters. A later call replaces `std`, and 0 removes the
    noise. Returns the model.
    """
    F.check_std(std)
    layers = {layer: list(own_weights(layer)) for layer in model.modules()}
    for layer, paths in layers.items():
        _remove_hooks(layer)
        if isinstance(layer, torch.nn.MultiheadAttention):  # it reads its projection's weight without calling it
            paths += [f"out_proj.{name}" for name in own_weights(layer.out_proj)]
        if std and paths:
            hooks = _NoiseHooks(std, paths)
            layer.register_forward_pre_hook(hooks.shadow, prepend=True)
            layer.register_forward_hook(hooks.reveal, always_call=True)
    return model
