"""One pass of the augmentation kernels over a list of images whose sizes differ.

An `Op` binds a call once for each set of shapes, but the shapes of a list rarely repeat. So this is not an `Op`: every
call checks its images, and gives the kernel a table of their addresses and sizes.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastreg.ops import library, route
from fastreg.ops.augment import image
from fastreg.ops.augment.image import IMAGE_DTYPES, Images, Stage
from fastreg.ops.augment.launches import launch
from fastreg.ops.augment.tables import resident
from fastreg.ops.call import Call, arguments, from_arguments, parameters
from fastreg.ops.layout import extent
from fastreg_kernels import augment as spec

_TENSORS = (
    "Tensor[] x, Tensor? indices, Tensor? mean, Tensor? std, Tensor boxes, Tensor? operations, Tensor[] masks, "
    "Tensor? seed"
)
_PARAMETERS = ", ".join([_TENSORS, *parameters(Stage)])


def kernel_backend(asked: str, tensors: Sequence[Tensor], dtypes: Sequence[torch.dtype], obstacle: str | None) -> str:
    """The backend whose kernel takes these tensors, or "torch". The kernel has no backward pass."""
    backend, reason = route.for_tensors(asked, tensors, dtypes)
    reason = reason or obstacle or route.unreadable(tensors) or route.dual(tensors)
    if not reason and torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        reason = "a gradient is needed"
    if reason and asked in route.KERNEL_BACKENDS:
        raise route.BackendError(f"the {asked} backend cannot run this call: {reason}")
    return "torch" if reason else backend


def check_storage(x: Tensor) -> None:
    """Raises if x's storage was freed or shrunk. x keeps its shape then, so a kernel would read past its memory."""
    if (x.storage_offset() + extent(x)) * x.itemsize > x.untyped_storage().nbytes():
        raise RuntimeError("a tensor needs more bytes than its storage has: it was freed or resized")


def _parse(args: Sequence[Any]) -> tuple[Call, Any]:
    count = len(Images._fields)
    return from_arguments(Stage, iter(args[count:])), Images(*args[:count])


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise RuntimeError(f"fastreg::augment_list cannot run: {problem}")


def _readable(items: list[Tensor], device: torch.device) -> list[Tensor]:
    """Checks images or masks, and copies those whose strides the kernel cannot follow."""
    like = items[0].shape[:1], items[0].dtype, device
    for item in items:
        shape = item.shape
        _require(len(shape) == 3 and (shape[:1], item.dtype, item.device) == like, "an item is not like the first")
        _require(0 not in shape and max(shape[1:]) <= spec.MAX_LENGTH, "an item's size is out of range")
        check_storage(item)
    copies = [x if image.is_readable(x, resized=True) else x.contiguous() for x in items]
    _require(
        all(image.is_readable(y) for x, y in zip(items, copies, strict=True) if y is not x), "an item is too large"
    )
    return copies


def _checked(call: Call, t: Any) -> Any:
    """Checks the tensors and lays them out for the kernel. A launch takes raw pointers, and has no other checks."""
    device = t.boxes.device
    _require(bool(t.x) and len(t.masks) in (0, len(t.x)) and t.indices is None, "there is not one mask for each image")
    found = {"x": _readable(t.x, device), "masks": t.masks and _readable(t.masks, device)}
    _require(all(x.shape[1:] == mask.shape[1:] for x, mask in zip(t.x, t.masks, strict=False)), "a mask does not fit")
    obstacle = route.for_device(call.backend, device).reason or _obstacle(call.settings, t)
    _require(not obstacle and t.x[0].dtype in IMAGE_DTYPES, obstacle or f"there is no kernel for {t.x[0].dtype}")
    for name, wanted in image.parameter_specs(call.settings, t, len(t.x), len(t.x[0])).items():
        tensor = getattr(t, name)
        _require((tensor is None) == (wanted is None), f"{name} is missing or has no use")
        if wanted is not None:
            fits = (tensor.shape, tensor.dtype, tensor.device) == (wanted.shape, wanted.dtype, device)
            _require(fits, f"{name} has the wrong shape, dtype or device")
            check_storage(tensor)
            found[name] = tensor.contiguous()
    return t._replace(**found)


def _obstacle(stage: Stage, t: Any) -> str | None:
    return image.stage_obstacle(stage, t.x[0], t.operations, t.masks[0] if t.masks else None)


def _layout(images: list[Tensor]) -> torch.memory_format:
    last = images[0].shape[0] > 1 and all(x.stride(0) == 1 for x in images)
    return torch.channels_last if last else torch.contiguous_format


def _allocate(stage: Stage, t: Any) -> tuple[Tensor, Tensor]:
    """Allocates the output images and masks. A registered op cannot return None, so absent masks are empty."""
    count, size = len(t.x), (stage.height, stage.width)
    y = torch.empty(count, len(t.x[0]), *size, dtype=stage.dtype, device=t.boxes.device, memory_format=_layout(t.x))
    return y, t.masks[0].new_empty(count, len(t.masks[0]), *size) if t.masks else y.new_empty(0)


def _launch(*args: Any) -> tuple[Tensor, Tensor]:
    call, given = _parse(args)
    t = _checked(call, given)

    def batch(items: list[Tensor]) -> spec.Batch:
        sources = resident(spec.sources(items), torch.int64, t.boxes.device)
        return spec.Batch(items[0][None], sources, None, t.boxes, t.operations, t.seed)

    y, masks = _allocate(call.settings, given)
    launch(call, batch(t.x), batch(t.masks) if t.masks else None, t.mean, t.std, y, masks)
    return y, masks


def _fake(*args: Any) -> tuple[Tensor, Tensor]:
    call, t = _parse(args)
    return _allocate(call.settings, t)


def _route(*args: Any) -> tuple[Tensor, Tensor | None]:
    call, t = _parse(args)
    x, masks = ([x.as_subclass(Tensor) if route.is_thin_subclass(x) else x for x in items] for items in (t.x, t.masks))
    t = t._replace(x=x, masks=masks)
    tensors = [*x, *masks, *(tensor for tensor in t if isinstance(tensor, Tensor))]
    backend = kernel_backend(call.backend, tensors, IMAGE_DTYPES, _obstacle(call.settings, t))
    if backend == "torch":
        return _reference(call.settings, t)
    y, followed = _kernel(*t, *arguments(Call(call.settings, backend)))
    return y, followed if masks else None


def _reference(stage: Stage, t: Any) -> tuple[Tensor, Tensor | None]:
    y, masks = image.in_torch(stage, t._replace(masks=t.masks or None), len(t.x))
    return y.contiguous(memory_format=_layout(t.x)), masks


# The cached table of addresses outlives the call, which the memory pool of Inductor's CUDA graphs does not allow.
_kernel = library.opaque(
    "augment_list", f"({_PARAMETERS}) -> (Tensor, Tensor)", _launch, _fake, torch.Tag.cudagraph_unsafe
)
_routed = library.composite("call_augment_list", _PARAMETERS, "(Tensor, Tensor?)", _route)


def augment_list(stage: Stage, t: Any) -> tuple[Tensor, Tensor | None]:
    """`augment`, for Images whose `x` and `masks` are lists. They need boxes, and a seed if the stage is random."""
    t = t._replace(masks=t.masks or [])
    if route.captured():
        return _reference(stage, t)
    return _routed(*t, *arguments(Call(stage, route.requested)), library.BUILD)
