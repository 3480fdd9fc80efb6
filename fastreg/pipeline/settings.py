"""A run's settings: a recipe, and what it is applied to. They are stored with the run and fixed for its life."""

import argparse
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

import torch

from fastreg.pipeline import pretrained
from fastreg.pipeline.data import FASHION_MNIST, KINDS, NAMED, is_photos
from fastreg.pipeline.errors import PipelineError
from fastreg.pipeline.recipes import RECIPES, TIMM, Recipe, between, flag, setting
from fastreg.torch_internals import cpu_has_bfloat16

SAMPLE_EPOCHS = 15
VALIDATION = 0.1
PHOTO_BATCH = 32

_NOT_FOR_TIMM = ("width", "hidden_noise", "activity", "batch_norm")  # they change the layers
# The defaults that `resolve` takes from the data, as --help states them.
_RULES = {
    "recipe": "reference; for class folders or a timm network finetune; for class folders and another --model best",
    "image_size": "0; for a timm network, the size that it was trained on",
    "stratify": "on, but for Fashion-MNIST",
    "balance": "on, but for Fashion-MNIST",
    "compile": "auto, which is on for timm's networks on a CPU, unless the run is short",
    "validation": f"{VALIDATION}; 0 on fashion-mnist without early stopping",
    "flip": "on for Fashion-MNIST only",
    "average_flips": "off; for fast, as --flip",
    "recalibrate": "on; off for timm's networks, and for best and fast on fashion-mnist without early stopping",
}
_EXCEPTIONS = {"epochs": f"; {SAMPLE_EPOCHS} on the sample", "batch_size": f"; {PHOTO_BATCH} for class folders"}


@dataclass(frozen=True)
class Settings(Recipe):
    """Each default here is the behaviour of runs saved before the setting existed. `resolve` gives a new run's."""

    data: str = setting("sample", KINDS)
    channels: str = setting("auto", "where the images' channel axis is", choices=("auto", "first", "last"))
    recipe: str = setting("reference", "the preset that the other flags change", choices=tuple(RECIPES))
    seed: int = setting(0, "seeds the weights, the order, masks, noise and augmentation", between(0, 2**63 - 1))
    impl: str = setting("fastreg", "torch runs the same recipe on stock layers and ops", choices=("fastreg", "torch"))
    track_test: bool = setting(False, "also score the test set after each epoch, for the curves only")
    stratify: bool = setting(False, "hold out the validation share of each class, not of all the images")
    balance: bool = setting(False, "where classes are imbalanced, draw all of them equally often")
    compile: str = setting("off", 'train through torch.compile(backend="fastreg")', choices=("auto", "on", "off"))


def _shown(value: Any) -> str:
    return value if isinstance(value, str) else {"True": "on", "False": "off"}.get(str(value), f"{value:g}")


def _default(name: str) -> str:
    """The reference recipe's value, and each other recipe's where it differs."""
    usual = getattr(Settings, name)
    others = [(recipe, getattr(values, name, usual)) for recipe, values in RECIPES.items()]
    listed = "".join(f"; {recipe} {_shown(value)}" for recipe, value in others if value != usual)
    return _RULES.get(name, _shown(usual) + listed + _EXCEPTIONS.get(name, ""))


def add_flags(
    parser: argparse.ArgumentParser, only: Collection[str] | None = None, fixed: Mapping[str, Any] | None = None
) -> None:
    """A flag for each setting. One that is not given stays None, so that the recipe or the checkpoint decides.

    `fixed` has the defaults of a command that takes no recipe.
    """
    for item in sorted(fields(Settings), key=lambda item: hasattr(Recipe, item.name)):
        if only is not None and item.name not in only:
            continue
        by_recipe = fixed is None or item.name in _RULES
        default = _default(item.name) if by_recipe else _shown((fixed or {}).get(item.name, item.default))
        options: dict[str, Any] = {"help": f"{item.metadata['help']} (default: {default})"}
        if item.type is bool:
            options["action"] = argparse.BooleanOptionalAction
        elif item.metadata["choices"]:
            options["choices"] = item.metadata["choices"]
        else:
            options |= {"type": item.type, "metavar": {int: "N", float: "X"}.get(type(item.default))}
        parser.add_argument(flag(item.name), **options)


def _has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and cpu_has_bfloat16()


def given_flags(arguments: argparse.Namespace) -> dict[str, Any]:
    given = {
        item.name: value for item in fields(Settings) if (value := getattr(arguments, item.name, None)) is not None
    }
    if "data" in given and given["data"] not in NAMED:
        given["data"] = str(Path(given["data"]).expanduser().absolute())  # so that a run resumes from any folder
    return given


def _recipe_for(model: str | None, photos: bool) -> str:
    if model.startswith(TIMM) if model else photos:
        return "finetune"
    return "best" if photos else "reference"


def resolve(given: Mapping[str, Any], device: torch.device) -> Settings:
    """A new run's settings: the recipe, adjusted to the data, and then overridden by the given flags."""
    source = given.get("data", Settings.data)
    photos = is_photos(source)
    recipe = given.get("recipe") or _recipe_for(given.get("model"), photos)
    values: dict[str, Any] = asdict(RECIPES[recipe]) | {"recipe": recipe, "compile": "auto"}
    model = given.get("model", values["model"])
    if source == "sample":
        values["epochs"] = SAMPLE_EPOCHS
    if photos:
        values["batch_size"] = PHOTO_BATCH
    if source not in FASHION_MNIST:
        values |= {"flip": False, "stratify": True, "balance": True}  # a flip may change the label, as with digits
    if source != "fashion-mnist" or given.get("early_stopping"):
        values["validation"] = VALIDATION
        values["recalibrate"] = True  # running statistics lag behind the weights until a long run has ended
    if model.startswith(TIMM):
        values["image_size"] = pretrained.image_size(model)  # this also refuses a wrong name before any image is read
        if refused := next((name for name in _NOT_FOR_TIMM if given.get(name, values[name]) != values[name]), None):
            raise PipelineError(f"{flag(refused)} does not apply to {model}, whose layers are timm's")
        # Keep the pretrained statistics, which a few hundred images would spoil.
        values |= {"recalibrate": False, "norm_momentum": 0.0}
    elif not values["norm_momentum"]:
        values["norm_momentum"] = RECIPES["best"].norm_momentum  # a network from scratch has no statistics to freeze
    values["average_flips"] &= given.get("flip", values["flip"]) and given.get("augment") != "none"
    values |= given
    if model.startswith(TIMM) and values["recalibrate"] and not values["norm_momentum"]:
        raise PipelineError(
            "--recalibrate needs a --norm-momentum above 0, which lets the pretrained statistics change"
        )
    if values["compile"] == "on" and values.get("impl") == "torch":
        raise PipelineError("--compile on runs fastreg's kernels, which --impl torch rules out")
    if values["early_stopping"] and not values["validation"]:
        raise PipelineError("--early-stopping needs a --validation share above 0: it never looks at the test set")
    if values["precision"] == "auto":
        values["precision"] = "bfloat16" if _has_bfloat16(device) else "float32"
    return Settings(**values)


def restore(stored: Mapping[str, Any], given: Mapping[str, Any]) -> Settings:
    """A resumed run's settings. Its data may have moved; the trainer checks that it is the same."""
    started = Settings(**stored)
    for name, value in given.items():
        if name != "data" and value not in (old := getattr(started, name), "auto"):
            raise PipelineError(f"the run was started with {flag(name)} {old}, and cannot resume with {value}")
    return replace(started, data=given.get("data", started.data))
