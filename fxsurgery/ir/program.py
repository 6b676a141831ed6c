"""A program: a functional graph, its signature and its weights, as one immutable value."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn, cast

import torch
from torch import fx
from torch.export import ExportedProgram, ModuleCallEntry, ModuleCallSignature
from torch.export.graph_signature import (
    ConstantArgument,
    ExportGraphSignature,
    InputKind,
    InputSpec,
    OutputKind,
    OutputSpec,
    TensorArgument,
)
from torch.fx import GraphModule, Node

from fxsurgery.errors import SurgeryError, suggestion
from fxsurgery.ir import collectives, graphs, guards, nodes, shims
from fxsurgery.ir.calling import Calling, Inputs, as_inputs, in_order
from fxsurgery.ir.dialect import ATEN, Dialect
from fxsurgery.ir.generation import Generation
from fxsurgery.ir.placement import Sharding
from fxsurgery.ir.public import public
from fxsurgery.ir.stored import Weights, handles

FORWARD = "forward"
_MUTATIONS = (
    OutputKind.BUFFER_MUTATION,
    OutputKind.PARAMETER_MUTATION,
    OutputKind.USER_INPUT_MUTATION,
)


@public("name entry graph nodes node modules weights example_inputs device exported")
@dataclass(frozen=True, eq=False, repr=False)
class Program:
    """One state of a model under surgery. Steps make new programs that share the tensors.

    Weights are placeholders of the graph, and writes to buffers and inputs are extra outputs,
    so the graph itself changes nothing. Read it freely, but do not edit it.
    ``input_specs`` and ``weights`` are keyed by placeholder name. ``exposed`` names the
    intermediate values that follow the model's own outputs. ``guards`` are as in ``guards.py``.
    ``shared_state`` has the keys of the weights that any entry of the same bundle writes.
    """

    name: str
    graph_module: GraphModule
    input_specs: Mapping[str, InputSpec]
    output_specs: tuple[OutputSpec, ...]
    weights: Mapping[str, Any]
    calling: Calling
    example_inputs: Inputs | None = None
    range_constraints: Mapping[Any, Any] = dataclasses.field(default_factory=dict)
    dialect: Dialect = ATEN
    verifiers: Sequence[Any] = ()
    exposed: tuple[str, ...] = ()
    guards: tuple[str, ...] = ()
    entry: str = FORWARD
    shared_state: frozenset[str] = frozenset()
    generation: Generation | None = None
    sharding: Sharding | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.weights, Weights):
            object.__setattr__(self, "weights", Weights(self.weights))

    def __repr__(self) -> str:
        return f"<Program {self.title}: {len(self.nodes)} nodes, {self.dialect.name}>"

    def __deepcopy__(self, memo: dict[int, Any]) -> Program:
        return self  # It never changes.

    def __reduce__(self) -> NoReturn:
        raise SurgeryError('Pickling would lose the graph\'s metadata. Use s.save("model.pt2").')

    @property
    def title(self) -> str:
        return self.name if self.entry == FORWARD else f"{self.name}.{self.entry}"

    @property
    def graph(self) -> fx.Graph:
        return self.graph_module.graph

    @cached_property
    def nodes(self) -> Mapping[str, Node]:
        """Every node by name. Those of nested graphs are named ``graph/node``."""
        return {
            f"{path}/{node.name}" if path else node.name: node
            for path, nested in graphs.nested_graphs(self.graph_module)
            for node in nested.graph.nodes
        }

    @cached_property
    def names(self) -> Mapping[Node, str]:
        """The inverse of ``nodes``."""
        return {node: name for name, node in self.nodes.items()}

    def node(self, which: str | Node) -> Node:
        """A node of this program, given itself or its name."""
        if isinstance(which, Node):
            if which in self.names:
                return which
            raise SurgeryError(
                f"Node {which.name!r} belongs to another program, such as the one before the "
                "last step. Pass its name, or look it up again in the current program."
            )
        if not isinstance(which, str):
            raise SurgeryError(f"{which!r:.50} is no node. Pass one node, or its name.")
        if which in self.nodes:
            return self.nodes[which]
        nested = [node for node in self.names if node.name == which]
        if len(nested) == 1:
            return nested[0]
        if which in self.modules:
            raise SurgeryError(f"{which!r} is a module. Its nodes are s.select(module={which!r}).")
        raise SurgeryError(f"There is no node {which!r}.{suggestion(which, self.nodes)}")

    @cached_property
    def modules(self) -> Mapping[str, str]:
        """The class name of each module that has nodes, by path, in order of first use."""
        return {path: kind for node in self.names for path, kind in nodes.module_stack(node)}

    def check_module(self, pattern: str) -> None:
        """Refuse a module path or glob that names nothing."""
        if not isinstance(pattern, str):
            raise SurgeryError(
                f"A module is named by its path or a glob, such as 'layers.0', not {pattern!r:.50}."
            )
        if pattern and not any(nodes.is_within(path, pattern) for path in self.modules):
            hint = suggestion(pattern, self.modules) or " program.modules lists the paths."
            raise SurgeryError(f"No module of {self.name} matches {pattern!r}.{hint}")

    @cached_property
    def user_inputs(self) -> list[Node]:
        return [
            node
            for node in graphs.placeholders(self.graph)
            if self.input_specs[node.name].kind == InputKind.USER_INPUT
        ]

    @cached_property
    def input_orders(self) -> list[tuple[int, ...] | None]:
        """How each user input lies in memory. Tracing relied on that: it drops ``contiguous``."""
        return [nodes.dense_order(nodes.value_of(node)) for node in self.user_inputs]

    @cached_property
    def written(self) -> Mapping[int, str]:
        """For each output that is a write to a buffer or input: that placeholder's name."""
        by_target = {spec.target or name: name for name, spec in self.input_specs.items()}
        return {
            index: by_target[str(spec.target)]
            for index, spec in enumerate(self.output_specs)
            if spec.kind in _MUTATIONS
        }

    @cached_property
    def state(self) -> frozenset[str]:
        """The placeholders of the weights that a run changes, of this entry or another."""
        written = set(self.written.values())
        return frozenset(
            name
            for name in self.weights
            if name in written or self.input_specs[name].target in self.shared_state
        )

    @cached_property
    def constants(self) -> Mapping[str, Any]:
        """The weights that no run changes."""
        return cast(Weights, self.weights).without(self.state)

    @cached_property
    def share(self) -> collectives.Share | None:
        """Which rank's part of a split model this is, if it needs the others."""
        return collectives.share_in(self.graph)

    @property
    def device(self) -> torch.device:
        """Where the program was captured: its accelerator, if any input lives on one."""
        values = (nodes.value_of(node) for node in graphs.placeholders(self.graph))
        devices = [value.device for value in values if isinstance(value, torch.Tensor)]
        return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))

    def one_call(self, given: Any) -> Inputs:
        """Checked inputs from a tensor, arguments, keywords or ``(args, kwargs)``."""
        call = as_inputs(given)
        args = call[0]
        # Either (args, kwargs), or a model that takes a tuple and a dictionary.
        is_pair = len(args) == 2 and isinstance(args[0], tuple) and isinstance(args[1], Mapping)
        taken = [each.type for each in self.calling.in_spec.child(0).children()]
        if is_pair and taken != [tuple, dict]:
            call = as_inputs(*args)
        self.check_inputs(self.calling.flatten(*call))
        return call

    def flat_inputs(self, inputs: Inputs | None = None, *, lazy: bool = False) -> list[Any]:
        """A value for every placeholder, from a call's inputs or else the example's.

        With ``lazy`` the weights are handles, which our interpreter fetches as it reads them.
        """
        inputs = inputs or self.example_inputs
        if inputs is None:
            raise SurgeryError(
                f"{self.name} carries no example inputs. Pass them: Surgery(model, (x, ...))."
            )
        given = self.calling.flatten(*inputs)
        self.check_inputs(given)
        given = list(map(in_order, given, self.input_orders))
        weights = handles(self.weights) if lazy else self.weights
        values = {**weights, **dict(zip(map(str, self.user_inputs), given, strict=True))}
        return [values.get(node.name) for node in graphs.placeholders(self.graph)]

    def check_inputs(self, given: Sequence[Any]) -> None:
        """Refuse flat user inputs of another dtype or size than the graph is valid for."""
        for node, value in zip(self.user_inputs, given, strict=True):
            expected = nodes.value_of(node)
            if isinstance(expected, torch.Tensor) and (
                not isinstance(value, torch.Tensor) or value.dtype != expected.dtype
            ):
                raise SurgeryError(
                    f"Input {node.name!r} must be {nodes.describe(expected)}, not "
                    f"{nodes.describe(value)}. Convert it, or capture the model again with it."
                )
            captured = self.input_specs[node.name].arg
            if value is not None and getattr(captured, "value", ...) is None:
                raise SurgeryError(
                    f"Input {node.name!r} was None in the example, so the graph does not read it. "
                    "Capture the model again with it."
                )
        try:
            shims.check_input_sizes(self.user_inputs, list(given), self.range_constraints)
        except RuntimeError as error:
            raise SurgeryError(
                f"The inputs do not fit the program: {str(error).split('. If you')[0]}. "
                "To allow other sizes, capture the model with dynamic_shapes=."
            ) from error
        if guard := guards.first_broken(self.guards, given):
            raise SurgeryError(
                "The inputs do not fit the program: it was traced on a path that needs "
                f"{guards.with_names(guard, self.user_inputs)}. "
                "Capture the model again with inputs like these."
            )

    def with_graph(
        self, graph_module: GraphModule, added: Mapping[str, tuple[str, torch.Tensor]] | None = None
    ) -> Program:
        """The program that an edited copy of the graph stands for.

        ``added`` gives the state-dict key and value of each new placeholder.
        """
        specs, weights = dict(self.input_specs), dict(handles(self.weights))
        for name, (target, tensor) in (added or {}).items():
            specs[name] = InputSpec(InputKind.BUFFER, TensorArgument(name), target, persistent=True)
            weights[name] = tensor
        kept = [node.name for node in graphs.placeholders(graph_module.graph)]
        return dataclasses.replace(
            self,
            graph_module=graph_module,
            input_specs={name: specs[name] for name in kept},
            weights={name: weights[name] for name in kept if name in weights},
        )

    def without_weights(self, names: Collection[str]) -> Program:
        """The program less some weights that it does not read."""
        graph_module = graphs.copy_graph_module(self.graph_module)
        for node in graphs.placeholders(graph_module.graph):
            if node.name in names:
                graph_module.graph.erase_node(node)
        return self.with_graph(graph_module)

    def private_weights(self, fresh: dict[int, Any] | None = None) -> dict[str, Any]:
        """The weights as new objects, ties kept, for a module that may move or write to them.

        ``fresh`` keeps them by the old ones' ``id``, so that several entries get the same.
        """
        written = {id(self.weights[name]) for name in self.state}
        fresh = {} if fresh is None else fresh
        for weight in self.weights.values():
            if isinstance(weight, torch.Tensor) and id(weight) not in fresh:
                data = weight.detach()
                if id(weight) in written:
                    with torch.inference_mode(False):  # Or it could be written only in that mode.
                        data = data.clone()
                if isinstance(weight, torch.nn.Parameter):
                    data = torch.nn.Parameter(data, weight.requires_grad)
                fresh[id(weight)] = data
        return {name: fresh.get(id(weight), weight) for name, weight in self.weights.items()}

    def exported(self) -> ExportedProgram:
        """A validated ``ExportedProgram`` that the caller may change without harm."""
        graph_module = graphs.copy_graph_module(self.graph_module, lazy=False)
        state, constants = dict[str, Any](), dict[str, Any]()
        for name, weight in self.private_weights().items():
            spec = self.input_specs[name]
            stored = spec.kind == InputKind.PARAMETER or (
                spec.kind == InputKind.BUFFER and spec.persistent
            )
            (state if stored else constants)[str(spec.target)] = weight
        calling = self.calling
        root = ModuleCallSignature([], [], calling.in_spec, calling.out_spec, calling.names)
        exported = ExportedProgram(
            graph_module,
            graph_module.graph,
            self._signature(),
            state,
            dict(self.range_constraints),
            [ModuleCallEntry("", root), *(ModuleCallEntry(path) for path in self.modules)],
            self.example_inputs,
            constants,
            verifiers=list(self.verifiers),
        )
        shims.set_guards(exported, guards.for_export(self.guards, calling))
        return exported

    def _signature(self) -> ExportGraphSignature:
        def bound(spec: Any, argument: Any) -> Any:
            if not isinstance(argument, Node):
                return dataclasses.replace(spec, arg=ConstantArgument("", argument))
            return dataclasses.replace(spec, arg=dataclasses.replace(spec.arg, name=argument.name))

        results: Any = self.graph.output_node().args[0]
        return ExportGraphSignature(
            [bound(self.input_specs[node.name], node) for node in graphs.placeholders(self.graph)],
            [bound(spec, result) for spec, result in zip(self.output_specs, results, strict=True)],
        )
