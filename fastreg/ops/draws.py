"""Draws from torch's generator that give the same numbers under every compiler as they do eagerly.

Inductor has a generator of its own for torch's random ops, and compilers merge, reorder and repeat ops that look pure.
So a traced draw is an opaque op. Its result is saved and never recomputed, and it takes the previous draw as an
argument, which fixes their order.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastreg import torch_internals as internals
from fastreg.ops import library, route
from fastreg_kernels.torch_internals import empty_strided_cpu

_SEEDS = 2**63 - 1
_latest: weakref.WeakKeyDictionary[Any, Tensor] = weakref.WeakKeyDictionary()  # each trace's last draw


def ordered(
    name: str, parameters: str, draw: Callable[..., Tensor], fake: Callable[..., Tensor]
) -> Callable[..., Tensor]:
    """Wraps `draw` so that compilers keep its numbers and its order. `parameters` is the schema of its arguments."""
    schema, tag = f"(Tensor? after, {parameters}) -> Tensor", torch.Tag.nondeterministic_seeded
    op = library.opaque(name, schema, lambda _, *args: draw(*args), lambda _, *args: fake(*args), tag)

    def call(*args: Any) -> Tensor:
        if torch.compiler.is_dynamo_compiling():
            return draw(*args) if internals.exporting() else whole(*args, library.BUILD)
        if not internals.modes_are_active() or internals.vmap_is_active() or route.captured():
            return draw(*args)  # vmap has to see the draw, to honour `randomness`
        from torch.fx.experimental.proxy_tensor import get_proxy_mode
        from torch.utils.checkpoint import CheckpointPolicy

        if (mode := get_proxy_mode()) is None:
            return op(None, *args)
        drawn = _latest[mode.tracer] = op(_latest.get(mode.tracer), *args)
        node = next(node for node in reversed(mode.tracer.graph.nodes) if name in str(node.target))
        node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        return drawn

    whole = library.composite(f"call_{name}", parameters, "Tensor", call)
    return call


def plain_seed(device: torch.device) -> Tensor:
    """Draws a Philox key when nothing is tracing. It stays on the device, so each CUDA graph replay gets a new one."""
    if device.type == "cpu":  # the same number as randint's, with less overhead
        return empty_strided_cpu((1,), (1,), torch.int64).random_(_SEEDS)
    return torch.randint(_SEEDS, (1,), device=device)


def seed_from(generator: torch.Generator, device: torch.device) -> Tensor:
    return torch.randint(_SEEDS, (1,), device=device, generator=generator)


draw_seed = ordered(
    "draw_seed",
    "Device device",
    lambda device: torch.randint(_SEEDS, (1,), device=device),
    lambda device: torch.empty(1, dtype=torch.int64, device=device),
)
