"""Every `Op` reaches its kernel through here. Launches take raw pointers, so tensors are first checked by `expects`."""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor

from fastreg import torch_internals as internals
from fastreg.ops import route
from fastreg.ops.call import Call, Spec, flat
from fastreg.ops.layout import extent, is_dense, same_order, strides_for

if TYPE_CHECKING:
    from fastreg.ops.op import Op


class Inputs(Protocol):
    """An op's NamedTuple of tensors. An absent one is None, and the last may be a list."""

    @property
    def _fields(self) -> tuple[str, ...]: ...

    def __iter__(self) -> Iterator[Tensor | list[Tensor] | None]: ...


def _named(inputs: Inputs) -> Iterator[tuple[str, Tensor | None]]:
    for name, value in zip(inputs._fields, inputs, strict=True):
        for tensor in value if isinstance(value, list) else [value]:
            yield name, tensor


def check_memory(inputs: Inputs) -> None:
    for name, tensor in _named(inputs):
        if tensor is None or route.is_traced(tensor):
            continue
        needed, held = (tensor.storage_offset() + extent(tensor)) * tensor.itemsize, tensor.untyped_storage().nbytes()
        if needed > held:
            raise RuntimeError(f"{name} needs {needed} bytes, but its storage has {held}: it was freed or resized")


def mismatch(op: "Op", call: Call, inputs: Inputs, seeded: bool = True) -> str | None:
    """Why the op's kernel cannot take this call, or None. Unless `seeded`, the seed is drawn later and not checked."""
    if reason := op.obstacle(call, inputs):
        return reason
    device = flat(tuple(inputs))[0].device
    specs = flat(op.expects(call, inputs))
    for (name, tensor), spec in zip(_named(inputs), specs, strict=True):
        if name == "seed" and not seeded:
            continue
        if tensor is None or spec is None:
            if tensor is not spec:
                return f"{name} is missing" if tensor is None else f"there is no use for {name}"
        elif tensor.dim() != len(spec.shape) or not all(
            route.certainly(size == expected) for size, expected in zip(tensor.shape, spec.shape, strict=True)
        ):
            return f"{name} has the shape {list(tensor.shape)}, not {list(spec.shape)}"
        elif tensor.dtype != spec.dtype:
            return f"{name} is {tensor.dtype}, not {spec.dtype}"
        elif tensor.device != device:
            return f"{name} is on {tensor.device}, not {device}"
    return None


def empty(spec: Spec, device: torch.device | str) -> Tensor:
    strides = strides_for(spec.shape) if spec.strides is None else spec.strides
    return torch.empty_strided(spec.shape, strides, dtype=spec.dtype, device=device)


class Launcher:
    """Lays out inputs like the given ones, allocates the outputs and launches. It keeps no tensor."""

    def __init__(self, op: "Op", call: Call, inputs: Inputs) -> None:
        tensors = flat(tuple(inputs))
        device = tensors[0].device
        if call.backend not in route.KERNEL_BACKENDS or call.shape is None or call.strides is None:
            raise RuntimeError(f"fastreg::{op.name} needs a kernel's backend, a shape and strides")
        reason = route.for_device(call.backend, device).reason or mismatch(op, call, inputs)
        reason = reason or (None if tensors[0].dtype in op.dtypes else f"there is no kernel for {tensors[0].dtype}")
        if reason or (reason := route.unreadable([tensor for tensor in tensors if tensor is not None])):
            raise RuntimeError(f"fastreg::{op.name} cannot run: {reason}")
        check_memory(inputs)

        def allocator(like: Tensor | None) -> Callable[[], Any]:
            if like is not None and not is_dense(like.shape, like.stride()):
                raise RuntimeError(f"fastreg::{op.name} needs dense strides, but got {list(like.stride())}")
            return type(None) if like is None else route.kernels(call.backend, "memory").allocator(like, device)

        examples, results = (
            [None if spec is None else empty(spec, "meta") for spec in specs]
            for specs in (flat(op.expects(call, inputs)), op.outputs(call, inputs))
        )
        updated, protected = op.updates(call), not torch.is_inference_mode_enabled()
        # These inputs are copied: those with other strides, and inference tensors that the op updates, so that writing
        # them back with `copy_` raises torch's own error.
        self._copies = [
            (index, allocator(like), name in updated)
            for index, ((name, tensor), like) in enumerate(zip(_named(inputs), examples, strict=True))
            if tensor is not None and like is not None
            if not same_order(like.shape, like.stride(), tensor.stride())
            or (name in updated and protected and tensor.is_inference())
        ]
        self.copies_first = bool(self._copies) and self._copies[0][0] == 0
        self._op, self._allocators = op, [allocator(like) for like in results]
        idle = bool(results) and results[0] is not None and results[0].numel() == 0
        self._launch = (lambda *_: None) if idle else op.prepare(call, op.named(examples), op.Outputs(*results))

    @internals.uncompiled
    def run(self, inputs: Sequence[Tensor | list[Tensor] | None], overwrite: bool = False) -> tuple[Tensor | None, ...]:
        """Runs the kernel and returns the op's Outputs. With `overwrite`, the first is written into the first input."""
        op, copies = self._op, self._copies
        inputs = tuple.__new__(op.Inputs, inputs)
        if copies:
            given, tensors = flat(inputs), list(flat(inputs))
            for index, allocate, updated in copies:
                tensors[index] = allocate().copy_(given[index].detach())
                if updated:  # a trial write: if torch refuses it, nothing has changed yet
                    given[index].detach().copy_(tensors[index])
            inputs, overwrite = op.named(tensors), overwrite or (self.copies_first and op.overwrites)
        made = map(operator.call, self._allocators[overwrite:])
        outputs = tuple.__new__(op.Outputs, (inputs[0], *made) if overwrite else made)
        self._launch(inputs, outputs)
        for index, _, updated in copies:
            if updated:
                given[index].detach().copy_(tensors[index])
        if not outputs:
            torch.autograd.graph.increment_version(flat(given if copies else inputs))
        return outputs
