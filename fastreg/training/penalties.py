"""L1 and L2 penalties on weights."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from fastreg.ops import penalty as op


def weights(model: Module) -> list[Parameter]:
    """The trainable matrices, kernels and embeddings, each once: no biases and no parameters of norm layers."""
    return list(dict.fromkeys(weight for module in model.modules() for weight in own_weights(module).values()))


def own_weights(module: Module) -> dict[str, Parameter]:
    """What `weights` takes from this module itself, by name. Most norms' parameters already fail the test on rank."""
    if hasattr(module, "normalized_shape") or type(module).__name__.endswith(("LayerNorm", "RMSNorm")):
        return {}
    return {
        name: parameter
        for name, parameter in module.named_parameters(recurse=False)
        if parameter.requires_grad and parameter.dim() > 1 and "bias" not in name
    }


def _listed(params: Tensor | Iterable[Tensor]) -> list[Tensor]:
    if isinstance(params, Module) and not isinstance(params, torch.nn.ParameterList):
        raise TypeError("params has to be tensors, not a module: pass fastreg.weights(model) or model.parameters()")
    tensors = [params] if isinstance(params, Tensor) else list(params)
    if not tensors:
        raise ValueError("params is empty; if it is a generator such as model.parameters(), it may be used up")
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"params has to hold tensors, but holds a {type(tensor).__name__}")
    return tensors


def penalty(params: Tensor | Iterable[Tensor], l1: float = 0, l2: float = 0) -> Tensor:
    """l1 * sum(|w|) + l2 * sum(w^2) over all the tensors: a differentiable scalar, in float32 or wider."""
    op.check_coefficients(l1=l1, l2=l2)
    return op.penalty(_listed(params), float(l1), float(l2))


def proximal_l1(params: Tensor | Iterable[Tensor], l1: float, lr: float) -> None:
    """Move each weight towards zero by lr * l1, in place, and stop at exactly zero.

    After a gradient step of rate `lr` on the rest of the loss, this is ISTA's step for the penalty l1 * sum(|w|).
    """
    lr = float(lr)  # optimizers may keep theirs in a tensor
    op.check_coefficients(l1=l1, lr=lr)
    op.shrink(list(dict.fromkeys(_listed(params))), lr * l1)
