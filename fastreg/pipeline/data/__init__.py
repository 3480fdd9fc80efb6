"""Finds and reads a data set."""

import itertools
from pathlib import Path

from fastreg.pipeline.data import fashion_mnist, idx, npz
from fastreg.pipeline.data.arrays import Dataset, Split, assemble
from fastreg.pipeline.data.payload import Arrays
from fastreg.pipeline.data.scale import WHITES, Scales
from fastreg.pipeline.errors import PipelineError

__all__ = ["NAMED", "Dataset", "FASHION_MNIST", "Split", "load", "load_again"]

NAMED = {"sample": lambda: Path(__file__).with_name("sample"), "fashion-mnist": fashion_mnist.locate}
FASHION_MNIST = ("sample", "fashion-mnist")  # the names that stand for it


def _read(source: str) -> Arrays:
    path = NAMED[source]() if source in NAMED else Path(source)
    if not path.exists():
        raise PipelineError(f"{path} does not exist: --data takes {', '.join(NAMED)}, a folder of IDX files or an .npz")
    return idx.read_folder(path) if path.is_dir() else npz.read_file(path)


def load(source: str, channels: str = "auto") -> Dataset:
    """Read "sample", "fashion-mnist", a folder of IDX files or an .npz file.

    `channels` says where the channel axis of four-dimensional images is: "first", "last" or "auto".
    """
    return assemble(_read(source), channels)


def load_again(source: str, channels: str, fingerprint: str, scales: Scales | None) -> Dataset | None:
    """The data as a run had it, or None if it has changed.

    Format 1 stores no scales. It divided each split by one of the usual whites, and the fingerprint tells by which.
    """
    arrays = _read(source)
    candidates = [scales] if scales else ((1 / train, 1 / test) for train, test in itertools.product(WHITES, WHITES))
    datasets = (assemble(arrays, channels, candidate) for candidate in candidates)
    return next((dataset for dataset in datasets if dataset.fingerprint() == fingerprint), None)
