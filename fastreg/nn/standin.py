"""Makes a subclass of one of torch's layers pass for that layer in type tests."""

import abc
from collections.abc import Iterator
from typing import Any

import torch


def stock_class(kind: type) -> type:
    """The class of torch's that this one stands in for, or else this one. Subclasses stand in for nothing."""
    return getattr(kind, "_stands_in_for", None) or kind


def is_stand_in(kind: type) -> bool:
    return stock_class(kind) is not kind


class _Namesake(tuple):
    """An entry among torch.load's safe globals that allows nothing, until the user allows this class or its namesake.

    Those globals are a set, which keeps only the first of two classes that are equal.
    """

    kind: type

    def __new__(cls, kind: type) -> "_Namesake":
        entry = super().__new__(cls, (None, f"fastreg's placeholder for {kind.__module__}.{kind.__qualname__}"))
        entry.kind = kind
        return entry

    def __iter__(self) -> Iterator[Any]:
        if self.kind not in torch.serialization.get_safe_globals():
            return super().__iter__()
        return iter((self.kind, f"{self.kind.__module__}.{self.kind.__qualname__}"))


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
        kind = super().__new__(cls, name, bases, {**namespace, "_stands_in_for": stock}, **options)
        if stock:
            torch.serialization.add_safe_globals([_Namesake(kind), _Namesake(stock)])
        return kind

    def __instancecheck__(cls, instance: Any) -> bool:
        return cls.__subclasscheck__(type(instance)) or super().__instancecheck__(instance)

    def __subclasscheck__(cls, subclass: type) -> bool:
        stock = cls._stands_in_for
        if stock is None:
            return super().__subclasscheck__(subclass)
        return issubclass(subclass, stock) or type.__subclasscheck__(cls, subclass)

    def __eq__(cls, other: Any) -> bool:
        return other is cls or other is stock_class(cls)

    def __hash__(cls) -> int:
        return type.__hash__(cls._stands_in_for or cls)
