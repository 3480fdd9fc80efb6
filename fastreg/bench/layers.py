"""Cases that run a layer forward and backward over feature maps, and their checks."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import Module

from fastreg.bench.case import OURS, TOLERANCE, Case, Run, Settings, Work, WrongResult, compiled, require_close

# In float32: 1, 6, 13, 26, 53 and 206 MB.
SHAPES = (
    (32, 163, 7, 7),
    (128, 64, 14, 14),
    (128, 32, 28, 28),
    (64, 2048, 7, 7),
    (32, 131, 56, 56),
    (64, 64, 112, 112),
)
LAYOUTS = {"contiguous": torch.contiguous_format, "channels_last": torch.channels_last}
_CHECKED_ELEMENTS = 2**22
CHECK_SEED = 1

Build = Callable[[Settings, Tensor], Work]
Oracle = Callable[..., Tensor]


def normal_like(x: Tensor) -> Tensor:
    """Standard normal values in x's layout. Large tensors repeat a block whose length is prime, to save time."""
    block = torch.randn(min(x.numel(), 1_000_003), dtype=x.dtype, device=x.device)
    return torch.cat([*[block] * (x.numel() // len(block)), block[: x.numel() % len(block)]]).as_strided(
        x.shape, x.stride()
    )


def map_cases(build: Build, shapes: Sequence[Sequence[int]] = SHAPES) -> list[Case]:
    """`build(settings, x)` for each shape and layout."""

    def work(shape: Sequence[int], layout: torch.memory_format, settings: Settings) -> Work:
        like = torch.empty(shape, dtype=settings.dtype, device=settings.device, memory_format=layout)
        return build(settings, normal_like(like).detach().requires_grad_())

    return [
        Case(f"{'x'.join(map(str, shape))} {name}", functools.partial(work, shape, layout))
        for shape in shapes
        for name, layout in LAYOUTS.items()
    ]


def forward_backward(layer: Module, inputs: Sequence[Tensor], grad: Tensor) -> Run:
    """A step that returns the output, then the gradients of the inputs and the parameters."""
    leaves = [*inputs, *layer.parameters()]

    def run() -> tuple[Tensor, ...]:
        y = layer(*inputs)
        return y, *torch.autograd.grad(y, leaves, grad)

    return run


def sampled_channels(x: Tensor) -> slice:
    """All channels, or of a large tensor evenly spaced ones up to the last: float64 on all of it takes too long."""
    step = -(-x.numel() // _CHECKED_ELEMENTS)
    return slice((x.shape[1] - 1) % step, None, step)


def seeded(layer: Callable[[Tensor], Tensor], x: Tensor, value: float) -> Tensor:
    """The sampled channels of a random layer's output for a constant input, under the seed that checks use."""
    torch.manual_seed(CHECK_SEED)
    return layer(torch.full_like(x.detach(), value))[:, sampled_channels(x)].double()


def require_moments(values: Tensor, mean: float, std: float, draws: int) -> None:
    """Raise WrongResult unless the values fit `draws` independent ones with this mean and standard deviation."""
    found_std, found_mean = map(float, torch.std_mean(values))
    slack = std * (8 / math.sqrt(draws) + 0.01)
    if not (abs(found_mean - mean) <= slack and abs(found_std - std) <= slack):
        raise WrongResult(f"the noise has mean {found_mean:.3g} and std {found_std:.3g}, not {mean:.3g} and {std:.3g}")


def layer_work(
    settings: Settings,
    ours: Module,
    stock: Module,
    inputs: Sequence[Tensor],
    oracle: Oracle,
    passes: tuple[int, int],
    more_peers: Mapping[str, Module] | None = None,
) -> Work:
    """`oracle` takes the sampled channels of the inputs and the parameters, in float64.

    `passes` counts how often, at the least, a step reads or writes as much as an input, and as much as the output.
    """
    x = inputs[0]
    layers = {OURS: ours, "eager": stock, **(more_peers or {})}
    for layer in layers.values():
        layer.to(x.device, torch.promote_types(x.dtype, torch.float32))
    with torch.no_grad():
        grad = normal_like(ours(*inputs))
    runs = {name: forward_backward(layer, inputs, grad) for name, layer in layers.items()}
    if settings.compile:
        runs["compile"] = forward_backward(compiled(stock), inputs, grad)  # type: ignore[arg-type]

    def check() -> None:
        channels = sampled_channels(x)

        def sample(tensor: Tensor) -> Tensor:
            return tensor.detach()[channels] if tensor.dim() == 1 else tensor.detach()[:, channels]

        leaves = [sample(leaf).double().requires_grad_() for leaf in (*inputs, *ours.parameters())]
        expected = oracle(*leaves)
        torch.manual_seed(CHECK_SEED)
        y, *grads = runs[OURS]()
        require_close("the output", sample(y), expected)
        # Rounding flips a small share of the gates and pool winners, each of which changes a gradient wholly.
        for found, wanted in zip(grads, torch.autograd.grad(expected, leaves, sample(grad).double()), strict=True):
            require_close("a gradient", sample(found), wanted, math.sqrt(TOLERANCE[x.dtype]))

    return Work(runs, check, passes[0] * x.nbytes + passes[1] * grad.nbytes)


def noise_oracle(layer: Module, x: Tensor, mean: float, std: float, draws: int | None = None) -> Oracle:
    """For a random layer that is affine in each element, and turns ones into values of this mean and std."""

    def oracle(sample: Tensor) -> Tensor:
        at_zero, at_one = seeded(layer, x, 0), seeded(layer, x, 1)
        require_moments(at_one, mean, std, draws or at_one.numel())
        return sample * (at_one - at_zero) + at_zero

    return oracle
