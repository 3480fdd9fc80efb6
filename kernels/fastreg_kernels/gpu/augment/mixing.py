"""MixUp and CutMix: each image is blended with the one before it, or has a box of that one pasted on."""

import math

import triton.language as tl
from torch import Tensor

from fastreg_kernels.gpu import tuning
from fastreg_kernels.gpu.launch import VECTOR_BYTES, Kernel, device_function, hardware, multiple, quotient, widened


@device_function
def _edges(centre: tl.tensor, reach: tl.tensor, size: tl.tensor) -> tuple:
    first, last = tl.maximum(centre - reach, 0.0), tl.minimum(centre + reach, 1.0)
    return (first * size + 0.5).to(tl.int32), (last * size + 0.5).to(tl.int32)


@Kernel
def fastreg_mix(
    x: tl.tensor,
    shares: tl.tensor,
    centres: tl.tensor,
    y: tl.tensor,
    kept: tl.tensor,
    images: tl.int32,
    vectors: tl.int32,
    height: tl.int32,
    width: tl.int32,
    depth: tl.int32,
    VECTOR: tl.constexpr,
    GRAIN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    size = vectors * VECTOR  # as a product, so that the compiler sees that each image starts on a vector
    blocks = (size + BLOCK - 1) // BLOCK
    n, block = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks
    offsets, share = block * BLOCK + tl.arange(0, BLOCK), tl.load(shares + n)
    own = widened(tl.load(x + n * size + offsets, offsets < size))
    other = widened(tl.load(x + tl.where(n == 0, images - 1, n - 1) * size + offsets, offsets < size))
    if centres is None or tl.load(centres + 2 * n) < 0:
        own = tl.where(share == 1, own, own * share + other * (1 - share))
    else:
        reach = tl.sqrt(1 - share) * 0.5
        top, bottom = _edges(tl.load(centres + 2 * n), reach, height)
        left, right = _edges(tl.load(centres + 2 * n + 1), reach, width)
        length = multiple(width * depth, GRAIN)  # of a line, so that neighbours share the divisions
        line = quotient(offsets, length)
        row, at = line - quotient(line, height) * height, offsets - line * length
        own = tl.where((row >= top) & (row < bottom) & (at >= left * depth) & (at < right * depth), other, own)
        share = 1 - ((bottom - top) * (right - left)).to(share.dtype) / (height * width)
    tl.store(y + n * size + offsets, own, offsets < size)
    tl.store(kept + n, share, block == 0)


def mix(x: Tensor, shares: Tensor, centres: Tensor | None, y: Tensor, kept: Tensor) -> None:
    settings, (images, channels, height, width) = tuning.current, x.shape
    size, widest = channels * height * width, VECTOR_BYTES // x.element_size()
    vector, block = 1 if size % widest else widest, settings.threads * settings.elementwise_vectors * widest
    depth = 1 if x.is_contiguous() else channels
    fastreg_mix(
        images * -(-size // block),
        (x, shares, centres, y, kept),
        (images, size // vector, height, width, depth),
        settings.threads // hardware(x.device).warp_size,
        VECTOR=vector,
        GRAIN=1 if centres is None else math.gcd(width * depth, vector),
        BLOCK=block,
    )
