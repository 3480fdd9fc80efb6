"""Opens a finished run for prediction."""

import argparse
import os
from pathlib import Path

import torch

from fastreg.pipeline import folder
from fastreg.pipeline.classifier import Classifier, Inputs
from fastreg.pipeline.data.scale import Levels
from fastreg.pipeline.errors import PipelineError, first_line
from fastreg.pipeline.models import build_model
from fastreg.pipeline.settings import Settings


def add_run_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=Path, metavar="RUN", help="the folder of a finished `fastreg train`")


def check_takes_files(model: Classifier, run: Path) -> None:
    inputs = model.preprocess.inputs
    if inputs.shape[0] not in (1, 3) or (inputs.uint8_scale is None and inputs.deep is None):
        raise PipelineError(
            f"{run} was trained on arrays that image files do not match, in channels or in units: "
            "pass such arrays to fastreg.pipeline.load(RUN)"
        )


def _inputs(data: dict) -> Inputs:
    levels = Levels(data["scale"], data.get("black", 0.0))
    # Runs before format 3 store no uint8_scale. In those, a scale that is not a usual one came from uint8 data.
    uint8_scale = data.get("uint8_scale", 1 / 255 if levels.usual else levels.scale)
    # A model that divides by 255 refuses floats, since values up to 1 would look black.
    other = None if levels == Levels(1 / 255) else levels
    deep = levels if data.get("deep_files") else None
    return Inputs(tuple(data["shape"]), uint8_scale, other, deep, data.get("mean"), data.get("std"))


def finished(run: str | os.PathLike) -> folder.RunFolder:
    place = folder.RunFolder(Path(run).expanduser())
    if not place.has(folder.METRICS):
        cause = "has not finished: continue it with --resume" if place.has(folder.CHECKPOINT) else "holds no run"
        raise PipelineError(f"{place.path} {cause}")
    return place


def load(run: str | os.PathLike) -> Classifier:
    """The model that `fastreg train` left in the folder `run`, on the CPU and in eval mode, with its preprocessing.

    It takes paths, PIL images or uint8 tensors of any size, and returns logits in the order of its `classes`.
    Nothing is downloaded, and no code in the files is run.
    """
    place = finished(run)
    metrics, weights = place.read_metrics(), place.read_tensors(folder.WEIGHTS)
    try:
        settings, data = Settings(**metrics["settings"]), metrics["data"]
        inputs = _inputs(data)
        with torch.random.fork_rng(devices=[]):
            network = build_model(torch.nn, settings, inputs.shape, data["classes"])
        network.load_state_dict(weights)
        names = data.get("class_names") or [str(number) for number in range(data["classes"])]
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise PipelineError(
            f"in {place.path}, {folder.METRICS} does not describe {folder.WEIGHTS}: {first_line(error)}"
        ) from error
    return Classifier(network, inputs, names, settings).eval()
