"""Small programs of fastreg's layers: how to draw one, and how to build it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

import fastreg
from fastreg import augment, nn
from fastreg.fusion.convert import installed
from fastreg.nn.standin import is_stand_in
from fastreg.ops.chain.reference import laid_out_like
from fastreg.tools.libraries import Call, attention_with
from fastreg_kernels.attention import noise_shape


def read_affine(layer, x):
    """Dropout and noise are y = a·x + b, so the outputs for zeros and for ones show what was drawn."""
    probe, state = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype), torch.get_rng_state()
    shift = layer(probe.fill_(0)).clone()
    torch.set_rng_state(state)
    factors = layer(probe.fill_(1)) - shift
    return lambda x: factors * x + shift


def read_by_replay(layer, x):
    """For what is not elementwise: the layer itself, eager and in float64, from the same random state."""
    state = torch.get_rng_state()

    def replay(x):
        torch.set_rng_state(state)
        return layer(x)

    return replay


def read_attention(layer, x):
    """The kernel's mask is dropout's, on rows that are padded to whole draws."""
    factors = nn.functional.dropout(torch.ones(noise_shape(x, x), dtype=x.dtype), 0.3)
    return lambda x: attention_with(factors, x / 2, x, x)


def read_dropout_add_norm(layer, x):
    factors = nn.functional.dropout(torch.ones(x.shape, dtype=x.dtype), 0.3)
    return lambda x: torch.nn.functional.layer_norm(factors * x + x.flip(-1), x.shape[-1:], eps=1).contiguous()


def self_attention(x):
    return nn.functional.scaled_dot_product_attention(x / 2, x, x, dropout_p=0.3)


def dropout_add_norm(x):
    return nn.functional.dropout_add_layer_norm(x, x.flip(-1), None, None, 0.3, eps=1)


class Op(NamedTuple):
    make: Callable  # from the input's shape to a layer
    ranks: tuple = (2, 3, 4, 5)
    read: Callable | None = None  # of a random layer: from (layer, x) to the function that its next call computes
    roughness: int = 1  # by how much its own arithmetic magnifies float32's rounding


class Mixed(torch.nn.Module):
    """A mixer whose labels are added to its images, so that one tensor shows both."""

    def __init__(self, mixer):
        super().__init__()
        self.mixer = mixer

    def forward(self, x):
        images, labels = self.mixer(x, torch.arange(x.shape[0]) % 3)
        return images + labels[:, 0, None, None, None].to(images.dtype)


def batch_norm(shape, **options):
    return (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)[max(len(shape) - 3, 0)](shape[1], **options)


def instance_norm(shape, **options):
    return (nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)[len(shape) - 3](shape[1], **options)


class Masked(torch.nn.Module):
    """A BatchNorm that leaves out every third position. Torch's own gets the others alone."""

    def __init__(self, norm):
        super().__init__()
        self.norm = norm

    def forward(self, x):
        rows = x.movedim(1, -1)
        positions = torch.arange(math.prod(rows.shape[:-1]), device=x.device)
        if is_stand_in(type(self.norm)) or installed(self.norm):
            return self.norm(x, (positions % 3 != 1).view(rows.shape[:-1]))
        kept = (3 * positions[: (2 * len(positions) + 1) // 3] + 1) // 2
        y = self.norm(rows.reshape(-1, x.shape[1])[kept].view(-1, x.shape[1], *[1] * (x.dim() - 2))).flatten(1)
        y = y.new_zeros(len(positions), x.shape[1]).index_copy(0, kept, y).view(rows.shape).movedim(-1, 1)
        return laid_out_like(x, y)


class Excite(torch.nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.conv = torch.nn.Conv2d(channels, channels, 1)

    def forward(self, x):
        return x * self.conv(x.mean((2, 3), keepdim=True)).sigmoid()


def channel_dropout(shape, inplace=False):
    return (nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)[len(shape) - 3](0.3, inplace)


GEOMETRY = {"rotation_range": 30, "zoom_range": 0.2, "width_shift_range": 0.1, "horizontal_flip": True}
COLOUR = {"brightness_range": (0.6, 1.4), "value_range": (-255, 255), "erase_p": 0.5, "noise_std": 0.3}

# A name that ends in "_" works in place. Only pools change the shape.
NOISE = {
    "dropout": Op(lambda _: nn.Dropout(0.3), read=read_affine),
    "dropout_": Op(lambda _: nn.Dropout(0.3, True), read=read_affine),
    "dropout in eval": Op(lambda _: nn.Dropout(0.3).eval()),
    "alpha dropout": Op(lambda _: nn.AlphaDropout(0.3), read=read_affine),
    "gaussian dropout": Op(lambda _: nn.GaussianDropout(0.3), read=read_affine),
    "gaussian noise": Op(lambda _: nn.GaussianNoise(0.5), read=read_affine),
    "channel dropout": Op(channel_dropout, (3, 4, 5), read_affine),
    "channel dropout_": Op(lambda shape: channel_dropout(shape, True), (3, 4, 5), read_affine),
    "feature alpha dropout": Op(lambda _: nn.FeatureAlphaDropout(0.3), read=read_affine),
    "drop path": Op(lambda _: nn.DropPath(0.3), read=read_affine),
    "drop block": Op(lambda _: nn.DropBlock2d(0.3, 2), (4,), read_affine),
}
NORMS = {
    "norm": Op(batch_norm),
    "norm in eval": Op(lambda shape: batch_norm(shape).eval()),
    "plain cumulative norm": Op(lambda shape: batch_norm(shape, affine=False, momentum=None)),
    "masked norm": Op(lambda shape: Masked(batch_norm(shape))),
    "masked norm in eval": Op(lambda shape: Masked(batch_norm(shape).eval())),
    "group norm": Op(lambda shape: nn.GroupNorm(max(n for n in (1, 2, 5) if shape[1] % n == 0), shape[1])),
    "instance norm": Op(instance_norm, (3, 4, 5)),
    "tracking instance norm": Op(lambda shape: instance_norm(shape, affine=True, track_running_stats=True), (3, 4, 5)),
}
ROW_NORMS = {
    "layer norm": Op(lambda shape: nn.LayerNorm(shape[-1])),
    "rms norm": Op(lambda shape: nn.RMSNorm(shape[-1], 1e-5)),
}
BRANCHES = {
    "attention": Op(lambda _: Call(self_attention), (3, 4, 5), read_attention, roughness=3),
    "dropout add norm": Op(lambda _: Call(dropout_add_norm), read=read_dropout_add_norm),
}
ACTIVATIONS = {
    "relu": Op(lambda _: nn.ReLU()),
    "relu_": Op(lambda _: nn.ReLU(True)),
    "relu6": Op(lambda _: nn.ReLU6()),
    "leaky relu": Op(lambda _: nn.LeakyReLU(0.2)),
    "prelu": Op(lambda _: nn.PReLU()),
    "prelu by channel": Op(lambda shape: nn.PReLU(shape[1])),
    "silu_": Op(lambda _: nn.SiLU(True)),
    "gelu": Op(lambda _: nn.GELU()),
    "tanh gelu": Op(lambda _: nn.GELU("tanh")),
    "hardswish": Op(lambda _: nn.Hardswish()),
    "tanh": Op(lambda _: nn.Tanh()),
    "sigmoid": Op(lambda _: nn.Sigmoid()),
    "elu": Op(lambda _: nn.ELU(0.7)),
    "mish": Op(lambda _: nn.Mish()),
    "hardsigmoid": Op(lambda _: nn.Hardsigmoid()),
}
POOLS = {
    "pool": Op(lambda _: nn.MaxPool2d(2, ceil_mode=True), (4,)),
    "pool of 3": Op(lambda _: nn.MaxPool2d(3, 2, 1), (4,)),
    "average pool": Op(lambda _: nn.AvgPool2d(2, ceil_mode=True), (4,)),
}
PRODUCTS = {
    "conv": Op(lambda shape: nn.Conv2d(shape[1], shape[1], 3, padding=1), (4,)),
    "excite": Op(lambda shape: Excite(shape[1]), (4,)),
    "linear": Op(lambda shape: nn.Linear(shape[-1], shape[-1])),
}
DEPTHWISE = {
    "depthwise": Op(lambda shape: nn.Conv2d(shape[1], shape[1], 3, padding=1, groups=shape[1], bias=False), (4,)),
    "depthwise of 5": Op(lambda shape: nn.Conv2d(shape[1], shape[1], 5, padding="same", groups=shape[1]), (4,)),
}
IMAGES = {
    "geometry": Op(lambda _: augment.ImageAugment(**GEOMETRY), (4,), read_by_replay, roughness=30),
    "colour": Op(lambda _: augment.ImageAugment(**COLOUR), (4,), read_by_replay),
    "resized crop": Op(
        lambda shape: augment.ImageAugment(
            output_size=tuple(shape[2:]), resized_crop_scale=(0.3, 1), horizontal_flip=True
        ),
        (4,),
        read_by_replay,
    ),
    "mixup or cutmix": Op(lambda _: Mixed(augment.MixUpOrCutMix(3)), (4,), read_by_replay),
    "mixup": Op(lambda _: Mixed(augment.MixUp(3)), (4,), read_by_replay),
    "cutmix": Op(lambda _: Mixed(augment.CutMix(3, p=0.8)), (4,), read_by_replay),
}
OPS = NOISE | NORMS | ACTIVATIONS | POOLS | PRODUCTS | DEPTHWISE | IMAGES | ROW_NORMS | BRANCHES
ADD = "add"  # adds the value that followed the last pool or add, or else the input

# Each slot is filled with this chance. The order is a chain's, so that many programs fuse.
SLOTS = [(PRODUCTS, 0.4), (ACTIVATIONS, 0.25), (NORMS, 0.55), (["drop path"], 0.1), ([ADD], 0.25)]
SLOTS += [(ACTIVATIONS, 0.5), (NOISE, 0.8), (POOLS, 0.4), (NOISE, 0.15)]
_DROPOUTS = ["dropout", "dropout_", "drop path", "dropout in eval"]
TRANSFORMER_SLOTS = [(ROW_NORMS, 0.3), (BRANCHES, 0.5), (["linear"], 0.6)]
TRANSFORMER_SLOTS += [(_DROPOUTS, 0.9), ([ADD], 0.8), (ROW_NORMS, 1)]

# Sizes at which an implementation is tempted to change its route.
SMALL_BYTES, LARGE_BYTES = (4 << 10, 8 << 10, 32 << 10, 64 << 10), (1 << 20, 2 << 20, 3 << 20, 8 << 20)
ELEMENTS, DECISIONS = 1024, (2048, 4096)

DTYPES = ("float32",) * 5 + ("float64", "bfloat16", "float16")
FORMS = ("sequential", "converted", "by hand")
LAYOUTS = {
    "contiguous": lambda x: x.clone(),
    "channels last": lambda x: x.movedim(1, -1).contiguous().clone().movedim(-1, 1),
    "permuted": lambda x: x.transpose(0, -1).contiguous().clone().transpose(0, -1),
    "sliced": lambda x: torch.cat([x, x], -1)[..., 1 : x.shape[-1] + 1],
}


class ByHand(torch.nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.layers = torch.nn.ModuleList(layers)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


class Residual(torch.nn.Module):
    def __init__(self, branch):
        super().__init__()
        self.branch = branch
        self.overwrites = any(getattr(layer, "inplace", False) for layer in branch.modules())

    def forward(self, x):
        return self.branch(x.clone() if self.overwrites else x) + x


@dataclass(frozen=True)
class Program:
    """Its repr builds it again. `more` is a number of samples: a second, larger batch runs before the one backward."""

    layers: tuple
    shape: tuple
    dtype: str = "float32"
    layout: str = "contiguous"
    form: str = "sequential"
    needs_grad: bool = True
    more: int = 0
    seed: int = 0

    @property
    def precision(self):
        return torch.float32 if self.dtype == "uint8" else getattr(torch, self.dtype)

    def batches(self):
        generator, (count, *rest) = torch.Generator().manual_seed(self.seed), self.shape
        values = [torch.randn(n, *rest, generator=generator) * 2 + 0.5 for n in sorted({count, count + self.more})]
        if self.dtype == "uint8":
            return [x.mul(20).add(128).clamp(0, 255).byte() for x in values]
        return [x.to(self.precision) for x in values]

    def assemble(self, container, replace=lambda op, layer: layer):
        """The model, with the same weights each time, and with `replace`'s answer in the place of each layer."""
        torch.manual_seed(self.seed)
        shape, layers, start = self.shape, [], 0
        for name in self.layers:
            if name == ADD:
                layers[start:] = [Residual(container(*layers[start:]))]
            else:
                layer = OPS[name].make(shape)
                for tensor in layer.state_dict().values() if name in NORMS | ROW_NORMS else ():
                    if tensor.is_floating_point():
                        tensor.uniform_(0.5, 1.5)
                layers.append(replace(OPS[name], layer.to(self.precision)))
            if name in POOLS:
                shape = layer(torch.empty(shape, device="meta")).shape
            if name == ADD or name in POOLS:
                start = len(layers)
        return container(*layers)

    def model(self):
        if self.form == "converted":
            return fastreg.convert(fastreg.revert(self.assemble(torch.nn.Sequential)))
        return self.assemble(nn.Sequential if self.form == "sequential" else ByHand)


def draw_layers(rng):
    if rng.random() < 0.15:
        return (rng.choice([*IMAGES]), *rng.choice([(), (), ("conv", "dropout")]))
    slots = TRANSFORMER_SLOTS if rng.random() < 0.25 else SLOTS
    layers = [rng.choice([*names]) for names, chance in slots if rng.random() < chance]
    if rng.random() < 0.15:  # a mobile network's block comes first
        layers[:0] = [rng.choice([*names]) for names in (NORMS, ACTIVATIONS, DEPTHWISE)]
    if rng.random() < 0.2:
        rng.shuffle(layers)
    return tuple(layers) if (NOISE | NORMS | ROW_NORMS).keys() & layers else draw_layers(rng)


def draw_shape(rng, rank, itemsize, large):
    """The batch size puts the elements, the bytes or the channels' decisions just below or just above a threshold."""
    big = rng.random() < large
    channels = rng.choice([16, 35] if big else [3, 8, 17])
    sample = (channels, *(rng.choice([6, 9, 16] if big or rank == 3 else [3, 4, 7]) for _ in range(rank - 2)))
    counts = [size / itemsize / math.prod(sample) for size in (LARGE_BYTES if big else SMALL_BYTES)]
    if not big:
        counts += [ELEMENTS / math.prod(sample), rng.choice(DECISIONS) / channels]
    count = rng.choice(counts)
    return (max(4, rng.choice([math.ceil(count) - 1, math.floor(count) + 1])), *sample)


def draw_program(rng, layers=None, dtypes=DTYPES, large=0.08):
    layers = layers or draw_layers(rng)
    ranks = [rank for rank in (2, 3, 4, 4, 4, 5) if all(rank in OPS[name].ranks for name in layers if name != ADD)]
    dtype = "uint8" if layers[0] in IMAGES and rng.random() < 0.25 else rng.choice(dtypes)
    return Program(
        layers,
        draw_shape(rng, rng.choice(ranks), getattr(torch, dtype).itemsize, large),
        dtype,
        layout=rng.choice(["contiguous", "channels last", *LAYOUTS]),
        form=rng.choice(FORMS),
        needs_grad=dtype != "uint8" and rng.random() < 0.85,
        more=rng.choice([0, 0, 0, 2]),
        seed=rng.randrange(1000),
    )
