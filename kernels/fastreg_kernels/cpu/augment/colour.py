"""The colour steps and the sample statistics, in place on float32 planes that are padded to whole vectors."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from fastreg_kernels import augment as spec
from fastreg_kernels.cpu.augment.geometry import clamp, has
from fastreg_kernels.cpu.buffer import Buffer
from fastreg_kernels.cpu.flow import Variable, span, when
from fastreg_kernels.cpu.simd import (
    F32,
    F64,
    LANES,
    Value,
    call,
    first_lanes,
    fma,
    maximum,
    minimum,
    shuffle,
    splat,
    total,
    where,
)

Limits = tuple[Value, Value]


class Planes(NamedTuple):
    values: Buffer
    channels: Value
    stride: Value
    pixels: Value

    def plane(self, channel: Value | int) -> Buffer:
        return self.values + self.stride * channel

    def only(self, channel: Value) -> "Planes":
        return self._replace(values=self.plane(channel), channels=splat(1, channel.element, None))

    def vectors(self) -> Iterator[Value]:
        return span(0, self.pixels, LANES)

    def update(self, function: Callable[[Value], Value]) -> None:
        for i in span(0, self.channels * self.stride, LANES):
            self.values.store(i, function(self.values.load(i)))

    def update_colours(self, function: Callable[..., list[Value]]) -> None:
        for i in self.vectors():
            for channel, x in enumerate(function(*(self.plane(channel).load(i) for channel in range(3)))):
                self.plane(channel).store(i, x)


def fill(values: Buffer, count: Value, value: Value) -> None:
    for i in span(0, count, LANES):
        values.store(i, splat(value, F32), first_lanes(count - i))


def _least(a: Value, b: Value) -> Value:
    return where((b < a) | (b != b), b, a)


def value_range(planes: Planes) -> Limits:
    """The least and the greatest value, or NaN, in every lane."""
    bounds = [Variable(splat(math.inf, F32)) for _ in range(2)]  # the second is of the negated values
    for channel in span(0, planes.channels):
        for i in planes.vectors():
            x, mask = planes.plane(channel).load(i), first_lanes(planes.pixels - i)
            for bound, value in zip(bounds, (x, -x), strict=True):
                bound.value = _least(bound.value, where(mask, value, math.inf))
    for distance in (8, 4, 2, 1):
        for bound in bounds:
            bound.value = _least(bound.value, shuffle([lane ^ distance for lane in range(LANES)], bound.value))
    return bounds[0].value, -bounds[1].value


def moments(planes: Planes, channel: Value, pivot: Value) -> tuple[Value, Value]:
    """The mean and the mean square of x - pivot over one plane."""
    sums, squares = Variable(splat(0, F64)), Variable(splat(0, F64))
    for i in planes.vectors():
        offset = where(first_lanes(planes.pixels - i), planes.plane(channel).load(i), pivot).to(F64) - pivot.to(F64)
        sums.value, squares.value = sums.value + offset, fma(offset, offset, squares.value)
    return total(sums.value) / planes.pixels.to(F64), total(squares.value) / planes.pixels.to(F64)


def mean_gray(planes: Planes) -> Value:
    red, green, blue = (splat(share, F64, None) for share in spec.LUMA)
    gray = Variable(splat(0, F64, None))
    for channel in span(0, planes.channels):
        share = where(channel == 0, red, where(channel == 1, green, blue))
        share = where(planes.channels == 3, share, 1 / planes.channels.to(F64))
        gray.value += share * moments(planes, channel, splat(0, F32, None))[0]
    return gray.value.to(F32)


def blend(planes: Planes, pivot: Value, factor: Value, limits: Limits) -> None:
    planes.update(lambda x: clamp(fma(x - pivot, factor, pivot), *limits))


def saturate(planes: Planes, factor: Value, limits: Limits) -> None:
    def saturated(red: Value, green: Value, blue: Value) -> list[Value]:
        gray = fma(blue, spec.LUMA[2], fma(green, spec.LUMA[1], red * spec.LUMA[0]))
        return [clamp(fma(x - gray, factor, gray), *limits) for x in (red, green, blue)]

    planes.update_colours(saturated)


def _turn_hue(planes: Planes, turns: Value) -> None:
    """Rotates the hue. Each pixel keeps its greatest and least channel value, and each channel's new value lies between
    them according to its distance from the new hue.
    """

    def turned(red: Value, green: Value, blue: Value) -> list[Value]:
        top = maximum(maximum(red, green), blue)
        chroma = top - minimum(minimum(red, green), blue)
        rise = where(
            top == red, green - blue, where(top == green, fma(chroma, 2, blue - red), fma(chroma, 4, red - green))
        )
        sixths = fma(green + blue, 0, rise) / where(chroma > 0, chroma, 1) + turns * 6  # any channel's NaN spreads
        sixths = fma(call("floor", sixths * (1 / 6)), -6, sixths)
        away = 3 - abs(sixths - 3), 3 - abs(abs(sixths - 2) - 3), 3 - abs(abs(sixths - 4) - 3)
        return [fma(clamp(distance - 1, 0, 1), -chroma, top) for distance in away]

    planes.update_colours(turned)


def recolour(a: Any, planes: Planes, values: Buffer) -> None:
    limits = a.table[spec.LOWEST], a.table[spec.HIGHEST]
    with when(has(a, spec.SHIFT_CHANNELS)):
        (lowest, highest), amount = value_range(planes), values[spec.CHANNEL_SHIFT]
        planes.update(lambda x: where(lowest != lowest, lowest, clamp(x + amount, lowest, highest)))
    with when(has(a, spec.BRIGHTEN)):
        blend(planes, a.table[spec.BLACK], values[spec.BRIGHTNESS], limits)
    with when(has(a, spec.ADJUST_CONTRAST)):
        blend(planes, mean_gray(planes), values[spec.CONTRAST], limits)
    with when(has(a, spec.SATURATE)):
        saturate(planes, where(values[spec.GRAY] < 0, 0, values[spec.SATURATION]), limits)
    with when(has(a, spec.TURN_HUE)):
        _turn_hue(planes, values[spec.HUE])
    with when(has(a, spec.FILTER) & (values[spec.FILTERED] < 0)):
        for channel in span(0, planes.channels):
            with when(channel != values[spec.KEPT_CHANNEL]):
                fill(planes.plane(channel), planes.pixels, a.table[spec.BLACK])


def sample_terms(a: Any, planes: Planes) -> tuple[Value, Value]:
    """The float64 centre and the gain with which (x - centre) * gain rescales and standardises the image."""
    centre, mean, square = (Variable(splat(0, F64, None)) for _ in range(3))
    with when(has(a, spec.CENTER)):
        pivot = planes.values[0]  # sums about one of the values do not cancel
        centre.value = pivot.to(F64)
        for channel in span(0, planes.channels):
            for moment, part in zip((mean, square), moments(planes, channel, pivot), strict=True):
                moment.value += part / planes.channels
    rescale, variance = a.table[spec.RESCALE], square.value - mean.value * mean.value
    deviation = abs(rescale) * call("sqrt", maximum(variance, 0))
    return centre.value + mean.value, where(has(a, spec.SCALE), rescale / (deviation + spec.STD_EPSILON), rescale)
