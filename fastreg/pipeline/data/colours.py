"""Turns each of Pillow's modes into one of two forms: 8-bit RGB, or the values of a deeper image as they are stored."""

import functools
import io
from dataclasses import dataclass, replace

import numpy as np
import torch
from PIL import Image, ImageCms
from torch import Tensor

from fastreg.pipeline.data.scale import Levels


@dataclass(frozen=True)
class DeepImage:
    """An image of more than 8 bits. Sensors use any part of that range, so the whole data set decides what is white."""

    planes: Tensor  # float32: the gray plane or three colours, each multiplied by the opacity, and then the opacity
    white: float  # the value of white by the file format's convention

    @property
    def nbytes(self) -> int:
        return self.planes.nbytes

    def to(self, device: torch.device) -> "DeepImage":
        return replace(self, planes=self.planes.to(device))

    def opaque_values(self) -> Tensor:
        return self.planes[:-1, self.planes[-1] > 0.9999].flatten()

    def levelled(self, levels: Levels) -> Tensor:
        """As float32 (3, H, W), with 1 for white and for what is transparent."""
        colours, opacity = self.planes[:-1], self.planes[-1]
        return (levels.apply(colours / opacity.clamp(min=1e-6)) * opacity + (1 - opacity)).expand(3, -1, -1)

    def as_uint8(self) -> Tensor:
        return (255 * self.levelled(Levels(1 / self.white))).round().clamp(0, 255).byte()


def is_deep(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def deep_planes(image: Image.Image, low_bytes: Image.Image | None) -> list[Image.Image]:
    """The planes of a DeepImage. For 16-bit colour, `image` has the high byte of each value."""
    values = np.atleast_3d(np.asarray(image, np.float32))
    if low_bytes:
        low = np.asarray(low_bytes)
        values = 256 * values + (low[..., [1, 1, 1, 3]] if low_bytes.info.get("gray") else low)
    if values.shape[2] == 4:
        values, opacity = values[..., :3], values[..., 3] / 65535
    else:  # one colour may stand for transparency, and in a float image NaN marks a missing pixel
        opacity = np.isfinite(values).all(2) & (values != image.info.get("transparency", np.nan)).any(2)
    planes = [*np.nan_to_num(values).transpose(2, 0, 1) * opacity, opacity]
    return [Image.fromarray(plane.astype(np.float32)) for plane in planes]


@functools.lru_cache(8)
def _from_inks(profile: bytes) -> ImageCms.ImageCmsTransform | None:
    try:
        return ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), "CMYK", "RGB")
    except ImageCms.PyCMSError:  # such as an RGB profile left in a file that was converted to CMYK
        return None


def rgb(image: Image.Image) -> Image.Image:
    """An 8-bit image in RGB, on white where it is transparent."""
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")) and (transform := _from_inks(profile)):
        return transform.apply(image)
    if image.has_transparency_data:
        image, white = image.convert("RGBA"), Image.new("RGB", image.size, "white")
        white.paste(image, mask=image)
        return white
    return image if image.mode == "RGB" else image.convert("RGB")
