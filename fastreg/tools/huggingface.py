"""The forward that `convert` gives Hugging Face's attention layers.

It runs the layer's own, in which torch's attention function is fastreg's. So the config, the masks and the function in
transformers' registry are whatever they would have been.
"""

import sys
from typing import Any

from torch import Tensor
from torch.nn import Module

from fastreg.fusion.convert import install
from fastreg.nn import functional as F
from fastreg.ops.attention import AttentionSettings, attend
from fastreg.tools import foreign

_REGISTRY, _LIBRARYS_OWN = "ALL_ATTENTION_FUNCTIONS", "transformers.integrations.sdpa_attention"


def _attend_like_query(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """The output lies as the query does, so merging its heads copies nothing."""
    return attend(AttentionSettings(dropout_p, scale, is_causal, True, False), query, key, value, attn_mask, enable_gqa)


def _registry(layer: Module) -> Any:
    """The one that the layer's forward can look its function up in."""
    return getattr(sys.modules.get(type(layer).forward.__module__), _REGISTRY, None)


def attends(layer: Module) -> bool:
    """The registry's functions read `is_causal` from the layer that they are given. No other layer has a use for it."""
    attributes = vars(layer)
    return "config" in attributes and ("is_causal" in attributes or "scaling" in attributes) and bool(_registry(layer))


def implementation(layer: Any) -> str | None:
    return getattr(layer.config, "_attn_implementation", None)


def attention(self: Any, *args: Any, **kwargs: Any) -> Any:
    if implementation(self) != "sdpa":
        return type(self).forward(self, *args, **kwargs)
    # The library's own function is known to show the output's layout to nobody.
    hidden = getattr(_registry(self)["sdpa"], "__module__", None) == _LIBRARYS_OWN
    with foreign.Attending(_attend_like_query if hidden else F.scaled_dot_product_attention):
        return type(self).forward(self, *args, **kwargs)


# What pickles of formats 2 and 3 call.


def _ConfigView(config: Any) -> Any:  # noqa: N802
    return config


def _empty(kind: type) -> Module:
    layer: Module = object.__new__(kind)
    return install(layer, forward) if (forward := foreign.forward_for(kind)) else layer
