"""Launchers of the depthwise convolution. `fastreg_kernels.depthwise` describes their arguments."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastreg_kernels.chain import Chain
from fastreg_kernels.cpu.chain import numbers_of
from fastreg_kernels.cpu.chain.stages import APPLY, FINISH, REDUCE
from fastreg_kernels.cpu.depthwise.backward_kernel import SUMS, backward_kernel
from fastreg_kernels.cpu.depthwise.forward_kernel import MOMENTS, forward_kernel
from fastreg_kernels.cpu.depthwise.norms import backward_tensors, forward_tensors, stages_of
from fastreg_kernels.cpu.depthwise.plan import Plan, make_plan
from fastreg_kernels.cpu.depthwise.walk import MERGE, START, SWEEP
from fastreg_kernels.cpu.memory import allocator, placeholder
from fastreg_kernels.cpu.runtime import Kernel, Step
from fastreg_kernels.cpu.simd import LANES
from fastreg_kernels.depthwise import Backward, Depthwise, Forward, Launch

_GRAIN = 1 << 17  # multiplications that are worth a thread
_FINISHED = 1024  # vectors of partial sums that are worth a thread


def _plan(settings: Depthwise, x: Tensor, backward: bool) -> Plan:
    return make_plan(settings, x.shape, not x.is_contiguous(memory_format=torch.channels_last), backward)


def _sweep(
    build: Callable[..., Kernel], settings: Depthwise, plan: Plan, rows: int, tensors: dict[str, Any]
) -> Callable[..., Any]:
    """Prepares the sweep for tensors like these. The launch returns the partial sums, with `rows` rows for each
    split.
    """
    head, tail, dtype = settings.head(), settings.tail(), torch.promote_types(tensors["x"].dtype, torch.float32)
    partials, positions = placeholder(torch.float64, plan.splits, rows, plan.channels), plan.out_height * plan.out_width
    bound = build((head.norm, head.post), (tail.norm, tail.post), not plan.staged).bind(
        **tensors,
        partials=partials if rows else None,
        scratch=placeholder(dtype),
        plan=plan,
        head=numbers_of(head, plan.batch * plan.height * plan.width),
        tail=numbers_of(tail, plan.batch * positions),
    )
    work = plan.batch * positions * plan.channels * plan.taps
    most_threads = max(1, min(plan.groups * plan.splits, work // _GRAIN))
    new_partials, merged = allocator(partials), 1 + _FINISHED // (plan.splits * rows + 4)

    @functools.cache
    def for_threads(threads: int) -> Callable[..., Any]:
        run = bound.reusable(Step(1, 1, START), Step(threads, 1, SWEEP), Step(plan.blocks, merged, MERGE))
        new_scratch = allocator(placeholder(dtype, LANES + threads * plan.scratch))

        def launch(*given: Tensor | None) -> Any:
            sums = new_partials() if rows else None
            run(*given, sums, new_scratch())
            return sums

        return launch

    return lambda *given: for_threads(min(torch.get_num_threads(), most_threads))(*given)


def _averages(norm: str, momentum: float | None, batches: Tensor | None) -> bool:
    return norm == "batch" and momentum is None and batches is not None


def prepare_forward(settings: Depthwise, like: Forward) -> Launch:
    head, tail = settings.head(), settings.tail()
    sides = (("head", head, like.head_batches), ("tail", tail, like.tail_batches))
    if cumulative := [side for side, chain, batches in sides if _averages(chain.norm, chain.momentum, batches)]:

        def averaging(tensors: tuple) -> None:
            t = Forward(*tensors)
            momenta: Any = {f"{side}_momentum": 1 / (int(getattr(t, f"{side}_batches")) + 1) for side in cumulative}
            prepare_forward(settings._replace(**momenta), like)(tensors)

        return averaging

    def of_head(t: Any) -> Any:
        return forward_tensors(t.x, t[3:8], t.x, t.stats)  # x fills y's slot, as these stages write no output

    def of_tail(t: Any) -> Any:
        return forward_tensors(t.z, t[8:13], t.y, t.stats[1])

    def of_sweep(t: Forward) -> tuple:
        return t if tail.norm else t._replace(z=t.y)

    plan, measures = _plan(settings, like.x, False), tail.norm == "batch"
    measure = stages_of(head, REDUCE | FINISH, of_head(like)) if head.norm == "batch" else None
    sweep = _sweep(forward_kernel, settings, plan, MOMENTS * measures, Forward(*of_sweep(like))._asdict())
    apply = stages_of(tail, APPLY, of_tail(like)) if measures else None

    def launch(tensors: tuple) -> None:
        t = Forward(*tensors)
        if measure:
            measure(of_head(t))
        sums = sweep(*of_sweep(t))
        if apply:
            apply(of_tail(t), sums)

    return launch


def prepare_backward(settings: Depthwise, like: Backward) -> Launch:
    head, tail = settings.head(), settings.tail()

    def of_tail(t: Any) -> Any:
        grads = t.grad_tail_weight, t.grad_tail_bias
        return backward_tensors(t.grad_y, t.z, (t.tail_weight, t.tail_bias), t.stats[1], t.z, grads)

    def of_head(t: Any) -> Any:
        grads = t.grad_head_weight, t.grad_head_bias
        return backward_tensors(t.grad_x, t.x, (t.head_weight, t.head_bias), t.stats, t.grad_x, grads)

    # For a "batch" norm, the chain's REDUCE and FINISH stages only compute sums. A "running" tail needs the same sums
    # for its parameters' gradients, so it runs these stages as if it were "batch".
    sums = tail.norm == "batch" or like.grad_tail_weight is not None or like.grad_tail_bias is not None
    reduce = stages_of(tail._replace(norm="batch"), REDUCE | FINISH, of_tail(like)) if sums else None
    plan, tail_sums = _plan(settings, like.x, True), placeholder(torch.float64) if sums else None
    sweep = _sweep(backward_kernel, settings, plan, SUMS + plan.taps, like._asdict() | {"tail_sums": tail_sums})
    apply = stages_of(Chain(norm="batch", eps=head.eps), APPLY, of_head(like)) if head.norm == "batch" else None

    def launch(tensors: tuple) -> None:
        t = Backward(*tensors)
        head_sums = sweep(*t, reduce(of_tail(t)) if reduce else None)
        if apply:
            apply(of_head(t), head_sums)

    return launch
