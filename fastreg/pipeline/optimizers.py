"""The recipes' optimizers and learning-rate schedules."""

import math

import torch
from torch import Tensor
from torch.nn import Parameter

import fastreg
from fastreg.pipeline import pretrained
from fastreg.pipeline.recipes import Recipe

_WARM_UP = 0.1
_NEW_LAYER_GAIN = 30  # the new last layer starts from zero, while pretrained layers should change little


def learning_rate(recipe: Recipe, step: int, steps: int) -> float:
    if recipe.schedule == "inverse":
        return recipe.lr / (1 + 1e-5 * step)  # Keras's `decay`
    progress = (step + 0.5) / steps
    return recipe.lr * min(progress / _WARM_UP, (1 - progress) / (1 - _WARM_UP))


def orthogonalise(matrix: Tensor) -> Tensor:
    """The matrix with every singular value pushed towards 1, by five quintic Newton-Schulz steps."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalise(matrix.T).T
    x = matrix / matrix.norm().clamp(min=1e-12)
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.7750, alpha=2.0315), x, beta=3.4445)
    return x


class Muon(torch.optim.Optimizer):
    """Nesterov momentum with orthogonalised updates (Jordan et al. 2024), scaled so that Adam's rates suit it.

    torch.optim.Muon takes no convolution weights, and computes in bfloat16 even on CPUs that only emulate it.
    """

    def __init__(self, weights: list[Parameter], lr: float, weight_decay: float, dtype: torch.dtype) -> None:
        super().__init__(weights, {"lr": lr, "weight_decay": weight_decay, "momentum": 0.9})
        self.dtype = dtype

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        for weight in group["params"]:
            state = self.state[weight]
            if not state:
                state["velocity"] = torch.zeros_like(weight)
            velocity = state["velocity"].lerp_(weight.grad, 1 - group["momentum"])
            # Moving the input channels last makes a channels_last weight a matrix without a copy.
            direction = weight.grad.lerp(velocity, group["momentum"]).to(self.dtype).movedim(1, -1)
            update = orthogonalise(direction.flatten(1))
            size = 0.2 * math.sqrt(max(update.shape))
            weight.mul_(1 - group["lr"] * group["weight_decay"])
            weight.add_(update.reshape(direction.shape).movedim(-1, 1), alpha=-group["lr"] * size)


def _without(parameters: list[Parameter], unwanted: list[Parameter]) -> list[Parameter]:
    skipped = set(unwanted)
    return [parameter for parameter in parameters if parameter not in skipped]


def build_optimizers(model: torch.nn.Module, recipe: Recipe) -> list[torch.optim.Optimizer]:
    """Fused Adam, or Muon for the weights between the first and last layers and Adam for the rest.

    A group's `gain` multiplies its learning rate.
    """
    weights, new = fastreg.weights(model), pretrained.head(model) if recipe.pretrained else []
    others = _without([parameter for parameter in model.parameters() if parameter.requires_grad], weights + new)
    weights = _without(weights, new)
    optimizers: list[torch.optim.Optimizer] = []
    if recipe.optimizer == "muon":
        hidden = _without(weights, [next(model.parameters()), *([] if new else weights[-1:])])
        optimizers.append(Muon(hidden, recipe.lr, recipe.weight_decay, getattr(torch, recipe.precision)))
        weights = _without(weights, hidden)
    groups = [{"params": weights, "weight_decay": recipe.weight_decay}, {"params": others, "weight_decay": 0.0}]
    if new:
        groups.append({"params": new, "weight_decay": 0.0, "gain": _NEW_LAYER_GAIN})
    return [*optimizers, torch.optim.AdamW(groups, recipe.lr, eps=1e-7, fused=True)]
