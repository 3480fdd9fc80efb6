"""MixUp and CutMix."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastreg import torch_internals as internals
from fastreg.ops import route
from fastreg.ops.augment import reference
from fastreg.ops.augment.image import OverImages
from fastreg.ops.call import Call, Spec, if_given
from fastreg.ops.draws import ordered
from fastreg.ops.layout import memory_format
from fastreg.ops.op import Launch


class Mixing(NamedTuple):
    """The inputs of `mix`, which the docstring of `fastreg_kernels.augment` describes."""

    x: Tensor
    shares: Tensor
    centres: Tensor | None


class Mixed(NamedTuple):
    y: Tensor
    kept: Tensor


class NoSettings(NamedTuple):
    pass


class Mix(OverImages):
    name, Settings, Inputs, Outputs, results = "mix", NoSettings, Mixing, Mixed, 2

    def expects(self, call: Call, t: Mixing) -> Any:
        y, kept = self.outputs(call, t)
        return y, kept, if_given(t.centres, Spec((t.x.shape[0], 2), kept.dtype))

    def outputs(self, call: Call, t: Mixing) -> Any:
        shares = Spec(t.x.shape[:1], torch.promote_types(t.x.dtype, torch.float32))
        return self.result(call, tuple(t.x.shape), t.x.dtype), shares

    def prepare(self, call: Call, like: Mixing, out: Mixed) -> Launch:
        kernel = route.kernels(call.backend, "augment").mix
        return lambda t, out: kernel(*t, *out)

    def reference(self, call: Call, t: Mixing) -> tuple[Tensor, Tensor]:
        y, kept = reference.mix(*t)
        return y.contiguous(memory_format=memory_format(t.x)), kept


mix_op = Mix()


def mix(x: Tensor, shares: Tensor, centres: Tensor | None) -> tuple[Tensor, Tensor]:
    """Mixes each image with the one before it. Returns the images, and the share of its own that each one keeps."""
    return mix_op(NoSettings(), Mixing(x, shares, centres))


def _draw_mixes(count: int, alphas: list[float], cut_p: float, p: float, device: torch.device) -> Tensor:
    def filled(value: float) -> Tensor:
        return torch.full((2, count), value, dtype=torch.float32, device=device)

    # Beta(alpha, alpha) is G / (G + G') for two gammas. G(alpha) = G(alpha + 1) U^(1 / alpha) would underflow for a
    # small alpha, so it is kept as a logarithm.
    if len(alphas) == 1:
        logs = internals.standard_gamma(filled(alphas[0] + 1)).log_()
        logs.sub_(torch.empty_like(logs).exponential_(), alpha=1 / alphas[0])
    else:
        blends = torch.rand((), dtype=torch.float32, device=device) >= cut_p
        alpha = filled(alphas[1]).masked_fill_(blends, alphas[0])
        logs = internals.standard_gamma(alpha + 1).log_()
        logs.sub_(torch.empty_like(logs).exponential_() / alpha)
    uniforms = torch.rand(count, 3, dtype=torch.float32, device=device)
    shares = torch.where(uniforms[:, 0] < p, (logs[0] - logs[1]).sigmoid_(), 1)
    centres = uniforms[:, 1:] if len(alphas) == 1 else uniforms[:, 1:].masked_fill(blends, -1)
    return torch.cat((shares[:, None], centres), 1)


# Draws a row for each image: the share that it keeps (1 if it is not mixed), and the row and column of its CutMix box's
# centre. Two alphas are MixUp's and CutMix's, and the whole batch takes CutMix with probability `cut_p`. Otherwise its
# centres are negative, which tells the kernel to blend.
draw_mixes = ordered(
    "draw_mixes",
    "SymInt count, float[] alphas, float cut_p, float p, Device device",
    _draw_mixes,
    lambda count, alphas, cut_p, p, device: torch.empty(count, 3, dtype=torch.float32, device=device),
)
