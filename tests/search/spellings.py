"""Attention written by hand, and its near misses, with hostile values at the hidden positions.

The compile backend has to give eager's outputs and gradients, NaN and infinity included.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F

import fastreg
from fastreg.fusion.compile import compile_backend

PRODUCTS = {
    "matmul": lambda q, k: q @ k.mT,
    "einsum": lambda q, k: torch.einsum("bhid,bhjd->bhij", q, k),
    "cosine": lambda q, k: q @ (k / k.norm(dim=-1, keepdim=True)).mT,
}
SCALES = {
    "scale": lambda s, m: s * 0.3,
    "divide in place": lambda s, m: s.div_(2),
    "learned scale": lambda s, m: s * m["bias"][0, 0],
    "twice": lambda s, m: s + s,
    "squared": lambda s, m: s * s,
}
MASKS = {
    "bias": lambda s, m: m["bias"] + s,
    "add padding": lambda s, m: s + m["padding"] * -1e4,
    "add infinite padding": lambda s, m: s + (~m["padding"]).to(s.dtype).log(),
    "fill padding": lambda s, m: s.masked_fill(m["padding"], -1e4),
    "fill padding with infinity": lambda s, m: s.masked_fill(m["padding"], -math.inf),
    "fill queries": lambda s, m: s.masked_fill(m["padding"].mT, -1e9),
    "mild fill": lambda s, m: s.masked_fill(m["padding"], -3),
    "keep the past": lambda s, m: torch.where(m["past"], s, -1e4),
    "fill the future": lambda s, m: torch.where(~m["past"], -math.inf, s),
}
CHANGES = SCALES | MASKS
ENDINGS = {
    "plain": lambda w, v, m: w @ v,
    "dropout": lambda w, v, m: fastreg.nn.functional.dropout(w, 0.3) @ v,
    "rows zeroed afterwards": lambda w, v, m: (w @ v).masked_fill(m["padding"].mT, 0),
    "weights zeroed": lambda w, v, m: w.masked_fill(m["padding"], 0) @ v,
    "weights as values": lambda w, v, m: w @ w,
}
LENGTH = 136  # past one tile of keys, so that the kernel has a tile to skip
PADDINGS = {"right": slice(120, None), "left": slice(0, 5), "all": slice(None)}
HOSTILE = (math.nan, math.inf, -math.inf, 1e5, -1e5, 1e300, 0.0)


@dataclass(frozen=True)
class Spelling:
    """Its repr builds it again. The product "function" is torch's own, whose one change is a mask or `is_causal`."""

    product: str
    changes: tuple
    ending: str = "plain"

    def __call__(self, q, k, v, m):
        if self.product == "function":
            options = {"attn_mask": ~m["padding"]} if self.changes == ("mask",) else {"is_causal": True}
            return F.scaled_dot_product_attention(q, k, v, dropout_p=2.0**-40, **options)  # which drops nothing
        scores = PRODUCTS[self.product](q, k)
        for name in self.changes:
            scores = CHANGES[name](scores, m)
        return ENDINGS[self.ending](scores.softmax(-1), v, m)


def draw_spelling(rng):
    changes = rng.sample([*SCALES], rng.choice([0, 1, 1])) + rng.sample([*MASKS], rng.choice([1, 1, 2, 3]))
    if rng.random() < 0.15:
        rng.shuffle(changes)
    return Spelling(rng.choice([*PRODUCTS]), tuple(changes), rng.choice(["plain", "dropout", *ENDINGS]))


def _step(attend, padding, target, value):
    """The first sample is padded, and has this value at the hidden positions of one tensor."""
    torch.manual_seed(0)
    tensors = {name: torch.randn(2, 1, LENGTH, 4, dtype=torch.float64) for name in "qkv"}
    tensors["bias"] = torch.randn(LENGTH, LENGTH, dtype=torch.float64)
    hidden = torch.zeros(2, 1, 1, LENGTH, dtype=torch.bool)
    hidden[0, ..., PADDINGS[padding]] = True
    if target:
        (tensors["bias"].mT if target == "bias" else tensors[target][0, 0])[PADDINGS[padding]] = value
    q, k, v, bias = leaves = [x.requires_grad_() for x in tensors.values()]
    out = attend(q, k, v, {"bias": bias, "padding": hidden, "past": torch.ones_like(bias, dtype=torch.bool).tril()})
    cotangent = torch.arange(out.numel(), dtype=out.dtype).view(out.shape).cos()
    return out, *torch.autograd.grad(out, leaves, cotangent, materialize_grads=True)


def faults(spelling):
    torch.compiler.reset()
    compiled, found = torch.compile(spelling.__call__, backend=compile_backend, fullgraph=True), []
    hostile = [(target, value) for target in ("q", "k", "v", "bias") for value in HOSTILE]
    cases = [(padding, None, None) for padding in PADDINGS] + [("right", *each) for each in hostile]
    for case in [*cases, ("left", "k", math.nan), ("left", "k", 1e5)]:
        for ours, theirs in zip(_step(compiled, *case), _step(spelling, *case), strict=True):
            size = max(1.0, float(theirs.detach().nan_to_num(0, 0, 0).abs().max()))
            if not torch.allclose(ours, theirs, rtol=0, atol=1e-5 * size, equal_nan=True):
                found.append(f"{spelling} with {case}")
    return list(dict.fromkeys(found))
