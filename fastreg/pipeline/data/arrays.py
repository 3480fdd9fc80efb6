"""Turns the four arrays of a data set, however they were saved, into checked tensors."""

import hashlib
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastreg.pipeline.data.payload import Arrays, Named
from fastreg.pipeline.data.scale import Scales, choose_scales
from fastreg.pipeline.errors import PipelineError

MAX_CLASSES = 100_000
_MAX_GUESSED_CHANNELS = 4


class Split(NamedTuple):
    images: Tensor  # (N, C, H, W) in channels_last; uint8 from 0 to 255, or float32 as the network takes it
    labels: Tensor  # (N,) int64

    def take(self, indices: Tensor) -> "Split":
        return Split(self.images[indices], self.labels[indices])

    def to(self, device: torch.device) -> "Split":
        return Split(self.images.to(device), self.labels.to(device))


@dataclass(frozen=True)
class Dataset:
    train: Split
    test: Split
    classes: int
    scales: Scales

    @property
    def scale(self) -> float:
        """The factor from the file's values to the network's input."""
        return self.scales[0]

    def fingerprint(self) -> str:
        digest = hashlib.sha256(repr((self.train.images.shape, self.classes)).encode())
        for images, labels in (self.train, self.test):
            digest.update(images.permute(0, 2, 3, 1).contiguous().numpy().data)
            digest.update(labels.numpy().data)
        return digest.hexdigest()


def _channels_last(images: Named, channels: str) -> np.ndarray:
    name, array = images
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


def _fits_uint8(array: np.ndarray) -> bool:
    if array.dtype == np.uint8:
        return True
    return array.min() >= 0 and array.max() <= 255 and np.array_equal(array.astype(np.uint8), array)


def _tensor(array: np.ndarray, scale: float) -> Tensor:
    if scale == 1 / 255 and _fits_uint8(array):
        array = np.ascontiguousarray(array, np.uint8)
    else:
        array = np.multiply(array, scale, dtype=np.float32, order="C")
    return torch.from_numpy(array).permute(0, 3, 1, 2)


def _images(train: Named, test: Named, channels: str, scales: Scales | None) -> tuple[Tensor, Tensor, Scales]:
    arrays = [_channels_last(images, channels) for images in (train, test)]
    if arrays[0].shape[1:] != arrays[1].shape[1:]:
        raise PipelineError(
            f"the images differ in size: {train.name} has shape {train.array.shape} and {test.name} {test.array.shape}"
        )
    for name, array in (train, test):
        if not max(-float(array.min()), float(array.max())) <= float(np.finfo(np.float32).max):
            raise PipelineError(f"{name} holds NaN or infinite values")
    scales = scales or choose_scales(train, test)
    return _tensor(arrays[0], scales[0]), _tensor(arrays[1], scales[1]), scales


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


def assemble(arrays: Arrays, channels: str, scales: Scales | None = None) -> Dataset:
    x_train, x_test, scales = _images(arrays.x_train, arrays.x_test, channels, scales)
    y_train, width = _labels(arrays.y_train, arrays.x_train)
    y_test, test_width = _labels(arrays.y_test, arrays.x_test)
    train_name, test_name = arrays.y_train.name, arrays.y_test.name
    if width and test_width and width != test_width:
        raise PipelineError(f"{train_name} is one-hot over {width} classes, but {test_name} over {test_width}")
    if y_train.min() == y_train.max():
        raise PipelineError(f"{train_name} holds one class only")
    low, high = (0, width - 1) if width else (y_train.min(), y_train.max())
    if y_test.min() < low or y_test.max() > high:
        raise PipelineError(
            f"{test_name} has labels from {y_test.min()} to {y_test.max()}, but {train_name} from {low} to {high}"
        )
    train, test = Split(x_train, torch.from_numpy(y_train)), Split(x_test, torch.from_numpy(y_test))
    return Dataset(train, test, int(high) + 1, scales)
