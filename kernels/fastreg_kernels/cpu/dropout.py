"""Elementwise dropout and noise: the random numbers are made and applied in registers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastreg_kernels.cpu import philox
from fastreg_kernels.cpu.buffer import STREAMED_BYTES, Buffer, finish_streaming
from fastreg_kernels.cpu.formulas import perturbed
from fastreg_kernels.cpu.memory import allocator, placeholder
from fastreg_kernels.cpu.philox import MASK_SPAN, NORMAL_SPAN
from fastreg_kernels.cpu.runtime import Body, Kernel, Step, kernel
from fastreg_kernels.cpu.simd import BOOL, I16, LANES, Value, first_lanes, shuffle
from fastreg_kernels.cpu.staging import staged
from fastreg_kernels.noise import MASKED, Terms

_GRAIN = 256  # spans per thread


@kernel
def _perturb(kind: str) -> Body:
    def span(a: Any, seed: Value, start: Value, ragged: bool) -> None:
        if kind in MASKED:
            randoms = philox.kept(seed, start, a.terms.threshold)
        else:
            randoms = [z for at in range(0, MASK_SPAN, NORMAL_SPAN) for z in philox.normals(seed, start + at)]
        for k, random in enumerate(randoms):
            i = start + k * LANES
            mask = first_lanes(a.size - i) if ragged else None
            a.y.write(i, perturbed(kind, a.terms, a.x.load(i, mask), random), a.streams, mask)

    whole = staged(lambda a, seed, start: span(a, seed, start, False))
    last = staged(lambda a, seed, start: span(a, seed, start, True))
    finish = staged(finish_streaming)

    def body(begin: int, end: int, a: Any) -> None:
        seed, wholes = a.seed[0], a.size // MASK_SPAN
        for task in range(begin, min(end, wholes)):
            whole(a, seed, task * MASK_SPAN)
        if end > wholes:
            last(a, seed, wholes * MASK_SPAN)
        finish()

    return body


def elementwise_launch(kernel: Kernel, step: Step, like: Tensor, **arguments: Any) -> Callable[..., None]:
    """A launch (x, y, *other tensors). A large y bypasses the caches, unless it is x and so is in them already."""
    cached = kernel.bind(x=like, y=like, streams=0, **arguments).reusable(step)
    if like.nbytes < STREAMED_BYTES:
        return cached
    streamed = kernel.bind(x=like, y=like, streams=1, **arguments).reusable(step)
    return lambda x, y, *others: (cached if y is x else streamed)(x, y, *others)


def prepare(kind: str, terms: Terms, like: Tensor) -> Callable[[Tensor, Tensor, Tensor], None]:
    """A function (x, y, seed) that writes the perturbed x into y. Both are dense like `like`, and may be one tensor."""
    size = like.numel()
    return elementwise_launch(
        _perturb(kind), Step(-(-size // MASK_SPAN), _GRAIN), like, seed=placeholder(torch.int64), terms=terms, size=size
    )


# A chain visits elements out of order, so it reads its mask from a transient bitmap: one span per int64.

_MARGIN = 1  # spans on each side, for vectors that hang over an end


@kernel
def _fill_bitmap() -> Body:
    @staged
    def span(a: Any, seed: Value, task: Value) -> None:
        masks = philox.kept(seed, task * MASK_SPAN, a.threshold)
        while len(masks) > 1:
            masks = [shuffle(range(2 * masks[i].ir.type.count), *masks[i : i + 2]) for i in range(0, len(masks), 2)]
        a.bitmap[task + _MARGIN] = masks[0].view(a.bitmap.element)

    def body(begin: int, end: int, a: Any) -> None:
        seed = a.seed[0]
        for task in range(begin, end):
            span(a, seed, task)

    return body


def prepare_bitmap(size: int, threshold: int) -> Callable[[Tensor], Tensor]:
    """A function from a seed to its bitmap."""
    spans = -(-size // MASK_SPAN)
    like = placeholder(torch.int64, spans + 2 * _MARGIN)
    allocate = allocator(like)
    fill = (
        _fill_bitmap()
        .bind(bitmap=like, seed=placeholder(torch.int64), threshold=threshold)
        .reusable(Step(spans, _GRAIN))
    )

    def draw(seed: Tensor) -> Tensor:
        fill(bitmap := allocate(), seed)
        return bitmap

    return draw


def kept_at(bitmap: Buffer, position: Value) -> Value:
    """Reads from the bitmap the mask of the vector that starts at `position`, which need not be aligned."""
    bit = position + _MARGIN * MASK_SPAN
    word = (bitmap.view(torch.uint8) + (bit >> 3)).view(torch.int32)[0]
    return (word >> (bit & 7)).to(I16).view(BOOL)
