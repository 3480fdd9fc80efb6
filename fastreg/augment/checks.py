"""Checks of the augmentation modules' options and inputs. An option's check returns it in a standard form."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastreg.augment.policies import STRONGEST
from fastreg.ops.augment import check_range
from fastreg.ops.route import FLOATS
from fastreg_kernels.augment import FILL_MODES, MAX_EXTENT

Check = Callable[[str, Any], Any]

MAX_SIDE = 2**15  # float32 still places a point within 1/256 of a pixel
_MAX_FLOAT = torch.finfo(torch.float32).max
_INDEX_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
_BATCHES_ONLY = ". Call the module on whole batches, after the DataLoader, and not in a data set's transform"


def _plain(value: Any) -> Any:
    """Converts NumPy and torch values to Python numbers or lists."""
    return value.tolist() if hasattr(value, "tolist") else value


def number(low: float = -_MAX_FLOAT, high: float = _MAX_FLOAT, *, whole: bool = False, strict: bool = False) -> Check:
    """A number in [low, high], or in (low, high] if strict."""

    def check(name: str, value: Any) -> float:
        value = _plain(value)
        if isinstance(value, bool) or not isinstance(value, int if whole else (int, float)):
            raise TypeError(f"{name} takes {'whole ' if whole else ''}numbers, but got {value!r}")
        if not low <= float(value) <= high or (strict and value == low):
            bounds = ["finite"] if high == _MAX_FLOAT else [f"at most {high:g}"]
            bounds += [f"{'above' if strict else 'at least'} {low:g}"] if low > -_MAX_FLOAT else []
            raise ValueError(f"{name} has to be {' and '.join(reversed(bounds))}, but got {value}")
        return int(value) if whole else float(value)

    return check


def _pair(item: Check, name: str, value: Any, meaning: str) -> tuple:
    if not isinstance(value, (tuple, list)) or len(value) != 2:
        raise ValueError(f"{name} has to be a pair ({meaning}), but got {value!r}")
    return item(name, value[0]), item(name, value[1])


def _interval(item: Check) -> Check:
    def check(name: str, value: Any) -> tuple:
        low, high = _pair(item, name, _plain(value), "low, high")
        if low > high:
            raise ValueError(f"{name} has to be (low, high) with low <= high, but got {value!r}")
        return low, high

    return check


def _sides(least: int) -> Check:
    def check(name: str, value: Any) -> tuple:
        value = _plain(value)
        both = value if isinstance(value, (tuple, list)) else (value, value)
        return _pair(number(least, MAX_SIDE, whole=True), name, both, "height, width")

    return check


def _several(item: Check) -> Check:
    def check(name: str, value: Any) -> tuple:
        value = _plain(value)
        values = value if isinstance(value, (tuple, list)) else [value]
        if not values:
            raise ValueError(f"{name} must not be empty")
        return tuple(item(name, each) for each in values)

    return check


def _one_of(*allowed: Any) -> Check:
    def check(name: str, value: Any) -> Any:
        if value not in allowed:
            raise ValueError(f"{name} has to be one of {', '.join(map(repr, allowed))}, but got {value!r}")
        return value

    return check


def _optional(check: Check) -> Check:
    return lambda name, value: None if value is None else check(name, value)


def _shift(name: str, value: Any) -> Any:
    value = _plain(value)
    if isinstance(value, (tuple, list)):
        return _several(number(-MAX_SIDE, MAX_SIDE))(name, value)
    return number(0, MAX_SIDE, whole=isinstance(value, int))(name, value)


def _number_or_interval(single: Check, bound: Check) -> Check:
    return lambda name, value: (_interval(bound) if isinstance(_plain(value), (tuple, list)) else single)(name, value)


def _triple(item: Check, or_one: bool = True) -> Check:
    def check(name: str, value: Any) -> tuple:
        value = _plain(value)
        values = value if isinstance(value, (tuple, list)) else [value] * 3 * or_one
        if len(values) != 3:
            raise ValueError(f"{name} has to have three values (depth, height, width), but got {value!r}")
        return tuple(item(name, each) for each in values)

    return check


def _axes(name: str, value: Any) -> tuple:
    value = _plain(value)
    axes = value if isinstance(value, (tuple, list)) else [value]
    return tuple(sorted({number(0, 2, whole=True)(name, axis) for axis in axes}))


def _elastic(name: str, value: Any) -> tuple:
    deviation, smoothness = _pair(number(0, MAX_SIDE), name, _plain(value), "deviation, smoothness")
    return deviation, number(1, MAX_SIDE)(f"{name}'s smoothness", smoothness)


def _mask_fill(name: str, value: Any) -> float:
    return (number(-(2**63), 2**63, whole=True) if isinstance(_plain(value), int) else number())(name, value)


def _function(name: str, value: Any) -> Any:
    if not callable(value):
        raise TypeError(f"{name} has to be callable, but got {value!r}")
    return value


probability = number(0, 1)
data_format = _one_of("channels_first", "channels_last")
_flag = _one_of(False, True)
_factors = _interval(number(0, MAX_SIDE))

OPTIONS: dict[str, Check] = {
    "rotation_range": number(0, 360),
    "width_shift_range": _shift,
    "height_shift_range": _shift,
    "shear_range": number(0, 360),
    "zoom_range": _number_or_interval(probability, number(0, MAX_SIDE)),
    "horizontal_flip": _flag,
    "vertical_flip": _flag,
    "fill_mode": _one_of(*FILL_MODES),
    "cval": number(),
    "interpolation_order": _one_of(0, 1),
    "antialias": _flag,
    "resized_crop_scale": _optional(_interval(number(0, 1, strict=True))),
    "resized_crop_ratio": _interval(number(1 / MAX_SIDE, MAX_SIDE)),
    "eval_crop_fraction": number(0.01, 1),
    "crop_size": _optional(_sides(1)),
    "crop_padding": _sides(0),
    "output_size": _optional(_sides(1)),
    "policy": _one_of(None, "trivial", "rand"),
    "policy_ops": number(1, 100, whole=True),
    "policy_magnitude": number(0, STRONGEST, whole=True),
    "channel_shift_range": number(0),
    "brightness_range": _optional(_factors),
    "contrast_range": _optional(_factors),
    "saturation_range": _optional(_factors),
    "hue_range": _number_or_interval(number(0, 0.5), number(-0.5, 0.5)),
    "grayscale_p": probability,
    "channel_filter_p": probability,
    "value_range": _optional(_interval(number())),
    "preprocessing_function": _optional(_function),
    "rescale": _optional(number()),
    "samplewise_center": _flag,
    "samplewise_std_normalization": _flag,
    "featurewise_center": _flag,
    "featurewise_std_normalization": _flag,
    "zca_whitening": _flag,
    "zca_epsilon": number(0),
    "mean": _optional(_several(number())),
    "std": _optional(_several(number(0, strict=True))),
    "erase_p": probability,
    "erase_scale": _interval(number(0, 1, strict=True)),
    "erase_ratio": _interval(number(1 / MAX_SIDE, MAX_SIDE)),
    "erase_value": number(),
    "noise_std": number(0),
    "mask_fill": _mask_fill,
    "data_format": data_format,
    "dtype": _optional(_one_of(*FLOATS)),
}

_SHARED = "zoom_range fill_mode cval mask_fill rescale mean std brightness_range contrast_range dtype"
_STEPS = "rotation zoom elastic noise blur brightness contrast low_resolution inverted_gamma gamma channel"
VOLUME_OPTIONS: dict[str, Check] = {
    **{name: OPTIONS[name] for name in _SHARED.split()},
    **{f"{step}_p": probability for step in _STEPS.split()},
    "output_size": _optional(_triple(number(1, MAX_SIDE, whole=True))),
    "spacing": _triple(number(1e-9, 1e9), or_one=False),
    "rotation_range": _triple(number(0, 360)),
    "zoom_axes": _axes,
    "isotropic_zoom": _flag,
    "elastic": _optional(_elastic),
    "flip_axes": _axes,
    "noise_std": _number_or_interval(number(0), number(0)),
    "blur_range": _optional(_interval(number(0, 100))),
    "low_resolution_range": _optional(_interval(number(0.01, 1))),
    "gamma_range": _optional(_interval(number(0.01, 100))),
}
voxel = _triple(number(0, MAX_SIDE, whole=True), or_one=False)


def channels_first(images: Tensor, data_format: str) -> Tensor:
    """A batch of images as [N, C, H, W]."""
    if not isinstance(images, Tensor):
        raise TypeError(f"images has to be a tensor, but got {type(images).__name__}{_BATCHES_ONLY}")
    if images.dim() != 4:
        axes = "N, C, H, W" if data_format == "channels_first" else "N, H, W, C"
        hint = _BATCHES_ONLY if images.dim() < 4 else ". For volumes, use VolumeAugment" if images.dim() == 5 else ""
        raise ValueError(f"images has to be a 4-D batch [{axes}], but has shape {list(images.shape)}{hint}")
    if images.dtype != torch.uint8 and images.dtype not in FLOATS:
        raise TypeError(f"images has to be uint8 or floating point, but is {images.dtype}")
    return images if data_format == "channels_first" else images.permute(0, 3, 1, 2)


def as_given(x: Tensor, data_format: str) -> Tensor:
    """Undoes `channels_first`."""
    return x if data_format == "channels_first" else x.permute(0, 2, 3, 1)


def image_shape(channels: int, height: int, width: int, name: str = "an image") -> None:
    if min(channels, height, width) < 1 or max(height, width) > MAX_SIDE or channels * height * width > MAX_EXTENT:
        raise ValueError(
            f"{name} has to have 1 to {MAX_SIDE} pixels a side and 1 to {MAX_EXTENT} values, "
            f"but has {channels} channels of {height} x {width}"
        )


def per_channel(options: Any, name: str, channels: int) -> tuple[float, ...] | None:
    """The option `name` with one value for each channel. A single value is repeated."""
    values = getattr(options, name)
    if values is not None and len(values) not in (1, channels):
        raise ValueError(f"{name} has {len(values)} values, but the images have {channels} channels")
    return values and values * (channels // len(values))


def uint8_units(options: Any) -> None:
    """For uint8 images: refuses a `mean` and `std` that are on another scale than the pixels after `rescale`."""
    mean, rescale = options.mean or (), options.rescale
    given = (*mean, *(options.std or ()))
    if not rescale and max(given, default=0) <= 1 and any(0 < value < 1 for value in given):
        raise ValueError(
            "mean and std are for pixels from 0 to 1, but the images are uint8: "
            "pass rescale=1 / 255, or rescale=1 if you do mean these values"
        )
    if rescale and any(0 < 255 * rescale < value for value in mean):
        raise ValueError(
            f"mean is {max(mean):g}, but rescale leaves no uint8 pixel above {255 * rescale:g}: "
            "leave rescale out, or multiply mean and std by it"
        )


def positions(name: str, values: Any, count: int) -> Tensor:
    """Checks that the values are integers in [0, count), and returns them as an int64 vector."""
    values = values if isinstance(values, Tensor) else torch.tensor(values)
    if values.dtype not in _INDEX_DTYPES and values.numel():
        raise TypeError(f"{name} has to hold integers, but is {values.dtype}")
    if values.dim() != 1:
        raise ValueError(f"{name} has to be 1-D, but has shape {list(values.shape)}")
    check_range(name, values := values.long(), count)
    return values
