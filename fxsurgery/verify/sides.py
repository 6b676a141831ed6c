"""The old and the new computation of one site, ready to run on the same inputs."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import fx
from torch.fx import GraphModule, Node

from fxsurgery.ir import graphs, nodes
from fxsurgery.ir.canonical import identity_input
from fxsurgery.ir.graphs import Region
from fxsurgery.ir.shims import pytree
from fxsurgery.ir.stored import fetched, handles
from fxsurgery.rewrite.step import Site, Step
from fxsurgery.runtime.running import (
    Runner,
    laid_out_like,
    on_device,
    same_random_state,
    unexpanded,
)
from fxsurgery.verify import outputs
from fxsurgery.verify.compare import identical


@dataclass(frozen=True)
class Side:
    """A graph whose placeholders are fed by position in the site's values, or by a weight.

    ``rounded`` are the placeholders whose weights were stored by the step, so rounded once more.
    """

    graph_module: GraphModule
    sources: tuple[Any, ...]
    rounded: frozenset[int] = frozenset()

    def arguments(self, values: Sequence[Any]) -> list[Any]:
        return [values[each] if isinstance(each, int) else fetched(each) for each in self.sources]

    def stored(self) -> list[Any]:
        """The ``rounded`` weights. While the list lives, ``arguments`` gives these very objects."""
        return [fetched(self.sources[index]) for index in self.rounded]

    def run(self, runner: Runner, arguments: Sequence[Any]) -> list[Any]:
        with same_random_state(runner.device) if self.random else contextlib.nullcontext():
            results = runner.run(self.graph_module, arguments)
        return list(on_device(pytree.tree_leaves(results), runner.device))

    @cached_property
    def nodes(self) -> list[Node]:
        return list(graphs.all_nodes(self.graph_module))

    @cached_property
    def random(self) -> list[Node]:
        return [node for node in self.nodes if nodes.is_random(node)]

    @cached_property
    def rounds_once(self) -> bool:
        """Whether one call does all the work, to a 16-bit result."""
        calls = [
            node
            for node in self.nodes
            if node.op == "call_function"
            and isinstance(nodes.value_of(node), torch.Tensor | tuple | list)
            and nodes.aliased_input(node) is None
            and identity_input(node) is None
        ]
        if len(calls) != 1 or self.rounded:
            return False
        return getattr(nodes.value_of(calls[0]), "dtype", None) in (torch.bfloat16, torch.float16)


class Sides:
    """``needs`` are the nodes of the old program whose values feed both sides.

    ``unfolded`` is the new side with the computation of its new weights spelled out, if known.
    """

    def __init__(self, step: Step, site: Site) -> None:
        self.step, self.site = step, site
        match, after = site.match, site.after
        inputs: list[Any] = list(site.before.inputs)
        if match and not all(output in step.after.names for output in after.outputs):
            graph_module, feeds = match.replacement, inputs  # A result had no reader.
        else:
            graph_module = after.extract()
            feeds = [*site.before.inputs, *map(self._captured, after.captured)]

        self._before = self._common_ground(_read(graph_module, feeds))
        self.needs = [*self._before.inputs, *self._before.captured]
        self.old = Side(self._before.extract(), tuple(range(len(self.needs))))
        self.new = self.unfolded = self._side(graph_module, feeds)
        if match and self.new.rounded and not self.is_fitted:
            self.unfolded = self._side(match.replacement, inputs)

    @property
    def is_fitted(self) -> bool:
        """Whether the loss lies in stored weights alone, which the rule does not spell out."""
        return self.site.match is not None and self.site.match.rule.fitter is not None

    def _captured(self, placeholder: Node) -> Any:
        """A weight of the new program, or the old program's node for state and for inputs."""
        old, new = self.step.before, self.step.after
        if not self.site.graph and placeholder.name in new.weights:
            key = new.input_specs[placeholder.name].target
            for node in graphs.placeholders(old.graph) if old.state else ():
                if node.name in old.state and old.input_specs[node.name].target == key:
                    was, weight = old.weights[node.name], new.weights[placeholder.name]
                    if nodes.type_of(was) == nodes.type_of(weight) and identical(was, weight):
                        return node
            return handles(new.weights)[placeholder.name]
        position = graphs.placeholders(placeholder.graph).index(placeholder)
        if self.site.graph:
            return graphs.placeholders(self.site.before.outputs[0].graph)[position]
        return old.user_inputs[new.user_inputs.index(placeholder)]

    def _common_ground(self, new_reads: Sequence[Any]) -> Region:
        """The old region, moved to start where the two sides part.

        A rule may reuse a value from elsewhere. That value has been rounded, so both sides must
        be computed from what it shares with the old one.
        """
        before, constants = self.site.before, self.step.before.constants
        old_reads = {source for node in before.nodes for source in node.all_input_nodes}
        reused = {
            node
            for node in new_reads
            if nodes.is_tensor(node) and node.name not in constants and node not in old_reads
        }
        if self.site.match is None or reused <= set(before.outputs):
            return before
        readers: dict[Node, set[str]] = defaultdict(set)
        for side, starts in (("old", before.outputs), ("new", new_reads)):
            for node in starts:
                if isinstance(node, Node):
                    readers[node].add(side)
        shared: list[Node] = []
        while readers:
            latest = max(readers)
            sides = readers.pop(latest)
            ends = latest.op != "call_function" or nodes.is_random(latest)
            if ends or len(sides) == 2 or all(others == sides for others in readers.values()):
                shared.append(latest)
                continue
            for source in latest.all_input_nodes:
                if source.op != "get_attr" and source.name not in constants:
                    readers[source] |= sides
        return Region(tuple(reversed(shared)), before.outputs)

    def _side(self, graph_module: GraphModule, feeds: Sequence[Any]) -> Side:
        if self._before is not self.site.before:
            graph_module, feeds = _fed_from(self._before.inputs, graph_module, feeds)
        self.needs += dict.fromkeys(f for f in feeds if isinstance(f, Node) and f not in self.needs)
        sources = tuple(self.needs.index(f) if isinstance(f, Node) else f for f in feeds)
        kept = handles(self.step.before.weights).values()
        rounded = frozenset(
            position
            for position, feed in enumerate(feeds)
            if not isinstance(feed, Node) and not any(feed is weight for weight in kept)
        )
        return Side(graph_module, sources, rounded)

    @cached_property
    def ready_at(self) -> Node:
        """The node of the old program after which all that the site reads is there."""
        return max(self.needs, default=min(self.site.before.outputs))

    def in_own_dtypes(self, values: Sequence[Any]) -> list[Any]:
        """``values``, of which a probe may have drawn some in float64."""
        return [
            laid_out_like(x, unexpanded(x).to(dtype))
            if isinstance(x, torch.Tensor) and x.dtype != (dtype := nodes.value_of(node).dtype)
            else x
            for node, x in zip(self.needs, values, strict=True)
        ]

    @property
    def unproved(self) -> list[int]:
        """Positions of the inputs about whose values nothing was proved."""
        site = self.site
        if self._before is not site.before:
            return []  # Its inputs may follow from each other.
        fixed = site.match.fixed if site.match else ()
        return [
            position
            for position, node in enumerate(site.before.inputs)
            if node not in fixed and site.after.inputs.count(site.after.inputs[position]) == 1
        ]

    @cached_property
    def form(self) -> Hashable:
        """Equal for sites that differ only in their weights, such as one in each layer."""
        site = self.site
        return _form(self.old), _form(self.new), site.accuracy, site.budget_db


def _read(graph_module: GraphModule, feeds: Sequence[Any]) -> list[Any]:
    placeholders = graphs.placeholders(graph_module.graph)
    return [feed for feed, node in zip(feeds, placeholders, strict=True) if node.users]


def _fed_from(
    inputs: tuple[Node, ...], graph_module: GraphModule, feeds: Sequence[Any]
) -> tuple[GraphModule, list[Any]]:
    """``graph_module`` behind the part of the old graph that computes its feeds from ``inputs``."""
    wanted = tuple(feed for feed in _read(graph_module, feeds) if isinstance(feed, Node))
    region = Region(inputs, wanted)
    joined = region.extract()
    output: Any = joined.graph.output_node()
    computed = dict(zip(wanted, output.args[0], strict=True))
    weights, arguments = [], []
    for feed, placeholder in zip(feeds, graphs.placeholders(graph_module.graph), strict=True):
        if isinstance(feed, Node):
            arguments.append(computed.get(feed))
            continue
        with joined.graph.inserting_before(
            next(n for n in joined.graph.nodes if n.op != "placeholder")
        ):
            arguments.append(joined.graph.node_copy(placeholder))
        weights.append(feed)
    results, copies = graphs.inline(graph_module.graph, arguments, output)
    output.args = (results,)
    for node in graph_module.graph.find_nodes(op="get_attr"):
        copies[node].target = f"new_{node.name}"
        setattr(joined, f"new_{node.name}", graphs.attribute(node))
    return joined, [*inputs, *region.captured, *weights]


def _form(side: Side) -> Hashable:
    position = {node: index for index, node in enumerate(side.nodes)}

    def described(node: Node) -> Hashable:
        if node.op == "placeholder":
            value = nodes.value_of(node)
            return nodes.type_of(value), nodes.layout_of(value)
        arguments = fx.map_arg((node.args, node.kwargs), lambda n: f"%{position[n]}")
        return node.target, repr(arguments)

    return tuple(map(described, side.nodes))


def whole_site(step: Step) -> Site | None:
    """Both programs from their inputs to the tensors that both give."""
    old, new = outputs.result_nodes(step.before), outputs.result_nodes(step.after)
    shared = [name for name in old if name in new]
    if not shared:
        return None
    return Site(
        step.name,
        old[shared[0]],
        "",
        Region(tuple(step.before.user_inputs), tuple(old[name] for name in shared)),
        Region(tuple(step.after.user_inputs), tuple(new[name] for name in shared)),
    )
