"""Makes a data set of labelled image files, whether folders or a table listed them."""

import statistics
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from fastreg.pipeline.data import decoding, photos
from fastreg.pipeline.data.colours import DeepImage
from fastreg.pipeline.data.dataset import Dataset, Split, hold_out_test
from fastreg.pipeline.data.payload import Named
from fastreg.pipeline.data.scale import Levels, choose_levels
from fastreg.pipeline.errors import PipelineError

MAX_OWN_SIZE = 64  # the networks that train from scratch are made for small images
SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_SAMPLED_FILES = 100


class Listing(NamedTuple):
    source: str
    splits: dict[str, list[tuple[str, str]]]  # the (class, path) pairs of "train", "validation" and "test"
    notes: list[str]


def some(names: Sequence[str], most: int = 20) -> str:
    return ", ".join(names[:most]) + f" and {len(names) - most:,} more" * (len(names) > most)


def labels_of(pairs: list[tuple[str, str]], names: list[str]) -> torch.Tensor:
    numbers = {name: number for number, name in enumerate(names)}
    for name, path in pairs:
        if name not in numbers:
            raise PipelineError(f"{path} is of the class {name}, which has no training images")
    return torch.tensor([numbers[name] for name, _ in pairs])


def _spread(count: int) -> slice:
    return slice(None, None, 1 + count // _SAMPLED_FILES)


def _with_levels(dataset: Dataset, source: str) -> Dataset:
    """If most training images have more than 8 bits, chooses the white level from their values, as for arrays."""
    sampled = dataset.train.images[_spread(len(dataset.train.labels))].decode()
    deep = [image.opaque_values() for image in sampled if isinstance(image, DeepImage)]
    if 2 * len(deep) < len(sampled):
        return dataset
    levels = choose_levels(Named(source, torch.cat(deep).numpy()))
    mixed = any(isinstance(image, torch.Tensor) for image in [*sampled, *dataset.train.images.cached.values()])
    uint8_scale = 1 / 255 if mixed or levels.usual else None
    return replace(dataset, levels=(levels, levels), uint8_scale=uint8_scale, deep_files=True)


def _copies(train: photos.Photos, test: photos.Photos) -> list[str]:
    trained = {train.digests[path] for path in train.paths}
    if not (copies := [path for path in test.paths if test.digests[path] in trained]):
        return []
    return [
        f"Test images that are copies of training images, and flatter the score: {len(copies):,}, such as {copies[0]}"
    ]


def read(listing: Listing, image_size: int, track: photos.Track) -> Dataset:
    """Decodes the listed files. An `image_size` of 0 means their median short side, up to MAX_OWN_SIZE."""
    source, found, notes = listing
    if "train" not in found:
        raise PipelineError(" ".join([f"{source} has no labelled training images.", *notes]))
    names = sorted({name for name, _ in found["train"]})
    if len(names) < 2:
        raise PipelineError(" ".join([f"{source} holds one class only, {names[0]}: it needs two or more.", *notes]))
    pairs = [pair for split in found.values() for pair in split]
    labels = labels_of(pairs, names)

    if not image_size:
        sampled = [path for _, path in found["train"][_spread(len(found["train"]))]]
        image_size = min(statistics.median_low(decoding.each(decoding.short_side, sampled)), MAX_OWN_SIZE)
    rest, splits = Split(photos.read_all([path for _, path in pairs], (image_size, image_size), track), labels), {}
    for split, members in found.items():
        splits[split], rest = rest.take(slice(len(members))), rest.take(slice(len(members), None))
    if "test" not in splits:
        splits["train"], splits["test"], note = hold_out_test(splits["train"], source)
        notes = [*notes, note]
    notes = [*notes, *_copies(splits["train"].images, splits["test"].images)]
    levels = Levels(1 / 255)
    dataset = Dataset(
        splits["train"], splits["test"], names, (levels, levels), levels.scale, splits.get("validation"), tuple(notes)
    )
    return _with_levels(dataset, source)
