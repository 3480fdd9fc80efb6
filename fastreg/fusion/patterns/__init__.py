"""Finds attention, norms over rows, a spelled-out GELU and squeeze-and-excitation in a Dynamo graph."""

from fastreg.fusion.graph import Rewriter
from fastreg.fusion.patterns import attention, excitation, gelu, rows
from fastreg.ops.attention import attention_op

# What a rewritten graph calls for attention.
CALLS = (attention.attend_as_torch, attention.attend_as_spelled, attention_op.composite)


def fuse(rewriter: Rewriter, runs_eagerly: bool) -> None:
    """Applies the patterns. Under Inductor only calls of attention and the row norms are replaced: it fuses elementwise
    code itself, and its graphs cannot branch on values, as hand-written attention and GELU have to.
    """
    finders = [attention.find_call, rows.find] + [attention.find_spelled_out, gelu.find, excitation.find] * runs_eagerly
    for find in finders:
        for node in rewriter.graph.nodes:  # this skips those that have been erased meanwhile
            find(rewriter, node)
