"""What the patterns share: reading a node's arguments, proving that a rewrite cannot be seen, and making it."""

import operator
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from fastreg import torch_internals as internals
from fastreg.fusion import matcher, nodes
from fastreg.fusion.graph import Note, _drop_unused_bookkeeping
from fastreg.fusion.nodes import calls, example
from fastreg.ops import route
from fastreg.ops.attention import attention_op
from fastreg.ops.dropout import Noise, perturb_op
from fastreg.ops.masking import features_op
from fastreg.ops.rows import rows_op


def named(*names: str) -> set[Any]:
    """Each as a method, as an operator and as one of torch's functions."""
    return {*names, *(getattr(space, name, name) for name in names for space in (operator, torch, F))}


MULTIPLIES, DIVIDES, CASTS = named("mul"), named("truediv", "div"), {"to", "type_as", "type", "float"}
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
# Beyond those that the chains know: they write nothing, draw nothing and change no mode.
_HARMLESS = {
    *MULTIPLIES | DIVIDES | CASTS,
    *named(*_COMPARISONS),
    *(f"__{name}__" for name in _COMPARISONS),  # as torch 2.10 records the operators
    *named("invert", "and_", "or_", "logical_not", "bool", "where", "masked_fill"),
    *named("ones", "zeros", "full", "arange", "tensor", "tril", "triu", "pow", "sqrt", "sub", "tanh", "erf", "softmax"),
    *named("chunk", "split", "unbind", "unsqueeze", "squeeze", "unflatten", "expand", "expand_as", "view_as"),
    *named("reshape", "permute", "transpose", "bmm", "matmul", "einsum", "sum", "rms_norm"),
    getattr,
}


class Dropout(NamedTuple):
    source: fx.Node
    p: float  # 0 if it is off
    inplace: bool = False
    by_sample: bool = False


def arguments(node: fx.Node, *required: str, **defaults: Any) -> dict[str, Any] | None:
    """A call's arguments by name, or None if it has others than these."""
    names = [*required, *defaults]
    found = defaults | dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
    return found if len(node.args) <= len(names) and found.keys() == set(names) else None


def operands(node: Any, targets: Collection[Any]) -> tuple[Any, ...]:
    """The two arguments of a plain call of one of these, or else none."""
    plain = isinstance(node, fx.Node) and calls(node, targets) and len(node.args) == 2 and not node.kwargs
    return node.args if plain else ()


def tensor_of(node: Any) -> Any:
    """The node's example if it is an ordinary tensor, which a subclass, or one inside vmap or jvp, is not."""
    value = example(node) if isinstance(node, fx.Node) else None
    ordinary = isinstance(value, Tensor) and route.is_traced(value) and value.layout == torch.strided
    return value if ordinary else None


def same_shape(first: Any, second: Any) -> bool:
    return len(first) == len(second) and all(route.certainly(a == b) for a, b in zip(first, second, strict=True))


def dropout_at(node: fx.Node) -> Dropout | None:
    """Torch's dropout or fastreg's, or fastreg's drop path."""
    args, kwargs = nodes.resolved((node.args, node.kwargs)) if calls(node, _DROPOUTS) else ((), {})
    if calls(node, {F.dropout, torch.dropout}):
        given = dict(zip(("input", "p", "training", "inplace"), args, strict=False)) | kwargs
        p, training = given.get("p", 0.5), given.get("training", given.get("train", True))
        if isinstance(p, int | float) and 0 <= p <= 1 and isinstance(training, bool):
            return Dropout(given["input"], float(p * training), bool(given.get("inplace") and p * training))
    elif args:
        call, t = perturb_op.parse(args)
        by_sample = node.target is features_op.composite
        if call.shape is None and call.settings == Noise("dropout", call.settings.amount, int(by_sample)):
            return Dropout(t.x, call.settings.amount, node.target is perturb_op.composite_in_place, by_sample)
    return None


_DROPOUTS = {F.dropout, torch.dropout, perturb_op.composite, perturb_op.composite_in_place, features_op.composite}


def _is_harmless(node: fx.Node) -> bool:
    if node.target is rows_op.composite:
        return not rows_op.parse(node.args)[0].settings.rows.noise
    return nodes.has_no_effect(node) or calls(node, _HARMLESS)


def _only_reads(node: fx.Node) -> bool:
    drawing = {F.scaled_dot_product_attention, attention_op.composite, rows_op.composite}
    return _is_harmless(node) or calls(node, drawing) or bool((dropout := dropout_at(node)) and not dropout.inplace)


def _memories(node: fx.Node) -> list[int]:
    return [internals.memory_of(value) for value in internals.tree_leaves(example(node)) if isinstance(value, Tensor)]


class _Call(NamedTuple):
    members: Collection[fx.Node]
    results: list[fx.Node]
    function: Callable[..., Any]
    args: tuple
    options: dict[str, Any]
    place: fx.Node  # it runs just before this node
    exposed: Collection[fx.Node]  # the arguments that it gets a copy of


class Surgeon:
    """Takes every decision on the graph as it was traced, and then makes the rewrites."""

    def __init__(self, graph: fx.Graph) -> None:
        self.graph = graph
        _drop_unused_bookkeeping(graph)
        self.places = {node: place for place, node in enumerate(graph.nodes)}
        self.aliases: dict[int, list[fx.Node]] = defaultdict(list)
        for node in graph.nodes:
            if calls(node, {"masked_fill_"}):  # as a statement, it leaves later readers with the node before it
                for user in [user for user in node.args[0].users if self.places[user] > self.places[node]]:
                    user.replace_input_with(node.args[0], node)
            for memory in _memories(node):
                self.aliases[memory].append(node)
        self.taken: set[fx.Node] = set()
        self._calls: list[_Call] = []

    def may_merge(self, members: Collection[fx.Node], place: fx.Node, results: Collection[fx.Node]) -> bool:
        """Whether these nodes can all run at `place`, and leave only their results."""
        if self.taken.intersection(members) or any(n not in results and n.users.keys() - members for n in members):
            return False
        node, last = min(members, key=self.places.__getitem__), max(members, key=self.places.__getitem__)
        while node is not last:
            if node not in members and not _is_harmless(node):
                return False
            node = node.next
        inputs = {source for member in members for source in member.all_input_nodes}.difference(members)
        return all(self.places[source] < self.places[place] for source in inputs)

    def is_private(self, node: fx.Node) -> bool:
        """Whether its one reader may overwrite it unseen."""
        return nodes.makes_new_tensor(node) and len(node.users) == 1

    def is_sealed(self, node: fx.Node, members: Collection[fx.Node]) -> bool:
        """Whether nothing can overwrite this tensor before backward: the graph made it, and keeps it to itself."""
        aliases = [alias for memory in _memories(node) for alias in self.aliases[memory]]
        made = all(alias.op not in ("placeholder", "get_attr") for alias in aliases)
        return made and all(user in members or _only_reads(user) for alias in aliases for user in alias.users)

    def exposed(self, members: Collection[fx.Node], *kept: Any) -> list[fx.Node]:
        """Those of the tensors that a kernel keeps for backward which it has to copy."""
        tracked = any(getattr(example(member), "requires_grad", False) for member in members)
        return [node for node in kept if tracked and isinstance(node, fx.Node) and not self.is_sealed(node, members)]

    def replace(
        self,
        members: Collection[fx.Node],
        results: list[fx.Node],
        function: Callable[..., Any],
        args: tuple,
        place: fx.Node | None = None,
        exposed: Collection[fx.Node] = (),
        **options: Any,
    ) -> None:
        """Plan a call that stands for the members. It returns its one result, or a tuple of several."""
        self.taken.update(members)
        self._calls.append(_Call(members, results, function, args, options, place or results[0], exposed))

    def operate(self) -> None:
        """Each call takes its place before any node moves. The results' nodes stay, since other calls refer to them."""
        graph, made = self.graph, []
        for call in self._calls:
            with graph.inserting_before(call.place):
                copies = {node: graph.call_function(matcher.insulate, (node,)) for node in call.exposed}
                args = fx.map_arg(call.args, lambda node: copies.get(node, node))  # noqa: B023
                made.append(graph.call_function(call.function, args, call.options))
        for call, node in zip(self._calls, made, strict=True):
            members = sorted(call.members, key=self.places.__getitem__)
            lone = len(call.results) == 1
            (call.results[0] if lone else node).meta["fastreg"] = Note(members, "")
            for index, result in enumerate(call.results):
                form = (node.target, node.args, node.kwargs) if lone else (operator.getitem, (node, index), {})
                result.op, (result.target, result.args, result.kwargs) = "call_function", form
                node.append(result)
            for unused in [node] * lone + [member for member in reversed(members) if member not in call.results]:
                graph.erase_node(unused)
