"""A match: a place that a rule will rewrite, with its replacement traced and checked."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, overload

from torch import fx
from torch.fx import GraphModule, Node

from fxsurgery.ir import graphs, shims
from fxsurgery.ir import nodes as facts
from fxsurgery.ir.graphs import Region
from fxsurgery.ir.program import FORWARD
from fxsurgery.ir.public import public
from fxsurgery.rewrite.reader import GraphReader
from fxsurgery.rewrite.refusal import Refusal
from fxsurgery.rewrite.rules import Rule
from fxsurgery.rewrite.tracing import Fragment

_LINES_SHOWN = 8
_KINDS_SHOWN = 3


@public("rule root nodes inputs outputs module source graph entry")
@dataclass(frozen=True, eq=False, repr=False)
class Match:
    """``nodes`` go away; ``outputs``, among them, get new values computed from ``inputs``."""

    rule: Rule
    root: Node
    nodes: tuple[Node, ...]
    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    fixed: tuple[Node, ...]
    _reader: GraphReader
    _fragment: Fragment | None
    _operands: tuple[Node, ...]
    _results: tuple[Any, ...]
    _share: bool = False
    _unused: tuple[Node, ...] = ()

    def __repr__(self) -> str:
        inside = f" in {self.module}" if self.module else ""
        inside += "" if self.entry == FORWARD else f", entry {self.entry}"
        size = counted(len(self.nodes), "node", "nodes")
        return f"<{self.rule.name} at {self.root.name}{inside}: {size}>"

    @property
    def graph(self) -> str:
        """The nested graph that holds the match; empty for the main one."""
        return self._reader.path

    @property
    def entry(self) -> str:
        return self._reader.entry

    @cached_property
    def _module_stack(self) -> dict[str, Any]:
        """The root's modules; less the innermost, if the match reaches out of it."""
        stack = list(facts.module_calls(self.root).items())
        path = facts.module_path(self.root)
        reaches_out = any(
            not f"{facts.module_path(node)}.".startswith(f"{path}.")
            for node in self.nodes
            if self._reader.identity_input(node) is None
        )
        # A numbered module is a layer, which keeps what it takes from the layer before.
        if path and reaches_out and not path.rpartition(".")[2].isdigit():
            stack.pop()
        return dict(stack)

    @property
    def module(self) -> str:
        """The module that the new nodes will belong to."""
        return next((path for path, _ in reversed(self._module_stack.values())), "")

    @property
    def source(self) -> facts.SourceLine | None:
        return facts.source_line(self.root)

    @cached_property
    def before(self) -> Region:
        """The old computation. Sizes that it reads from elsewhere follow the match's inputs."""
        sizes = [n for n in close(self.outputs, self.inputs)[1] if n not in self.inputs]
        return Region((*self.inputs, *sizes), self.outputs)

    @cached_property
    def replacement(self) -> GraphModule:
        """The new computation from ``before.inputs``, with that of new weights spelled out."""
        graph = fx.Graph()
        inputs = {node: graphs.add_input(graph, like=node) for node in self.before.inputs}
        output = graph.output(())
        if self._fragment is None:
            return shims.lazy_graph_module({}, graph)
        traced = self._fragment.graph_module
        _, copies = graphs.inline(traced.graph, [inputs[n] for n in self._operands], output)
        output.args = (tuple(copies[result] for result in self._results),)
        return shims.lazy_graph_module(traced, graph)


def close(outputs: Iterable[Node], inputs: Iterable[Node]) -> tuple[list[Node], list[Node]]:
    """The calls between inputs and outputs, and the symbolic sizes that they read."""
    boundary = set(inputs)
    pending = [node for node in outputs if node not in boundary]
    inside, sizes = set(pending), set()
    while pending:
        for source in pending.pop().all_input_nodes:
            if source in inside or source in boundary:
                continue
            if isinstance(facts.value_of(source), (*shims.SYMBOLIC, int, float)):
                sizes.add(source)
            elif source.op != "placeholder":
                inside.add(source)
                pending.append(source)
    return sorted(inside), sorted(sizes)


@public("refusals index count")
class Found(Sequence[Match]):
    """The matches of a search, in graph order, and its ``refusals``, nearest first."""

    def __init__(self, name: str, matches: Iterable[Match], refusals: Iterable[Refusal]) -> None:
        self.name = name
        self.matches = tuple(matches)
        self.refusals = tuple(refusals)

    @overload
    def __getitem__(self, index: int) -> Match: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Match]: ...
    def __getitem__(self, index: int | slice) -> Match | Sequence[Match]:
        return self.matches[index]

    def __len__(self) -> int:
        return len(self.matches)

    def __repr__(self) -> str:
        lines = [f"{self.name}: {counted(len(self), 'match', 'matches')}"]
        lines += [f"  [{index}] {match!r}" for index, match in enumerate(self[:_LINES_SHOWN])]
        if len(self) > _LINES_SHOWN:
            lines.append(f"  and {len(self) - _LINES_SHOWN} more")
        return "\n".join([*lines, *refusal_lines(self.refusals)])


def counted(count: int, one: str, many: str) -> str:
    return f"{count} {one if count == 1 else many}"


def alike(refusals: Iterable[Refusal]) -> list[list[Refusal]]:
    """The refusals in their order, grouped where they differ only in their nodes' numbers."""
    groups: dict[tuple[str, str], list[Refusal]] = defaultdict(list)
    for refusal in refusals:
        groups[refusal.rule, re.sub(r"[\d_]", "", refusal.reason)].append(refusal)
    return list(groups.values())


def refusal_lines(refusals: Sequence[Refusal]) -> list[str]:
    """The nearest refusals, each kind told once."""
    groups = alike(refusals)
    lines = [
        f"  {first!r}" + (f" and {len(rest)} like it" if rest else "")
        for first, *rest in groups[:_KINDS_SHOWN]
    ]
    more = len(groups) > _KINDS_SHOWN
    return lines + ([f"  see .refusals for all {len(refusals)}"] if more else [])
