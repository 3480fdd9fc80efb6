"""`fastreg predict`."""

import argparse
import itertools
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from fastreg.pipeline import folder, processes, saved, spreadsheet
from fastreg.pipeline.classifier import Classifier
from fastreg.pipeline.data import decoding, folders, opening
from fastreg.pipeline.errors import PipelineError, WrongUnits, printable

_BATCH = 32

Prediction = tuple[str, list[tuple[str, float]]]  # a file, and its likeliest classes with their probabilities


def add_arguments(parser: argparse.ArgumentParser) -> None:
    saved.add_run_argument(parser)
    parser.add_argument("files", nargs="+", metavar="PATH", help=f"{opening.KINDS} images, or folders of them")
    parser.add_argument("--top-k", type=int, default=1, metavar="K", help="the K likeliest classes (default: 1)")
    parser.add_argument("--csv", type=Path, metavar="FILE.csv", help="write the predictions to this file instead")
    processes.add_device_flag(parser)


def _warn(message: object) -> None:
    # Write it in one piece, so that threads' lines do not mix.
    sys.stderr.write(printable(f"fastreg predict: {message}") + "\n")


def _images_in(path: str) -> list[str]:
    """A file itself, or the images at any depth in a folder."""
    if not os.path.isdir(path):
        return [path]
    files = [file for _, file in folders.walk(path)]
    if not (images := list(filter(folders.is_image, files))):
        raise PipelineError(f"{path} holds no {opening.KINDS} images")
    if others := list(itertools.filterfalse(folders.is_image, files)):
        _warn(f"skipped files that are not {opening.KINDS}: {len(others):,}, such as {others[0]}")
    return images


def _predictions(model: Classifier, paths: list[str], top_k: int) -> Iterator[Prediction]:
    """Yields each file's prediction. A file that cannot be used is named on stderr and skipped."""

    def read(path: str) -> decoding.Decoded | None:
        try:
            image = decoding.decode(path, model.preprocess.size)
            model.preprocess.tensors([image])
            return image
        except PipelineError as error:
            _warn(f"{path}: {error}" if isinstance(error, WrongUnits) else error)
            return None

    readable = (pair for pair in zip(paths, decoding.each(read, paths), strict=True) if pair[1] is not None)
    while batch := list(itertools.islice(readable, _BATCH)):
        files, images = zip(*batch, strict=True)
        probabilities, labels = map(Tensor.tolist, model(images).softmax(1).topk(top_k))
        for file, likeliest, values in zip(files, labels, probabilities, strict=True):
            yield file, [(model.classes[label], value) for label, value in zip(likeliest, values, strict=True)]


def _write_csv(path: Path, predictions: Iterator[Prediction], top_k: int) -> int:
    suffixes = ["", *(f"_{rank}" for rank in range(2, top_k + 1))]
    header = ["file", *(name + suffix for suffix in suffixes for name in ("label", "probability"))]
    rows = [
        [spreadsheet.path_cell(file), *(cell for name, value in classes for cell in (name, round(value, 4)))]
        for file, classes in predictions
    ]
    folder.write_whole(path, spreadsheet.as_csv([header, *rows]))
    return len(rows)


def _print(predictions: Iterator[Prediction]) -> int:
    count = 0
    for file, classes in predictions:
        print(printable(file), *(f"{printable(name)}\t{value:.4f}" for name, value in classes), sep="\t")
        count += 1
    return count


@torch.no_grad()
def run(arguments: argparse.Namespace) -> int:
    if arguments.top_k < 1:
        raise PipelineError(f"--top-k must be at least 1, but is {arguments.top_k}")
    if arguments.csv:
        folder.check_destination(arguments.csv, ".csv")
    model = saved.load(arguments.run).to(processes.find_device(arguments.device))
    saved.check_takes_files(model, arguments.run)
    paths = [image for path in arguments.files for image in _images_in(path)]
    top_k = min(arguments.top_k, len(model.classes))
    predictions = _predictions(model, paths, top_k)
    count = _write_csv(arguments.csv, predictions, top_k) if arguments.csv else _print(predictions)
    return int(count < len(paths))
