"""The forward that `convert` gives Hugging Face's attention layers.

It runs the layer's own forward, with torch's attention function replaced by fastreg's. So the config, the masks and
transformers' registry of attention functions stay unchanged.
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
    """Attention whose output has the query's layout, so that merging its heads copies nothing."""
    return attend(AttentionSettings(dropout_p, scale, is_causal, True, False), query, key, value, attn_mask, enable_gqa)


def _registry(layer: Module) -> Any:
    """The registry of attention functions that the module of the layer's forward has imported, if any."""
    return getattr(sys.modules.get(type(layer).forward.__module__), _REGISTRY, None)


def attends(layer: Module) -> bool:
    """Whether this is an attention layer that uses the registry. It is recognised by `is_causal` or `scaling`."""
    attributes = vars(layer)
    return "config" in attributes and ("is_causal" in attributes or "scaling" in attributes) and bool(_registry(layer))


def implementation(layer: Any) -> str | None:
    return getattr(layer.config, "_attn_implementation", None)


def attention(self: Any, *args: Any, **kwargs: Any) -> Any:
    if implementation(self) != "sdpa":
        return type(self).forward(self, *args, **kwargs)
    # transformers' own function never exposes the output's layout, so the cheapest one can be used.
    hidden = getattr(_registry(self)["sdpa"], "__module__", None) == _LIBRARYS_OWN
    with foreign.Attending(_attend_like_query if hidden else F.scaled_dot_product_attention):
        return type(self).forward(self, *args, **kwargs)


# Pickles of formats 2 and 3 refer to the next two functions by name.


def _ConfigView(config: Any) -> Any:  # noqa: N802
    return config


def _empty(kind: type) -> Module:
    layer: Module = object.__new__(kind)
    return install(layer, forward) if (forward := foreign.forward_for(kind)) else layer
