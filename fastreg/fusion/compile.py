"""The torch.compile backend. It runs Dynamo's graph eagerly with its chains fused, so it needs no C++ compiler."""

from collections.abc import Callable, Sequence
from typing import Any

import torch._dynamo
from torch import fx
from torch.utils.checkpoint import checkpoint

from fastreg.fusion.graph import fuse
from fastreg.fusion.nodes import calls
from fastreg.ops.chain.library import call_registered

# A chain of fastreg's own layers then stays one node, which can be joined to more. Other backends trace through it.
torch._dynamo.allow_in_graph(call_registered)

_CHECKPOINTS = {torch.ops.higher_order.tag_activation_checkpoint, torch.ops.higher_order.wrap_activation_checkpoint}


def recompute(body: fx.GraphModule, *args: Any, **options: Any) -> Any:
    """Dynamo's checkpoint op, run eagerly, would draw new masks in backward. This one replays them."""
    if "_checkpoint_context_fn" in body.meta:
        options["context_fn"] = body.meta["_checkpoint_context_fn"]
    return checkpoint(body, *args, **{**options, "use_reentrant": False})


def compile_backend(module: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    """The backend behind `torch.compile(model, backend="fastreg")`."""
    for node in module.graph.nodes:
        if calls(node, _CHECKPOINTS):
            node.target = recompute
            compile_backend(getattr(module, node.args[0].target), ())
    fuse(module.graph)
    module.recompile()
    return module.forward


if "fastreg" not in torch._dynamo.list_backends(exclude_tags=()):  # a checkout that is not installed has no entry point
    torch._dynamo.register_backend(compile_backend, name="fastreg")
