"""Every op and chain, once. `fastreg check`, `fastreg bench`, the sweep, the scaling profile and the GPU's proofs and
benchmarks all take their cases from here."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from fastreg.tools.libraries import GATHERING, Call, Library
from fastreg.tools.stream import NOISES

Shape = tuple[int, ...]
LAYOUTS = ("contiguous", "channels_last")
VIEWS = ("channel slice", "every other column")


class Case(NamedTuple):
    """An op on one input."""

    op: str  # a key of CATALOGUE
    shape: Shape
    layout: str = "contiguous"  # one of LAYOUTS or VIEWS
    mode: str = "training"  # or "frozen", with running statistics; "no_grad" and "eval" have no backward pass
    dtype: str = "float32"
    way: str = "module"  # or "function", "converted", "backend" or "inductor"
    rate: float = 0.2  # of dropout; an op's other numbers follow from it, so a new rate changes them all
    block: int = 3  # the side of DropBlock's squares
    ceil_mode: bool = False  # of a 2×2 pool

    def __str__(self) -> str:
        return " ".join((self.op, "x".join(map(str, self.shape)), self.layout, self.mode, self.dtype, self.way))

    @property
    def entry(self) -> "Entry":
        return CATALOGUE[self.op]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * getattr(torch, self.dtype).itemsize

    @property
    def tracked(self) -> bool:
        return self.mode in ("training", "frozen")


class Shapes(NamedTuple):
    """The inputs of a family of ops. The first axis is the batch."""

    check: Shape  # ragged against every vector width, and enough for several threads or programs
    bench: Sequence[Shape]
    sizes: Sequence[Shape]  # the sweep's tiny, small, medium and large one
    unusual: Sequence[Shape]  # the sweep's others
    sample: Shape  # of 409,600 elements, without the batch: the scaling profile's
    gpu: Shape  # of about 100 MB in a half type
    layouts: Sequence[str] = LAYOUTS


MAPS = Shapes(
    check=(9, 20, 15, 23),
    bench=((32, 163, 7, 7), (128, 32, 28, 28), (32, 131, 56, 56)),  # in float32: 1, 13 and 53 MB
    sizes=((4, 4, 4, 4), (8, 17, 7, 7), (16, 40, 21, 21), (24, 48, 60, 60)),
    unusual=(
        *((16, 16), (16, 64, 8, 8)),
        *((32, 1, 100, 100), (16, 3, 100, 100), (16, 17, 40, 40), (4, 4096, 7, 7)),  # channels
        *((1, 3, 500, 500), (1, 512, 7, 7), (2, 1000, 14, 14)),  # batch
        *((2, 4096, 1, 1), (128, 4096, 1, 1), (256, 320, 2, 2)),  # maps
        *((300, 1000), (100_003, 3), (30_011, 17), (500_009, 1), (2, 200_000)),  # (N, C)
        *((32, 50, 333), (3000, 64, 3), (1, 3, 200_003)),  # (N, C, L)
        *((2, 17, 20, 21, 22), (4, 3, 16, 50, 50)),  # volumes
    ),
    sample=(64, 80, 80),
    gpu=(256, 64, 56, 56),
)
# Those of MobileNets and EfficientNets. In float32: 2, 6, 14 and 38 MB.
_EXPANDED_MAPS = MAPS._replace(bench=((24, 1152, 4, 4), (24, 240, 16, 16), (24, 144, 32, 32), (24, 96, 64, 64)))
# Those of diffusion models, of U-Nets in 2-D and in 3-D, and of speech models. In float32: 1 to 67 MB.
_LATENTS = MAPS._replace(bench=((8, 1280, 8, 8), (8, 320, 32, 32), (2, 128, 128, 128), (1, 128, 256, 256)))
_SLICES = MAPS._replace(bench=((12, 256, 16, 16), (1, 64, 256, 256), (12, 64, 128, 128)))
_VOLUMES = MAPS._replace(bench=((2, 320, 8, 8, 8), (1, 32, 48, 56, 40), (2, 32, 64, 64, 64)))
_SPECTRA = MAPS._replace(bench=((32, 256, 200), (16, 32, 40, 250), (24, 64, 40, 200)))
# Batch, length, width.
TOKENS = Shapes(
    check=(3, 37, 83),
    bench=((32, 256, 128), (16, 256, 384), (8, 512, 768), (1, 2048, 4096)),  # in float32: 4, 6, 13 and 34 MB
    sizes=((2, 4, 16), (4, 19, 72), (8, 128, 256), (8, 512, 768)),
    unusual=((30_011, 17), (1, 4096), (2, 200_000), (16, 28, 28, 96)),
    sample=(400, 1024),
    gpu=(16, 2048, 1536),
    layouts=LAYOUTS[:1],
)
# Batch, heads, length, head size. Each of the benchmark's has six to eight million scores.
HEADS = Shapes(
    check=(2, 3, 141, 20),
    bench=(
        *((32, 12, 128, 64), (32, 12, 128, 128), (16, 8, 256, 16), (8, 12, 256, 32)),
        *((4, 6, 512, 128), (1, 8, 1024, 64), (1, 2, 2048, 32)),
    ),
    sizes=((1, 2, 8, 8), (2, 4, 48, 16), (4, 8, 128, 32), (2, 12, 512, 64)),
    unusual=((512, 4, 9, 16), (64, 3, 49, 32), (3, 5, 197, 88), (1, 1, 1500, 200), (2, 2, 77, 1000)),
    sample=(25, 256, 64),
    gpu=(32, 16, 1024, 96),
    layouts=LAYOUTS[:1],
)


class Bench(NamedTuple):
    """An op's group in `fastreg bench`."""

    passes: tuple[int, int]  # how often, at the least, a step reads or writes as much as an input, and as the output
    mean: float | None = None  # the targets against the best peer
    worst: float | None = None
    name: str = ""  # where these differ from the op's
    title: str = ""
    rate: float = 0.2
    rivals: Mapping[str, Library] = {}  # further ways to write it in eager torch


class Entry(NamedTuple):
    title: str  # its layers in order, as `_layer` knows them. A lone one may take several inputs and return a tuple
    function: Callable[[Library, Any], Callable[..., Any]] | None = None  # the functional form of a lone layer
    inputs: Callable[[Case], Sequence[Shape]] = lambda case: [case.shape]
    shapes: Shapes = MAPS
    fits: Callable[[Shape], bool] = lambda shape: True
    by_channel: bool = True  # whether each channel can be checked alone
    requires: Sequence[str] = ()  # the packages of stock's side
    # Where it is run.
    checks: Mapping[str, Mapping[str, Any]] = {}  # `fastreg check`: by name, a Case's fields. Each compiles a kernel
    error: float = 0  # what such a check allows, where that is more than its dtype's rounding
    roundings: int = 1  # how many of those it allows in a half type
    bench: Bench | None = None
    ways: Sequence[str] = ("module",)  # the sweep's, besides the function
    moved: float = 0  # the scaling profile: the bytes that a step's kernels read and write, in units of the input's
    launches: int = 0  # the GPU's proofs: those of a step
    cpu_only: bool = False

    def layers(self, nn: Library, case: Case) -> list[Module]:
        names = [self.title] if self.title in _LAYERS else self.title.split(" → ")
        faster_apart = names[0] == "GroupNorm"  # torch's in-place SiLU copies its input for backward
        return [_layer(name, nn, case, inplace=index > 0 and not faster_apart) for index, name in enumerate(names)]


def _layer(name: str, nn: Library, case: Case, inplace: bool) -> Module:
    if name in _LAYERS:
        return _LAYERS[name](nn, case)
    if name in NOISES:
        return getattr(nn, name)(case.rate)
    return getattr(nn, name)(inplace) if name in ("ReLU", "SiLU") else getattr(nn, name)()


def _with_weights(layer: Any, case: Case) -> Module:
    """Each channel gets a weight and a bias of its own."""
    with torch.no_grad():
        layer.weight.copy_(torch.linspace(0.5, 1.5, case.shape[1]))
        layer.bias.copy_(torch.linspace(0.3, -0.3, case.shape[1]))
    return layer.to(torch.promote_types(getattr(torch, case.dtype), torch.float32))


def _norm(nn: Library, case: Case, name: str = "BatchNorm") -> Module:
    """At the usual rate, momentum and eps are torch's."""
    kind = getattr(nn, f"{name}{max(len(case.shape) - 2, 1)}d")
    return _with_weights(kind(case.shape[1], case.rate / 2e4, case.rate / 2, affine=True), case)


def _has_spread(shape: Shape) -> bool:
    """Whether `_group_norm`'s groups have several values. With one, the gradient is zero and has no relative error."""
    return math.prod(shape[1:]) > math.gcd(shape[1], 32)


def _group_norm(nn: Library, case: Case) -> Module:
    """Torch's takes float32 parameters beside halves only on a CPU."""
    layer = nn.GroupNorm(math.gcd(case.shape[1], 32), case.shape[1], case.rate / 2e4)
    return _with_weights(layer, case).to(getattr(torch, case.dtype))


def _masked_norm(nn: Library, case: Case) -> Module:
    """Along the last axis, the samples keep from all of their positions down to half."""
    samples, _, *sides = case.shape
    lengths = torch.linspace(sides[-1], sides[-1] / 2, samples).view(-1, *[1] * len(sides))
    return nn.MaskedNormRelu(_norm(nn, case), (torch.arange(sides[-1]) < lengths).expand(-1, *sides).contiguous())


def _row_norm(name: str, nn: Library, case: Case) -> Module:
    layer = getattr(nn, name)(case.shape[-1], case.rate / 2e4)
    with torch.no_grad():
        for parameter, ends in zip(layer.parameters(), ((0.5, 1.5), (0.3, -0.3)), strict=False):
            parameter.copy_(torch.linspace(*ends, case.shape[-1]))
    return layer.to(getattr(torch, case.dtype))


def _dropout_add_norm(nn: Library, case: Case) -> Module:
    return nn.DropoutAddNorm(nn.Dropout(case.rate), _row_norm("LayerNorm", nn, case))


def _depthwise(size: int, stride: int, nn: Library, case: Case) -> Module:
    """Each library's has the same filters."""
    channels = case.shape[1]
    layer = nn.Conv2d(channels, channels, size, stride, size // 2, groups=channels, bias=False)
    with torch.no_grad():
        layer.weight.copy_(torch.arange(layer.weight.numel()).square().cos().view_as(layer.weight) / size)
    return layer.to(getattr(torch, case.dtype))


def _norm_function(name: str, *arguments: str) -> Callable[[Library, Any], Callable[..., Any]]:
    """With the layer's attributes of these names, its weight and its eps."""
    return lambda nn, layer: partial(
        getattr(nn.functional, name), **{each: getattr(layer, each) for each in (*arguments, "weight", "eps")}
    )


def _dropout_function(name: str) -> Callable[[Library, Any], Callable[..., Any]]:
    """{} stands for the "2d" of the layer's name."""
    return lambda nn, layer: partial(
        getattr(nn.functional, name.format(type(layer).__name__[-2:])), p=layer.p, training=layer.training
    )


def _penalty(nn: Library, case: Case) -> Module:
    penalty, rate = nn.penalty, case.rate / 2e5  # small enough for float16
    return Call(lambda *weights: penalty(weights, rate, 2 * rate))


def _mixer(name: str, nn: Library, case: Case) -> Module:
    mix = getattr(nn, name)(case.shape[0], 5 * case.rate)
    return Call(lambda x: mix(x, torch.arange(len(x), device=x.device)))  # each image is a class of its own


def _recolouring_warp(nn: Library, case: Case) -> Module:
    colours = dict.fromkeys(("brightness_range", "contrast_range", "saturation_range"), (0.7, 1.3))
    warp = {"width_shift_range": 0.1, "shear_range": 10, "zoom_range": 0.2, "horizontal_flip": True}
    return nn.ImageAugment(40, **warp, **colours, rescale=1 / 255)


# The layers that take more than their name and a rate. bench/groups/augment.py has the peers of the last four.
_LAYERS: dict[str, Callable[[Library, Case], Module]] = {
    "BatchNorm": _norm,
    "BatchNorm → + → ReLU": lambda nn, case: nn.NormAddRelu(_norm(nn, case)),
    "masked BatchNorm → ReLU": _masked_norm,
    "GroupNorm": _group_norm,
    "InstanceNorm": partial(_norm, name="InstanceNorm"),
    "LayerNorm": partial(_row_norm, "LayerNorm"),
    "RMSNorm": partial(_row_norm, "RMSNorm"),
    "Dropout → + → LayerNorm": _dropout_add_norm,
    "attention": lambda nn, case: nn.Attention(case.rate),
    "BatchNorm → DropPath → + → ReLU": lambda nn, case: nn.NormAddRelu(_norm(nn, case), nn.DropPath(case.rate)),
    "pool 2": lambda nn, case: nn.MaxPool2d(2, ceil_mode=case.ceil_mode),
    "pool 3": lambda nn, case: nn.MaxPool2d(3, 2, 1),
    "depthwise 3": partial(_depthwise, 3, 1),
    "depthwise 5, stride 2": partial(_depthwise, 5, 2),
    "LeakyReLU": lambda nn, case: nn.LeakyReLU(case.rate / 2),
    "PReLU": lambda nn, case: nn.PReLU(dtype=getattr(torch, case.dtype)),
    "Dropout2d": lambda nn, case: getattr(nn, f"Dropout{len(case.shape) - 2}d")(case.rate),
    "DropBlock2d": lambda nn, case: nn.DropBlock2d(case.rate / 2, case.block),
    "penalty": _penalty,
    "proximal L1": lambda nn, case: Call(nn.shrunk),
    "ImageAugment": lambda nn, case: nn.ImageAugment(100 * case.rate, zoom_range=case.rate, horizontal_flip=True),
    "ImageAugment with colours": _recolouring_warp,
    "MixUp": partial(_mixer, "MixUp"),
    "CutMix": partial(_mixer, "CutMix"),
}


def _two_weights(case: Case) -> list[Shape]:
    return [case.shape, (7, 3)]


def _is_map(shape: Shape, side: int = 2) -> bool:
    return len(shape) == 4 and min(shape[2:]) >= side


def _has_planes(shape: Shape) -> bool:
    return math.prod(shape[2:]) > 1


_EVERY_WAY = ("module", "converted", "backend", "inductor")
_LAST, _FORWARD = {"layout": "channels_last"}, {"mode": "no_grad"}
_POOLED = 1 / 4 + 1 / 16  # the pooled values and their winners
_NORMALS_ERROR = 2e-4  # the logarithm of a float32 uniform near 1 has few good digits

CATALOGUE = {
    "batchnorm": Entry(
        "BatchNorm",
        _norm_function("batch_norm", "running_mean", "running_var", "bias", "training"),
        checks={"norm": {}, "norm, channels last, bfloat16": {**_LAST, "dtype": "bfloat16"}},
        bench=Bench((3, 2), 2, worst=1),
        ways=_EVERY_WAY,
        moved=8,
        launches=4,
    ),
    "bn_relu": Entry("BatchNorm → ReLU", bench=Bench((3, 2), 2.5), ways=_EVERY_WAY, moved=8, launches=4),
    "bn_silu": Entry("BatchNorm → SiLU", moved=8, launches=4),
    "bn_add_relu": Entry(
        "BatchNorm → + → ReLU",
        inputs=lambda case: [case.shape] * 2,
        checks={"norm > add > relu, float64": {"dtype": "float64"}},
        bench=Bench((5, 2), 2.5, title="BatchNorm → + residual → ReLU"),
        ways=("backend",),  # nothing else fuses an add
        launches=4,
    ),
    "bn_path_add_relu": Entry(
        "BatchNorm → DropPath → + → ReLU",
        inputs=lambda case: [case.shape] * 2,
        checks={"norm > drop path > add > relu, channels last": _LAST},
        ways=("backend",),
        launches=5,
    ),
    "bn_relu_dropout": Entry("BatchNorm → ReLU → Dropout", launches=4),
    "relu_bn_pool": Entry(
        "ReLU → BatchNorm → pool 2",
        fits=_is_map,
        checks={"relu > norm > pool, channels last": {**_LAST, "ceil_mode": True}},
        bench=Bench((3, 2), 4, title="ReLU → BatchNorm → 2×2 pool"),
        moved=5 + 3 * _POOLED,
        launches=4,
    ),
    "bn_relu_pool": Entry(
        "BatchNorm → ReLU → pool 2", bench=Bench((3, 2), 4, title="BatchNorm → ReLU → 2×2 pool"), ways=()
    ),
    "bn_relu_pool3": Entry(
        "BatchNorm → ReLU → pool 3",
        fits=_is_map,
        bench=Bench((3, 2), 4, title="BatchNorm → ReLU → 3×3 pool"),
        ways=_EVERY_WAY,
        moved=5 + 3 * _POOLED,
        launches=4,
    ),
    "bn_relu6_pool3": Entry(
        "BatchNorm → ReLU6 → pool 3", checks={"norm > relu6 > 3x3 pool, float16": {"dtype": "float16"}}, ways=()
    ),
    "silu_bn_gelu_noise": Entry(
        "SiLU → BatchNorm → GELU → GaussianNoise",
        checks={"silu > frozen norm > gelu > noise": {"mode": "frozen"}},
        error=_NORMALS_ERROR,
        ways=(),
    ),
    "leaky_bn_hardswish": Entry(
        "LeakyReLU → BatchNorm → Hardswish",
        checks={"leaky relu > frozen norm > hardswish, channels last": {**_LAST, "mode": "frozen"}},
        ways=(),
    ),
    "masked_bn_relu": Entry(
        "masked BatchNorm → ReLU",
        shapes=_SPECTRA,
        fits=_has_planes,
        by_channel=False,
        checks={"masked norm > relu": {}},
        bench=Bench((3, 2), 3, title="Masked BatchNorm → ReLU", rivals={"gathered": GATHERING}),
        ways=("module", "inductor"),  # no stock layer takes a mask
        moved=8,
        launches=4,
    ),
    "group_norm": Entry(
        "GroupNorm",
        _norm_function("group_norm", "num_groups", "bias"),
        fits=_has_spread,
        by_channel=False,
        ways=_EVERY_WAY,
    ),
    "instance_norm": Entry("InstanceNorm", _norm_function("instance_norm", "bias"), fits=_has_planes, by_channel=False),
    "gn_silu": Entry(
        "GroupNorm → SiLU",
        fits=_has_spread,
        shapes=_LATENTS,
        by_channel=False,
        checks={"group norm > silu": {}},
        bench=Bench((3, 2), 2, worst=1),
        ways=_EVERY_WAY,
        moved=8,
        launches=4,
    ),
    "gn_silu_dropout": Entry(
        "GroupNorm → SiLU → Dropout",
        shapes=_LATENTS,
        fits=_has_spread,
        by_channel=False,
        bench=Bench((3, 2), 6, rate=0.1),
        ways=_EVERY_WAY,
    ),
    "in_leaky": Entry(
        "InstanceNorm → LeakyReLU",
        shapes=_SLICES,
        fits=_has_planes,
        by_channel=False,
        checks={"instance norm > leaky relu, channels last": _LAST},
        bench=Bench((3, 2), 2.5, worst=1, title="InstanceNorm2d → LeakyReLU"),
        ways=_EVERY_WAY,
        moved=8,
        launches=4,
    ),
    "in_prelu": Entry(
        "InstanceNorm → PReLU",
        shapes=_SLICES,
        fits=_has_planes,
        by_channel=False,
        checks={"instance norm > prelu": {}},
        bench=Bench((3, 2), 2.5, worst=1, title="InstanceNorm2d → PReLU"),
        ways=_EVERY_WAY,
        cpu_only=True,
    ),
    "in_leaky_3d": Entry(
        "InstanceNorm → LeakyReLU",
        shapes=_VOLUMES,
        fits=_has_planes,
        by_channel=False,
        bench=Bench((3, 2), 2.5, worst=1, title="InstanceNorm3d → LeakyReLU"),
        ways=(),
    ),
    "depthwise3": Entry(
        "BatchNorm → ReLU6 → depthwise 3 → BatchNorm → ReLU6",
        shapes=_EXPANDED_MAPS,
        fits=partial(_is_map, side=3),
        by_channel=False,
        checks={"norm > relu6 > depthwise > norm > relu6, channels last": _LAST},
        bench=Bench((3, 2), 2, worst=1, title="BatchNorm → ReLU6 → 3×3 depthwise → BatchNorm → ReLU6"),
        ways=_EVERY_WAY,
        moved=14,
        cpu_only=True,
    ),
    "depthwise5": Entry(
        "BatchNorm → SiLU → depthwise 5, stride 2 → BatchNorm → SiLU",
        shapes=_EXPANDED_MAPS,
        fits=partial(_is_map, side=3),
        by_channel=False,
        checks={"norm > silu > strided depthwise > norm > silu": {}},
        bench=Bench((3, 2), 2, worst=1, title="BatchNorm → SiLU → 5×5 depthwise of stride 2 → BatchNorm → SiLU"),
        cpu_only=True,
    ),
    "relu_dropout": Entry("ReLU → Dropout"),
    "gelu_dropout": Entry("GELU → Dropout", launches=2),
    "relu_dropout_pool": Entry(
        "ReLU → Dropout → pool 2",
        fits=_is_map,
        checks={"relu > dropout > pool": {}},
        bench=Bench((2, 2), 15, title="ReLU → Dropout → 2×2 pool", rate=0.5),
        moved=2 + 2 * _POOLED,
        launches=2,
    ),
    "dropout": Entry(
        "Dropout",
        _dropout_function("dropout"),
        checks={"dropout": {}, "dropout, bfloat16": {"dtype": "bfloat16"}},
        bench=Bench((2, 2), 10),
        ways=_EVERY_WAY,
        moved=4,
        launches=2,
    ),
    "noise": Entry(
        "GaussianNoise",
        checks={"gaussian noise": {}},
        error=_NORMALS_ERROR,
        bench=Bench((1, 1), 8, rate=0.5),
        moved=2,
        launches=1,
    ),
    "alpha_dropout": Entry(
        "AlphaDropout",
        _dropout_function("alpha_dropout"),
        checks={"alpha dropout": {}},
        bench=Bench((2, 2), 5),
        moved=4,
    ),
    "gaussian_dropout": Entry(
        "GaussianDropout",
        checks={"gaussian dropout": {}},
        error=_NORMALS_ERROR,
        bench=Bench((2, 2), 5),
        moved=4,
    ),
    "drop_block": Entry(
        "DropBlock2d",
        fits=partial(_is_map, side=3),
        requires=["torchvision"],
        checks={"drop block": {}},
        bench=Bench((2, 2), 5, title="DropBlock2d, 5×5"),
        moved=5,
        launches=4,
    ),
    "channel_dropout": Entry(
        "Dropout2d",
        _dropout_function("dropout{}"),
        fits=lambda shape: len(shape) > 2,
        checks={"channel dropout": {}, "channel dropout, channels last": _LAST},
        bench=Bench((2, 2), worst=1, name="dropout2d"),
        ways=_EVERY_WAY,
        moved=4,
        launches=4,
    ),
    "feature_alpha_dropout": Entry("FeatureAlphaDropout", _dropout_function("feature_alpha_dropout")),
    "drop_path": Entry("DropPath", requires=["torchvision"], bench=Bench((2, 2), worst=1)),
    "attention": Entry(
        "attention",
        inputs=lambda case: [case.shape] * 3,
        shapes=HEADS,
        checks={"attention": {}, "attention, bfloat16": {"dtype": "bfloat16"}},
        roundings=3,  # backward subtracts a sum over the rounded output, as torch's tiled kernel does
        bench=Bench((0, 0), 5, worst=2.5, title="Attention with dropout", rate=0.1),
        ways=("module", "backend", "inductor"),
        moved=12,
        cpu_only=True,
    ),
    "layer_norm": Entry(
        "LayerNorm",
        _norm_function("layer_norm", "normalized_shape", "bias"),
        shapes=TOKENS,
        by_channel=False,
        bench=Bench((3, 2), 1.5),
        ways=_EVERY_WAY,
        moved=5,
    ),
    "rms_norm": Entry(
        "RMSNorm",
        _norm_function("rms_norm", "normalized_shape"),
        shapes=TOKENS,
        by_channel=False,
        checks={"rms norm": {}},
        bench=Bench((3, 2), 2),
        ways=_EVERY_WAY,
        moved=5,
    ),
    "dropout_add_layer_norm": Entry(
        "Dropout → + → LayerNorm",
        inputs=lambda case: [case.shape] * 2,
        shapes=TOKENS,
        by_channel=False,
        checks={"dropout > add > layer norm": {}},
        bench=Bench((6, 2), 6, title="Dropout → + residual → LayerNorm", rate=0.1),
        ways=("module", "backend", "inductor"),
        moved=8,
    ),
    "penalty": Entry("penalty", fits=lambda shape: math.prod(shape) < 2**26, by_channel=False, moved=3, launches=2),
    "joint_penalty": Entry("penalty", inputs=_two_weights, checks={"penalty": {}}, ways=()),
    "proximal_l1": Entry("proximal L1", inputs=_two_weights, checks={"proximal L1": _FORWARD}, ways=()),
    "warp": Entry("ImageAugment", ways=(), launches=1),
    "augment": Entry(
        "ImageAugment with colours",
        inputs=lambda case: [(case.shape[0], 3, *case.shape[2:])],
        checks={"image augmentation": {**_FORWARD, "dtype": "uint8"}},
        error=1e-4,  # a float32 position, on an image with steep edges
        ways=(),
    ),
    "mixup": Entry("MixUp", checks={"MixUp": _FORWARD}, ways=()),
    "cutmix": Entry("CutMix", checks={"CutMix": _FORWARD}, ways=(), launches=1),
}
