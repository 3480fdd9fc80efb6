"""Finds and reads a data set."""

from pathlib import Path

from fastreg.pipeline.data import fashion_mnist, idx, npz
from fastreg.pipeline.data.arrays import Dataset, Split, assemble
from fastreg.pipeline.errors import PipelineError

__all__ = ["NAMED", "Dataset", "Split", "load"]

NAMED = {"sample": lambda: Path(__file__).with_name("sample"), "fashion-mnist": fashion_mnist.locate}


def load(source: str, channels: str = "auto") -> Dataset:
    """Read "sample", "fashion-mnist", a folder of IDX files or an .npz file.

    `channels` says where the channel axis of four-dimensional images is: "first", "last" or "auto".
    """
    path = NAMED[source]() if source in NAMED else Path(source)
    if not path.exists():
        raise PipelineError(f"{path} does not exist: --data takes {', '.join(NAMED)}, a folder of IDX files or an .npz")
    return assemble(idx.read_folder(path) if path.is_dir() else npz.read_file(path), channels)
