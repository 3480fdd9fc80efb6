"""Fast, fused regularization for PyTorch."""

from fastreg import augment, nn
from fastreg.fusion.convert import convert, revert
from fastreg.ops.dispatch import BackendError, backend

__version__ = "0.1.0"
__all__ = ["BackendError", "augment", "backend", "nn", "convert", "revert"]
