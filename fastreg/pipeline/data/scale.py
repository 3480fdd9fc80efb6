"""Chooses how stored values become the network's input: the same way for every image, from the training images."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from fastreg.pipeline.data.payload import Named
from fastreg.pipeline.errors import PipelineError

WHITES = (255, 1, 65535)
_NEAR_WHITE = 4  # values within this factor of a white take it. So standardised images, which reach 2 or 3, take 1
_SAME_SCALE = 8
_NARROW = 1 / 16  # as a share of the bright values. bfloat16 would leave a band this narrow only 8 to 16 levels
_SAMPLED_VALUES = 2**22


class Levels(NamedTuple):
    """The network's input is (value - black) · scale."""

    scale: float
    black: float = 0.0

    def apply(self, values: Tensor) -> Tensor:
        """With a black level, results are clamped at -1, or a pixel of 0 could become minus several hundred."""
        return ((values - self.black) * self.scale).clamp(min=-1) if self.black else values * self.scale

    @property
    def usual(self) -> bool:
        return not self.black and self.scale in [1 / white for white in WHITES]


def fits_uint8(array: np.ndarray) -> bool:
    if array.dtype == np.uint8:
        return True
    return array.min() >= 0 and array.max() <= 255 and np.array_equal(array.astype(np.uint8), array)


def _sample(images: Named) -> np.ndarray:
    """Evenly spaced images, each as a row."""
    some = images.array[:: max(1, images.array.size // _SAMPLED_VALUES)]
    return some.reshape(len(some), -1).astype(np.float32)


def _nonzero(images: Named) -> np.ndarray:
    """A sample of the nonzero values. Zeros are left out, so that a blank background does not move the statistics."""
    values = _sample(images)
    values = values[np.abs(values) > np.finfo(np.float32).tiny]
    if not values.size:
        raise PipelineError(f"{images.name} holds only zeros")
    return values


def _bright(values: np.ndarray) -> float:
    """The 99th percentile of the magnitudes, which stray pixels do not move."""
    return float(np.quantile(np.abs(values), 0.99, method="lower"))


def _is_centred(images: Named, bright: float) -> bool:
    return bool((_sample(images).min(1) < -bright / _SAME_SCALE).mean() > 0.5)


def uint8_scale(train: Named, levels: Levels) -> float | None:
    """The factor for uint8 images, or None where the data does not say what they would mean."""
    if train.array.dtype == np.uint8:
        return levels.scale
    return 1 / 255 if levels.usual and not _is_centred(train, 1 / levels.scale) else None


def choose_levels(train: Named) -> Levels:
    """Divides by whichever of WHITES is near the brightest values, or else by those values themselves.

    Values in a narrow band far from 0, such as a thermal camera's, are stretched from 0 to 1.
    """
    values = _nonzero(train)
    dark, bright = float(np.quantile(values, 0.001, method="higher")), _bright(values)
    if 0 < bright - dark < _NARROW * bright and not fits_uint8(values):
        return Levels(1 / (bright - dark), dark)
    return Levels(1 / next((white for white in WHITES if 1 / _NEAR_WHITE <= bright / white <= _NEAR_WHITE), bright))


def check_same_scale(train: Named, test: Named) -> None:
    bright, test_bright = _bright(_nonzero(train)), _bright(_nonzero(test))
    if not 1 / _SAME_SCALE <= bright / test_bright <= _SAME_SCALE:
        raise PipelineError(
            f"the images differ in scale: {train.name} reaches {bright:g}, and {test.name} reaches {test_bright:g}"
        )
    for centred, other in ((train, test), (test, train)):
        if other.array.min() >= 0 and _is_centred(centred, bright):
            raise PipelineError(
                f"the images differ in scale: most in {centred.name} go well below 0, and none in {other.name} does"
            )


def check_fits(images: Named, levels: Levels) -> None:
    """Refuse new images that are not in the units of a run's training data, whose bright values became about 1."""
    bright = _bright(_nonzero(images))
    if not 1 / _NEAR_WHITE / _SAME_SCALE <= (bright - levels.black) * levels.scale <= _NEAR_WHITE * _SAME_SCALE:
        raise PipelineError(
            f"the images differ in scale: {images.name} reaches {bright:g}, "
            f"and the run's white is {levels.black + 1 / levels.scale:g}"
        )
