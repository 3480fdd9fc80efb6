"""Scores a model on clean images, in float32."""

import copy
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

import fastreg
from fastreg.pipeline import balance
from fastreg.pipeline.classifier import Classifier
from fastreg.pipeline.data import Split

RECALIBRATION_IMAGES = 6400


def batches(split: Split, batch: int) -> Iterator[Split]:
    """Every image once. The remainder is spread over the batches, since BatchNorm needs two images or more."""
    start = 0
    for labels in split.labels.tensor_split(max(1, len(split.labels) // batch)):
        yield split.take(slice(start, start := start + len(labels)))


class Outcomes(NamedTuple):
    """One entry for each image, on the CPU."""

    labels: Tensor
    predicted: Tensor
    probabilities: Tensor  # of the predicted class
    losses: Tensor  # cross-entropy


@torch.no_grad()
def outcomes(model: Classifier, split: Split, batch: int, advance: Callable[[int], None] = lambda _: None) -> Outcomes:
    model.eval()
    parts = []
    for part in batches(split, batch):
        logits = model(part.pixels())
        losses = torch.nn.functional.cross_entropy(logits, part.labels, reduction="none")
        parts.append((part.labels, logits.argmax(1), logits.softmax(1).amax(1), losses))
        advance(len(losses))
    return Outcomes(*(torch.cat(column).cpu() for column in zip(*parts, strict=True)))


def score(model: Classifier, split: Split, name: str, batch: int, balanced: bool = False) -> dict[str, float]:
    """NAME_loss, the mean cross-entropy, and NAME_accuracy. In a `balanced` loss, all classes weigh the same."""
    labels, predicted, _, losses = outcomes(model, split, batch)
    loss = losses.double() @ balance.weights(labels) if balanced else losses.mean()
    return {f"{name}_loss": float(loss), f"{name}_accuracy": int((predicted == labels).sum()) / len(labels)}


def sample(train: Split, count: int, balanced: bool = False) -> Split:
    """A fixed random choice of at most `count` images."""
    return train.take(balance.order(train.labels, torch.Generator().manual_seed(0), balanced)[:count])


def recalibrated(model: Classifier, train: Split, batch: int, balanced: bool = False) -> Classifier:
    """A copy of the model with BatchNorm statistics from clean training images, drawn as in training."""
    model = copy.deepcopy(model)
    chosen = batches(sample(train, RECALIBRATION_IMAGES, balanced), batch)
    fastreg.recalibrate(model.network, (model.preprocess(part.pixels()) for part in chosen))
    return model
