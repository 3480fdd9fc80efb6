"""What `fastreg check` runs: each kernel on a device, beside float64 on the CPU with the same random numbers.

The list is short because each entry compiles a kernel or two. Between them they take every step, dtype and layout.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastreg.augment import ImageAugment
from fastreg.augment.stages import Images, plan_stages
from fastreg.ops import dispatch, masking, penalty
from fastreg.ops.augment import mix
from fastreg.ops.augment import reference as augment_reference
from fastreg.ops.chain import Chain, NormState, reference, run_chain
from fastreg.ops.dropout import perturb
from fastreg.tools import stream
from fastreg_kernels.augment import DRAWS
from fastreg_kernels.noise import GAUSSIAN, MASKED, terms

# Relative to the largest expected value. The halves allow one truncation.
TOLERANCE = {torch.float64: 1e-11, torch.float32: 1e-5, torch.bfloat16: 2**-7, torch.float16: 2**-10}
_NORMALS_TOLERANCE = 2e-4  # the logarithm of a float32 uniform near 1 has few good digits
_WARP_TOLERANCE = 1e-4  # a float32 position, on an image with steep edges

SHAPE = (9, 20, 15, 23)  # ragged against every vector width, and enough for several threads or programs
_LAST = torch.channels_last

Function = Callable[..., Sequence[Tensor]]


class Probe(NamedTuple):
    """`run(*inputs)` on a device has to give what `expect(seed, *inputs)` gives in float64, and the same gradients."""

    inputs: Callable[[], Sequence[Tensor]]
    run: Function
    expect: Function
    tolerance: float


def _maps(dtype: torch.dtype = torch.float32, layout: torch.memory_format = torch.contiguous_format) -> Tensor:
    return (3 * torch.randn(SHAPE) + 1).to(dtype, memory_format=layout).requires_grad_()


def _perturbed(seed: int, strides: Sequence[int], x: Tensor, kind: str, amount: float) -> Tensor:
    scale, threshold, kept_shift, dropped_shift = terms(kind, amount)
    if kind in GAUSSIAN:
        z = scale * stream.normals(seed, x.numel()).as_strided(x.shape, strides)
        return x + z if kind == "gaussian_noise" else x * (1 + z)
    kept = stream.kept(seed, x.numel(), threshold).as_strided(x.shape, strides)
    return torch.where(kept, x * scale + kept_shift, dropped_shift)


def _tolerance(dtype: torch.dtype, noise: str) -> float:
    return max(TOLERANCE[dtype], _NORMALS_TOLERANCE * (noise in GAUSSIAN))


def _noise(kind: str, dtype: torch.dtype = torch.float32) -> Probe:
    return Probe(
        lambda: [_maps(dtype)],
        lambda x: [perturb(x, kind, 0.3)],
        lambda seed, x: [_perturbed(seed, x.stride(), x, kind, 0.3)],
        _tolerance(dtype, kind),
    )


def _chain(chain: Chain, dtype: torch.dtype, layout: torch.memory_format = torch.contiguous_format) -> Probe:
    def inputs() -> list[Tensor]:
        tensors = [_maps(dtype, layout) for _ in range(1 + chain.residual)]
        if chain.norm:
            weight, bias, mean, var = torch.randn(4, SHAPE[1], dtype=torch.promote_types(dtype, torch.float32)).unbind()
            tensors += [weight.requires_grad_(), bias.requires_grad_(), mean, var.exp(), torch.tensor(3)]
        return tensors

    def call(run: Callable[..., Tensor], x: Tensor, *rest: Tensor) -> list[Tensor]:
        state = rest[chain.residual :]
        return [run(chain, x, rest[0] if chain.residual else None, NormState(*state)), *state[2:]]

    def expect(seed: int, x: Tensor, *rest: Tensor) -> list[Tensor]:
        return call(functools.partial(reference.run, perturb=functools.partial(_perturbed, seed, x.stride())), x, *rest)

    return Probe(inputs, functools.partial(call, run_chain), expect, _tolerance(dtype, chain.noise))


def _channel_dropout(layout: torch.memory_format) -> Probe:
    def expect(seed: int, x: Tensor) -> list[Tensor]:
        return [x * _perturbed(seed, (SHAPE[1], 1, 1, 1), x.new_ones(*SHAPE[:2], 1, 1), "dropout", 0.3)]

    return Probe(
        lambda: [_maps(layout=layout)],
        lambda x: [masking.drop_features(x, 2, "dropout", 0.3)],
        expect,
        TOLERANCE[torch.float32],
    )


def _drop_block(p: float = 0.2, block: int = 3) -> Probe:
    def expect(seed: int, x: Tensor) -> list[Tensor]:
        places = (*SHAPE[:2], SHAPE[2] - block + 1, SHAPE[3] - block + 1)
        rate = p * SHAPE[2] * SHAPE[3] / (block**2 * places[2] * places[3])
        corners = ~stream.kept(seed, math.prod(places), terms("dropout", rate).threshold).view(places)
        kept = F.max_pool2d(F.pad(corners.double(), [block - 1] * 4), block, 1) == 0
        return [x * kept * x.numel() / kept.sum()]

    return Probe(lambda: [_maps()], lambda x: [masking.drop_blocks(x, p, block)], expect, TOLERANCE[torch.float32])


def _weights() -> list[Tensor]:
    return [_maps(), torch.randn(7, 3, requires_grad=True)]


def _shrink(*weights: Tensor) -> Sequence[Tensor]:
    penalty.shrink(weights, 0.5)
    return weights


def _augment() -> Probe:
    augment = ImageAugment(
        40,
        width_shift_range=0.1,
        shear_range=10,
        zoom_range=0.2,
        horizontal_flip=True,
        brightness_range=(0.7, 1.3),
        contrast_range=(0.7, 1.3),
        saturation_range=(0.7, 1.3),
        rescale=1 / 255,
    )

    def expect(seed: int, x: Tensor) -> list[Tensor]:
        uniforms = (stream.words(seed, len(x) * DRAWS) >> 8).view(-1, DRAWS).double() / 2**24
        stage = plan_stages(augment, Images.like(x), True).main
        return [augment_reference.augment(stage.plan, stage.table, x, None, None, uniforms, stage.size)]

    return Probe(
        lambda: [torch.randint(256, (9, 3, *SHAPE[2:]), dtype=torch.uint8)],
        lambda x: [augment(x)],
        expect,
        _WARP_TOLERANCE,
    )


def _mix(cuts: bool) -> Probe:
    return Probe(
        lambda: [_maps().detach(), torch.rand(SHAPE[0]), *[torch.rand(SHAPE[0], 2)] * cuts],
        lambda x, shares, centres=None: mix(x, shares, centres),
        lambda _, x, shares, centres=None: augment_reference.mix(x, shares, centres),
        TOLERANCE[torch.float32],
    )


PROBES = {
    **{kind.replace("_", " "): _noise(kind) for kind in (*MASKED, *GAUSSIAN)},
    "dropout, bfloat16": _noise("dropout", torch.bfloat16),
    "channel dropout": _channel_dropout(torch.contiguous_format),
    "channel dropout, channels last": _channel_dropout(_LAST),
    "drop block": _drop_block(),
    "penalty": Probe(
        _weights,
        lambda *weights: [penalty.penalty(weights, 0.1, 0.2)],
        lambda _, *weights: [penalty.reference(weights, 0.1, 0.2)],
        TOLERANCE[torch.float32],
    ),
    "proximal L1": Probe(
        lambda: [weight.detach() for weight in _weights()],
        _shrink,
        lambda _, *weights: [F.softshrink(weight, 0.5) for weight in weights],
        TOLERANCE[torch.float32],
    ),
    "image augmentation": _augment(),
    "MixUp": _mix(False),
    "CutMix": _mix(True),
    "norm": _chain(Chain(norm="batch"), torch.float32),
    "norm, channels last, bfloat16": _chain(Chain(norm="batch"), torch.bfloat16, _LAST),
    "norm > add > relu, float64": _chain(Chain(norm="batch", residual=True, post="relu"), torch.float64),
    "relu > norm > pool, channels last": _chain(Chain("relu", "batch", window=2, ceil_mode=True), torch.float32, _LAST),
    "relu > dropout > pool": _chain(Chain("relu", noise="dropout", amount=0.3, window=2), torch.float32),
    "norm > relu6 > 3x3 pool, float16": _chain(Chain(norm="batch", post="relu6", window=3, padding=1), torch.float16),
    "silu > frozen norm > gelu > noise": _chain(
        Chain("silu", "running", post="gelu", noise="gaussian_noise", amount=0.3), torch.float32
    ),
    "leaky relu > frozen norm > hardswish, channels last": _chain(
        Chain("leaky_relu", "running", post="hardswish", pre_slope=0.1), torch.float32, _LAST
    ),
}


def _with_gradients(outputs: Sequence[Tensor], inputs: Sequence[Tensor], grad: Tensor) -> list[Tensor]:
    tracked = [tensor for tensor in inputs if tensor.requires_grad]
    return [*outputs, *(torch.autograd.grad(outputs[0], tracked, grad.to(outputs[0])) if tracked else ())]


def largest_error(probe: Probe, device: torch.device) -> float:
    """Over the outputs and gradients, each relative to its largest value; NaN if the kernel gave one. Seeds torch."""
    torch.manual_seed(0)
    inputs = probe.inputs()
    ours = [t.detach().to(device, copy=True).requires_grad_(t.requires_grad) for t in inputs]
    dtypes = [torch.float64 if t.is_floating_point() else t.dtype for t in inputs]
    exact = [t.detach().to(d, copy=True).requires_grad_(t.requires_grad) for t, d in zip(inputs, dtypes, strict=True)]
    torch.manual_seed(1)
    seed = int(dispatch.draw_seed(ours[0]))
    torch.manual_seed(1)
    outputs = probe.run(*ours)
    grad = torch.randn(outputs[0].shape).to(outputs[0].dtype)
    pairs = zip(
        _with_gradients(outputs, ours, grad), _with_gradients(probe.expect(seed, *exact), exact, grad), strict=True
    )
    errors = [(actual.cpu().double() - wanted).abs().max() / wanted.abs().max() for actual, wanted in pairs]
    return float(torch.stack(errors).detach().max())
