"""The torch.compile backend. It rewrites Dynamo's graph, and runs it eagerly unless Inductor is asked for."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import checkpoint

from fastreg import torch_internals as internals
from fastreg.fusion import chains, depthwise, patterns
from fastreg.fusion.graph import Rewriter

_CHECKPOINTS = ("tag_activation_checkpoint", "wrap_activation_checkpoint")


def recompute(body: fx.GraphModule, *args: Any, **options: Any) -> Any:
    """Replaces Dynamo's checkpoint op, which would draw new masks in backward if run eagerly. This one replays them."""
    if "_checkpoint_context_fn" in body.meta:
        options["context_fn"] = body.meta["_checkpoint_context_fn"]
    return checkpoint(body, *args, **{**options, "use_reentrant": False})


def _rewrite(module: fx.GraphModule, runs_eagerly: bool) -> None:
    for node in module.graph.nodes:
        if getattr(node.target, "__name__", None) in _CHECKPOINTS:
            node.target = recompute if runs_eagerly else node.target
            _rewrite(getattr(module, node.args[0].target), runs_eagerly)
    rewriter = Rewriter(module.graph)
    patterns.fuse(rewriter, runs_eagerly)  # first, or the chains would claim the dropouts that the patterns need
    chains.fuse(rewriter)
    depthwise.fuse(rewriter)
    module.graph.lint()
    module.recompile()


def compile_backend(
    module: fx.GraphModule, inputs: Sequence[Any], mode: str | None = None, options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    """The backend behind `torch.compile(model, backend="fastreg")`. `mode` and `options` are Inductor's."""
    _rewrite(module, runs_eagerly=not (mode or options))
    if not (mode or options):
        return module.forward
    settings = internals.inductor_mode_options(mode or "default") | (options or {})
    return internals.inductor_compile(module, inputs, config_patches=settings)


if "fastreg" not in torch.compiler.list_backends(exclude_tags=()):  # only an installed package has the entry point
    internals.register_backend(compile_backend, name="fastreg")
