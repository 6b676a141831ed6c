"""Make a program of the graph that a foreign pass left: repair what can be, refuse the rest."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any, NoReturn

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputSpec, TensorArgument
from torch.fx import GraphModule, Node

from fxsurgery.capture import lifting
from fxsurgery.errors import RewriteError, SurgeryError, SurgeryWarning, first_line
from fxsurgery.inspection.diff import diff
from fxsurgery.ir import edge, functional, graphs, nodes, shims
from fxsurgery.ir.bundle import same_weight
from fxsurgery.ir.program import Program
from fxsurgery.ir.shims import FakeTensorMode, pytree
from fxsurgery.rewrite.tracing import trace_flat

_INHERITED = ("nn_module_stack", "stack_trace")


def adopt(
    result: GraphModule | ExportedProgram, before: Program, mode: FakeTensorMode, name: str
) -> Program:
    """``mode`` is the scratch mode that the pass worked in; it becomes the new program's."""
    try:
        return _Adoption(result, before, mode, name).program()
    except SurgeryError:
        raise
    except Exception as error:
        raise RewriteError(
            f"{name} left a graph that is not valid ({first_line(error)}). Nothing has changed. "
            "It may need another pass before or after it: apply both in one function."
        ) from error


class _Adoption:
    def __init__(
        self,
        result: GraphModule | ExportedProgram,
        before: Program,
        mode: FakeTensorMode,
        name: str,
    ) -> None:
        self._before, self._mode, self._name = before, mode, name
        self._exported = result if isinstance(result, ExportedProgram) else None
        source = result.graph_module if isinstance(result, ExportedProgram) else result
        source.graph.lint()
        self._module = graphs.copy_graph_module(source)
        self._graph = self._module.graph
        self._specs: dict[Node, InputSpec] = {}
        self._weights: dict[Node, Any] = {}

    def program(self) -> Program:
        self._identify_inputs()
        lifting.refresh_metadata(self._module, self._mode)
        computed = set(graphs.all_nodes(self._module))
        self._spell_as_operators()
        self._lift_new_tensors()
        if not computed.issuperset(graphs.all_nodes(self._module)):
            lifting.refresh_metadata(self._module, self._mode)
        self._drop_what_is_unused()
        self._check_sizes()
        if not functional.remove_private_writes(self._module):
            self._refuse("added an operator that writes in place", "Use its functional form.")
        self._check_outputs()
        draft = self._assemble()
        functional.copy_overwritten_results(draft.graph, draft.written, draft.dialect)
        self._restore_origins(draft)
        return self._validated(self._assemble())

    def _validated(self, after: Program) -> Program:
        try:
            after.exported()
        except Exception as error:
            if after.dialect.name != "edge" or not shims.is_verifier_error(error):
                raise
            # Backends' passes leave Core ATen on purpose, for operators that they delegate.
            dialect, verifiers = lifting.dialect_of(self._module, after.dialect.config)
            after = dataclasses.replace(after, dialect=dialect, verifiers=verifiers)
            after.exported()
            warnings.warn(
                f"{self._name} left the Core ATen operator set ({first_line(error)}). The step is "
                "applied, but only a backend that takes such operators can run the program.",
                SurgeryWarning,
                stacklevel=6,
            )
        return after

    def _refuse(self, deed: str, advice: str) -> NoReturn:
        raise RewriteError(f"{self._name} {deed}. Nothing has changed. {advice}")

    def _identify_inputs(self) -> None:
        before = self._before
        old, new = graphs.placeholders(before.graph), graphs.placeholders(self._graph)
        stored = self._stored_weights(new)
        rest = [node for node in new if node not in stored]
        if self._exported is not None and stored:
            old = before.user_inputs
        names = {node.name: node for node in old}
        known = [names.get(node.name) or names.get(str(node.target)) for node in rest]
        if None in known and len(rest) == len(old):
            known = list(old)  # A retrace renames the placeholders but keeps their order.
        if None in known:
            self._refuse(
                f"added the input {rest[known.index(None)].name}, whose value is unknown",
                "If it adds weights to an exported program, pass its class, or a function that "
                "takes `exported_program`.",
            )
        if [node for node in known if node in before.user_inputs] != before.user_inputs:
            self._refuse("removed or reordered inputs", "A step keeps the call signature.")
        for node, original in zip(rest, known, strict=True):
            assert original is not None
            self._specs[node], node.meta["val"] = (
                before.input_specs[original.name],
                original.meta["val"],
            )
            if original.name in before.weights:
                self._weights[node] = before.weights[original.name]
        shared = {before.input_specs[name].target: w for name, w in before.weights.items()}
        for node, (spec, weight) in stored.items():
            if same_weight(shared.get(spec.target), weight):
                weight = shared[spec.target]
            self._specs[node], self._weights[node], node.meta["val"] = spec, weight, weight

    def _stored_weights(self, inputs: list[Node]) -> dict[Node, tuple[InputSpec, Any]]:
        if self._exported is None:
            return {}
        values = {**self._exported.constants, **self._exported.state_dict}
        specs = self._exported.graph_signature.input_specs
        named = {spec.arg.name: spec for spec in specs}
        if any(node.name not in named for node in inputs):
            named = dict(zip((node.name for node in inputs), specs, strict=True))
        return {
            node: (spec, values[spec.target])
            for node in inputs
            if (spec := named[node.name]).target is not None
        }

    def _spell_as_operators(self) -> None:
        """Passes written for plain fx insert torch functions, methods and modules."""
        for _, nested in list(graphs.nested_graphs(self._module)):
            for node in list(nested.graph.nodes):
                if node.op.startswith("call") and not lifting.is_operator_call(node):
                    self._trace_into_place(nested, node)

    def _trace_into_place(self, owner: GraphModule, node: Node) -> None:
        sources = node.all_input_nodes

        def call(*values: Any) -> tuple[Any, ...]:
            given = dict(zip(sources, values, strict=True))
            args, kwargs = fx.map_arg((node.args, node.kwargs), given.__getitem__)
            result = getattr(fx.Interpreter(owner), node.op)(node.target, args, kwargs)
            return tuple(pytree.tree_leaves(result))

        values = [shims.rebuilt_in(self._mode, nodes.value_of(source)) for source in sources]
        dialect = self._before.dialect
        fragment = trace_flat(call, values, self._mode, dialect if dialect.lowered else None, set())
        if fragment.written:
            self._refuse(f"added {node.name}, which writes in place", "Use its functional form.")
        traced = fragment.graph_module
        traced = dialect.convert(traced) if dialect.convert else traced
        results, copies = graphs.inline(traced.graph, sources, before=node)
        for original, copy in copies.items():
            if original.op == "get_attr":
                copy.target = f"{node.name}_{original.name}"
                setattr(owner, copy.target, graphs.attribute(original))
            elif original.op != "placeholder":
                copy.meta.update({key: node.meta[key] for key in _INHERITED if key in node.meta})
        value = nodes.value_of(node)
        replacement = tuple(results) if isinstance(value, tuple | list) else results[0]
        for user in list(node.users):
            user.args, user.kwargs = fx.map_arg(
                (user.args, user.kwargs), lambda n: replacement if n is node else n
            )
            if isinstance(replacement, tuple) and nodes.op_name(user) == "getitem":
                user.replace_all_uses_with(replacement[user.args[1]])  # type: ignore[index]
                owner.graph.erase_node(user)
        owner.graph.erase_node(node)

    def _lift_new_tensors(self) -> None:
        specs = {node.name: spec for node, spec in self._specs.items()}
        end_of_state = lifting.end_of_state(self._graph, specs)
        targets = [spec.target for spec in self._specs.values() if spec.target]
        taken = {path.partition(".")[0] for path in (*targets, *self._before.modules)}
        for node, (key, tensor) in lifting.lift_attributes(self._module, end_of_state).items():
            key = graphs.unused_name(key.replace(".", "_"), taken)
            taken.add(key)
            # The pass may keep the tensor, and go on changing it.
            self._weights[node] = node.meta["val"] = tensor.detach().clone()
            self._specs[node] = lifting.weight_spec(node, key, self._weights[node])

    def _drop_what_is_unused(self) -> None:
        """Weights that the pass abandoned, and attributes that no node reads."""
        for node in list(self._weights):
            written = self._specs[node].target in {s.target for s in self._before.output_specs}
            was_used = node.name in self._before.nodes and self._before.nodes[node.name].users
            if was_used and not node.users and not written:
                self._graph.erase_node(node)
        self._module = graphs.copy_graph_module(self._module, copies=(copies := dict[Node, Node]()))
        self._graph = self._module.graph
        self._specs = {copies[n]: spec for n, spec in self._specs.items() if n in copies}
        self._weights = {copies[n]: value for n, value in self._weights.items() if n in copies}

    def _check_sizes(self) -> None:
        assumed = set(shims.assumptions(self._mode))
        if assumed:
            old = graphs.copy_graph_module(self._before.graph_module)
            mode = shims.scratch_mode(shims.fake_mode_of(old.graph))
            lifting.refresh_metadata(old, mode)
            assumed -= set(shims.assumptions(mode))
        if assumed:
            self._refuse(
                f"made a graph that holds only while {' and '.join(sorted(assumed))}",
                "That size is dynamic: capture the model without dynamic_shapes to use this pass.",
            )

    def _check_outputs(self) -> None:
        output = self._graph.output_node()
        new = pytree.tree_leaves(output.args[0])
        old: Any = self._before.graph.output_node().args[0]
        advice = "A step keeps what the program returns."
        if len(new) != len(old):
            self._refuse(f"made {len(new)} outputs of {len(old)}", advice)
        output.args = (tuple(new),)
        for index, pair in enumerate(zip(old, new, strict=True)):
            was, now = map(nodes.value_of, pair)
            if not _same_type(was, now):
                change = f"{nodes.describe(was)} to {nodes.describe(now)}"
                self._refuse(f"changed output {index} from {change}", advice)

    def _assemble(self) -> Program:
        before, inputs = self._before, graphs.placeholders(self._graph)
        dialect, verifiers = before.dialect, before.verifiers
        if dialect.name != "edge" and edge.holds_edge_ops(self._module):
            dialect, verifiers = lifting.dialect_of(self._module)
        specs = {
            node.name: dataclasses.replace(self._specs[node], arg=TensorArgument(node.name))
            if nodes.is_tensor(node)
            else self._specs[node]
            for node in inputs
        }
        return dataclasses.replace(
            before,
            graph_module=self._module,
            input_specs=specs,
            weights={node.name: self._weights[node] for node in inputs if node in self._weights},
            range_constraints={**lifting.size_ranges(self._graph), **before.range_constraints},
            dialect=dialect,
            verifiers=verifiers,
        )

    def _restore_origins(self, after: Program) -> None:
        """Kept nodes get back their names, modules and source lines; new ones get unused names."""
        compared = diff(self._before, after)
        origins = {new: old for old, new in compared.paired.items()}
        models = {n: change.root for change in compared.changes for n in change.added}
        for node, model in {**models, **origins}.items():
            for key in _INHERITED:
                missing = node in origins or not node.meta.get(key)
                if missing and key in model.meta and node.op == "call_function":
                    node.meta[key] = model.meta[key]
        for _, nested in graphs.nested_graphs(self._module):
            _rename(nested.graph, origins)


def _rename(graph: fx.Graph, origins: Mapping[Node, Node]) -> None:
    if graph.output_node() not in origins:
        return
    names = fx.Graph()
    shims.reserve_names(names, like=origins[graph.output_node()].graph)
    for node in graph.nodes:
        stem = nodes.op_name(node).rpartition(".")[2] if node.op == "call_function" else node.name
        node.name = (
            origins[node].name if node in origins else names.placeholder(stem.strip("_")).name
        )
        if node.op == "placeholder":
            node.target = node.name
    shims.reserve_names(graph, like=names)


def _same_type(was: Any, now: Any) -> bool:
    """Sizes that depend on data get new symbols each time that they are computed."""
    if not isinstance(was, torch.Tensor) or not isinstance(now, torch.Tensor):
        return bool(shims.example_size(was) == shims.example_size(now))
    sizes = [
        [None if shims.example_size(size) is None else shims.expression(size) for size in t.shape]
        for t in (was, now)
    ]
    return sizes[0] == sizes[1] and (was.dtype, was.device) == (now.dtype, now.device)
