"""Sequential."""

import torch


class Sequential(torch.nn.Sequential):
    """torch.nn.Sequential."""
