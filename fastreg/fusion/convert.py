"""How a module is converted: it keeps its class, and gets a `forward` of its own.

A plain copy of the module would keep a `forward` that is bound to the original. So the module also gets its own
versions of the two methods that copy it, one for `copy` and `pickle` and one for DataParallel.
"""

from collections.abc import Callable
from types import MethodType
from typing import Any, NoReturn, TypeVar

from torch.nn import Module, Sequential

from fastreg.fusion import layers, norm_act
from fastreg.fusion.stretches import KEPT
from fastreg.torch_internals import REPLICATE

Layer = TypeVar("Layer", bound=Module)
Forward = Callable[..., Any]

_INSTALLED = "_fastreg_forward"  # holds the installed function, since other code may wrap `forward` later
_WRAPPED = "_old_forward"  # where accelerate's hooks keep the forward that they call


def refuse_scripting(*_: Any) -> NoReturn:
    raise RuntimeError("fastreg does not support TorchScript: use torch.export, or call fastreg.revert(model) first")


def _rebuilt(forward: Forward, make: Callable[..., Module], *arguments: Any) -> Module:
    """Rebuilds a converted module. Pickles refer to this function by name, so it must not be renamed."""
    return install(make(*arguments), forward)


def _reduce(layer: Module, protocol: int) -> tuple:
    reduction: Any = type(layer).__reduce_ex__(layer, protocol)
    make, arguments, state, *rest = reduction
    if isinstance(state, dict):
        state = {name: value for name, value in state.items() if not _is_ours(layer, name)}
    return _rebuilt, (installed(layer), make, *arguments), state, *rest


def _replicate(layer: Module) -> Module:
    replica = getattr(type(layer), REPLICATE)(layer)
    for name, value in vars(layer).items():
        if isinstance(value, MethodType) and _is_ours(layer, name):
            vars(replica)[name] = MethodType(value.__func__, replica)
    return replica


_METHODS: dict[str, Callable[..., Any]] = {
    "__reduce_ex__": _reduce,
    REPLICATE: _replicate,
    "__prepare_scriptable__": refuse_scripting,
}


def _runs(layer: Module, name: str, forward: Forward | None) -> bool:
    method = vars(layer).get(name)
    return isinstance(method, MethodType) and method.__func__ is forward


def _is_ours(layer: Module, name: str) -> bool:
    return name in (_INSTALLED, KEPT, *_METHODS) or (name == "forward" and _runs(layer, name, installed(layer)))


def _place(layer: Module) -> str:
    return _WRAPPED if _WRAPPED in vars(layer) else "forward"


def installed(layer: Module) -> Forward | None:
    return vars(layer).get(_INSTALLED)


def has_its_classes_forward(layer: Module) -> bool:
    return _place(layer) not in vars(layer) or _runs(layer, _place(layer), type(layer).forward)


def install(layer: Layer, forward: Forward) -> Layer:
    methods = {_place(layer): forward, **_METHODS}
    vars(layer).update({name: MethodType(function, layer) for name, function in methods.items()})
    vars(layer)[_INSTALLED] = forward
    return layer


def uninstall(layer: Module, forward: Forward) -> None:
    """Gives the layer its class's forward back, also in any attribute where a wrapper has saved the converted one."""
    attributes = vars(layer)
    if forward is not type(layer).forward:
        for name in [name for name in attributes if _runs(layer, name, forward)]:
            if name == "forward":
                del attributes[name]
            else:
                attributes[name] = MethodType(type(layer).forward, layer)
    for name in (_INSTALLED, *_METHODS) if installed(layer) else ():
        del attributes[name]
    attributes.pop(KEPT, None)


# Pickles of formats 1 to 3 refer to the next two functions by name.


def _rebind(layer: Module) -> Any:
    return vars(install(layer, layers.forward if isinstance(layer, Sequential) else norm_act.forward))[REPLICATE]


def new_converted(kind: type) -> Module:
    return install(object.__new__(kind), layers.forward)
