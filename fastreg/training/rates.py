"""Sets the dropout and drop path rates of an existing model.

Libraries keep a rate in a layer, or as a number that `forward` passes to a function. Both are found by the names that
torch, timm, torchvision and Hugging Face give them, so that none of those libraries is imported.
"""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch.nn import Module

from fastreg import nn
from fastreg.nn.functional import check_gaussian_probability

Model = TypeVar("Model", bound=Module)

_DROPOUTS = (
    *(torch.nn.Dropout, torch.nn.Dropout1d, torch.nn.Dropout2d, torch.nn.Dropout3d),
    *(torch.nn.AlphaDropout, torch.nn.FeatureAlphaDropout, nn.GaussianDropout),
)
_RATE = re.compile(r"(\w+_)?p?drop(out)?(_p|_prob|_rate|_ratio)?")
_DROPS_WHOLE_PARTS = re.compile("layer|patch|token|quantizer")  # rates of such names are not dropout's
_ATTENTION_RATE = re.compile("(attn|attention)_")
_DROP_PATH_CLASS = re.compile("DropPath|StochasticDepth|ResidualDrop$|LevitResidualLayer")
_DROP_PATH_SLOT = re.compile(r"(\w+_)?drop_path\d?|stochastic_depth")
# These Hugging Face models read their rates from the config at each call.
_READS_ITS_CONFIG = re.compile("(Persimmon|Falcon|ProphetNet|Blt|GPTNeo(?!X))")


class Attribute(NamedTuple):
    holder: Any
    name: str


def _numbers(holder: Any) -> list[str]:
    """The names of the holder's attributes that are dropout rates stored as plain numbers."""
    numbers = (name for name, value in vars(holder).items() if type(value) in (int, float))
    return [name for name in numbers if _RATE.fullmatch(name) and not _DROPS_WHOLE_PARTS.search(name)]


def _is_attention(layer: Module) -> bool:
    return isinstance(layer, torch.nn.MultiheadAttention) or type(layer).__name__.endswith("Attention")


def _is_drop_path(layer: Module) -> bool:
    return any(_DROP_PATH_CLASS.search(kind.__name__) for kind in type(layer).__mro__)


def _own_dropouts(layer: Module) -> Iterator[tuple[str, Attribute]]:
    """The kind and the place of each rate that the layer itself applies."""
    rates = {name: Attribute(layer, name) for name in _numbers(layer)}
    if _is_drop_path(layer) or (isinstance(layer, torch.nn.RNNBase) and layer.num_layers == 1):
        rates = {}  # an RNN drops only between its layers
    elif type(layer).__module__.startswith("diffusers.") and _is_attention(layer):
        rates = {}  # diffusers' attention stores a rate that it never applies
    rates |= {name: Attribute(child, "p") for name, child in layer.named_children() if isinstance(child, _DROPOUTS)}
    if not rates:
        return
    # In a module that wraps an attention layer, even a child called attn_dropout acts on the result, and not on the
    # attention weights.
    innermost = not any(_is_attention(below) for below in layer.modules() if below is not layer)
    on_weights = [name for name in rates if _ATTENTION_RATE.match(name) and (innermost or rates[name].holder is layer)]
    if innermost and _is_attention(layer) and not on_weights:
        on_weights = [name for name in rates if name.startswith("drop")]
    for name, rate in rates.items():
        yield "attention_dropout" if name in on_weights else "dropout", rate


def _dropouts(model: Module) -> Iterator[tuple[str, Attribute]]:
    if isinstance(model, _DROPOUTS):
        yield "dropout", Attribute(model, "p")
    for layer in model.modules():
        yield from _own_dropouts(layer)
        if _READS_ITS_CONFIG.match(type(layer).__name__) and hasattr(layer, "config"):
            for name in _numbers(layer.config):
                yield "attention_dropout" if _ATTENTION_RATE.match(name) else "dropout", Attribute(layer.config, name)


def _blocks(model: Module) -> Iterator[list[Attribute]]:
    """Each block's drop path layers, as attributes of the block.

    A block that was built with a rate of 0 has None or an Identity in their place.
    """
    for layer in model.modules():
        members = vars(layer) | dict(layer.named_children())
        paths = [
            Attribute(layer, name)
            for name, member in members.items()
            if (isinstance(member, Module) and _is_drop_path(member))
            or (isinstance(member, torch.nn.Identity | None) and _DROP_PATH_SLOT.fullmatch(name))
        ]
        if isinstance(layer, torch.nn.Sequential | torch.nn.ModuleList | torch.nn.ModuleDict):
            yield from ([path] for path in paths)
        elif paths:
            yield paths


def _set_drop_path(block: Module, name: str, rate: float) -> None:
    if isinstance(getattr(block, name), torch.nn.Identity | None):
        setattr(block, name, nn.DropPath().train(block.training))
    layer = getattr(block, name)
    for attribute in ("p", *_numbers(layer)):
        if hasattr(layer, attribute):
            setattr(layer, attribute, rate)


def kinds_of_rate(model: Module) -> set[str]:
    """Those of `set_rates`' arguments that the model has layers for."""
    return {kind for kind, _ in _dropouts(model)} | {"drop_path" for _ in _blocks(model)}


def set_rates(
    model: Model,
    *,
    dropout: float | None = None,
    attention_dropout: float | None = None,
    drop_path: float | None = None,
) -> Model:
    """Set the rates of the layers that the model has, and return it. A rate of None stays as it is.

    `attention_dropout` acts on attention weights, and `dropout` is all other dropout. `drop_path` is the last block's
    rate, which rises linearly from 0 at the first. If the model has no layer for a given rate, nothing changes and
    ValueError is raised.
    """
    if not isinstance(model, Module):
        raise TypeError(f"expected a torch.nn.Module, but got {type(model).__name__}")
    asked = {"dropout": dropout, "attention_dropout": attention_dropout, "drop_path": drop_path}
    rates = {kind: float(rate) for kind, rate in asked.items() if rate is not None}
    dropouts = [(kind, place) for kind, place in _dropouts(model) if kind in rates]
    blocks = list(_blocks(model)) if "drop_path" in rates else []
    for kind, rate in rates.items():
        if not 0 <= rate <= 1:
            raise ValueError(f"{kind} has to be between 0 and 1, but got {rate}")
        if not (blocks if kind == "drop_path" else any(found == kind for found, _ in dropouts)):
            raise ValueError(f"{kind} cannot be set: {type(model).__name__} has no {kind.replace('_', ' ')} layers")
    for kind, place in dropouts:
        if isinstance(place.holder, nn.GaussianDropout):
            check_gaussian_probability(rates[kind])

    for kind, place in dropouts:
        setattr(*place, rates[kind])
    for depth, block in enumerate(blocks):
        for path in block:
            _set_drop_path(*path, rates["drop_path"] * (depth / (len(blocks) - 1) if len(blocks) > 1 else 1))
    return model
