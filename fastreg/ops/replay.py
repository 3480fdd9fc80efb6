"""A backward pass by running forward again in torch's ops: for second derivatives and batched gradients."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def replayed_gradients(
    forward: Callable[..., Tensor], inputs: Sequence[Tensor | None], grad: Tensor
) -> list[Tensor | None]:
    """The gradient of `forward(*inputs)` for each input that needs one. They are differentiable if gradients are on."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast("cpu", enabled=False):
        # Each input gets its own alias, so that `grad` stops there even if two inputs are the same tensor, or one was
        # computed from another.
        aliases = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs]
        y = forward(*aliases)
        tracked = [tensor for tensor in aliases if tensor is not None and tensor.requires_grad]
        found = iter(torch.autograd.grad(y, tracked, grad, create_graph=create_graph) if tracked else ())
    return [next(found) if tensor is not None and tensor.requires_grad else None for tensor in aliases]
