"""Launchers of attention with dropout. `fastreg_kernels.attention` describes their arguments."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from fastreg_kernels.attention import Attention, Backward, Forward, Launch
from fastreg_kernels.cpu.attention.backward_kernel import backward_kernel
from fastreg_kernels.cpu.attention.forward_kernel import forward_kernel
from fastreg_kernels.cpu.attention.plan import BackwardPlan, ForwardPlan, Problem, Strides, scratch_size
from fastreg_kernels.cpu.memory import allocator, placeholder
from fastreg_kernels.cpu.runtime import Kernel, Step

_GRAIN = 1 << 18  # multiplications that are worth a thread
_RUNS = 16  # a thread claims its tasks in about this many runs of neighbours, within which it can prefetch


def _prepare(
    kernel: Kernel, problem: Problem, plan: ForwardPlan | BackwardPlan, rounds: int, tensors: dict[str, Any]
) -> Callable[..., None]:
    """Prepares a launch for tensors like these. Each thread has its own scratch, and takes tasks as it becomes free."""
    dtype, size = tensors["stats"].dtype, scratch_size(plan.regions(problem))
    bound = kernel.bind(
        **tensors | {"seed": placeholder(torch.int64)},
        scratch=placeholder(dtype),
        counters=placeholder(torch.int64),
        problem=problem,
        plan=plan,
        run=1,
        **{f"{name}_strides": Strides.of(tensor) for name, tensor in tensors.items() if name != "seed"},
    )
    work = problem.batches * problem.heads * problem.queries * problem.keys * (problem.key_size + problem.value_size)
    most_threads, new_counters = max(1, min(plan.tasks, work // _GRAIN)), allocator(placeholder(torch.int64, rounds))
    at = list(tensors).index("seed")

    @functools.cache
    def for_threads(threads: int) -> Callable[..., None]:
        numbers = bound.numbers | {"run": max(1, plan.tasks // (threads * _RUNS))}
        run = bound._replace(numbers=numbers).reusable(*(Step(threads, stage=stage) for stage in range(rounds)))
        new_scratch = allocator(placeholder(dtype, threads, size))
        return lambda *given: run(*given, new_scratch(), new_counters().zero_())

    def launch(*given: Any) -> None:
        if given[at] is None:  # the seed is not read then, and passing any pointer saves compiling a variant for None
            given = (*given[:at], given[0], *given[at + 1 :])
        for_threads(min(torch.get_num_threads(), most_threads))(*given)

    return launch


def prepare_forward(settings: Attention, like: Forward) -> Launch:
    problem = Problem.of(settings, like)
    run = _prepare(forward_kernel(), problem, ForwardPlan.of(problem), 1, like._asdict())
    return lambda tensors: run(*tensors)


def prepare_backward(settings: Attention, like: Backward) -> Launch:
    problem, dtype = Problem.of(settings, like), like.stats.dtype
    # A mask that is the same for all keys does not change the softmax, so its gradient is zero and needs no sums.
    mask_sums = None
    if like.grad_mask is not None and like.grad_mask.shape[3] > 1:
        mask_sums = placeholder(dtype, *like.grad_mask.shape)
    plan = BackwardPlan.of(problem, mask_sums)

    # Between rounds, partial sums are kept in the gradients themselves. Half types get float32 buffers for them.
    in_place, carried = like.query.dtype == dtype, [like.grad_query, like.grad_key, like.grad_value]
    if not in_place:
        carried = [placeholder(dtype, *(gradient.shape if plan.hands > 1 else (0,) * 4)) for gradient in carried]
    allocators = [] if in_place else [allocator(sums) for sums in carried]
    named = dict(zip(("carried_query", "carried_key", "carried_value"), carried, strict=True))
    run = _prepare(backward_kernel(), problem, plan, plan.hands, like._replace(grad_mask=mask_sums)._asdict() | named)

    def launch(tensors: tuple) -> None:
        t = Backward(*tensors)
        between = [t.grad_query, t.grad_key, t.grad_value] if in_place else [allocate() for allocate in allocators]
        if t.grad_mask is None:
            return run(*t, *between)
        sums = t.grad_mask.zero_() if t.grad_mask.dtype == dtype else torch.zeros_like(t.grad_mask, dtype=dtype)
        run(*t._replace(grad_mask=None if mask_sums is None else sums), *between)
        t.grad_mask.copy_(sums)

    return launch
