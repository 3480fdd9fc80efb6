"""Makes an instance of a Sequential subclass fuse. Its class stays, for code that tests it with `is`."""

import types
from typing import Any

from torch.nn import Module

from fastreg.fusion import layers

_REPLICATE = "_replicate_for_data_parallel"


class _Rebinder:
    """Gives each copy of the layer a forward of its own: DataParallel's replicas, and what a pickle loads."""

    def __init__(self, layer: Module) -> None:
        self.layer = layer

    def __call__(self) -> Module:
        return make_fusing(getattr(type(self.layer), _REPLICATE)(self.layer))

    def __reduce__(self) -> tuple:
        return _rebind, (self.layer,)  # pickle stores the bound method, which comes next, by its name alone


def _rebind(layer: Module) -> Any:
    return vars(make_fusing(layer))[_REPLICATE]


def make_fusing(layer: Module) -> Module:
    vars(layer).update({_REPLICATE: _Rebinder(layer), "forward": types.MethodType(layers.forward, layer)})
    return layer


def is_fusing(layer: Module) -> bool:
    return getattr(getattr(layer, "forward", None), "__func__", None) is layers.forward


def make_plain(layer: Module) -> None:
    if "forward" in vars(layer) and is_fusing(layer):
        del vars(layer)["forward"], vars(layer)[_REPLICATE]


def new_converted(kind: type) -> Module:
    """What pickles of format 1 call for an empty, converted instance."""
    return make_fusing(object.__new__(kind))
