"""Read the largest pointwise region after a matrix product from an FX graph.

The region is grown in graph order. Reshapes pass through it, since they keep each element's place
in memory. What the rest of the graph still needs is stored, and is rounded for the steps after it
as it is for its other readers. All that leads to a comparison is rounded too, as eager rounds it:
there the last bit decides.
"""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from fxsurgery.epilogue.builder import Builder, Term, Value
from fxsurgery.epilogue.expression import (
    DTYPES,
    MOST_INPUTS,
    MOST_OUTPUTS,
    MOST_STEPS,
    Epilogue,
    EpilogueError,
    Kind,
)
from fxsurgery.epilogue.fx_matmuls import Matmul
from fxsurgery.epilogue.fx_operators import translate
from fxsurgery.epilogue.idioms import shortened
from fxsurgery.ir import nodes
from fxsurgery.ir.custom_op import custom_op_of
from fxsurgery.ir.nodes import shape_of, value_of
from fxsurgery.rewrite import GraphReader
from fxsurgery.rewrite.reader import is_idle

_REDUCTIONS = {"sum", "mean", "prod", "amax", "amin", "max", "min", "argmax", "argmin", "any"}
_REDUCTIONS |= {"all", "var", "std", "var_mean", "norm", "linalg_vector_norm", "logsumexp"}
_REDUCTIONS |= {"softmax", "log_softmax", "_log_softmax", "cumsum", "cumprod"}
_MOVES = {"permute", "slice", "select", "narrow", "split", "split_with_sizes", "chunk", "unbind"}
_MOVES |= {"expand", "repeat", "cat", "stack", "flip", "roll", "index", "index_select", "gather"}
_MOST_NODES = 2 * MOST_STEPS  # Not every node takes a step.
_NOT_ELEMENTWISE = "it does not read the product element by element"
_SERVES_A_REDUCTION = "it only serves a reduction, which can read the narrower value before it"
NOT_POINTWISE = "it is no pointwise operator that an epilogue has"

# A size in terms of the product's input: a number, ("axis", i), or -1 for whatever is left.
Size = int | tuple[str, int]


class Seed(NamedTuple):
    """``node`` is a product, or the ``half`` of one, and is accumulator number ``part``."""

    node: Node
    matmul: Matmul
    part: int = 0
    half: int | None = None


class Capture(NamedTuple):
    """An input of the epilogue: ``node``, or one ``half`` of its columns.

    ``sizes`` is what it broadcasts to, where its reader groups rows otherwise than the product.
    """

    node: Node
    kind: Kind
    half: int | None = None
    sizes: tuple[Size, ...] | None = None


@dataclass(frozen=True)
class Fusion:
    """``stored`` gives the sizes of each output's node. ``stops`` says why the region ends."""

    seeds: tuple[Seed, ...]
    epilogue: Epilogue
    captures: tuple[Capture, ...]
    stored: Mapping[Node, tuple[Size, ...]]
    computed: tuple[Node, ...]
    stops: Mapping[Node, str]
    joins_halves: bool


def read_fx(graph: GraphReader, seeds: Sequence[Seed], taken: Collection[Node] = ()) -> Fusion:
    """The region after ``seeds``, short of the nodes that another product has ``taken``.

    Raises ``EpilogueError`` if not even the product can be read.
    """
    left_out: dict[Node, str] = {}
    while True:
        region = _Region(graph, seeds, taken, left_out, rounded=())
        stored = region.stored()
        if spare := region.better_left_out(stored):
            left_out.update(spare)
            continue
        try:
            return _Region(graph, seeds, taken, left_out, {*stored, *region.compared()}).finish()
        except EpilogueError as error:
            if not region.computed:
                raise
            reason = str(error).removesuffix(".")
            left_out.update(dict.fromkeys(region.excess(stored), reason[0].lower() + reason[1:]))


def reach(graph: GraphReader, matmul: Matmul) -> list[Node]:
    """The nodes that could join the product's epilogue, however many values that would store."""
    try:
        return _Region(graph, [Seed(matmul.node, matmul)], (), {}, ()).computed
    except EpilogueError:
        return []  # `read_fx` gives the reason.


class _Region:
    def __init__(
        self,
        graph: GraphReader,
        seeds: Sequence[Seed],
        taken: Collection[Node],
        left_out: Mapping[Node, str],
        rounded: Collection[Node],
    ) -> None:
        self.graph, self.seeds, self.builder = graph, tuple(seeds), Builder()
        self.x = value_of(seeds[0].matmul.x)
        self.shape = (*shape_of(self.x)[:-1], shape_of(value_of(seeds[0].node))[-1])
        self.products = {seed.matmul.node for seed in seeds}
        self.terms: dict[Node, Term] = {}
        self.parts: dict[Node, set[int]] = {seed.node: {seed.part} for seed in seeds}
        self.captures: dict[Capture, Value] = {}
        self.views: set[Node] = set()
        self.computed: list[Node] = []
        self.stops: dict[Node, str] = {}
        self._rounded = rounded

        for seed in seeds:
            self._admit(seed.node, self._seed(seed))
        seen = {user for seed in seeds for user in seed.node.users}
        pending, self._full = sorted(seen), ""
        while pending:
            node = heapq.heappop(pending)
            # Dead code stays outside. Inside, it would keep the old product alive.
            if node in taken or all(map(is_idle, node.users)):
                continue
            try:
                if node in left_out:
                    raise EpilogueError(left_out[node])
                self._admit(node, self._read_within_limits(node))
            except EpilogueError as error:
                self.stops[node] = str(error).removesuffix(".")
                continue
            for user in node.users.keys() - seen:
                seen.add(user)
                heapq.heappush(pending, user)

    def stored(self) -> list[Node]:
        return [n for n in sorted(self.terms) if n not in self.views and self._readers(n, False)]

    def excess(self, stored: Sequence[Node]) -> list[Node]:
        """The last node, and as many before it as must go for the outputs to be few enough."""
        end = len(self.computed)
        place = {node: index for index, node in enumerate(self.computed)}
        change = [0] * (end + 2)  # In the number of outputs, by the number of nodes that stay.
        for node in self.terms.keys() - self.views:
            inner = (place[reader] for reader in self._readers(node, True))
            change[place.get(node, -1) + 1] += 1
            change[(end if node in stored else max(inner, default=place.get(node, -1))) + 1] -= 1
        outputs = list(itertools.accumulate(change))
        return self.computed[max(n for n in range(end) if outputs[n] <= MOST_OUTPUTS or not n) :]

    def compared(self) -> set[Node]:
        """The truths, and the values in the region that they depend on."""
        found = {node for node in self.terms if value_of(node).dtype == torch.bool}
        for node in reversed(self.terms):
            if node in found:
                found.update(source for source in node.all_input_nodes if source in self.terms)
        return found

    def better_left_out(self, stored: Sequence[Node]) -> dict[Node, str]:
        """What cannot be stored, and what belongs to a norm or a quantisation that follows."""
        found = {}
        for node in stored:
            term = self.terms[node]
            if node not in self.computed:
                continue
            if not (isinstance(term, Value) and term.from_matmul):
                found[node] = "it does not depend on the product"
            elif self._sizes(shape_of(value_of(node))).count(-1) > 1:
                found[node] = "its dynamic sizes cannot be told from those of the product's input"
            elif self._only_serves_a_reduction(node, stored):
                found[node] = _SERVES_A_REDUCTION
        return found

    def finish(self) -> Fusion:
        stored = self.stored()
        outputs = [(self.terms[node], value_of(node).dtype, node.name) for node in stored]
        epilogue = self.builder.finish(outputs)
        by_buffer = {value.buffer: capture for capture, value in self.captures.items()}
        return Fusion(
            self.seeds,
            epilogue,
            tuple(by_buffer[each.buffer] for each in epilogue.inputs),
            {node: self._sizes(shape_of(value_of(node))) for node in stored},
            tuple(self.computed),
            self.stops,
            epilogue.gated and any(len(self.parts[node]) == 2 for node in stored),
        )

    def _only_serves_a_reduction(self, node: Node, stored: Sequence[Node]) -> bool:
        """Storing ``x * x`` or ``x.float()`` beside ``x`` costs more than it saves."""
        sources = [self._owner(s) for s in node.all_input_nodes if s in self.terms]
        readers = self._readers(node, False)
        if len(set(sources)) != 1 or self._readers(node, True):
            return False
        if self.graph.call(node).name == "cast":
            widens = value_of(node).itemsize > value_of(sources[0]).itemsize
            return widens and any(self.stops.get(r) == _SERVES_A_REDUCTION for r in readers)
        return (
            self.graph.call(node).name in ("pow", "square", "abs", "mul")
            and len(node.all_input_nodes) == 1
            and sources[0] in stored
            and all(self.graph.call(reader).name in _REDUCTIONS for reader in readers)
        )

    def _readers(self, node: Node, inside: bool) -> list[Node]:
        found: list[Node] = []
        for user in node.users:
            if user in self.views and self._owner(user) is self._owner(node):
                found += self._readers(user, inside)
            elif not is_idle(user) and (user in self.terms) == inside:
                found.append(user)
        return found

    def _owner(self, node: Node) -> Node:
        while node in self.views:
            node = node.all_input_nodes[0]
        return node

    def _admit(self, node: Node, term: Term) -> None:
        dtype = value_of(node).dtype
        if node in self._rounded or dtype == torch.bool:
            term = self.builder.cast(term, dtype)
        self.terms[node] = term
        if node not in self.parts:
            self.parts[node] = set().union(*(self.parts.get(s, ()) for s in node.all_input_nodes))
            if node not in self.views:
                self.computed.append(node)

    def _seed(self, seed: Seed) -> Term:
        matmul, apply = seed.matmul, self.builder.apply
        if (dtype := value_of(seed.node).dtype) not in DTYPES.values():
            raise EpilogueError(f"the product is {dtype}, not bfloat16, float16 or float32")
        if self.graph.may_lack_axes(matmul.x):
            raise EpilogueError(f"{matmul.x.name} has fewer axes when a dynamic size is 1")
        term: Term = self.builder.accumulators[seed.part]
        shape = (*shape_of(value_of(matmul.node))[:-1], self.shape[-1])
        if matmul.x_scale is not None:
            term = apply("mul", term, self._captured(matmul.x_scale, shape))
        if matmul.weight_scale is not None:
            is_one = shape_of(value_of(matmul.weight_scale)) in ((), (1,), (1, 1))
            capture = Capture(matmul.weight_scale, "row", seed.half)
            term = apply(
                "mul",
                term,
                self._input(capture._replace(kind="scalar", half=None) if is_one else capture),
            )
        if matmul.alpha == 0:
            raise EpilogueError("alpha is 0, so addmm ignores the product, even a NaN in it")
        if matmul.alpha != 1:
            term = apply("mul", term, self._operand(matmul.alpha, shape))
        if matmul.bias is not None and matmul.beta != 0:
            bias = self._captured(matmul.bias, shape, seed.half)
            if matmul.beta != 1:
                bias = apply("mul", bias, self._operand(matmul.beta, shape))
            term = apply("add", term, bias)
        return term

    def _read_within_limits(self, node: Node) -> Term:
        """The region ends at the first node that passes a limit, or it would be read in vain."""
        captures = dict(self.captures)
        try:
            term = self._read(node)
            if len(self.captures) > MOST_INPUTS:
                self._full = f"an epilogue may have at most {MOST_INPUTS} inputs"
            elif len(self.computed) >= _MOST_NODES and node not in self.views:
                self._full = f"an epilogue may have at most {MOST_STEPS} operations"
            if self._full and node not in self.views:
                raise EpilogueError(self._full)
        except EpilogueError:
            self.captures = captures
            raise
        return term

    def _read(self, node: Node) -> Term:
        call, value = self.graph.call(node), value_of(node)
        source = next(iter(node.all_input_nodes))
        if source in self.terms and (call.name == "reshape" or self.graph.identity_input(node)):
            self.views.add(node)
            return self.terms[source]
        if call.name in _REDUCTIONS and "other" not in call.args:
            raise EpilogueError("it is a reduction, which needs more than one tile of the product")
        if call.name == "bitcast":
            raise EpilogueError("it is a bitcast, and the accumulator does not have those bits")
        if call.name in _MOVES:
            raise EpilogueError(_NOT_ELEMENTWISE)
        if not nodes.is_tensor(node) or nodes.writes(node):
            raise EpilogueError(NOT_POINTWISE)
        shape, read = shape_of(value), []

        def operand(argument: Any) -> Term:
            read.append(argument)
            return self._operand(argument, shape)

        roles = custom.roles if (custom := custom_op_of(node)) else {}
        term = translate(self.builder, call, roles, value.dtype, operand)
        if term is None:
            raise EpilogueError(NOT_POINTWISE)
        if not any(
            s in self.terms
            for s in (read if call.name == "cast" else [source, *read])
            if isinstance(s, Node)
        ):
            raise EpilogueError("it does not read the product's values")
        if value.dtype not in DTYPES.values():
            raise EpilogueError(f"it gives {value.dtype}, which an epilogue does not have")
        if value.device != self.x.device:
            raise EpilogueError(f"it moves the product to {value.device}")
        return shortened(self.builder, term)

    def _operand(self, argument: Any, shape: tuple[Any, ...]) -> Term:
        if isinstance(argument, Node) and argument in self.terms:
            if shape_of(value_of(argument)) != shape:
                raise EpilogueError(_NOT_ELEMENTWISE)
            return self.terms[argument]
        literal = self.graph.literal(argument)
        if isinstance(literal, int | float):
            return float(literal)
        if not nodes.is_tensor(argument):
            raise EpilogueError(f"its operand {argument} is neither a tensor nor a fixed number")
        return self._captured(argument, shape)

    def _captured(self, node: Node, shape: tuple[Any, ...], half: int | None = None) -> Term:
        while (made := self.graph.call(node)).name == "expand":
            node = made.args["self"]
        own = shape_of(value_of(node))
        *leading, last = (1,) * (max(len(shape), 1) - len(own)) + own
        one_row, same_rows = all(size == 1 for size in leading), shape[-1:] == self.shape[-1:]
        half = None if last == 1 else half
        if one_row and last == 1:
            return self._input(Capture(node, "scalar"))
        if one_row and same_rows:
            return self._input(Capture(node, "row", half))
        kind: Kind = "column" if last == 1 and same_rows else "tile"
        if shape == self.shape:
            return self._input(Capture(node, kind, half))
        full = (*shape[:-1], 1) if kind == "column" else shape
        # In an expand, -1 keeps the size that the tensor has.
        sizes = self._sizes(full)
        if any(s == -1 and has == 1 for s, has in zip(sizes, (*leading, last), strict=True)):
            raise EpilogueError(f"{node.name} is broadcast along a dynamic size of its own")
        return self._input(Capture(node, kind, half, sizes))

    def _input(self, capture: Capture) -> Term:
        node, value = capture.node, value_of(capture.node)
        if value.dtype not in DTYPES.values():
            raise EpilogueError(f"it reads {node.name}, which is {value.dtype}")
        if value.device != self.x.device:
            raise EpilogueError(f"it reads {node.name}, which is on {value.device}")
        if self.graph.depends_on(node, self.products):
            raise EpilogueError(f"it needs {node.name}, which is computed from the product")
        if capture not in self.captures:
            again = sum(other.node is node for other in self.captures)
            buffer = f"{node.name}#{again}" if again else node.name
            self.captures[capture] = self.builder.input(buffer, capture.kind)
        return self.captures[capture]

    def _sizes(self, shape: Sequence[Any]) -> tuple[Size, ...]:
        axes = shape_of(self.x)
        return tuple(
            size if isinstance(size, int) else ("axis", axes.index(size)) if size in axes else -1
            for size in shape
        )
