"""What a rule may ask about the graph that it is searching."""

from __future__ import annotations

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property, reduce
from typing import Any

import numpy
import torch
from torch.fx import GraphModule, Node

from fxsurgery.ir import graphs, interpreter, nodes, shims
from fxsurgery.ir.canonical import Call, canonical, family, identity_input, of_uncertain_rank
from fxsurgery.ir.dialect import Dialect
from fxsurgery.ir.program import FORWARD
from fxsurgery.ir.public import public
from fxsurgery.rewrite.refusal import refuse

_ROUNDING = torch.finfo(torch.bfloat16).eps


@public("call source users literal is_constant constant")
class GraphReader:
    """One graph, read-only, with the answers remembered for the length of a search.

    ``weights`` holds the real value of each placeholder that never changes. It is None where no
    weight can be read or added, and ``no_weights`` then says why.
    """

    def __init__(
        self,
        graph_module: GraphModule,
        dialect: Dialect,
        *,
        path: str = "",
        weights: Mapping[str, Any] | None = None,
        no_weights: str = "only fake weights exist here",
        entry: str = FORWARD,
    ) -> None:
        self.graph_module = graph_module
        self.graph = graph_module.graph
        self.dialect = dialect
        self.path, self.entry = path, entry
        self.weights = weights
        self.no_weights = no_weights
        self._calls: dict[Node, Call] = {}
        self._identities: dict[Node, Node | None] = {}
        self._sources: dict[Node, Node] = {}
        self._ancestries: dict[str, tuple[dict[Node, int], dict[Node, int]]] = {}
        self._by_family: dict[str, list[Node]] = defaultdict(list)
        self.operators: set[Any] = set()
        for node in self.graph.nodes:
            if (op := nodes.operator_of(node)) is not None:
                self.operators.add(op)
                self._by_family[family(op)].append(node)

    def calls_of(self, name: str) -> list[Node]:
        """The nodes of one operator family, in order."""
        return self._by_family.get(name, [])

    def call(self, node: Node) -> Call:
        """The node's operator family and arguments in canonical form."""
        if node not in self._calls:
            self._calls[node] = canonical(node)
        return self._calls[node]

    def module(self, node: Node) -> str:
        """The path of the innermost module that made the node."""
        return nodes.module_path(node)

    def is_within(self, node: Node, pattern: str) -> bool:
        """Whether a module that the path or glob names made the node."""
        return nodes.is_within(nodes.module_path(node), pattern)

    def identity_input(self, node: Node) -> Node | None:
        if node not in self._identities:
            source = identity_input(node, call := self.call(node))
            acts = source and call.name in ("reshape", "expand") and self.may_lack_axes(source)
            self._identities[node] = None if acts else source
        return self._identities[node]

    def may_lack_axes(self, node: Node) -> bool:
        """Whether a squeeze before the node takes an axis away when a dynamic size is 1."""
        return node in self._of_uncertain_rank

    @cached_property
    def _of_uncertain_rank(self) -> set[Node]:
        squeezes = any("squeeze" in nodes.operator_name(op).split("_") for op in self.operators)
        return of_uncertain_rank(self.graph) if squeezes else set()

    def source(self, node: Node) -> Node:
        """The node that computes this value, behind any that provably change nothing."""
        walked = []
        while node not in self._sources and (earlier := self.identity_input(node)) is not None:
            walked.append(node)
            node = earlier
        found = self._sources.get(node, node)
        self._sources.update(dict.fromkeys(walked, found))
        return found

    def users(self, node: Node) -> list[Node]:
        """The nodes that really use this value: no asserts, and none that change nothing."""
        found: list[Node] = []
        pending = [(node, user) for user in reversed(node.users)]
        while pending:
            value, user = pending.pop()
            if self.identity_input(user) is value:
                pending += [(user, later) for later in reversed(user.users)]
            elif not is_idle(user):
                found.append(user)
        return found

    def depends_on(self, node: Node, sources: Collection[Node]) -> bool:
        """Whether the node is one of the sources, or is computed from one."""
        if node < min(sources):
            return False
        for name in {family(nodes.operator_of(source)) for source in sources}:
            places, ancestry = self._ancestry(name)
            if any(ancestry[node] >> places[each] & 1 for each in sources if each in places):
                return True
        return False

    def _ancestry(self, name: str) -> tuple[dict[Node, int], dict[Node, int]]:
        """A bit for each call of one family, and for each node the bits of those that it needs."""
        if name not in self._ancestries:
            places = {node: index for index, node in enumerate(self.calls_of(name))}
            bits: dict[Node, int] = {}
            for node in self.graph.nodes:
                own = [1 << places[node]] if node in places else []
                masks = [*own, *map(bits.__getitem__, node.all_input_nodes)]
                bits[node] = reduce(operator.or_, masks) if masks else 0
            self._ancestries[name] = places, bits
        return self._ancestries[name]

    def literal(self, argument: Any) -> Any:
        """The number that a scalar tensor holds, if that is known; otherwise the argument."""
        node, casts = argument, list[torch.dtype]()
        while nodes.is_tensor(node) and nodes.value_of(node).dim() == 0:
            call, dtype = self.call(node), nodes.value_of(node).dtype
            if call.name in ("full", "scalar_tensor"):
                number = call.args.get("fill_value", call.args.get("s"))
            elif "lifted_tensor" in node.name and self.weights and node.name in self.weights:
                weight = self.weights[node.name]
                number = None if weight.is_meta else weight.item()
            elif call.name in ("cast", "copy", "detach") and _keeps_fractions(node, call):
                casts.append(dtype)
                node = call.args["self"]
                continue
            else:
                break
            if not isinstance(number, int | float):
                break
            intended, held = _as_held(number, [dtype]), _as_held(number, [dtype, *reversed(casts)])
            # Lowering rounds a Python number to its operand's dtype. The number is still meant.
            lowered = self.dialect.lowered and math.isclose(intended, held, rel_tol=_ROUNDING)
            return intended if lowered else held
        return argument

    def is_returned(self, node: Node) -> bool:
        """Whether the graph returns the node's value, or a view of it."""
        return node in self._returned

    @cached_property
    def _returned(self) -> set[Node]:
        return graphs.returned(self.graph)

    def is_constant(self, node: Node) -> bool:
        """Whether the value depends on unchanging weights alone, if on anything."""
        return node in self._constants

    def check_constant(self, node: Node) -> None:
        if not self.is_constant(node):
            refuse(
                f"{node.name} depends on the inputs, so it has no value before the model runs"
                if self.weights is not None
                else f"the value of {node.name} is needed, but {self.no_weights}"
            )

    def constant(self, node: Node) -> Any:
        """The real value of a constant node. Refuses the site if there is none."""
        self.check_constant(node)
        weights = self.weights or {}
        with shims.outside_any_trace():
            return interpreter.evaluate([node], lambda placeholder: weights[placeholder.name])[0]

    def computation(self, node: Node) -> tuple[Callable[..., tuple[Any]], list[Node]]:
        """A function that computes the node again, and the placeholders that it takes."""
        region = graphs.Region((), (node,))
        graph_module = region.extract()
        return lambda *values: interpreter.Interpreter().run(graph_module, values), region.captured

    @cached_property
    def _constants(self) -> set[Node]:
        found = {
            node for node in graphs.placeholders(self.graph) if node.name in (self.weights or ())
        }
        for node in self.graph.nodes:
            if (
                node.op == "call_function"
                and found.issuperset(node.all_input_nodes)
                and not (nodes.is_random(node) or nodes.has_effect(node))
                and "empty" not in nodes.op_name(node)
            ):
                found.add(node)
        return found

    @cached_property
    def writes(self) -> list[Node]:
        """Nodes that work in place. A program has none; a compiler's graph may."""
        families = {family(op) for op in self.operators if nodes.may_write(op)}
        return sorted(
            node for name in families for node in self.calls_of(name) if nodes.writes(node)
        )

    @cached_property
    def fake_mode(self) -> shims.FakeTensorMode:
        return shims.fake_mode_of(self.graph)


def is_idle(node: Node) -> bool:
    """Whether the node only looks at a value, and may go when that value goes."""
    return nodes.is_metadata_check(node) or (node.target is operator.getitem and not node.users)


def _as_held(number: Any, dtypes: Sequence[torch.dtype]) -> Any:
    """What is left of a number that was stored in each of the dtypes in turn."""
    for dtype in dtypes:
        if not (dtype.is_floating_point or dtype.is_complex):
            number = bool(number) if dtype == torch.bool else int(number)
        elif dtype.itemsize < 4:
            with shims.outside_any_trace():
                number = torch.tensor(float(number)).to(dtype).item()
    if isinstance(number, float) and all(dtype.itemsize >= 4 for dtype in dtypes):
        narrowed = torch.float32 in dtypes
        return float(str(numpy.float32(number))) if narrowed else number  # 1e-06, not 9.99..e-07
    return number


def _keeps_fractions(node: Node, call: Call) -> bool:
    source = nodes.value_of(call.args["self"])
    return nodes.value_of(node).is_floating_point() or source.dtype == nodes.value_of(node).dtype
