"""Moves a model's layers between torch's and fastreg's."""

from typing import TypeVar

import torch

from fastreg import nn
from fastreg.fusion.convert import can_fuse, make_fusing, make_plain
from fastreg.nn.standin import is_stand_in, stock_class
from fastreg.tools import huggingface

Model = TypeVar("Model", bound=torch.nn.Module)

_OURS = {stock_class(ours): ours for ours in vars(nn).values() if isinstance(ours, type) and is_stand_in(ours)}


def modules_of(model: torch.nn.Module) -> list[torch.nn.Module]:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"expected a torch.nn.Module, but got {type(model).__name__}")
    return list(model.modules())


def convert(model: Model) -> Model:
    """Put the model's dropout, norms and attention on fastreg's kernels, and make its Sequentials fuse. In place.

    Modules, parameters, buffers, hooks and `state_dict` keys stay as they are, so an existing optimizer keeps working.
    Subclasses of dropout and norms are left alone, except timm's BatchNormAct2d. So are Sequential subclasses with a
    forward of their own.
    """
    for module in modules_of(model):
        huggingface.convert_layer(module)
        if type(module) in _OURS:
            module.__class__ = _OURS[type(module)]
        elif can_fuse(module):
            make_fusing(module)
    return model


def revert(model: Model) -> Model:
    """Undo `convert`, and give each layer that stands in for one of torch's that class. In place."""
    for module in modules_of(model):
        make_plain(module)
        huggingface.revert_layer(module)
        if is_stand_in(type(module)):
            module.__class__ = stock_class(type(module))
    return model
