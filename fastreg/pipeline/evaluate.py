"""`fastreg evaluate`."""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from rich.console import Console

from fastreg.pipeline import data, display, folder, processes, report, saved, scoring, settings, used_files
from fastreg.pipeline.classifier import Classifier, Inputs, Preprocess
from fastreg.pipeline.data import Split, arrays, decoding, listing, photos
from fastreg.pipeline.data.scale import Levels
from fastreg.pipeline.errors import PipelineError, printable

_BATCH = 32

Say = Callable[[str], None]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    saved.add_run_argument(parser)
    parser.add_argument("--data", metavar="DATA", help="labelled images, as for train (default: the run's test set)")
    parser.add_argument("--out", type=Path, metavar="DIR", help="the report's folder (default: a new runs/evaluate-N)")
    settings.add_flags(parser, ["channels"], {})
    processes.add_device_flag(parser)


def _identity(run: folder.RunFolder, stored: dict[str, Any]) -> dict[str, Any] | None:
    """What `data.load_again` needs. Before format 4, only the checkpoint has it."""
    if "fingerprint" in stored:
        return stored | {"data": stored["fingerprint"], "scales": (stored["scale"], stored["test_scale"])}
    return run.read_checkpoint() if run.has(folder.CHECKPOINT) else None


def _listed_split(pairs: list[tuple[str, str]], model: Classifier) -> Split:
    return Split(
        photos.Photos([path for _, path in pairs], model.preprocess.size), listing.labels_of(pairs, model.classes)
    )


def _held_out_files(source: str, run: folder.RunFolder, model: Classifier, say: Say) -> Split:
    """The run's test files, known by their contents, so that files may have been added or renamed since."""
    wanted, splits = used_files.read(run)[0], data.list_files(source).splits
    pairs, kept = splits.get("test") or splits.get("train", []), []
    for pair, digest in zip(pairs, decoding.each(photos.digest, [path for _, path in pairs]), strict=True):
        if wanted[digest] > 0:
            wanted[digest] -= 1
            kept.append(pair)
    if not kept:
        raise PipelineError(f"{source} no longer holds the run's test images")
    if wanted.total():
        say(f"{wanted.total():,} of the run's test images are no longer in {source}.")
    return _listed_split(kept, model)


def _new_files(source: str, run: folder.RunFolder, model: Classifier, say: Say) -> Split:
    """The test split, or all the files if there is none, but not those that the run has learned from."""
    _, splits, notes = data.list_files(source)
    for note in notes:
        say(note)
    if not (pairs := splits.get("test") or [pair for split in splits.values() for pair in split]):
        raise PipelineError(f"{source} has no labelled images")
    if run.has(folder.SPLIT):
        seen, digests = used_files.read(run)[1], decoding.each(photos.digest, [path for _, path in pairs])
        unseen = [pair for pair, digest in zip(pairs, digests, strict=True) if digest not in seen]
        if not unseen:
            say("The run was trained or validated on all these images, so the score says nothing about new ones.")
        elif len(unseen) < len(pairs):
            say(f"Leaving out {len(pairs) - len(unseen):,} images that the run was trained or validated on.")
        pairs = unseen or pairs
    else:
        say(f"The run has no {folder.SPLIT}, so any of these images that it was trained on are scored too.")
    return _listed_split(pairs, model)


def _new_arrays(source: str, channels: str, model: Classifier) -> Split:
    """The test split, or all the images if there is none."""
    found, inputs = data.read_arrays(source), model.preprocess.inputs
    images, labels = (found.x_test or found.x_train), (found.y_test or found.y_train)
    levels = inputs.other or Levels(1 / 255)
    if images.array.dtype == "uint8" and inputs.uint8_scale:
        levels = Levels(inputs.uint8_scale)
    split = arrays.new_split(images, labels, channels, levels, model.classes)
    if (found_channels := split.images.shape[1]) != inputs.shape[0] and {found_channels, inputs.shape[0]} != {1, 3}:
        raise PipelineError(f"{images.name} has {found_channels} channels, but the run takes {inputs.shape[0]}")
    return split


def _find_split(given: dict[str, Any], run: folder.RunFolder, model: Classifier, console: Console) -> Split:
    def say(note: str) -> None:
        console.print(printable(note))

    metrics = run.read_metrics()
    started = settings.Settings(**metrics["settings"])
    source, is_own = given.get("data", started.data), "data" not in given
    if files := data.is_photos(source):
        saved.check_takes_files(model, run.path)
    if files and run.has(folder.SPLIT):
        return (_held_out_files if is_own else _new_files)(source, run, model, say)

    # Otherwise only the data as a whole can be recognised. If it is the run's own, the same images are held out again.
    identity, same = _identity(run, metrics["data"]), None
    try:
        track = partial(display.track_reading, console)
        same = identity and data.load_again(source, started.channels, started.image_size, track, identity)
    except PipelineError:
        if is_own:  # new data may be unfit for training, say with one class, and still be scored
            raise
    if same:
        say("Scoring the run's own test set.")
        return same.test
    if is_own:
        cause = "no longer holds the run's data" if identity else f"cannot be recognised without {folder.CHECKPOINT}"
        raise PipelineError(f"{source} {cause}: pass --data to score other images")
    return _new_files(source, run, model, say) if files else _new_arrays(source, given.get("channels", "auto"), model)


def run(arguments: argparse.Namespace) -> int:
    console, device = display.open_console(), processes.find_device(arguments.device)
    model = saved.load(arguments.run).to(device)
    split = _find_split(settings.given_flags(arguments), saved.finished(arguments.run), model, console).to(device)
    if not isinstance(split.images, photos.Photos):  # arrays were scaled as they were read
        inputs = model.preprocess.inputs
        model.preprocess = Preprocess(Inputs(inputs.shape, mean=inputs.mean, std=inputs.std))
    with display.progress_bar(console) as progress:
        task = progress.add_task("scoring", total=len(split.labels))
        outcomes = scoring.outcomes(model, split, _BATCH, partial(progress.advance, task))
    if not outcomes.losses.isfinite().all():
        raise PipelineError("the model's output is NaN or infinite for some of these images")
    place = folder.RunFolder(arguments.out or folder.new_default("evaluate"))
    with place.claim():
        results = report.write(model, split, outcomes, place)
        place.write_json(folder.REPORT, {"run": str(arguments.run), "data": arguments.data, "report": results})
    report.show(console, results)
    console.print(printable(f"{folder.REPORT}, {folder.CONFUSION} and {folder.MISTAKES} are in {place.path}"))
    return 0
