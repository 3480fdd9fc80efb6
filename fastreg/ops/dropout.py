"""Elementwise dropout and noise. Backward regenerates the random numbers from the seed, so no mask is stored."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Generator, Tensor
from torch.compiler import is_dynamo_compiling

from fastreg import torch_internals as internals
from fastreg.ops import library, memo, route
from fastreg.ops.call import SEED, Call, Spec
from fastreg.ops.launcher import empty
from fastreg.ops.op import Launch, Op
from fastreg_kernels.noise import terms


class Noise(NamedTuple):
    """One of `fastreg_kernels.noise`'s perturbations."""

    kind: str
    amount: float
    axes: int = 0  # if not 0, elements with the same index into the first `axes` axes share one decision
    linear: bool = False  # leaves out alpha dropout's shifts, which gives its gradient

    def kernel_kind(self) -> str:
        return "dropout" if self.linear and self.kind == "alpha_dropout" else self.kind


class Noised(NamedTuple):
    x: Tensor
    seed: Tensor | None = None


class Output(NamedTuple):
    y: Tensor


def torch_noise(x: Tensor, kind: str, amount: float) -> Tensor:
    """Perturbs x with the kernel's distribution, but with torch's own random numbers."""
    if kind == "dropout":
        return F.dropout(x, amount, True)
    if kind == "alpha_dropout":
        return F.alpha_dropout(x, amount, True)
    if kind == "gaussian_noise":
        return torch.add(x, torch.randn_like(x), alpha=amount)
    return x * torch.randn_like(x).mul_(math.sqrt(amount / (1 - amount))).add_(1)


class Perturb(Op):
    name, Settings, Inputs, Outputs, overwrites = "perturb", Noise, Noised, Output, True

    def expects(self, call: Call, t: Noised) -> Any:
        return call.like(t.x.dtype), SEED

    def outputs(self, call: Call, t: Noised) -> Any:
        return (call.like(t.x.dtype),)

    def prepare(self, call: Call, like: Noised, out: Output) -> Launch:
        noise = call.settings
        launch = route.kernels(call.backend, "dropout").prepare(noise.kernel_kind(), terms(*noise[:2]), like.x)
        return lambda t, out: launch(t.x, out.y, t.seed)

    def preferred(self, call: Call, t: Noised) -> route.Route | None:
        return route.for_noise(t.x)

    def reference(self, call: Call, t: Noised) -> Tensor:
        if call.backend == "torch":
            return torch_noise(t.x, call.settings.kind, call.settings.amount)
        wide = torch.promote_types(t.x.dtype, torch.float32)
        return applied(call.settings, t.x, call.backend, call.like(wide), self.seed(t)).to(t.x.dtype)

    def saves(self, call: Call) -> Sequence[str]:
        return ("seed",)

    def backward(self, call: Call, grad: Tensor, seed: Tensor) -> tuple[Tensor]:
        kind, amount, axes, _ = call.settings
        if kind == "gaussian_noise":
            return (grad,)
        linear = call.but(Noise(kind, amount, axes, True)) if kind == "alpha_dropout" else call
        return (self.bound_call(linear, (grad, seed)).run((grad, seed)),)


perturb_op = Perturb()


@torch.library.register_vmap(perturb_op.registered)
def _for_each_seed(info: Any, dims: tuple, x: Tensor, seed: Tensor, *call: Any) -> tuple[Tensor, int]:
    pairs = ([t] * info.batch_size if dim is None else t.unbind(dim) for t, dim in zip((x, seed), dims, strict=False))
    return torch.stack([perturb_op.registered(*pair, *call) for pair in zip(*pairs, strict=True)]), 0


def _drawn_by_torch(noise: Noise, value: float, like: Spec, generator: Generator) -> Tensor:
    scale, random = terms(*noise[:2]).scale, empty(like, generator.device)
    if noise.kind == "gaussian_noise":
        return random.normal_(value, scale, generator=generator)
    if noise.kind == "gaussian_dropout":
        return random.normal_(1, scale, generator=generator) * value
    return random.bernoulli_(1 - noise.amount, generator=generator) * (value * scale)


def drawn(noise: Noise, value: float, backend: str, like: Spec, seed: Tensor | Generator) -> Tensor:
    """Perturbs a tensor that is filled with `value`. This gives torch's ops the kernel's mask or noise as a tensor."""
    if isinstance(seed, Generator):
        return _drawn_by_torch(noise, value, like, seed)
    call = Call(noise, backend, tuple(like.shape), tuple(like.strides or ()))
    inputs = Noised(empty(like, seed.device).fill_(value), seed)
    if internals.transforms_are_active():
        return library.run(perturb_op, call, inputs)
    return perturb_op.run(call, inputs)


def applied(noise: Noise, x: Tensor, backend: str, like: Spec, seed: Tensor) -> Tensor:
    """Perturbs x in torch's ops, with the numbers that the kernel draws for `like`, whose shape broadcasts to x's."""
    kind, amount, _, linear = noise
    if kind == "gaussian_noise":
        return x + drawn(Noise(kind, amount), 0, backend, like, seed)
    factors = drawn(Noise(kind, amount, 0, True), 1, backend, like, seed)
    if kind != "alpha_dropout" or linear:
        return x * factors
    _, _, kept_shift, dropped_shift = terms(kind, amount)
    return x * factors + torch.full_like(factors, kept_shift).masked_fill(factors == 0, dropped_shift)


@functools.lru_cache(maxsize=1024)
def _call(kind: str, amount: float, axes: int, backend: str) -> Call:
    return Call(Noise(kind, amount, axes), backend)


def perturb(
    x: Tensor,
    kind: str,
    amount: float,
    inplace: bool = False,
    generator: Generator | None = None,
    op: Perturb = perturb_op,
    axes: int = 0,
) -> Tensor:
    """Applies dropout or noise. The caller has checked `amount`. `drop_features` passes its own `op` and `axes`."""
    if generator is not None or is_dynamo_compiling():
        return op(Noise(kind, amount, axes), Noised(x), inplace, generator)
    bind, call = op.bind_in_place if inplace else op.bind, _call(kind, amount, axes, route.requested)
    return memo.find(bind, call, (x, None)).run((x, None))
