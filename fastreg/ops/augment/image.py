"""One pass of the augmentation kernels over a batch of images."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastreg import torch_internals as internals
from fastreg.ops import route
from fastreg.ops.augment import reference
from fastreg.ops.augment.launches import launch
from fastreg.ops.augment.tables import uploaded
from fastreg.ops.call import SEED, Call, Spec, if_given
from fastreg.ops.layout import is_channels_last, memory_format, standard_strides, strides_for
from fastreg.ops.op import Launch, Op
from fastreg_kernels import augment as spec

IMAGE_DTYPES = (torch.uint8, *route.FLOATS)
MASK_DTYPES = (torch.uint8, torch.int16, torch.int32, torch.int64)


class Stage(NamedTuple):
    """The settings of one pass, for images of one shape and dtype."""

    plan: spec.Plan
    table: tuple[float, ...]
    height: int  # of the output
    width: int
    dtype: torch.dtype
    working: torch.dtype  # the dtype of the arithmetic
    random: bool
    mask_fill: int = 0


class Images(NamedTuple):
    """The tensors of one pass, as `fastreg_kernels.augment` describes them."""

    x: Tensor
    indices: Tensor | None = None
    mean: Tensor | None = None
    std: Tensor | None = None
    boxes: Tensor | None = None
    operations: Tensor | None = None
    masks: Tensor | None = None  # [M, any, H, W]
    seed: Tensor | None = None


class Augmented(NamedTuple):
    y: Tensor
    masks: Tensor | None


def check_range(name: str, values: Tensor, count: int) -> None:
    """Refuse integers outside [0, count)."""
    if count and (not values.is_cpu or route.intercepted()):  # reading the values would stall a GPU or stop a trace
        internals.assert_on_device(
            values.clamp(0, count - 1).eq(values).all(), f"{name} holds a value that is out of range"
        )
    elif values.numel():
        lowest, highest = values.aminmax()
        if (wrong := lowest.item()) < 0 or (wrong := highest.item()) >= count:
            raise IndexError(f"{name} has to lie in [0, {count}), but holds {wrong}")


def is_readable(x: Tensor, resized: bool = False) -> bool:
    """Whether the kernels can read an image or a batch without a copy."""
    shape, strides = x.shape, x.stride()
    near = route.certainly((shape[-2] - 1) * strides[-2] + (shape[-1] - 1) * strides[-1] < spec.MAX_EXTENT)
    return near and (not resized or spec.in_runs(shape, strides))


def stage_obstacle(stage: Stage, x: Tensor, operations: Tensor | None, masks: Tensor | None) -> str | None:
    """Why the kernels cannot run this pass. x and the masks are batches, or the first items of lists."""
    if torch.float64 in (x.dtype, stage.working, stage.dtype):
        return "there is no kernel for float64"
    if operations is not None and operations.dim() != 3:
        return "the operations are malformed"
    if masks is not None and not (masks.dtype in MASK_DTYPES and masks.dim() == x.dim() and masks.shape[-3] > 0):
        return "the masks are malformed"
    return spec.fault(stage.plan, stage.table, tuple(x.shape[-3:]), (stage.height, stage.width))


def parameter_specs(stage: Stage, t: Images, count: int, channels: int) -> dict[str, Spec | None]:
    """What the kernels expect of the small tensors, for `count` images."""
    vector, steps = Spec((channels,), torch.float32), stage.plan.steps
    operations = (count, 1 if t.operations is None else t.operations.shape[1], spec.OPERATION)
    return {
        "mean": if_given(t.mean, vector),
        "std": if_given(t.std, vector),
        "boxes": Spec((count, 2, 4), torch.int64) if steps & spec.RESIZE else None,
        "operations": Spec(operations, torch.float32) if steps & spec.POLICY else None,
        "seed": SEED if stage.random else None,
    }


def in_torch(stage: Stage, t: Images, count: int) -> Augmented:
    """Runs the pass in torch's ops, with the kernels' random numbers. `t.x` and `t.masks` may be lists."""
    size, device = (stage.height, stage.width), (t.x if t.boxes is None else t.boxes).device
    table, uniforms = uploaded(stage.table, stage.working, device), reference.uniforms(t.seed, count, device)
    y = reference.augment(stage.plan, table, t.x, t.mean, t.std, uniforms.to(table), size, t.boxes, t.operations)
    if t.masks is None:
        return Augmented(y.to(stage.dtype), None)
    values = reference.draw(table, uniforms.to(table))
    masks = reference.follow(stage.plan.nearest(), table, t.masks, stage.mask_fill, values, size, t.boxes, t.operations)
    return Augmented(y.to(stage.dtype), masks)


class OverImages(Op):
    def strides(self, settings: Any, x: Tensor) -> tuple[int, ...]:
        return standard_strides(x)

    def obstacle(self, call: Call, t: Any) -> str | None:
        fits = t.x.dim() == 4 and all(route.certainly(size > 0) for size in t.x.shape[1:])
        return None if fits else "the input is not a batch of images"

    def result(self, call: Call, shape: tuple[int, ...], dtype: torch.dtype) -> Spec:
        return Spec(shape, dtype, strides_for(shape, is_channels_last(call.shape or (), call.strides or ())))


def _count(t: Images) -> int:
    return (t.x if t.indices is None else t.indices).shape[0]


class Augment(OverImages):
    name, Settings, Inputs, Outputs, results, uploads = "augment", Stage, Images, Augmented, 2, True
    dtypes = IMAGE_DTYPES

    def draws(self, settings: Stage) -> bool:
        return settings.random

    def obstacle(self, call: Call, t: Images) -> str | None:
        if t.indices is not None and t.indices.dim() != 1:
            return "the indices are not a vector"
        return super().obstacle(call, t) or stage_obstacle(call.settings, t.x, t.operations, t.masks)

    def expects(self, call: Call, t: Images) -> Any:
        x, masks = t.x, t.masks
        specs = parameter_specs(call.settings, t, _count(t), x.shape[1])
        specs["x"] = Spec(x.shape, x.dtype, x.stride() if is_readable(x, t.boxes is not None) else None)
        specs["indices"] = if_given(t.indices, Spec((_count(t),), torch.int64))
        if masks is not None:
            shape = (x.shape[0], masks.shape[1], *x.shape[2:])
            specs["masks"] = Spec(shape, masks.dtype, masks.stride() if is_readable(masks) else None)
        return [specs.get(name) for name in Images._fields]

    def outputs(self, call: Call, t: Images) -> Any:
        size = call.settings.height, call.settings.width
        y = self.result(call, (_count(t), t.x.shape[1], *size), call.settings.dtype)
        return y, None if t.masks is None else Spec((_count(t), t.masks.shape[1], *size), t.masks.dtype)

    def prepare(self, call: Call, like: Images, out: Augmented) -> Launch:
        def run(t: Images, out: Augmented) -> None:
            if t.indices is not None and t.indices.is_cpu:  # on a GPU, a bad index is fatal in torch too
                check_range("indices", t.indices, len(t.x))
            images = spec.Batch(t.x, None, t.indices, t.boxes, t.operations, t.seed)
            launch(call, images, None if t.masks is None else images._replace(x=t.masks), t.mean, t.std, *out)

        return run

    def reference(self, call: Call, t: Images) -> tuple[Tensor, Tensor | None]:
        seed = self.seed(t) if call.settings.random else None
        y, masks = in_torch(call.settings, _gathered(t)._replace(seed=seed), _count(t))
        return y.contiguous(memory_format=memory_format(t.x)), masks


augment_op = Augment()


def _gathered(t: Images) -> Images:
    if t.indices is None:
        return t
    x = t.x.index_select(0, t.indices).contiguous(memory_format=memory_format(t.x))
    return t._replace(x=x, indices=None, masks=None if t.masks is None else t.masks.index_select(0, t.indices))


def augment(stage: Stage, t: Images) -> tuple[Tensor, Tensor | None]:
    """Transforms x, or x[indices], and gives the masks the same geometry."""
    if t.indices is not None and not (
        is_readable(t.x, t.boxes is not None) and (t.masks is None or is_readable(t.masks))
    ):
        t = _gathered(t)  # select the batch first, or the op would copy the whole data set to make it readable
    return augment_op(stage, t)
