"""Find what splits, by following backwards what each rank needs.

A layer is split by rows if a rank's share of its input features can be computed from a share of
the columns of the layers before it. Everything between them is then split as that need dictates.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch.fx import Node

from fxsurgery.ir import nodes
from fxsurgery.ir.canonical import family
from fxsurgery.ir.placement import REPLICATED, Placement
from fxsurgery.parallel.dataflow import Dataflow
from fxsurgery.parallel.matmuls import operand, read_matmul
from fxsurgery.parallel.needs import Call, Indivisible, Need, Obstacle
from fxsurgery.parallel.operators import describe, local_call, row_call, selected

_MOVES = ("reshape", "permute", "cast", "copy", "dropout")


class Reason(NamedTuple):
    """Why a layer stays whole. ``columns`` are the layers that it kept from a split by columns."""

    text: str
    node: Node
    columns: tuple[Node, ...]


@dataclass
class Plan:
    """One entry. ``held`` and ``calls`` say what a rank has of each value, and how it gets that.

    The calls of ``rows`` give terms of a sum over the ranks. ``heads`` are split by columns and
    gathered.
    """

    flow: Dataflow
    held: dict[Node, Placement] = field(default_factory=dict)
    calls: dict[Node, Call] = field(default_factory=dict)
    rows: set[Node] = field(default_factory=set)
    heads: set[Node] = field(default_factory=set)
    reasons: dict[Node, Reason] = field(default_factory=dict)

    def is_near(self, reason: Reason) -> bool:
        """Whether it stopped a block. A router, for one, only follows the block before it."""
        return any(column in self.reasons for column in reason.columns)

    def placement(self, node: Node) -> Placement:
        """Of the value that the node's readers find."""
        return REPLICATED if node in self.heads else self.held.get(node, REPLICATED)


class Split(NamedTuple):
    """``placements`` has the weights and the state by key, which are the same in all entries."""

    plans: Mapping[str, Plan]
    placements: Mapping[str, Placement]
    ranks: int


def plan_split(flows: Iterable[Dataflow], ranks: int) -> Split:
    """One entry may fill a cache that another reads, so sweep until they agree on the state."""
    planners = [_Planner(flow, ranks) for flow in flows]
    written = {key for planner in planners for key, _ in planner.flow.writes}
    state: dict[str, Placement] = {}
    while True:
        plans = [planner.sweep(state) for planner in planners]
        placements = dict(state)
        for plan in plans:
            for node in filter(plan.flow.is_weight, plan.held):
                _widen(placements, plan.flow.key(node), plan.held[node])
        found = {key: placements.get(key, REPLICATED).differing() for key in written}
        if found == state:
            placements = {key: each.differing() for key, each in placements.items()}
            for plan in plans:
                weights = filter(plan.flow.is_weight, plan.held)
                plan.held |= {node: placements[plan.flow.key(node)] for node in weights}
            return Split({plan.flow.program.entry: plan for plan in plans}, placements, ranks)
        state = found


def _widen(table: dict[Any, Placement], key: Any, placement: Placement) -> None:
    table[key] = table[key].covering(placement) if key in table else placement


class _Trial(NamedTuple):
    """``call`` is None if the layer does not split by rows. ``reasons`` are for whole layers."""

    call: Call | None
    reasons: Mapping[Node, Reason]


class _Planner:
    def __init__(self, flow: Dataflow, ranks: int) -> None:
        self.flow, self._ranks = flow, ranks
        self._order = {node: index for index, node in enumerate(flow.live)}
        self._trials: dict[Node, _Trial] = {}

    def sweep(self, state: Mapping[str, Placement]) -> Plan:
        """From the results backwards. Writes to state that has no placement yet need nothing."""
        flow, plan = self.flow, Plan(self.flow)
        wanted = dict.fromkeys([*flow.results, *flow.effects], REPLICATED)
        for key, value in flow.writes:
            if key in state:
                _widen(wanted, value, state[key])
        described: set[Node] = set()  # Read for a dtype or a size: any part will do.
        for node in reversed(flow.live):
            if node not in wanted and (node not in described or flow.is_weight(node)):
                continue
            if node not in wanted and node in flow.for_state and not state:
                continue
            held = plan.held[node] = wanted.get(node, REPLICATED).differing()
            if node.op != "call_function":
                plan.held[node] = held if flow.is_weight(node) else REPLICATED
                continue
            needs = (call := self._call(plan, node)).needs
            plan.calls[node] = call
            for need in (*needs, *bias_of(node) * (node in plan.rows)):
                if need.placement is None:
                    described.add(need.node)
                else:
                    _widen(wanted, need.node, need.placement)
        split = {node for node in flow.layers if plan.held.get(node)} | plan.rows
        plan.reasons = {node: why for node, why in plan.reasons.items() if node not in split}
        return plan

    def _call(self, plan: Plan, node: Node) -> Call:
        layer = self.flow.layers.get(node)
        if layer and not plan.held[node] and node not in self.flow.for_state:
            if node not in self._trials:
                self._trials[node] = self._by_rows(node)
            call, reasons = self._trials[node]
            for each, reason in reasons.items():
                if each not in plan.reasons or (reason.columns and not plan.reasons[each].columns):
                    plan.reasons[each] = reason
            if call is not None:
                plan.rows.add(node)
                return call
            if node not in self.flow.before_layers:
                self._as_head(plan, node)
        try:
            return local_call(node, plan.held[node])
        except Obstacle:  # The trial that led here has recorded it.
            plan.held[node] = REPLICATED
            plan.heads.discard(node)
            return local_call(node, REPLICATED)

    def _as_head(self, plan: Plan, node: Node) -> None:
        """The last layer has none after it to sum its parts, so they are gathered."""
        axis = self.flow.layers[node].columns
        count = nodes.value_of(node).shape[axis]
        if count % self._ranks == 0:
            plan.held[node] = Placement.even(axis, count, self._ranks)
            plan.heads.add(node)
        else:
            text = f"its {count} output features do not divide among {self._ranks} ranks"
            plan.reasons[node] = Reason(text, node, (node,))

    def _by_rows(self, row: Node) -> _Trial:
        flow = self.flow
        try:
            call = row_call(row, flow.layers[row].width, self._ranks)
        except Obstacle as error:
            return self._refused(row, str(error), row)
        wanted: dict[Node, Placement] = {}
        inside, columns, pending = {row}, list[Node](), list[tuple[int, Node]]()
        stops: dict[Node, str] = {}

        def follow(needs: Iterable[Need]) -> None:
            for need in needs:
                if need.placement is not None:
                    if need.node not in wanted:
                        heapq.heappush(pending, (-self._order[need.node], need.node))
                    _widen(wanted, need.node, need.placement)

        follow(call.needs)
        while pending:
            node = heapq.heappop(pending)[1]
            if not (held := wanted[node].differing()) or node.op != "call_function":
                continue
            others = flow.readers[node] - inside - flow.for_state
            # All ranks may need one stretch whole, as they do the one key head of a fused QKV.
            for reader in filter(selected, sorted(others)):
                (need,) = local_call(reader, REPLICATED).needs
                if wider := held.covering(need.placement or REPLICATED).differing():
                    held, others = wider, others - {reader}
            if node in flow.results:
                stops[node] = f"{node.name} is also an output"
            elif others:
                inner = nodes.module_path(reader := min(others))
                stops[node] = (
                    f"{describe(reader)} in {inner or 'the model'} needs all of {node.name}"
                )
            else:
                try:
                    follow(local_call(node, held).needs)
                except Indivisible as error:
                    return self._refused(row, str(error), node)
                except Obstacle as error:
                    stops[node] = str(error)
                else:
                    inside.add(node)
                    columns += [node] * (node in flow.layers and flow.layers[node].columns in held)
        if stops and not columns:
            node, text = next(iter(stops.items()))
            return self._refused(row, text, node)
        if objection := self._objection(row, columns, stops):
            return _Trial(None, {row: objection})
        reasons = {
            layer: Reason(text, node, (layer,))
            for node, text in stops.items()
            for layer in self._layers_before(node)
        }
        return _Trial(call, reasons)

    def _objection(
        self, row: Node, columns: list[Node], stops: Mapping[Node, str]
    ) -> Reason | None:
        layers = self.flow.layers
        if not columns:
            return Reason("its input comes from no other layer", row, ())
        source = layers[row].x
        while source.op == "call_function" and family(source.target) in _MOVES:
            source = source.all_input_nodes[0]
        if source in columns:
            return Reason(f"it and {source.name} are the factors of one matrix", source, ())
        stream = [layers[column].x for column in columns]
        for node in stream:
            if node in stops and not self.flow.reader.is_constant(node):
                return Reason(f"its input is the residual stream, {node.name}", node, ())
            if node not in layers and stops and node > min(stops):
                stream += (source for source in node.all_input_nodes if source not in stream)
        return None

    def _refused(self, row: Node, text: str, node: Node) -> _Trial:
        """The layers that would have been split by columns share the reason."""
        columns = self._layers_before(self.flow.layers[row].x)
        return _Trial(None, dict.fromkeys([row, *columns], Reason(text, node, tuple(columns))))

    def _layers_before(self, start: Node) -> list[Node]:
        """The layers whose results reach the node, and go nowhere else."""
        flow, inside, found = self.flow, {start}, []
        pending, seen = [(-self._order[start], start)], {start}
        while pending:
            node = heapq.heappop(pending)[1]
            if node is not start and flow.readers[node] - inside - flow.for_state:
                continue
            inside.add(node)
            if node in flow.layers:
                found.append(node)
                continue
            for source in set(node.all_input_nodes) - seen:
                seen.add(source)
                heapq.heappush(pending, (-self._order[source], source))
        return found


def bias_of(row: Node) -> list[Need]:
    matmul = read_matmul(row)
    return [Need(operand(row, matmul.bias), REPLICATED)] if matmul and matmul.bias else []
