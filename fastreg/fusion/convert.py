"""Moves a model's layers between torch's classes and fastreg's. Only `__class__` changes."""

import functools
import types
from typing import Any, TypeVar

import torch

from fastreg import nn

Model = TypeVar("Model", bound=torch.nn.Module)

_OURS = {
    getattr(torch.nn, name): ours
    for name, ours in vars(nn).items()
    if isinstance(ours, type) and issubclass(ours, torch.nn.Module) and hasattr(torch.nn, name)
}
_STOCK = {ours: stock for stock, ours in _OURS.items()}


def new_converted(original: type) -> Any:
    """An empty instance of a converted Sequential subclass. Pickles refer to this function by name."""
    return object.__new__(_fusing_subclass(original))


@functools.cache
def _fusing_subclass(original: type) -> type:
    def __reduce_ex__(self: torch.nn.Module, protocol: int) -> tuple:
        # Pickle cannot look this class up by name.
        if type(self) is not fusing:
            return original.__reduce_ex__(self, protocol)  # type: ignore[call-arg, arg-type, return-value]
        return new_converted, (original,), self.__getstate__()

    body = {"__module__": __name__, "__doc__": original.__doc__, "__reduce_ex__": __reduce_ex__}
    metaclass: type = type(original)
    if not issubclass(type(nn.Sequential), metaclass):
        metaclass = type(metaclass.__name__, (metaclass, type(nn.Sequential)), {})
    bases = (original, nn.Sequential)
    fusing = types.new_class(original.__name__, bases, {"metaclass": metaclass}, lambda space: space.update(body))
    _STOCK[fusing] = original
    return fusing


def _converted_class(kind: type) -> type:
    if kind in _OURS:
        return _OURS[kind]
    if issubclass(kind, torch.nn.Sequential) and kind.forward is torch.nn.Sequential.forward:
        return _fusing_subclass(kind)  # type: ignore[arg-type]
    return kind


def modules_of(model: torch.nn.Module) -> list[torch.nn.Module]:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"expected a torch.nn.Module, but got {type(model).__name__}")
    return list(model.modules())


def _assign(modules: list[torch.nn.Module], classes: list[type]) -> None:
    for module, kind in zip(modules, classes, strict=True):
        if type(module) is not kind:
            module.__class__ = kind


def convert(model: Model) -> Model:
    """Put the model's dropout and BatchNorm layers on fastreg's kernels, and make its Sequentials fuse. In place.

    Modules, parameters, buffers, hooks and `state_dict` keys stay as they are, so an existing optimizer keeps working.
    Subclasses of dropout and BatchNorm are left alone, as are Sequential subclasses with a forward of their own.
    """
    modules = modules_of(model)
    _assign(modules, [_converted_class(type(module)) for module in modules])
    return model


def revert(model: Model) -> Model:
    """Give each of the model's layers that stands in for one of torch's that class back. In place."""
    modules = modules_of(model)
    _assign(modules, [_STOCK.get(type(module), type(module)) for module in modules])
    return model
