"""What differs between two programs: nodes, and regions that stand in each other's place."""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch.fx import GraphModule, Node

from fxsurgery.display.table import Table, Tabular
from fxsurgery.errors import SurgeryError
from fxsurgery.inspection.alignment import align, operands
from fxsurgery.ir import graphs, nodes
from fxsurgery.ir.bundle import Bundle, same_weight
from fxsurgery.ir.graphs import Region
from fxsurgery.ir.program import Program

# How many unchanged nodes a region may take in to reach inputs that both its sides read.
_REACH = 64


@dataclass(frozen=True, eq=False, repr=False)
class Change:
    """One connected difference. The inputs and outputs of its regions correspond by position.

    Weights are not inputs: each region captures its own. A change without outputs concerns
    only nodes that nothing common reads, such as dead code. ``graph`` is the nested graph's
    path in the old program.
    """

    removed: tuple[Node, ...]
    added: tuple[Node, ...]
    before: Region
    after: Region
    graph: str = ""

    @property
    def root(self) -> Node:
        """The last node of the old side; of the new one, if there is no old side."""
        return max(self.before.outputs or self.removed or self.added)

    @property
    def module(self) -> str:
        """The innermost module that holds all the operators of the change."""
        members = [n for n in self.removed or self.added if n.op == "call_function"] or [self.root]
        stacks = [[path for path, _ in nodes.module_stack(node)] for node in members]
        return next((p for p in reversed(stacks[0]) if all(p in each for each in stacks)), "")

    def __repr__(self) -> str:
        sides = f"{_tally(self.removed) or 'nothing'} -> {_tally(self.added) or 'nothing'}"
        return f"<Change at {self.root.name}: {sides}>"


@dataclass(frozen=True, eq=False, repr=False)
class Diff(Tabular):
    """``paired`` maps each node of ``before`` that is still there to itself in ``after``."""

    before: Program
    after: Program
    paired: Mapping[Node, Node]

    @cached_property
    def removed(self) -> tuple[Node, ...]:
        return tuple(node for node in self.before.names if node not in self.paired)

    @cached_property
    def added(self) -> tuple[Node, ...]:
        kept = set(self.paired.values())
        return tuple(node for node in self.after.names if node not in kept)

    @cached_property
    def changes(self) -> tuple[Change, ...]:
        """The changed regions, graph by graph and in order. Metadata checks are left out."""
        found: list[Change] = []
        for path, old in graphs.nested_graphs(self.before.graph_module):
            output = self.paired.get(old.graph.output_node())
            if output is not None:
                found += _Regions(self, path, old.graph, output.graph).changes()
        return tuple(found)

    def __bool__(self) -> bool:
        return bool(self.removed or self.added or self.changes)

    def _table(self) -> Table:
        title = f"{len(self.removed)} removed, {len(self.added)} added, {len(self.paired)} kept"
        rows = [
            (change.root.name, change.module, _tally(change.removed), _tally(change.added))
            for change in self.changes
        ]
        return Table(title if self else "No difference", ("at", "module", "removed", "added"), rows)


@dataclass(frozen=True, eq=False, repr=False)
class EntriesDiff(Diff):
    """The differences of several ``entries`` together. ``before`` and ``after`` are the first's."""

    entries: Mapping[str, Diff]

    @cached_property
    def removed(self) -> tuple[Node, ...]:
        return tuple(node for each in self.entries.values() for node in each.removed)

    @cached_property
    def added(self) -> tuple[Node, ...]:
        return tuple(node for each in self.entries.values() for node in each.added)

    @cached_property
    def changes(self) -> tuple[Change, ...]:
        return tuple(change for each in self.entries.values() for change in each.changes)

    def _table(self) -> Table:
        rows = [(name, *row) for name, each in self.entries.items() for row in each._table().rows]
        whole = super()._table()
        return Table(whole.title, ("entry", *whole.columns), rows)


def diff(before: Program | Bundle, after: Program | Bundle) -> Diff:
    """Compare two programs: by name where steps kept the names, otherwise by structure.

    Given the ``entries`` of two histories, it compares each with its namesake.
    """
    if isinstance(before, Bundle) and isinstance(after, Bundle):
        entries = {name: diff(before[name], after[name]) for name in {**before, **after}}
        first, *others = entries.values()
        pairs = {old: new for each in entries.values() for old, new in each.paired.items()}
        return EntriesDiff(first.before, first.after, pairs, entries) if others else first
    if not (isinstance(before, Program) and isinstance(after, Program)):
        other = after if isinstance(before, Program) else before
        raise SurgeryError(
            f"Cannot compare a {type(other).__name__}. Pass two programs, such as "
            "s.original and s.program."
        )
    paired: dict[Node, Node] = {}
    _align_nested(before.graph_module, after.graph_module, _same_inputs(before, after), paired)
    return Diff(before, after, paired)


def _align_nested(
    old: GraphModule, new: GraphModule, inputs: Mapping[Node, Node], paired: dict[Node, Node]
) -> None:
    paired.update(align(old.graph, new.graph, inputs))
    for holder in old.graph.find_nodes(op="get_attr"):
        if holder in paired and isinstance(body := graphs.attribute(holder), GraphModule):
            other = graphs.attribute(paired[holder])
            given = zip(*(graphs.placeholders(g.graph) for g in (body, other)), strict=False)
            _align_nested(body, other, dict(given), paired)


def _same_inputs(before: Program, after: Program) -> dict[Node, Node]:
    """User inputs by position; weights by their key, while they hold the same numbers."""
    pairs = dict(zip(before.user_inputs, after.user_inputs, strict=False))
    by_key = {after.input_specs[name].target: name for name in after.weights}
    for name, weight in before.weights.items():
        other = by_key.pop(before.input_specs[name].target, None)
        if other is not None and same_weight(weight, after.weights[other]):
            pairs[before.nodes[name]] = after.nodes[other]
    return pairs


def _tally(members: Iterable[Node]) -> str:
    names = ("weight" if node.op == "placeholder" else nodes.op_name(node) for node in members)
    return ", ".join(f"{n} {name}" if n > 1 else name for name, n in Counter(names).items())


class _Regions:
    """Groups the unpaired nodes of two graphs by the edges that lead out of them."""

    def __init__(self, compared: Diff, path: str, old: Any, new: Any) -> None:
        self._path, self._pairs = path, compared.paired
        self._old, self._new = (
            [node for node in graph.nodes if not nodes.is_metadata_check(node)]
            for graph in (old, new)
        )
        self._back = {self._pairs[node]: node for node in self._old if node in self._pairs}
        self._position = {node: i for i, node in enumerate(self._old + self._new)}
        self._leaders: dict[Any, Any] = {}
        self._rewired: set[Node] = set()
        self._fixed: set[Node] = set()
        for program, members in ((compared.before, self._old), (compared.after, self._new)):
            for node in members:
                if node.op == "placeholder":
                    fixed = not path and node.name in program.constants
                else:
                    fixed = self._fixed.issuperset(node.all_input_nodes)
                if fixed and (node.op != "call_function" or not nodes.is_random(node)):
                    self._fixed.add(node)

    def changes(self) -> list[Change]:
        loose = [node for node in self._position if not self._is_paired(node)]
        edges = list(dict.fromkeys(self._changed_edges()))
        for node in loose:
            for source in node.all_input_nodes:
                self._join(node, source)
        for edge in edges:
            for end in edge:
                self._join(edge, end)
        groups: dict[Any, tuple[list[Node], list[Any]]] = defaultdict(lambda: ([], []))
        for node in loose:
            groups[self._leader(node)][0].append(node)
        for edge in edges:
            groups[self._leader(edge)][1].append(edge)
        found = [self._change(*group) for group in groups.values()]
        return sorted(found, key=lambda change: self._position[change.root])

    def _is_paired(self, node: Node) -> bool:
        return node in self._pairs or node in self._back

    def _changed_edges(self) -> Iterator[tuple[Node, Node]]:
        for new, old in self._back.items():
            for edge in zip(operands(old), operands(new), strict=False):
                if self._pairs.get(edge[0]) is not edge[1]:
                    self._rewired.add(old)
                    yield edge

    def _leader(self, member: Any) -> Any:
        while (leader := self._leaders.get(member, member)) != member:
            self._leaders[member] = self._leaders.get(leader, leader)
            member = self._leaders[member]
        return member

    def _join(self, member: Any, node: Node) -> None:
        if not self._is_paired(node):
            self._leaders[self._leader(member)] = self._leader(node)

    def _change(self, members: Sequence[Node], edges: Sequence[tuple[Node, Node]]) -> Change:
        removed = tuple(node for node in members if self._position[node] < len(self._old))
        added = tuple(members[len(removed) :])
        olds, news = (tuple(edge[side] for edge in edges) for side in (0, 1))
        inputs = self._common_inputs(
            self._entering(olds), map(self._back.get, self._entering(news))
        )
        before = Region(inputs, olds)
        after = Region(tuple(self._pairs[node] for node in inputs), news)
        return Change(removed, added, before, after, self._path)

    def _entering(self, outputs: Iterable[Node]) -> set[Node]:
        """The paired nodes from which unpaired ones compute ``outputs``."""
        pending = list(outputs)
        seen = set(pending)
        while pending:
            node = pending.pop()
            if not self._is_paired(node):
                pending += (source for source in node.all_input_nodes if source not in seen)
                seen.update(node.all_input_nodes)
        return set(filter(self._is_paired, seen))

    def _common_inputs(self, olds: Iterable[Any], news: Iterable[Any]) -> tuple[Node, ...]:
        """Where one side reads what the other computes itself, go back to what both read."""
        sides: dict[Node, int] = {}
        latest: list[tuple[int, Node]] = []

        def mark(members: Iterable[Node], side: int) -> None:
            for node in members:
                if node not in self._fixed or self._pairs.get(node) not in self._fixed:
                    if node not in sides:
                        heapq.heappush(latest, (-self._position[node], node))
                    sides[node] = sides.get(node, 0) | side

        mark(olds, 1)
        mark(news, 2)
        inputs, reach = list[Node](), _REACH
        while latest:
            _, node = heapq.heappop(latest)
            side = sides.pop(node)
            opaque = node.op == "placeholder" or node in self._rewired or nodes.is_random(node)
            if side != 3 and reach and not opaque and any(s != side for s in sides.values()):
                mark(node.all_input_nodes, side)
                reach -= 1
            else:
                inputs.append(node)
        return tuple(reversed(inputs))
