"""MixUp and CutMix: each image is blended with the one before it, or has a box of that one pasted on."""

from typing import Any

from torch import Tensor

from fastreg_kernels.cpu.augment.geometry import clamp
from fastreg_kernels.cpu.memory import prefer_huge_pages
from fastreg_kernels.cpu.runtime import Body, kernel
from fastreg_kernels.cpu.simd import BOOL, I64, LANES, Value, call, first_lanes, fma, splat
from fastreg_kernels.cpu.staging import staged

_VALUES_PER_THREAD, _BAND_VALUES = 32768, 8192


@staged
def _blend(a: Any, own: Value, other: Value, i: Value, end: Value, weight: Value) -> None:
    mask = first_lanes(end - i)
    x, weight = a.x.load(own + i, mask), splat(weight, a.x.element)
    a.y.store(own + i, fma(x, weight, a.x.load(other + i, mask) * (1 - weight)), mask)


@staged
def _copy(a: Any, target: Value, source: Value, i: Value, end: Value) -> None:
    mask = first_lanes(end - i)
    a.y.store(target + i, a.x.load(source + i, mask), mask)


@staged
def _pastes(a: Any, n: Value) -> Value:
    return splat(False, BOOL, None) if a.centres is None else a.centres[2 * n] >= 0


@staged
def _box(a: Any, n: Value) -> tuple[Value, ...]:
    reach = call("sqrt", 1 - a.shares[n]) * 0.5
    edges = [
        (a.centres[2 * n + axis] + side, size)
        for axis, size in enumerate((a.height, a.width))
        for side in (-reach, reach)
    ]
    return tuple((clamp(edge, 0, 1) * size + 0.5).to(I64) for edge, size in edges)


@kernel
def _mix(cut: bool) -> Body:
    def body(begin: int, end: int, a: Any) -> None:
        row_size = a.width * a.depth
        size = a.height * row_size
        for task in range(begin, end):
            plane, band = task // a.bands, task % a.bands
            first, last = a.height * band // a.bands, a.height * (band + 1) // a.bands
            n, start, stop = plane // a.planes, first * row_size, last * row_size
            own, other = plane * size, (plane - a.planes if n else plane + (a.images - 1) * a.planes) * size
            share = a.shares[n]
            pastes = _pastes(a, n)
            if pastes or share == 1:
                for i in range(start, stop, LANES):
                    _copy(a, own, own, i, stop)
            else:
                for i in range(start, stop, LANES):
                    _blend(a, own, other, i, stop, share)
            if cut and pastes:
                top, bottom, left, right = _box(a, n)
                share = 1 - (bottom - top) * (right - left) / (a.height * a.width)
                for row in range(max(top, first), min(bottom, last)):
                    for i in range(left * a.depth, right * a.depth, LANES):
                        _copy(a, own + row * row_size, other + row * row_size, i, right * a.depth)
            if task == n * a.planes * a.bands:
                a.kept[n] = share

    return body


def mix(x: Tensor, shares: Tensor, centres: Tensor | None, y: Tensor, kept: Tensor) -> None:
    images, channels, height, width = x.shape
    planes, depth = (channels, 1) if x.is_contiguous() else (1, channels)
    size = height * width * depth
    bands = min(height, max(1, size // _BAND_VALUES))  # bands of rows, so that a few large images fill many cores
    sizes = {"bands": bands, "images": images, "planes": planes, "height": height, "width": width, "depth": depth}
    prefer_huge_pages(y)
    launch = _mix(centres is not None).bind(x=x, shares=shares, centres=centres, y=y, kept=kept, **sizes)
    launch.run(images * planes * bands, -(-_VALUES_PER_THREAD * bands // size))
