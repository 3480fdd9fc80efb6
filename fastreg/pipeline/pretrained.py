"""timm's networks. timm is an optional extra, and only this module imports it."""

import difflib
import statistics
from types import ModuleType
from typing import Any

import torch

from fastreg.pipeline.errors import PipelineError, first_line
from fastreg.pipeline.recipes import TIMM, Recipe
from fastreg.torch_internals import BatchNormBase


def _timm(model: str) -> ModuleType:
    try:
        import timm
    except ModuleNotFoundError as error:
        raise PipelineError(
            f"{model} needs timm: pip install timm, or train from scratch with --recipe best"
        ) from error
    return timm


def configuration(model: str) -> Any:
    """The model's entry in timm's table of pretrained networks. Other names, such as hf-hub:..., are refused, because
    timm would download a file for them.
    """
    timm, name = _timm(model), model.removeprefix(TIMM)
    known = timm.list_pretrained()
    if name not in known and name not in {tagged.partition(".")[0] for tagged in known}:
        hint = "".join(f": did you mean {TIMM}{close}?" for close in difflib.get_close_matches(name, known, 1))
        raise PipelineError(f"timm has no pretrained network called {name}{hint}")
    found = timm.get_pretrained_cfg(name)
    if not found.classifier or found.architecture.endswith("_enc"):
        raise PipelineError(f"{model} is an encoder with no last layer for classes: choose another --model")
    return found


def image_size(model: str) -> int:
    """The side of the images that the model was pretrained on."""
    return min(configuration(model).input_size[1:])


def normalisation(model: str, channels: int) -> tuple[list[float], list[float]]:
    """The mean and standard deviation that the model was pretrained with. For another number of channels they are
    averaged, as timm merges the first layer's filters.
    """
    found = configuration(model)
    mean, std = (
        list(values) if len(values) == channels else [statistics.fmean(values)] * channels
        for values in (found.mean, found.std)
    )
    return mean, std


def build(recipe: Recipe, shape: tuple[int, ...], classes: int, download: bool) -> torch.nn.Module:
    """The network with a new last layer. That starts at zero, so no random gradients reach the pretrained layers."""
    options = {"img_size": shape[1:]} if configuration(recipe.model).fixed_input_size else {}
    try:
        model = _timm(recipe.model).create_model(
            recipe.model.removeprefix(TIMM),
            pretrained=download,
            num_classes=classes,
            in_chans=shape[0],
            drop_rate=recipe.dropout,
            **options,
        )
        new = head(model)
    except Exception as error:  # timm lets out whatever its downloader or a network's constructor raises
        raise PipelineError(f"could not load {recipe.model}: {first_line(error)}") from error
    for parameter in new:
        torch.nn.init.zeros_(parameter)
    for layer in batch_norms(model):
        layer.momentum = recipe.norm_momentum
    return model


def batch_norms(model: torch.nn.Module) -> list[Any]:
    return [layer for layer in model.modules() if isinstance(layer, BatchNormBase)]


def head(model: Any) -> list[torch.nn.Parameter]:
    """The parameters that are not pretrained. Distilled networks have two last layers."""
    names = model.pretrained_cfg["classifier"]
    try:
        layers = [model.get_submodule(name) for name in ([names] if isinstance(names, str) else names)]
    except AttributeError:  # weights that were published without a last layer may name it wrongly
        layers = [model.get_classifier()]
    return [parameter for layer in layers for parameter in layer.parameters()]
