"""The old and the new computation of one site, ready to run on the same inputs."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import fx
from torch.fx import GraphModule, Node

from fxsurgery.ir import graphs, nodes
from fxsurgery.ir.program import Program
from fxsurgery.rewrite.step import Site, Step

_READS_NO_VALUES = frozenset(
    {"sym_size", "sym_numel", "sym_stride", "new_ones", "new_zeros", "new_full"}
    | {"ones_like", "zeros_like", "full_like"}
)


@dataclass(frozen=True)
class Side:
    """A graph whose placeholders are fed by position in the site's values, or by a weight.

    ``rounded`` are the placeholders whose weights were stored by the step, so rounded once more.
    """

    graph_module: GraphModule
    sources: tuple[Any, ...]
    rounded: frozenset[int] = frozenset()

    def arguments(self, values: Sequence[Any]) -> list[Any]:
        return [values[source] if isinstance(source, int) else source for source in self.sources]

    @cached_property
    def nodes(self) -> list[Node]:
        nested = graphs.nested_graphs(self.graph_module)
        return [node for _, each in nested for node in each.graph.nodes]

    @cached_property
    def random(self) -> list[Node]:
        return [node for node in self.nodes if nodes.is_random(node)]


class Sides:
    """``needs`` are the nodes of the old program whose values feed both sides."""

    def __init__(self, step: Step, site: Site) -> None:
        self.step, self.site = step, site
        before = site.before
        self.needs = [*before.inputs, *before.captured]
        self._after_reads = [*site.after.inputs, *site.after.captured]
        known = {node.name: node for node in graphs.placeholders(before.outputs[0].graph)}
        if not site.graph:  # A foreign pass may have renamed the inputs.
            names = map(str, step.after.user_inputs)
            known.update(zip(names, step.before.user_inputs, strict=False))
        self._old_count = len(self.needs)
        self._after_sources = [
            self._source(position, node, known) for position, node in enumerate(self._after_reads)
        ]

    def _source(self, position: int, node: Node, known: Mapping[str, Node]) -> Any:
        site = self.site
        is_input = position < len(site.after.inputs)
        is_weight = not site.graph and node.op == "placeholder"
        if is_weight and node.name in self.step.after.weights and not is_input:
            return self.step.after.weights[node.name]
        if is_input:
            return position
        if known[node.name] not in self.needs:
            self.needs.append(known[node.name])
        return self.needs.index(known[node.name])

    @cached_property
    def old(self) -> Side:
        return Side(self.site.before.extract(), tuple(range(self._old_count)))

    @cached_property
    def new(self) -> Side:
        kept = {id(weight) for weight in self.step.before.weights.values()}
        rounded = frozenset(
            position
            for position, source in enumerate(self._after_sources)
            if not isinstance(source, int) and id(source) not in kept
        )
        return Side(self.site.after.extract(), tuple(self._after_sources), rounded)

    @cached_property
    def meant(self) -> Side:
        """The new side with its new weights still to be computed, where the rule spelled that."""
        match = self.site.match
        if match is None or not self.new.rounded:
            return self.new
        return Side(match.replacement, tuple(range(len(self.site.before.inputs))))

    def free(self, varying: set[Node]) -> list[int]:
        """Positions of the activations about which nothing was proved."""
        site = self.site
        fixed = site.match.fixed if site.match else ()
        count = len(site.before.inputs)
        old, new = (_read(side.graph_module)[:count] for side in (self.old, self.new))
        live = [i for i, node in enumerate(site.before.inputs) if node in varying]
        # The new side takes a value from elsewhere, which would no longer fit the other inputs.
        if any(new[i] and not old[i] for i in live):
            return []
        return [
            i
            for i in live
            if old[i]
            and site.before.inputs[i] not in fixed
            and site.after.inputs.count(site.after.inputs[i]) == 1
        ]

    @cached_property
    def form(self) -> Hashable:
        """Equal for sites that differ only in their weights, such as one in each layer."""
        site = self.site
        return _form(self.old), _form(self.new), site.accuracy, site.budget_db


def _read(graph_module: GraphModule) -> list[bool]:
    return [bool(node.users) for node in graphs.placeholders(graph_module.graph)]


def _form(side: Side) -> Hashable:
    position = {node: index for index, node in enumerate(side.nodes)}

    def described(node: Node) -> Hashable:
        if node.op == "placeholder":
            value = nodes.value_of(node)
            return nodes.type_of(value), nodes.layout_of(value)
        arguments = fx.map_arg((node.args, node.kwargs), lambda n: f"%{position[n]}")
        return node.target, repr(arguments)

    return tuple(map(described, side.nodes))


def varying_nodes(program: Program) -> set[Node]:
    """The nodes whose values, not only sizes, follow the inputs or the state."""
    varying: set[Node] = set()
    for node in program.nodes.values():
        if node.op == "placeholder":
            follows = node.graph is not program.graph or node.name not in program.constants
            follows = follows and isinstance(nodes.value_of(node), torch.Tensor)
        else:
            follows = nodes.is_random(node) or (
                nodes.op_name(node) not in _READS_NO_VALUES
                and not varying.isdisjoint(node.all_input_nodes)
            )
        if follows:
            varying.add(node)
    return varying
