"""A module whose constructor's arguments are attributes, which are checked whenever they are set."""

import inspect
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import torch

from fastreg.augment.checks import Check


def _fixed(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple([_fixed(each) for each in value])
    return torch.fx.experimental.symbolic_shapes.guard_scalar(value) if isinstance(value, float) else value


class _Options:
    """Like SimpleNamespace, which the Dynamo of torch 2.11 cannot build."""

    def __init__(self, values: dict[str, Any]) -> None:
        for name, value in values.items():
            setattr(self, name, value)


class WithOptions(torch.nn.Module):
    _checks: ClassVar[Mapping[str, Check]]

    if TYPE_CHECKING:  # lets mypy accept the options as attributes

        def __getattr__(self, name: str) -> Any: ...

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        super().__init__()
        for name in self._checks:
            setattr(self, name, arguments[name])

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, self._checks[name](name, value) if name in self._checks else value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({**self._defaults(), **state})  # an old pickle lacks the newer options

    def extra_repr(self) -> str:
        options = ((name, getattr(self, name), default) for name, default in self._defaults().items())
        return ", ".join(f"{name}={value!r}" for name, value, default in options if value != default)

    def _fixed_options(self) -> Any:
        """The options as constants for Dynamo. It makes a symbol of a float that it has seen change, and its guards on
        arithmetic with that symbol can fail by rounding.
        """
        if not torch.compiler.is_dynamo_compiling():
            return self
        return _Options({name: _fixed(getattr(self, name)) for name in self._checks})

    def _defaults(self) -> dict[str, Any]:
        declaring = next(kind for kind in type(self).__mro__ if "_checks" in vars(kind))  # not a user's subclass
        parameters = inspect.signature(declaring).parameters
        return {name: self._checks[name](name, option.default) for name, option in parameters.items()}
