"""Single stages of the chain's kernels, for the sweeps that the convolution does not take over.

They are bound as a whole chain binds them, so that they share its compiled code.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from fastreg_kernels.chain import Backward, Chain, Forward
from fastreg_kernels.cpu.chain import Pass
from fastreg_kernels.cpu.chain.stages import REDUCE


def stages_of(chain: Chain, stages: int, like: Forward | Backward) -> Callable[..., Tensor]:
    """Prepares these stages for tensors like `like`. The launch returns the partial sums, with the totals in the first
    two rows.

    If REDUCE is not among the stages, the launch takes the totals as its second argument.
    """
    chained = Pass(chain, like)
    run = chained.staged(stages)

    def launch(tensors: Forward | Backward, sums: Any = None) -> Tensor:
        sums = chained.new_partials() if stages & REDUCE else sums
        run(*tensors, sums)
        return sums

    return launch


def forward_tensors(x: Tensor, state: tuple, y: Tensor, stats: Tensor) -> Forward:
    return Forward(x, None, None, *state, None, None, None, y, stats, None)  # type: ignore[call-arg]


def backward_tensors(grad_y: Tensor, x: Any, affine: tuple, stats: Tensor, grad_x: Tensor, grads: tuple) -> Backward:
    read = grad_y, x, None, None, *affine, None, None, None, stats, None
    return Backward._make((*read, grad_x, None, None, *grads))
