"""The sweep's inputs, modes and ways in, and the work that each combination stands for."""

import contextlib
import itertools
import math
from functools import partial
from typing import NamedTuple

import torch

import fastreg
import fastreg.fusion.compile
from benchmarks.sweep.ops import OPS, OURS, STOCK, Call
from fastreg.bench.case import OURS as FASTREG
from fastreg.bench.case import TOLERANCE, Work, compiled, require_close
from fastreg.bench.layers import CHECK_SEED, normal_like, sampled_channels, seeded

TINY, SMALL, MEDIUM, LARGE = (4, 4, 4, 4), (8, 17, 7, 7), (16, 40, 21, 21), (24, 48, 60, 60)
TENFOLD, GIGABYTE = (240, 48, 60, 60), (80, 64, 224, 224)
SHAPES = (
    *(TINY, (16, 16), SMALL, (16, 64, 8, 8), MEDIUM, LARGE),
    *((32, 1, 100, 100), (16, 3, 100, 100), (16, 17, 40, 40), (4, 4096, 7, 7)),  # channels
    *((1, 3, 500, 500), (1, 512, 7, 7), (2, 1000, 14, 14)),  # batch
    *((2, 4096, 1, 1), (128, 4096, 1, 1), (256, 320, 2, 2)),  # maps
    *((300, 1000), (100_003, 3), (30_011, 17), (500_009, 1), (2, 200_000)),  # (N, C)
    *((32, 50, 333), (3000, 64, 3), (1, 3, 200_003)),  # (N, C, L)
    *((2, 17, 20, 21, 22), (4, 3, 16, 50, 50)),  # volumes
)
LAYOUTS = ("contiguous", "channels_last")
VIEWS = ("channel slice", "every other column")
DTYPES = ("float32", "bfloat16", "float16", "float64")
COMPILED = ("backend", "inductor")


class Case(NamedTuple):
    op: str
    shape: tuple[int, ...]
    layout: str = "contiguous"
    mode: str = "training"
    dtype: str = "float32"
    way: str = "module"

    def __str__(self):
        return " ".join((self.op, "x".join(map(str, self.shape)), *self[2:]))

    @classmethod
    def named(cls, name):
        op, shape, *layout, mode, dtype, way = name.split()
        return cls(op, tuple(map(int, shape.split("x"))), " ".join(layout), mode, dtype, way)

    @property
    def nbytes(self):
        return math.prod(self.shape) * getattr(torch, self.dtype).itemsize

    def makes_sense(self):
        op, ambiguous = OPS[self.op], self.shape[1] == 1 or math.prod(self.shape[2:]) == 1
        idles = self.mode in ("eval", "frozen") and not ("bn" in self.op or self.op == "batchnorm")
        if idles and not (self.mode == "eval" and self.shape in (TINY, MEDIUM) and self.op in _IDLE):
            return False
        if self.op == "bn_add_relu" and self.way != "backend":  # nothing else fuses an add
            return False
        if self.way == "function" and not op.function:
            return False
        return op.fits(self.shape) and not (ambiguous and self.layout == "channels_last")


_IDLE = ("dropout", "channel_dropout", "drop_path", "relu_dropout", "relu_dropout_pool")  # also timed in eval


def all_cases():
    """Every shape through the modules; then each other factor in turn, on a few sizes."""
    sizes, usual = (TINY, SMALL, MEDIUM, LARGE), ("training", "eval")
    core = ("batchnorm", "bn_relu", "bn_relu_pool3", "dropout", "channel_dropout")
    blocks = (
        (OPS, SHAPES, LAYOUTS, usual),
        (OPS, sizes, VIEWS, usual),
        (OPS, sizes, LAYOUTS, ("frozen", "no_grad")),
        (OPS, (TINY, MEDIUM, LARGE), LAYOUTS, usual, DTYPES),
        (OPS, sizes, LAYOUTS, usual, DTYPES[:1], ("function",)),
        (core, sizes, LAYOUTS, usual, DTYPES[:1], ("converted",)),
        ((*core, "bn_add_relu"), sizes, LAYOUTS[1:], usual, DTYPES[:1], COMPILED),
        (core, (TENFOLD,), LAYOUTS),
        (("batchnorm", "dropout"), (GIGABYTE,), LAYOUTS[1:]),
    )
    cases = (Case(*fields) for block in blocks for fields in itertools.product(*block))
    return [case for case in dict.fromkeys(cases) if case.makes_sense()]


def make_input(case):
    shape, dtype = list(case.shape), getattr(torch, case.dtype)
    if case.layout == "channels_last":
        return normal_like(torch.empty([shape[0], *shape[2:], shape[1]], dtype=dtype).movedim(-1, 1))
    if case.layout == "contiguous":
        return normal_like(torch.empty(shape, dtype=dtype))
    shape[1 if case.layout == "channel slice" else -1] *= 2
    whole = normal_like(torch.empty(shape, dtype=dtype))
    return whole[:, : case.shape[1]] if case.layout == "channel slice" else whole[..., ::2]


def _trains(case):
    return case.mode in ("training", "no_grad")


def _module(case, nn, x):
    layers = OPS[case.op].layers(nn, x)
    bare = len(layers) == 1 and case.way != "converted"
    return (layers[0] if bare else nn.Sequential(*layers)).train(_trains(case))


def rivals(case, x):
    """fastreg's callable and stock's. Where one is compiled, so is the other: stock by Inductor."""
    if case.way == "function":
        return [OPS[case.op].function(nn, x, _trains(case)) for nn in (OURS, STOCK)]
    stock = _module(case, STOCK, x)
    if case.way == "converted":
        return fastreg.convert(_module(case, STOCK, x)), stock
    if case.way == "backend":
        return torch.compile(_module(case, STOCK, x), backend="fastreg", dynamic=False), compiled(stock)
    ours = _module(case, OURS, x)
    return (compiled(ours), compiled(stock)) if case.way == "inductor" else (ours, stock)


def _exact(case, ours, x, sample):
    """Stock layers in float64, with fastreg's random numbers."""
    op = OPS[case.op]
    layers = op.layers(STOCK, sample)
    if op.noise is not None:
        noise = ours if len(layers) == 1 else op.layers(OURS, x)[op.noise].train(_trains(case))
        at_zero, at_one = seeded(noise, x, 0), seeded(noise, x, 1)
        layers[op.noise] = Call(lambda y: y * (at_one - at_zero) + at_zero)
    return torch.nn.Sequential(*layers).train(_trains(case))(sample)


def build(case):
    """The work, and the gradient mode to run it in."""
    tracked = case.mode in ("training", "frozen")
    x = make_input(case).detach().requires_grad_(tracked)
    ours, stock = rivals(case, x)
    mode = contextlib.nullcontext if tracked else torch.no_grad
    with mode():
        y = ours(x)
    grad = normal_like(torch.empty_like(y))
    channels = sampled_channels(x) if OPS[case.op].by_channel else slice(None)

    def step(layer):
        leaves = [x, *(layer.parameters() if isinstance(layer, torch.nn.Module) else ())]
        return lambda: (y := layer(x), *torch.autograd.grad(y, leaves, grad))

    runs = {name: step(f) if tracked else partial(f, x) for name, f in ((FASTREG, ours), ("stock", stock))}

    def part(tensor):
        return tensor[:, channels] if tensor.dim() else tensor

    def check():
        sample = part(x.detach()).double().requires_grad_(tracked)
        expected = _exact(case, ours, x, sample)
        torch.manual_seed(CHECK_SEED)
        found = runs[FASTREG]()
        require_close("the output", part(found[0] if tracked else found), expected, TOLERANCE[x.dtype])
        if tracked:  # rounding flips a few gates and winners, as in `layer_work`
            wanted = torch.autograd.grad(expected, sample, part(grad).double())[0]
            require_close("the gradient", part(found[1]), wanted, math.sqrt(TOLERANCE[x.dtype]))

    return Work(runs, check, (1 + tracked) * (x.nbytes + y.nbytes)), mode
