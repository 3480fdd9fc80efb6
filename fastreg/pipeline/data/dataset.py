"""A data set and its splits, whatever they were read from."""

import hashlib
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastreg.pipeline.data.decoding import Decoded
from fastreg.pipeline.data.photos import Photos
from fastreg.pipeline.data.scale import Levels
from fastreg.pipeline.errors import PipelineError

TEST_SHARE = 0.1


class Split(NamedTuple):
    images: Any  # Photos, or (N, C, H, W) in channels_last: uint8 from 0 to 255, or float32 as the network takes it
    labels: Tensor  # (N,) int64

    def take(self, rows: Tensor | slice) -> "Split":
        return Split(self.images[rows], self.labels[rows])

    def to(self, device: torch.device) -> "Split":
        return Split(self.images.to(device), self.labels.to(device))

    def pixels(self) -> Tensor | list[Decoded]:
        return self.images.decode() if isinstance(self.images, Photos) else self.images


@dataclass(frozen=True)
class Dataset:
    train: Split
    test: Split
    names: list[str]  # of the classes
    levels: tuple[Levels, Levels]  # of the training and the test images, which differ only in runs of format 1
    uint8_scale: float | None  # the factor from a uint8 image to the network's input, where the data tells it
    validation: Split | None = None
    notes: tuple[str, ...] = ()  # what the user should know of how it was read
    deep_files: bool = False  # whether `levels` apply to image files of more than 8 bits

    @property
    def classes(self) -> int:
        return len(self.names)

    @property
    def scale(self) -> float:
        """The factor from the file's values to the network's input."""
        return self.levels[0].scale

    def fingerprint(self) -> str:
        digest = hashlib.sha256(repr((self.train.images.shape, self.classes)).encode())
        files = b""
        if isinstance(self.train.images, Photos):
            files = hashlib.sha256(b"".join(self.train.images.digests.values())).hexdigest().encode()
        for images, labels in filter(None, (self.train, self.test, self.validation)):
            digest.update(files or images.permute(0, 2, 3, 1).contiguous().numpy().data)
            digest.update(labels.numpy().data)
        return digest.hexdigest()

    def identity(self) -> dict[str, Any]:
        """What a run stores, so that `load_again` reads the data the same way and knows that it has not changed."""
        scales = tuple(levels.scale for levels in self.levels)
        return {
            "data": self.fingerprint(),
            "scales": scales,
            "black": self.levels[0].black,
            "deep_files": self.deep_files,
        }


def hold_out(split: Split, share: float, stratify: bool = False) -> tuple[Split, Split | None]:
    """The part to train on and the part held out. They do not depend on the run's seed, so runs can be compared.

    With `stratify`, `share` of each class is held out, rounded and at least one image, but never the whole class.
    """
    if not share:
        return split, None
    order = torch.randperm(len(split.labels), generator=torch.Generator().manual_seed(0))
    if stratify:
        labels, by_class = split.labels.cpu()[order].sort(stable=True)
        order, counts = order[by_class], labels.bincount()
        rank_in_class = torch.arange(len(order)) - (counts.cumsum(0) - counts)[labels]
        held = rank_in_class < (share * counts).round().clamp(min=1).minimum(counts - 1)[labels]
    else:
        held = torch.arange(len(order)) < max(1, round(share * len(order)))
    return split.take(order[~held]), split.take(order[held]) if held.any() else None


def hold_out_test(split: Split, source: str) -> tuple[Split, Split, str]:
    """The training and test parts of data that has no test set, and a note that says so."""
    train, test = hold_out(split, TEST_SHARE, stratify=True)
    if test is None:
        raise PipelineError(f"{source} has no test set, and no class with a second image to hold out")
    return (
        train,
        test,
        f"There is no test set: holding out {len(test.labels):,} images, {TEST_SHARE:.0%} of each class.",
    )
