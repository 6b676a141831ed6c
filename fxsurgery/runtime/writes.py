"""A functional graph gives new values for what it writes. Here they reach their tensors again.

Functionalising made ``cache[0] = row`` a chain from the cache to its next version. Where no old
version is read after the write, that chain works on the cache's own memory.
"""

from __future__ import annotations

import bisect
import functools
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.export.graph_signature import OutputKind
from torch.fx import GraphModule, Node

from fxsurgery.ir import functional, graphs, nodes, shims
from fxsurgery.ir.canonical import canonical, family
from fxsurgery.ir.program import Program

aten = torch.ops.aten
# Each scatter with the view that it writes to. Their further arguments are the same.
_SCATTERS = {
    aten.slice_scatter.default: aten.slice.Tensor,
    aten.select_scatter.default: aten.select.int,
    aten.diagonal_scatter.default: aten.diagonal.default,
}
_SIZES = ("sym_size", "sym_numel", "sym_stride")

# The nodes of a chain, last first, and whether each writes. The others find their value in place.
Steps = dict[Node, bool]


class Outputs(NamedTuple):
    """``written`` is as ``Program.written``. ``returned`` are the places of the user's outputs."""

    written: Mapping[int, str]
    returned: Sequence[int]

    @classmethod
    def of(cls, program: Program) -> Outputs:
        kinds = enumerate(spec.kind for spec in program.output_specs)
        return cls(program.written, [i for i, kind in kinds if kind == OutputKind.USER_OUTPUT])


def copying_back(source: GraphModule, outputs: Outputs) -> GraphModule:
    """A copy that computes new values, and at its end copies them to the tensors written."""
    return _finished(_in_aten(source), outputs)


def in_place(source: GraphModule, outputs: Outputs) -> GraphModule:
    """A copy that writes in place wherever nothing can tell, and copies back elsewhere."""
    graph_module = _in_aten(source)
    graph = graph_module.graph
    output: Any = graph.output_node()
    inputs = {node.name: node for node in graphs.placeholders(graph)}
    for index, name in outputs.written.items():
        state = inputs[name]
        steps = _chain(output.args[0][index], functools.partial(operator.is_, state))
        is_dense = nodes.dense_order(nodes.value_of(state)) is not None
        if steps and is_dense and _is_safe(state, steps):
            for step in steps.items():
                _make_in_place(*step)
    for node in [node for node in graph.nodes if _is_written_copy(node)]:
        if _is_private(node.all_input_nodes[0], node):
            _make_in_place(node, True)
    for node in reversed(graph.nodes):
        if not node.users and _is_view(node):
            graph.erase_node(node)
    return _finished(graph_module, outputs)


def _in_aten(source: GraphModule) -> GraphModule:
    """Without wrappers: an operator that writes gets copies, and is called as it is."""
    graph_module = graphs.copy_graph_module(source, lazy=False)  # Dynamo traces no lazy branch.
    graph = graph_module.graph
    for node in list(graph.nodes):
        if nodes.is_functionalised(node) and _writes_single_tensors(node):
            _call_on_copies(node)
        elif node.op == "call_function":
            node.target = nodes.unwrap(node.target)
    return graph_module


def _writes_single_tensors(node: Node) -> bool:
    written = (each for each in shims.schema(nodes.operator_of(node)).arguments if each.is_write)
    return all(str(argument.type) == "Tensor" for argument in written)


def _call_on_copies(node: Node) -> None:
    graph, op = node.graph, nodes.operator_of(node)
    bases, operands = functional.written_operands(op, node.kwargs)
    named = {key: value for key, value in node.kwargs.items() if not key.startswith("_")}
    with graph.inserting_before(node):
        copies = [graph.call_function(aten.clone.default, (base,)) for base in bases]
        for copy, base in zip(copies, bases, strict=True):
            copy.meta = {"val": nodes.value_of(base), "written_by": node}
        for name, (base, view) in operands.items():
            named[name] = (
                graph.call_function(_view, (copies[base], *view)) if view else copies[base]
            )
    results = shims.schema(op).returns
    first = max(len(results), 1)
    for reader in list(node.users):
        index: Any = reader.args[1]
        if index >= first or len(results) < 2:
            reader.replace_all_uses_with(copies[index - first] if index >= first else node)
            graph.erase_node(reader)
    values = nodes.value_of(node)[: len(results)]
    node.target, node.meta["val"] = op, values[0] if len(values) == 1 else values or None
    node.args, node.kwargs = nodes.as_call(op, named)


def _view(base: Tensor, *how: Any) -> Tensor:
    return functional.Written(0, how).of(base)


def _is_written_copy(node: Node) -> bool:
    """A strided view counts from the start of the copy's memory, so that copy must stay."""
    strided = any(user.target is _view and user.args[1] == "strided" for user in node.users)
    return "written_by" in node.meta and not strided


def _is_private(node: Node, reader: Node) -> bool:
    """Whether the value is new memory that nothing else reads."""
    fresh = isinstance(node.target, shims.OpOverload) and nodes.aliased_input(node) is None
    return fresh and "written_by" not in node.meta and _readers(node) == [reader]


def _readers(node: Node) -> list[Node]:
    return [user for user in node.users if nodes.op_name(user) not in _SIZES]


def _chain(node: Any, is_start: Callable[[Node], bool]) -> Steps | None:
    """The steps to ``node`` from a start. Each could work on its first operand's memory."""
    steps: Steps = {}
    while isinstance(node, Node) and not is_start(node):
        if node.target in _SCATTERS:
            base, values = node.args[:2]
            place = _place(_SCATTERS[node.target], base, node.args[2:], node.kwargs)
            inner = _chain(values, functools.partial(_is_at, place))
            steps |= {node: not inner, **(inner or {})}
        elif _is_written_copy(node) or functional.in_place_twin(node):
            base, steps[node] = node.args[0], True
        elif undone := _undone_view(node):
            base, inner = undone
            steps |= {node: False, **inner}
        else:
            return None
        # Other readers may rely on the layout that a copy has.
        moved = nodes.layout_of(nodes.value_of(base)) != nodes.layout_of(nodes.value_of(node))
        if moved and len(_readers(node)) > 1:
            return None
        node = base
    return steps if isinstance(node, Node) else None


def _undone_view(node: Node) -> tuple[Node, Steps] | None:
    """For a reshape or permute that undoes one around some steps: the operand of that, and them."""
    kind = family(node.target) if _is_view(node) else None
    if kind not in ("reshape", "permute"):
        return None
    starts: list[Node] = []

    def is_undone(view: Node) -> bool:
        if not _is_view(view) or family(view.target) != kind:
            return False
        base = view.all_input_nodes[0]
        if kind == "permute":
            there, back = (canonical(each).args["dims"] for each in (view, node))
            undone = [there[axis] for axis in back] == sorted(back)
        else:
            undone = nodes.type_of(nodes.value_of(base)) == nodes.type_of(nodes.value_of(node))
        starts.append(base)
        return undone and nodes.dense_order(nodes.value_of(view)) is not None

    inner = _chain(node.args[0], is_undone)
    return (starts[-1], inner) if inner else None


def _is_view(node: Node) -> bool:
    """Whether the value is always its operand's memory. A ``reshape`` may be a copy."""
    certain = nodes.op_name(node) not in ("reshape", "flatten", "reshape_as", "contiguous", "to")
    aliases = nodes.aliased_input(node) is not None and not nodes.hides_an_alias(node)
    return certain and aliases and not nodes.writes(node)


def _place(view: Any, base: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Hashable:
    """Equal for equal views of one tensor, which functionalising makes many times over."""
    named = nodes.by_schema(view, (None, *args), kwargs)
    return view, _place_of(base), repr(named)


def _place_of(node: Node) -> Hashable:
    if not _is_view(node) or node.target is operator.getitem:
        return node
    return _place(node.target, node.args[0], node.args[1:], node.kwargs)


def _is_at(place: Hashable, node: Node) -> bool:
    return _place_of(node) == place


def _is_safe(state: Node, steps: Steps) -> bool:
    """Whether nothing reads a version of the state once the next write has changed it."""
    moments = sorted(_moment(step) for step, writes in steps.items() if writes)
    for version in (state, *steps):
        following = bisect.bisect_right(moments, _moment(version))
        for view in nodes.views_of(version) if following < len(moments) else ():
            for reader in _readers(view):
                if reader < moments[following] or nodes.aliased_input(reader) is view:
                    continue
                # A step may take it as the memory to work on, but not as values to write.
                values = nodes.operands(reader.args[1:], reader.kwargs)
                if reader not in steps or (steps[reader] and view in values):
                    return False
    return True


def _moment(step: Node) -> Node:
    moment: Node = step.meta.get("written_by", step)
    return moment


def _make_in_place(step: Node, writes: bool) -> None:
    graph, base = step.graph, step.all_input_nodes[0]
    if step.target in _SCATTERS and writes:
        with graph.inserting_before(step):
            view = graph.call_function(_SCATTERS[step.target], (base, *step.args[2:]), step.kwargs)
        view.meta["val"] = nodes.value_of(step.args[1])
        step.replace_all_uses_with(base)
        step.target, step.args, step.kwargs = aten.copy_.default, (view, step.args[1]), {}
    elif step.target in _SCATTERS or _is_written_copy(step):
        step.replace_all_uses_with(base)
        graph.erase_node(step)
    elif writes and (twin := functional.in_place_twin(step)):
        step.replace_all_uses_with(base)
        step.target = twin


def _finished(graph_module: GraphModule, outputs: Outputs) -> GraphModule:
    graph = graph_module.graph
    output: Any = graph.output_node()
    inputs = {node.name: node for node in graphs.placeholders(graph)}
    written = {index: inputs[name] for index, name in outputs.written.items()}
    results, targets = list(output.args[0]), set(written.values())
    with graph.inserting_before(output):
        for index, result in enumerate(results if written else ()):
            owner = nodes.storage_owner(result) if nodes.is_tensor(result) else None
            # A later write must not change what a caller holds, or what another tensor is to get.
            if owner in targets and owner is not written.get(index):
                results[index] = graph.call_function(aten.clone.default, (result,))
        pairs = [(state, results[i]) for i, state in written.items() if results[i] is not state]
        if pairs:
            graph.call_function(_write_back, tuple(map(list, zip(*pairs, strict=True))))
    output.args = (tuple(results[index] for index in outputs.returned),)
    return fx.GraphModule(graph_module, graph)


def _write_back(tensors: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    with torch.no_grad():
        for tensor, value in zip(tensors, values, strict=True):
            tensor.copy_(value)
