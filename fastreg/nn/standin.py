"""Makes a subclass of one of torch's layers pass for that layer in type tests."""

import abc
from typing import Any

import torch


def stock_class(kind: type) -> type:
    """The class of torch's that this one stands in for, or else this one. Subclasses stand in for nothing."""
    return getattr(kind, "_stands_in_for", None) or kind


def is_stand_in(kind: type) -> bool:
    return stock_class(kind) is not kind


class StandInType(abc.ABCMeta):  # so that a user's subclass can also be an ABC
    """The metaclass of fastreg.nn's layers that have a namesake in torch.nn.

    After `from fastreg import nn`, `isinstance(layer, nn.BatchNorm2d)` and `type(layer) == nn.BatchNorm2d` have to find
    torch's layers too, and tables that are keyed by torch's classes, as in torch.ao, have to find ours. Only `is` and
    `is_stand_in` tell the two apart.
    """

    _stands_in_for: type | None

    def __new__(cls, name: str, bases: tuple[type, ...], namespace: dict[str, Any], /, **options: Any) -> Any:
        ours = namespace.get("__module__", "").startswith("fastreg.nn.")
        stock = getattr(torch.nn, name, None) if ours else None
        return super().__new__(cls, name, bases, {**namespace, "_stands_in_for": stock}, **options)

    def __instancecheck__(cls, instance: Any) -> bool:
        stock = cls._stands_in_for
        return isinstance(instance, stock) if stock else super().__instancecheck__(instance)

    def __subclasscheck__(cls, subclass: type) -> bool:
        stock = cls._stands_in_for
        return issubclass(subclass, stock) if stock else super().__subclasscheck__(subclass)

    def __eq__(cls, other: Any) -> bool:
        return other is cls or other is stock_class(cls)

    def __hash__(cls) -> int:
        return type.__hash__(cls._stands_in_for or cls)
