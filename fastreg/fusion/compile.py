"""The torch.compile backend. It runs Dynamo's graph eagerly with its chains fused, so it needs no C++ compiler."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import checkpoint

from fastreg import torch_internals as internals
from fastreg.fusion import patterns
from fastreg.fusion.graph import fuse

_CHECKPOINTS = ("tag_activation_checkpoint", "wrap_activation_checkpoint")


def recompute(body: fx.GraphModule, *args: Any, **options: Any) -> Any:
    """Dynamo's checkpoint op, run eagerly, would draw new masks in backward. This one replays them."""
    if "_checkpoint_context_fn" in body.meta:
        options["context_fn"] = body.meta["_checkpoint_context_fn"]
    return checkpoint(body, *args, **{**options, "use_reentrant": False})


def compile_backend(module: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    """The backend behind `torch.compile(model, backend="fastreg")`."""
    for node in module.graph.nodes:
        if getattr(node.target, "__name__", None) in _CHECKPOINTS:
            node.target = recompute
            compile_backend(getattr(module, node.args[0].target), ())
    patterns.rewrite(module.graph)
    fuse(module.graph)
    module.recompile()
    return module.forward


if "fastreg" not in torch.compiler.list_backends(
    exclude_tags=()
):  # a checkout that is not installed has no entry point
    internals.register_backend(compile_backend, name="fastreg")
