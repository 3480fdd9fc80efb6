"""Squeeze-and-excitation: x * f(the mean of each of x's maps), where f is activations and 1x1 convolutions.

Each node is replaced where it stands. Only the product is read elsewhere, so the layouts on the way do not matter.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from fastreg.fusion import nodes
from fastreg.fusion.graph import Rewriter
from fastreg.fusion.nodes import calls, example, same_sizes, tensor_of
from fastreg.ops.excitation import average_maps, gate_maps
from fastreg.ops.layout import memory_format


def convolve_points(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A 1x1 convolution of 1x1 maps as a linear layer. Setting up a convolution takes longer than its arithmetic."""
    return F.linear(x.flatten(1), weight.flatten(1), bias).view(x.shape[0], -1, 1, 1)


def _is_average_of(x: fx.Node, node: fx.Node) -> bool:
    """Whether the node averages x. The caller checks that the result has one value for each map."""
    return calls(node, {"mean", torch.mean, F.adaptive_avg_pool2d}) and node.args[:1] == (x,)


def _pointwise(node: fx.Node) -> dict[str, Any] | None:
    given = calls(node, {F.conv2d}) and nodes.convolution_arguments(node)
    is_plain = given and given["groups"] == 1 and given["padding"] in (0, (0, 0), "same", "valid")
    return given if given and is_plain and same_sizes(example(given["weight"]).shape[2:], (1, 1)) else None


def _path(rewriter: Rewriter, x: fx.Node, gate: Any) -> list[fx.Node]:
    """The nodes from the gate back to the mean of x, or [] if the gate is not computed from that mean."""
    path = []
    while (value := tensor_of(gate)) is not None and len(gate.users) == 1 and same_sizes(value.shape[2:], (1, 1)):
        path.append(gate)
        if _is_average_of(x, gate):
            return path if same_sizes(value.shape[:2], example(x).shape[:2]) and value.dtype == example(x).dtype else []
        given = _pointwise(gate)
        gate = rewriter.readings[gate].source if gate in rewriter.readings else given and given["input"]
    return []


def find(rewriter: Rewriter, product: fx.Node) -> None:
    terms = nodes.operands(product, nodes.MULTIPLIES)
    for x, gate in (terms, terms[::-1]) if terms else ():
        maps, result = tensor_of(x), example(product)
        if maps is None or not maps.is_cpu or maps.dim() != 4 or memory_format(maps) != torch.channels_last:
            continue
        path = _path(rewriter, x, gate)
        # If both factors need gradients, torch's product saves both, so the replacement may save them too.
        if path and maps.requires_grad and example(gate).requires_grad and same_sizes(result.stride(), maps.stride()):
            rewriter.replace([path[-1]], average_maps, x)
            for node in path[:-1]:
                if given := _pointwise(node):
                    rewriter.replace([node], convolve_points, given["input"], given["weight"], given["bias"])
            rewriter.replace([product], gate_maps, x, gate)
            for node in (*path, product):  # `explain` lists only the steps of chains
                if node not in rewriter.readings:
                    del node.meta["fastreg"]
            return
