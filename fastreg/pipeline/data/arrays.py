"""Turns the arrays of a data set, however they were saved, into checked tensors."""

import unicodedata

import numpy as np
import torch
from torch import Tensor

from fastreg.pipeline.data.dataset import Dataset, Split, hold_out_test
from fastreg.pipeline.data.payload import Arrays, Named
from fastreg.pipeline.data.scale import Levels, check_fits, check_same_scale, choose_levels, fits_uint8, uint8_scale
from fastreg.pipeline.errors import PipelineError

MAX_CLASSES = 100_000
_MAX_GUESSED_CHANNELS = 4


def _is_text(named: Named) -> bool:
    return named.array.dtype.kind in "SU"


def _channels_last(images: Named, channels: str) -> np.ndarray:
    name, array = images
    if _is_text(images):
        raise PipelineError(f"{name} holds values of type {array.dtype}: images are numbers")
    if array.ndim == 3:
        return array.reshape(*array.shape, 1)
    if array.ndim != 4:
        raise PipelineError(f"{name} has shape {array.shape}: images are (N, H, W), (N, H, W, C) or (N, C, H, W)")
    if channels == "auto":
        first, last = (size <= _MAX_GUESSED_CHANNELS for size in array.shape[1::2])
        if first == last:
            raise PipelineError(
                f"{name} has shape {array.shape}, where the channel axis is ambiguous: pass --channels first or last"
            )
        channels = "first" if first else "last"
    return array.transpose(0, 2, 3, 1) if channels == "first" else array


def _tensor(array: np.ndarray, levels: Levels) -> Tensor:
    if levels.black:
        return levels.apply(torch.from_numpy(array.astype(np.float32, order="C"))).permute(0, 3, 1, 2)
    if levels.scale == 1 / 255 and fits_uint8(array):
        array = np.ascontiguousarray(array, np.uint8)
    else:
        array = np.multiply(array, levels.scale, dtype=np.float32, order="C")
    return torch.from_numpy(array).permute(0, 3, 1, 2)


def _images(splits: list[Named], channels: str) -> list[np.ndarray]:
    """The training images, and the test images if there are any, as checked arrays (N, H, W, C)."""
    train, test = splits[0], splits[-1]
    arrays = [_channels_last(images, channels) for images in splits]
    if arrays[0].shape[1:] != arrays[-1].shape[1:]:
        raise PipelineError(
            f"the images differ in size: {train.name} has shape {train.array.shape} and {test.name} {test.array.shape}"
        )
    for name, array in splits:
        if not max(-float(array.min()), float(array.max())) <= float(np.finfo(np.float32).max):
            raise PipelineError(f"{name} holds NaN or infinite values")
    return arrays


def _texts(labels: Named) -> list[str]:
    if not _is_text(labels):
        raise PipelineError(f"{labels.name} holds numbers, but the other labels are strings")
    if labels.array.shape[1:] not in ((), (1,)):
        raise PipelineError(f"{labels.name} has shape {labels.array.shape}: string labels are (N,) or (N, 1)")
    values = labels.array.ravel().tolist()
    texts = (value.decode(errors="surrogateescape") if isinstance(value, bytes) else value for value in values)
    return [unicodedata.normalize("NFC", text.strip()) for text in texts]


def _numbered(splits: list[Named]) -> tuple[list[Named], list[str]]:
    """String labels as indices into the training set's sorted names, and those names."""
    texts = [_texts(labels) for labels in splits]
    numbers = {text: number for number, text in enumerate(sorted(set(texts[0]) - {""}))}
    for labels, rows in zip(splits, texts, strict=True):
        for row, text in enumerate(rows):
            if text not in numbers:
                cause = f"the label {text!r}, which no training image has," if text else "an empty label"
                raise PipelineError(f"{labels.name} has {cause} in row {row}")
    indices = [np.array([numbers[text] for text in rows]) for rows in texts]
    return [Named(labels.name, array) for labels, array in zip(splits, indices, strict=True)], list(numbers)


def _labels(labels: Named, images: Named) -> tuple[np.ndarray, int | None]:
    """Class indices, and the number of classes if the labels were one-hot."""
    name, array = labels
    if array.ndim not in (1, 2) or len(array) != len(images.array):
        raise PipelineError(
            f"{name} has shape {array.shape}, but {images.name} has {len(images.array):,} images: "
            "labels are (N,), (N, 1) or one-hot (N, classes)"
        )
    if array.ndim == 2 and array.shape[1] > 1:
        wrong = np.flatnonzero(((array == 1).sum(1) != 1) | ((array != 0).sum(1) != 1))
        if wrong.size:
            raise PipelineError(f"{name} is not one-hot: row {wrong[0]} is not a single 1 among zeros")
        return array.argmax(1), array.shape[1]
    values = array.ravel().astype(np.float64)
    wrong = np.flatnonzero(~((values >= 0) & (values < MAX_CLASSES) & (values == values.round())))
    if wrong.size:
        raise PipelineError(
            f"{name} has the label {values[wrong[0]]:g} in row {wrong[0]}: "
            f"labels are whole numbers from 0 to {MAX_CLASSES - 1:,}"
        )
    return values.astype(np.int64), None


def new_split(images: Named, labels: Named, channels: str, levels: Levels, names: list[str]) -> Split:
    """Converts new arrays for a finished run to that run's units and classes."""
    (array,) = _images([images], channels)
    check_fits(images, levels)
    if _is_text(labels):
        numbers, texts = {name: number for number, name in enumerate(names)}, _texts(labels)
        if unknown := set(texts) - numbers.keys():
            raise PipelineError(f"{labels.name} has the label {min(unknown)!r}, which no training image has")
        labels = Named(labels.name, np.array([numbers[text] for text in texts]))
    indices, _ = _labels(labels, images)
    if indices.max() >= len(names):
        raise PipelineError(f"{labels.name} has the label {indices.max()}, but the run has {len(names)} classes")
    return Split(_tensor(array, levels), torch.from_numpy(indices))


def assemble(arrays: Arrays, channels: str, levels: tuple[Levels, Levels] | None = None) -> Dataset:
    images, labels = (list(filter(None, splits)) for splits in (arrays[::2], arrays[1::2]))
    checked = _images(images, channels)
    if levels is None:
        check_same_scale(images[0], images[-1])
        levels = (chosen := choose_levels(images[0]), chosen)
    pixels = list(map(_tensor, checked, levels))
    labels, names = _numbered(labels) if any(map(_is_text, labels)) else (labels, [])
    (y_train, width), (y_test, test_width) = (_labels(labels[split], images[split]) for split in (0, -1))
    train_name, test_name = labels[0].name, labels[-1].name
    if width and test_width and width != test_width:
        raise PipelineError(f"{train_name} is one-hot over {width} classes, but {test_name} over {test_width}")
    if y_train.min() == y_train.max():
        raise PipelineError(f"{train_name} holds one class only")
    low, high = (0, width - 1) if width else (y_train.min(), y_train.max())
    if y_test.min() < low or y_test.max() > high:
        raise PipelineError(
            f"{test_name} has labels from {y_test.min()} to {y_test.max()}, but {train_name} from {low} to {high}"
        )
    train, test = Split(pixels[0], torch.from_numpy(y_train)), Split(pixels[-1], torch.from_numpy(y_test))
    notes = []
    if arrays.x_test is None:
        train, test, note = hold_out_test(train, train_name)
        notes.append(note)
    names = names or [str(number) for number in range(high + 1)]
    dtype, for_uint8 = arrays.x_train.array.dtype, uint8_scale(arrays.x_train, levels[0])
    sixteen_bits = dtype.kind in "iu" and dtype.itemsize == 2
    return Dataset(train, test, names, levels, for_uint8, notes=tuple(notes), deep_files=sixteen_bits)
