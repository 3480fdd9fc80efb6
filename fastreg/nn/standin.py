"""Makes `isinstance` treat one of torch's layers and fastreg's layer of that name alike."""

import abc
from typing import Any

import torch

from fastreg.fusion.convert import refuse_scripting
from fastreg.fusion.table import STAND_INS
from fastreg.torch_internals import dynamo_context


def stock_class(kind: type) -> type:
    """The torch.nn class that `kind` stands in for, or else `kind` itself, as for a user's subclass of a stand-in."""
    return getattr(kind, "_stands_in_for", None) or kind


def is_stand_in(kind: type) -> bool:
    return stock_class(kind) is not kind


class StandInType(abc.ABCMeta):  # so that a user's subclass can also be an ABC
    """The metaclass of the layers that torch.nn has too.

    After `from fastreg import nn`, `isinstance(layer, nn.BatchNorm2d)` has to find torch's layers as well as ours.
    """

    _stands_in_for: type | None

    def __new__(cls, name: str, bases: tuple[type, ...], namespace: dict[str, Any], /, **options: Any) -> Any:
        stock = getattr(torch.nn, name, None) if namespace.get("__module__", "").startswith("fastreg.nn.") else None
        added = {"_stands_in_for": stock} | ({"__prepare_scriptable__": refuse_scripting} if stock else {})
        kind = super().__new__(cls, name, bases, namespace | added, **options)
        if stock:
            STAND_INS[stock] = kind
        return kind

    def __instancecheck__(cls, instance: Any) -> bool:
        return cls.__subclasscheck__(type(instance)) or super().__instancecheck__(instance)

    def __subclasscheck__(cls, subclass: type) -> bool:
        stock = cls._stands_in_for
        if stock is None:
            return super().__subclasscheck__(subclass)
        return issubclass(subclass, stock) or type.__subclasscheck__(cls, subclass)

    def __eq__(cls, other: Any) -> bool:
        """Raises if a stand-in is compared with torch's class. Code such as `type(layer) == nn.BatchNorm2d` means to
        find either class, and answering False would silently skip the layer.
        """
        is_ambiguous = other is not None and other is cls._stands_in_for
        # Dynamo itself compares the two, when it looks for `super()` among a class's bases.
        if is_ambiguous and (torch.compiler.is_dynamo_compiling() or not dynamo_context()):
            raise TypeError(
                f"fastreg.nn.{cls.__name__} and torch.nn.{cls.__name__} are different classes. Test with isinstance, "
                "which finds both, or give the layers torch's classes with fastreg.convert(fastreg.revert(model))"
            )
        return other is cls

    __hash__ = type.__hash__
