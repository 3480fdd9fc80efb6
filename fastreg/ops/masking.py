"""Dropout whose decisions are shared: by a channel, by a sample, or by DropBlock's squares.

The mask is a byte per decision, drawn once and kept for backward. It takes every axis of x up to `axes`.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastreg.ops import dispatch, elementwise
from fastreg.ops.dropout import factor_drawer, perturb
from fastreg.ops.elementwise import Launch, Launcher
from fastreg.ops.layout import dense_strides
from fastreg.ops.memo import remembered
from fastreg_kernels.masking import Sharing
from fastreg_kernels.noise import terms

# Below this size a kernel cannot win back the Python around it, and "auto" multiplies in torch. An eager call on the
# CPU wins sooner where torch is slow: it takes two passes for alpha dropout, and more arithmetic for bfloat16.
_KERNEL_BYTES, _EARLY_KERNEL_BYTES = 8 << 20, 2 << 20
_DRAWN_DECISIONS = 2048  # from here a kernel still draws the decisions: torch's Bernoulli sampler is slow
_KEPT_DECISIONS = 4096  # the most factors that are drawn from a remembered tensor of ones
_NARROW_ROW = 16  # elements: the CPU kernel would piece each vector's decisions together from several rows
_BLOCK_AXES = 4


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


def _drawer(size: int, p: float, backend: str, x: Tensor) -> Callable[[Tensor], Tensor]:
    """A function from a seed on x's device to its mask."""
    like = torch.empty(size, dtype=torch.uint8, device="meta")
    allocate = dispatch.kernels(backend, "memory").allocator(like, x.device)
    fill = dispatch.kernels(backend, "masking").prepare_draw(terms("dropout", p).threshold, like)

    def draw(seed: Tensor) -> Tensor:
        fill(kept := allocate(), seed)
        return kept

    return draw


def _draw(seed: Tensor, *settings: Any) -> Tensor:
    return remembered(_drawer, settings, (seed,))(seed)


def _block_drawer(
    shape: Sequence[int], strides: Sequence[int], p: float, block: int, backend: str, x: Tensor
) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
    """From a seed to the mask, flat but in the order of these strides, and how many elements it keeps."""
    like = torch.empty_strided(shape, strides, dtype=torch.uint8, device="meta")
    allocate = dispatch.kernels(backend, "memory").allocator(
        torch.empty(like.numel(), dtype=torch.uint8, device="meta"), x.device
    )
    threshold = terms("dropout", _corner_rate(p, shape[2], shape[3], block)).threshold
    fill = dispatch.kernels(backend, "masking").prepare_blocks(block, threshold, like)
    return lambda seed: (kept := allocate(), fill(kept, seed))


def _draw_blocks(seed: Tensor, shape: Sequence[int], strides: Sequence[int], *settings: Any) -> tuple[Tensor, Tensor]:
    return remembered(_block_drawer, (tuple(shape), tuple(strides), *settings), (seed,))(seed)


def _sharing(like: Tensor, axes: int) -> Sharing | None:
    """None unless the axes that share a decision are neighbours in memory."""
    shared = [(stride, size) for stride, size in zip(like.stride()[axes:], like.shape[axes:], strict=True) if size > 1]
    if not shared:
        return Sharing(1, like.numel())
    repeat, inner = math.prod(like.shape[axes:]), min(shared)[0]
    return Sharing(repeat, inner) if math.prod(max(shared)) == repeat * inner else None


def _prepare(axes: int, kind: str, p: float, linear: bool, backend: str, like: Tensor) -> Launch:
    """`linear` leaves out alpha dropout's shifts, which gives its gradient. Only DropBlock's mask takes four axes."""
    if sharing := _sharing(like, axes):
        prepare = dispatch.kernels(backend, "masking").prepare
        return prepare("dropout" if linear else kind, terms(kind, p), sharing, like, axes == _BLOCK_AXES)
    launch = _prepare(axes, kind, p, linear, backend, torch.empty(like.shape, dtype=like.dtype, device="meta"))

    def rearranged(x: Tensor, y: Tensor, *mask: Tensor | None) -> None:
        launch(contiguous := x.contiguous(), contiguous, *mask)
        y.copy_(contiguous)

    return rearranged


def _launcher(
    strides: Sequence[int], axes: int, kind: str, p: float, linear: bool, backend: str, x: Tensor
) -> Launcher:
    return Launcher(backend, x, strides, functools.partial(_prepare, axes, kind, p, linear, backend))


def _run(x: Tensor, strides: Sequence[int], kept: Tensor, survivors: Tensor | None, *settings: Any) -> Tensor:
    return remembered(_launcher, (tuple(strides), *settings), (x,)).run(x, False, kept, survivors)


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    _, ctx.strides, kept, survivors, axes, kind, p, _, backend = inputs
    ctx.settings = (axes, kind, p, True, backend)
    ctx.save_for_backward(kept, survivors)


class ApplyMask(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, call: tuple) -> Tensor:
        launcher, overwrite, mask, ctx.settings = call
        ctx.save_for_backward(*mask)
        if overwrite:
            ctx.mark_dirty(x)
        return launcher.run(x, overwrite, *mask)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        kept, survivors = ctx.saved_tensors
        return elementwise.gradient(_OP, grad, (kept.contiguous(), survivors), ctx.settings), None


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
    elementwise.allocate,
    "(Tensor x, SymInt[] strides, Tensor kept, Tensor? survivors, int axes, str kind, float p, bool linear, "
    "str backend) -> Tensor",
)
apply_op.register_autograd(
    lambda ctx, grad: (apply_op(grad, ctx.strides, *ctx.saved_tensors, *ctx.settings), *[None] * 8),
    setup_context=_save,
)
_OP = elementwise.Op(_launcher, ApplyMask, apply_op)


def _masker(
    draw: Callable[[Tensor], tuple], axes: int, kind: str, p: float, inplace: bool, backend: str, x: Tensor
) -> Callable[[Tensor], Tensor]:
    """An eager call on tensors like x. `draw` gives a seed's mask and its survivors, if they are counted."""
    strides = dense_strides(x)
    launcher, settings = _launcher(strides, axes, kind, p, False, backend, x), (strides, axes, kind, p, True, backend)
    return lambda x: elementwise.run(ApplyMask, launcher, x, inplace, draw(dispatch.draw_seed(x)), settings)


def _multiply(x: Tensor, factors: Tensor, inplace: bool) -> Tensor:
    return x.mul_(factors) if inplace else x * factors


def _torch_multiplies_faster(x: Tensor, axes: int) -> bool:
    """On the CPU: if x is a slice that the kernel would first copy, or has narrow rows."""
    if math.prod(x.shape[:axes]) > _KEPT_DECISIONS:
        return False
    if x.stride() != dense_strides(x):
        return True
    sharing = _sharing(x, axes)
    return sharing is None or 1 < sharing.inner < _NARROW_ROW


def _decide(axes: int, kind: str, p: float, inplace: bool, x: Tensor) -> Callable[[Tensor], Tensor]:
    """What drops the features of tensors like x."""
    if (backend := dispatch.select(x)) == "torch" or x.numel() == 0:
        return lambda x: features_reference(x, axes, kind, p, inplace)
    if kind == "dropout" and x.is_cpu and not dispatch.forced() and _torch_multiplies_faster(x, axes):
        factors = factor_drawer(x.new_ones(_decision_shape(x, axes)), kind, p, backend)
        return lambda x: _multiply(x, factors(), inplace)
    draw = _drawer(math.prod(x.shape[:axes]), p, backend, x)
    return _masker(lambda seed: (draw(seed), None), axes, kind, p, inplace, backend, x)


def drop_features(x: Tensor, axes: int, kind: str, p: float, inplace: bool = False) -> Tensor:
    """Dropout or alpha dropout with a decision for each index into x's first one or two axes."""
    compiling, size = torch.compiler.is_compiling(), x.numel() * x.element_size()
    # A traced size is not compared: that would tie an export to one side of the threshold.
    comparable = type(size) is int and not (compiling and dispatch.exporting()) and not dispatch.forced()
    early = (kind != "dropout" or x.dtype is torch.bfloat16) and x.is_cpu and not compiling
    if comparable and size < (_EARLY_KERNEL_BYTES if early else _KERNEL_BYTES):
        if math.prod(x.shape[:axes]) < _DRAWN_DECISIONS or not (kind == "dropout" or x.is_cpu):
            return features_reference(x, axes, kind, p, inplace)
        if kind == "dropout":
            return _multiply(x, perturb(x.new_ones(_decision_shape(x, axes)), kind, p), inplace)
    if not compiling:
        return remembered(_decide, (axes, kind, p, inplace), (x,))(x)
    if (backend := dispatch.select(x)) == "torch" or x.numel() == 0:
        return features_reference(x, axes, kind, p, inplace)
    kept = draw_op(dispatch.draw_seed(x), math.prod(x.shape[:axes]), p, backend)
    y = apply_op(x, dense_strides(x), kept, None, axes, kind, p, False, backend)
    return x.copy_(y) if inplace else y


def _decide_blocks(p: float, block: int, x: Tensor) -> Callable[[Tensor], Tensor]:
    if (backend := dispatch.select(x)) == "torch":
        return lambda x: blocks_reference(x, p, block)
    strides = dense_strides(x)
    return _masker(_block_drawer(x.shape, strides, p, block, backend, x), _BLOCK_AXES, "dropout", p, False, backend, x)


def drop_blocks(x: Tensor, p: float, block: int) -> Tensor:
    """DropBlock over a batch of maps that is not empty, with squares that fit them."""
    if not torch.compiler.is_compiling():
        return remembered(_decide_blocks, (p, block), (x,))(x)
    if (backend := dispatch.select(x)) == "torch":
        return blocks_reference(x, p, block)
    strides = dense_strides(x)
    mask = draw_blocks_op(dispatch.draw_seed(x), x.shape, strides, p, block, backend)
    return apply_op(x, strides, *mask, _BLOCK_AXES, "dropout", p, False, backend)
