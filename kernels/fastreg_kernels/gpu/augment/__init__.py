"""The launchers of `fastreg_kernels.augment`."""

from fastreg_kernels.gpu.augment.image import augment
from fastreg_kernels.gpu.augment.mixing import mix

__all__ = ["augment", "mix"]
