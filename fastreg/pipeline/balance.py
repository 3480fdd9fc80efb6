"""Balanced sampling. Without it, a network that trains on imbalanced classes learns to ignore the rare ones."""

import torch
from torch import Tensor

_IMBALANCE = 1.5  # the largest class over the smallest. Up to this, every image is used once in each epoch


def is_needed(labels: Tensor) -> bool:
    counts = labels.unique(return_counts=True)[1]
    return bool(counts.max() > _IMBALANCE * counts.min())


def weights(labels: Tensor) -> Tensor:
    """A weight for each image, such that every class has the same total and all sum to 1."""
    shares = 1 / labels.bincount()[labels].double()
    return shares / shares.sum()


def order(labels: Tensor, generator: torch.Generator, balanced: bool) -> Tensor:
    """An epoch's indices: a permutation, or as many draws with replacement in which all classes are equally likely."""
    if not balanced:
        return torch.randperm(len(labels), generator=generator)
    ends = weights(labels.cpu()).cumsum(0)[:-1]  # torch.multinomial takes at most 2^24 images
    return torch.searchsorted(ends, torch.rand(len(labels), generator=generator, dtype=torch.float64))
