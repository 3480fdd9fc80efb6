"""Turns ImageAugment's options into passes of the kernel, for one shape of image."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastreg.augment import checks, policies
from fastreg.ops.augment import Stage
from fastreg_kernels import augment as spec
from fastreg_kernels.augment import Distribution, Plan, Uniform

Size = tuple[int, int]

_STEP_OF_DRAW = {
    **dict.fromkeys(range(spec.ANGLE, spec.CROP_Y + 1), spec.WARP),
    spec.CHANNEL_SHIFT: spec.SHIFT_CHANNELS,
    spec.BRIGHTNESS: spec.BRIGHTEN,
    spec.CONTRAST: spec.ADJUST_CONTRAST,
    spec.SATURATION: spec.SATURATE,
    spec.GRAY: spec.SATURATE,
    spec.HUE: spec.TURN_HUE,
    spec.FILTERED: spec.FILTER,
    spec.ERASED: spec.ERASE,
}
_BETWEEN_PIXELS = (spec.ANGLE, spec.SHEAR, spec.ZOOM_X, spec.ZOOM_Y, spec.SHIFT_X, spec.SHIFT_Y)
_OF_COLOURS = (spec.SATURATION, spec.GRAY, spec.HUE)
_PARAMETERS = {
    "theta": spec.ANGLE,
    "tx": spec.SHIFT_X,
    "ty": spec.SHIFT_Y,
    "shear": spec.SHEAR,
    "zx": spec.ZOOM_X,
    "zy": spec.ZOOM_Y,
    "flip_horizontal": spec.FLIP_X,
    "flip_vertical": spec.FLIP_Y,
    "channel_shift_intensity": spec.CHANNEL_SHIFT,
    "brightness": spec.BRIGHTNESS,
    "contrast": spec.CONTRAST,
    "saturation": spec.SATURATION,
    "hue": spec.HUE,
}


class Images(NamedTuple):
    """The properties of the input that the passes depend on."""

    channels: int
    size: tuple[int, int] | None  # None for a list
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def like(x: Tensor | list[Tensor]) -> "Images":
        if isinstance(x, list):
            return Images(int(x[0].shape[0]), None, x[0].dtype, x[0].device)
        channels, height, width = map(int, x.shape[1:])  # a tracer's symbolic sizes become numbers
        checks.image_shape(channels, height, width)
        return Images(channels, (height, width), x.dtype, x.device)


class Stages(NamedTuple):
    """The kernel's passes, in order. A preprocessing function and ZCA whitening run between them, in torch."""

    first: Stage | None  # a warp that comes before a resize
    before_function: Stage | None
    main: Stage
    after_whitening: Stage | None
    operations: Tensor | None  # the table that the policy draws from
    mean: Tensor | None  # the options of these names, on the device
    std: Tensor | None
    dtype: torch.dtype  # of the result


@dataclass
class _Steps:
    """The part of the work that one stage does."""

    draws: dict[int, Distribution] = field(default_factory=dict)
    constants: dict[int, float] = field(default_factory=dict)
    flags: int = 0

    def then(self, later: "_Steps") -> "_Steps":
        return _Steps({**self.draws, **later.draws}, {**self.constants, **later.constants}, self.flags | later.flags)


def _event(p: float) -> Uniform:
    return Uniform(-p, 1 - p)


def _shift(amount: Any, size: int) -> Distribution:
    """Keras's rules for a shift: a float is a bound, and an int or a list gives choices of either sign. Values below 1
    are fractions of the size.
    """
    if isinstance(amount, float):
        bound = amount * size if amount < 1 else amount
        return Uniform(-bound, bound)
    choices = range(amount) if isinstance(amount, int) else amount
    unit = size if max(abs(choice) for choice in choices) < 1 else 1
    return [sign * choice * unit for choice in choices for sign in (-1, 1)]


def _random_geometry(options: Any, height: int, width: int) -> dict[int, Distribution]:
    draws: dict[int, Distribution] = {}
    for draw, degrees in ((spec.ANGLE, options.rotation_range), (spec.SHEAR, options.shear_range)):
        if degrees:
            draws[draw] = Uniform(-math.radians(degrees), math.radians(degrees))
    if options.width_shift_range:
        draws[spec.SHIFT_X] = _shift(options.width_shift_range, width)
    if options.height_shift_range:
        draws[spec.SHIFT_Y] = _shift(options.height_shift_range, height)
    if zoom := options.zoom_range:
        draws[spec.ZOOM_X] = draws[spec.ZOOM_Y] = Uniform(*(zoom if isinstance(zoom, tuple) else (1 - zoom, 1 + zoom)))
    for draw, flip in ((spec.FLIP_X, options.horizontal_flip), (spec.FLIP_Y, options.vertical_flip)):
        if flip:
            draws[draw] = _event(0.5)
    return draws


def _random_colour(options: Any, channels: int) -> dict[int, Distribution]:
    draws: dict[int, Distribution] = {}
    if options.channel_shift_range:
        draws[spec.CHANNEL_SHIFT] = Uniform(-options.channel_shift_range, options.channel_shift_range)
    factors = (options.brightness_range, options.contrast_range, options.saturation_range)
    for draw, interval in zip((spec.BRIGHTNESS, spec.CONTRAST, spec.SATURATION), factors, strict=True):
        if interval:
            draws[draw] = Uniform(*interval)
    if hue := options.hue_range:
        draws[spec.HUE] = Uniform(*(hue if isinstance(hue, tuple) else (-hue, hue)))
    if options.grayscale_p:
        draws[spec.GRAY] = _event(options.grayscale_p)
    if options.channel_filter_p:
        draws[spec.FILTERED], draws[spec.KEPT_CHANNEL] = _event(options.channel_filter_p), list(range(channels))
    return draws


def _crop_offsets(options: Any, source: Size, crop: tuple[int, int], training: bool) -> dict[int, Distribution]:
    draws: dict[int, Distribution] = {}
    sides = zip((spec.CROP_Y, spec.CROP_X), source, crop, options.crop_padding, strict=True)
    for draw, size, kept, padding in sides:
        if kept > size + 2 * padding:
            raise ValueError(
                f"crop_size {crop} is larger than the {source[0]} x {source[1]} images "
                f"with crop_padding {options.crop_padding}"
            )
        if kept != size or (training and padding):
            draws[draw] = list(range(-padding, size + padding - kept + 1)) if training else [(size - kept) // 2]
    return draws


def _transforming(options: Any, x: Images, draws: dict[int, Distribution], flags: int = 0) -> _Steps:
    """The geometry and colour steps. `flags` may hold RESIZE, POLICY, and WARP if the crop is scaled or a warp follows
    a resize.
    """
    if x.channels != 3 and any(draw in draws for draw in _OF_COLOURS):
        if x.channels != 1:
            raise ValueError(f"saturation, hue and grayscale need 1 or 3 channels, but the images have {x.channels}")
        draws = {draw: value for draw, value in draws.items() if draw not in _OF_COLOURS}
    if options.interpolation_order and (flags or any(draw in draws for draw in _BETWEEN_PIXELS)):
        flags |= spec.BILINEAR | (spec.ANTIALIAS if options.antialias and flags & spec.RESIZE else 0)
    lowest, highest = options.value_range or ((0.0, 255.0) if x.dtype == torch.uint8 else (-math.inf, math.inf))
    black = lowest if options.value_range else 0.0
    return _Steps(
        draws, {spec.CVAL: options.cval, spec.LOWEST: lowest, spec.HIGHEST: highest, spec.BLACK: black}, flags
    )


def _standardizing(options: Any) -> _Steps:
    flags = spec.CENTER if options.samplewise_center else 0
    flags |= spec.CENTER | spec.SCALE if options.samplewise_std_normalization else 0
    return _Steps({}, {spec.RESCALE: options.rescale or 1.0}, flags)


def _erasing(options: Any) -> _Steps:
    draws: dict[int, Distribution] = {
        spec.ERASED: _event(options.erase_p),
        spec.ERASE_AREA: Uniform(*options.erase_scale),
        spec.ERASE_LOG_RATIO: Uniform(math.log(options.erase_ratio[0]), math.log(options.erase_ratio[1])),
        spec.ERASE_X: Uniform(0, 1),
        spec.ERASE_Y: Uniform(0, 1),
    }
    return _Steps(draws, {spec.ERASE_VALUE: options.erase_value})


def _dtypes(options: Any, x: Images) -> tuple[torch.dtype, torch.dtype]:
    """The dtype to compute in, and the output's."""
    output = options.dtype or (torch.float32 if x.dtype == torch.uint8 else x.dtype)
    return torch.float64 if torch.float64 in (x.dtype, output) else torch.float32, output


def _stage(options: Any, x: Images, steps: _Steps, sizes: tuple[Size, Size, Size], last: bool) -> Stage:
    """One pass for these steps. `sizes` are the input's, the crop's and the output's. A pass that resizes gives the
    resized size as its input's.
    """
    flags, (source, crop, size) = steps.flags, sizes
    for draw in steps.draws:
        flags |= _STEP_OF_DRAW.get(draw, 0)
    if flags & spec.RESIZE and not steps.flags & spec.WARP:  # a resize can flip by itself
        flags &= ~spec.WARP
    working, output = _dtypes(options, x)
    constants = {**steps.constants, spec.SLACK: spec.SLACK_PER_PIXEL * max(source)}
    table = tuple([float(value) for value in spec.build_table(steps.draws, constants)])
    random = any(len(distribution) > 1 for distribution in steps.draws.values())
    plan = Plan(flags, spec.FILL_MODES.index(options.fill_mode), *crop)
    return Stage(plan, table, size[0], size[1], output if last else working, working, random)


def _per_channel(options: Any, name: str, x: Images) -> Tensor | None:
    values = checks.per_channel(options, name, x.channels)
    if values is None:
        return None
    if options.featurewise_center or options.featurewise_std_normalization or options.zca_whitening:
        raise ValueError(f"{name} cannot be given together with the featurewise options or zca_whitening")
    rescaled = options.preprocessing_function or options.samplewise_center or options.samplewise_std_normalization
    if x.dtype == torch.uint8 and not rescaled:
        checks.uint8_units(options)
    return torch.tensor(values, dtype=_dtypes(options, x)[0], device=x.device)


def _policy(options: Any, x: Images, size: Size) -> Tensor:
    if x.channels not in (1, 3):
        raise ValueError(f"a policy needs 1 or 3 channels, but the images have {x.channels}")
    if x.dtype != torch.uint8 and options.value_range is None:
        raise ValueError("a policy has to know black and white: pass uint8 images, or value_range=(0, 1) or the like")
    if options.value_range and options.value_range[0] == options.value_range[1]:
        raise ValueError(f"a policy needs a value_range with black below white, but got {options.value_range}")
    return policies.operations(options.policy, options.policy_magnitude, size, x.device)


def _boxed_size(options: Any) -> Size:
    what = "resized_crop_scale" if options.resized_crop_scale else "a list of images"
    if options.output_size is None:
        raise ValueError(f"{what} needs an output_size")
    if options.crop_size is not None:
        raise ValueError(f"crop_size cannot be given together with {what}, which is resized to output_size first")
    return options.output_size


def plan_stages(options: Any, x: Images, training: bool, fitting: bool = False) -> Stages:
    """The passes for such images. `fitting` stops where the featurewise statistics are taken."""
    boxed = x.size is None or options.resized_crop_scale is not None  # later steps then see the resized images
    source = _boxed_size(options) if boxed or x.size is None else x.size
    crop = options.crop_size or source
    size = options.output_size or crop
    checks.image_shape(x.channels, *size)
    geometry, colour, operations = _crop_offsets(options, source, crop, training), {}, None
    if training:
        geometry, colour = {**geometry, **_random_geometry(options, *source)}, _random_colour(options, x.channels)
        operations = _policy(options, x, size) if options.policy else None
    warps = any(draw not in (spec.FLIP_X, spec.FLIP_Y) for draw in geometry)
    shrinks = options.antialias and options.interpolation_order and (size[0] < crop[0] or size[1] < crop[1])

    first = before_function = after_whitening = None
    flags, sizes, resized = spec.WARP if size != crop else 0, (source, crop, size), (size, size, size)
    if boxed and warps:
        flags = spec.RESIZE | spec.WARP
    elif boxed or shrinks:
        if warps:
            checks.image_shape(x.channels, *crop)
            first = _stage(options, x, _transforming(options, x, geometry), (source, crop, crop), last=False)
        flags, sizes, geometry = spec.RESIZE, resized, {} if warps else geometry
    steps = _transforming(options, x, {**geometry, **colour}, flags | (0 if operations is None else spec.POLICY))

    if options.preprocessing_function is not None:
        before_function = _stage(options, x, steps, sizes, last=False)
        steps, sizes = _Steps(), resized
    steps = steps.then(_standardizing(options))
    if training and options.erase_p and not fitting:
        if options.zca_whitening:
            after_whitening = _stage(options, x, _erasing(options), resized, last=True)
        else:
            steps = steps.then(_erasing(options))
    main = _stage(options, x, steps, sizes, last=not (fitting or options.zca_whitening))
    mean, std = _per_channel(options, "mean", x), _per_channel(options, "std", x)
    return Stages(first, before_function, main, after_whitening, operations, mean, std, _dtypes(options, x)[1])


def box(source: Size, size: Size, fraction: float | None) -> tuple[int, ...]:
    """The RESIZE box (start, length, resized, skip) for the rows and then the columns. It takes the whole image or,
    given a fraction, the centre after the image is resized to cover size / fraction.
    """
    if fraction is None:
        return 0, source[0], size[0], 0, 0, source[1], size[1], 0
    height, width = round(size[0] / fraction), round(size[1] / fraction)
    if height * source[1] >= width * source[0]:
        width = height * source[1] // source[0]
    else:
        height = width * source[0] // source[1]
    if max(height, width) > spec.MAX_RESIZED:
        raise ValueError(f"an image of {source[0]} x {source[1]} is too narrow for a centre crop of {size}")
    return 0, source[0], height, round((height - size[0]) / 2), 0, source[1], width, round((width - size[1]) / 2)


def fixed_stage(options: Any, x: Images, parameters: Mapping[str, Any]) -> Stage:
    """One pass with the given values in place of random ones."""
    draws: dict[int, Distribution] = {}
    for name, value in parameters.items():
        if name not in _PARAMETERS:
            raise ValueError(f"{name!r} is not a transform parameter; they are {', '.join(_PARAMETERS)}")
        draw = _PARAMETERS[name]
        if draw in (spec.FLIP_X, spec.FLIP_Y):
            draws[draw] = [-1.0 if value else 1.0]
        elif value is not None:
            limit = checks.number() if draw == spec.CHANNEL_SHIFT else checks.number(-checks.MAX_SIDE, checks.MAX_SIDE)
            value = limit(name, value)
            draws[draw] = [math.radians(math.remainder(value, 360)) if draw in (spec.ANGLE, spec.SHEAR) else value]
    assert x.size is not None
    return _stage(options, x, _transforming(options, x, draws), (x.size, x.size, x.size), last=True)
