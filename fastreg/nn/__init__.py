"""Stands in for torch.nn: every name that is not defined here is torch's."""

from typing import TYPE_CHECKING, Any

import torch

from fastreg.nn import functional
from fastreg.nn.activity import ActivityPenalty
from fastreg.nn.batchnorm import BatchNorm1d, BatchNorm2d, BatchNorm3d, SyncBatchNorm
from fastreg.nn.container import Sequential
from fastreg.nn.dropout import (
    AlphaDropout,
    DropBlock2d,
    Dropout,
    Dropout1d,
    Dropout2d,
    Dropout3d,
    DropPath,
    FeatureAlphaDropout,
    GaussianDropout,
    GaussianNoise,
)
from fastreg.nn.groupnorm import GroupNorm, InstanceNorm1d, InstanceNorm2d, InstanceNorm3d
from fastreg.nn.multihead import MultiheadAttention
from fastreg.nn.rownorm import LayerNorm, RMSNorm
from fastreg.nn.transformer import Transformer, TransformerDecoderLayer, TransformerEncoderLayer

if TYPE_CHECKING:
    from torch.nn import *  # type: ignore[assignment, no-redef]  # noqa: F403
    from torch.nn import init as init
    from torch.nn import parallel as parallel
    from torch.nn import utils as utils

__all__ = [
    "ActivityPenalty",
    "AlphaDropout",
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "DropBlock2d",
    "DropPath",
    "Dropout",
    "Dropout1d",
    "Dropout2d",
    "Dropout3d",
    "FeatureAlphaDropout",
    "GaussianDropout",
    "GaussianNoise",
    "GroupNorm",
    "InstanceNorm1d",
    "InstanceNorm2d",
    "InstanceNorm3d",
    "LayerNorm",
    "MultiheadAttention",
    "RMSNorm",
    "Sequential",
    "SyncBatchNorm",
    "Transformer",
    "TransformerDecoderLayer",
    "TransformerEncoderLayer",
    "functional",
]
__all__ += [name for name in dir(torch.nn) if not name.startswith("_") and name not in __all__]


def __getattr__(name: str) -> Any:
    return getattr(torch.nn, name)


def __dir__() -> list[str]:
    return __all__
