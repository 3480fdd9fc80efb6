"""A run's settings: a recipe, and what it is applied to. They are stored with the run and fixed for its life."""

import argparse
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

import torch

from fastreg.pipeline.data import FASHION_MNIST, NAMED
from fastreg.pipeline.errors import PipelineError
from fastreg.pipeline.recipes import RECIPES, Recipe, between, flag, setting
from fastreg.torch_internals import cpu_has_bfloat16

SAMPLE_EPOCHS = 15


@dataclass(frozen=True)
class Settings(Recipe):
    data: str = setting("sample", "sample (the default), fashion-mnist, a folder of IDX files or an .npz file")
    channels: str = setting("auto", "where the images' channel axis is", choices=("auto", "first", "last"))
    recipe: str = setting("reference", "the preset that the other flags change", choices=tuple(RECIPES))
    seed: int = setting(0, "seeds the weights, the order, masks, noise and augmentation", between(0, 2**63 - 1))
    impl: str = setting("fastreg", "torch runs the same recipe on stock layers and ops", choices=("fastreg", "torch"))
    track_test: bool = setting(False, "also score the test set after each epoch, for the curves only")


def add_flags(parser: argparse.ArgumentParser, only: Collection[str] | None = None) -> None:
    """A flag for each setting. One that is not given stays None, so that the recipe or the checkpoint decides."""
    for item in sorted(fields(Settings), key=lambda item: hasattr(Recipe, item.name)):
        if only is not None and item.name not in only:
            continue
        options = {"help": item.metadata["help"]}
        if item.type is bool:
            options["action"] = argparse.BooleanOptionalAction
        elif item.metadata["choices"]:
            options["choices"] = item.metadata["choices"]
        else:
            options |= {"type": item.type, "metavar": {int: "N", float: "X", str: "DATA"}[type(item.default)]}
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


def resolve(given: Mapping[str, Any], device: torch.device) -> Settings:
    """The chosen recipe, with the given settings in place of its own."""
    values = asdict(RECIPES[given.get("recipe", Settings.recipe)])
    source = given.get("data", Settings.data)
    if source == "sample":
        values["epochs"] = SAMPLE_EPOCHS
    if source not in FASHION_MNIST:
        values["flip"] = False  # it may change the label, as with digits
    if source != "fashion-mnist" or given.get("early_stopping"):
        values["recalibrate"] = True  # running statistics lag behind the weights until a long run has ended
    if given.get("early_stopping"):
        values["validation"] = 0.1
    values |= given
    if values["early_stopping"] and not values["validation"]:
        raise PipelineError("--early-stopping needs a --validation share above 0: it never looks at the test set")
    if values["precision"] == "auto":
        values["precision"] = "bfloat16" if _has_bfloat16(device) else "float32"
    return Settings(**values)


def restore(stored: Mapping[str, Any], given: Mapping[str, Any]) -> Settings:
    """A resumed run's settings. Its data may have moved; the trainer checks that it is the same."""
    started = Settings(**stored)  # format 1 has no `flip`, and always flipped
    for name, value in given.items():
        if name != "data" and value not in (old := getattr(started, name), "auto"):
            raise PipelineError(f"the run was started with {flag(name)} {old}, and cannot resume with {value}")
    return replace(started, data=given.get("data", started.data))
