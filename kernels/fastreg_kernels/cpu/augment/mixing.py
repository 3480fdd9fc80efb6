"""MixUp and CutMix: each image is blended with the one before it, and a box of that one is pasted on."""

from typing import Any

from torch import Tensor

from fastreg_kernels.cpu.pages import prefer_huge_pages
from fastreg_kernels.cpu.runtime import Body, kernel
from fastreg_kernels.cpu.simd import LANES, Value, first_lanes, fma, splat
from fastreg_kernels.cpu.staging import staged

_VALUES_PER_THREAD = 32768


@kernel
def _mix() -> Body:
    @staged
    def blend(a: Any, own: Value, other: Value, i: Value, length: Value, weight: Value) -> None:
        mask = first_lanes(length - i)
        x, weight = a.x.load(own + i, mask), splat(weight, a.x.element)
        a.y.store(own + i, fma(x, weight, a.x.load(other + i, mask) * (1 - weight)), mask)

    @staged
    def copy(a: Any, target: Value, source: Value, i: Value, length: Value) -> None:
        mask = first_lanes(length - i)
        a.y.store(target + i, a.x.load(source + i, mask), mask)

    def body(begin: int, end: int, a: Any) -> None:
        size = a.height * a.row
        for task in range(begin, end):
            n = task // a.planes
            own, other = task * size, (task - a.planes if n else task + (a.images - 1) * a.planes) * size
            weight = a.weights[n]
            if weight == 1:
                for i in range(0, size, LANES):
                    copy(a, own, own, i, size)
            else:
                for i in range(0, size, LANES):
                    blend(a, own, other, i, size, weight)
            left, right = a.boxes[4 * n + 2] * a.depth, a.boxes[4 * n + 3] * a.depth
            for row in range(a.boxes[4 * n], a.boxes[4 * n + 1]):
                for i in range(left, right, LANES):
                    copy(a, own + row * a.row, other + row * a.row, i, right)

    return body


def mix(x: Tensor, weights: Tensor, boxes: Tensor, y: Tensor) -> None:
    images, channels, height, width = x.shape
    planes, depth = (channels, 1) if x.is_contiguous() else (1, channels)
    prefer_huge_pages(y)
    launch = _mix().bind(
        x=x,
        y=y,
        weights=weights,
        boxes=boxes,
        images=images,
        planes=planes,
        height=height,
        row=width * depth,
        depth=depth,
    )
    launch.run(images * planes, -(-_VALUES_PER_THREAD // (height * width * depth)))
