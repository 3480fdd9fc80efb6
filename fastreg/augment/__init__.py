"""Batched image augmentation."""

from fastreg.augment.image import ImageAugment
from fastreg.augment.mixing import CutMix, MixUp

__all__ = ["CutMix", "ImageAugment", "MixUp"]
