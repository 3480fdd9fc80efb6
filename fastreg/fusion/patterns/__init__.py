"""Finds the parts of a transformer block in a Dynamo graph: attention, norms over rows, and a spelled-out GELU."""

from fastreg.fusion.graph import Rewriter
from fastreg.fusion.patterns import attention, gelu, rows
from fastreg.ops.attention import attention_op

# What a rewritten graph calls for attention.
CALLS = (attention.attend_as_torch, attention.attend_as_spelled, attention_op.composite)


def fuse(rewriter: Rewriter, runs_eagerly: bool) -> None:
    """Code that is spelled out is replaced only for some values, which a graph for Inductor cannot look at."""
    finders = [attention.find_call, rows.find] + [attention.find_spelled_out, gelu.find] * runs_eagerly
    for find in finders:
        for node in rewriter.graph.nodes:  # this skips those that have been erased meanwhile
            find(rewriter, node)
