"""The forward that `convert` gives timm's BatchNormAct2d: a BatchNorm2d that then calls its layers `drop` and `act`."""

# mypy: allow-untyped-defs

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastreg.fusion import layers, matcher, table
from fastreg.ops import route
from fastreg.ops.call import Call
from fastreg.ops.chain import Operands, Settings, chain_op


def is_norm_act(kind: type) -> bool:
    """By name, so that timm is never imported."""
    return kind.__qualname__ == "BatchNormAct2d" and kind.__module__ == "timm.layers.norm_act"


def run(layer: Any, x: Any, observer: layers.Observer = None) -> Any:
    """What the class's own forward gives."""
    if not isinstance(x, Tensor) or x.dim() != 4:  # FX's proxies, and timm's error
        return type(layer).forward(layer, x)
    joined, following, count = table.norm_layer(layer), [layer.drop, layer.act], 0
    for child in () if layers.general_interception() else following:
        read = table.reader(type(child))
        if read is None or layers.interception(child) or isinstance(tail := read(child), str):
            break
        longer = matcher.join(joined, tail) if tail.steps else joined
        if longer is None:
            break
        joined, count = longer, count + 1
    chain, inputs = matcher.chain_of(joined.steps), Operands(x, None, *joined.state)
    assert chain is not None
    plan = chain_op.plan(Call(Settings(chain), route.requested), inputs)
    if observer is not None:
        observer([layer, *following[:count]], chain, "torch" if plan.reason else plan.backend)
    x = plan.run(inputs)
    for child in following[count:]:
        x = child(x)
    return x


# TorchScript compiles the instance's forward, and cannot call the class's from it.
def forward(self, x):  # noqa: ANN001, ANN201
    if not torch.jit.is_scripting():
        return run(self, x)
    self._check_input_dim(x)
    momentum = 0.0 if self.momentum is None else self.momentum
    if self.training and self.track_running_stats and self.num_batches_tracked is not None:
        self.num_batches_tracked.add_(1)
        if self.momentum is None:
            momentum = 1 / float(self.num_batches_tracked)
    given = not self.training or self.track_running_stats
    mean, var = self.running_mean if given else None, self.running_var if given else None
    x = F.batch_norm(x, mean, var, self.weight, self.bias, self.training or mean is None, momentum, self.eps)
    return self.act(self.drop(x))
