"""Batched augmentation of images and volumes."""

from fastreg.augment.image import ImageAugment
from fastreg.augment.mixing import CutMix, MixUp, MixUpOrCutMix
from fastreg.augment.volume import VolumeAugment

__all__ = ["CutMix", "ImageAugment", "MixUp", "MixUpOrCutMix", "VolumeAugment"]
