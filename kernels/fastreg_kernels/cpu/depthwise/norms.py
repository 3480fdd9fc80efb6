"""Single stages of the chain's kernels, for the sweeps that the convolution does not take over.

They are bound as a whole chain binds them, so that they share its compiled code.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastreg_kernels.chain import Backward, Chain, Forward
from fastreg_kernels.cpu import chain as kernels
from fastreg_kernels.cpu.chain.stages import REDUCE
from fastreg_kernels.cpu.memory import allocator, placeholder
from fastreg_kernels.noise import terms


def stages_of(chain: Chain, stages: int, like: Forward | Backward) -> Callable[..., Tensor]:
    """A function of such tensors that returns the partial sums, whose first two rows have the totals.

    Without REDUCE among the stages, it takes the totals as well.
    """
    assert like.x is not None
    plan, choices = kernels._plan(chain, like.x, like.x)
    if isinstance(like, Forward):
        kernel, names = kernels.forward_kernel(*choices), kernels._FORWARD_NAMES
    else:
        kernel, names = kernels.backward_kernel(*choices, True, False), kernels._BACKWARD_NAMES
    count, partials = like.x.numel() / plan.channels, placeholder(torch.float64, 2 * plan.splits, plan.channels)
    bound = kernel.bind(
        **dict(zip(names, like, strict=True)),
        partials=partials,
        plan=plan,
        numbers=numbers_of(chain, count),
        terms=terms("", 0.0),
    )
    run, new_partials = kernels._staged(bound, plan, stages), allocator(partials)

    def launch(tensors: Forward | Backward, sums: Any = None) -> Tensor:
        sums = new_partials() if stages & REDUCE else sums
        run(*tensors, sums)
        return sums

    return launch


def numbers_of(chain: Chain, count: float) -> kernels.Numbers:
    return kernels.Numbers(0.0, chain.post_slope, chain.eps, chain.momentum or 0.0, count)


def forward_tensors(x: Tensor, state: tuple, y: Tensor, stats: Tensor) -> Forward:
    return Forward(x, None, *state, None, None, y, stats, None)  # type: ignore[call-arg]


def backward_tensors(grad_y: Tensor, x: Any, affine: tuple, stats: Tensor, grad_x: Tensor, grads: tuple) -> Backward:
    return Backward(grad_y, x, None, *affine, None, None, stats, None, grad_x, None, *grads)  # type: ignore[call-arg]
