"""Build one rank's program from a plan. All ranks get the same graph, and their own weights."""

from __future__ import annotations

import dataclasses
import operator
from typing import Any

import numpy
import torch
from torch import Tensor, fx
from torch.export.graph_signature import InputKind, InputSpec, TensorArgument
from torch.fx import Node

from fxsurgery.errors import RewriteError, first_line
from fxsurgery.ir import collectives, graphs, nodes, shims
from fxsurgery.ir.collectives import Share
from fxsurgery.ir.placement import REPLICATED, Placement
from fxsurgery.ir.program import Program
from fxsurgery.parallel.fakes import Fakes, set_value
from fxsurgery.parallel.needs import Call, Need
from fxsurgery.parallel.planning import Plan, bias_of
from fxsurgery.parallel.sums import place_sums
from fxsurgery.parallel.weights import Store

aten = torch.ops.aten
_VIEWS = (aten.view.default, aten._unsafe_view.default)
_INHERITED = ("stack_trace", "nn_module_stack", "custom")


class Builder:
    """Edits a copy of the graph in place, so that nodes keep their names.

    ``local`` then has what stands for each old node.
    """

    def __init__(self, plan: Plan, store: Store, share: Share) -> None:
        self._plan, self._store, self._share = plan, store, share
        self._sums, self._before = place_sums(plan), plan.flow.program
        self._mode = shims.fake_mode_of(self._before.graph)
        self._fakes = Fakes(self._mode)
        self._copies: dict[Node, Node] = {}
        self._module = graphs.copy_graph_module(self._before.graph_module, copies=self._copies)
        self._graph = self._module.graph
        self._specs, self._weights = dict(self._before.input_specs), dict(self._before.weights)
        self._added: dict[str, Node] = {}
        self._changed: set[Node] = set()  # Old nodes whose value has another shape or layout now.
        self._last_weight = next(
            (self._copies[n] for n in reversed(self._before.graph.nodes) if plan.flow.is_weight(n)),
            None,
        )
        self.local = dict(self._copies)

    def program(self) -> Program:
        unread = []
        for node in self._before.graph.nodes:
            self._at = node
            if self._plan.flow.is_weight(node):
                self._cut(node)
            elif node in self._plan.calls:
                self._rewrite(node)
            elif node.op == "output":
                self._write_results(node)
            elif any(s in self._changed or s in self._sums.apart for s in node.all_input_nodes):
                self._changed.add(node)  # A check of metadata, dead code, or a split now in slices.
                unread.append(self._copies[node])
        replaced = [copy for node, copy in self._copies.items() if self.local[node] is not copy]
        for copy in sorted({*unread, *replaced}, reverse=True):
            if not copy.users and copy.op == "call_function":
                self._graph.erase_node(copy)
        names = [node.name for node in graphs.placeholders(self._graph)]
        return dataclasses.replace(
            self._before,
            graph_module=self._module,
            input_specs={name: self._specs[name] for name in names},
            weights={name: self._weights[name] for name in names if name in self._weights},
        )

    def _cut(self, node: Node) -> None:
        if self._store.placement(key := self._plan.flow.key(node)):
            part = self._weights[node.name] = self._store[key]
            set_value(self._copies[node], shims.rebuilt_in(self._mode, part))
            self._changed.add(node)

    def _held(self, node: Node) -> Placement:
        flow = self._plan.flow
        is_weight = flow.is_weight(node)
        return self._store.placement(flow.key(node)) if is_weight else self._plan.placement(node)

    def _rewrite(self, node: Node) -> None:
        plan, call, copy = self._plan, self._plan.calls[node], self._copies[node]
        sources = {*node.all_input_nodes, *(need.node for need in call.needs)}
        if node not in self._sums.apart and self._changed.isdisjoint(sources):
            copy.args, copy.kwargs = fx.map_arg((node.args, node.kwargs), self.local.__getitem__)
            return
        with self._graph.inserting_before(copy):
            result = self._made(node, call)
        expected = nodes.value_of(node)
        if isinstance(expected, Tensor):
            found = nodes.shape_of(nodes.value_of(result))
            if list(found) != plan.held[node].shape(nodes.shape_of(expected)):
                raise self._failure(f"it gives {nodes.describe(nodes.value_of(result))}")
        with self._graph.inserting_before(copy.next):
            if node in self._sums.reduced:
                result = self._collective("all_reduce", result, "sum")
                for bias in bias_of(node) if node in plan.rows else ():
                    result = self._new(aten.add.Tensor, result, self._operand(bias))
            elif node in plan.heads:
                result = self._gathered(result, *plan.held[node])
        self.local[node] = result
        was, now = (nodes.value_of(each) for each in (node, result))
        if (nodes.type_of(was), nodes.layout_of(was)) != (nodes.type_of(now), nodes.layout_of(now)):
            self._changed.add(node)

    def _made(self, node: Node, call: Call) -> Any:
        copy = self._copies[node]
        if nodes.op_name(node) == "sym_size":
            source, axis = node.args
            assert isinstance(source, Node) and isinstance(axis, int)
            copy.args = (self.local[source], axis)
            is_split = axis % nodes.value_of(source).dim() in self._held(source)
            return nodes.value_of(source).shape[axis] if is_split else copy
        if call.target is None:
            return self._operand(call.args[0])
        if call.target is operator.getitem and nodes.is_tensor(node):
            results, copy.args = call.args[0].node, (self.local[call.args[0].node], call.args[1])
            set_value(copy, nodes.value_of(copy.args[0])[call.args[1]])
            with self._graph.inserting_before(copy.next):
                return self._narrowed(copy, self._held(results), self._plan.held[node])
        copy.target = call.target
        copy.args, copy.kwargs = fx.node.map_aggregate(
            (call.args, dict(call.kwargs)), lambda x: self._operand(x) if isinstance(x, Need) else x
        )
        if nodes.is_aten(node) or node in self._sums.apart:
            self._compute_value(copy)
        return copy

    def _operand(self, need: Need) -> Any:
        source, wanted = need.node, need.placement
        if wanted is None or wanted == self._held(source):
            return self.local[source]
        if (
            source.name in self._before.constants
            and source.op == "placeholder"
            and wanted.differing()
        ):
            key = self._store.key_for(self._plan.flow.key(source), wanted)
            return self._weight(key, self._before.input_specs[source.name])
        return self._narrowed(self.local[source], self._held(source), wanted)

    def _narrowed(self, value: Node, held: Placement, wanted: Placement) -> Node:
        """Part of what a rank holds: a view if it lies alike on all ranks, and else a lookup."""
        if not held.keys() <= wanted.keys():
            raise self._failure(f"it needs more of {value.name} than a rank holds")
        for axis, positions in wanted.items():
            if axis in held:
                needed = numpy.broadcast_to(positions, (len(held[axis]), positions.shape[1]))
                positions = numpy.stack(list(map(numpy.searchsorted, held[axis], needed)))
            is_alike, steps = (positions == positions[0]).all(), set(numpy.diff(positions[0]))
            if is_alike and len(steps) < 2:
                if positions.shape[1] < nodes.value_of(value).shape[axis]:
                    bounds = map(int, (positions[0, 0], positions[0, -1] + 1, *steps - {1}))
                    value = self._new(aten.slice.Tensor, value, axis, *bounds)
                continue
            own = torch.tensor(positions[0 if is_alike else self._share.rank])
            device = nodes.value_of(value).device
            own = own if device.type == "meta" else own.to(device)
            key = self._store.add(f"tensor_parallel.{self._before.entry}_{self._at.name}", own)
            spec = InputSpec(InputKind.BUFFER, TensorArgument(""), key, persistent=True)
            value = self._new(
                aten.index_select.default, value, axis, self._weight(key, spec, device)
            )
        return value

    def _weight(self, key: str, like: InputSpec, device: torch.device | None = None) -> Node:
        if key not in self._added:
            assert self._last_weight is not None
            with self._graph.inserting_after(self._last_weight):
                node = self._added[key] = self._last_weight = self._graph.placeholder(f"b_{key}")
            node.target, value = node.name, self._store[key]
            node.meta["val"] = shims.rebuilt_in(self._mode, value.to(device or value.device))
            persistent = like.kind == InputKind.BUFFER and bool(like.persistent)
            argument = TensorArgument(node.name)
            self._specs[node.name] = InputSpec(InputKind.BUFFER, argument, key, persistent)
            self._weights[node.name] = value
        return self._added[key]

    def _collective(self, name: str, value: Node, argument: Any) -> Node:
        if nodes.dense_order(fake := nodes.value_of(value)) != tuple(range(fake.dim())):
            value = self._new(aten.contiguous.default, value)
        sent = self._new(collectives.operator(name), value, argument, self._share.group_name)
        return self._new(collectives.operator("wait_tensor"), sent)

    def _gathered(self, part: Node, axis: int) -> Node:
        rank = nodes.value_of(part).dim()
        part = self._new(aten.unsqueeze.default, part, 0)
        parts = self._collective("all_gather_into_tensor", part, self._share.ranks)
        order = [*range(1, axis + 1), 0, *range(axis + 1, rank + 1)]
        beside = self._new(aten.permute.default, parts, order)
        return self._new(aten.flatten.using_ints, beside, axis, axis + 1)

    def _write_results(self, output: Node) -> None:
        results: Any = output.args[0]
        local = []
        with self._graph.inserting_before(self._copies[output]):
            for index, result in enumerate(results):
                state = self._before.nodes.get(self._before.written.get(index, ""))
                wanted = REPLICATED if state is None else self._held(state)
                is_node = isinstance(result, Node)
                local.append(self._operand(Need(result, wanted)) if is_node else result)
        self._copies[output].args = (tuple(local),)
        self._copies[output].meta.pop("val", None)

    def _new(self, target: Any, *args: Any) -> Node:
        name = nodes.operator_name(target).rpartition(".")[2]
        node = self._graph.create_node("call_function", target, args, name=name)
        node.meta = {key: self._at.meta[key] for key in _INHERITED if key in self._at.meta}
        self._compute_value(node)
        return node

    def _compute_value(self, node: Node) -> None:
        try:
            self._fakes.compute(node)
        except (RuntimeError, ValueError) as error:
            if node.target not in _VIEWS:
                raise self._failure(first_line(error)) from error
            node.target = aten.reshape.default  # A part may have gaps where the whole had none.
            self._compute_value(node)

    def _failure(self, why: str) -> RewriteError:
        return RewriteError(
            f"tensor_parallel cannot build a rank's part of {self._at.name} "
            f"({nodes.op_name(self._at)}): {why}. Nothing has changed. Try another number of ranks."
        )
