"""Runs a fused model beside torch's own, with the same dropout masks."""

import copy

import pytest
import torch
from torch.utils._pytree import tree_leaves

import fastreg
from fastreg.tools.masks import BorrowedMasks

TOLERANCE = {torch.float64: 1e-9, torch.float32: 1e-4}  # against stock in the same dtype, which rounds too

also_in_float32 = pytest.mark.parametrize("default_dtype", TOLERANCE, indirect=True, ids=["float64", "float32"])


def name_of(chain):
    steps = (
        chain.pre,
        chain.norm and "norm",
        chain.drop_path and "path",
        chain.residual and "add",
        "prelu" if chain.prelu else chain.post,
        chain.noise,
        chain.window and "pool",
    )
    return " ".join(filter(None, steps))


def maps(shape=(2, 3, 14, 14)):
    return 3 * torch.randn(shape) + 1


def scramble(model):
    """Gives every norm its own weights and statistics."""
    with torch.no_grad():
        for layer in model.modules():
            if isinstance(layer, torch.nn.modules.batchnorm._NormBase | torch.nn.GroupNorm):
                for vector in layer.state_dict().values():
                    if vector.is_floating_point():
                        vector.uniform_(0.5, 1.5)
    return model


def step(model, inputs, forward=None):
    """All that a caller can see of a training step: outputs, inputs, gradients, state and the next random number."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    given = [x.clone() for x in leaves]
    torch.manual_seed(1)
    outputs = tree_leaves((model if forward is None else forward)(*given))
    draw = torch.rand(1)
    loss = sum((y * torch.arange(y.numel()).view(y.shape).cos()).sum() for y in outputs)
    grads = torch.autograd.grad(loss, [*leaves, *model.parameters()], materialize_grads=True)
    return {"outputs": outputs, "inputs": given, "grads": grads, "draw": draw, "state": model.state_dict()}


def assert_like_stock(model, *inputs, forward=None, stock=None, tolerance=None):
    tolerance = tolerance or TOLERANCE[inputs[0].dtype]
    stock = fastreg.revert(copy.deepcopy(model)) if stock is None else stock
    with BorrowedMasks():
        expected = step(stock, inputs)
    found = step(model, inputs, forward)
    assert list(found["state"]) == list(expected["state"])
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)
    for ours, theirs in zip(found["outputs"], expected["outputs"], strict=True):
        assert ours.is_contiguous() == theirs.is_contiguous()


def compiled(model, **options):
    from fastreg.fusion.compile import compile_backend

    torch.compiler.reset()
    return torch.compile(model, **{"backend": compile_backend, "fullgraph": True, **options})
