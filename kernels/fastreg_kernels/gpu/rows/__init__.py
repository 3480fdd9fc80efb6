"""Launchers of the norms over rows. `fastreg_kernels.rows` describes their arguments."""

import functools
from typing import Any

import torch

from fastreg_kernels.gpu import formulas, tuning
from fastreg_kernels.gpu.launch import INTERPRETED, Series, hardware
from fastreg_kernels.gpu.memory import scratch
from fastreg_kernels.gpu.reductions import Table, fastreg_merge_sums
from fastreg_kernels.gpu.rows.backward_kernels import fastreg_row_backward, fastreg_row_means
from fastreg_kernels.gpu.rows.forward_kernels import fastreg_row_forward, fastreg_row_moments
from fastreg_kernels.gpu.rows.tiles import Steps, choose_tile
from fastreg_kernels.rows import Backward, Forward, Launch, Rows, working_dtype

_THREAD_BYTES = 64  # of each tile of values in the working dtype
_MOST_STEPS = 128  # bounds the rounding of a thread's float32 sums
_MERGED_COLUMNS, _MERGED_TERMS = (8192, 2) if INTERPRETED else (16, 32)


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


class _Plan:
    def __init__(self, settings: Rows, like: Forward | Backward, threads: int) -> None:
        x, terms = like[0], settings.terms()
        self.rows, self.width = settings.matrix(x.shape)
        self.dtype = working_dtype(x.dtype)
        each = _THREAD_BYTES // self.dtype.itemsize
        tile = choose_tile(self.rows, self.width, self.dtype, threads * each)
        steps = Steps(settings.centres(), formulas.perturbation(settings.perturbation()), settings.noise == "drop_path")
        self.constants: dict[str, Any] = {"STEPS": steps, "TILE": tile}
        self.threads = tile.rows * tile.columns // each
        self.tiles, self.chunks = _ceil_div(self.rows, tile.rows), _ceil_div(self.width, tile.columns)
        self.scalars = (self.rows, self.width, _ceil_div(self.rows, x.shape[0]), terms.scale, terms.threshold)


def prepare_forward(settings: Rows, like: Forward) -> Launch:
    plan, stats_shape = _Plan(settings, like, tuning.current.threads), settings.stats_shape(like.x.shape)
    arguments = (*plan.scalars, settings.eps), plan.threads
    measure = fastreg_row_moments.prepare(plan.tiles, *arguments, **plan.constants)
    forward = fastreg_row_forward.prepare(plan.tiles * plan.chunks, *arguments, **plan.constants)

    series = Series(Forward._fields, *[measure] * (plan.chunks > 1), forward)

    def with_scratch(tensors: tuple) -> None:
        series(*Forward._make(tensors)._replace(stats=tensors[0].new_empty(stats_shape, dtype=plan.dtype)))

    return with_scratch if plan.chunks > 1 and like.stats is None else lambda tensors: series(*tensors)


def prepare_backward(settings: Rows, like: Backward) -> Launch:
    wanted: dict[str, Any] = {"WEIGHT": like.grad_weight is not None, "BIAS": like.grad_bias is not None}
    summing, resident = any(wanted.values()), tuning.current.resident_threads
    plan = _Plan(settings, like, resident // 2)  # few large programs, as each writes two rows of partial sums
    chunked = plan.chunks > 1
    average = fastreg_row_means.prepare(plan.tiles, (plan.rows, plan.width), plan.threads, **plan.constants)

    @functools.cache
    def on(device: torch.device) -> Launch:  # the example tensors do not show the device
        slots, width = hardware(device).multiprocessors * resident // plan.threads, plan.width
        splits = (
            min(max(slots // plan.chunks, _ceil_div(plan.tiles, _MOST_STEPS)), plan.tiles) if summing else plan.tiles
        )
        programs = splits * plan.chunks
        backward = fastreg_row_backward.prepare(programs, plan.scalars, plan.threads, **plan.constants, **wanted)
        merge = fastreg_merge_sums.prepare(
            _ceil_div(width, _MERGED_COLUMNS),
            (*Table(0, splits * width, width, 1, splits), width, 0, 0.0, 0.0),
            UNITS=_MERGED_COLUMNS,
            TERMS=_MERGED_TERMS,
        )

        merge = merge.given(totals=None, stats=None)
        series = Series((*Backward._fields, "means", "partials"), *[average] * chunked, backward, *[merge] * summing)
        means = scratch((2 * plan.rows,), plan.dtype, device) if chunked else type(None)
        partials = scratch((2 * splits * width,), plan.dtype, device) if summing else type(None)
        return lambda tensors: series(*tensors, means(), partials())

    def launch(tensors: tuple) -> None:
        on(tensors[0].device)(tensors)

    return launch
