"""A pattern's outline: its operators and their wiring, whatever the shapes and dtypes.

Casts, reshapes and the like come and go with shapes and dtypes, so a sketch only counts them.
It finds which nodes the parameters could stand for; an exact trace on those nodes then decides.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from fxsurgery.errors import RuleError
from fxsurgery.ir import nodes, shims
from fxsurgery.ir.canonical import family, same_literal
from fxsurgery.ir.dialect import ATEN, Dialect
from fxsurgery.ir.shims import pytree
from fxsurgery.rewrite.patterns.alternatives import EITHER, run_with
from fxsurgery.rewrite.patterns.examples import ANY_SIZE, AnySize, Kind, find_example, materialise
from fxsurgery.rewrite.patterns.parameters import Parameter, name_of
from fxsurgery.rewrite.reader import GraphReader
from fxsurgery.rewrite.refusal import Refused
from fxsurgery.rewrite.tracing import Fragment, blamed_on, trace_flat, unfoldable

SOFT = ("cast", "copy", "reshape", "expand", "permute", "slice", "dropout")

LONGEST_RUN = 3  # of the casts or reshapes that one `maybe_cast` or `maybe_reshape` stands for

Position = tuple[str, int | None]


@dataclass(frozen=True)
class Edge:
    """The way to a term or a tensor parameter, past ``depth`` soft operators."""

    target: Term | str
    depth: int

    def options(self) -> list[Edge]:
        """Past an alternative, the way to each of its options."""
        assert isinstance(self.target, Term)
        inner = self.target.operands.values()
        return [Edge(each.target, self.depth + each.depth) for each in inner]

    def ends(self) -> list[Edge]:
        """The ways to operators and parameters that this one may turn out to be."""
        if isinstance(self.target, str) or not self.target.alternative:
            return [self]
        extra = LONGEST_RUN if self.target.skipped else 0
        options = (Edge(each.target, each.depth + extra) for each in self.options())
        return [end for option in options for end in option.ends()]


@dataclass(eq=False)
class Term:
    name: str
    operands: dict[Position, Edge] = field(default_factory=dict)
    captures: dict[Position, str] = field(default_factory=dict)
    index: int | None = None  # which result a getitem takes
    alternative: str = ""  # the key of an `either`, whose operands are its options
    skipped: str = ""  # the family that may stand before its one option


@dataclass(frozen=True)
class Sketch:
    """``fixed`` has the parameters that this sketch leaves out or has chosen a value for.

    ``strided`` marks a lowering for operands that were not contiguous, which edge graphs forget.
    """

    outputs: tuple[Edge, ...]
    terms: tuple[Term, ...]
    operators: frozenset[Any]
    fixed: Mapping[str, Any]
    lowered: bool
    strided: bool
    outline: tuple[Any, ...]


def soft_input(reader: GraphReader, node: Node) -> Node | None:
    call = reader.call(node)
    source = next(iter(call.args.values())) if call.name in SOFT else None
    return source if isinstance(source, Node) else None


def positions(args: Mapping[str, Any]) -> Iterator[tuple[Position, Any]]:
    for name, value in args.items():
        if isinstance(value, list | tuple):
            yield from (((name, index), item) for index, item in enumerate(value))
        else:
            yield (name, None), value


def written_arguments(node: Node) -> dict[Position, Any]:
    """Where a literal may be captured: each argument whole, and each item of a list."""
    # `reshape` and `view` are one family, and call the same argument by two names.
    args = {"size" if k == "shape" else k: v for k, v in nodes.arguments(node).items()}
    return {(name, None): value for name, value in args.items()} | dict(positions(args))


def draw_sketch(
    function: Callable[..., Any],
    parameters: Sequence[Parameter],
    example: Mapping[str, Any],
    lower_to: Dialect | None = None,
    present: set[Any] | None = None,
    strided: bool = False,
) -> Sketch:
    """Raises ``RuleError`` for a pattern that could never bind one of its parameters."""

    def trace(values: Mapping[str, Any]) -> Fragment:
        return trace_example(function, values, lower_to, present, strided)

    try:
        fragment = trace(example)
    except Refused as no:
        raise RuleError(f"Pattern {name_of(function)} cannot be traced: {no}.") from no.error
    reader = GraphReader(fragment.graph_module, ATEN)
    if any(node.users for node in reader.graph.find_nodes(op="get_attr")):
        raise RuleError(
            f"Pattern {name_of(function)} holds a tensor or a nested graph of its own, which "
            "cannot be compared with the model's. Make the tensor a parameter, or use root=."
        )
    tensors = [name for name, value in example.items() if isinstance(value, Kind)]
    variables = dict(zip(fragment.inputs, tensors, strict=True))
    captures: dict[Node, dict[Position, str]] = {}
    chosen = {p.name for p in parameters if p.literal and p.choices}
    fixed = {name: value for name, value in example.items() if value is None or name in chosen}
    for parameter in parameters:
        if parameter.literal and parameter.name not in fixed:
            others = _other_examples(function, parameters, parameter, example)
            for node, position in _landing_places(parameter.name, example, fragment, others, trace):
                captures.setdefault(node, {})[position] = parameter.name
    terms: dict[Node, Term] = {}
    reached: set[str] = set()

    def edge(node: Node) -> Edge:
        depth = 0
        while node not in captures and (source := soft_input(reader, node)) is not None:
            node, depth = source, depth + 1
        if node in variables:
            reached.add(variables[node])
            return Edge(variables[node], depth)
        if node not in terms:
            call = reader.call(node)
            term = terms[node] = Term(call.name, captures=captures.get(node, {}))
            reached.update(term.captures.values())
            term.index = call.args["arg1"] if call.name == "getitem" else None
            if node.target is EITHER:
                term.alternative, term.skipped = call.args["key"], call.args["skipped"]
            for position, value in positions(call.args):
                if _is_operand(reader, value):
                    term.operands[position] = edge(value)
        return Edge(terms[node], depth)

    if not fragment.results or not all(map(nodes.is_tensor, fragment.results)):
        raise RuleError(f"Pattern {name_of(function)} must return a tensor, or several.")
    if any(result in variables for result in fragment.results) and not fragment.written:
        raise RuleError(
            f"Pattern {name_of(function)} returns a parameter unchanged, which any node would "
            "match. Return only what it computes."
        )
    outputs = tuple(map(edge, fragment.results))
    for parameter in parameters:
        if parameter.name not in reached and parameter.name not in fixed:
            raise NeverBound(function, parameter)
    calls = [node for node in reader.graph.nodes if node.op == "call_function"]
    outline = (repr(fixed), *(reader.call(node).name for node in calls))
    hard = frozenset(nodes.operator_of(node) for node in terms) - {EITHER}
    return Sketch(
        outputs, tuple(terms.values()), hard, fixed, lower_to is not None, strided, outline
    )


def _is_operand(reader: GraphReader, value: Any) -> bool:
    if not isinstance(value, Node) or isinstance(nodes.value_of(value), shims.SYMBOLIC):
        return False
    return isinstance(reader.literal(value), Node)


def trace_example(
    function: Callable[..., Any],
    example: Mapping[str, Any],
    lower_to: Dialect | None = None,
    present: set[Any] | None = None,
    strided: bool = False,
) -> Fragment:
    tensors = [name for name, value in example.items() if isinstance(value, Kind)]

    def flat(*values: Any) -> tuple[Any, ...]:
        bound = {**example, **dict(zip(tensors, values, strict=True))}
        with AnySize():
            return tuple(pytree.tree_leaves(run_with(function, bound, None)))

    mode = shims.scratch_mode()
    with shims.outside_any_trace(), mode:
        values = [materialise(example[name]) for name in tensors]
    values = [unfoldable(value, mode) for value in values] if strided else values
    with blamed_on("pattern"):
        fragment = trace_flat(flat, values, mode, lower_to, present or set())
    for node in fragment.graph_module.graph.nodes:
        if node.target is ANY_SIZE:
            node.target = torch.ops.aten.view.default
    return fragment


def _other_examples(
    function: Callable[..., Any],
    parameters: Sequence[Parameter],
    changed: Parameter,
    example: Mapping[str, Any],
) -> Iterator[Mapping[str, Any]]:
    """The example with other values of one literal: on the same tensors, then on any that fit."""
    values = [value for value in changed.trials if value != example[changed.name]]
    yield from ({**example, changed.name: value} for value in values)
    # A convolution's groups, for one, divide an axis of its weight.
    halved = [
        Kind((*kind.shape[:axis], size // 2, *kind.shape[axis + 1 :]), kind.dtype)
        for kind in dict.fromkeys(each for each in example.values() if isinstance(each, Kind))
        for axis, size in enumerate(kind.shape)
    ]
    literals = {name: value for name, value in example.items() if not isinstance(value, Kind)}
    for value in sorted(values, key=lambda value: not _alike(value, example[changed.name]))[:2]:
        given = literals | {changed.name: value}
        found = find_example(function, parameters, given=given, near=example, more_kinds=halved)
        if not isinstance(found, Exception):
            yield found


def _alike(a: Any, b: Any) -> bool:
    return not isinstance(a, list) or len(a) == len(b)


def _landing_places(
    name: str,
    example: Mapping[str, Any],
    fragment: Fragment,
    others: Iterable[Mapping[str, Any]],
    trace: Callable[[Mapping[str, Any]], Fragment],
) -> list[tuple[Node, Position]]:
    """The arguments that follow a parameter when its value changes."""
    mine = list(fragment.graph_module.graph.nodes)
    for other in others:
        try:
            theirs = list(trace(other).graph_module.graph.nodes)
        except Refused:
            continue  # Not every trial value suits every operator; the next may.
        if len(mine) != len(theirs) or _families(mine) != _families(theirs):
            continue
        return [
            (node, position)
            for node, twin in zip(mine, theirs, strict=True)
            for position, value in written_arguments(node).items()
            if same_literal(value, example[name])
            and same_literal(written_arguments(twin).get(position), other[name])
        ]
    return []


def _families(members: Sequence[Node]) -> list[str]:
    return [family(node.target) for node in members if node.op == "call_function"]


class NeverBound(RuleError):
    def __init__(self, function: Callable[..., Any], parameter: Parameter) -> None:
        if parameter.literal:
            advice = (
                "it must reach an operator unchanged. Capture the number as the graph has it, and "
                "do the arithmetic in the replacement; or list its values with typing.Literal."
            )
        else:
            advice = (
                "no result is computed from its values. Remove it; or, if it is a number, "
                f"annotate it ({parameter.name}: float)."
            )
        super().__init__(
            f"Pattern {name_of(function)} can never learn {parameter.name!r}: {advice}"
        )
        self.parameter = parameter
