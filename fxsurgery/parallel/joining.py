"""All ranks' programs as one plain program, in which a collective is a sum or a concatenation.

It takes and gives what the model did before the split, state included, so whatever checks one
program against another can check the ranks together. What ranks compute alike is computed once.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.export.graph_signature import InputKind, InputSpec, TensorArgument
from torch.fx import GraphModule, Node

from fxsurgery.errors import SurgeryError
from fxsurgery.ir import collectives, graphs, nodes, shims
from fxsurgery.ir.bundle import same_weight
from fxsurgery.ir.placement import REPLICATED, Placement
from fxsurgery.ir.program import Program

aten = torch.ops.aten


class Joined:
    """``programs`` have the same graph. ``whole`` has the weights before the split, by key.

    ``copies`` has, for each rank, the node of ``program`` that stands for each of its own.
    """

    def __init__(self, programs: Sequence[Program], whole: Mapping[str, Any]) -> None:
        self._programs, self._whole, self._first = programs, whole, programs[0]
        self._graph, self._mode = fx.Graph(), shims.fake_mode_of(programs[0].graph)
        self._specs, self._weights = dict[str, InputSpec](), dict[str, Any]()
        self._attributes: dict[str, Any] = {}
        self._state: dict[str, Node] = {}
        self._positions: dict[tuple[str, int, int], Node] = {}
        self.copies: list[dict[Node, Node]] = [{} for _ in programs]
        by_rank = list(zip(*(program.graph.nodes for program in programs), strict=True))
        inputs = [twins for twins in by_rank if twins[0].op == "placeholder"]
        for twins in inputs:
            self._placeholder(twins)
        for twins in (each for each in inputs if each[0].name in self._state):
            self._cut_state(twins)
        for twins in by_rank[len(inputs) : -1]:
            self._call(twins)
        self._output(by_rank[-1])
        self.program = dataclasses.replace(
            self._first,
            graph_module=shims.lazy_graph_module(self._attributes, self._graph),
            input_specs=self._specs,
            weights=self._weights,
            sharding=None,
        )

    def _placement(self, name: str) -> Placement:
        sharding, key = self._first.sharding, str(self._first.input_specs[name].target)
        return sharding.placements.get(key, REPLICATED) if sharding else REPLICATED

    def _input(self, name: str, spec: InputSpec, value: Any, fake: Any) -> Node:
        node = self._graph.placeholder(name)
        node.target, node.meta["val"] = node.name, fake
        self._specs[node.name] = spec
        if spec.kind != InputKind.USER_INPUT:
            self._weights[node.name] = value
        return node

    def _placeholder(self, twins: Sequence[Node]) -> None:
        name, fake = twins[0].name, nodes.value_of(twins[0])
        spec = self._first.input_specs[name]
        values = [p.weights.get(twin.name) for p, twin in zip(self._programs, twins, strict=True)]
        if name in self._first.state and (placement := self._placement(name)):
            whole = self._whole[str(spec.target)]
            self._state[name] = self._input(name, spec, whole, shims.rebuilt_in(self._mode, whole))
            for rank, value in enumerate(values):
                if not same_weight(placement.take(whole, rank), value):
                    raise SurgeryError(
                        f"A step has changed what rank {rank} starts with in {spec.target}, so the "
                        "ranks cannot be checked against the model. Undo that step."
                    )
                for axis, positions in placement.items():
                    key, own = f"rank{rank}.{spec.target}_{axis}", torch.tensor(positions[rank])
                    own, argument = own.to(whole.device), TensorArgument("")
                    held = InputSpec(InputKind.BUFFER, argument, key, persistent=True)
                    index = self._input(key, held, own, shims.rebuilt_in(self._mode, own))
                    self._positions[name, rank, axis] = index
            return
        shared = self._input(name, spec, values[0], fake)
        for rank, (twin, value) in enumerate(zip(twins, values, strict=True)):
            self.copies[rank][twin] = shared
            if not same_weight(value, values[0]):
                own_spec = dataclasses.replace(spec, target=f"rank{rank}.{spec.target}")
                self.copies[rank][twin] = self._input(f"{name}_rank{rank}", own_spec, value, fake)

    def _cut_state(self, twins: Sequence[Node]) -> None:
        name = twins[0].name
        for rank, twin in enumerate(twins):
            part = self._state[name]
            for axis in self._placement(name):
                index = self._positions[name, rank, axis]
                part = self._new(aten.index_select.default, part, axis, index)
            self.copies[rank][twin] = part

    def _call(self, twins: Sequence[Node]) -> None:
        first, made = twins[0], dict[Any, Node]()
        if kind := collectives.kind_of(first):
            sent = [
                own[twin.all_input_nodes[0]] for own, twin in zip(self.copies, twins, strict=True)
            ]
            results = sent if kind == "wait_tensor" else [self._collective(first, sent)] * len(sent)
        else:
            results = []
            # A size is the same on all ranks, whatever it is read from.
            is_size = nodes.op_name(first) == "sym_size"
            for rank, twin in enumerate(twins):
                key = () if is_size else tuple(self.copies[rank][n] for n in twin.all_input_nodes)
                if key not in made:
                    made[key] = self._graph.node_copy(twin, self.copies[rank].__getitem__)
                results.append(made[key])
        for own, twin, result in zip(self.copies, twins, results, strict=True):
            own[twin] = result
        if first.op == "get_attr":
            self._adopt(twins)

    def _adopt(self, twins: Sequence[Node]) -> None:
        held = [graphs.attribute(twin) for twin in twins]
        if isinstance(held[0], GraphModule):
            inner: dict[Node, Node] = {}
            copy = graphs.copy_graph_module(held[0], copies=inner)
            for own, nested in zip(self.copies, held, strict=True):
                own.update(zip(graphs.all_nodes(nested), graphs.all_nodes(copy), strict=True))
            held[0] = copy
        self._attributes[str(twins[0].target)] = held[0]

    def _collective(self, node: Node, sent: Sequence[Node]) -> Node:
        kind = collectives.kind_of(node)
        if kind == "all_gather_into_tensor":
            result = self._new(aten.cat.default, list(sent))
        elif kind == "all_reduce" and nodes.arguments(node)["reduce_op"] == "sum":
            result = functools.reduce(functools.partial(self._new, aten.add.Tensor), sent)
        else:
            raise SurgeryError(
                f"{node.name} is a collective that tensor_parallel does not make, so the ranks "
                "cannot be run in one process. Undo the step that put it there."
            )
        result.meta = {**node.meta, **result.meta}
        return result

    def _output(self, twins: Sequence[Node]) -> None:
        by_rank: list[Any] = [
            fx.map_arg(twin.args[0], own.__getitem__)
            for own, twin in zip(self.copies, twins, strict=True)
        ]
        results = list(by_rank[0])
        for index, name in self._first.written.items():
            if name in self._state:
                results[index] = self._state[name]
                for rank, own in enumerate(by_rank):
                    axes = [
                        (axis, self._positions[name, rank, axis]) for axis in self._placement(name)
                    ]
                    results[index] = self._put(results[index], own[index], axes)
        self._graph.output(tuple(results))

    def _put(self, whole: Node, part: Node, axes: Sequence[tuple[int, Node]]) -> Node:
        (axis, index), *others = axes
        if others:
            part = self._put(self._new(aten.index_select.default, whole, axis, index), part, others)
        return self._new(aten.index_copy.default, whole, axis, index, part)

    def _new(self, target: Any, *args: Any) -> Node:
        node = self._graph.call_function(target, args)
        with shims.computing_metadata(self._mode):
            value: Tensor = target(*fx.map_arg(args, nodes.value_of))
        node.meta["val"] = value
        return node
