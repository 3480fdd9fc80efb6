"""Makes an instance of a Sequential subclass, or of timm's BatchNormAct2d, fuse.

Its class stays, for code that tests it with `is`.
"""

import types
from typing import Any

from torch.nn import Module, Sequential

from fastreg.fusion import layers, norm_act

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


def can_fuse(layer: Module) -> bool:
    kind = type(layer)
    return (kind.forward is Sequential.forward or norm_act.is_norm_act(kind)) and "forward" not in vars(layer)


def make_fusing(layer: Module) -> Module:
    forward = layers.forward if isinstance(layer, Sequential) else norm_act.forward
    vars(layer).update({_REPLICATE: _Rebinder(layer), "forward": types.MethodType(forward, layer)})
    return layer


def is_fusing(layer: Module) -> bool:
    return getattr(getattr(layer, "forward", None), "__func__", None) in (layers.forward, norm_act.forward)


def make_plain(layer: Module) -> None:
    if "forward" in vars(layer) and is_fusing(layer):
        del vars(layer)["forward"], vars(layer)[_REPLICATE]


def new_converted(kind: type) -> Module:
    """What pickles of format 1 call for an empty, converted instance."""
    return make_fusing(object.__new__(kind))
