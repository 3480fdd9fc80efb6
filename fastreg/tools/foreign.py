"""The forwards that `convert` gives layers of timm, torchvision and transformers, without importing those libraries.

Each keeps its layer's arithmetic, dtypes and strides. Where there is no kernel, it calls the layer's own forward.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from fastreg.fusion import norm_act
from fastreg.fusion.convert import Forward
from fastreg.nn import functional as F
from fastreg.nn.dropout import drop_samples


def _own(layer: Any, x: Any) -> Tensor:
    return type(layer).forward(layer, x)


def _has_fast_norm(layer: Any) -> bool:
    """Whether timm was told to run this norm in autocast's dtype."""
    return vars(layer).get("_fast_norm", False)


def _is_dense(x: Any) -> bool:
    """Whether x is a contiguous float tensor. Hand-written norms keep other strides, and the kernel would not."""
    return isinstance(x, Tensor) and x.is_floating_point() and x.is_contiguous()


def _scaled_rms_norm(x: Tensor, shape: Any, weight: Tensor | None, eps: float) -> Tensor:
    """`weight * norm(x)`, where the norm is first rounded to x's dtype."""
    if weight is None or (weight.dtype == x.dtype and x.itemsize >= 4):
        return F.rms_norm(x, shape, weight, eps).to(x.dtype)
    return weight * F.rms_norm(x, shape, None, eps).to(x.dtype)


def llama_norm(self: Any, hidden_states: Tensor) -> Tensor:
    if not _is_dense(hidden_states):
        return _own(self, hidden_states)
    return _scaled_rms_norm(hidden_states, self.weight.shape, self.weight, self.variance_epsilon)


def gemma_norm(self: Any, x: Tensor) -> Tensor:
    """Gemma's RMSNorm scales by 1 + weight in float32, and only then rounds to x's dtype."""
    if not _is_dense(x):
        return _own(self, x)
    scale = 1 + self.weight.to(torch.promote_types(x.dtype, torch.float32))
    return F.rms_norm(x, self.weight.shape, scale, self.eps).to(x.dtype)


def t5_norm(self: Any, hidden_states: Tensor) -> Tensor:
    """T5's norm returns the weight's dtype. The input is not cast down first, as T5's activations overflow float16."""
    if isinstance(hidden_states, Tensor) and not _is_dense(hidden_states):
        return _own(self, hidden_states)
    weight, wide = self.weight, torch.promote_types(hidden_states.dtype, self.weight.dtype)
    return F.rms_norm(hidden_states.to(wide), weight.shape, weight.to(wide), self.variance_epsilon).to(weight.dtype)


def tanh_gelu(self: Any, input: Tensor) -> Tensor:
    return F.gelu(input, approximate="tanh")


def timm_layer_norm(self: Any, x: Tensor) -> Tensor:
    if _has_fast_norm(self):
        return _own(self, x)
    return F.layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps)


def timm_layer_norm_2d(self: Any, x: Tensor) -> Tensor:
    return _own(self, x) if _has_fast_norm(self) else timm_layer_norm(self, x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def timm_rms_norm(self: Any, x: Tensor) -> Tensor:
    return _own(self, x) if _has_fast_norm(self) else F.rms_norm(x, self.normalized_shape, self.weight, self.eps)


def timm_rms_norm_2d(self: Any, x: Tensor) -> Tensor:
    if _has_fast_norm(self) or not _is_dense(rows := x.permute(0, 2, 3, 1)):
        return _own(self, x)
    return _scaled_rms_norm(rows, self.normalized_shape, self.weight, self.eps).permute(0, 3, 1, 2)


def frozen_batch_norm(self: Any, x: Tensor) -> Tensor:
    """torchvision's FrozenBatchNorm2d, whose result has the wider of the input's and the statistics' dtypes."""
    if not isinstance(x, Tensor) or x.dim() != 4 or not self.eps > 0:
        return _own(self, x)
    wide = torch.promote_types(x.dtype, self.weight.dtype)
    mean, var, weight, bias = [each.to(wide) for each in (self.running_mean, self.running_var, self.weight, self.bias)]
    return F.batch_norm(x.to(wide), mean, var, weight, bias, eps=self.eps)


def timm_drop_path(self: Any, x: Tensor) -> Tensor:
    if not isinstance(x, Tensor):
        return _own(self, x)
    return drop_samples(x, self.drop_prob, self.training, self.scale_by_keep, "row")


def stochastic_depth(self: Any, input: Tensor) -> Tensor:
    if not isinstance(input, Tensor) or self.mode not in ("row", "batch"):
        return _own(self, input)
    return drop_samples(input, self.p, self.training, True, self.mode)


class Attending(TorchFunctionMode):
    """Inside, calls of `F.scaled_dot_product_attention` go to `function`."""

    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.function = function

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        return (self.function if func is scaled_dot_product_attention else func)(*args, **kwargs or {})


def is_timm_attention(layer: Any) -> bool:
    """Whether this is a timm layer that can call torch's attention function. Those have a `fused_attn` flag."""
    in_timm = type(layer).__module__.startswith("timm.")
    return in_timm and "fused_attn" in vars(layer) and isinstance(getattr(layer, "attn_drop", None), torch.nn.Dropout)


def timm_attention(self: Any, *args: Any, **kwargs: Any) -> Any:
    if not (self.training and self.attn_drop.p > 0):
        return type(self).forward(self, *args, **kwargs)
    with Attending(F.scaled_dot_product_attention):
        return type(self).forward(self, *args, **kwargs)


def _rms_norms(*models: str) -> list[str]:
    return [f"transformers.models.{model.lower()}.modeling_{model.lower()}.{model}RMSNorm" for model in models]


_FORWARDS: dict[str, Forward] = {
    "timm.layers.drop.DropPath": timm_drop_path,
    "timm.layers.norm.LayerNorm": timm_layer_norm,
    "timm.layers.norm.LayerNorm2d": timm_layer_norm_2d,
    "timm.layers.norm.RmsNorm": timm_rms_norm,
    "timm.layers.norm.RmsNorm2d": timm_rms_norm_2d,
    "timm.layers.norm_act.BatchNormAct2d": norm_act.forward,
    "torchvision.ops.misc.FrozenBatchNorm2d": frozen_batch_norm,
    "torchvision.ops.stochastic_depth.StochasticDepth": stochastic_depth,
    "transformers.activations.NewGELUActivation": tanh_gelu,
    "transformers.models.t5.modeling_t5.T5LayerNorm": t5_norm,
    **dict.fromkeys(_rms_norms("Llama", "Mistral", "Mixtral", "Qwen2", "Qwen3"), llama_norm),
    **dict.fromkeys(_rms_norms("Gemma", "Gemma2", "Gemma3"), gemma_norm),
}


def forward_for(kind: type) -> Forward | None:
    """The forward for exactly this class. A subclass may behave differently, so it gets none."""
    return _FORWARDS.get(f"{kind.__module__}.{kind.__qualname__}")


def drops_paths(layer: Any) -> bool:
    return forward_for(type(layer)) in (timm_drop_path, stochastic_depth)
