"""The launchers of `fastreg_kernels.volume`."""

from fastreg_kernels.cpu.volume.filters import filtered
from fastreg_kernels.cpu.volume.gather import follow, sample
from fastreg_kernels.cpu.volume.intensity import add_noise, contrast, gamma

__all__ = ["add_noise", "contrast", "filtered", "follow", "gamma", "sample"]
