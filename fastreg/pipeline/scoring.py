"""Scores a model on clean images, in float32."""

import copy
from collections.abc import Iterator

import torch
from torch import Tensor

import fastreg
from fastreg.pipeline.data import Split

RECALIBRATION_IMAGES = 6400


def input_scale(images: Tensor) -> float:
    return 1 / 255 if images.dtype == torch.uint8 else 1.0


def clean_batches(split: Split, batch: int) -> Iterator[Split]:
    """Every image once. The remainder is spread over the batches, since BatchNorm cannot measure a lone image."""
    count = max(1, len(split.labels) // batch)
    for images, labels in zip(split.images.tensor_split(count), split.labels.tensor_split(count), strict=True):
        yield Split(images.float() * input_scale(images), labels)


@torch.no_grad()
def score(model: torch.nn.Module, split: Split, name: str, batch: int) -> dict[str, float]:
    """The mean cross-entropy and the share of right answers, as NAME_loss and NAME_accuracy."""
    model.eval()
    losses, hits = [], []
    for images, labels in clean_batches(split, batch):
        logits = model(images)
        losses.append(torch.nn.functional.cross_entropy(logits, labels, reduction="none"))
        hits.append(logits.argmax(1) == labels)
    accuracy = int(torch.cat(hits).sum()) / len(split.labels)
    return {f"{name}_loss": float(torch.cat(losses).mean()), f"{name}_accuracy": accuracy}


def recalibrated(model: torch.nn.Module, train: Split, batch: int) -> torch.nn.Module:
    """A copy of the model with BatchNorm statistics from a fixed random choice of clean training images."""
    chosen = torch.randperm(len(train.labels), generator=torch.Generator().manual_seed(0))[:RECALIBRATION_IMAGES]
    model = copy.deepcopy(model)
    fastreg.recalibrate(model, clean_batches(train.take(chosen), batch))
    return model
