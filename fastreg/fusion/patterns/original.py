"""Keeps the code that a pattern replaces, to run on the values for which the replacement would differ."""

from collections.abc import Sequence
from typing import Any

from torch import fx

from fastreg.fusion import chains
from fastreg.fusion.graph import Rewriter


def original(members: Sequence[fx.Node]) -> tuple[fx.Node, list[fx.Node]]:
    """Copies the members into a submodule, in which any dropout is fastreg's, as in the rest of the graph. Returns a
    node that gives the submodule, and the inputs to call it with.
    """
    last, graph = members[-1], fx.Graph()
    inputs = list(dict.fromkeys(node for member in members for node in member.all_input_nodes if node not in members))
    copies = {node: graph.placeholder(f"input_{index}") for index, node in enumerate(inputs)}
    for node, copy in copies.items():
        copy.meta = dict(node.meta)
    for member in members:
        copies[member] = graph.node_copy(member, copies.__getitem__)
    graph.output(copies[last])
    chains.fuse(Rewriter(graph))
    owner: Any = last.graph.owning_module
    owner.add_module(name := f"original_{last.name}", fx.GraphModule({}, graph))
    with last.graph.inserting_before(last):
        return last.graph.get_attr(name), inputs
