"""What a fused chain computes, and the tensors that both backends' launches take.

`prepare_forward` and `prepare_backward` take a chain and example tensors, which may be on the meta device, and return a
`Launch` for tensors of the same shapes and dtypes, in the layout of x or of its gradient. They keep no example.

Launches check nothing and allocate only scratch space. No tensor is empty. Activations (x, residual, y, winners and
their gradients) are dense in one layout, contiguous or channels last, and all but `winners` have one dtype. Vectors
are contiguous, of x's dtype or float32. Steps compute in float32, or float64 for float64, and round once at the end.

A "batch" norm measures each channel over the whole batch, and a "running" norm reads its statistics. A "group" norm
measures each sample's groups of neighbouring channels. It gets no running statistics and no `Exchange`.

A mask belongs to a "batch" or a "running" norm. Where it is False, the norm's output and the gradient of the norm's
input are zero, and nothing is added to any sum, whatever x and the gradient hold: select, do not multiply. The other
steps run there as anywhere. With nothing kept, the mean and the variance are zero. With fewer than two values kept, in
all processes together, the running statistics stay as they are, though `batches` still counts.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from torch import Tensor

from fastreg_kernels.steps.activations import TABLE, activation
from fastreg_kernels.steps.perturbations import perturbation

ACTIVATIONS = tuple(name for name in TABLE if name)
NORMS = ("batch", "running", "group")
POOL_STRIDE = 2

# A winner is one byte per pooled element: row * window + column of the first maximum, or of the last NaN.
# Where `Chain.winners_suffice`, it also says how the gradient passes:
WINNER_TAP = 15  # the bits that hold the position
WINNER_DROPPED = 16  # added if the winner was dropped: its gradient is multiplied by zero
WINNER_BLOCKED = 255  # stands instead if an activation is flat there: its gradient is zero


class Chain(NamedTuple):
    """pre -> norm -> drop path -> + residual -> post -> noise -> max pool. An empty or zero field omits its step."""

    pre: str = ""  # one of ACTIVATIONS
    norm: str = ""  # one of NORMS: whose statistics normalise
    residual: bool = False
    post: str = ""  # one of ACTIVATIONS
    noise: str = ""  # one of noise.MASKED or noise.GAUSSIAN, counted by position in x
    window: int = 0  # 2 or 3, square, over a 4-D x
    padding: int = 0  # 0, or 1 with a window of 3
    drop_path: bool = False  # each sample is multiplied by its factor; only after a norm
    masked: bool = False  # the norm takes a mask
    prelu: bool = False  # `post` is "leaky_relu", with a learned slope for each channel. Only on a CPU, after a norm
    # Kernels are not specialised on the rest.
    ceil_mode: bool = False
    pre_slope: float = 0.0  # of "leaky_relu", or the alpha of "elu"
    post_slope: float = 0.0
    amount: float = 0.0  # see noise.terms
    momentum: float | None = 0.1  # None is the cumulative average: 1 / batches, after counting this one
    eps: float = 1e-5
    groups: int = 0  # of a "group" norm, a divisor of the channels. 0 is InstanceNorm: one for each channel

    def measures(self) -> bool:
        """Whether the statistics are the input's, so that each pass takes two sweeps."""
        return self.norm in ("batch", "group")

    def norm_alone(self) -> "Chain":
        return Chain(norm=self.norm, masked=self.masked, momentum=self.momentum, eps=self.eps, groups=self.groups)

    def group_width(self, channels: int) -> int:
        """How many neighbouring channels share their statistics."""
        return channels // self.groups if self.groups else 1

    def stats_shape(self, samples: int, channels: int) -> tuple[int, ...]:
        """Its rows are the mean and the biased variance that normalised each channel.

        A "group" norm has them for each sample, alike within a group. A masked "batch" norm has a third row: how many
        values were kept, in all processes together.
        """
        if self.norm == "group":
            return samples, 2, channels
        return 2 + (self.masked and self.norm == "batch"), channels

    def winners_suffice(self) -> bool:
        """Whether backward needs only the winners, and so neither x nor the seed."""
        pre, post, noise = activation(self.pre), activation(self.post), perturbation(self.noise)
        plain = not self.norm and not self.residual and not perturbation(noise.linear_part).gaussian
        return self.window > 0 and plain and pre.is_gate and post.is_gate

    def pooled(self, size: int) -> int:
        """The pooled length of a side. As in torch, no window starts beyond the input."""
        span = size + 2 * self.padding - self.window
        if not self.ceil_mode:
            return span // POOL_STRIDE + 1
        return min(span + POOL_STRIDE - 1, size + self.padding - 1) // POOL_STRIDE + 1


class Forward(NamedTuple):
    """The tensors of a forward pass. Those of an absent step are None."""

    x: Tensor
    residual: Tensor | None
    slopes: Tensor | None  # PReLU's, of x's dtype
    weight: Tensor | None  # the weight and the bias are each optional
    bias: Tensor | None
    running_mean: Tensor | None  # read by a "running" norm; both updated, if given, by a "batch" norm
    running_var: Tensor | None
    batches: Tensor | None  # an int64 scalar that a "batch" norm increments, if given
    factors: Tensor | None  # drop path's: one for each sample, in the dtype that steps compute in
    mask: Tensor | None  # bool and contiguous, of x's shape without the channels
    seed: Tensor | None
    y: Tensor  # written
    stats: Tensor | None  # written: float64 and contiguous, of `Chain.stats_shape`
    winners: Tensor | None  # written: uint8 like y; None if no backward pass will follow


class Backward(NamedTuple):
    """The tensors of a backward pass. Each gradient is written if given; the rest are only read."""

    grad_y: Tensor
    x: Tensor | None  # None where `Chain.winners_suffice`
    residual: Tensor | None  # None without a `post` activation, whose slope is all that it affects
    slopes: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    factors: Tensor | None
    mask: Tensor | None
    seed: Tensor | None
    stats: Tensor | None
    winners: Tensor | None
    grad_x: Tensor
    grad_residual: Tensor | None
    grad_slopes: Tensor | None
    grad_weight: Tensor | None
    grad_bias: Tensor | None


class Exchange(Protocol):
    """Joins a "batch" norm's reductions with those of other processes, in contiguous float64 tensors.

    Forward calls `gathered` or `moments` once, and backward `summed` or `means`.
    """

    def gathered(self, local: Tensor) -> Tensor:
        """From this process's [3, C] count, mean and sum of squared deviations to everyone's: [processes, 3, C]."""

    def summed(self, local: Tensor) -> Tensor:
        """From this process's [3, C] sums of g and g * (x - mean) and values per channel to their totals, in place.

        Under a mask, it first replaces the values by those that are kept.
        """

    def moments(self, local: Tensor) -> Tensor:
        """From this process's [3, C] count, mean and sum of squared deviations to those of the whole batch.

        Under a mask either count may be zero, and the other two rows are then zero too.
        """

    def means(self, local: Tensor) -> Tensor:
        """From this process's [2, C] sums of g and g * (x - mean) to their means over the whole batch's kept values."""


Launch = Callable[[tuple[Tensor | None, ...], Exchange | None], None]  # takes a Forward's or a Backward's fields
