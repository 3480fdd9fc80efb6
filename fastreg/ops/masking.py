"""Dropout whose decisions are shared: by a channel, by a sample, or by DropBlock's squares."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from fastreg import torch_internals as internals
from fastreg.ops import recomputation, route
from fastreg.ops.call import SEED, Call, Spec
from fastreg.ops.draws import plain_seed
from fastreg.ops.dropout import Noise, Noised, Output, Perturb, applied, drawn, perturb, perturb_op
from fastreg.ops.launcher import Launcher, empty
from fastreg.ops.layout import sharing, strides_for
from fastreg.ops.op import Launch, Op
from fastreg_kernels.noise import MASKED, terms


def _masker(backend: str, noise: Noise, like: Tensor, counted: bool = False) -> Callable[..., None]:
    """Prepares a launch `(x, y, kept, survivors)` that applies the mask `kept` to x and writes y."""
    if shared := sharing(like.shape, like.stride(), noise.axes):
        return route.kernels(backend, "masking").prepare(noise.kernel_kind(), terms(*noise[:2]), shared, like, counted)
    launch = _masker(backend, noise, empty(Spec(like.shape, like.dtype), "meta"))

    def rearranged(x: Tensor, y: Tensor, *mask: Tensor | None) -> None:
        launch(contiguous := x.clone(memory_format=torch.contiguous_format), contiguous, *mask)
        y.copy_(contiguous)

    return rearranged


def _decisions(x: Tensor, axes: int) -> tuple[int, ...]:
    return (*x.shape[:axes], *[1] * (x.dim() - axes))


class DropFeatures(Perturb):
    """Dropout of whole channels or samples. The mask is small, so backward draws it again from the seed."""

    name = "drop_features"

    def obstacle(self, call: Call, t: Noised) -> str | None:
        fits = call.settings.kind in MASKED and 0 < call.settings.axes <= t.x.dim()
        return None if fits else "the input has too few axes, or the noise is not a mask"

    def prepare(self, call: Call, like: Noised, out: Output) -> Launch:
        noise, apply = call.settings, _masker(call.backend, call.settings, like.x)
        decisions = empty(Spec((math.prod(like.x.shape[: noise.axes]),), torch.uint8), "meta")
        fill = route.kernels(call.backend, "masking").prepare_draw(terms(*noise[:2]).threshold, decisions)
        size = len(decisions)

        def launch(t: Noised, out: Output) -> None:
            fill(kept := t.x.new_empty(size, dtype=torch.uint8), t.seed)
            apply(t.x, out.y, kept, None)

        return launch

    def preferred(self, call: Call, t: Noised) -> route.Route | None:
        return route.for_shared_mask(t.x, call.settings.axes, call.settings.kind)

    def prepare_reference(self, call: Call, t: Noised) -> Callable[[Noised], Tensor]:
        """Torch multiplies by the mask on inputs of up to a few megabytes. That is common, so the draw is prepared."""
        (kind, p, axes, _), device = call.settings, t.x.device
        if call.backend != "numba" or t.seed is not None or route.intercepted() or not self.preferred(call, t):
            return super().prepare_reference(call, t)
        ones = torch.ones(shape := _decisions(t.x, axes), dtype=t.x.dtype, device=device)
        example = Noised(ones, empty(SEED, device))
        draw = Launcher(perturb_op, Call(Noise(kind, p), call.backend, shape, ones.stride()), example).run
        return internals.uncompiled(lambda t: t[0] * draw((ones, plain_seed(device)))[0])

    def reference(self, call: Call, t: Noised) -> Tensor:
        x, (kind, p, axes, _) = t.x, call.settings
        if call.backend == "torch" and kind == "alpha_dropout":
            return torch.feature_alpha_dropout(x, p, True)
        if call.backend == "torch":
            return (
                torch.feature_dropout(x, p, True)
                if axes == 2
                else torch.feature_dropout(x.unsqueeze(0), p, True).squeeze(0)
            )
        shape = _decisions(x, axes)
        return applied(call.settings, x, call.backend, Spec(shape, x.dtype, strides_for(shape)), self.seed(t))


features_op = DropFeatures()


def drop_features(
    x: Tensor, axes: int, kind: str, p: float, inplace: bool = False, generator: Generator | None = None
) -> Tensor:
    """Dropout or alpha dropout with a decision for each index into x's first one or two axes."""
    return perturb(x, kind, p, inplace, generator, features_op, axes)


def path_factors(x: Tensor, p: float) -> Tensor:
    """What `drop_features(x, 1, "dropout", p)` would multiply each sample by, in at least float32."""
    noise, ones = Noise("dropout", p, 1), x.new_ones(x.shape[:1], dtype=torch.promote_types(x.dtype, torch.float32))
    backend = features_op.bound_call(Call(noise, route.requested), Noised(x)).backend
    if internals.may_be_checkpointed():
        recomputation.check_draw(backend, x.device)
    return features_op.reference(Call(noise, backend), Noised(ones))


class Blocks(NamedTuple):
    p: float
    block: int  # the side of a square, before it is shrunk to fit the maps


class Masked(NamedTuple):
    x: Tensor
    kept: Tensor | None = None  # a byte per element, flat but in the order of the Call's strides
    survivors: Tensor | None = None  # how many of those are 1


class DrawnBlocks(NamedTuple):
    y: Tensor
    kept: Tensor
    survivors: Tensor


def _corner_rate(p: float, height: int, width: int, block: int) -> float:
    """The probability of a square at each position where it fits, such that squares that do not overlap cover the share
    p of the map.
    """
    return p * height * width / (block**2 * (height - block + 1) * (width - block + 1))


def _without_blocks(x: Tensor, corners: Tensor, block: int) -> Tensor:
    return _rescaled(x, F.max_pool2d(F.pad(corners.float(), [block - 1] * 4), block, 1) == 0)


def _rescaled(x: Tensor, kept: Tensor) -> Tensor:
    wide = torch.promote_types(x.dtype, torch.float32)
    return (x * (kept * (x.numel() / kept.sum().clamp(min=1).to(wide)))).to(x.dtype)


def torch_blocks(x: Tensor, p: float, block: int) -> Tensor:
    """DropBlock from torch's own random numbers. `block` has to fit the maps. FX can trace this function."""
    height, width = x.size(2), x.size(3)
    places = [x.size(0), x.size(1), height - block + 1, width - block + 1]
    corners = torch.rand(places, dtype=torch.float32, device=x.device) < _corner_rate(p, height, width, block)
    return _without_blocks(x, corners, block)


def _mask_specs(call: Call) -> tuple[Spec, Spec]:
    return Spec((math.prod(call.shape or ()),), torch.uint8), Spec((), torch.int64)


class ApplyBlocks(Op):
    """DropBlock with a given mask. The gradient is the same op with the same mask."""

    name, Settings, Inputs, Outputs, overwrites = "apply_blocks", Blocks, Masked, Output, True

    def expects(self, call: Call, t: Any) -> Any:
        return call.like(t.x.dtype), *_mask_specs(call)

    def outputs(self, call: Call, t: Any) -> Any:
        return (call.like(t.x.dtype),)

    def prepare(self, call: Call, like: Any, out: Any) -> Launch:
        apply = _masker(call.backend, Noise("dropout", call.settings.p, like.x.dim()), like.x, counted=True)
        return lambda t, out: apply(t.x, out.y, t.kept, t.survivors)

    def reference(self, call: Call, t: Any) -> Tensor:
        return _rescaled(t.x, t.kept.contiguous().as_strided(call.shape, call.strides) != 0)

    def saves(self, call: Call) -> Sequence[str]:
        return "kept", "survivors"

    def backward(self, call: Call, grad: Tensor, kept: Tensor, survivors: Tensor) -> Any:
        return self.Inputs(apply_blocks_op.run(call, Masked(grad, kept, survivors)))


class DropBlocks(ApplyBlocks):
    name, Inputs, Outputs = "drop_blocks", Noised, DrawnBlocks  # type: ignore[assignment]

    def obstacle(self, call: Call, t: Noised) -> str | None:
        return None if t.x.dim() == 4 and call.settings.block > 0 else "the input is not a batch of maps"

    def expects(self, call: Call, t: Noised) -> Any:
        return call.like(t.x.dtype), SEED

    def outputs(self, call: Call, t: Noised) -> Any:
        return call.like(t.x.dtype), *_mask_specs(call)

    def prepare(self, call: Call, like: Noised, out: DrawnBlocks) -> Launch:
        sides, apply = like.x.shape[2:], super().prepare(call, like, out)
        block = min(call.settings.block, *sides)
        threshold = terms("dropout", _corner_rate(call.settings.p, sides[0], sides[1], block)).threshold
        mask = empty(call.like(torch.uint8), "meta")
        fill = route.kernels(call.backend, "masking").prepare_blocks(block, threshold, mask)
        return lambda t, out: apply(Masked(t.x, out.kept, out.survivors.copy_(fill(out.kept, t.seed))), out)

    def reference(self, call: Call, t: Noised) -> Tensor:
        (batch, channels, height, width), p = t.x.shape, call.settings.p
        block = min(call.settings.block, height, width)
        if call.backend == "torch":
            return torch_blocks(t.x, p, block)
        places = (batch, channels, height - block + 1, width - block + 1)
        noise = Noise("dropout", float(_corner_rate(p, height, width, block)))
        corners = drawn(noise, 1, call.backend, Spec(places, torch.float32, strides_for(places)), self.seed(t)) == 0
        return _without_blocks(t.x, corners, block)


apply_blocks_op, drop_blocks_op = ApplyBlocks(), DropBlocks()


def drop_blocks(x: Tensor, p: float, block: int, generator: Generator | None = None) -> Tensor:
    """DropBlock over a batch of maps that is not empty."""
    return drop_blocks_op(Blocks(p, block), Noised(x), generator=generator)
