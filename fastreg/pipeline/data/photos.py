"""Image files as a data set's images. Some stay decoded in memory, and the rest are decoded when they are used."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from fastreg.pipeline.data import decoding
from fastreg.pipeline.data.decoding import Decoded
from fastreg.pipeline.errors import PipelineError

CACHE_BYTES = 2**30

Track = Callable[[Iterable, int], Iterable]  # wraps an iterable of the given length in a progress bar


@dataclass(frozen=True)
class Photos:
    """Stands for an (N, 3, H, W) tensor, but each image keeps its own proportions until it is cropped."""

    paths: Sequence[str]
    size: decoding.Size
    # These two are keyed by path, and are shared with every subset of these photos.
    cached: dict[str, Decoded] = field(default_factory=dict)
    digests: dict[str, bytes] = field(default_factory=dict)
    device: torch.device = torch.device("cpu")
    dtype = torch.uint8

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.paths), 3, *self.size)

    def __getitem__(self, rows: Tensor | slice) -> "Photos":
        paths = self.paths[rows] if isinstance(rows, slice) else [self.paths[row] for row in rows.tolist()]
        return replace(self, paths=paths)

    def to(self, device: torch.device) -> "Photos":
        return replace(self, device=device)

    def decode(self) -> list[Decoded]:
        missing = [path for path in self.paths if path not in self.cached]
        fresh = dict(zip(missing, decoding.each(partial(decoding.decode, size=self.size), missing), strict=True))
        return [(fresh if path in fresh else self.cached)[path].to(self.device) for path in self.paths]


def digest(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").digest()
    except OSError as error:
        raise PipelineError(f"{path} cannot be read: {error.strerror}") from error


def read_all(paths: Sequence[str], size: decoding.Size, track: Track) -> Photos:
    """Decode every file once, so that a broken one is found now."""
    photos, room = Photos(paths, size), CACHE_BYTES
    results = decoding.each(lambda path: (decoding.decode(path, size), digest(path)), paths)
    for path, (image, photos.digests[path]) in zip(paths, track(results, len(paths)), strict=True):
        if (room := room - image.nbytes) >= 0:
            photos.cached[path] = image
    return photos
