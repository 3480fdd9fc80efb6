"""VolumeAugment: nnU-Net's augmentation of 3-D patches and their masks."""

from collections.abc import Sequence
from random import Random
from typing import Any, Self

import torch
from torch import Tensor

from fastreg import torch_internals as internals
from fastreg.augment import batches, checks
from fastreg.augment.options import WithOptions
from fastreg.augment.volume_draws import draw_channels, draw_warp
from fastreg.ops import route
from fastreg.ops.augment.volume import VOLUME_DTYPES, Output, Patch, backend_for, make_patches
from fastreg.ops.draws import draw_seed
from fastreg_kernels.augment import MAX_EXTENT

Interval = tuple[float, float]

# nnU-Net's trainer (Isensee et al. 2021), for patches that are not much thinner along one axis.
_NNUNET = {
    "rotation_range": 30,
    "rotation_p": 0.2,
    "zoom_range": (0.7, 1.4),
    "zoom_p": 0.2,
    "isotropic_zoom": True,
    "flip_axes": (0, 1, 2),
    "noise_std": (0, 0.1),
    "noise_p": 0.1,
    "blur_range": (0.5, 1),
    "blur_p": 0.2,
    "brightness_range": (0.75, 1.25),
    "brightness_p": 0.15,
    "contrast_range": (0.75, 1.25),
    "contrast_p": 0.15,
    "low_resolution_range": (0.5, 1),
    "low_resolution_p": 0.25,
    "channel_p": 0.5,
    "gamma_range": (0.7, 1.5),
    "inverted_gamma_p": 0.1,
    "gamma_p": 0.3,
}


class VolumeAugment(WithOptions):
    """Cuts a patch of `output_size` from each volume, and transforms it with random parameters of its own.

    The options are listed in the order of their steps, and each step runs with the probability that ends in `_p`. Eval
    mode only cuts out the centre and normalises it. Options are attributes, and may be changed between calls.
    """

    _checks = checks.VOLUME_OPTIONS

    def __init__(
        self,
        output_size: int | Sequence[int] | None = None,
        *,
        spacing: Sequence[float] = (1, 1, 1),
        rotation_range: float | Sequence[float] = 0,
        rotation_p: float = 1,
        zoom_range: float | Interval = 0,
        zoom_p: float = 1,
        zoom_axes: Sequence[int] = (0, 1, 2),
        isotropic_zoom: bool = False,
        elastic: tuple[float, float] | None = None,
        elastic_p: float = 1,
        flip_axes: Sequence[int] = (),
        fill_mode: str = "constant",
        cval: float = 0,
        mask_fill: float = 0,
        rescale: float | None = None,
        mean: float | Sequence[float] | None = None,
        std: float | Sequence[float] | None = None,
        noise_std: float | Interval = 0,
        noise_p: float = 1,
        blur_range: Interval | None = None,
        blur_p: float = 1,
        brightness_range: Interval | None = None,
        brightness_p: float = 1,
        contrast_range: Interval | None = None,
        contrast_p: float = 1,
        low_resolution_range: Interval | None = None,
        low_resolution_p: float = 1,
        gamma_range: Interval | None = None,
        inverted_gamma_p: float = 0,
        gamma_p: float = 1,
        channel_p: float = 1,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(locals())

    @classmethod
    def nnunet(cls, output_size: int | Sequence[int] | None = None, **options: Any) -> Self:
        """nnU-Net's recipe, for volumes that are normalised. `options` add to its own, or replace them."""
        return cls(output_size, **{**_NNUNET, **options})

    @internals.outside_graph  # the numbers that are drawn decide which steps run
    def forward(
        self,
        volumes: Tensor | Sequence[Tensor],
        *,
        masks: Tensor | Sequence[Tensor] | None = None,
        centers: Tensor | Sequence[Sequence[int] | None] | None = None,
    ) -> Any:
        """A new [N, C, D, H, W] batch, from such a batch or from a list of [C, D, H, W] volumes whose sizes may differ.

        With `masks` the result is the pair (patches, masks). `centers` gives for each volume the voxel at its patch's
        centre, or None for a random one.
        """
        x = _volumes(volumes)
        labels, example = _masks(masks, volumes, x)
        count, like = len(volumes), x[0]
        if self.output_size is None and any(volume.shape != like.shape for volume in x):
            raise ValueError("volumes whose sizes differ need an output_size")
        size = self.output_size or tuple(like.shape[1:])
        self._check_patch(like, size)
        dtype = self.dtype or (like.dtype if like.is_floating_point() else torch.float32)
        out = Output(
            size, dtype, self.cval, 0 if example is None else batches.stored_label(self.mask_fill, example.dtype)
        )
        places = _centers(centers, x[:count])
        backend = backend_for([*x, *(label for label in labels if label is not None)], dtype)

        rng = Random(int(draw_seed(torch.device("cpu")))) if self.training else None
        patches = [
            Patch(
                volume,
                label,
                draw_warp(self, rng, volume.shape[1:], size, place),
                draw_channels(self, rng, len(like), size),
            )
            for volume, label, place in zip(x, labels, places or [None], strict=True)
        ]
        y, followed = make_patches(backend, patches, out)
        if example is None or followed is None:
            return y[:count]
        followed = followed[:count].view(example.dtype)
        return y[:count], followed.squeeze(1) if example.dim() == 3 else followed

    def _check_patch(self, like: Tensor, size: tuple[int, ...]) -> None:
        if size[0] * size[1] * size[2] > MAX_EXTENT:
            raise ValueError(
                f"a patch may have up to {MAX_EXTENT} voxels, but its size is {size}: give a smaller output_size"
            )
        for name in ("mean", "std"):
            checks.per_channel(self, name, len(like))
        if like.dtype == torch.uint8:
            checks.uint8_units(self)


def _items(name: str, values: Any) -> list[Any]:
    """The volumes or masks as a list of plain tensors. An empty batch gives one item of zeros, to carry its shape."""
    if isinstance(values, Tensor) and values.dim():
        values = values.as_subclass(Tensor) if route.is_thin_subclass(values) else values
        return list(values.unbind()) or [values.new_zeros(()).expand(values.shape[1:])]
    if not isinstance(values, (list, tuple)):
        raise TypeError(f"{name} has to be a batch or a list of tensors, but got {type(values).__name__}")
    if not values:
        raise ValueError(f"{name} is an empty list")
    return [x.as_subclass(Tensor) if isinstance(x, Tensor) and route.is_thin_subclass(x) else x for x in values]


def _volumes(volumes: Any) -> list[Tensor]:
    if isinstance(volumes, Tensor) and volumes.dim() != 5:
        raise ValueError(
            f"volumes has to be a 5-D batch [N, C, D, H, W] or a list, but has shape {list(volumes.shape)}"
        )
    x = _items("volumes", volumes)
    for n, volume in enumerate(x):
        if not isinstance(volume, Tensor) or volume.dtype not in VOLUME_DTYPES:
            found = volume.dtype if isinstance(volume, Tensor) else type(volume).__name__
            raise TypeError(
                f"volumes[{n}] has to be a tensor of uint8, int16, uint16, int32 or floats, but got {found}"
            )
        if volume.dim() != 4 or min(volume.shape) < 1 or max(volume.shape[1:]) > checks.MAX_SIDE:
            raise ValueError(
                f"volumes[{n}] has to be [C, D, H, W] with 1 to {checks.MAX_SIDE} voxels a side, "
                f"but has shape {list(volume.shape)}"
            )
    batches.are_alike("volumes", range(len(x)), x)
    return x


def _masks(masks: Any, volumes: Any, x: list[Tensor]) -> tuple[list[Any], Tensor | None]:
    """Each volume's mask, with a channel axis and viewed as integers; and the first mask as it was given."""
    if masks is None:
        return [None] * len(x), None
    given = _items("masks", masks)
    if len(masks) != len(volumes):
        raise ValueError(f"there are {len(volumes)} volumes, but {len(masks)} masks")
    labels = [batches.checked_mask(f"masks[{n}]", mask, x[n], axes=3) for n, mask in enumerate(given)]
    batches.are_alike("masks", range(len(x)), labels)
    return [batches.stored(label.detach()) for label in labels], given[0]


def _centers(centers: Any, x: list[Tensor]) -> list[Any]:
    if centers is None:
        return [None] * len(x)
    if not hasattr(centers, "__len__") or len(centers) != len(x):
        raise ValueError(f"centers has to hold a voxel or None for each of the {len(x)} volumes")
    places = [None if center is None else checks.voxel(f"centers[{n}]", center) for n, center in enumerate(centers)]
    for n, place in enumerate(places):
        if place is not None and any(at >= side for at, side in zip(place, x[n].shape[1:], strict=True)):
            raise ValueError(f"centers[{n}] is {place}, outside the volume of {list(x[n].shape[1:])}")
    return places
