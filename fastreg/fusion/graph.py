"""Replaces several nodes of a Dynamo graph with one call, wherever that cannot change what other code sees.

The call stands in one place, so the nodes that it replaces move past whatever lies between them. That is allowed only
past nodes whose effects are known, and known not to matter.
"""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor, fx

from fastreg import torch_internals as internals
from fastreg.fusion import drop_path, matcher, nodes
from fastreg.fusion.nodes import Effects, Reading, calls, example


class Note(NamedTuple):
    """Left in `node.meta["fastreg"]` for `explain`."""

    origins: list[fx.Node]  # the nodes that this one stands for
    reason: str  # why it is not a step, or why its chain ends here


def leave_note(node: fx.Node, members: Iterable[fx.Node], reason: str = "") -> None:
    origins = [member.meta["fastreg"].origins if "fastreg" in member.meta else [member] for member in members]
    node.meta["fastreg"] = Note([origin for each in origins for origin in each], reason)


def _nodes_in(values: Any) -> list[fx.Node]:
    found: list[fx.Node] = []
    fx.map_arg(values, found.append)
    return found


class Rewriter:
    """Decides for every pass whether a merge is safe, and makes it.

    `members` are the nodes to merge, always in the graph's order.
    """

    def __init__(self, graph: fx.Graph) -> None:
        self.graph = graph
        self.readings: dict[fx.Node, Reading] = {}
        self._effects: dict[fx.Node, Effects | None] = {}
        drop_path.free_allocations(graph)
        for node in graph.nodes:
            # After `x.masked_fill_(...)` as a statement, later nodes still refer to x: point them at its result.
            if calls(node, {"masked_fill_"}):
                node.args[0].replace_all_uses_with(node, node.__lt__)
            reading = nodes.read(node)
            if isinstance(reading, Reading):
                self.readings[node] = reading
            elif reading:
                leave_note(node, [node], reading)
        for node in reversed(graph.nodes):  # Dynamo records size queries, which would count as readers of a tensor
            if not node.users and nodes.is_bookkeeping(node):
                graph.erase_node(node)

    def effects(self, node: fx.Node) -> Any:
        if node not in self._effects:
            self._effects[node] = nodes.effects(node, self.readings.get(node))
        return self._effects[node]

    # Who can reach a tensor's memory

    def _owner(self, node: fx.Node) -> fx.Node:
        """The node that first held this node's memory, found by following views and in-place ops back."""
        while (effects := self.effects(node)) and isinstance(effects.shares, fx.Node):
            node = effects.shares
        return node

    def _is_made_here(self, owner: fx.Node) -> bool:
        return owner.op not in ("placeholder", "get_attr") and self.effects(owner) is not None

    def _memory(self, values: Any) -> set[Any]:
        """The set of memories behind these values. Tensors from outside the graph are identified by their storage,
        which several of them may share.
        """
        owners = set(map(self._owner, _nodes_in(values)))
        given = {owner for owner in owners if not self._is_made_here(owner) and isinstance(example(owner), Tensor)}
        return owners - given | {internals.memory_of(example(owner)) for owner in given}

    def _users(self, node: fx.Node) -> Iterator[fx.Node]:
        """The users of this node, and of every view or in-place result that shares its memory."""
        for user in node.users:
            yield user
            if (effects := self.effects(user)) and effects.shares is node:
                yield from self._users(user)

    def _is_confined(self, node: fx.Node, until: fx.Node) -> bool:
        """Whether the graph allocated this memory, and gave it only to nodes of known effects up to `until`."""
        owner = self._owner(node)
        return self._is_made_here(owner) and all(self.effects(user) for user in self._users(owner) if user <= until)

    def is_private(self, node: fx.Node) -> bool:
        """Whether this tensor has a single reader, which may therefore overwrite it without anything noticing."""
        if len(node.users) != 1 or not self._is_made_here(node):
            return False
        shared = self.effects(node).shares
        is_view = shared is not None and not (self.effects(node).overwrites or node in self.readings)
        return shared is None or (not is_view and self.is_private(shared))

    def is_safe_to_keep(self, node: fx.Node, members: Sequence[fx.Node]) -> bool:
        """Whether the merged call may save this tensor for backward: either nothing overwrites it before then, or
        torch's own ops save it too, and would raise the same error.
        """
        if not any(getattr(example(member), "requires_grad", False) for member in members):
            return True
        if node not in members and self.is_private(node):
            return True
        for user in node.users:  # a convolution saves its input, unless autocast gives it a copy
            is_input = calls(user, nodes.CONVOLUTIONS) and user.args[:1] == (node,)
            if is_input and example(user).requires_grad and example(user).dtype == example(node).dtype:
                return True
        later = [user for user in self._users(self._owner(node)) if user > members[0] and user not in members]
        is_confined = self._is_confined(node, until=self.graph.output_node())
        return is_confined and not any(self._written(user) & self._memory(node) for user in later)

    # What may merge

    def _written(self, node: fx.Node) -> set[Any]:
        effects = self.effects(node)
        return self._memory((effects.updates, effects.shares if effects.overwrites else None))

    def _may_swap(self, member: fx.Node, other: fx.Node) -> bool:
        ours, theirs = self.effects(member), self.effects(other)
        if not theirs or (ours.draws and theirs.draws) or (theirs.overwrites and not self._is_confined(other, other)):
            return False
        we_read, they_read = (self._memory((n.all_input_nodes, self.effects(n).updates)) for n in (member, other))
        return not (self._written(member) & they_read or self._written(other) & we_read)

    def obstacle(self, members: Sequence[fx.Node], inputs: Any, results: Sequence[fx.Node] = ()) -> str:
        """Why the members cannot be replaced by one call on `inputs`, or "" if they can. `results` are the members
        whose values the call returns: by default the last.
        """
        results = results or members[-1:]
        place = _place(members, results)
        if any(member not in results and member.users.keys() - members for member in members):
            return "something else reads its output"
        if any(node in members or not node < place for node in _nodes_in(inputs)):
            return "a later step takes an earlier one's output twice"
        other = members[0]
        while other is not members[-1]:
            passing = [member for member in members if other not in members and (member < other) == (other < place)]
            if not all(self._may_swap(member, other) for member in passing):
                return f"{getattr(other.target, '__name__', other.target)} has to run before the next step"
            other = other.next
        return ""

    # Changes

    def insert(self, place: fx.Node, function: Callable[..., Any], *args: Any, draws: bool = False) -> fx.Node:
        """Inserts a call of `function`, which returns a new tensor, before the node `place`."""
        with self.graph.inserting_before(place):
            node = self.graph.call_function(function, args)
        self._effects[node] = Effects(draws=draws)
        return node

    def kept(self, node: Any, members: Sequence[fx.Node]) -> Any:
        """The input for a merged call to save for backward: the node itself if that is safe, or else a copy."""
        if not isinstance(node, fx.Node) or self.is_safe_to_keep(node, members):
            return node
        return self.insert(members[-1], matcher.insulate, node)

    def replace(
        self, members: Sequence[fx.Node], function: Callable[..., Any], *args: Any, results: Sequence[fx.Node] = ()
    ) -> fx.Node:
        """Replaces the members with one call, once `obstacle` has allowed it. The result nodes are edited in place,
        because `readings` refers to them.
        """
        results, each = results or members[-1:], [self.effects(member) for member in members]
        merged = Effects(draws=any(e.draws for e in each), updates=tuple(t for e in each for t in e.updates))
        if len(results) == 1:
            call = results[0]
            call.op, call.target, call.args, call.kwargs = "call_function", function, args, {}
        else:
            call = self.insert(_place(members, results), function, *args)
            for index, result in enumerate(results):
                result.op, result.target, result.args = "call_function", operator.getitem, (call, index)
                result.kwargs, self._effects[result] = {}, Effects(shares=call)
                call.append(result)
        self._effects[call] = each[0] if len(members) == 1 else merged  # a lone step may still work in place
        leave_note(call, members)
        for member in reversed(members):
            self.readings.pop(member, None)
            if member not in results:
                self.graph.erase_node(member)
        return call


def _place(members: Sequence[fx.Node], results: Sequence[fx.Node]) -> fx.Node:
    """Where the call goes: as late as the readers of its results allow."""
    return min([members[-1], *(user for result in results for user in result.users if user not in members)])
