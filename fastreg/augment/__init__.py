"""Batched image augmentation."""

from fastreg.augment.image import ImageAugment

__all__ = ["ImageAugment"]
