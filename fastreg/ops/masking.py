"""Dropout whose decisions are shared: by a channel, by a sample, or by DropBlock's squares.

The mask is a byte per decision, drawn once and kept for backward. It takes every axis of x up to `axes`.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastreg.ops import dispatch
from fastreg.ops.dropout import elementwise, perturb
from fastreg.ops.layout import dense_strides, with_strides
from fastreg_kernels.masking import Sharing
from fastreg_kernels.noise import terms

# Below this size a kernel cannot win back the Python around it, and "auto" multiplies in torch.
_KERNEL_BYTES = 8 << 20
# From this many decisions it still draws them with the dropout kernel, as torch's Bernoulli sampler is slow.
_KERNEL_DECISIONS = 2048


def _decision_shape(x: Tensor, axes: int) -> list[int]:
    return [*x.shape[:axes], *[1] * (x.dim() - axes)]


def features_reference(x: Tensor, axes: int, kind: str, p: float, inplace: bool) -> Tensor:
    """The same distribution in plain torch, from torch's own random numbers. One axis goes only with "dropout"."""
    if kind == "alpha_dropout":
        return (torch.feature_alpha_dropout_ if inplace else torch.feature_alpha_dropout)(x, p, True)
    if axes == 2:
        return (torch.feature_dropout_ if inplace else torch.feature_dropout)(x, p, True)
    factors = x.new_empty(_decision_shape(x, 1)).bernoulli_(1 - p).div_(1 - p or 1)
    return x.mul_(factors) if inplace else x * factors


def _corner_rate(p: float, height: int, width: int, block: int) -> float:
    """The chance of a square at each place where it fits, such that they cover the share p if they do not overlap."""
    return p * height * width / (block**2 * (height - block + 1) * (width - block + 1))


def blocks_reference(x: Tensor, p: float, block: int) -> Tensor:
    """TorchScript and FX take this too."""
    height, width = x.size(2), x.size(3)
    places = [x.size(0), x.size(1), height - block + 1, width - block + 1]
    corners = torch.rand(places, dtype=torch.float32, device=x.device) < _corner_rate(p, height, width, block)
    kept = F.max_pool2d(F.pad(corners.float(), [block - 1] * 4), block, 1) == 0
    wide = torch.promote_types(x.dtype, torch.float32)
    return (x * (kept * (x.numel() / kept.sum().clamp(min=1).to(wide)))).to(x.dtype)


def _allocate_mask(seed: Tensor, size: int, *_: Any) -> Tensor:
    return seed.new_empty(size, dtype=torch.uint8)


def _draw(seed: Tensor, size: int, p: float, backend: str) -> Tensor:
    kept = _allocate_mask(seed, size)
    dispatch.kernels(backend, "masking").draw(kept, terms("dropout", p).threshold, seed)
    return kept


def _draw_blocks(
    seed: Tensor, shape: Sequence[int], strides: Sequence[int], p: float, block: int, backend: str
) -> tuple[Tensor, Tensor]:
    """The mask, flat but in the order of these strides, and how many elements it keeps."""
    kept = _allocate_mask(seed, math.prod(shape))
    threshold = terms("dropout", _corner_rate(p, shape[2], shape[3], block)).threshold
    launcher = dispatch.kernels(backend, "masking").draw_blocks
    return kept, launcher(kept.as_strided(shape, strides), block, threshold, seed)


@functools.lru_cache(maxsize=1024)
def _sharing(shape: Sequence[int], strides: Sequence[int], axes: int) -> Sharing | None:
    """None unless the axes that share a decision are neighbours in memory."""
    shared = [(stride, size) for stride, size in zip(strides[axes:], shape[axes:], strict=True) if size > 1]
    if not shared:
        return Sharing(1, math.prod(shape))
    repeat, inner = math.prod(shape[axes:]), min(shared)[0]
    return Sharing(repeat, inner) if math.prod(max(shared)) == repeat * inner else None


def _launch(x: Tensor, y: Tensor, kept: Tensor, survivors: Tensor | None, *settings: Any) -> Tensor:
    """Write the masked x into y. `linear` leaves out alpha dropout's shifts, which gives its gradient."""
    axes, kind, p, linear, backend = settings
    strides = y.stride()
    sharing = _sharing(y.shape, strides, axes)
    if sharing is None:
        return y.copy_(_launch(x, x.new_empty(x.shape), kept, survivors, *settings))
    launcher = dispatch.kernels(backend, "masking").apply
    launcher("dropout" if linear else kind, terms(kind, p), with_strides(x, strides), y, kept, survivors, sharing)
    return y


def _allocate(x: Tensor, strides: Sequence[int], *_: Any) -> Tensor:
    return x.new_empty_strided(x.shape, strides)


def _run(x: Tensor, strides: Sequence[int], *mask_and_settings: Any) -> Tensor:
    return _launch(x, _allocate(x, strides), *mask_and_settings)


def _save(ctx: Any, strides: Sequence[int], kept: Tensor, survivors: Tensor | None, *settings: Any) -> None:
    axes, kind, p, _, backend = settings
    ctx.strides, ctx.settings = strides, (axes, kind, p, True, backend)
    ctx.save_for_backward(kept, survivors)


class ApplyMask(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, strides: Sequence[int], inplace: bool, arguments: tuple) -> Tensor:
        _save(ctx, strides, *arguments)
        if inplace:
            ctx.mark_dirty(x)
        return _launch(x, x if inplace else _allocate(x, strides), *arguments)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        kept, survivors = ctx.saved_tensors
        arguments = (kept.contiguous(), survivors, *ctx.settings)
        if dispatch.opaque(grad):  # batched or dual gradients: multiply by explicit factors
            ones = torch.ones(grad.shape, dtype=grad.dtype, device=grad.device)
            return grad * apply_op(ones, ctx.strides, *arguments), None, None, None
        return _apply(grad, ctx.strides, False, *arguments), None, None, None


def _register(name: str, body: Any, fake: Any, schema: str) -> Any:
    op = torch.library.custom_op(f"fastreg::{name}", body, mutates_args=(), schema=schema)
    op.register_fake(fake)
    return op


draw_op = _register("draw_mask", _draw, _allocate_mask, "(Tensor seed, SymInt size, float p, str backend) -> Tensor")
draw_blocks_op = _register(
    "draw_blocks",
    _draw_blocks,
    lambda seed, shape, *_: (_allocate_mask(seed, math.prod(shape)), seed.new_empty(())),
    "(Tensor seed, SymInt[] shape, SymInt[] strides, float p, SymInt block, str backend) -> (Tensor, Tensor)",
)
apply_op = _register(
    "apply_mask",
    _run,
    _allocate,
    "(Tensor x, SymInt[] strides, Tensor kept, Tensor? survivors, int axes, str kind, float p, bool linear, "
    "str backend) -> Tensor",
)
apply_op.register_autograd(
    lambda ctx, grad: (apply_op(grad, ctx.strides, *ctx.saved_tensors, *ctx.settings), *[None] * 8),
    setup_context=lambda ctx, inputs, output: _save(ctx, *inputs[1:]),
)


def _apply(x: Tensor, strides: Sequence[int], inplace: bool, *arguments: Any) -> Tensor:
    return elementwise(ApplyMask, apply_op, _launch, x, strides, inplace, arguments)


def drop_features(x: Tensor, axes: int, kind: str, p: float, inplace: bool = False) -> Tensor:
    """Dropout or alpha dropout with a decision for each index into x's first one or two axes."""
    size = x.numel() * x.element_size()
    # A traced size is not compared: that would tie an export to one side of the threshold.
    if type(size) is int and not dispatch.exporting() and size < _KERNEL_BYTES and not dispatch.forced():
        if kind != "dropout" or math.prod(x.shape[:axes]) < _KERNEL_DECISIONS:
            return features_reference(x, axes, kind, p, inplace)
        factors = perturb(x.new_ones(_decision_shape(x, axes)), kind, p)
        return x.mul_(factors) if inplace else x * factors
    backend = dispatch.select(x)
    if backend == "torch" or x.numel() == 0:
        return features_reference(x, axes, kind, p, inplace)
    draw = draw_op if torch.compiler.is_compiling() else _draw
    kept = draw(dispatch.draw_seed(x), math.prod(x.shape[:axes]), p, backend)
    return _apply(x, dense_strides(x), inplace, kept, None, axes, kind, p, False, backend)


def drop_blocks(x: Tensor, p: float, block: int) -> Tensor:
    """DropBlock over a batch of maps that is not empty, with squares that fit them."""
    backend = dispatch.select(x)
    if backend == "torch":
        return blocks_reference(x, p, block)
    draw, strides = draw_blocks_op if torch.compiler.is_compiling() else _draw_blocks, dense_strides(x)
    mask = draw(dispatch.draw_seed(x), x.shape, strides, p, block, backend)
    return _apply(x, strides, False, *mask, 4, "dropout", p, False, backend)
