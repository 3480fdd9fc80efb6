"""The fused chain's launchers. Each is planned once, allocates one scratch buffer at most, and never waits for the GPU.

A pass that needs totals takes two launches: one for partial sums, and one whose programs each add up those that they
need. Where these are many, or go to other processes, a small launch in between adds them up once.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from fastreg_kernels import noise
from fastreg_kernels.chain import Backward, Chain, Exchange, Forward, Launch
from fastreg_kernels.gpu import formulas, tuning
from fastreg_kernels.gpu.chain.backward_kernels import fastreg_backward
from fastreg_kernels.gpu.chain.forward_kernels import fastreg_forward, fastreg_moments
from fastreg_kernels.gpu.chain.plan import MERGED_TERMS, Plan, Work, make_plan
from fastreg_kernels.gpu.chain.steps import Steps
from fastreg_kernels.gpu.launch import Kernel, Prepared, Series
from fastreg_kernels.gpu.memory import scratch
from fastreg_kernels.gpu.reductions import Table, fastreg_merge_moments, fastreg_merge_sums
from fastreg_kernels.steps.activations import activation
from fastreg_kernels.steps.perturbations import perturbation

_NO_TABLE = Table(0, 0, 0, 1, 0)
_MERGING_THREADS = 256
_NO_PARAMETERS = {"grad_weight": None, "grad_bias": None}


class _Planner:
    """Prepares the launches for inputs of one shape, layout and dtype, on one device."""

    def __init__(self, chain: Chain, like: Tensor, device: torch.device, exchanged: bool) -> None:
        self.shape, self.last, self.itemsize = like.shape, not like.is_contiguous(), like.element_size()
        self.device, self.exchanged, self.masked = device, exchanged, chain.masked
        self.dtype = torch.promote_types(like.dtype, torch.float32)
        samples, self.channels = like.shape[:2]
        self.group_width = chain.group_width(self.channels) if chain.norm == "group" else 0
        self.units = samples * self.channels // self.group_width if self.group_width else self.channels
        self.population = like.numel() // self.units

    def plan(self, work: Work) -> Plan:
        work = work._replace(masked=self.masked, group_width=self.group_width, exchanged=self.exchanged)
        return make_plan(self.shape, self.last, self.itemsize, self.device, work, tuning.current)

    def sweep(
        self, chain: Chain, inputs: int, merges: bool, backward: bool, table: Table, *last: float
    ) -> tuple[Prepared, Plan]:
        """A launch that runs every step. It reads `table`, and `last` are its kernel's own scalars."""
        kind = perturbation(chain.noise).linear_part if backward else chain.noise
        pre, post = formulas.activation(chain.pre), formulas.activation(chain.post)
        flags = chain.window, chain.padding, chain.drop_path, chain.winners_suffice(), chain.measures()
        pool = Chain(window=chain.window, padding=chain.padding, ceil_mode=chain.ceil_mode) if chain.window else None
        heavy = (activation(chain.pre).heavy or activation(chain.post).heavy) + (kind != "")
        plan = self.plan(Work(inputs, bool(chain.norm), merges, heavy, pool, backward))
        numbers = chain.pre_slope, chain.post_slope, chain.eps, *noise.terms(chain.noise, chain.amount)
        launch = (fastreg_backward if backward else fastreg_forward).prepare(
            plan.programs,
            (*plan.sizes, *numbers, self.shape[1:].numel(), *table, self.group_width, *last),
            *plan.options,
            STEPS=Steps(pre, tl.constexpr(chain.norm), post, formulas.perturbation(kind), *flags),
            TILE=plan.tile,
            EXCHANGED=self.exchanged and table is not _NO_TABLE,
        )
        return launch, plan

    def merge(self, kernel: Kernel, table: Table, units: int, at_once: int, *last: float, **constants: Any) -> Prepared:
        each = tuning.current.merged // at_once
        scalars = *table, units, *last
        return kernel.prepare(-(-units // each), scalars, _MERGING_THREADS, UNITS=each, TERMS=at_once, **constants)

    def totals(self, start: int) -> Table:
        """What a merging launch writes."""
        return Table(start, self.units, 0, 1, 1)


def _forward(chain: Chain, like: Forward, device: torch.device, exchanged: bool) -> Launch:
    planner = _Planner(chain, like.x, device, exchanged)
    inputs, rate = 1 + chain.residual, (chain.momentum or 0.0, int(chain.momentum is None))
    if not chain.measures():
        alone = Series(
            Forward._fields, planner.sweep(chain, inputs, False, False, _NO_TABLE, *rate)[0].given(partials=None)
        )
        return lambda tensors, exchange: alone(*tensors)

    def forward(table: Table) -> Prepared:
        return planner.sweep(chain, inputs, True, False, table, *rate)[0]

    plan, units = planner.plan(Work(1, True, True, activation(chain.pre).heavy)), planner.units
    scalars, pre = (*plan.sizes, chain.pre_slope), formulas.activation(chain.pre)
    measure = fastreg_moments.prepare(plan.programs, scalars, *plan.options, PRE=pre, TILE=plan.tile)
    size, names = 4 * plan.partials.field, (*Forward._fields, "partials")
    merge = planner.merge(fastreg_merge_moments, plan.partials, units, plan.at_once, size, EXCHANGED=exchanged)
    partials = scratch((size + 4 * units,), planner.dtype, device)
    if not exchanged:
        rest = (
            [merge.given(totals="partials"), forward(planner.totals(size))] if plan.staged else [forward(plan.partials)]
        )
        series = Series(names, measure, *rest)
        return lambda tensors, exchange: series(*tensors, partials())

    before, totals = Series((*names, "totals"), measure, merge), scratch((3, units), torch.float64, device)
    after = functools.cache(lambda processes: Series(names, forward(Table(0, units, 3 * units, 1, processes))))

    def launch(tensors: tuple, exchange: Any) -> None:
        before(*tensors, partials(), local := totals())
        gathered = exchange.gathered(local)
        after(len(gathered))(*tensors, gathered)

    return launch


def _stored_exactly(chain: Chain, dtype: torch.dtype) -> bool:
    """Whether the residual's gradient loses nothing when it is rounded to `dtype`."""
    return dtype.itemsize >= 4 or (activation(chain.post).is_gate and not chain.noise and chain.window < 3)


def _backward(chain: Chain, like: Backward, device: torch.device, exchanged: bool) -> Launch:
    planner = _Planner(chain, like.grad_x, device, exchanged)
    inputs, units = 1 + (not chain.window) + (like.residual is not None), planner.units
    parameters, grouped = like.grad_weight is not None or like.grad_bias is not None, chain.norm == "group"
    first, plan = planner.sweep(chain, inputs, parameters or chain.measures(), True, _NO_TABLE, 0)
    if not parameters and not chain.measures():
        alone = Series(Backward._fields, first.given(partials=None, sums=None))
        return lambda tensors, exchange: alone(*tensors)

    table, names = plan.partials, (*Backward._fields, "partials")
    size = (4 if grouped else 2) * table.field
    partials, start = scratch((size + 3 * units,), planner.dtype, device), 0 if exchanged else size
    numbers = start, planner.population, chain.eps
    merge = planner.merge(fastreg_merge_sums, table, units, plan.at_once, *numbers)
    first = first.given(sums=None, **_NO_PARAMETERS)
    if not chain.measures():
        series = Series(names, first, merge.given(totals=None))
        return lambda tensors, exchange: series(*tensors, partials())

    sources: dict[str, str | None] = {"grad_residual": None, "partials": None, "sums": "partials"}
    if like.grad_residual is not None and _stored_exactly(chain, like.grad_x.dtype):
        # The residual's gradient is also that of the norm's branch. Read it back, in place of grad_y and the residual.
        chain, inputs = chain._replace(residual=False, post="", noise="", window=0, padding=0), 2
        sources |= {"grad_y": "grad_residual"} | dict.fromkeys(("residual", "bias", "seed", "winners"))
    totals = planner.totals(start) if plan.staged or exchanged else table
    first, second = first.given(grad_x=None), planner.sweep(chain, inputs, True, True, totals, planner.population)[0]
    second = second.given(**sources, **_NO_PARAMETERS if grouped or exchanged else {})
    if not exchanged:
        between = [merge.given(totals="partials", stats=None, **_NO_PARAMETERS)] * plan.staged
        if grouped and parameters:
            by_channel = Table(2 * table.field, table.field, planner.channels, 1, table.field // planner.channels)
            merge = planner.merge(fastreg_merge_sums, by_channel, planner.channels, MERGED_TERMS, *numbers)
            between.append(merge.given(totals=None, stats=None))
        series = Series(names, first, *between, second)
        return lambda tensors, exchange: series(*tensors, partials())

    # The parameters' gradients are this process's own, so they come before the exchange.
    before, after = Series((*names, "totals"), first, merge), Series(names, second)
    own_totals = scratch((3, units), torch.float64, device)

    def launch(tensors: tuple, exchange: Any) -> None:
        before(*tensors, partials(), local := own_totals())
        after(*tensors, exchange.summed(local))

    return launch


def _lazily(plan: Callable[[Chain, Any, torch.device, bool], Launch], chain: Chain, like: Any) -> Launch:
    """Plans at the first call, as the example tensors show neither the device nor whether processes synchronise."""
    like, planned = like._make(None if tensor is None else tensor.detach().to("meta") for tensor in like), {}

    def launch(tensors: tuple, exchange: Exchange | None) -> None:
        key = tensors[0].get_device(), exchange is not None
        if key not in planned:
            planned[key] = plan(chain, like, tensors[0].device, key[1])
        planned[key](tensors, exchange)

    return launch


prepare_forward = functools.partial(_lazily, _forward)
prepare_backward = functools.partial(_lazily, _backward)
