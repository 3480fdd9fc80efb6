"""A user's training and validation data, checked once and served in batches."""

import hashlib
import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

Pair = tuple[Tensor, Tensor]
Source = Pair | Iterable[Any]


def _is_pair(value: Any) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2 and all(isinstance(part, Tensor) for part in value)


def _checked(name: str, source: Source) -> Iterator[Pair]:
    """Yields the source's batches, checking each. A pair of tensors counts as one batch."""
    expected = f"{name} has to be a pair of tensors (inputs, targets), or a DataLoader of such pairs"
    if isinstance(source, Iterator):
        raise TypeError(f"{expected}: an iterator would be used up after one epoch")
    if not isinstance(source, Iterable) or isinstance(source, Tensor):
        raise TypeError(f"{expected}, but is a {type(source).__name__}")
    count = 0
    for batch in [source] if _is_pair(source) else source:
        if not _is_pair(batch):
            raise TypeError(f"{expected}, but holds a {type(batch).__name__} that is no such pair")
        inputs, targets = (part.detach() for part in batch)
        if not inputs.dim() or inputs.shape[:1] != targets.shape[:1]:
            raise ValueError(f"{name} has inputs of shape {list(inputs.shape)} for targets of {list(targets.shape)}")
        if not (inputs.isfinite().all() and targets.isfinite().all()):
            raise ValueError(f"{name} holds NaN or infinite values")
        count += len(inputs)
        yield inputs, targets
    if count < 2:
        raise ValueError(f"{name} needs at least 2 examples, but has {count}")


def _shuffled(pair: Pair, size: int, order: torch.Generator) -> Iterator[Pair]:
    """Shuffled batches of nearly equal size. A remainder could be one example, on which BatchNorm cannot train."""
    inputs, targets = pair
    for rows in torch.randperm(len(inputs), generator=order).tensor_split(math.ceil(len(inputs) / size)):
        yield inputs[rows], targets[rows]


class Data:
    def __init__(self, train: Source, validation: Source) -> None:
        # Kept, so that every run is scored on the same examples in the same order, whatever the loader shuffles.
        self.validation = list(_checked("validation", validation))
        if _is_pair(validation):  # shuffled, as class weights would cancel in a batch of one class
            self.validation = list(_shuffled(self.validation[0], 256, torch.Generator().manual_seed(0)))
        self.count = self.steps = self.batch_size = 0
        self.lowest_target = math.inf
        for inputs, targets in _checked("train", train):
            self.count, self.steps = self.count + len(inputs), self.steps + 1
            self.batch_size = max(self.batch_size, len(inputs))
            self.lowest_target = min(self.lowest_target, float(targets.min()))
        self.train: Any = train
        if _is_pair(train):
            self.train, self.batch_size = (inputs, targets), min(256, max(32, self.count // 100))
            self.steps = math.ceil(self.count / self.batch_size)

    def batches(self, order: torch.Generator) -> Iterable[Pair]:
        return _shuffled(self.train, self.batch_size, order) if _is_pair(self.train) else self.train

    def spread(self) -> float:
        """The standard deviation of a typical column or channel of the inputs."""
        rows = (inputs.reshape(len(inputs), *inputs.shape[1:2] or [1], -1) for inputs, _ in self.validation[:32])
        columns = [batch.transpose(0, 1).flatten(1).float() for batch in rows]
        if len({len(part) for part in columns}) > 1:  # sequences, padded to each batch's own length
            columns = [part.reshape(1, -1) for part in columns]
        deviations = torch.cat(columns, 1).std(1)
        return float(deviations[deviations > 0].median().nan_to_num(1))

    def digest(self) -> str:
        """A hash of the data. A training loader may shuffle and augment, so only its size is hashed."""
        digest = hashlib.sha256(repr((self.count, self.steps)).encode())
        for pair in [*self.validation, *[self.train] * _is_pair(self.train)]:
            for tensor in pair:
                digest.update(tensor.cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data)
        return digest.hexdigest()
