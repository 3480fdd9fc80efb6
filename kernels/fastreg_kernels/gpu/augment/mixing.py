"""MixUp and CutMix: each image is blended with the one before it, and a box of that one is pasted on."""

import triton.language as tl
from torch import Tensor

from fastreg_kernels.gpu import tuning
from fastreg_kernels.gpu.launch import VECTOR_BYTES, Kernel, hardware, widened


@Kernel
def fastreg_mix(
    x: tl.tensor,
    y: tl.tensor,
    weights: tl.tensor,
    boxes: tl.tensor,
    images: tl.int32,
    vectors: tl.int32,
    height: tl.int32,
    width: tl.int32,
    depth: tl.int32,
    VECTOR: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    size = vectors * VECTOR  # written so, the compiler knows that each image starts on a vector
    blocks = (size + BLOCK - 1) // BLOCK
    n, offsets = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    inside, weight = offsets < size, tl.load(weights + n)
    top, bottom = tl.load(boxes + 4 * n), tl.load(boxes + 4 * n + 1)
    own = widened(tl.load(x + n * size + offsets, inside))
    if (weight != 1) | (top < bottom):
        other = widened(tl.load(x + tl.where(n == 0, images - 1, n - 1) * size + offsets, inside))
        own = tl.where(weight == 1, own, own * weight + other * (1 - weight))
        if top < bottom:
            row, at = offsets // (width * depth) % height, offsets % (width * depth)
            left, right = tl.load(boxes + 4 * n + 2) * depth, tl.load(boxes + 4 * n + 3) * depth
            own = tl.where((row >= top) & (row < bottom) & (at >= left) & (at < right), other, own)
    tl.store(y + n * size + offsets, own, inside)


def mix(x: Tensor, weights: Tensor, boxes: Tensor, y: Tensor) -> None:
    settings, (images, channels, height, width) = tuning.current, x.shape
    size, widest = channels * height * width, VECTOR_BYTES // x.element_size()
    vector, block = 1 if size % widest else widest, settings.threads * settings.elementwise_vectors * widest
    fastreg_mix(
        images * -(-size // block),
        (x, y, weights, boxes),
        (images, size // vector, height, width, 1 if x.is_contiguous() else channels),
        settings.threads // hardware(x.device).warp_size,
        VECTOR=vector,
        BLOCK=block,
    )
