"""Launchers of the fused chain. `fastreg_kernels.chain` describes their arguments."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastreg_kernels.chain import Backward, Chain, Exchange, Forward
from fastreg_kernels.cpu.chain.backward_kernel import backward_kernel
from fastreg_kernels.cpu.chain.forward_kernel import forward_kernel
from fastreg_kernels.cpu.chain.plan import Plan, make_plan
from fastreg_kernels.cpu.chain.pooling import is_narrow
from fastreg_kernels.cpu.chain.stages import APPLY, FINISH, REDUCE, run_stages
from fastreg_kernels.cpu.dropout import mask_bitmap
from fastreg_kernels.cpu.pages import prefer_huge_pages
from fastreg_kernels.noise import MASKED, terms

_STRUCTURE = Chain._fields.index("ceil_mode")  # the fields before it are compiled in


class Numbers(NamedTuple):
    pre_slope: float
    post_slope: float
    eps: float
    momentum: float
    population: float  # what the sums are divided by


def _plan(chain: Chain, x: Tensor, y: Tensor) -> tuple[Plan, tuple]:
    """The plan, and the kernels' compile-time choices."""
    structure = chain[:_STRUCTURE]
    if not chain.norm and not chain.window:  # channels do not matter
        return make_plan((1, 1, x.numel()), True, None, x.itemsize), (structure, True, False)
    shape = x.shape
    planar = x.is_contiguous() and x.numel() > shape[0] * shape[1]
    if not chain.window:
        return make_plan(shape, planar, None, x.itemsize), (structure, planar, False)
    return make_plan(shape, planar, y.shape, x.itemsize), (structure, planar, planar and is_narrow(chain, shape[3]))


def _random(chain: Chain, seed: Tensor | None, size: int) -> dict[str, Any]:
    if not chain.noise:
        return {}
    numbers = terms(chain.noise, chain.amount)
    if seed is not None and chain.noise in MASKED:
        return {"terms": numbers, "random": mask_bitmap(size, numbers.threshold, seed)}
    return {"terms": numbers, "random": seed}


def _partials(plan: Plan, like: Tensor) -> Tensor:
    return like.new_empty((2 * plan.splits, plan.channels), dtype=torch.float64)


def forward(chain: Chain, tensors: Forward, exchange: Exchange | None) -> None:
    t = tensors
    plan, choices = _plan(chain, t.x, t.y)
    prefer_huge_pages(t.y, t.winners)
    size, measuring = t.x.numel(), chain.norm == "batch"
    random, partials = _random(chain, t.seed, size), _partials(plan, t.x) if measuring else None
    momentum = chain.momentum
    if momentum is None:
        momentum = 0.0 if t.batches is None else 1 / (int(t.batches) + 1)

    def run(stages: int, count: float) -> None:
        launch = forward_kernel(*choices).bind(
            plan=plan,
            numbers=Numbers(chain.pre_slope, chain.post_slope, chain.eps, momentum, count),
            x=t.x,
            residual=t.residual,
            weight=t.weight,
            bias=t.bias,
            running_mean=t.running_mean,
            running_var=t.running_var,
            batches=t.batches,
            out=t.y,
            stats=t.stats,
            winners=t.winners,
            partials=partials,
            **random,
        )
        run_stages(launch, plan, stages)

    count = size / plan.channels
    if not measuring:
        run(APPLY, count)
        return
    if exchange is None:
        run(REDUCE | FINISH | APPLY, count)
    else:
        assert t.stats is not None
        run(REDUCE | FINISH, count)
        mean, var = t.stats
        counts, mean, squares = exchange.moments(torch.stack((torch.full_like(mean, count), mean, var * count)))
        torch.stack((mean, squares / counts), out=t.stats)
        run(APPLY, float(counts[0]))


def backward(chain: Chain, tensors: Backward, exchange: Exchange | None) -> None:
    t = tensors
    plan, choices = _plan(chain, t.grad_x, t.grad_y)
    prefer_huge_pages(t.grad_x, t.grad_residual)
    size, measured = t.grad_x.numel(), chain.norm == "batch"
    summing = measured or t.grad_weight is not None or t.grad_bias is not None
    random, partials = _random(chain, t.seed, size), _partials(plan, t.grad_x) if summing else None

    def run(stages: int, count: float) -> None:
        launch = backward_kernel(*choices, summing, measured and t.grad_residual is not None).bind(
            plan=plan,
            numbers=Numbers(chain.pre_slope, chain.post_slope, chain.eps, 0.0, count),
            grad_y=t.grad_y,
            x=t.x,
            residual=t.residual,
            weight=t.weight,
            bias=t.bias,
            stats=t.stats,
            winners=t.winners,
            out=t.grad_x,
            grad_residual=t.grad_residual,
            grad_weight=t.grad_weight,
            grad_bias=t.grad_bias,
            partials=partials,
            **random,
        )
        run_stages(launch, plan, stages)

    count = size / plan.channels
    if not measured:
        run(REDUCE | FINISH if summing else APPLY, count)
    elif exchange is None:
        run(REDUCE | FINISH | APPLY, count)
    else:
        assert partials is not None
        run(REDUCE | FINISH, count)
        partials[:2] = exchange.means(partials[:2])
        run(APPLY, 1.0)
