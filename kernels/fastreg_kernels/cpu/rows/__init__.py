"""Launchers of the norms over rows. `fastreg_kernels.rows` describes their arguments.

The work is divided by shape alone, so any thread count gives the same bits.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from fastreg_kernels.cpu.buffer import LINE_BYTES, STREAMED_BYTES
from fastreg_kernels.cpu.dropout import prepare_bitmap
from fastreg_kernels.cpu.memory import allocator, placeholder
from fastreg_kernels.cpu.philox import MASK_SPAN
from fastreg_kernels.cpu.rows.backward_kernel import COLUMNS, ROWS, backward_kernel
from fastreg_kernels.cpu.rows.forward_kernel import STACK_WIDTH, forward_kernel
from fastreg_kernels.cpu.rows.walk import Plan
from fastreg_kernels.cpu.runtime import Kernel, Step
from fastreg_kernels.cpu.simd import LANES
from fastreg_kernels.rows import Backward, Forward, Launch, Rows

_UNIT = 1 << 14  # elements that are worth a thread
_CORES = 64  # the most that the tasks are meant to fill
_FEWEST_SPLITS = 8  # where the rows are few and long
_CHEAP_SPLIT = 32  # rows in a split that repay clearing and merging its two lines of sums
_LONGEST_SPLIT = 128  # the most rows in a split, which bounds the rounding error of those sums
_AHEAD = 4096  # elements that cover the memory's latency


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _plan(settings: Rows, like: Forward | Backward, outputs: list[Tensor | None]) -> Plan:
    x = like[0]
    rows, width = settings.matrix(x.shape)
    few = max(_ceil_div(rows, _FEWEST_SPLITS), _ceil_div(_UNIT, width), 2)
    split = min(max(_ceil_div(rows, _CORES), min(few, _CHEAP_SPLIT)), _LONGEST_SPLIT)
    written = [t for t in outputs if t is not None]
    whole_lines = all(width * t.itemsize % LINE_BYTES == 0 for t in written)
    streams = whole_lines and sum(t.nbytes for t in written) >= STREAMED_BYTES
    return Plan(rows, width, split, _ceil_div(rows, x.shape[0]), _AHEAD, streams, settings.eps)


def _launch(
    kernel: Kernel, settings: Rows, like: Forward | Backward, plan: Plan, partials: Tensor | None, *steps: Step
) -> Launch:
    draw: Callable[[Tensor], Tensor] | None = None
    if settings.noise == "drop_path":
        draw = prepare_bitmap(like[0].shape[0], settings.terms().threshold)
    elif settings.noise and plan.width % MASK_SPAN:
        draw = prepare_bitmap(like[0].numel(), settings.terms().threshold)
    bitmap = placeholder(torch.int64) if draw else None
    bound = kernel.bind(**like._asdict(), bitmap=bitmap, partials=partials, plan=plan, terms=settings.terms())
    run, seed = bound.reusable(*steps), like._fields.index("seed")
    new_partials = None if partials is None else allocator(partials)

    def launch(tensors: tuple) -> None:
        run(*tensors, draw(tensors[seed]) if draw else None, new_partials() if new_partials else None)

    return launch


def prepare_forward(settings: Rows, like: Forward) -> Launch:
    plan = _plan(settings, like, [like.y, like.summed])
    if plan.width > STACK_WIDTH and (settings.noise or like.residual is not None):
        plan = plan._replace(streams=False)  # the sum was just written to y, so y is in cache
    step = Step(plan.rows, _ceil_div(_UNIT, max(plan.width, MASK_SPAN)))
    return _launch(forward_kernel(settings.norm, settings.noise), settings, like, plan, None, step)


def prepare_backward(settings: Rows, like: Backward) -> Launch:
    plan = _plan(settings, like, [like.grad_x, like.grad_residual])
    summing = like.grad_weight is not None or like.grad_bias is not None
    plan = plan if summing else plan._replace(split=1)
    splits, vectors = _ceil_div(plan.rows, plan.split), _ceil_div(plan.width, LANES)
    steps, partials = [Step(splits, _ceil_div(_UNIT, plan.split * max(plan.width, MASK_SPAN)), ROWS)], None
    if summing:
        steps.append(Step(vectors, _ceil_div(_UNIT, splits * LANES), COLUMNS))
        partials = placeholder(like.stats.dtype, 2 * splits, vectors * LANES)
    return _launch(backward_kernel(settings.norm, settings.noise, summing), settings, like, plan, partials, *steps)
