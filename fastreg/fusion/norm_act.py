"""The forward that `convert` gives timm's BatchNormAct2d: a BatchNorm2d that then calls its layers `drop` and `act`."""

from typing import Any

import torch
from torch import Tensor

from fastreg.fusion import matcher, table
from fastreg.fusion.layers import general_interception
from fastreg.fusion.stretches import interception
from fastreg.ops import watching
from fastreg.ops.chain import run_chain


def forward(self: Any, x: Any) -> Any:
    if not isinstance(x, Tensor) or x.dim() != 4:  # FX's proxies, and timm's error
        return type(self).forward(self, x)
    joined, following, count = table.norm_layer(self), [self.drop, self.act], 0
    for child in () if general_interception(torch.compiler.is_dynamo_compiling()) else following:
        read = table.reader(child)
        if read is None or interception(child) or isinstance(tail := read(child), str):
            break
        if tail.slopes is not None and not table.takes_slopes(x, tail.slopes):
            break
        longer = matcher.join(joined, tail) if tail.steps else joined
        if longer is None:
            break
        joined, count = longer, count + 1
    chain = matcher.chain_of(joined.steps)
    assert chain is not None
    if watcher := watching.current():
        watcher.joined([self, *following[:count]])
    x = run_chain(chain, x, None, joined.state, slopes=joined.slopes)
    for child in following[count:]:
        x = child(x)
    return x
