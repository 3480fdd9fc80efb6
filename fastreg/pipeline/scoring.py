"""Scores a model on clean images, in float32."""

import copy
from collections.abc import Iterator

import torch
from torch import Tensor

import fastreg
from fastreg.pipeline.data import Split

RECALIBRATION_IMAGES = 6400
_BATCH = 128


def input_scale(images: Tensor) -> float:
    return 1 / 255 if images.dtype == torch.uint8 else 1.0


def clean_batches(split: Split) -> Iterator[Split]:
    """Every image once, in batches of nearly equal size, so that none holds a single image unless the split does."""
    count = -(-len(split.labels) // _BATCH)
    for images, labels in zip(split.images.tensor_split(count), split.labels.tensor_split(count), strict=True):
        yield Split(images.float() * input_scale(images), labels)


@torch.no_grad()
def score(model: torch.nn.Module, split: Split, name: str) -> dict[str, float]:
    """The mean cross-entropy and the share of right answers, as NAME_loss and NAME_accuracy."""
    model.eval()
    logits = torch.cat([model(images) for images, _ in clean_batches(split)])
    loss = torch.nn.functional.cross_entropy(logits, split.labels)
    right = int((logits.argmax(1) == split.labels).sum())
    return {f"{name}_loss": float(loss), f"{name}_accuracy": right / len(logits)}


def recalibrated(model: torch.nn.Module, train: Split) -> torch.nn.Module:
    """A copy of the model with BatchNorm statistics from a fixed random choice of clean training images."""
    chosen = torch.randperm(len(train.labels), generator=torch.Generator().manual_seed(0))[:RECALIBRATION_IMAGES]
    model = copy.deepcopy(model)
    fastreg.recalibrate(model, (images for images, _ in clean_batches(train.take(chosen))))
    return model
