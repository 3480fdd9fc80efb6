"""Finds and reads a data set."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from fastreg.pipeline.data import fashion_mnist, folders, idx, listing, npz, opening, table
from fastreg.pipeline.data.arrays import assemble
from fastreg.pipeline.data.dataset import Dataset, Split, hold_out
from fastreg.pipeline.data.payload import Arrays
from fastreg.pipeline.data.photos import Track
from fastreg.pipeline.data.scale import WHITES, Levels
from fastreg.pipeline.errors import PipelineError

__all__ = ["FASHION_MNIST", "KINDS", "NAMED", "Dataset", "Split", "hold_out", "is_photos", "load", "load_again"]

NAMED = {"sample": lambda: Path(__file__).with_name("sample"), "fashion-mnist": fashion_mnist.locate}
FASHION_MNIST = ("sample", "fashion-mnist")  # the values of --data that mean Fashion-MNIST
KINDS = (
    f"{', '.join(NAMED)}, a folder with a folder of {opening.KINDS} images for each class, "
    "a .csv of such files and their labels, a folder of IDX files, or an .npz file"
)


def is_photos(source: str) -> bool:
    """Whether the data is image files, in class folders or listed in a table."""
    path = Path(source)
    if source in NAMED or not path.is_dir():
        return path.suffix.lower() in table.SUFFIXES and path.is_file()
    return not idx.has_any(path) and folders.has_classes(path)


def list_files(source: str, older: bool = False) -> listing.Listing:
    return folders.find(Path(source), older) if Path(source).is_dir() else table.find(Path(source))


def read_arrays(source: str) -> Arrays:
    path = NAMED[source]() if source in NAMED else Path(source)
    if path.is_dir() and idx.has_any(path):
        return idx.read_folder(path)
    if path.is_file() and npz.claims_to_be(path):
        return npz.read_file(path)
    raise PipelineError(f"{path} {'is not a data set' if path.exists() else 'does not exist'}: --data takes {KINDS}")


def load(source: str, channels: str = "auto", image_size: int = 0, track: Track = lambda items, _: items) -> Dataset:
    """Read any of the KINDS of data.

    `channels` says where the channel axis of four-dimensional arrays is: "first", "last" or "auto". Image files are
    shrunk for a network that takes `image_size`.
    """
    if is_photos(source):
        return listing.read(list_files(source), image_size, track)
    return assemble(read_arrays(source), channels)


def _listings(source: str) -> Iterator[listing.Listing]:
    """Yields the files that the current rules find, and then those that format 3's rules find, if they differ."""
    try:
        yield (today := list_files(source))
    except PipelineError:
        yield list_files(source, older=True)
        return
    if (older := list_files(source, older=True)).splits != today.splits:
        yield older


def load_again(source: str, channels: str, image_size: int, track: Track, stored: Mapping[str, Any]) -> Dataset | None:
    """Reads the data as a run read it, or returns None if it has changed. `stored` is that run's `Dataset.identity`."""
    black, deep_files = stored.get("black", 0.0), stored.get("deep_files", False)  # formats 1 to 3 lack these two
    # Format 1 stores no scales either. It divided each split by one of WHITES, and the fingerprint tells which.
    scales = [stored["scales"]] if stored.get("scales") else itertools.product([1 / each for each in WHITES], repeat=2)
    candidates = [(Levels(train, black), Levels(test, black)) for train, test in scales]
    if is_photos(source):
        changes: dict[str, Any] = {"levels": candidates[0], "deep_files": deep_files}
        if not deep_files:
            changes["uint8_scale"] = 1 / 255
        datasets = (replace(listing.read(files, image_size, track), **changes) for files in _listings(source))
    else:
        arrays = read_arrays(source)
        datasets = (assemble(arrays, channels, levels) for levels in candidates)
    return next((dataset for dataset in datasets if dataset.fingerprint() == stored["data"]), None)
