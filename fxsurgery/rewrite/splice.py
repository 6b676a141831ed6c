"""The only code that edits graphs: put replacements in, and repair what lies around them."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.fx import GraphModule, Node

from fxsurgery.errors import first_line
from fxsurgery.ir import graphs, nodes, shims
from fxsurgery.ir.custom_op import is_built_in_call
from fxsurgery.ir.graphs import Region
from fxsurgery.ir.shims import OpOverload
from fxsurgery.rewrite.match import Match
from fxsurgery.rewrite.new_weights import derivation, made
from fxsurgery.rewrite.planning import reorders
from fxsurgery.rewrite.reader import GraphReader, is_idle
from fxsurgery.rewrite.tracing import Fragment, Tracer

OUT_OF_MEMORY = (MemoryError, torch.OutOfMemoryError)  # No fault of the site that meets it.
_INHERITED = ("stack_trace", "custom", "debug_handle")
_VIEWS = ("view", "view_as", "_unsafe_view")
_READS_MEMORY_LAYOUT = frozenset(
    {"as_strided", "as_strided_copy", "as_strided_scatter", "sym_stride", "_scaled_mm"}
    | {"view_as_complex", "_int_mm"}
)


@dataclass(frozen=True)
class NewWeight:
    module: str
    name: str
    value: torch.Tensor


class Unspliceable(Exception):
    """Some matches could not be put in. The graph that was being edited is of no more use."""

    def __init__(self, errors: Mapping[Match, Exception]) -> None:
        super().__init__(first_line(next(iter(errors.values()))))
        self.errors = errors


class Splice:
    """Applies the matches of one graph to it, or to its copy.

    ``copies`` maps the matches' nodes to those of the graph to edit. Afterwards ``weights`` has
    the value of each new placeholder, and ``region(match)`` what stands in a match's place.
    ``computed`` holds new weights by how they were computed, for the other entries of a step.
    """

    def __init__(
        self,
        graph_module: GraphModule,
        matches: Sequence[Match],
        copies: Mapping[Node, Node] | None = None,
        weights_before: Node | None = None,
        computed: dict[Any, torch.Tensor] | None = None,
    ) -> None:
        self._module, self._graph = graph_module, graph_module.graph
        self._copies, self._weights_before = copies, weights_before
        self._reader: GraphReader = matches[0]._reader
        self._mode = self._reader.fake_mode
        self._replaced: dict[Node, Node] = {}
        self._results: dict[Match, list[Node]] = {}
        # For (reader, source): the fake value that the reader was traced with.
        self._expected: dict[tuple[Node, Node], Any] = {}
        self._stored: dict[Any, Node] = {}
        self._computed = {} if computed is None else computed
        self._shared: dict[Any, Node] = {}
        self.weights: dict[Node, NewWeight] = {}

        # Inside a compiler the nodes are edited in place, so ask about them first.
        must_reorder = any(map(reorders, matches))
        # A match lists an effect only if it stands for it.
        forced = {self._here(n) for match in matches for n in match.nodes if not nodes.writes(n)}
        stacks = {match: match._module_stack for match in matches}
        with shims.outside_any_trace():
            inserted, errors = {}, {}
            for match in matches:
                try:
                    inserted[match] = self._insert_match(match, stacks[match])
                except OUT_OF_MEMORY:
                    raise
                except Exception as error:
                    errors[match] = error
            if errors:
                raise Unspliceable(errors)
            self._redirect(inserted)
            if must_reorder:
                self._restore_order()
            self._repair_layouts()
        removed = [self._here(match.root) for match in matches if match._fragment is None]
        removed += [self._here(node) for match in matches for node in match._unused]
        self._erase([*removed, *self._replaced], forced)

    def region(self, match: Match) -> Region:
        """The new computation, with inputs in the order of ``match.before``."""
        inputs = tuple(
            self._here(node) if node in match.outputs else self._latest(self._here(node))
            for node in match.before.inputs
        )
        return Region(inputs, tuple(self._results[match]))

    def _here(self, node: Node) -> Node:
        return node if self._copies is None else self._copies[node]

    def _latest(self, node: Node) -> Node:
        while node in self._replaced:
            node = self._replaced[node]
        return node

    def _insert_match(self, match: Match, stack: Mapping[str, Any]) -> dict[Node, Node]:
        fragment = match._fragment
        if fragment is None:
            return {}
        known = dict(zip(fragment.inputs, map(self._here, match._operands), strict=True))
        for weight in fragment.new_weights:
            known[weight] = self._store(match, weight)
        position = self._here(min(match.outputs))
        while position.op == "placeholder":
            position = position.next
        meta = {key: match.root.meta[key] for key in _INHERITED if key in match.root.meta}
        if stack:
            meta["nn_module_stack"] = stack
        return self._insert(fragment, known, position, meta, share=match._share)

    def _insert(
        self,
        fragment: Fragment,
        known: dict[Node, Node],
        before: Node,
        meta: Mapping[str, Any],
        share: bool = False,
    ) -> dict[Node, Node]:
        with self._graph.inserting_before(before):
            for traced in fragment.run_time_nodes:
                if traced.op == "get_attr":
                    known[traced] = self._graph.get_attr(self._adopt(graphs.attribute(traced)))
                    continue
                args, kwargs = fx.map_arg((traced.args, traced.kwargs), known.__getitem__)
                shared = share and traced not in fragment.results
                shared = shared and not (nodes.is_random(traced) or nodes.has_effect(traced))
                key = (traced.target, repr((args, kwargs))) if shared else None
                if key in self._shared and self._shared[key] < before:
                    known[traced] = self._shared[key]
                    continue
                name = nodes.op_name(traced).rpartition(".")[2].strip("_")
                node = self._graph.create_node("call_function", traced.target, args, kwargs, name)
                node.meta = dict(meta)
                if _follows_its_input(node):
                    node.meta["val"] = self._recomputed(node)
                else:
                    node.meta["val"] = shims.rebuilt_in(self._mode, nodes.value_of(traced))
                known[traced] = node
                if key is not None:
                    self._shared[key] = node
        return known

    def _adopt(self, nested: GraphModule) -> str:
        names = (f"spliced_graph_{index}" for index in itertools.count())
        name = next(name for name in names if not hasattr(self._module, name))
        copy = graphs.copy_graph_module(nested)
        graphs.rebuild_values(copy, self._mode)
        self._module.add_module(name, copy)
        return name

    def _store(self, match: Match, weight: Node) -> Node:
        assert match._fragment is not None and self._weights_before is not None
        operands = dict(zip(match._fragment.inputs, match._operands, strict=True))
        # Equal computations on the same weights, as in a module called twice, are stored once.
        key = derivation(weight, self._reader, operands)
        if key not in self._stored:
            name = "constant" if weight.op == "get_attr" else str(weight.args[1])
            value = made(weight, self._reader, operands, key, self._computed)
            with self._graph.inserting_before(self._weights_before):
                node = self._graph.placeholder(f"b_{match.module}_{name}".lower())
            node.target = node.name
            node.meta["val"] = shims.rebuilt_in(self._mode, value)
            self.weights[node] = NewWeight(match.module, name, value)
            self._stored[key] = node
        return self._stored[key]

    def _redirect(self, inserted: Mapping[Match, Mapping[Node, Node]]) -> None:
        for match, known in inserted.items():
            own = (
                {known[node] for node in match._fragment.run_time_nodes} if match._fragment else ()
            )
            self._results[match] = [known[result] for result in match._results]
            for old, new in zip(map(self._here, match.outputs), self._results[match], strict=True):
                new = self._latest(new)
                if new is old:
                    continue
                for user in [user for user in old.users if user not in own]:
                    if nodes.is_metadata_check(user):
                        continue
                    expected = self._expected.pop((user, old), nodes.value_of(old))
                    self._expected.setdefault((user, new), expected)
                    user.replace_input_with(old, new)
                self._replaced[old] = new
        for match, results in self._results.items():
            self._results[match] = [self._latest(result) for result in results]

    def _restore_order(self) -> None:
        """Move each producer in front of its first reader."""
        placed: set[Node] = set()
        for node in list(self._graph.nodes):
            # Depth first: where the nodes stand now says nothing about who needs whom.
            pending = [] if node in placed else [node]
            while pending:
                late = next((s for s in pending[-1].all_input_nodes if s not in placed), None)
                if late is not None:
                    pending.append(late)
                    continue
                placed.add(ready := pending.pop())
                if ready is not node:
                    node.prepend(ready)

    def _repair_layouts(self) -> None:
        """Carry changed strides downstream, and restore the old ones for whatever needs them."""
        touched = {reader for reader, _ in self._expected}
        for node in list(self._graph.nodes):
            if node not in touched:
                continue
            if nodes.is_metadata_check(node) and not nodes.arguments(node).get("stride"):
                continue
            changed = {
                source: self._expected[node, source]
                for source in node.all_input_nodes
                if (node, source) in self._expected
                and _lies_otherwise(self._expected[node, source], nodes.value_of(source), node)
            }
            if not changed and not _follows_its_input(node):
                continue
            value = None if changed and _needs_its_layout(node) else self._attempt(node)
            if value is None:
                for source, expected in changed.items():
                    node.replace_input_with(source, self._laid_out(source, expected, node))
                if not _follows_its_input(node):
                    continue
                value = self._recomputed(node)
            for user in node.users:
                self._expected.setdefault((user, node), nodes.value_of(node))
                touched.add(user)
            node.meta["val"] = value
            node.meta.pop("tensor_meta", None)

    def _attempt(self, node: Node) -> Any:
        """The node's new fake value, or None if its inputs' layout no longer suits it."""
        try:
            with shims.quietly():
                return self._recomputed(node)
        except (RuntimeError, ValueError):
            return None

    def _recomputed(self, node: Node) -> Any:
        given: Any = fx.map_arg((node.args, node.kwargs), nodes.value_of)
        args, kwargs = given
        with shims.computing_metadata(self._mode):
            value = node.target(*args, **kwargs)  # type: ignore[operator]
            if nodes.op_name(node) in _VIEWS and _would_be_a_copy(args[0], value):
                raise RuntimeError(f"{node.name} is a view that its operand's strides do not allow")
        return value

    def _laid_out(self, source: Node, like: Any, reader: Node) -> Node:
        if not isinstance(like, torch.Tensor):
            return source
        strides = [shims.example_size(stride) for stride in like.stride()]
        order = list(range(like.dim()))
        if all(strides):
            order.sort(key=lambda axis: -strides[axis])
        fragment = Tracer(self._reader).trace(
            _in_order, (source, order), {}, lower=self._reader.dialect.lowered, role="copy"
        )
        neighbour = source if reader.op == "output" else reader
        kept = (*_INHERITED, "nn_module_stack")
        meta = {key: neighbour.meta[key] for key in kept if key in neighbour.meta}
        known = self._insert(fragment, {fragment.inputs[0]: source}, reader, meta)
        return known[fragment.results[0]]

    def _erase(self, starts: Iterable[Node], forced: Container[Node]) -> None:
        pending, erased = list(starts), set[Node]()
        while pending:
            node = pending.pop()
            if node in erased or (nodes.has_effect(node) and node not in forced):
                continue
            if all(map(is_idle, node.users)):
                pending += node.all_input_nodes
                for dead in (*node.users, node):
                    erased.add(dead)
                    self._graph.erase_node(dead)
                self._forget_nested_graph(node)

    def _forget_nested_graph(self, node: Node) -> None:
        if node.op == "get_attr" and not self._graph.find_nodes(op="get_attr", target=node.target):
            self._module.delete_submodule(str(node.target))


def _would_be_a_copy(source: torch.Tensor, view: torch.Tensor) -> bool:
    """A fake view misses a gap in memory beside an axis of size 1, where a reshape does not."""
    if source.dtype != view.dtype or sum(size != 1 for size in nodes.shape_of(source)) < 2:
        return False
    return source.reshape(view.shape).untyped_storage() is not source.untyped_storage()


def _follows_its_input(node: Node) -> bool:
    """Whether the node's fake value must share storage with its input's."""
    return node.target is operator.getitem or nodes.aliased_input(node) is not None


def _lies_otherwise(old: Any, new: Any, reader: Node) -> bool:
    if nodes.layout_of(old) != nodes.layout_of(new):
        return True
    if isinstance(old, shims.SYMBOLIC):  # It follows from an offset, whose symbol may be gone.
        return bool(shims.expression(old) != shims.expression(new))
    if not (nodes.reads_storage_offset(reader) and isinstance(old, torch.Tensor)):
        return False
    return bool(shims.expression(old.storage_offset()) != shims.expression(new.storage_offset()))


def _needs_its_layout(node: Node) -> bool:
    op = nodes.unwrap(node.target)
    if op is operator.getitem or is_built_in_call(node):
        return False
    if "unbacked_bindings" in node.meta:
        return True
    if not isinstance(op, OpOverload):
        return not isinstance(nodes.value_of(node), shims.SYMBOLIC)  # Arithmetic on sizes.
    if op.namespace not in ("aten", "prims", "dim_order_ops"):
        return True
    name = nodes.operator_name(op)
    return name in _READS_MEMORY_LAYOUT or name.startswith("_scaled_dot_product")


def _in_order(x: torch.Tensor, order: list[int]) -> torch.Tensor:
    """A dense copy whose axes lie in memory in ``order``."""
    if list(order) == sorted(order):
        return x.clone(memory_format=torch.contiguous_format)
    back = [order.index(axis) for axis in range(len(order))]
    return x.permute(order).clone(memory_format=torch.contiguous_format).permute(back)
