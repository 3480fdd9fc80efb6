"""Remembers what was decided about a call, so that the next one like it skips the checks and the planning.

Tensors are alike if Dynamo's guards say so. In one call they compare type, dtype, device, shape, strides,
`requires_grad` and dispatch keys, which tell sparse, batched and lazily negated tensors apart.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards

from fastreg.ops import dispatch

Decision = TypeVar("Decision")
Guard = Callable[[Sequence[Any]], bool]

_KEYS, _VARIANTS = 2048, 32  # bounds for programs whose shapes or rates never repeat
_SEEN: tuple[Guard, Any] = (lambda tensors: False, None)
_data_ptr, _is_grad_enabled = Tensor.data_ptr, torch.is_grad_enabled


def _alike(*tensors: Tensor) -> Callable[..., bool]:
    if len({id(tensor) for tensor in tensors}) == len(tensors):
        return TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check  # type: ignore[call-arg]
    guards = [_alike(tensor) for tensor in tensors]  # one guard refuses a tensor that it gets twice
    return lambda *others: all(guard(other) for guard, other in zip(guards, others, strict=True))


def _guard(tensors: Sequence[Tensor | None]) -> Guard:
    """Tests for tensors like these, with the same Nones and with memory: a freed shard keeps its shape."""
    present = [index for index, tensor in enumerate(tensors) if tensor is not None]
    absent = [index for index, tensor in enumerate(tensors) if tensor is None]
    pick = operator.itemgetter(*present) if len(present) > 1 else operator.itemgetter(slice(1))
    alike = _alike(*pick(tensors))

    def guard(others: Sequence[Any]) -> bool:
        for index in absent:
            if others[index] is not None:
                return False
        others = pick(others)
        return alike(*others) and all(map(_data_ptr, others))

    return guard


@functools.lru_cache(maxsize=_KEYS)
def _variants(*key: Any) -> list[tuple[Guard, Any]]:
    return []


forget = _variants.cache_clear  # for tests that replace a part of what decides


def remembered(decide: Callable[..., Decision], settings: tuple, tensors: Sequence[Any]) -> Decision:
    """`decide(*settings, *tensors)`, which may depend on neither the tensors' values nor their addresses, and may not
    keep them. It always gets as many, and the first is never None. Not for code that Dynamo traces."""
    try:
        variants = _variants(decide, settings, dispatch.requested, _is_grad_enabled(), tensors[0].shape)
    except (AttributeError, RuntimeError, TypeError):  # not a tensor, a nested one, or of a symbolic size
        return decide(*settings, *tensors)
    if not dispatch.intercepted():
        for guard, decision in variants:
            if guard(tensors):
                return decision
    decision = decide(*settings, *tensors)
    if not variants:  # a shape may never come again, so it is remembered from its second call
        variants.append(_SEEN)
    elif not dispatch.opaque(*tensors) and (guard := _guard(tensors))(tensors):
        variants[:] = [(guard, decision), *variants[: _VARIANTS - 1]]
    return decision
