"""Moves a model's layers between torch's and fastreg's."""

from typing import TypeVar

import torch

from fastreg import nn
from fastreg.fusion.convert import Forward, has_its_classes_forward, install, installed, uninstall
from fastreg.fusion.table import STAND_INS
from fastreg.nn.standin import stock_class
from fastreg.tools import foreign, huggingface

Model = TypeVar("Model", bound=torch.nn.Module)


def modules_of(model: torch.nn.Module) -> list[torch.nn.Module]:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"expected a torch.nn.Module, but got {type(model).__name__}")
    return list(model.modules())


def forward_for(module: torch.nn.Module) -> Forward | None:
    """The forward that `convert` installs on this module, or None if it leaves the module alone."""
    kind = type(module)
    if kind.forward is torch.nn.Sequential.forward:
        return nn.Sequential.forward
    if kind in STAND_INS and STAND_INS[kind].forward is not kind.forward:
        return STAND_INS[kind].forward
    if foreign.is_timm_attention(module):
        return foreign.timm_attention
    return huggingface.attention if huggingface.attends(module) else foreign.forward_for(kind)


def convert(model: Model) -> Model:
    """Put the model's dropout, norms and attention on fastreg's kernels, and make its Sequentials fuse. In place.

    Classes, parameters, buffers, hooks and `state_dict` keys stay as they are, so an existing optimizer keeps working.
    A module whose forward fastreg does not know is left alone, as are most subclasses of dropout and norms.
    """
    for module in modules_of(model):
        if not installed(module) and has_its_classes_forward(module) and (forward := forward_for(module)):
            install(module, forward)
    return model


def revert(model: Model) -> Model:
    """Undo `convert`, and change each layer from `fastreg.nn` that torch also has to torch's class. In place."""
    for module in modules_of(model):
        ours = type(module)
        if stock_class(ours) is not ours:
            module.__class__ = stock_class(ours)
        uninstall(module, installed(module) or ours.forward)
    return model
