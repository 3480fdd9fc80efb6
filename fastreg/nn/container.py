"""Sequential."""

import torch

from fastreg.fusion import layers
from fastreg.nn.standin import StandInType


class Sequential(torch.nn.Sequential, metaclass=StandInType):
    """torch.nn.Sequential that runs activation, norm, dropout or noise, and max pool layers as one kernel."""

    forward = layers.forward

    # Torch's `+` and `*` return a torch.nn.Sequential even for a subclass.
    def __add__(self, other: torch.nn.Sequential) -> "Sequential":
        return Sequential(*super().__add__(other))

    def __radd__(self, other: torch.nn.Sequential) -> "Sequential":
        return Sequential(*other, *self) if isinstance(other, torch.nn.Sequential) else NotImplemented

    def __mul__(self, other: int) -> "Sequential":
        return Sequential(*super().__mul__(other))
