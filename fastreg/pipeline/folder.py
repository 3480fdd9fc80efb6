"""A run's folder. One process owns it, and a kill at any moment leaves each file whole."""

import io
import json
import os
import pickle
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock
import torch

from fastreg.pipeline.errors import PipelineError, first_line

# The format of checkpoint.pt and the JSON files. Each later one added:
# 2: the setting `flip`, and a checkpoint's `scales`.
# 3: the settings `image_size`, `average_flips`, `average_shifts` and `stratify`; the data's `class_names`,
#    `uint8_scale`, `mean` and `std`.
# 4: the settings `balance` and `compile`; the data's `black`, `deep_files`, `test_scale` and `fingerprint`;
#    `report`; split.csv.
FORMAT = 4
RUNS = Path("runs")

CHECKPOINT, WEIGHTS, CURVES, METRICS = "checkpoint.pt", "weights.pt", "curves.png", "metrics.json"
SPLIT, CONFUSION, MISTAKES, REPORT = "split.csv", "confusion.png", "mistakes.png", "report.json"
ABLATION_FIGURE, ABLATION_RESULTS = "ablation.png", "ablation.json"
TUNING_FIGURE, TUNING_RESULTS = "tuning.png", "tuning.json"
OUTPUTS = (
    *(CHECKPOINT, WEIGHTS, CURVES, METRICS, SPLIT, CONFUSION, MISTAKES, REPORT),
    *(ABLATION_FIGURE, ABLATION_RESULTS, TUNING_FIGURE, TUNING_RESULTS),
)


def newest_default(command: str) -> int:
    """The highest N among the folders runs/COMMAND-N, or 0."""
    suffixes = (path.name.removeprefix(f"{command}-") for path in RUNS.glob(f"{command}-*"))
    return max((int(suffix) for suffix in suffixes if suffix.isdecimal()), default=0)


def new_default(command: str) -> Path:
    """Make the next runs/COMMAND-N."""
    RUNS.mkdir(exist_ok=True)
    number = newest_default(command) + 1
    while True:
        try:
            (path := RUNS / f"{command}-{number}").mkdir()
            return path
        except FileExistsError:  # another run has just taken this number
            number += 1


def check_destination(path: Path, suffix: str) -> None:
    """Checks an output path before any work is done. Requiring the suffix keeps a typo from overwriting an input."""
    if path.suffix.lower() != suffix:
        raise PipelineError(f"the name of the file to write has to end in {suffix}, but is {path}")
    if not path.parent.is_dir():
        raise PipelineError(f"could not write {path}: there is no folder {path.parent}")


def write_whole(path: Path, content: bytes | memoryview) -> None:
    """Replace the file in one step, so that a kill or a full disk leaves the old one."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise PipelineError(f"could not write {path}: {error.strerror or error}") from error
    finally:
        partial.unlink(missing_ok=True)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    @contextmanager
    def claim(self, resuming: bool = False) -> Iterator[None]:
        """Hold the folder for writing. Unless resuming, it must hold no earlier run."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            held = filelock.FileLock(self.path / ".lock").acquire(blocking=False)  # a kill releases it too
        except filelock.Timeout as error:
            raise PipelineError(f"{self.path} is in use by another run") from error
        with held:
            earlier = next(filter(self.has, OUTPUTS), None)
            if earlier and not resuming:
                hint = ", or pass --resume to `fastreg train`" if earlier == CHECKPOINT else ""
                raise PipelineError(f"{self.path} already holds a run ({earlier}): choose another --out{hint}")
            yield

    def has(self, name: str) -> bool:
        return (self.path / name).exists()

    def write(self, name: str, content: bytes | memoryview) -> None:
        write_whole(self.path / name, content)

    def write_json(self, name: str, content: dict[str, Any]) -> None:
        self.write(name, json.dumps({"format": FORMAT, **content}, indent=1, allow_nan=False).encode() + b"\n")

    def write_tensors(self, name: str, content: dict[str, Any]) -> None:
        torch.save(content, buffer := io.BytesIO())
        self.write(name, buffer.getbuffer())

    def write_checkpoint(self, state: dict[str, Any]) -> None:
        self.write_tensors(CHECKPOINT, {"format": FORMAT, **state})

    def read_tensors(self, name: str) -> Any:
        path = self.path / name
        try:
            with zipfile.ZipFile(path) as archive:  # torch.load does not verify the checksums that torch.save writes
                if damaged := archive.testzip():
                    raise zipfile.BadZipFile(f"{damaged} fails its checksum")
            return torch.load(path, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:  # torch's message advises loading it unsafely
            raise PipelineError(f"{path} is damaged, or holds more than tensors and plain values") from error
        except Exception as error:  # torch.load raises whatever its unpickler meets
            raise PipelineError(f"{path} is damaged, or was not written by fastreg: {first_line(error)}") from error

    def _of_known_format(self, name: str, content: Any) -> dict[str, Any]:
        found = content.get("format") if isinstance(content, dict) else None
        if found not in range(1, FORMAT + 1):
            raise PipelineError(
                f"{self.path / name} has {Path(name).stem} format {found}, and this version reads 1 to {FORMAT}"
            )
        return content

    def read_checkpoint(self) -> dict[str, Any]:
        return self._of_known_format(CHECKPOINT, self.read_tensors(CHECKPOINT))

    def read_metrics(self) -> dict[str, Any]:
        try:
            return self._of_known_format(METRICS, json.loads((self.path / METRICS).read_bytes()))
        except ValueError as error:
            raise PipelineError(f"{self.path / METRICS} is damaged: {error}") from error
