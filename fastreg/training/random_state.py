"""Every global generator that a model may draw from."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


@contextmanager
def forked_random_state(gpus: set[int]) -> Iterator[None]:
    """Afterwards the generators of Python, NumPy and torch, on the CPU and these GPUs, are as they were."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(gpus):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
