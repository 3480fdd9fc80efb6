"""Runs a model and leaves no trace on it, for `explain` and `compare`."""

import copy
import functools
import random
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from fastreg.tools.convert import modules_of
from fastreg.torch_internals import (
    COMPILED_CHILD,
    forget_compiled_call,
    is_compiled_in_place,
    parameter_table,
    set_parameter_table,
    tree_map_only,
)
from fastreg.training.random_state import forked_random_state
from fastreg.training.wrappers import unwrapped

_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)


def _is_compile_wrapper(module: Module) -> bool:
    return COMPILED_CHILD in dict(module.named_children())


def is_compiled(model: Module) -> bool:
    return any(_is_compile_wrapper(module) or is_compiled_in_place(module) for module in modules_of(model))


@contextmanager
def sandbox(model: Module) -> Iterator[None]:
    """Inside, the model runs uncompiled. Afterwards its tensors, attributes, hooks and classes, and the random
    states, are as they were.

    A deep copy would not do: some models cannot be copied, and closures in a copy still refer to the original.
    """
    modules = [(module, type(module), vars(module).copy()) for module in modules_of(model)]
    tensors = [*model.parameters(), *model.buffers()]
    if any(map(torch.nn.parameter.is_lazy, tensors)):
        raise ValueError("the model has lazy layers, which running it would initialise: call it once first")
    values = [tensor.data for tensor in tensors]
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    generator_copy = functools.cache(copy.deepcopy)  # layers that share a generator share its copy
    try:
        for tensor, value in zip(tensors, values, strict=True):
            tensor.data = value.clone()
        for module, _, attributes in modules:
            state = vars(module)
            state.update({k: copy.copy(v) for k, v in attributes.items() if type(v) in (dict, OrderedDict, list)})
            state.update({k: generator_copy(v) for k, v in attributes.items() if type(v) in _GENERATORS})
            set_parameter_table(module, copy.copy(parameter_table(module)))  # under weight noise it is a dict subclass
            forget_compiled_call(module)
            if _is_compile_wrapper(module):
                state["forward"] = unwrapped(module).__call__
        with forked_random_state(set(gpus)):
            yield
    finally:
        for tensor, value in zip(tensors, values, strict=True):
            tensor.data = value
        for module, kind, attributes in modules:
            object.__setattr__(module, "__class__", kind)
            vars(module).clear()
            vars(module).update(attributes)


def call_on_copies(function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    """Calls the function on copies of the tensors, since a model may overwrite its inputs."""
    args, kwargs = tree_map_only(Tensor, lambda t: t if t.requires_grad and t.is_leaf else t.clone(), (args, kwargs))
    return function(*args, **kwargs)


def compile_apart(model: Module, backend: Callable[..., Any] | str) -> Callable[..., Any]:
    """Compiles the model behind a new code object. Dynamo limits the recompilations of each code object, and this way
    the model's own allowance is not used up.
    """

    def call(*args: Any, **kwargs: Any) -> Any:
        return model(*args, **kwargs)

    call.__code__ = call.__code__.replace()
    return torch.compile(call, backend=backend, dynamic=False)
