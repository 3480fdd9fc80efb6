"""Reads a Sequential's layers once, and keeps the result for as long as nothing about them has changed.

A stretch is some layers that fastreg knows, so that no other code runs between them, and then at most one that it does
not know. That one might edit the layers after it, so each stretch is tested just before it runs.
"""

import itertools
import operator
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from fastreg import torch_internals as internals
from fastreg.fusion import table
from fastreg.fusion.matcher import Run
from fastreg.fusion.parts import NEW_TENSOR, Part, divide
from fastreg.ops import route

KEPT = "_fastreg_stretches"  # the attribute that holds them

# These return a new tensor and keep no reference to it.
_PRODUCERS = {nn.Conv2d, nn.Linear, nn.Conv1d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d}


class Stretch(NamedTuple):
    parts: list[Part]
    stop: int  # the index of the first layer that is in none of them
    examined: list[nn.Module]  # those on which that depends, nested ones and the unknown one included


def interception(layer: nn.Module) -> str | None:
    """Why calling the layer may do more than a forward that fastreg knows."""
    if internals.has_hooks(layer):
        return "it has hooks"
    if internals.is_compiled_in_place(layer) or not (table.acting_class(layer) or is_fusing_sequential(layer)):
        return "its forward is replaced"
    return None


def is_fusing_sequential(layer: nn.Module) -> bool:
    """Subclasses count, unless they have a forward of their own."""
    return table.forward_of(layer) is table.STAND_INS[nn.Sequential].forward


def _read(layer: nn.Module, examined: list[nn.Module]) -> list[tuple[nn.Module, Run | str]] | None:
    """The layer with its reading, or those inside it if it is a Sequential. None if it, or one of those, is unknown."""
    examined.append(layer)
    kind = type(layer)
    if isinstance(layer, nn.Sequential) and is_fusing_sequential(layer):
        if interception(layer) or kind.__call__ is not nn.Module.__call__:
            return None
        found = []
        for child in layer:
            if (inner := _read(child, examined)) is None:
                return None
            found += inner
        return found
    if not (kind in table.LAYERS or kind in _PRODUCERS) or interception(layer):
        return None
    if kind is nn.Conv2d and table.is_depthwise(layer) and not isinstance(run := table.depthwise_layer(layer), str):
        return [(layer, run)]
    read = table.reader(layer)
    return [(layer, NEW_TENSOR if read is None else read(layer))]


def read_stretch(layers: Sequence[nn.Module], start: int) -> Stretch:
    known: list[tuple[nn.Module, Run | str]] = []
    examined: list[nn.Module] = []
    stop = start
    while stop < len(layers) and (found := _read(layers[stop], examined)) is not None:
        known, stop = known + found, stop + 1
    return Stretch(divide([layer for layer, _ in known], [reading for _, reading in known]), stop, examined)


def _has_settings(layer: nn.Module) -> bool:
    depthwise = type(layer) is nn.Conv2d and table.is_depthwise(layer)
    return (depthwise or type(layer) in table.LAYERS or is_fusing_sequential(layer)) and not interception(layer)


def _live_views(layer: nn.Module) -> list[Iterable[Any]] | None:
    """Iterables that give the same objects for as long as the layer reads the same. None if there are no such."""
    attributes = vars(layer)
    if not _has_settings(layer):
        return [*internals.hook_tables(layer), attributes.keys()]
    members = [attributes[name].values() for name in (internals.PARAMETERS, internals.BUFFERS, internals.CHILDREN)]
    if any(isinstance(value, Tensor | np.ndarray) for value in attributes.values()):  # it may change in place
        return None
    if any(isinstance(value, Tensor) and not value.is_leaf for value in itertools.chain(*members)):
        return None  # as in `functional_call`. Keeping it would keep its graph
    lists = [value for value in attributes.values() if isinstance(value, list)]
    return [*internals.hook_tables(layer), attributes.values(), *members, *lists]


class _Snapshot(NamedTuple):
    stretch: Stretch
    views: list[Iterable[Any]]

    def now(self, layers: Sequence[nn.Module], start: int) -> list[Any]:
        """Every object on which the stretch depends."""
        _, stop, examined = self.stretch
        kinds, attributes = map(type, examined), map(vars, examined)
        return [route.requested, *layers[start : stop + 1], *kinds, *attributes, *itertools.chain(*self.views)]


class _Kept(dict[int, tuple[_Snapshot, list[Any]]]):
    """From the index of a stretch's first layer to its snapshot, and the objects that it had when it was read."""

    def __init__(self, owner: nn.Module) -> None:
        self.owner = id(owner)  # a shallow copy of the owner has this very object

    def __reduce__(self) -> tuple:
        return OrderedDict, ()  # so pickles and deep copies get nothing, and need no class of fastreg's for it


@internals.uncompiled
def kept_stretch(owner: nn.Module, layers: Sequence[nn.Module], start: int) -> Stretch:
    """`read_stretch`, unless the owner has kept one for which every object is still the same."""
    kept = vars(owner).get(KEPT)
    if type(kept) is not _Kept or kept.owner != id(owner):
        kept = vars(owner)[KEPT] = _Kept(owner)
    if entry := kept.get(start):
        now, before = entry[0].now(layers, start), entry[1]
        if len(now) == len(before) and all(map(operator.is_, now, before)):
            return entry[0].stretch
        kept.pop(start, None)
    stretch = read_stretch(layers, start)
    views = [_live_views(layer) for layer in stretch.examined]
    if all(views):
        for index in range(start + 1, stretch.stop + 1):  # stretches that this one has taken over
            kept.pop(index, None)
        snapshot = _Snapshot(stretch, [view for each in views for view in each or ()])
        kept[start] = snapshot, snapshot.now(layers, start)
    return stretch
