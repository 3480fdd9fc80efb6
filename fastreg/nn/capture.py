"""Makes FX record torch's layers and functions in place of fastreg's, so that a traced model runs without fastreg."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.fx import Graph, Proxy
from torch.nn import Module

from fastreg.fusion.convert import refuse_scripting
from fastreg.nn.standin import StandInType, is_stand_in, stock_class

Function = TypeVar("Function", bound=Callable[..., Tensor])


def captured_as(plain: Callable[..., Tensor]) -> Callable[[Function], Function]:
    """Decorates a function of `input` that FX is to replace by `plain`."""

    def decorate(function: Function) -> Function:
        @functools.wraps(function)
        def wrapper(input: Any, *args: Any, **kwargs: Any) -> Tensor:
            if not isinstance(input, Proxy):
                return function(input, *args, **kwargs)
            if kwargs.pop("generator", None) is not None:
                raise TypeError("a graph from torch.fx cannot draw from a generator")
            return plain(input, *args, **kwargs)

        wrapper.__prepare_scriptable__ = refuse_scripting  # type: ignore[attr-defined]
        return cast(Function, wrapper)

    return decorate


class StandIn(Module, metaclass=StandInType):
    """A base for layers that FX is to record as calls of the torch.nn class of the same name."""

    # This cannot be done in `forward`: by then FX has traced the layer's hooks, and the recorded layer would run them a
    # second time.
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        input = args[0] if args else next((value for value in kwargs.values() if isinstance(value, Proxy)), None)
        if isinstance(input, Proxy) and is_stand_in(type(self)):
            return self._traced(input.tracer, args, kwargs)
        return super().__call__(*args, **kwargs)

    def _traced(self, tracer: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        return _stock_twin(self, tracer)(*args, **kwargs)


def _stock_twin(layer: Module, tracer: Any) -> Module:
    """Makes a layer of torch's class with the same attributes, to take this one's place in the traced module."""
    twin: Module = object.__new__(stock_class(type(layer)))
    twin.__dict__ = layer.__dict__  # shared, just as a model and its trace share a torch.nn layer
    path = tracer.submodule_paths[twin] = tracer.path_of_module(layer)
    graph: Graph = tracer.graph
    if not hasattr(graph, "_fastreg_twins"):
        graph._fastreg_twins = {}  # type: ignore[attr-defined]
        graph.on_generate_code(lambda previous: functools.partial(_install_twins, lambda: graph, previous))
    graph._fastreg_twins[path] = layer, twin  # type: ignore[attr-defined]
    return twin


def _install_twins(find_graph: Callable[[], Any], previous: Any, code: list[str]) -> list[str]:
    """Swaps each traced layer for its twin. FX calls this after a GraphModule has fetched its layers from the model,
    and before it compiles its code.
    """
    graph = find_graph()
    for path, (layer, twin) in graph._fastreg_twins.items():
        *parents, name = path.split(".")
        parent = graph.owning_module
        for part in parents:
            parent = getattr(parent, part, None)
            if type(parent) is not Module:  # FX's containers are bare Modules. Leave the user's own unchanged
                break
        else:
            if getattr(parent, name, None) is layer:
                setattr(parent, name, twin)
    return previous(code) if previous else code


def while_training(layer: Module, input: Any, perturb: Callable[[Any, bool], Any]) -> Any:
    """Record `perturb(input, True)` so that it follows the traced layer's mode.

    A graph has no branches. So it perturbs the first n samples, where n is all of them in training and none in eval.
    """
    path = input.tracer.path_of_module(layer)
    training = input.tracer.create_proxy("get_attr", f"{path}.training".lstrip("."), (), {})
    perturbed = input.size(0) * training
    return torch.cat([perturb(input[:perturbed], True), input[perturbed:]])
