"""Gaussian noise on weights (Jim, Giles and Horne 1996; Graves 2011).

While a module runs, noisy copies in `__dict__` shadow the weights in and below it, which stay registered as they are.
Every call draws its own noise, even inside a call that has drawn already, because a checkpoint may repeat the inner
call without the outer one.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear
from torch.utils.hooks import RemovableHandle

from fastreg.nn import functional as F
from fastreg.torch_internals import (
    fsdp_keeps_parameters,
    in_backward,
    is_view_of_parameter,
    parameter_table,
    remove_forward_hooks,
    replica_parameters,
    set_parameter_table,
)
from fastreg.training.penalties import check_initialised, is_norm, is_weight, parameter_owners
from fastreg.training.wrappers import unwrapped

Model = TypeVar("Model", bound=Module)

_STD = "_weight_noise_std"  # on each module that `weight_noise` has seen
_IN_EVAL = "_weight_noise_in_eval"  # true on a layer whose weights are noisy whatever its mode
_REPLACED = "_weight_noise_covers"  # a stack of (a running module's hooks, the attributes that they replaced)
_DRAWN_ABOVE = "_weight_noise_drawn_above"  # true on a module whose weights get noise in the call of one above it
_NEVER_DRAWN = "_weight_noise_never_drawn"  # [True] until a layer's first draw; DataParallel's replicas share the list

# The parents of these layers read their weights without calling them. The first is the class of MultiheadAttention's
# `out_proj`.
_NEVER_CALLED = (NonDynamicallyQuantizableLinear, torch.nn.ParameterList, torch.nn.ParameterDict)
_ADVICE = "noise is drawn when a module is called, so give weight_noise the module that reads it, and call that"


def _is_on(layer: Module) -> bool:
    return layer.training or layer.__dict__.get(_IN_EVAL, False)


def has_weight_noise(layer: Module) -> bool:
    return bool(vars(layer).get(_STD))


@contextmanager
def weight_noise_in_eval(layer: Module) -> Iterator[None]:
    before, vars(layer)[_IN_EVAL] = vars(layer).get(_IN_EVAL, False), True
    try:
        yield
    finally:
        vars(layer)[_IN_EVAL] = before


def _is_flat_shard(module: Module) -> bool:
    """Whether this is FullyShardedDataParallel, which gathers the weights only after its own hooks have run."""
    return hasattr(type(module), "summon_full_params")


def _is_shard(module: Module) -> bool:
    """Whether this module shards the weights below it, which are then whole only while it runs."""
    return _is_flat_shard(module) or hasattr(type(module), "unshard")


def _only_calls_children(module: Module) -> bool:
    return isinstance(module, torch.nn.Sequential) and type(module).forward.__module__.startswith(
        ("torch.", "fastreg.")
    )


def _children(module: Module) -> list[Module]:
    """The module's children, without its parametrizations, which count as part of the module itself."""
    return [child for name, child in module.named_children() if name != "parametrizations"]


def _layers(module: Module) -> Iterator[Module]:
    """The module, and those below it whose weights it could read."""
    yield module
    for child in _children(module):
        if not _is_shard(child):
            yield from _layers(child)


def _parameters(owner: Module) -> dict[str, Tensor]:
    """The owner's noise-free parameters, even where DataParallel or FSDP has made them plain attributes."""
    if (replicated := replica_parameters(owner)) is not None:
        return replicated
    if fsdp_keeps_parameters(owner) is False:
        stack = owner.__dict__.get(_REPLACED, ())
        attributes = vars(owner) | (stack[0][1] if stack else {})
        return {name: view for name, view in attributes.items() if is_view_of_parameter(view)}
    return {name: parameter for name, parameter in parameter_table(owner).items() if parameter is not None}


def _trainable_weights(layer: Module, owner: Module, role: str | None) -> dict[str, Tensor]:
    weights = {name: weight for name, weight in _parameters(owner).items() if is_weight(layer, role or name, weight)}
    trainable = {name: weight for name, weight in weights.items() if weight.requires_grad}
    if len(trainable) < len(weights) and replica_parameters(owner) is not None and not torch.is_grad_enabled():
        raise RuntimeError(
            "with gradients off, DataParallel hides from weight_noise which weights are trainable: "
            "call eval(), or use DistributedDataParallel"
        )
    return trainable


def _noisy(layer: Module, weight: Tensor, std: float) -> Tensor:
    padded = isinstance(layer, torch.nn.Embedding | torch.nn.EmbeddingBag) and layer.padding_idx is not None
    if not padded or len(weight) != layer.num_embeddings:
        return F.gaussian_noise(weight, std)
    noise = F.gaussian_noise(torch.zeros_like(weight), std)
    noise[layer.padding_idx] = 0  # type: ignore[index]
    return weight + noise


def _restore_weights(owner: Module, hooks: "_NoiseHooks | None" = None) -> None:
    """Remove the noisy copies that these hooks made, and any later ones. Without hooks, remove all."""
    stack = owner.__dict__.get(_REPLACED, ())
    while any(hooks is None or hooks is theirs for theirs, _ in stack):
        for name, replaced in stack[-1][1].items():
            if replaced is None:
                owner.__dict__.pop(name, None)
            else:
                owner.__dict__[name] = replaced
        owner.__dict__[_REPLACED] = stack = stack[:-1]


class _NoiseHooks:
    """One module's hooks. Pickled models refer to this class and its two methods by name."""

    def __init__(self, std: float) -> None:
        self.std = std

    def shadow(self, module: Module, _: Any) -> None:
        reads = not _only_calls_children(module)
        unseen = None if _STD in module.__dict__ else self.std  # an unpickled module may have hooks but no _STD
        for layer in _layers(module):
            std = layer.__dict__.get(_STD, unseen)
            for owner, role in parameter_owners(layer):
                _restore_weights(owner, self if _is_on(layer) else None)  # clears copies left behind by a Ctrl-C
                if not _is_on(layer) or std == 0 or not (weights := _trainable_weights(layer, owner, role)):
                    continue
                if std is None:
                    raise RuntimeError(f"{layer} was added after weight_noise: call weight_noise on the model again")
                if reads:
                    layer.__dict__.get(_NEVER_DRAWN, [False])[0] = False
                    if role is None and not torch.compiler.is_dynamo_compiling():
                        _guard(owner)
                    replaced = {name: owner.__dict__.get(name) for name in weights}
                    owner.__dict__[_REPLACED] = (*owner.__dict__.get(_REPLACED, ()), (self, replaced))
                    for name, weight in weights.items():
                        owner.__dict__[name] = _noisy(layer, weight, std)

    def reveal(self, module: Module, *_: Any) -> None:
        for layer in _layers(module):
            for owner, _role in parameter_owners(layer):
                _restore_weights(owner, self)


class _Guarded(dict):
    """A layer's `_parameters` dict, which raises if a weight is about to be trained without its noise.

    Noisy copies hide the table during a call, so it sees only the reads that happen outside one. Pickled models refer
    to this class by name.
    """

    def __init__(self, layer: Module | None = None) -> None:
        self.layer = (lambda: None) if layer is None else weakref.ref(layer)
        self.checks: dict[str, RemovableHandle] = {}

    def __getitem__(self, name: str) -> Any:
        value = super().__getitem__(name)
        if torch.compiler.is_dynamo_compiling() or not torch.is_grad_enabled():
            return value
        layer = self.layer()
        if layer is None or fsdp_keeps_parameters(layer) is not None:  # FSDP reads the weights itself, also in backward
            return value
        never_drawn = _never_drawn(layer) and name not in self.checks
        if (never_drawn or in_backward()) and _is_on(layer) and name in _trainable_weights(layer, layer, None):
            if in_backward():
                raise RuntimeError(
                    f"a checkpoint is repeating code that reads the {name} of a {type(layer).__name__}, which would "
                    "lack its noise: checkpoint a module that holds the weight, or pass the weight as an argument"
                )
            # The reader may only be initialising or logging the weight. A gradient shows that it computed with it.
            self.checks[name] = value.register_hook(partial(self._check_drawn, name))
        return value

    def _check_drawn(self, name: str, _: Tensor) -> None:
        self.checks.pop(name).remove()
        layer = self.layer()
        if layer is not None and has_weight_noise(layer) and _is_on(layer) and _never_drawn(layer):
            raise RuntimeError(f"the {name} of a {type(layer).__name__} was trained without its noise: {_ADVICE}")

    def __reduce__(self) -> tuple:
        return _Guarded, (), self.layer(), None, iter(self.items())

    def __setstate__(self, layer: Module) -> None:
        self.layer = weakref.ref(layer)


def _never_drawn(layer: Module) -> bool:
    return layer.__dict__.get(_NEVER_DRAWN, [False])[0]


def _guard(layer: Module) -> None:
    table = parameter_table(layer)
    if type(table) is dict and fsdp_keeps_parameters(layer) is None:
        set_parameter_table(layer, guarded := _Guarded(layer))
        guarded.update(table)


def _remove_hooks(module: Module) -> None:
    for owner, _ in parameter_owners(module):
        _restore_weights(owner)
        if type(table := parameter_table(owner)) is _Guarded:
            set_parameter_table(owner, dict(table.items()))
    remove_forward_hooks(module, lambda hook: isinstance(getattr(hook, "__self__", None), _NoiseHooks))


def _may_hold_weights(layer: Module) -> bool:
    """Whether it has parameters that could be weights later. Other layers get no hooks, which would stop fusion."""
    return not is_norm(layer) and any(_parameters(owner) for owner, _ in parameter_owners(layer))


def _install(module: Module, std: float, outermost: bool, drawn_above: bool) -> None:
    reads = False
    wrapper = unwrapped(module) is not module or _is_flat_shard(module)
    if not wrapper:
        _remove_hooks(module)
        vars(module).update({_STD: std, _DRAWN_ABOVE: drawn_above})
        if std and _may_hold_weights(module):
            vars(module).setdefault(_NEVER_DRAWN, [True])
            _guard(module)
        reads = not _only_calls_children(module) and any(map(_may_hold_weights, _layers(module)))
        if std and (reads or outermost):  # the outermost module also looks out for layers that are added later
            hooks = _NoiseHooks(std)
            # Ahead of pruning's hook, which reads the weights, and behind that of `fully_shard`, which gathers them.
            module.register_forward_pre_hook(hooks.shadow, prepend=not _is_shard(module))
            module.register_forward_hook(hooks.reveal, prepend=_is_shard(module), always_call=True)
    for child in _children(module):
        _install(child, std, outermost and wrapper, drawn_above or (reads and std > 0))


def weight_noise(model: Model, std: float) -> Model:
    """From now on, the model in training computes with fresh N(0, std^2) noise on each of `weights(model)`.

    Gradients reach the stored weights, which the noise never alters. A later call replaces `std`, and 0 removes the
    noise. Returns the model.
    """
    F.check_std(std)
    drawn_above = vars(model).get(_DRAWN_ABOVE, has_weight_noise(model))  # older pickles lack the attribute
    if std:
        check_initialised(model)
        if isinstance(model, _NEVER_CALLED) and not drawn_above:
            raise ValueError(f"the parent of a {type(model).__name__} reads its weight, and never calls it: {_ADVICE}")
    _install(model, float(std), True, drawn_above)
    return model
