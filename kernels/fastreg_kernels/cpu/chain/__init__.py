"""Launchers of the fused chain. `fastreg_kernels.chain` describes their arguments."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fastreg_kernels.chain import Backward, Chain, Exchange, Forward, Launch
from fastreg_kernels.cpu import runtime
from fastreg_kernels.cpu.chain.backward_kernel import backward_kernel
from fastreg_kernels.cpu.chain.forward_kernel import forward_kernel
from fastreg_kernels.cpu.chain.plan import PLANES, Plan, choose_walk, make_plan
from fastreg_kernels.cpu.chain.pooling import is_narrow
from fastreg_kernels.cpu.chain.stages import APPLY, FINISH, REDUCE, schedule
from fastreg_kernels.cpu.dropout import prepare_bitmap
from fastreg_kernels.cpu.memory import allocator, placeholder
from fastreg_kernels.noise import MASKED, terms

_STRUCTURE = Chain._fields.index("ceil_mode")  # the fields before it are compiled in
_RENAMED = {"y": "out", "grad_x": "out", "seed": "random"}  # as the kernels of both directions know them
_FORWARD_NAMES, _BACKWARD_NAMES = ([_RENAMED.get(name, name) for name in t._fields] for t in (Forward, Backward))


class Numbers(NamedTuple):
    pre_slope: float
    post_slope: float
    eps: float
    momentum: float
    population: float  # what the sums are divided by


def _plan(chain: Chain, x: Tensor, y: Tensor) -> tuple[Plan, tuple]:
    """The plan, and the kernels' compile-time choices."""
    if chain.norm or chain.window:
        shape, walk = x.shape, choose_walk(x.shape, x.is_contiguous(), chain.window > 0)
    else:  # channels do not matter
        shape, walk = torch.Size((1, 1, x.numel())), PLANES
    plan = make_plan(shape, walk, y.shape if chain.window else None, x.itemsize, 1 + (chain.norm == "batch"))
    return plan, (chain[:_STRUCTURE], walk, walk == PLANES and chain.window > 0 and is_narrow(chain, shape[3]))


def _mask_drawer(chain: Chain, like: Forward | Backward, size: int) -> Callable[[tuple], tuple] | None:
    """What replaces the seed among a launch's tensors with its bitmap. None if the kernel reads no mask."""
    if like.seed is None or chain.noise not in MASKED:
        return None
    at, bitmap = like._fields.index("seed"), prepare_bitmap(size, terms(chain.noise, chain.amount).threshold)
    return lambda tensors: (*tensors[:at], bitmap(tensors[at]), *tensors[at + 1 :])


def _partials(plan: Plan) -> Tensor:
    return placeholder(torch.float64, 2 * plan.splits, plan.channels)


def _staged(bound: runtime.Launch, plan: Plan, stages: int, **changes: float) -> Callable[..., None]:
    """A function that takes tensors like the bound ones through these stages, with some `Numbers` changed."""
    if changes:
        bound = bound._replace(numbers=bound.numbers | {"numbers": bound.numbers["numbers"]._replace(**changes)})
    if plan.splits == 1 or not stages & FINISH:  # the threads have no say in the schedule
        return bound.reusable(*schedule(plan, stages, 1))
    launches: dict[int, Callable[..., None]] = {}

    def launch(*tensors: Tensor | None) -> None:
        if (threads := torch.get_num_threads()) not in launches:
            launches[threads] = bound.reusable(*schedule(plan, stages, threads))
        launches[threads](*tensors)

    return launch


def prepare_forward(chain: Chain, like: Forward) -> Launch:
    plan, choices = _plan(chain, like.x, like.y)
    size, measuring = like.x.numel(), chain.norm == "batch"
    count, draw = size / plan.channels, _mask_drawer(chain, like, size)
    bound = forward_kernel(*choices).bind(
        **dict(zip(_FORWARD_NAMES, like, strict=True)),
        partials=_partials(plan) if measuring else None,
        plan=plan,
        numbers=Numbers(chain.pre_slope, chain.post_slope, chain.eps, chain.momentum or 0.0, count),
        terms=terms(chain.noise, chain.amount),
    )
    stages = REDUCE | FINISH | APPLY if measuring else APPLY
    whole, new_partials = _staged(bound, plan, stages), allocator(_partials(plan))
    averages = measuring and chain.momentum is None and like.batches is not None

    def launch(tensors: tuple, exchange: Exchange | None) -> None:
        if draw:
            tensors = draw(tensors)
        if not measuring:
            return whole(*tensors)
        if exchange is None and not averages:
            return whole(*tensors, new_partials())
        t, partials = Forward(*tensors), new_partials()
        momentum = 1 / (int(t.batches) + 1) if averages and t.batches is not None else chain.momentum or 0.0
        if exchange is None:
            return _staged(bound, plan, stages, momentum=momentum)(*t, partials)
        assert t.stats is not None
        _staged(bound, plan, REDUCE | FINISH)(*t, partials)
        mean, var = t.stats
        counts, mean, squares = exchange.moments(torch.stack((torch.full_like(mean, count), mean, var * count)))
        torch.stack((mean, squares / counts), out=t.stats)
        return _staged(bound, plan, APPLY, momentum=momentum, population=float(counts[0]))(*t, partials)

    return launch


def prepare_backward(chain: Chain, like: Backward) -> Launch:
    size, measured = like.grad_x.numel(), chain.norm == "batch"
    summing = measured or like.grad_weight is not None or like.grad_bias is not None
    plan, choices = _plan(chain, like.grad_x, like.grad_y)
    draw = _mask_drawer(chain, like, size)
    bound = backward_kernel(*choices, summing, measured and like.grad_residual is not None).bind(
        **dict(zip(_BACKWARD_NAMES, like, strict=True)),
        partials=_partials(plan) if summing else None,
        plan=plan,
        numbers=Numbers(chain.pre_slope, chain.post_slope, chain.eps, 0.0, size / plan.channels),
        terms=terms(chain.noise, chain.amount),
    )
    stages = REDUCE | FINISH | APPLY if measured else REDUCE | FINISH if summing else APPLY
    whole, new_partials = _staged(bound, plan, stages), allocator(_partials(plan))

    def launch(tensors: tuple, exchange: Exchange | None) -> None:
        if draw:
            tensors = draw(tensors)
        partials = new_partials() if summing else None
        if exchange is None or not measured:
            return whole(*tensors, partials)
        assert partials is not None
        _staged(bound, plan, REDUCE | FINISH)(*tensors, partials)
        partials[:2] = exchange.means(partials[:2])
        return _staged(bound, plan, APPLY, population=1.0)(*tensors, partials)

    return launch
