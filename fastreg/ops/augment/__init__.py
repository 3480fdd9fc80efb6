"""Augmentation of images and volumes, MixUp and CutMix. Inputs that need a gradient take the plain-torch reference."""

from fastreg.ops.augment.draws import draw_boxes, draw_rows
from fastreg.ops.augment.image import Images, Stage, augment, check_range
from fastreg.ops.augment.lists import augment_list
from fastreg.ops.augment.mixing import draw_mixes, mix

__all__ = ["Images", "Stage", "augment", "augment_list", "check_range", "draw_boxes", "draw_mixes", "draw_rows", "mix"]
