"""Runs a model and leaves no trace on it, for `explain` and `compare`."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from fastreg.tools.convert import modules_of
from fastreg.torch_internals import is_compiled_in_place, tree_map_only
from fastreg.training.wrappers import unwrapped


def is_compiled(model: Module) -> bool:
    return any("_orig_mod" in module._modules or is_compiled_in_place(module) for module in modules_of(model))


@contextmanager
def sandbox(model: Module) -> Iterator[None]:
    """Inside, the model runs uncompiled. Afterwards its tensors, attributes, hooks and classes, and torch's random
    state, are as they were.

    A deep copy would not do: some models have none, and closures in a copy still refer to the original.
    """
    modules = [(module, type(module), vars(module).copy()) for module in modules_of(model)]
    tensors = [*model.parameters(), *model.buffers()]
    if any(map(torch.nn.parameter.is_lazy, tensors)):
        raise ValueError("the model has lazy layers, which running it would initialise: call it once first")
    values = [tensor.data for tensor in tensors]
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    try:
        for tensor, value in zip(tensors, values, strict=True):
            tensor.data = value.clone()
        for module, _, attributes in modules:
            state = vars(module)
            state.update({k: copy.copy(v) for k, v in attributes.items() if type(v) in (dict, OrderedDict, list)})
            state.pop("_compiled_call_impl", None)
            if "_orig_mod" in module._modules:
                state["forward"] = unwrapped(module).__call__
        with torch.random.fork_rng(gpus):
            yield
    finally:
        for tensor, value in zip(tensors, values, strict=True):
            tensor.data = value
        for module, kind, attributes in modules:
            object.__setattr__(module, "__class__", kind)
            vars(module).clear()
            vars(module).update(attributes)


def call_on_copies(function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    """A model may overwrite its inputs."""
    args, kwargs = tree_map_only(Tensor, lambda t: t if t.requires_grad and t.is_leaf else t.clone(), (args, kwargs))
    return function(*args, **kwargs)


def compile_apart(model: Module, backend: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo keeps a few compilations for each code object. This one takes up none of the model's."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return model(*args, **kwargs)

    call.__code__ = call.__code__.replace()
    return torch.compile(call, backend=backend, dynamic=False)
