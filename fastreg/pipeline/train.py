"""`fastreg train`."""

import argparse
import contextlib
import shlex
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from rich.console import Console

import fastreg
from fastreg.pipeline import allocator, data, display, folder, plots, processes, report, scoring, settings, used_files
from fastreg.pipeline.data.listing import some
from fastreg.pipeline.errors import PipelineError, printable
from fastreg.pipeline.folder import RunFolder
from fastreg.pipeline.trainer import Diverged, Record, Trainer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, metavar="DIR", help="the run's folder (default: a new runs/train-N)")
    parser.add_argument("--resume", action="store_true", help="continue the run in --out, or the newest runs/train-N")
    processes.add_device_flag(parser)
    settings.add_flags(parser)


def _describe(record: Record) -> str:
    keys = [(split, suffix) for split in ("train", "validation", "test") for suffix in ("", "_as_trained")]
    return "; ".join(
        f"{'before recalibration' if suffix else split} loss {record[f'{split}_loss{suffix}']:.4f}, "
        f"accuracy {record[f'{split}_accuracy{suffix}']:.2%}"
        for split, suffix in keys
        if f"{split}_loss{suffix}" in record
    )


def _find_checkpoint(out: Path | None) -> tuple[Path | None, dict[str, Any] | None]:
    if out is None and (number := folder.newest_default("train")):
        out = folder.RUNS / f"train-{number}"
    if out is None or not RunFolder(out).has(folder.CHECKPOINT):
        return out, None
    return out, RunFolder(out).read_checkpoint()


def _finish(trainer: Trainer, dataset: data.Dataset, fingerprint: str, place: RunFolder) -> Record:
    """Score the test set and write the results. metrics.json comes last, and marks the run as finished."""
    if place.has(folder.METRICS):
        return place.read_metrics()
    saved_epoch = trainer.keep_best()
    model, scores = trainer.scores({"test": trainer.test})
    inputs = model.preprocess.inputs
    with trainer.backend():
        by_class = report.write(model, trainer.test, scoring.outcomes(model, trainer.test, trainer.share), place)
    if data.is_photos(trainer.settings.data):
        splits = {"test": trainer.test, "validation": trainer.validation, "train": trainer.train}
        used_files.write(place, {name: split for name, split in splits.items() if split}, dataset.names)
    metrics = {
        **scores,
        "saved_epoch": saved_epoch,
        "train_seconds": sum(record["seconds"] for record in trainer.history),
        "settings": asdict(trainer.settings),
        "data": {
            "train_images": len(trainer.train.labels),
            "test_images": len(trainer.test.labels),
            "shape": list(inputs.shape),
            "classes": dataset.classes,
            "class_names": dataset.names,
            "scale": dataset.scale,
            "test_scale": dataset.levels[1].scale,
            "black": dataset.levels[0].black,
            "deep_files": dataset.deep_files,
            "uint8_scale": dataset.uint8_scale,
            "mean": inputs.mean,
            "std": inputs.std,
            "fingerprint": fingerprint,
        },
        "device": str(trainer.group.device),
        "processes": trainer.group.size,
        "threads": torch.get_num_threads(),
        "versions": {"fastreg": fastreg.__version__, "torch": str(torch.__version__)},
        "history": trainer.history,
        "report": by_class,
    }
    place.write_tensors(folder.WEIGHTS, {name: tensor.cpu() for name, tensor in model.network.state_dict().items()})
    place.write(folder.CURVES, plots.draw_curves(metrics))
    place.write_json(folder.METRICS, metrics)
    return metrics


def _fit(trainer: Trainer, identity: dict[str, Any], place: RunFolder, console: Console) -> None:
    def save() -> None:
        trainer.group.on_first(lambda: place.write_checkpoint(identity | trainer.state_dict()))

    if not trainer.history:
        save()  # from here on, --resume knows the settings
    with display.progress_bar(console) as progress:
        total, done = trainer.settings.epochs * trainer.steps, len(trainer.history) * trainer.steps
        task = progress.add_task("steps", total=total, completed=done)
        while not trainer.finished:
            record = trainer.run_epoch(lambda: progress.advance(task))
            save()
            console.print(f"Epoch {record['epoch']} ({record['seconds']:.1f} s): {_describe(record)}")
    if trainer.stopped:
        console.print(f"Stopped early: the validation loss has not improved for {trainer.stopper.wait} epochs.")


def _train(arguments: argparse.Namespace, group: processes.Group) -> None:
    console, given = display.open_console(quiet=group.rank > 0), settings.given_flags(arguments)
    out, state = group.on_first(lambda: _find_checkpoint(arguments.out)) if arguments.resume else (arguments.out, None)
    chosen = settings.restore(state["settings"], given) if state else settings.resolve(given, group.device)
    reading = (chosen.data, chosen.channels, chosen.image_size, partial(display.track_reading, console))
    if not state:
        dataset = data.load(*reading)
    elif same := data.load_again(*reading, state):
        dataset = same
    else:
        raise PipelineError(f"{chosen.data} no longer holds the data that the run in {out} was started on")
    identity = {"settings": asdict(chosen), **dataset.identity(), "processes": group.size}
    if state and state["processes"] != group.size:
        raise PipelineError(f"the run in {out} used {state['processes']} processes, and this one has {group.size}")

    display.describe_data(console, chosen.data, dataset)
    allocator.keep_freed_memory()
    trainer = Trainer(chosen, dataset, group, resuming=bool(state))
    console.print(
        f"Training the {chosen.recipe} recipe{f' from {chosen.model}' * chosen.pretrained} on "
        f"{len(trainer.train.labels):,} images, with {chosen.impl} layers in {chosen.precision} on {group.device}"
        f"{', compiled' * trainer.compiled}."
    )
    counts = trainer.train.labels.bincount(minlength=dataset.classes).tolist()
    listed = [f"{name}: {count:,}" for count, name in sorted(zip(counts, dataset.names, strict=True))]
    console.print(printable(f"Training images in each class: {some(listed)}"))
    if trainer.balanced:
        console.print("The classes are imbalanced, so training draws each of them equally often.")
    if trainer.validation:
        origin = "of the validation folder" if dataset.validation else "that are held out"
        console.print(f"Validating on {len(trainer.validation.labels):,} images {origin}.")
    if state:
        trainer.load_state_dict(state)
        console.print(f"Resuming after epoch {len(trainer.history)}.")
    elif arguments.resume:
        console.print("There is no checkpoint to resume from: starting at the beginning.")

    place = RunFolder(out or group.on_first(lambda: folder.new_default("train")))
    with contextlib.ExitStack() as claimed:
        group.on_first(lambda: claimed.enter_context(place.claim(resuming=bool(state))))
        try:
            _fit(trainer, identity, place, console)
            metrics = group.on_first(lambda: _finish(trainer, dataset, identity["data"], place))
        except Diverged as error:
            raise PipelineError(
                f"{error}. {place.path / folder.CHECKPOINT} keeps the state of epoch {len(trainer.history)}; "
                "try a lower --lr or weaker noise and penalties"
            ) from error
        except KeyboardInterrupt:
            raise KeyboardInterrupt(f"continue with --resume --out {shlex.quote(str(place.path))}") from None
    console.print(f"Weights of epoch {metrics['saved_epoch']}: {_describe(metrics)}")
    if "report" in metrics:  # a finished run of format 3 or older has none
        report.show(console, metrics["report"])
    console.print(printable(f"{', '.join(filter(place.has, folder.OUTPUTS))} are in {place.path}"))


def run(arguments: argparse.Namespace) -> int:
    with processes.join(processes.find_device(arguments.device)) as group:
        _train(arguments, group)
    return 0
