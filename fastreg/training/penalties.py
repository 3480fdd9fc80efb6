"""L1 and L2 penalties on weights."""

import itertools
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from fastreg.ops import penalty as op
from fastreg.torch_internals import BatchNormBase


def is_norm(layer: Module) -> bool:
    """Whether this is a norm layer. Its scale and shift never count as weights, even if they have several axes."""
    named = type(layer).__name__.endswith(("LayerNorm", "RMSNorm"))
    return named or hasattr(layer, "normalized_shape") or isinstance(layer, BatchNormBase | torch.nn.GroupNorm)


def is_weight(layer: Module, name: str, parameter: Tensor) -> bool:
    """Whether this parameter of the layer is a matrix, a kernel or an embedding."""
    if parameter.dim() < 2 or "bias" in name or is_norm(layer):
        return False
    if parameter.numel() not in parameter.shape or hasattr(layer, "kernel_size") or hasattr(layer, "out_features"):
        return True
    # All axes but one have size 1. That is either the matrix of a layer with one output, or one value per channel that
    # is shaped to broadcast.
    return parameter.dim() == 2 and "Norm" not in type(layer).__name__


def parameter_owners(layer: Module) -> list[tuple[Module, str | None]]:
    """The modules that hold this layer's parameters: (layer, None), and each parametrization with the name of the
    tensor that it computes.
    """
    parametrized = dict(layer.named_children()).get("parametrizations")
    items = parametrized.items() if isinstance(parametrized, torch.nn.ModuleDict) else ()
    return [(layer, None), *((owner, role) for role, parts in items for owner in parts.modules())]


def check_initialised(model: Module) -> None:
    if any(isinstance(parameter, torch.nn.UninitializedParameter) for parameter in model.parameters()):
        raise ValueError("the model has lazy layers, whose weights have no shape yet: call it once first")


def weights(model: Module) -> list[Parameter]:
    """The trainable matrices, kernels and embeddings, each once: no biases and no parameters of norm layers."""
    check_initialised(model)
    verdicts: dict[Parameter, bool] = {}
    for layer in model.modules():
        for owner, role in parameter_owners(layer):
            for name, parameter in owner.named_parameters(recurse=False):
                verdicts.setdefault(parameter, parameter.requires_grad and is_weight(layer, role or name, parameter))
    return [parameter for parameter, chosen in verdicts.items() if chosen]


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


def _may_overlap(tensors: list[Tensor]) -> bool:
    """Whether any two tensors may share memory. Traced tensors and subclasses have no address, so they may."""
    if torch.compiler.is_compiling():
        return len(tensors) > 1
    spans = []
    for tensor in tensors:
        if type(tensor) not in (Tensor, Parameter) or tensor.layout != torch.strided:
            return True
        if length := tensor.numel():
            if not tensor.is_contiguous():
                length = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
            spans.append((start := tensor.data_ptr(), start + length * tensor.element_size()))
    return any(start < end for (_, end), (start, _) in itertools.pairwise(sorted(spans)))


def proximal_l1(params: Tensor | Iterable[Tensor], l1: float, lr: float) -> None:
    """Move each weight towards zero by lr * l1, in place, and stop at exactly zero.

    After a gradient step of rate `lr` on the rest of the loss, this is ISTA's step for the penalty l1 * sum(|w|).
    """
    lr = float(lr)  # optimizers may keep theirs in a tensor
    op.check_coefficients(l1=l1, lr=lr)
    tensors = list(dict.fromkeys(_listed(params)))
    if not _may_overlap(tensors):
        op.shrink(tensors, lr * l1)
        return
    with torch.no_grad():  # compute from copies, so that shared memory is shrunk only once
        results = [tensor.clone() for tensor in tensors]
        for tensor, result in zip(tensors, results, strict=True):
            tensor.copy_(result)  # changes nothing, but raises for a read-only tensor before any weight has moved
        op.shrink(results, lr * l1)
        for tensor, result in zip(tensors, results, strict=True):
            tensor.copy_(result)
