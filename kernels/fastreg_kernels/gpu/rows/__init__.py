"""Launchers of the norms over rows. `fastreg_kernels.rows` describes their arguments."""

from typing import Any

from fastreg_kernels.gpu import formulas, tuning
from fastreg_kernels.gpu.launch import INTERPRETED, hardware
from fastreg_kernels.gpu.rows.backward_kernels import (
    fastreg_row_backward,
    fastreg_row_means,
    fastreg_row_parameter_gradients,
)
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
    scalars = (*plan.scalars, settings.eps)

    def launch(tensors: tuple) -> None:
        t = Forward._make(tensors)
        warps = plan.threads // hardware(t.x.device).warp_size
        if plan.chunks > 1:
            t = t._replace(stats=t.x.new_empty(stats_shape, dtype=plan.dtype)) if t.stats is None else t
            fastreg_row_moments(plan.tiles, (t.x, t.residual, t.seed, t.y, t.stats), scalars, warps, **plan.constants)
        fastreg_row_forward(plan.tiles * plan.chunks, t, scalars, warps, **plan.constants)

    return launch


def prepare_backward(settings: Rows, like: Backward) -> Launch:
    wanted: dict[str, Any] = {"WEIGHT": like.grad_weight is not None, "BIAS": like.grad_bias is not None}
    summing, resident = any(wanted.values()), tuning.current.resident_threads
    plan = _Plan(settings, like, resident // 2)  # large programs, as each leaves two lines of sums

    def launch(tensors: tuple) -> None:
        t, means, partials, splits = Backward._make(tensors), None, None, plan.tiles
        multiprocessors, warp_size = hardware(t.grad_y.device)
        warps = plan.threads // warp_size
        if plan.chunks > 1:
            means = t.stats.new_empty((plan.rows, 2))
            inputs = (t.grad_y, t.summed, t.weight, t.stats, means)
            fastreg_row_means(plan.tiles, inputs, (plan.rows, plan.width), warps, **plan.constants)
        if summing:
            slots = multiprocessors * resident // plan.threads
            splits = min(max(slots // plan.chunks, _ceil_div(plan.tiles, _MOST_STEPS)), plan.tiles)
            partials = t.stats.new_empty((splits, 2, plan.width))
        pointers = (t.grad_y, t.grad_summed, t.summed, t.weight, t.stats, t.seed, t.grad_x, t.grad_residual)
        fastreg_row_backward(
            splits * plan.chunks, (*pointers, means, partials), plan.scalars, warps, **plan.constants, **wanted
        )
        if summing:
            fastreg_row_parameter_gradients(
                _ceil_div(plan.width, _MERGED_COLUMNS),
                (partials, t.grad_weight, t.grad_bias),
                (plan.width, splits),
                COLUMNS=_MERGED_COLUMNS,
                TERMS=_MERGED_TERMS,
            )

    return launch
