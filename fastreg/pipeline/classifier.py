"""Turns stored images into logits. Scoring during a run and prediction after it share this code."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from fastreg.augment import ImageAugment
from fastreg.pipeline.data import decoding
from fastreg.pipeline.data.colours import DeepImage
from fastreg.pipeline.data.scale import Levels
from fastreg.pipeline.errors import WrongUnits
from fastreg.pipeline.recipes import Recipe

Tensors = Tensor | Sequence[Tensor]
Images = Tensor | decoding.Source | Sequence[decoding.Decoded | decoding.Source]

_LUMA = (0.299, 0.587, 0.114)


class Inputs(NamedTuple):
    """What a network takes: values scaled so that white is about 1, then (value - mean) / std, in this shape."""

    shape: tuple[int, int, int]
    uint8_scale: float | None = 1 / 255  # None where uint8 images are refused
    other: Levels | None = Levels(1.0)  # for tensors of any other dtype, or None where they are refused
    deep: Levels | None = None  # for files of more than 8 bits. With None they are reduced to uint8
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None


class Preprocess(torch.nn.Module):
    def __init__(self, inputs: Inputs) -> None:
        super().__init__()
        self.inputs, self.size = inputs, inputs.shape[1:]
        self.resize = ImageAugment(output_size=self.size).eval()

    def frame(self, images: Tensors) -> Tensor:
        """The centre of each image, at the network's size and in the images' own units."""

        def centre(image: Tensor) -> Tensor:
            rows, columns = decoding.centre_box(image.shape[-2], image.shape[-1], self.size)
            return image[..., rows, columns]

        if isinstance(images, Tensor):
            centres = centre(images)
        else:
            boxes = list(map(centre, images))
            if any(box.shape != boxes[0].shape for box in boxes):
                return self.resize(boxes)
            centres = torch.stack([box.permute(1, 2, 0) for box in boxes]).permute(0, 3, 1, 2)
        return centres if centres.shape[2:] == self.size else self.resize(centres)

    def _check(self, images: Any) -> None:
        channels, listed = self.inputs.shape[0], isinstance(images, list | tuple) and len(images) > 0
        parts: list[Any] = list(images) if listed else [images]
        first = parts[0]
        for part in parts:
            if not isinstance(part, Tensor):
                raise TypeError(
                    f"expected a tensor, or one or more tensors, paths or PIL images, but got {type(part).__name__}"
                )
            if part.dim() != 4 - listed or {part.shape[-3], channels} not in ({channels}, {1, 3}):
                raise ValueError(
                    f"expected images of shape (N, {channels}, H, W) or a list of ({channels}, H, W), "
                    f"but got {tuple(part.shape)}"
                )
            if (part.dtype, part.shape[-3]) != (first.dtype, first.shape[-3]):
                raise ValueError("the images of a list have to share their dtype and their number of channels")

    def _uint8_scale(self) -> float:
        if self.inputs.uint8_scale is None:
            raise WrongUnits("this model takes images in the units of its training data, which 8 bits do not hold")
        return self.inputs.uint8_scale

    def _levelled(self, images: Tensor) -> Tensor:
        """Converts images to floats in the network's units."""
        if images.dtype == torch.uint8:
            return images.float() * self._uint8_scale()
        if self.inputs.other is None:
            raise WrongUnits(f"this model takes uint8 images, but got {images.dtype}")
        return self.inputs.other.apply(images.float())

    def tensors(self, images: Images) -> Tensors:
        """The images at their own sizes: all as floats in the network's units, or all as uint8, to be scaled later."""
        if isinstance(images, decoding.Source):
            images = [images]
        if not isinstance(images, list | tuple):
            self._check(batch := cast(Tensor, images))
            return batch if batch.dtype == torch.uint8 else self._levelled(batch)
        sources = [image for image in images if isinstance(image, decoding.Source)]
        read = decoding.each(partial(decoding.decode, size=self.size), sources)
        parts: list[Any] = [next(read) if isinstance(image, decoding.Source) else image for image in images]
        self._check(reduced := [part.as_uint8() if isinstance(part, DeepImage) else part for part in parts])
        if deep := self.inputs.deep:  # files of 8 bits and of more may be mixed, so all become floats
            return [part.levelled(deep) if isinstance(part, DeepImage) else self._levelled(part) for part in parts]
        return reduced if reduced[0].dtype == torch.uint8 else list(map(self._levelled, reduced))

    def forward(self, images: Images) -> Tensor:
        tensors, channels = self.tensors(images), self.inputs.shape[0]
        first = tensors if isinstance(tensors, Tensor) else tensors[0]
        x = self.frame(tensors).float()
        if first.dtype == torch.uint8:
            x = x * self._uint8_scale()
        if x.shape[1] > channels:
            x = (x * x.new_tensor(_LUMA).view(3, 1, 1)).sum(1, keepdim=True)
        elif x.shape[1] < channels:
            x = x.expand(-1, channels, -1, -1)
        if self.inputs.mean is not None:
            x = (x - x.new_tensor(self.inputs.mean).view(-1, 1, 1)) / x.new_tensor(self.inputs.std).view(-1, 1, 1)
        return x


class Classifier(torch.nn.Module):
    """Takes a batch (N, C, H, W), a path, a PIL image, or a list of (C, H, W), paths or PIL images of any sizes.

    Logit k is that of `classes[k]`.
    """

    def __init__(self, network: torch.nn.Module, inputs: Inputs, classes: list[str], recipe: Recipe) -> None:
        super().__init__()
        self.preprocess, self.network, self.classes = Preprocess(inputs), network, classes
        self.average_flips, self.average_shifts = recipe.average_flips, recipe.average_shifts

    def forward(self, images: Images) -> Tensor:
        x = self.preprocess(images)
        views = [x := x.to(next(self.parameters(), x).device)]  # files are decoded on the CPU
        if self.average_shifts:
            views += [torch.nn.functional.pad(x, (step, -step, step, -step)) for step in (1, -1)]
        if self.average_flips:
            views += [view.flip(3) for view in views]
        return torch.stack([self.network(view) for view in views]).mean(0)
