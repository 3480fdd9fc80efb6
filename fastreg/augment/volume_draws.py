"""Draws one volume's random parameters from VolumeAugment's options. A few dozen numbers decide which steps run at all,
so they are drawn on the host, and are the same on every device."""

import math
from collections.abc import Sequence
from random import Random
from typing import Any

import numpy as np

from fastreg.augment import checks
from fastreg.ops.augment import volume_tables as tables
from fastreg.ops.augment.volume import Channel
from fastreg_kernels.augment import FILL_MODES
from fastreg_kernels.volume import Warp

Size = Sequence[int]


def _thickness(options: Any) -> np.ndarray:
    """A voxel's length along each axis, in units of its shortest side."""
    return np.array(options.spacing) / min(options.spacing)


def _rotation(angles: Sequence[float]) -> np.ndarray:
    """The matrix that rotates about the first axis, then the second, then the third."""
    matrix = np.eye(3)
    for axis, angle in enumerate(angles):
        turn, i, j = np.eye(3), (axis + 1) % 3, (axis + 2) % 3
        turn[i, i] = turn[j, j] = math.cos(angle)
        turn[j, i], turn[i, j] = math.sin(angle), -math.sin(angle)
        matrix = turn @ matrix
    return matrix


def _corner(rng: Random | None, source: Size, size: Size, center: Size | None) -> list[int]:
    """The position in the volume of the patch's first corner. A patch that is larger contains the whole volume."""
    if center is not None:
        return [at - count // 2 for at, count in zip(center, size, strict=True)]
    spare = [whole - count for whole, count in zip(source, size, strict=True)]
    return [each // 2 if rng is None else rng.randint(min(each, 0), max(each, 0)) for each in spare]


def _turn_and_zoom(options: Any, rng: Random) -> np.ndarray:
    matrix, thickness = np.eye(3), _thickness(options)
    if any(options.rotation_range) and rng.random() < options.rotation_p:
        turn = _rotation([math.radians(rng.uniform(-most, most)) for most in options.rotation_range])
        matrix = turn * thickness / thickness[:, None]  # rigid in millimetres, not in voxels
    if (zoom := options.zoom_range) and rng.random() < options.zoom_p:
        low, high = zoom if isinstance(zoom, tuple) else (1 - zoom, 1 + zoom)
        factors = [rng.uniform(low, high)] * 3 if options.isotropic_zoom else [rng.uniform(low, high) for _ in range(3)]
        matrix = matrix * [factor if axis in options.zoom_axes else 1 for axis, factor in enumerate(factors)]
    return matrix


def draw_warp(options: Any, rng: Random | None, source: Size, size: Size, center: Size | None) -> Warp:
    """Draws the patch's geometry. Without `rng`, as in eval mode, it is a plain crop."""
    corner, matrix, field, flips = _corner(rng, source, size, center), np.eye(3), None, [1, 1, 1]
    if rng is not None:
        matrix = _turn_and_zoom(options, rng)
        if options.elastic and rng.random() < options.elastic_p:
            deviation, smoothness = (amount / _thickness(options) for amount in options.elastic)
            field = tables.elastic_field(size, smoothness.tolist(), matrix * deviation, rng.getrandbits(63))
        flips = [-1 if axis in options.flip_axes and rng.random() < 0.5 else 1 for axis in range(3)]
    exact = field is None and np.array_equal(matrix, np.eye(3))
    matrix, middle = matrix * flips, (np.array(size) - 1) / 2
    origin = corner + middle - matrix @ middle
    return Warp(np.column_stack((matrix, origin)).tolist(), field, FILL_MODES.index(options.fill_mode), exact)


def _exponent(rng: Random, low: float, high: float) -> float:
    """Draws a gamma exponent. If the range spans 1, both sides of 1 are equally likely."""
    if low < 1 < high:
        low, high = (low, 1) if rng.random() < 0.5 else (1, high)
    return rng.uniform(low, high)


def draw_channels(options: Any, rng: Random | None, count: int, size: Size) -> list[Channel]:
    """Draws each channel's intensity steps. Without `rng`, as in eval mode, there is only the normalisation."""
    means = checks.per_channel(options, "mean", count) or [0] * count
    deviations = checks.per_channel(options, "std", count) or [1] * count
    channels = [
        Channel((options.rescale or 1) / std, -mean / std, []) for mean, std in zip(means, deviations, strict=True)
    ]
    if rng is None:
        return channels

    def chosen(option: Any, p: float, channel_p: float = 1) -> list[int]:
        return [c for c in range(count) if rng.random() < channel_p] if option and rng.random() < p else []

    # Brightness commutes with noise and blur, so it is folded into the gather's gain, and into the noise.
    brightness, thickness = [1.0] * count, _thickness(options).tolist()
    for c in chosen(options.brightness_range, options.brightness_p):
        brightness[c] = rng.uniform(*options.brightness_range)
        channels[c] = Channel(channels[c].gain * brightness[c], channels[c].shift * brightness[c], [])
    if noisy := chosen(options.noise_std, options.noise_p):
        deviation = rng.uniform(*options.noise_std) if isinstance(options.noise_std, tuple) else options.noise_std
        for c in noisy:
            channels[c].steps.append(("add_noise", deviation * brightness[c], rng.getrandbits(63)))
    for c in chosen(options.blur_range, options.blur_p, options.channel_p):
        sigmas = [rng.uniform(*options.blur_range) / each for each in thickness]
        channels[c].steps.append(("filtered", list(map(tables.blur_band, size, sigmas))))
    for c in chosen(options.contrast_range, options.contrast_p):
        channels[c].steps.append(("contrast", rng.uniform(*options.contrast_range)))
    for c in chosen(options.low_resolution_range, options.low_resolution_p, options.channel_p):
        scale = rng.uniform(*options.low_resolution_range)
        # An axis of thick voxels is already coarse, so it shrinks less.
        scales = [min(scale * each, 1) for each in thickness]
        channels[c].steps.append(("filtered", list(map(tables.low_resolution_band, size, scales))))
    for inverted, p in ((True, options.inverted_gamma_p), (False, options.gamma_p)):
        for c in chosen(options.gamma_range, p):
            channels[c].steps.append(("gamma", _exponent(rng, *options.gamma_range), inverted))
    return channels
