"""Batched image augmentation, MixUp and CutMix. Inputs that need a gradient take the plain-torch reference."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastreg import torch_internals as internals
from fastreg.ops import route
from fastreg.ops.augment import reference
from fastreg.ops.call import SEED, Call, Spec, if_given
from fastreg.ops.draws import ordered
from fastreg.ops.dropout import Output
from fastreg.ops.layout import is_channels_last, memory_format, standard_strides, strides_for
from fastreg.ops.op import Launch, Op
from fastreg_kernels import augment as spec

_captured_tables: dict[int, Tensor] = {}  # a CUDA graph reads its table at every replay


class Stage(NamedTuple):
    """One pass of the kernel, for images of one shape and dtype."""

    plan: spec.Plan
    table: tuple[float, ...]
    height: int  # of the output
    width: int
    dtype: torch.dtype
    working: torch.dtype  # to compute in
    random: bool


class Images(NamedTuple):
    x: Tensor
    indices: Tensor | None = None
    mean: Tensor | None = None
    std: Tensor | None = None
    seed: Tensor | None = None


def check_range(name: str, values: Tensor, count: int) -> None:
    """Refuse integers outside [0, count)."""
    if count and (not values.is_cpu or route.intercepted()):  # reading the values would stall the device
        internals.assert_on_device(
            values.clamp(0, count - 1).eq(values).all(), f"{name} holds a value that is out of range"
        )
    elif values.numel():
        lowest, highest = values.aminmax()
        if (wrong := lowest.item()) < 0 or (wrong := highest.item()) >= count:
            raise IndexError(f"{name} has to lie in [0, {count}), but holds {wrong}")


def _plane_extent(x: Tensor) -> int:
    return (x.shape[2] - 1) * x.stride(2) + (x.shape[3] - 1) * x.stride(3)


@functools.lru_cache(maxsize=256)
def _uploaded(table: tuple[float, ...], device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(table, dtype=torch.float32, device=device)


class _OverImages(Op):
    def strides(self, settings: Any, x: Tensor) -> tuple[int, ...]:
        return standard_strides(x)

    def obstacle(self, call: Call, t: Any) -> str | None:
        fits = t.x.dim() == 4 and all(route.certainly(size > 0) for size in t.x.shape[1:])
        return None if fits else "the input is not a batch of images"

    def result(self, call: Call, shape: tuple[int, ...], dtype: torch.dtype) -> Spec:
        return Spec(shape, dtype, strides_for(shape, is_channels_last(call.shape or (), call.strides or ())))


class Augment(_OverImages):
    name, Settings, Inputs, Outputs, uploads = "augment", Stage, Images, Output, True
    dtypes = (torch.uint8, *route.FLOATS)

    def obstacle(self, call: Call, t: Images) -> str | None:
        stage = call.settings
        if torch.float64 in (stage.working, stage.dtype, t.x.dtype):
            return "there is no kernel for float64"
        if reason := super().obstacle(call, t):
            return reason
        if t.indices is not None and t.indices.dim() != 1:
            return "the indices are not a vector"
        return spec.fault(stage.plan, stage.table, tuple(t.x.shape[1:]), (stage.height, stage.width))

    def expects(self, call: Call, t: Images) -> Any:
        strides = t.x.stride() if route.certainly(_plane_extent(t.x) < spec.MAX_EXTENT) else None
        indices = None if t.indices is None else Spec(t.indices.shape, torch.int64)
        vector, seed = Spec(t.x.shape[1:2], torch.float32), SEED if call.settings.random else None
        return Spec(t.x.shape, t.x.dtype, strides), indices, if_given(t.mean, vector), if_given(t.std, vector), seed

    def outputs(self, call: Call, t: Images) -> Any:
        stage, count = call.settings, (t.x if t.indices is None else t.indices).shape[0]
        return (self.result(call, (count, t.x.shape[1], stage.height, stage.width), stage.dtype),)

    def prepare(self, call: Call, like: Images, out: Output) -> Launch:
        stage, kernel = call.settings, route.kernels(call.backend, "augment").augment

        def launch(t: Images, out: Output) -> None:
            if t.indices is not None and t.indices.is_cpu:  # on a GPU a wrong one is fatal in torch too
                check_range("indices", t.indices, len(t.x))
            table = _uploaded(stage.table, t.x.device)
            if table.is_cuda and torch.cuda.is_current_stream_capturing():
                _captured_tables[id(table)] = table
            kernel(stage.plan, table, *t, out.y)

        return launch

    def reference(self, call: Call, t: Images) -> Tensor:
        stage, batch = call.settings, t.x if t.indices is None else t.x.index_select(0, t.indices)
        if stage.random and call.backend != "torch":
            uniforms = reference.uniforms(self.seed(t), batch.shape[0])
        else:
            sample = torch.rand if stage.random else torch.zeros
            uniforms = sample(batch.shape[0], spec.DRAWS, dtype=torch.float32, device=batch.device)
        table = torch.tensor(stage.table, dtype=stage.working, device=batch.device)
        size = (stage.height, stage.width)
        y = reference.augment(stage.plan, table, batch, t.mean, t.std, uniforms.to(stage.working), size)
        return y.to(stage.dtype).contiguous(memory_format=memory_format(t.x))


class Mixing(NamedTuple):
    """See `fastreg_kernels.augment`."""

    x: Tensor
    shares: Tensor
    centres: Tensor | None


class Mixed(NamedTuple):
    y: Tensor
    kept: Tensor


class NoSettings(NamedTuple):
    pass


class Mix(_OverImages):
    name, Settings, Inputs, Outputs, results = "mix", NoSettings, Mixing, Mixed, 2

    def expects(self, call: Call, t: Mixing) -> Any:
        y, kept = self.outputs(call, t)
        return y, kept, if_given(t.centres, Spec((t.x.shape[0], 2), kept.dtype))

    def outputs(self, call: Call, t: Mixing) -> Any:
        shares = Spec(t.x.shape[:1], torch.promote_types(t.x.dtype, torch.float32))
        return self.result(call, tuple(t.x.shape), t.x.dtype), shares

    def prepare(self, call: Call, like: Mixing, out: Mixed) -> Launch:
        kernel = route.kernels(call.backend, "augment").mix
        return lambda t, out: kernel(*t, *out)

    def reference(self, call: Call, t: Mixing) -> tuple[Tensor, Tensor]:
        y, kept = reference.mix(*t)
        return y.contiguous(memory_format=memory_format(t.x)), kept


augment_op, mix_op = Augment(), Mix()


def augment(
    stage: Stage, x: Tensor, indices: Tensor | None = None, mean: Tensor | None = None, std: Tensor | None = None
) -> Tensor:
    """Transform x, or x[indices]."""
    if indices is not None and _plane_extent(x) >= spec.MAX_EXTENT:  # the op would copy all the images
        x, indices = x[indices].contiguous(memory_format=memory_format(x)), None
    return augment_op(stage, Images(x, indices, mean, std))


def mix(x: Tensor, shares: Tensor, centres: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each image mixed with the one before it, and the share of itself that it keeps."""
    return mix_op(NoSettings(), Mixing(x, shares, centres))


def _draw_mixes(count: int, alpha: float, p: float, device: torch.device) -> Tensor:
    # Beta(alpha, alpha) is G / (G + G') for two gammas. G(alpha) = G(alpha + 1) U^(1 / alpha) would underflow for a
    # small alpha, so it is kept as a logarithm.
    logs = internals.standard_gamma(torch.full((2, count), alpha + 1, dtype=torch.float32, device=device)).log_()
    first, second = logs.sub_(torch.empty_like(logs).exponential_(), alpha=1 / alpha).unbind()
    uniforms = torch.rand(count, 3, dtype=torch.float32, device=device)
    shares = torch.where(uniforms[:, 0] < p, (first - second).sigmoid_(), 1)
    return torch.cat((shares[:, None], uniforms[:, 1:]), 1)


# For each image its share, which is 1 unless it is mixed, and the row and column of its box's centre.
draw_mixes = ordered(
    "draw_mixes",
    "SymInt count, float alpha, float p, Device device",
    _draw_mixes,
    lambda count, alpha, p, device: torch.empty(count, 3, dtype=torch.float32, device=device),
)
