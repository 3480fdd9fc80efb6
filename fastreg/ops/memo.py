"""Keeps bound calls, so that the next call like an earlier one skips the routing, the checks and the preparation.

They are looked up by an op's settings, and not kept on a layer. So editing a layer cannot leave a stale one, functions
and compiled graphs can use them too, and pickles and copies of a model carry none.
"""

import functools
import operator
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastreg import torch_internals as internals
from fastreg.ops import route
from fastreg.ops.call import Call, flat
from fastreg.ops.layout import extent
from fastreg.ops.watching import watchers

_KEYS, _VARIANTS = 2048, 32  # bounds for programs whose shapes or rates never repeat


class BoundCall(NamedTuple):
    """A call that has been routed, checked and prepared. It runs on any tensors like the first ones, and keeps none."""

    backend: str  # whose random numbers
    reason: str | None  # why torch does the arithmetic, if it does
    run: Callable[[Any], Any]  # from the op's Inputs, or a plain tuple of them, to the result


class _Guard(NamedTuple):
    """Tests whether new tensors are enough like a bound call's for it to run on them."""

    types: list[type]  # the type of each input, which also tells which are None
    present: Callable[[Sequence[Any]], Sequence[Tensor]]  # picks the inputs that are not None
    alike: Callable[..., bool]
    # Each tensor's extent and bytes per element, to notice a freed storage, as under FSDP.
    extents: list[tuple[int, int]]


def _guard(inputs: Sequence[Any]) -> _Guard:
    indices = [index for index, tensor in enumerate(inputs) if tensor is not None]
    present: Any = operator.itemgetter(*indices) if len(indices) > 1 else operator.itemgetter(slice(1))
    extents = [(extent(tensor), tensor.itemsize) for tensor in present(inputs)]
    return _Guard(list(map(type, inputs)), present, internals.alike(present(inputs)), extents)


_SEEN_ONCE: Any = ([], None, None, None), None  # an entry that fits no call


@functools.lru_cache(maxsize=_KEYS)
def _variants(*key: Any) -> list[tuple[_Guard, BoundCall]]:
    return []


forget = _variants.cache_clear  # for tests that patch the routing


@internals.uncompiled
def find(bind: Callable[[Call, Any], BoundCall], call: Call, inputs: Sequence[Any], watched: bool = True) -> BoundCall:
    """Returns `bind(call, inputs)`, from the cache where possible.

    `bind` may depend on neither the tensors' values nor their addresses. The first tensor is never None. Every eager
    call of an op comes through here, so a cache hit calls no other Python function.
    """
    if watchers and watched and (watcher := watchers.get(threading.get_ident())):
        return watcher.bind(lambda call: find(bind, call, inputs, False), call, inputs)
    if tuple(map(operator.call, internals.WATCH_QUERIES)) != internals.UNWATCHED and internals.torch_is_watched():
        return bind(call, inputs)
    tensors = flat(inputs) if type(inputs[-1]) is list else inputs
    try:
        variants = _variants(bind, call, torch.is_grad_enabled(), tensors[0].shape, len(tensors))
    except (AttributeError, RuntimeError, TypeError):  # not a tensor, a nested one, or of a symbolic size
        return bind(call, inputs)
    given = list(map(type, tensors))
    for (types, present, alike, extents), bound in variants:
        if given == types and alike(*(found := present(tensors))):
            for tensor, (elements, itemsize) in zip(found, extents):  # noqa: B905  # the keyword doubles zip's cost
                if (tensor.storage_offset() + elements) * itemsize > tensor.untyped_storage().nbytes():
                    return bind(call, inputs)  # raises the error about the storage
            return bound
    bound = bind(call, inputs)
    if not variants:  # many shapes occur only once, so a call is cached from its second time
        variants.append(_SEEN_ONCE)
    elif not route.unreadable([tensor for tensor in tensors if tensor is not None]):
        variants[:] = [(_guard(tensors), bound), *variants[: _VARIANTS - 1]]
    return bound
