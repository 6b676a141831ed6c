"""Remove mutation and needless nesting cheaply, where no retrace is needed to do it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx import GraphModule, Node

from fxsurgery.ir import graphs, nodes, shims
from fxsurgery.ir.dialect import Dialect
from fxsurgery.ir.shims import OpOverload

aten = torch.ops.aten
_OUT_OF_PLACE = {"__iand__": "__and__", "__ior__": "__or__", "__ixor__": "__xor__"}


def remove_private_writes(graph_module: GraphModule) -> bool:
    """Turn writes that nothing else can observe into plain calls. False if a retrace is needed."""
    if any(map(nodes.needs_retracing, graphs.all_nodes(graph_module))):
        return False
    functional = True
    for node in filter(nodes.writes, graphs.all_nodes(graph_module)):
        twin = _out_of_place(node) if _is_private(node) else None
        if twin is None:
            functional = False
        else:
            node.target = twin
    return functional


def _is_private(node: Node) -> bool:
    written = node.args[0] if node.args else None
    if not isinstance(written, Node) or written.op != "call_function":
        return False
    if nodes.aliased_input(written) is not None or not isinstance(written.target, OpOverload):
        return False
    return all(
        user is node or (user < node and nodes.aliased_input(user) is None)
        for user in written.users
    )


def _out_of_place(node: Node) -> OpOverload | None:
    op = node.target
    if not isinstance(op, OpOverload) or op.namespace != "aten":
        return None
    name = nodes.operator_name(op)
    twin = _twin(op, _OUT_OF_PLACE.get(name, name.removesuffix("_")))
    if twin is None or nodes.may_write(twin):
        return None
    old = nodes.value_of(node)
    args, kwargs = fx.map_arg((node.args, node.kwargs), nodes.value_of)
    with shims.computing_metadata(old.fake_mode):
        new = twin(*args, **kwargs)
    # In place, a result keeps its dtype and layout; out of place it may not.
    same = nodes.type_of(new) == nodes.type_of(old) and nodes.layout_of(new) == nodes.layout_of(old)
    return twin if same else None


def in_place_twin(node: Node) -> OpOverload | None:
    """The operator that computes the node's value in the memory of its first operand."""
    op, first = node.target, next(iter(node.args), None)
    if not isinstance(op, OpOverload) or op.namespace != "aten" or not nodes.is_tensor(first):
        return None
    twin = _twin(op, f"{nodes.operator_name(op)}_")
    if twin is None or torch.Tag.inplace_view in twin.tags or nodes.aliased_input(node):
        return None
    same_type = nodes.type_of(nodes.value_of(node)) == nodes.type_of(nodes.value_of(first))
    return twin if same_type else None


def _twin(op: OpOverload, name: str) -> OpOverload | None:
    """The overload of another operator that takes the same arguments."""
    twin = getattr(getattr(aten, name, None), shims.overload_name(op), None)
    if twin is None or torch.Tag.nondeterministic_seeded in op.tags:
        return None
    mine, theirs = ([a.name for a in shims.schema(each).arguments] for each in (op, twin))
    return twin if mine == theirs else None


class Written(NamedTuple):
    """An operand that a functionalised call writes: one of its bases, or a view of that."""

    base: int
    view: tuple[Any, ...] = ()

    def of(self, base: torch.Tensor) -> torch.Tensor:
        if not self.view:
            return base
        kind, *how = self.view
        if kind == "slice":
            return base.narrow(how[0], how[1], how[2] - how[1])
        return base.as_strided(how[0], how[1], how[2])


def written_operands(
    op: OpOverload, wrapped: Mapping[str, Any]
) -> tuple[list[Any], dict[str, Written]]:
    """From the keywords of ``auto_functionalized``: its bases, and each tensor that it writes."""
    bases, found = list(wrapped.get("_all_bases", ())), {}
    for name in (argument.name for argument in shims.schema(op).arguments if argument.is_write):
        if name in wrapped:
            found[name] = Written(len(bases))
            bases.append(wrapped[name])
            continue
        fields = {key.removeprefix(f"_{name}_"): value for key, value in wrapped.items()}
        view: tuple[Any, ...] = ()
        if "storage_offset" in fields:
            view = "strided", fields["size"], fields["stride"], fields["storage_offset"]
        elif "slice_dim" in fields:
            view = "slice", fields["slice_dim"], fields["slice_start"], fields["slice_end"]
        found[name] = Written(fields["base_index"], view)
    return bases, found


def reveal_written_aliases(graph_module: GraphModule) -> set[Any]:
    """Functionalising takes an undeclared alias for a copy, and would lose a write through it.

    Idle dropout becomes ``alias``. The other such operators are returned, to be decomposed.
    """
    members = list(graphs.all_nodes(graph_module))
    written = {
        nodes.storage_owner(n) for w in filter(nodes.writes, members) for n in w.all_input_nodes
    }
    hiding = set()
    for node in filter(nodes.hides_an_alias, members):
        if written.isdisjoint(map(nodes.storage_owner, node.all_input_nodes)):
            continue
        if "dropout" not in nodes.op_name(node):
            hiding.add(node.target)
        elif not nodes.is_random(node):
            node.target, node.args, node.kwargs = aten.alias.default, node.args[:1], {}
    return hiding


def keep_values_before_assignments(graph: fx.Graph) -> None:
    """Export turns ``self.buffer = new`` into a last write, which would change the old tensor too.

    Those writes are added after tracing, and so are named unlike the model's own.
    """
    first = output = graph.output_node()
    while first.prev.target is aten.copy_.default and first.prev.name.startswith("copy__default"):
        first = first.prev
    readers = [node for node in graph.nodes if node >= first]
    assigned = {node.args[0] for node in readers[:-1] if not _assigns_it_to_itself(node)}
    for reader in readers if assigned else ():
        for source in reader.all_input_nodes[reader is not output :]:
            if nodes.is_tensor(source) and nodes.storage_owner(source) in assigned:
                with graph.inserting_before(first):
                    copy = graph.call_function(aten.clone.default, (source,))
                with shims.computing_metadata(shims.fake_mode_of(graph)):
                    copy.meta = {**first.meta, "val": nodes.value_of(source).clone()}
                reader.replace_input_with(source, copy)


def _assigns_it_to_itself(write: Node) -> bool:
    """As ``self.buffer += x`` does."""
    buffer, value = write.all_input_nodes[0], write.all_input_nodes[-1]
    return value is buffer or (nodes.writes(value) and nodes.storage_owner(value) is buffer)


def copy_overwritten_results(graph: fx.Graph, written: Mapping[int, str], dialect: Dialect) -> None:
    """Clone the results that are an input's memory where writing back could change them.

    Writes are made one after another. With ``b = a; a = x`` as the results ``(a, x)``, ``b`` could
    get the new ``a``. ``written`` is as ``Program.written``.
    """
    output: Any = graph.output_node()
    results = list(output.args[0])
    for index, result in enumerate(results if written else ()):
        owner = nodes.storage_owner(result) if nodes.is_tensor(result) else None
        if owner is None or owner.op != "placeholder":
            continue
        if index in written or owner.name in written.values():
            results[index] = cloned(result, output, dialect)
            output.args = (tuple(results),)


def cloned(
    node: Node, before: Node, dialect: Dialect, layout: torch.memory_format | None = None
) -> Node:
    mode = shims.fake_mode_of(node.graph)
    scratch = shims.scratch_mode(mode)
    value = shims.rebuilt_in(scratch, nodes.value_of(node))
    traced = shims.trace(lambda x: x.clone(memory_format=layout), [value], scratch)
    traced = dialect.convert(traced) if dialect.convert else traced
    *_, clone = (each for each in traced.graph.nodes if each.op == "call_function")
    with node.graph.inserting_before(before):
        copy = node.graph.node_copy(clone, lambda _: node)
    copy.meta = {"val": shims.rebuilt_in(mode, nodes.value_of(clone))}
    return copy


def inline_no_grad_blocks(graph_module: GraphModule) -> None:
    """Replace each ``no_grad`` subgraph by its nodes and a ``detach`` of what leaves it.

    Otherwise a forward decorated with ``no_grad`` would be one opaque node whose weights are
    out of a rule's reach.
    """
    graph = graph_module.graph
    for block in list(graph.nodes):
        if nodes.op_name(block) != "wrap_with_set_grad_enabled" or block.args[0]:
            continue
        holder = block.args[1]
        body = graphs.attribute(holder)
        results, copies = graphs.inline(body.graph, block.args[2:], before=block)
        for original, copy in copies.items():
            if original.op == "get_attr":
                copy.target = f"{holder.target}_{original.target}"
                setattr(graph_module, copy.target, graphs.attribute(original))
        for reader in list(block.users):
            reader.replace_all_uses_with(_detached(results[reader.args[1]], before=block))
            graph.erase_node(reader)
        graph.erase_node(block)
        graph.erase_node(holder)
        delattr(graph_module, holder.target)


def _detached(result: Any, before: Node) -> Any:
    if not nodes.is_tensor(result) or not nodes.value_of(result).is_floating_point():
        return result
    with before.graph.inserting_before(before):
        node = before.graph.call_function(aten.detach.default, (result,))
    node.meta = {key: value for key, value in result.meta.items() if key != "unbacked_bindings"}
    return node
