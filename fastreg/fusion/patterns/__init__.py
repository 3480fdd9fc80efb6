"""Finds the parts of a transformer block in a Dynamo graph: attention, norms over rows, and a spelled-out GELU."""

from torch import fx

from fastreg.fusion.patterns import attention, gelu, rows
from fastreg.fusion.patterns.surgery import Surgeon
from fastreg.ops.attention import attention_op
from fastreg.ops.rows import rows_op

# What a rewritten graph calls for attention and for a norm.
CALLS = (
    attention.attend_as_torch,
    attention.attend_as_spelled,
    attention_op.composite,
    rows.normalise,
    rows_op.composite,
)


def rewrite(graph: fx.Graph) -> None:
    """In place, and before the chains' pass, which would take the dropouts."""
    surgeon = Surgeon(graph)
    finders = attention.find_call, attention.find_spelled_out, gelu.find, rows.find
    for node in list(graph.nodes):
        for find in finders:
            if node not in surgeon.taken:
                find(surgeon, node)
    surgeon.operate()
